"""What a search may vary, what it suggests, and the config that it writes. Nothing here trains."""

from itertools import islice
from pathlib import Path

import pytest
from samples import settings_for, write_config

import shardfit
from shardfit import InputError
from shardfit.configs.loading import Settings
from shardfit.flows.tuning.advisor import Advisor
from shardfit.flows.tuning.space import Space
from shardfit.flows.tuning.tuned_config import TunedConfig
from shardfit.storage.fs.sources import find_sources
from shardfit.storage.runs.results import Trial

EXAMPLES = Path(__file__).parents[3] / "configs" / "examples"
RATE = "training.optimizer.lr"


def space_of(source, *overrides):
    written = Settings.read(source, overrides)
    return Space(written, written.checked())


def job_with(space, **task):
    return settings_for("train.csv", **task) | {"tune": {"space": space}}


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"model.dropuot": [0]}, "model.dropuot is not a setting. Did you mean model.dropout"),
        ({"dropout": [0]}, "dropout is not a setting"),
        ({"tasks.mian.loss": ["a:b"]}, "'mian' is no task. Did you mean 'main'"),
        ({"model.dropout": [0, 1.5]}, "model.dropout is 1.5"),
        ({"model.dropout": {"low": 0, "high": 1}}, "model.dropout is 1"),
        ({"training.batch_size": {"low": 1.5, "high": 8}}, "batch_size is 1.5"),
        ({RATE: {"low": 0.1, "high": 0.01}}, "low is 0.1 and high is 0.01"),
        ({RATE: {"low": 0, "high": 1, "log": True}}, "no logarithm"),
        ({RATE: {"low": 0.1}}, "A range has two numbers"),
        ({RATE: {"low": 0.1, "high": float("inf")}}, "A range has two numbers"),
        ({RATE: {"low": 0.1, "high": 1, "logs": True}}, "A range has two numbers"),
        ({RATE: {"min": 0.1, "max": 1}}, "Give a list of values, or a range"),
        ({RATE: 0.1}, "has 0.1. Give a list of values, or a range"),
        ({RATE: []}, "has 0 values"),
        ({}, "it has 0 keys"),
        ({"training.optimizer.name": ["sgd", "adam"], "training.optimizer.momentum": [0, 0.9]}, "does nothing while"),
        ({"training.optimizer": [{}], RATE: [0.1]}, "lies within it"),
        ({"training": [{"monitor": "loss"}]}, "is a whole section"),
        ({"training.monitor": ["loss"]}, "changes the score"),
        ({"training.max_minutes": [1, 2]}, "depend on timing"),
        ({"tasks.main.dev_fraction": [0.1, 0.2]}, "changes the dev rows"),
        ({"tasks.main.weight": [1, 2]}, "or the score"),
        ({"tasks.main.ignore": [[], ["mass"]]}, "held out unless tasks.main.dev is set"),
        ({"compute.workers": [1, 2]}, "has no effect"),
        ({"model.encoder.vectors": ["s3://me:hunter2@bucket/a.txt"]}, "may hold a credential"),
    ],
)
def test_a_bad_space_is_refused(space, message):
    with pytest.raises(InputError, match=message) as refusal:
        space_of(job_with(space))
    assert "tune.space" in str(refusal.value) and "hunter2" not in str(refusal.value)


def test_keys_that_need_each_other_or_a_dev_file_are_taken():
    space_of(job_with({"training.optimizer.name": ["sgd", "rmsprop"], "training.optimizer.momentum": [0, 0.9]}))
    space = space_of(job_with({"tasks.main.ignore": [[], ["mass"]]}, dev="dev.csv"), "tune.space.seed=[1, 2]")
    assert list(space.dimensions) == ["seed", "tasks.main.ignore"]
    with pytest.raises(InputError, match="no score"):
        space_of(job_with(None), "training.monitor=last")


@pytest.mark.parametrize(
    "name", ["classification", "regression", "text", "mixed", "own-network", "signs", "pretrained"]
)
def test_the_default_space_keeps_the_kind_of_network(name):
    space, config = space_of(EXAMPLES / f"{name}.yaml"), shardfit.load_config(EXAMPLES / f"{name}.yaml")
    assert RATE in space.dimensions
    for tried in map(space.config_for, space.probes()):
        assert bool(tried.model.members) == bool(config.model.members) and tried.tasks == config.tasks


