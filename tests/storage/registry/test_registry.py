import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from samples import Project, shapes

import shardfit
from shardfit import InputError, StoreError
from shardfit.storage.runs.run_history import RunHistory

ANY_IS_BETTER = "retrain.margin=-1"


@pytest.fixture(scope="module")
def original(prefect_url, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("registry"))
    for _ in range(3):
        project.add_rows(300)
        project.retrain(ANY_IS_BETTER)
    return project


@pytest.fixture
def project(original, tmp_path):
    """Three versions, in a store that was moved."""
    shutil.copytree(original.folder, tmp_path, dirs_exist_ok=True)
    return Project(tmp_path)


def test_a_version_says_where_it_came_from(project, cli):
    listing = json.loads(cli("models", project.config, "--json")[1])
    versions = listing["versions"]
    assert listing["champion"] == 3
    assert [(each["number"], each["parent"]) for each in versions] == [(1, None), (2, 1), (3, 2)]
    assert len({each["data_fingerprint"] for each in versions}) == 3
    assert torch.__version__.startswith(versions[0]["libraries"]["torch"])
    assert versions[0]["config"]["tasks"]["main"]["target"] == "label"
    assert shardfit.load(versions[1]["model"]).weights_sha256 == versions[1]["result"]["weights_sha256"]
    assert re.search(r"^ *3 +champion ", cli("models", project.config)[1], re.MULTILINE)


def test_runs_say_what_became_of_them(project, cli):
    project.shuffle_labels()
    project.retrain(accept_data=True)
    shardfit.train(project.config, ["seed=5"])
    runs = json.loads(cli("runs", project.config, "--json")[1])["runs"]
    assert [run["state"] for run in runs] == ["promoted"] * 3 + ["rejected", "trained"]
    assert f"{runs[3]['run']} was rejected. On 'main'" in cli("runs", project.config)[1]


def test_a_config_stands_for_its_champion(project, cli):
    data, folders = project.data / "0.csv", [project.registry.find(number).folder for number in (1, 3)]
    assert cli("predict", project.config, data)[1] == cli("predict", folders[1], data)[1]
    assert cli("evaluate", f"{project.config}@1", data)[1] == cli("evaluate", folders[0], data)[1]
    assert cli("evaluate", f"{project.config}@1", data)[1] != cli("evaluate", project.config, data)[1]


def test_a_rollback_lasts_until_new_data_gives_a_better_model(project, cli):
    assert "Version 2 is the champion" in cli("rollback", project.config)[1]
    skipped = project.retrain(ANY_IS_BETTER)
    assert (skipped.decision, skipped.version) == ("skipped", 2) and "since rolled back" in skipped.reason
    # Another setting that leads to the same weights must not bring them back either.
    assert "very weights of version 3" in project.retrain(ANY_IS_BETTER, "training.patience=9").reason
    assert shardfit.load(project.config).weights_sha256 == project.registry.promotions[2].weights_sha256
    project.add_rows(1500)
    assert project.retrain().version == 4 and project.registry.find().version.parent == 2
    cli("rollback", project.config, "--to", 3)
    assert project.registry.champion_number == 3


def test_a_decision_holds_only_against_the_champion_that_it_saw(project):
    stale = project.registry
    project.registry.roll_back()
    with pytest.raises(StoreError, match="Another process made version 2 the champion"):
        stale.roll_back(1)
    assert project.registry.champion_number == 2


def test_a_damaged_version_is_not_rolled_back_to(project, cli):
    weights = Path(str(project.registry.find(2).folder), "weights.safetensors")
    weights.write_bytes(weights.read_bytes()[:-1] + b"?")
    status, _, message = cli("rollback", project.config)
    assert status and "weights.safetensors" in message and project.registry.champion_number == 3


def test_retention_keeps_the_champion_and_what_train_made(project):
    own = shardfit.train(project.config, ["seed=5"])
    project.registry.roll_back(1)
    assert project.retrain("retrain.keep=1").decision == "skipped"
    registry, home = project.registry, project.store / "sample"
    assert registry.kept() == [1, 3] and len(registry.folders.folders()) == 2
    runs = {own.run, registry.promotions[1].run, registry.promotions[3].run}
    assert {path.name for path in (home / "runs").iterdir()} == runs
    assert len(list((home / "prepared").iterdir())) == 3
    assert len(shardfit.load(project.config).predict(shapes(5))) == 5
    with pytest.raises(InputError, match=r"no longer has version 2\. It has 1, 3"):
        shardfit.load(f"{project.config}@2")


def test_retention_spares_a_run_in_progress_but_not_a_dead_one(project, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("shardfit.flows.training.epochs.save_best", lambda *_: 1 / 0)
        project.retrain("seed=1")
    unfinished = RunHistory(project.registry.home / "runs" / project.registry.attempts[-1].run)
    with unfinished.lease.held(60):
        project.retrain("seed=2", "retrain.keep=1")
    assert unfinished.blocks.names()
    assert project.retrain("seed=2", "retrain.keep=1").decision == "skipped"
    assert not Path(unfinished.folder.url).exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["rollback", "sample.yaml", "--to", "7"], "has no version 7. It has 1, 2, 3."),
        (["rollback", "sample.yaml", "--to", "3"], "Version 3 already is the champion"),
        (["predict", "sample.yaml@0", "data/0.csv"], "has no version 0."),
        (["predict", "sample.yaml@best", "data/0.csv"], "Write its number"),
        (["predict", "sample.yaml", "data/0.csv", "--set", "store=elsewhere"], "has no champion yet"),
        (["rollback", "sample.yaml", "--set", "store=elsewhere"], "has no champion yet"),
        (["export", "sample.yaml", "--onnx", "--set", "store=elsewhere"], "has no champion yet"),
        (["report", "sample.yaml", "-o", "data/0.csv"], "End its name in .html"),
        (["export", "sample.yaml", "-o", "data/0.csv"], "End its name in .onnx"),
        (["predict", "sample.yaml", "data/0.csv", "data/1.csv"], "Put a glob in quotes"),
        (["report", "sample.yaml", "--run", "nope"], "has no run named 'nope'"),
    ],
)
def test_what_does_not_exist_gets_one_message(project, cli, arguments, message):
    status, out, err = cli(*arguments)
    assert (status, out) == (2, "") and message in " ".join(err.split())
