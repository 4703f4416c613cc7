"""What people write in ordinary PyTorch trains as it would in a plain loop."""

import numpy as np
import pytest
import torch
from own_modules import Points, job_for, trained, write_points
from samples import said
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import default_collate
from transformers import BatchEncoding
from transformers.modeling_outputs import SequenceClassifierOutput

import shardfit
from shardfit.flows.runtime.checks import find_kind
from shardfit.flows.runtime.progress import EpochDone
from shardfit.kinds.jobs import PrepareJob, prepare, rows_for_training
from shardfit.kinds.module.labels import with_fewer_targets
from shardfit.learning.modules.items import Items
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.profile import ItemProfile
from shardfit.learning.modules.values import checked_values
from shardfit.learning.trials.windows import overlap_of

pytestmark = pytest.mark.usefixtures("tried_in_this_process")

STEPS = 6


def job_of(folder, maker, files, **task):
    return job_for(folder, f"{__name__}:{maker.__name__}", files, **task)


def items_of(folder):
    return default_collate(Points().dataset(sorted(folder.glob("*/a.npy")), False))


class Ordinary(Points):
    """A mean over some targets, a lazy layer, a scheduler, and a layer that is unfrozen while another is frozen."""

    def __init__(self):
        super().__init__()
        self.layers[0].requires_grad_(False)
        self.layers[2] = nn.LazyLinear(2)

    def step(self, batch):
        losses = super().step(batch)["loss"][batch[0][:, 0] > -1]
        return {"loss": losses.mean(), "count": len(losses)}

    def optimizer(self, steps):
        optimizer = torch.optim.SGD([each for each in self.parameters() if each.requires_grad], 0.5, momentum=0.9)
        return optimizer, lr_scheduler.OneCycleLR(optimizer, 0.5, steps)

    def after_step(self, step):
        if step == 3:
            self.layers[0].requires_grad_(True)
            self.layers[2].bias.requires_grad_(False)


@pytest.mark.parametrize("parallel", ["{replicas: 1}", "{replicas: 3, sub_models: 2}"])
def test_it_equals_a_plain_loop(train, tmp_path, parallel):
    job = job_of(tmp_path, Ordinary, write_points(tmp_path, ["a"], rows=24), dev_fraction=0)
    job["training"] = {"max_epochs": STEPS, "total_batch_size": 48}
    module = trained(train(job, f"parallel={parallel}"), Ordinary)
    plain = shardfit.TaskManager(job)._network.module.requires_grad_(True)
    optimizer, scheduler = plain.optimizer(STEPS)
    plain.layers[0].requires_grad_(False)
    for step in range(STEPS):
        plain.zero_grad()
        plain.step(items_of(tmp_path))["loss"].backward()
        optimizer.step()
        scheduler.step()
        plain.after_step(step)
    torch.testing.assert_close(module.state_dict(), plain.state_dict())


def test_a_mean_counts_for_its_items():
    assert checked_values(SequenceClassifierOutput(torch.tensor(2.0), torch.ones(3, 2)), 3)["loss"].tolist() == [2] * 3


class Ranked(Points):
    def outputs(self, batch):
        return {"far": self.predict(batch)["far"], "label": batch[1]}

    def metrics(self, outputs):
        auc = roc_auc_score(outputs["label"], outputs["far"])
        return {"auc": auc, "misranked@0.5": 1 - auc}


def test_metrics_are_of_all_dev_items_and_go_the_way_that_the_config_says(train, tmp_path):
    dev = write_points(tmp_path / "dev", ["a"], rows=150, seed=1)
    job = job_of(tmp_path, Ranked, write_points(tmp_path / "train", ["a"], rows=20), dev=str(dev))
    job["training"] = {"max_epochs": 3, "batch_size": 4, "monitor": "misranked@0.5"}
    result = train(job, "training.directions={misranked@0.5: lower}")
    model = shardfit.load(result.model, module=Ranked)
    points, labels = items_of(tmp_path / "dev")
    expected = roc_auc_score(labels, model.module.layers(points).softmax(1)[:, 1].detach())
    assert result.metrics["main"]["dev"]["auc"] == pytest.approx(expected) == model.evaluate(dev)["auc"]
    by_epoch = [event.end.dev["main"]["auc"] for event in train.events if isinstance(event, EpochDone)]
    assert expected == pytest.approx(max(by_epoch)) and expected > min(by_epoch)


class Weighted(Points):
    def __init__(self):
        super().__init__()
        self.drawn = []

    def weights(self, dataset):
        return torch.tensor([9.0 if label else 1.0 for _, label in dataset])

    def step(self, batch):
        if self.training:
            self.drawn += list(zip(batch[0][:, 0].tolist(), batch[1].tolist(), strict=True))
        return super().step(batch)


