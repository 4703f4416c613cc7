"""Retraining a module that returns only a loss, on targets that are far from zero."""

import numpy as np
import pytest
from own_modules import job_for

import shardfit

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


def write_rows(path, seed, *, is_shuffled=False):
    draws = np.random.default_rng(seed)
    inputs = draws.normal(size=(800, 2))
    targets = MEAN + inputs.sum(axis=1) + draws.normal(0, 0.5, len(inputs))
    if is_shuffled:
        draws.shuffle(targets)
    np.save(path, np.column_stack([inputs, targets]).astype(np.float32))


def project(folder, **options):
    (folder / "prices.py").write_text(SOURCE)
    write_rows(folder / "monday.npy", 0)
    job = job_for(folder, "prices:Net", folder / "*.npy", dev_fraction=0.3, options=options)
    job["training"] = {"max_epochs": 3, "batch_size": 8, "optimizer": {"lr": 0.03}}
    job["parallel"] = {"replicas": 1}
    assert shardfit.retrain(job).decision == "promoted"
    return job


def test_the_large_loss_of_untrained_weights_hides_no_harm(tmp_path):
    job = project(tmp_path)
    write_rows(tmp_path / "tuesday.npy", 1, is_shuffled=True)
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