def test_suggestions_have_the_keys_types_and_close_in_on_the_best():
    ranges = {"training.clip_norm": {"low": 1, "high": 100}, "training.batch_size": {"low": 8, "high": 64, "log": True}}
    job = job_with(ranges | {"model.dropout": {"low": 0.5, "high": 0.501}})
    advisor, ended = Advisor(space_of(job), shardfit.load_config(job)), []
    for number in range(1, 31):
        values = next(advisor.suggestions(number, ended, []))
        score = -abs(values["training.clip_norm"] - 80)
        facts = {"run": "", "dev": {}, "epochs": 1, "depends_on_timing": ()}
        ended.append(Trial(number=number, settings=values, state="complete", score=score, scores=(score,), **facts))
    assert {tuple(map(type, each.settings.values())) for each in ended} == {(float, int, float)}
    assert len({each.settings["model.dropout"] for each in ended}) > 10
    # At random, one in five would be this near.
    assert sum(each.score > -10 for each in ended[15:]) >= 8
    assert list(islice(advisor.suggestions(20, ended[:19], []), 1)) == [ended[19].settings]


def test_as_many_trials_as_a_grid_has_cells_try_them_all():
    job = job_with({"model.dropout": [0, 0.1, 0.2, 0.3], "training.batch_size": {"low": 8, "high": 12}})
    cells = [{"model.dropout": a, "training.batch_size": b} for a in (0, 0.1, 0.2, 0.3) for b in range(8, 13)]
    advisor = Advisor(space_of(job), shardfit.load_config(job))
    for number, last in enumerate(cells):
        assert last in islice(advisor.suggestions(number, [], [each for each in cells if each != last]), 30)


def written_for(source, *overrides, values=None):
    written = Settings.read(source, overrides)
    output = TunedConfig(written, written.checked())
    return output.path, output.write(values or {RATE: 1e-05})


@pytest.mark.parametrize("name", ["regression.yaml", "own-network.yaml", "signs.yaml", "mtl-requests.conf"])
def test_the_tuned_config_means_the_same_from_another_folder(name, tmp_path):
    for source in (EXAMPLES / name, shardfit.load_config(EXAMPLES / name)):
        path, _ = written_for(source, f"tune.output={tmp_path / 'a' / 'b.yaml'}", "seed=3")
        assert (
            shardfit.load_config(path).model_dump()
            == shardfit.load_config(source, [f"{RATE}=1e-5", "seed=3"]).model_dump()
        )


def test_the_tuned_config_replaces_only_itself(tmp_path):
    config = Path(write_config(job_with(None) | {"store": "runs"}, tmp_path / "job.yaml"))
    path, _ = written_for(config)
    assert "train: train.csv" in path.read_text() and str(tmp_path) not in path.read_text()
    assert written_for(config, values={RATE: 0.5})[0] == path and "lr: 0.5" in path.read_text()
    with pytest.raises(InputError, match="is the config itself"):
        written_for(path, f"tune.output={path.name}")
    path.write_text(edited := path.read_text() + "seed: 1\n")
    with pytest.raises(InputError, match="which tune did not write as it is now"):
        written_for(config)
    with pytest.raises(InputError, match="Cannot write"):
        written_for(config, "tune.output=job.yaml/a.yaml")
    assert path.read_text() == edited and sorted(tmp_path.iterdir()) == [path, config]


def test_the_tuned_config_has_no_credentials(tmp_path):
    job = settings_for("https://127.0.0.1/a.csv?token=hunter2") | {"store": str(tmp_path)}
    path, keys = written_for(
        job, "tracking.mlflow=postgresql://me:hunter2@127.0.0.1/db?password=hunter2&sslmode=require"
    )
    assert "hunter2" not in path.read_text() and keys == ["tasks.main.train", "tracking.mlflow"]
    assert shardfit.load_config(path).tracking.mlflow == "postgresql://me@127.0.0.1/db?sslmode=require"
    with pytest.raises(InputError, match="hides a part"):
        find_sources(shardfit.load_config(path).tasks["main"].train, "train")


def test_the_default_space_keeps_the_ensemble():
    space = space_of(job_with(None) | {"model": {}})
    assert {space.config_for(values).model.members for values in space.probes()} == {4} and space.includes_config


@pytest.mark.parametrize(
    ("space", "includes"),
    [
        ({RATE: {"low": 0.001, "high": 0.01}, "model.dropout": [0, 0.1]}, True),
        ({RATE: {"low": 0.001, "high": 0.01}, "model.dropout": [0.1, 0.2]}, False),
        ({RATE: {"low": 0.01, "high": 0.1}}, False),
        ({"training.optimizer.weight_decay": {"low": 0, "high": 1}}, False),
        ({"model.hidden": [[96, 96, 96], [8]]}, False),
        ({"model.hidden": [[96, 96, 96], [8]], "model.members": [4]}, True),
    ],
)
def test_the_config_is_tried_only_if_the_space_includes_it(space, includes):
    assert space_of(job_with(space) | {"model": {}}).includes_config == includes