def test_items_are_drawn_by_their_weights_and_dev_items_never(train, tmp_path):
    job = job_of(tmp_path, Weighted, write_points(tmp_path, ["a"], rows=100), dev_fraction=0.3)
    result = train(job, "training={max_epochs: 5, monitor: last}", "parallel.replicas=1")
    values, labels = zip(*trained(result, Weighted).drawn, strict=True)
    held_out = items_of(tmp_path)[0][prepared(job).selection("dev").positions, 0]
    assert np.mean(labels) == pytest.approx(0.9, abs=0.04) and set(values).isdisjoint(held_out.tolist())


def prepared(job):
    kind = find_kind(shardfit.load_config(job))
    prepare(work := PrepareJob(kind, "main", rows_for_training(kind)["main"]))
    return work.data()


class Windows(Points):
    def dataset(self, files, train):
        series = torch.cat([torch.from_numpy(np.load(file)) for file in files])
        return [(window[:4], int(window[4] > 0)) for window in series.unfold(0, 5, 1)]


def test_no_dev_window_shares_a_value_with_a_training_window(tmp_path):
    np.save(tmp_path / "series.npy", np.random.default_rng(0).normal(size=600).astype("float32"))
    data = prepared(job_of(tmp_path, Windows, tmp_path / "series.npy"))
    trained_on, dev = (data.selection(split).positions for split in ("train", "dev"))
    assert np.abs(dev[:, None] - trained_on).min() == 5 and 55 <= len(dev) <= 70
    assert "The items overlap" in data.notices[0]


@pytest.mark.parametrize(
    ("items", "overlap"),
    [
        (torch.arange(200).unfold(0, 12, 3), 4),
        (torch.arange(200).unfold(0, 13, 12), 0),
        (torch.arange(400.0).view(200, 2).unfold(0, 6, 1), 6),
        ([list(range(start, start + 8)) for start in range(50)], 8),
        ([[number, 0, 0, 0] for number in [0, 1] * 25], 0),
    ],
)
def test_how_far_items_overlap(items, overlap):
    assert overlap_of(Items(items)) == overlap


def test_the_newest_files_can_be_held_out(tmp_path):
    files = write_points(tmp_path, [f"day-{day}" for day in range(1, 11)], rows=4)
    data = prepared(job_of(tmp_path, Weighted, files, holdout="newest", dev_fraction=0.2))
    assert sorted(each.path.stem for each in data.record.files["dev"]) == ["day-10", "day-10", "day-9", "day-9"]


class Encoded(Points):
    def collate(self, items):
        points, labels = default_collate(items)
        return BatchEncoding({"points": points, "labels": labels})

    def step(self, batch):
        return super().step([batch.points, batch.pop("labels")])

    def predict(self, batch):
        return {"item": super().predict([batch.points])["far"]}


def test_a_column_may_have_any_name_and_a_batch_encoding_is_exported(train, tmp_path):
    result = train(job_of(tmp_path, Encoded, write_points(tmp_path, ["a"], rows=9), dev_fraction=0))
    model = shardfit.load(result.model, module=Encoded)
    frame = model.predict(tmp_path / "far/a.npy")
    assert list(frame) == ["file", "input_item", "item"] and "There are no dev items" in said(train)
    runtime = pytest.importorskip("onnxruntime")
    shardfit.export_onnx(model, tmp_path / "a.onnx")
    (found,) = runtime.InferenceSession(tmp_path / "a.onnx").run(["item"], {"points": np.load(tmp_path / "far/a.npy")})
    np.testing.assert_allclose(found, frame["item"], rtol=1e-4)


def test_a_list_of_token_ids_is_one_part_of_an_item_and_no_labels():
    profile = ItemProfile.of({"ids": [5, 6, 7][:length], "label": 1} for length in (1, 2, 3))
    assert {name: part.shares for name, part in profile.parts.items()} == {"ids": {}, "label": {1: 1.0}}


class Counted(nn.Linear):
    """Its items are their own labels. With `draws`, it picks targets at random, after so many other draws."""

    def __init__(self, draws=0):
        super().__init__(1, 9)
        self.draws = draws

    def collate(self, items):
        labels = torch.tensor([label for item in items for label in item])
        if self.draws:
            labels[torch.rand(self.draws, len(labels))[-1] < 0.5] = -100
        return labels

    def step(self, labels):
        return nn.functional.cross_entropy(self(torch.ones(len(labels), 1)), labels)


@pytest.mark.parametrize(
    ("third", "draws", "places"),
    [([1, -100, 3], (0, 0), [2]), ([-100] * 3, (0, 0), [2]), ([1, 2], (0, 0), []), ([1, 2, 3], (1, 2), [])],
    ids=["one tag", "all tags", "another tokenizer", "random masks"],
)
def test_only_a_label_that_is_left_out_counts_against_a_champion(third, draws, places):
    tonights = [[1, 2, 3], [4, -100, 6], [1, 2, 3], *[[7, 8, 0]] * 37]
    own = [*tonights[:2], third, *tonights[3:]]
    earlier, tonight = (ModuleLearner(Counted(each)) for each in draws)
    assert with_fewer_targets(earlier, Items(own), tonight, Items(tonights), 4).tolist() == places
