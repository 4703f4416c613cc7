"""No run starts from a model that has trained on its dev rows."""

import shutil

import numpy as np
import pandas as pd
import pytest
from fsspec.implementations.local import LocalFileSystem
from own_modules import job_for, write_points
from samples import Project, said, settings_for, shapes, write

import shardfit
from shardfit import InputError
from shardfit.storage.registry.registry import Registry

SCRATCH = "from scratch: the champion was trained on rows that are now held out"
WARM = ["retrain={warm_start: true, margin: -1}"]


@pytest.fixture
def project(prefect_url, tmp_path):
    return Project(tmp_path)


def is_warm(project):
    return project.registry.champion().version.warm_start


def test_init_from_is_refused_with_the_share_of_dev_rows_that_it_has_seen(train, tmp_path):
    rows = shapes(500).drop(columns="price")
    twice = write(pd.concat([rows[:300], rows[:300]]), tmp_path / "a.csv")
    parent = train(settings_for(str(twice), dev_fraction=0)).model
    job = settings_for(str(write(rows[400:], tmp_path / "b.csv")), dev=str(write(rows[240:340], tmp_path / "c.csv")))
    copy = shutil.copytree(parent, tmp_path / "copy")
    (link := tmp_path / "current").symlink_to(parent)
    for start, store in ((parent, tmp_path / "other"), (link, tmp_path / "other"), (copy, job["store"])):
        with pytest.raises(InputError, match=r"init_from was trained on 60% of the dev rows of tasks\.main"):
            train(job, f"model.init_from={start}", f"store={store}")
    train(job, f"model.init_from={copy}", f"store={tmp_path / 'far'}")
    assert "rows of model.init_from are not in its store" in said(train)
    write(rows[300:400], tmp_path / "c.csv")
    train(job, f"model.init_from={parent}")
    assert "From the earlier model" in said(train) and "not in its store" not in said(train)


def test_a_model_whose_store_is_closed_can_still_be_started_from(train, tmp_path, monkeypatch):
    job = settings_for(str(write(shapes(200).drop(columns="price"), tmp_path / "a.csv")))
    parent, listing = train(job), LocalFileSystem.ls

    def refusing(filesystem, path, **options):
        if path.endswith(f"{parent.run}/log"):
            raise PermissionError(path)
        return listing(filesystem, path, **options)

    monkeypatch.setattr(LocalFileSystem, "ls", refusing)
    train(job, f"model.init_from={parent.model}", f"store={tmp_path / 'other'}")
    assert "not in its store" in said(train) and "From the earlier model" in said(train)


@pytest.mark.parametrize("levels", [12, 20])
def test_rows_that_are_equal_by_chance_are_no_obstacle(train, tmp_path, levels):
    cells = np.random.default_rng(levels).integers(levels, size=(1300, 3))
    rows = pd.DataFrame(cells).add_prefix("x").assign(label=np.where(cells[:, 0] % 2, "odd", "even"))
    distinct = write(rows[:1000].drop_duplicates(), tmp_path / "a.csv")
    parent = train(settings_for(str(distinct), dev_fraction=0), "training.max_epochs=1")
    job = settings_for(str(write(rows[1000:], tmp_path / "b.csv")), dev_fraction=0.5)
    train(job, f"model.init_from={parent.model}", "training.max_epochs=1")
    assert "From the earlier model" in said(train)


def test_nor_are_copies_that_are_as_common_as_among_the_training_rows(train, tmp_path):
    rows = shapes(600).drop(columns="price")
    old, dev = pd.concat([rows[:400], rows[:40]]), pd.concat([rows[100:115], rows[400:485]])
    parent = train(settings_for(str(write(old, tmp_path / "a.csv")), dev_fraction=0), "training.max_epochs=1")
    job = settings_for(str(write(rows[500:], tmp_path / "b.csv")), dev=str(write(dev, tmp_path / "c.csv")))
    train(job, f"model.init_from={parent.model}", "training.max_epochs=1")
    assert "From the earlier model" in said(train)


