"""Retraining a task of type torch."""

import os
import shutil
import sys

import numpy as np
import pytest
import torch
from own_modules import Points, job_for, write_points
from samples import write_config

import shardfit
from shardfit.configs.task import TaskConfig
from shardfit.data.rows.keyed_rows import KeyedRows
from shardfit.data.rows.keying import EarlierRows, Keying
from shardfit.data.rows.marks import RowMark
from shardfit.flows.retraining import ways_out
from shardfit.flows.training.leftovers import collect_leftovers
from shardfit.kinds.module.files import StoredFile
from shardfit.kinds.module.rows import ItemRows, files_as_rows
from shardfit.learning.modules.items import Items
from shardfit.promotion.gate import Ruling
from shardfit.storage.fs.store import Store
from shardfit.storage.models.dev_values import ScoredWeights, read_dev_values

pytestmark = pytest.mark.usefixtures("prefect_url", "tried_in_this_process")

NET = "import helper\nfrom own_modules import Points\nclass Net(Points):\n    {}\n"
SCALED = "def step(self, batch): return (own := super().step(batch)) | {'loss': own['loss'] * helper.FACTOR}"
DEEPER = "def __init__(self): super().__init__(); self.layers.append(__import__('torch').nn.Linear(2, 2))"
WITH_OPTIONS = """
from own_modules import Points

class Net(Points):
    def __init__(self, width=8, factor=1, has_accuracy=True, note=""):
        super().__init__(width)
        self.factor = factor
        self.has_accuracy = has_accuracy

    def step(self, batch):
        values = super().step(batch)
        if not self.has_accuracy:
            del values["accuracy"]
        return values | {"loss": values["loss"] * self.factor}
"""


def untrained_project(folder, names, rows):
    (folder / "nightly.py").write_text(NET.format(SCALED))
    (folder / "helper.py").write_text("FACTOR = 1")
    (folder / "notes.txt").write_text("one")
    job = job_for(
        folder, "nightly:Net", write_points(folder, names, rows), dev_fraction=0.3, depends=str(folder / "notes.txt")
    )
    job["training"] = {"max_epochs": 1, "batch_size": 8, "optimizer": {"lr": 0.02}}
    job["parallel"] = {"replicas": 1}
    return job


def project(folder, names, rows):
    job = untrained_project(folder, names, rows)
    assert shardfit.retrain(job).decision == "promoted"
    return job


