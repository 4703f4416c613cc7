"""A new kind of model or of target, or a new sync mode, is one file and one entry."""

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from samples import settings_for, shapes, shapes_job, write

import shardfit
from shardfit.configs.sync_modes import SYNC_MODES, SyncMode
from shardfit.configs.task_types import TABLE, TASK_TYPES, TEXT, ModelKind, TaskType


@pytest.mark.parametrize(("inputs", "keys"), [(TABLE, {}), (TEXT, {"text": "size"})], ids=["table", "text"])
def test_a_new_kind_of_target_trains_retrains_and_predicts(prefect_url, tmp_path, monkeypatch, inputs, keys):
    monkeypatch.setitem(TASK_TYPES, "median", TaskType(inputs, "median_target:MedianTarget", predicts_numbers=True))
    random = np.random.default_rng(0)
    sizes = random.choice(["small", "large"], 1200)
    frame = pd.DataFrame({"size": sizes, "wait": 4 * (sizes == "large") + random.exponential(1.5, 1200)})
    job = settings_for(str(write(frame[:1000], tmp_path / "a.csv")), "wait", type="median", **keys)
    settings = ["training={max_epochs: 4, monitor: mae, optimizer: {lr: 0.02}}", "model.dropout=0"]
    assert shardfit.retrain(job, settings).decision == "promoted"
    predicted = shardfit.load(job).predict(frame)
    # The mean would be above 63% of the rows.
    assert (predicted.wait < predicted.prediction).mean() == pytest.approx(0.5, abs=0.06)
    write(frame, tmp_path / "a.csv")
    assert shardfit.retrain(job, settings).champion_on_new_rows["main"]["rows"] > 150


def test_a_new_kind_of_model_goes_through_two_nights(prefect_url, tmp_path, monkeypatch):
    kind = ModelKind("frozen_kind:FrozenKind", "frozen_kind:FrozenAddress")
    monkeypatch.setitem(TASK_TYPES, "frozen", TaskType(TABLE, TASK_TYPES["classification"].target, model=kind))
    job = shapes_job(tmp_path, rows=800, type="frozen") | {"model": {"hidden": [128], "dropout": 0}}
    job["training"] = {"max_epochs": 3, "optimizer": {"lr": 0.05}}
    drawn = shardfit.TaskManager(job)._network.state_dict()
    first = shardfit.retrain(job)
    trained = load_file(f"{first.model}/weights.safetensors")
    assert "better than a guess" in first.reason and shardfit.load(job).is_frozen
    assert sum(not torch.equal(trained[name], drawn[name]) for name in trained) == 2
    write(shapes(200, seed=1).drop(columns="price"), tmp_path / "more.csv")
    job["tasks"]["main"]["train"] = str(tmp_path / "*.csv")
    second = shardfit.retrain(job)
    assert second.row_changes["main"].new == 200 and "Against the champion's" in second.reason


class HalfWay(SyncMode):
    def step(self, mean, state, settings, at):
        return mean / 2, {}


def test_a_new_sync_mode_trains(train, tmp_path, monkeypatch):
    monkeypatch.setitem(SYNC_MODES, "half-way", HalfWay())
    job = shapes_job(tmp_path) | {"training": {"max_epochs": 1}}
    first = shardfit.TaskManager(job)._network.state_dict()
    whole, half = (
        load_file(f"{train(job, f'parallel.sync={sync}').model}/weights.safetensors")
        for sync in ("average", "half-way")
    )
    for name, start in first.items():
        torch.testing.assert_close(half[name], (start + whole[name]) / 2)
    with pytest.raises(shardfit.InputError, match=r"outer_lr is 0\.5, but it does nothing while sync is 'half-way'"):
        shardfit.load_config(job, ["parallel={sync: half-way, outer_lr: 0.5}"])
