import re
import sys
from pathlib import Path

import pytest

from shardfit import Config, InputError, load_config
from shardfit.configs.keys import dotted_keys

ROOT = Path(__file__).parents[2]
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
        ("tasks.other={type: regression, train: a.csv}", "tasks.other: target is missing"),
        ("tasks.income.type=regresion", "tasks.income.type is 'regresion'. Input should be 'classification', "),
        ("model.dropout=1.5", "model.dropout is 1.5. Input should be less than 1"),
        ("training.optimizer.lr=.nan", "training.optimizer.lr is nan"),
        ("training.optimizer=sgd", "training.optimizer is 'sgd', but it needs keys under it: name, lr"),
        ("training.optimizer.momentum=0.9", "momentum is 0.9, but it does nothing while name is 'adam'"),
        ("parallel.outer_lr=0.5", "set sync to diloco"),
        ("parallel={replicas: 4, shards_per_epoch: 2}", "leaves some of the 4 replicas idle"),
        ("parallel.work_load=[1, 2, 3]", "work_load is [1.0, 2.0, 3.0], but replicas is 2"),
        ("parallel={sync: allreduce, shards_per_epoch: 3}", "Make it a multiple of replicas"),
        ("parallel={sync: allreduce, drop_stragglers: true}", "does nothing while sync is 'allreduce'"),
        ("parallel={sync: async, sync_fraction: auto}", "async has no rounds to time"),
        ("parallel={sync_fraction: 0.5, shards_per_epoch: 4}", "does nothing while sync_fraction is 0.5"),
        ("parallel.sync_fraction=2", "parallel.sync_fraction is 2. Use a share above 0"),
        ("parallel={drop_stragglers: true, min_share: 0.9}", "can drop none of 2 replicas"),
        ("parallel.error_feedback=true", "does nothing while compression is 'none'"),
        ("training={batch_size: 4, total_batch_size: 8}", "Remove one of them"),
        ("compute.route=store", "does nothing unless parallel.sync is allreduce"),
        ("tasks.income.ignore=y", "ignore lists the target"),
        ("tasks.income.read.encoding=klingon", "is 'klingon'. Use an encoding's name"),
        ("tasks.income.type=text", "a text task needs text"),
        ("tasks.income.inference=viterbi", "does nothing while type is 'classification'"),
        ("tasks.income.loss=my_loss", "Write it as package.module:function"),
        ("model.encoder.rnn=gru", "encoder.rnn does nothing for the text columns of a table"),
        ("model.encoder={pretrained: a/b, rnn: gru}", "rnn is for the built-in encoder"),
        ("model.encoder.freeze=all", "freeze does nothing without pretrained"),
        ("training.monitor=incom.auc", "monitor is 'incom.auc'"),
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
        (b"name: a\ntasks:\n\tx: 1\n  y: 1\n", "line 3 is not valid YAML"),
        (b"name: !!python/object/apply:os.getcwd []\n", "not valid YAML"),
        (b"name: caf\xe9\n", "Save the config as UTF-8"),
    ],
)
def test_a_bad_file_is_named(path, content, message):
    path.write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_config(path)


EXAMPLES = sorted(path for path in (ROOT / "configs" / "examples").iterdir() if path.suffix in (".yaml", ".conf"))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_examples_load_and_train(example, train, tmp_path):
    if (config := load_config(example)).model.encoder.pretrained or config.name in ("lora", "intents"):
        return  # It loads, and training it would need the hub.
    result = train(example, f"store={tmp_path}", "training.max_epochs=1", "compute={engine: inline, device: cpu}")
    assert all(splits["dev"] for splits in result.metrics.values())


HOCON = """
mtl {
  numberOfTasks = 2
  maxEpochs = 7
  epochPatience = 3
  shardsPerEpoch = 4
  learningRate = 0.01
  trainer = rmsprop
  batchSize = 8
  layers {
    initial { learnedWordEmbeddingSize = 20, charEmbeddingSize = 6, charRnnStateSize = 5, posTagEmbeddingSize = 4
              neTagEmbeddingSize = -1, distanceEmbeddingSize = 3, useIsPredicate = true, c2i = "c2i-en.txt" }
    intermediate1 { rnnStateSize = 12, type = gru, useHighwayConnections = true, dropoutProb = 0.1 }
    intermediate2 { rnnStateSize = 9, type = lstm, dropoutProb = 0.1 }
  }
  task1 { name = "En NER", train = ner.conll, dev = dev.conll
          layers.final { inference = viterbi, nonlinearity = tanh } }
  task2 { name = roles, train = srl.conll, type = dual, weight = 0.5 }
}
shardfit.seed = 4
"""


def test_hocon_gives_the_same_config_as_yaml_and_names_what_it_cannot_honour(tmp_path, caplog):
    (tmp_path / "mtl-x.conf").write_text(HOCON)
    encoder = {"word_size": 20, "character_size": 6, "character_state": 5, "pos_size": 4, "distance_size": 3}
    encoder |= {"predicate_flag": True, "hidden": [12, 9], "rnn": "gru", "highway": True}
    expected = {
        "name": "mtl-x",
        "seed": 4,
        "tasks": {
            "En NER": {"type": "tagging", "train": "ner.conll", "dev": "dev.conll", "inference": "viterbi"},
            "roles": {"type": "dual", "train": "srl.conll", "weight": 0.5},
        },
        "model": {"dropout": 0.1, "head_hidden": 0, "encoder": encoder},
        "training": {"max_epochs": 7, "patience": 3, "batch_size": 8, "optimizer": {"name": "rmsprop", "lr": 0.01}},
        "parallel": {"shards_per_epoch": 4},
    }
    assert load_config(tmp_path / "mtl-x.conf") == Config.model_validate(expected, context={"base": tmp_path})
    left_over = "mtl.layers.initial.c2i, mtl.layers.intermediate2.type, mtl.task1.layers.final.nonlinearity."
    assert caplog.messages[0].endswith(left_over)


@pytest.mark.parametrize(
    ("content", "message"),
    [("mtl { numberOfTasks = 1 }", "mtl.task1.name is missing"), ("mtl { a = [", "not valid HOCON")],
)
def test_bad_hocon(tmp_path, content, message):
    (tmp_path / "a.conf").write_text(content)
    with pytest.raises(InputError, match=message):
        load_config(tmp_path / "a.conf")


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    (tmp_path / "a.conf").write_text(HOCON)
    monkeypatch.setitem(sys.modules, "pyhocon", None)
    with pytest.raises(InputError, match=r"needs the package pyhocon.*\.\[hocon\]"):
        load_config(tmp_path / "a.conf")