@pytest.mark.parametrize(("files", "rows"), [(30, 4), (1, 120)], ids=["files", "items"])
def test_broken_nights_stop_and_an_ordinary_one_is_judged(tmp_path, files, rows):
    job, later = project(tmp_path, range(files), rows), [f"new{each}" for each in range(files)]
    for fault, message in [
        ({"scale": -255}, "changed its scale"),
        ({"scale": 0}, "gone blank"),
        ({"flip": True}, "rows"),
    ]:
        write_points(tmp_path, later, rows, seed=1, **fault)
        with pytest.raises(shardfit.InputError, match=f"version 1 stays the champion.\n.*{message}"):
            shardfit.retrain(job)
    write_points(tmp_path, later, rows, seed=1)
    expected = shardfit.load(job).evaluate(tmp_path / "*/new*.npy")
    night = shardfit.retrain(job)
    assert night.champion_on_new_rows["main"] == pytest.approx({"rows": 2 * files * rows, **expected})
    assert "Against the champion's, its error is" in night.reason and shardfit.retrain(job).decision == "skipped"
    shutil.rmtree(tmp_path / "far")
    for file in tmp_path.glob("near/*.npy"):
        np.save(file, np.load(file)[: rows // 4])
    with pytest.raises(shardfit.InputError, match=r"most items are gone.*\n.*every file of the class 'far' is gone"):
        shardfit.retrain(job)


def test_each_edit_is_noticed_and_a_smaller_loss_wins_nothing(tmp_path, caplog):
    job, worse = project(tmp_path, range(30), 4), ["training.optimizer.lr=0.005"]
    (tmp_path / "notes.txt").write_text("two")
    night = shardfit.retrain(job, worse)
    assert night.decision == "rejected" and "ran with notes.txt as it is now" in night.reason
    (tmp_path / "helper.py").write_text("FACTOR = 0.001")
    night = shardfit.retrain(job, worse)
    assert night.decision == "rejected" and "the champion is scored with the new loss" in night.reason
    shardfit.load(job)
    assert "not trained with the code of nightly:Net as it is now" in caplog.text
    (tmp_path / "helper.py").write_text("FACTOR = 1")
    night = shardfit.retrain(job, ["tasks.main.options={width: 32}", "training.max_epochs=3"])
    assert night.version == 2 and shardfit.load(job).module.layers[0].out_features == 32


@pytest.mark.parametrize(
    ("comment", "settings"),
    [("# A comment.", []), pytest.param("", ["tasks.main.options={width: 32}"], marks=pytest.mark.thorough)],
    ids=["code", "options"],
)
def test_an_edit_lets_no_broken_file_through(tmp_path, comment, settings):
    job = project(tmp_path, range(1), 120)
    write_points(tmp_path, ["new"], 120, seed=1, flip=True)
    (tmp_path / "helper.py").write_text(f"FACTOR = 1\n{comment}")
    with pytest.raises(shardfit.InputError, match=r"(?s)version 1 stays the champion.*new\.npy"):
        shardfit.retrain(job, settings)


@pytest.mark.parametrize(
    ("file", "code"),
    [("helper.py", "FACTOR = 1\n# A comment."), ("nightly.py", NET.format(DEEPER))],
    ids=["a comment", "a layer"],
)
def test_an_edit_lets_no_rewritten_history_through(tmp_path, file, code):
    job = project(tmp_path, range(2), 200)
    write_points(tmp_path, [1], 1000, seed=1, flip=True)
    (tmp_path / file).write_text(code)
    with pytest.raises(shardfit.InputError, match=r"(?s)version 1 stays.*changed counts as gone.*as they were then"):
        shardfit.retrain(job)


def project_with_options(folder, overrides=(), **options):
    job = untrained_project(folder, range(2), 200)
    job["tasks"]["main"]["options"] = options
    (folder / "nightly.py").write_text(WITH_OPTIONS)
    assert shardfit.retrain(job, overrides).decision == "promoted"
    return job


@pytest.mark.parametrize(
    ("has_accuracy", "width", "message"),
    [(False, 8, "as they were then"), (True, 9, "as they were then"), (False, 9, "cannot be compared")],
    ids=["by the new loss", "by accuracy", "by nothing"],
)
def test_an_option_that_shrinks_the_loss_lets_no_rewritten_history_through(tmp_path, has_accuracy, width, message):
    job = project_with_options(tmp_path, has_accuracy=has_accuracy)
    write_points(tmp_path, [1], 1000, seed=1, flip=True)
    job["tasks"]["main"]["options"] |= {"factor": 0.01, "width": width}
    with pytest.raises(shardfit.InputError, match=rf"(?s)version 1 stays the champion.*{message}"):
        shardfit.retrain(job)


def test_a_better_model_wins_after_an_edit_that_only_enlarges_the_loss(tmp_path):
    job = project_with_options(tmp_path, ["training.optimizer.lr=0.005"])
    write_points(tmp_path, ["new"], 200, seed=1)
    night = shardfit.retrain(job, ["tasks.main.options={factor: 100}"])
    assert night.decision == "promoted", night.reason
    assert "the champion is scored with the new loss" in night.reason


def test_a_better_network_with_a_larger_loss_wins_by_its_accuracy(tmp_path):
    job = project_with_options(tmp_path, ["training.optimizer.lr=0.003"])
    write_points(tmp_path, ["new"], 200, seed=1)
    night = shardfit.retrain(job, ["tasks.main.options={factor: 100, width: 9}"])
    assert night.decision == "promoted", night.reason
    assert "On the held-out rows its accuracy is" in night.reason


@pytest.mark.parametrize(
    ("first_rate", "second_rate", "decision"),
    [(0.003, 0.02, "promoted"), (0.02, 0.003, "rejected")],
    ids=["better", "worse"],
)
def test_other_layers_with_the_same_loss_are_judged_by_that_loss(tmp_path, first_rate, second_rate, decision):
    job = project_with_options(tmp_path, [f"training.optimizer.lr={first_rate}"], has_accuracy=False)
    write_points(tmp_path, ["new"], 200, seed=1)
    job["tasks"]["main"]["options"]["width"] = 9
    assert shardfit.retrain(job, [f"training.optimizer.lr={second_rate}"]).decision == decision


@pytest.mark.parametrize("factor", [0.01, 100])
def test_other_layers_with_another_loss_and_no_metric_wait_for_approval(tmp_path, cli, factor):
    job = project_with_options(tmp_path, has_accuracy=False)
    write_points(tmp_path, ["new"], 200, seed=1)
    job["tasks"]["main"]["options"] |= {"factor": factor, "width": 9}
    config = write_config(job, tmp_path / "own.yaml")
    night = shardfit.retrain(config, ["training.optimizer.lr=0.005"])
    assert (night.decision, night.version) == ("held", 1)
    assert "they share no other metric" in night.reason
    assert cli("approve", config)[0] == 0
    assert shardfit.load(config).module.layers[0].out_features == 9


def test_replaced_history_is_not_promoted_if_nothing_can_measure_it(tmp_path):
    job = project_with_options(tmp_path, has_accuracy=False)
    write_points(tmp_path, range(2), 200, seed=1)
    job["tasks"]["main"]["options"] |= {"factor": 0.01, "width": 9}
    night = shardfit.retrain(job)
    assert night.decision == "rejected"
    assert "cannot be compared" in night.reason


@pytest.mark.parametrize(("files", "rows"), [(30, 4), (1, 120)], ids=["files", "items"])
def test_new_items_are_checked_though_the_champion_cannot_be_run(tmp_path, files, rows):
    job = project(tmp_path, range(files), rows)
    write_points(tmp_path, [f"new{each}" for each in range(files)], rows, seed=1, scale=255)
    (tmp_path / "nightly.py").write_text(NET.format(DEEPER))
    with pytest.raises(shardfit.InputError, match=r"version 1 stays the champion.\n.*changed its scale"):
        shardfit.retrain(job)


def test_after_an_option_that_leaves_the_loss_alone_new_data_wins_a_tie(tmp_path):
    job = project_with_options(tmp_path)
    write_points(tmp_path, ["new"], 40, seed=1)
    night = shardfit.retrain(job, ["tasks.main.options={note: new}"])
    assert night.decision == "promoted"
    assert "Against the champion's, its error is" in night.reason


def test_repaired_items_replace_a_champion_that_learnt_the_broken_ones(tmp_path, monkeypatch):
    job = project(tmp_path, range(1), 120)
    write_points(tmp_path, ["new"], 480, seed=1, flip=True)
    with monkeypatch.context() as patch:
        patch.setattr("shardfit.flows.retraining.night.decide", lambda *_: Ruling("promoted", "The gate missed it."))
        assert shardfit.retrain(job).version == 2
    write_points(tmp_path, ["new"], 480, seed=1)
    with monkeypatch.context() as patch:
        # A harm that showed when it was promoted would be another way to the repair.
        patch.setattr(ways_out, "CLEAR_LOSS", np.inf)
        repaired = shardfit.retrain(job)
    assert repaired.version == 3
    assert "again as version 1 had them" in repaired.reason


def test_a_night_that_leaves_a_dead_champion_fails(tmp_path):
    job = project(tmp_path, range(30), 4)
    accuracy = shardfit.retrain(job).metrics["main"]["dev"]["accuracy"]
    (tmp_path / "nightly.py").write_text(NET.format(DEEPER))
    for _ in ("judged", "skipped"):
        with pytest.raises(shardfit.InputError, match=f"cannot predict.*\n.*the champion's {accuracy:.4f}"):
            shardfit.retrain(job, ["training.optimizer.lr=0.003"])
    with pytest.raises(shardfit.InputError, match="do not fit what nightly:Net builds now"):
        shardfit.load(job)
    assert shardfit.retrain(job, ["training.optimizer.lr=0.003"], ignore_champion=True).version == 2


def test_stored_dev_values_count_on_the_items_that_are_left_and_a_rollback_works(tmp_path, cli, monkeypatch):
    files, dev = write_points(tmp_path / "train", ["a"], 32), write_points(tmp_path / "dev", "abc", 8, seed=1)
    (tmp_path / "rolled.py").write_text("from own_modules import Points\nclass Net(Points): pass")
    job = job_for(tmp_path, "rolled:Net", files, dev=str(dev)) | {"parallel": {"replicas": 1}}
    job["training"] = {"max_epochs": 1, "batch_size": 8, "optimizer": {"lr": 0.02}}
    config, scored, calls = write_config(job, tmp_path / "own.yaml"), Items.scored, []
    first, champion = shardfit.retrain(config), shardfit.load(config)
    before = champion.predict(files)

    def losses():
        batch = torch.utils.data.default_collate(Points().dataset(sorted(tmp_path.glob("dev/*/*.npy")), False))
        return champion.module.step(batch)["loss"].detach()

    stored = torch.cat([each["loss"] for each in read_dev_values(Store(first.model), ScoredWeights.TRAINED)[1]])
    torch.testing.assert_close(stored.sort().values, losses().sort().values)
    monkeypatch.setattr(Items, "scored", lambda *given: calls.append(len(given[0])) or scored(*given))
    assert shardfit.retrain(config, ["training.max_epochs=2"]).version == 2
    # Two epochs, and then the challenger, the champion and untrained weights, on the dev and on the reference rows, and
    # the challenger's mean output.
    assert calls.count(48) == 2 + 3 + 3 + 1
    assert not shardfit.load(config).predict(files).equals(before) and cli("rollback", config)[0] == 0
    assert shardfit.load(config).predict(files).equals(before)
    np.save(tmp_path / "dev/far/b.npy", np.load(tmp_path / "dev/far/b.npy")[1:])
    with (tmp_path / "rolled.py").open("a") as source:
        source.write("\nNet.predict = lambda self, batch: {'far': batch[1]}")
    status, _, message = cli("rollback", config, "--to", 2)
    assert status == 2 and "Version 2 cannot predict" in message and "'far'" in message
    reason = shardfit.retrain(config, ["training.max_epochs=3"]).reason
    assert "stored dev scores count, on the same items" in reason and "paired standard error" in reason


def test_a_new_base_counts_in_a_warm_start_and_an_unused_one_goes(train, tmp_path):
    base = "def __init__(self, base): super().__init__(); self.layers[0].requires_grad_(False).bias.fill_(base)"
    (tmp_path / "based.py").write_text(f"from own_modules import Points\nclass Net(Points):\n    {base}")
    job = job_for(tmp_path, "based:Net", write_points(tmp_path, ["a"], 8), options={"base": 1}, dev_fraction=0)
    first, home = train(job, "training.max_epochs=1"), tmp_path / "store" / "own"
    (old_data,), (old_base,) = home.glob("prepared/*"), home.glob("frozen/*")
    job["tasks"]["main"]["options"]["base"] = 2
    second = train(job, f"model.init_from={first.model}", "training={max_epochs: 1, optimizer: {lr: 1.0e-9}}")
    maker = sys.modules["based"].Net
    old, new = (shardfit.load(each.model, module=maker).module.layers for each in (first, second))
    assert (new[0].bias == 2).all() and torch.allclose(new[2].weight, old[2].weight)
    for each in home.glob("frozen/*"):
        os.utime(each, (0, 0))
    for unwanted in (old_data, home / "runs" / first.run):
        assert not collect_leftovers(Store(str(home)), 10) and old_base.exists()
        shutil.rmtree(unwanted)
    collect_leftovers(Store(str(home)), 10)
    assert not old_base.exists() and len(list(home.glob("frozen/*"))) == 1


def test_a_worse_network_does_not_win_by_another_loss(tmp_path):
    job = project(tmp_path, range(30), 4)
    (tmp_path / "helper.py").write_text("FACTOR = 0.01")
    one_input = SCALED.replace("step(batch)", "step([batch[0] * batch[0].new([1, 0, 0, 0]), batch[1]])")
    (tmp_path / "nightly.py").write_text(NET.format(one_input))
    night = shardfit.retrain(job, ["tasks.main.options={width: 9}", "training.max_epochs=2"])
    assert night.decision == "rejected" and "may have changed what the loss means" in night.reason, night.reason


def test_a_frozen_base_is_stored_once_and_a_warm_start_goes_on(tmp_path):
    job = untrained_project(tmp_path, range(30), 4)
    base = "def __init__(self): super().__init__(4096); self.layers[0].requires_grad_(False).weight.mul_(helper.FACTOR)"
    (tmp_path / "nightly.py").write_text(NET.format(base))
    job |= {"name": "frozen", "retrain": {"warm_start": True, "margin": -9}}
    job["training"]["optimizer"]["lr"] = 0.0003
    first = shardfit.retrain(job)
    second = shardfit.retrain(job, ["training.batch_size=9"])
    assert second.version == 2 and second.metrics["main"]["dev"]["loss"] < first.metrics["main"]["dev"]["loss"]
    home = tmp_path / "store" / "frozen"
    assert [each.parent.name for each in home.rglob("*.safetensors") if each.stat().st_size > 80_000] == ["frozen"]
    before = shardfit.load(job).predict(tmp_path / "far/1.npy")
    (tmp_path / "helper.py").write_text("FACTOR = 2")
    assert shardfit.load(job).predict(tmp_path / "far/1.npy").equals(before)
    shutil.rmtree(home / "frozen")
    with pytest.raises(shardfit.InputError, match="needs the frozen weights"):
        shardfit.load(job)


def held_out_files(files, share, seed, rows, earlier=None):
    task = TaskConfig(type="torch", module="own_modules:Points", train="unused", dev_fraction=share)
    found = files_as_rows({"train": files}, dict.fromkeys((each.name for each in files), 1), seed)
    past = earlier and EarlierRows.of(earlier, ItemRows.of(earlier).values())
    Keying(task, "tasks.main", past, keeps_sides=True, start=None, keeps_reference_rows=False).store(found, rows)
    return {each.name for each in ItemRows.of(rows).having(RowMark.DEV).files}


@pytest.mark.parametrize("seed", range(20))
def test_a_file_keeps_its_side_and_no_class_or_copy_is_only_held_out(seed, tmp_path):
    draws = np.random.default_rng(seed)
    nights = [KeyedRows(Store(str(tmp_path)), name) for name in "ab"]
    files = [StoredFile(name=f"{each % 4}/{each}.jpg", sha256=str(draws.integers(300))) for each in range(100)]
    first = held_out_files(files[:40], 0.1, seed, nights[0])
    trained, held = ([each for each in files[:40] if (each.name in first) == side] for side in (False, True))
    renamed = [each.model_copy(update={"name": each.name.replace(".", "b.")}) for each in trained]
    second = held_out_files([*renamed, *held, *files[40:]], 0.2, seed + 1, nights[1], nights[0])
    assert {name[0] for name in first} == {each.name[0] for each in trained} == set("0123")
    assert second.isdisjoint(each.name for each in renamed) and len(second) > len(first)
    assert {each.sha256 for each in trained}.isdisjoint(each.sha256 for each in held)