@pytest.mark.parametrize("tick", [0, 1], ids=["same values", "tenure ticks"])
def test_a_larger_holdout_starts_from_scratch_once(project, tick):
    rows = shapes(800).drop(columns="price").assign(tenure=np.arange(800) % 40)
    write(rows[:600], project.data / "0.csv")
    project.retrain(*WARM)
    rows.tenure += tick
    write(rows[:600], project.data / "0.csv")
    project.retrain(*WARM, "tasks.main.dev_fraction=0.4")
    assert SCRATCH in said(project) and "From the earlier model" not in said(project) and not is_warm(project)
    write(rows, project.data / "0.csv")
    assert project.retrain(*WARM, "tasks.main.dev_fraction=0.4").version == 3 and is_warm(project)


def test_so_does_a_dev_file_of_rows_that_were_trained_on(project):
    project.add_rows(400)
    project.retrain(*WARM)
    rows = pd.read_csv(project.data / "0.csv")
    write(rows[:100], project.folder / "dev.csv")
    write(rows[100:], project.data / "0.csv")
    assert project.retrain(*WARM, "tasks.main.dev=dev.csv").version == 2
    assert SCRATCH in said(project) and not is_warm(project)


@pytest.mark.parametrize(("files", "rows"), [(30, 4), (1, 120)], ids=["files", "items"])
@pytest.mark.thorough
def test_a_module_is_held_to_the_same(train, tmp_path, files, rows):
    job = job_for(tmp_path, "own_modules:Points", write_points(tmp_path, range(files), rows), dev_fraction=0.2)
    job["training"]["max_epochs"] = 1
    start = f"model.init_from={train(job).model}"
    train(job, start)
    assert "From the earlier model: 4 of the module's 4 tensors" in said(train) and "not in its store" not in said(
        train
    )
    before = said(train).partition("main: ")[2].partition("\n")[0]
    for change in ("tasks.main.dev_fraction=0.3", "seed=1"):
        train(job, start, change)
        assert f"main: {before}" in said(train)
    with pytest.raises(InputError, match="init_from was trained on"):
        train(job, start, "tasks.main.dev_fraction=0.9")


def test_items_that_were_moved_to_a_dev_file_are_recognised(train, tmp_path):
    job = job_for(tmp_path, "own_modules:Points", write_points(tmp_path / "train", ["all"], 100), dev_fraction=0)
    start = f"model.init_from={train(job).model}"
    job["tasks"]["main"]["dev"] = str(write_points(tmp_path / "dev", ["some"], 30, seed=1))
    for file in tmp_path.glob("train/*/all.npy"):
        points, dev = np.load(file), tmp_path / "dev" / file.parent.name / "some.npy"
        np.save(dev, np.concatenate([np.load(dev), points[:10]]))
        np.save(file, points[10:])
    del job["tasks"]["main"]["dev_fraction"]
    train(job, start)
    assert "180 train, 60 dev items" in said(train) and "20 rows of dev are not scored" in said(train)


def test_a_renamed_task_is_checked_against_the_one_that_is_gone(train, tmp_path):
    job = settings_for(str(write(shapes(300).drop(columns="price"), tmp_path / "a.csv")))
    task = job["tasks"]["main"]
    parent = train(job | {"tasks": {"one": task, "two": task}})
    with pytest.raises(InputError, match=r"dev rows of tasks\.three"):
        train(job | {"tasks": {"one": task, "three": task | {"dev_fraction": 0.4}}}, f"model.init_from={parent.model}")


def test_a_modules_warm_start_gives_way_too(prefect_url, tmp_path):
    job = job_for(tmp_path, "own_modules:Points", write_points(tmp_path / "train", range(30), 4))
    job["training"]["optimizer"] = {"lr": 0.02}
    shardfit.retrain(job, WARM)
    for file in tmp_path.glob("train/*/1*.npy"):
        (folder := tmp_path / "dev" / file.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.move(file, folder)
    job["tasks"]["main"]["dev"] = str(tmp_path / "dev" / "*" / "*.npy")
    assert shardfit.retrain(job, WARM).row_changes["main"].unchanged == 60
    assert not Registry(shardfit.load_config(job)).champion().version.warm_start
