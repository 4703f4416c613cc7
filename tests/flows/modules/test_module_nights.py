"""Retraining a task of type torch."""

import shutil

import numpy as np
import pytest
from own_modules import job_for, write_points

import shardfit
from shardfit.storage.items.files import StoredFile
from shardfit.storage.items.holdout import held_out_files

pytestmark = pytest.mark.usefixtures("prefect_url")

NET = "import helper\nfrom own_modules import Points\nclass Net(Points):\n    {}\n"
SCALED = "def step(self, batch): return (own := super().step(batch)) | {'loss': own['loss'] * helper.FACTOR}"


def project(folder, names, rows):
    (folder / "nightly.py").write_text(NET.format(SCALED))
    (folder / "helper.py").write_text("FACTOR = 1")
    (folder / "notes.txt").write_text("one")
    job = job_for(
        folder, "nightly:Net", write_points(folder, names, rows), dev_fraction=0.3, depends=str(folder / "notes.txt")
    )
    job["training"] = {"max_epochs": 1, "batch_size": 8, "optimizer": {"lr": 0.02}}
    job["parallel"], job["compute"]["loaders"] = {"replicas": 1}, 0
    assert shardfit.retrain(job).decision == "promoted"
    return job


@pytest.mark.parametrize(("files", "rows"), [(30, 4), (1, 120)], ids=["files", "items"])
def test_broken_nights_stop_and_an_ordinary_one_is_judged(tmp_path, files, rows):
    job, later = project(tmp_path, range(files), rows), [f"new{each}" for each in range(files)]
    for fault, message in [
        ({"scale": 255}, "changed its scale"),
        ({"scale": 0}, "gone blank"),
        ({"flip": True}, "untrained weights"),
    ]:
        write_points(tmp_path, later, rows, seed=1, **fault)
        with pytest.raises(shardfit.InputError, match=f"version 1 stays the champion.\n.*new.*{message}"):
            shardfit.retrain(job)
    write_points(tmp_path, later, rows, seed=1)
    expected = shardfit.load(job).evaluate(tmp_path / "*/new*.npy")
    night = shardfit.retrain(job)
    assert night.champion_on_new_rows["main"] == pytest.approx({"rows": 2 * files * rows, **expected})
    assert "held-out rows its loss is" in night.reason and shardfit.retrain(job).decision == "skipped"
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
    assert night.decision == "rejected" and "stored dev scores count, on the same items" in night.reason
    assert "score better under the new code" in night.reason
    shardfit.load(job)
    assert "not trained with the code of nightly:Net as it is now" in caplog.text
    (tmp_path / "helper.py").write_text("FACTOR = 1")
    night = shardfit.retrain(job, ["tasks.main.options={width: 32}", "training.max_epochs=3"])
    assert night.version == 2 and shardfit.load(job).module.layers[0].out_features == 32


def test_another_network_is_judged_by_the_champions_stored_scores(tmp_path):
    job = project(tmp_path, range(30), 4)
    (tmp_path / "nightly.py").write_text(NET.format("def __init__(self): super().__init__(32)"))
    stored = shardfit.retrain(job, ["training.optimizer.lr=0.001"])
    assert (
        stored.decision == "rejected" and f"the champion's {stored.metrics['main']['dev']['loss']:.4f}" in stored.reason
    )
    with pytest.raises(shardfit.InputError, match="do not fit what nightly:Net builds now"):
        shardfit.load(job)


def test_a_worse_network_does_not_win_by_another_loss(tmp_path):
    job = project(tmp_path, range(30), 4)
    (tmp_path / "helper.py").write_text("FACTOR = 0.01")
    one_input = SCALED.replace("step(batch)", "step([batch[0] * batch[0].new([1, 0, 0, 0]), batch[1]])")
    (tmp_path / "nightly.py").write_text(NET.format(one_input))
    night = shardfit.retrain(job, ["tasks.main.options={width: 9}", "training.max_epochs=2"])
    assert night.decision == "rejected" and "may have changed what the loss means" in night.reason, night.reason


def test_a_frozen_base_is_stored_once_and_a_warm_start_goes_on(tmp_path):
    job = project(tmp_path, range(30), 4)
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
    with pytest.raises(shardfit.InputError, match="other frozen weights"):
        shardfit.load(job)


@pytest.mark.parametrize("seed", range(20))
def test_a_file_keeps_its_side_and_no_class_or_copy_is_only_held_out(seed):
    draws = np.random.default_rng(seed)
    files = [StoredFile(name=f"{each % 4}/{each}.jpg", sha256=str(draws.integers(300))) for each in range(100)]
    first = held_out_files(files[:40], 0.1, seed)
    trained, held = ([each for each in files[:40] if (each.name in first) == side] for side in (False, True))
    renamed = [each.model_copy(update={"name": each.name.replace(".", "b.")}) for each in trained]
    second = held_out_files([*renamed, *held, *files[40:]], 0.5, seed + 1, trained, held)
    assert {name[0] for name in first} == {each.name[0] for each in trained} == set("0123")
    assert second.isdisjoint(each.name for each in renamed) and len(second) > len(first)
    assert {each.sha256 for each in trained}.isdisjoint(each.sha256 for each in held)
