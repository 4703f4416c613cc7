"""Retraining a module that returns only a loss, on targets that are far from zero."""

import numpy as np
import pytest
from own_modules import job_for

import shardfit
from shardfit.storage.registry.registry import Registry

pytestmark = pytest.mark.usefixtures("prefect_url", "tried_in_this_process")

SOURCE = """
import numpy as np
import torch
from torch import nn


class Net(nn.Module):
    @staticmethod
    def prepare(files, previous):
        return {"mean": float(np.concatenate([np.load(file) for file in files])[:, :2].mean())}

    def __init__(self, prepared, width=4, penalty=0.0):
        super().__init__()
        self.mean = prepared["mean"]
        self.layers = nn.Sequential(nn.Linear(2, width), nn.Linear(width, 1))
        self.penalty = penalty

    def dataset(self, files, train):
        rows = torch.from_numpy(np.concatenate([np.load(file) for file in files]))
        return torch.utils.data.TensorDataset(rows[:, :2] - self.mean, rows[:, 2])

    def step(self, batch):
        errors = self.layers(batch[0])[:, 0] - batch[1]
        return {"loss": errors**2 + self.penalty * self.layers[0].weight.square().sum()}
"""
MEAN = 20


def write_rows(path, seed, change=lambda targets: targets, count=800):
    draws = np.random.default_rng(seed)
    inputs = draws.normal(size=(count, 2))
    targets = MEAN + inputs.sum(axis=1) + draws.normal(0, 0.5, count)
    np.save(path, np.column_stack([inputs, change(targets)]).astype(np.float32))


def project(folder, source=SOURCE, **options):
    (folder / "prices.py").write_text(source)
    write_rows(folder / "monday.npy", 0)
    job = job_for(folder, "prices:Net", folder / "*.npy", dev_fraction=0.3, options=options)
    job["training"] = {"max_epochs": 3, "batch_size": 8, "optimizer": {"lr": 0.03}}
    job["parallel"] = {"replicas": 1}
    assert shardfit.retrain(job).decision == "promoted"
    return job


def test_the_large_loss_of_untrained_weights_hides_no_harm(tmp_path):
    job = project(tmp_path)
    write_rows(tmp_path / "tuesday.npy", 1, np.random.default_rng(0).permutation)
    with pytest.raises(shardfit.InputError, match=r"(?s)version 1 stays the champion.*tuesday\.npy"):
        shardfit.retrain(job)


def test_a_loss_that_has_lost_its_penalty_is_not_taken_for_a_better_model(tmp_path):
    job = project(tmp_path, penalty=0.3)
    write_rows(tmp_path / "tuesday.npy", 1)
    night = shardfit.retrain(job, ["tasks.main.options={width: 2, penalty: 0}"])
    assert night.decision == "held"
    assert "they share no other metric" in night.reason


def test_rows_keep_their_keys_under_new_scaling_though_the_layers_were_edited(tmp_path):
    job = project(tmp_path)
    write_rows(tmp_path / "tuesday.npy", 1)
    (tmp_path / "prices.py").write_text(SOURCE.replace("nn.Linear(width, 1)", "nn.Linear(width, 3), nn.Linear(3, 1)"))
    night = shardfit.retrain(job, ["retrain.margin=-9"])
    changes = night.row_changes["main"]
    assert (changes.unchanged, changes.new, changes.vanished) == (800, 800, 0)
    assert night.decision == "promoted"


def dearer(targets):
    return targets + 5


def test_a_cap_on_the_targets_stops_each_night_that_brings_it(tmp_path):
    job = project(tmp_path)
    for number in (1, 2):
        write_rows(tmp_path / f"{number}.npy", number, lambda targets: targets.clip(max=MEAN - 1))
        with pytest.raises(shardfit.InputError, match=rf"(?s){number}\.npy.* is 19 in \d+% of the items"):
            shardfit.retrain(job)


def test_sound_files_do_not_hide_a_placeholder_and_are_not_blamed_with_it(tmp_path):
    job = project(tmp_path)
    write_rows(tmp_path / "1.npy", 1, lambda targets: np.where(np.arange(len(targets)) % 8, targets, 0), count=200)
    write_rows(tmp_path / "2.npy", 2, count=1600)
    with pytest.raises(shardfit.InputError, match=r"1\.npy: part '1' of an item is 0"):
        shardfit.retrain(job)
    assert shardfit.retrain(job).row_changes["main"].new == 1600


def test_a_rise_in_all_targets_is_promoted_once_the_next_rows_confirm_it(tmp_path):
    job = project(tmp_path)
    decisions = []
    for number in (1, 2):
        write_rows(tmp_path / f"{number}.npy", number, dearer)
        decisions.append(shardfit.retrain(job).decision)
    assert decisions == ["held", "promoted"]


def test_reference_items_age_with_a_sliding_window(tmp_path):
    job = project(tmp_path)
    write_rows(tmp_path / "tuesday.npy", 1)
    shardfit.retrain(job)
    (tmp_path / "monday.npy").unlink()
    write_rows(tmp_path / "wednesday.npy", 2)
    shardfit.retrain(job, ["retrain.margin=-9"])
    # Of Tuesday's 800 items, three in ten were held out.
    assert Registry(shardfit.load_config(job)).promotions[3].on_old_rows["main"].rows == pytest.approx(240, abs=40)


def test_held_items_do_not_confirm_their_own_drift_under_new_scaling(tmp_path):
    job = project(tmp_path)
    write_rows(tmp_path / "1.npy", 1, dearer, count=1600)
    assert shardfit.retrain(job).decision == "held"
    write_rows(tmp_path / "2.npy", 2, count=400)
    with pytest.raises(shardfit.InputError, match=r"(?s)looked like drift.*1\.npy"):
        shardfit.retrain(job)


@pytest.mark.parametrize("reduction", ["", ".mean()"], ids=["a loss for each item", "a batch's mean"])
def test_a_squared_loss_is_compared_in_absolute_errors(tmp_path, reduction):
    source = SOURCE.replace("errors**2", f"(errors**2){reduction}")
    source += "\n    def predict(self, batch):\n        return {'error': self.layers(batch[0])[:, 0] - batch[1]}\n"
    job = project(tmp_path, source)
    errors = shardfit.load(job).predict(str(tmp_path / "monday.npy"))["error"]
    write_rows(tmp_path / "tuesday.npy", 1)
    shardfit.retrain(job)
    (found,) = Registry(shardfit.load_config(job)).promotions[2].on_old_rows.values()
    # The mean squared error is 0.25, and the mean of the roots of batches' means 0.5.
    assert found.champion == pytest.approx(np.abs(errors).mean(), rel=0.1)
