import re
from pathlib import Path

import pytest

from shardfit import Config, InputError, load_config
from shardfit.configs.keys import dotted_keys

ROOT = Path(__file__).parent.parent
FIVE_LINES = "name: income\ntasks:\n  income:\n    type: classification\n    train: data/train.csv\n    target: y\n"


@pytest.fixture
def path(tmp_path):
    (tmp_path / "job.yaml").write_text(FIVE_LINES)
    return tmp_path / "job.yaml"


def test_every_key_has_a_description():
    assert [key for key, field in dotted_keys() if not field.description] == []


def test_relative_paths_start_at_the_config_file(path):
    config = load_config(path, ["tasks.income.test=[../test.csv, 's3://bucket/more.csv', ~/own.csv]"])
    assert config.store == str(path.parent / "runs")
    assert config.tasks["income"].train == (str(path.parent / "data" / "train.csv"),)
    expected = (str(path.parent.parent / "test.csv"), "s3://bucket/more.csv", str(Path.home() / "own.csv"))
    assert config.tasks["income"].test == expected


def test_overrides_are_read_as_yaml(path):
    config = load_config(path, ["training.optimizer.lr=1e-4", "model.hidden=[8, 4]", "tasks.income.target=no"])
    assert (config.training.optimizer.lr, config.model.hidden, config.tasks["income"].target) == (1e-4, (8, 4), "no")


def test_a_config_survives_json(path):
    config = load_config(path, ["training.optimizer={name: sgd, momentum: 0.5}"])
    assert Config.model_validate_json(config.model_dump_json()) == config


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("training.max_epoch=3", "training.max_epoch is not a setting. Did you mean training.max_epochs?"),
        ("training.lr=0.1", "Did you mean training.optimizer.lr?"),
        ("epochs=3", "Did you mean training.max_epochs?"),
        ("tasks.income.taget=y", "Did you mean tasks.income.target?"),
        ("tasks.other={type: regression, train: a.csv}", "tasks.other.target is missing"),
        ("tasks.income.type=regresion", "tasks.income.type is 'regresion'. Input should be 'classification' or"),
        ("model.dropout=1.5", "model.dropout is 1.5. Input should be less than 1"),
        ("training.optimizer.lr=.nan", "training.optimizer.lr is nan"),
        ("training.optimizer=sgd", "training.optimizer is 'sgd', but it needs keys under it: name, lr"),
        ("training.optimizer.momentum=0.9", "momentum is 0.9, but it does nothing while name is 'adam'"),
        ("parallel.outer_lr=0.5", "set sync to diloco"),
        ("parallel={replicas: 4, shards_per_epoch: 2}", "leaves some of the 4 replicas idle"),
        ("tasks.income.ignore=y", "ignore lists the target"),
        ("tasks.income.read.encoding=klingon", "is 'klingon'. Use an encoding's name"),
        ("name=../up", "name is '../up'"),
        ("seed", "is not KEY=VALUE"),
    ],
)
def test_a_bad_setting_is_named_with_its_fix(path, override, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_config(path, [override])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no settings"),
        (b"a,b\n1,2\n", "holds no settings"),
        (FIVE_LINES.encode() + b"name: again\n", "line 7 is not valid YAML: found duplicate key"),
        (b"name: a\ntasks:\n\tx: 1\n", "line 3 is not valid YAML"),
        (b"name: !!python/object/apply:os.getcwd []\n", "not valid YAML"),
        (b"name: caf\xe9\n", "Save the config as UTF-8"),
    ],
)
def test_a_bad_file_is_named(path, content, message):
    path.write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_config(path)


@pytest.mark.parametrize("example", sorted((ROOT / "configs" / "examples").glob("*.yaml")), ids=lambda path: path.name)
def test_examples_train(example, train, tmp_path):
    result = train(example, f"store={tmp_path}", "training.max_epochs=2", "compute={engine: inline, device: cpu}")
    assert result.epochs == 2
    assert all(splits["dev"] for splits in result.metrics.values())
