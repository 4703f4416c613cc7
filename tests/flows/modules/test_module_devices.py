"""A task of type torch on a device that is not the CPU."""

from collections import Counter

import pytest
import torch
from own_modules import Points, job_for, write_points
from stand_in_device import DEVICE, StandIn, train_on_it
from torch import nn

import shardfit
from shardfit.flows.runtime.checks import find_kind
from shardfit.flows.runtime.references import reaching
from shardfit.kinds.jobs import PrepareJob, prepare, rows_for_training
from shardfit.kinds.module.data import Selection
from shardfit.kinds.module.scoring import OtherModel, Scorer
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.serving.endpoint import served_module
from shardfit.serving.endpoint.served import PredictBody

pytestmark = pytest.mark.usefixtures("tried_in_this_process")


class Placed(Points):
    """Its step needs plain attributes on the device, and its dataset, item and collate need a buffer on the CPU."""

    def __init__(self):
        super().__init__()
        self.scale = torch.ones(4)
        self.centre = None
        self.register_buffer("shift", torch.zeros(4))

    def dataset(self, files, train):
        return [(point + self.shift, label) for point, label in super().dataset(files, train)]

    def item(self, row):
        return torch.tensor(row["point"]) + self.shift, 0

    def collate(self, items):
        points, labels = torch.utils.data.default_collate(items)
        return points + self.shift, labels

    def inputs(self, points):
        if self.training:
            self.centre = points.mean(0) / 100
        return points * self.scale - (0 if self.centre is None else self.centre)

    def step(self, batch):
        return super().step([self.inputs(batch[0]), batch[1]])

    def predict(self, batch):
        return super().predict([self.inputs(batch[0])])


class NeedsTheDevice(Placed):
    def inputs(self, points):
        if points.is_cpu:
            raise NotImplementedError("This kernel has no CPU form")
        self.scale = self.scale.to(points.device)
        return super().inputs(points)


def job_of(folder, maker):
    job = job_for(folder, f"{__name__}:{maker.__name__}", write_points(folder, ["a"], rows=60), dev_fraction=0.4)
    job["training"] = {"max_epochs": 1, "batch_size": 16, "optimizer": {"lr": 0.05}}
    return job


@pytest.mark.parametrize("maker", [Placed, NeedsTheDevice])
def test_the_trial_and_the_gate_run_on_it(prefect_url, tmp_path, monkeypatch, maker):
    operations = train_on_it(monkeypatch)
    night = shardfit.retrain(job_of(tmp_path, maker))
    # All that is read back from the stand-in is 1, so no model has any skill.
    assert "not clearly better than untrained weights" in night.reason and operations["tanh_backward"]


def test_a_module_is_served_on_it(prefect_url, tmp_path, monkeypatch):
    job = job_of(tmp_path, Placed)
    shardfit.retrain(job)
    train_on_it(monkeypatch)
    monkeypatch.setattr(served_module, "choose_device", lambda _: DEVICE)
    operations = Counter()
    with reaching(job) as reference, StandIn(operations):
        served = served_module.ServedModule(reference.address, 1)
        operations.clear()
        (answer,) = served.answer([PredictBody([{"point": [1.0] * 4}], None, 0)])
    assert answer.status == 200 and operations["tanh"], answer


class Ids(nn.Embedding):
    def __init__(self, count=100):
        super().__init__(count, 2)

    def dataset(self, files, train):
        return torch.arange(100)

    def step(self, batch):
        return {"loss": self(batch).square().sum(1)}


def test_ids_that_a_champion_lacks_never_reach_it(tmp_path, monkeypatch):
    (tmp_path / "ids.txt").touch()
    kind = find_kind(shardfit.load_config(job_for(tmp_path, f"{__name__}:Ids", tmp_path / "ids.txt", dev_fraction=0)))
    prepare(work := PrepareJob(kind, "main", rows_for_training(kind)["main"]))
    data = work.data()
    train_on_it(monkeypatch)
    sent = []

    class Champion(ModuleLearner):
        def placed(self, batch):
            if self.device == DEVICE:
                sent.extend(batch.tolist())
            return super().placed(batch)

    with StandIn(Counter()):
        score = Scorer(kind.config, kind.maker, data, DEVICE)
        champion = OtherModel(lambda: Champion(Ids(97)), score, data.record.traits, is_alike=False)
        match = champion.match(Selection(data.record.files["train"]))
    assert set(sent) == set(range(97))
    assert sorted(match.rest.positions) == [97, 98, 99]
