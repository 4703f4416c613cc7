"""No run starts from a model that has trained on its dev rows."""

import shutil

import numpy as np
import pandas as pd
import pytest
from own_modules import job_for, write_points
from samples import Project, said, settings_for, shapes, write

import shardfit
from shardfit import InputError

SCRATCH = "from scratch: the champion was trained on rows that are now held out"
WARM = ["retrain={warm_start: true, margin: -1}"]


@pytest.fixture
def project(prefect_url, tmp_path):
    return Project(tmp_path)


def is_warm(project):
    return project.registry.champion().version.warm_start


def test_init_from_is_refused_with_the_share_of_dev_rows_that_it_has_seen(train, tmp_path):
    rows = shapes(500).drop(columns="price")
    parent = train(settings_for(str(write(rows[:300], tmp_path / "a.csv")), dev_fraction=0)).model
    job = settings_for(str(write(rows[400:], tmp_path / "b.csv")), dev=str(write(rows[260:360], tmp_path / "c.csv")))
    copy = shutil.copytree(parent, tmp_path / "copy")
    for start, store in ((parent, tmp_path / "other"), (copy, job["store"])):
        with pytest.raises(InputError, match=r"init_from was trained on about 40% of the dev rows of tasks\.main"):
            train(job, f"model.init_from={start}", f"store={store}")
    train(job, f"model.init_from={copy}", f"store={tmp_path / 'far'}")
    assert "prepared data is not in its store" in said(train)
    write(rows[300:400], tmp_path / "c.csv")
    train(job, f"model.init_from={parent}")
    assert "From model.init_from" in said(train) and "not in its store" not in said(train)


@pytest.mark.parametrize("levels", [3, 7, 12, 20])
def test_rows_that_are_equal_by_chance_are_no_obstacle(train, tmp_path, levels):
    cells = np.random.default_rng(levels).integers(levels, size=(1300, 3))
    rows = pd.DataFrame(cells).add_prefix("x").assign(label=np.where(cells[:, 0] % 2, "odd", "even"))
    parent = train(settings_for(str(write(rows[:1000], tmp_path / "a.csv")), dev_fraction=0), "training.max_epochs=1")
    job = settings_for(str(write(rows[1000:], tmp_path / "b.csv")), dev_fraction=0.5)
    train(job, f"model.init_from={parent.model}", "training.max_epochs=1")
    assert "From model.init_from" in said(train)


@pytest.mark.parametrize("tick", [0, 1], ids=["same values", "tenure ticks"])
def test_a_larger_holdout_starts_from_scratch_once(project, tick):
    rows = shapes(800).drop(columns="price").assign(tenure=np.arange(800) % 40)
    write(rows[:600], project.data / "0.csv")
    project.retrain(*WARM)
    rows.tenure += tick
    write(rows[:600], project.data / "0.csv")
    project.retrain(*WARM, "tasks.main.dev_fraction=0.4")
    assert SCRATCH in said(project) and "From model.init_from" not in said(project) and not is_warm(project)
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
def test_a_module_is_held_to_the_same(train, tmp_path, files, rows):
    job = job_for(tmp_path, "own_modules:Points", write_points(tmp_path, range(files), rows), dev_fraction=0.2)
    job["training"]["max_epochs"] = 1
    start = f"model.init_from={train(job).model}"
    train(job, start)
    assert "From model.init_from" in said(train) and "not in its store" not in said(train)
    for change in ("tasks.main.dev_fraction=0.5", "seed=1"):
        with pytest.raises(InputError, match="init_from was trained on"):
            train(job, start, change)


def test_a_modules_warm_start_gives_way_too(prefect_url, tmp_path):
    job = job_for(tmp_path, "own_modules:Points", write_points(tmp_path / "train", range(30), 4))
    job["training"]["optimizer"] = {"lr": 0.02}
    shardfit.retrain(job, WARM)
    for file in tmp_path.glob("train/*/1*.npy"):
        (folder := tmp_path / "dev" / file.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.move(file, folder)
    job["tasks"]["main"]["dev"] = str(tmp_path / "dev" / "*" / "*.npy")
    assert shardfit.retrain(job, WARM).challenger.weights_sha256 == shardfit.train(job).weights_sha256
