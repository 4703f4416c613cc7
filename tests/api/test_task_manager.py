from collections import Counter

import pytest
import torch
from corpus import as_columns, requests, text_job
from samples import log_entries, shapes_job, write_config

import shardfit
from shardfit.flows.runtime.progress import listening
from shardfit.learning.networks.network import Network


@pytest.fixture
def job(tmp_path):
    job = text_job(tmp_path, "intent", "entities", count=400)
    (tmp_path / "train.conll").write_text(as_columns(requests(4)))
    for task in job["tasks"].values():
        task["dev_fraction"] = 0
    return job | {"parallel": {"shards_per_epoch": 4}}


def test_it_describes_the_job(job):
    manager = shardfit.TaskManager(job)
    assert [(task.index, task.name, task.rows["train"]) for task in manager.tasks] == [
        (0, "entities", 4),
        (1, "intent", 400),
    ]
    assert (manager.task_count, manager.indices, manager.shards_per_epoch) == (2, range(2), 4)
    assert (manager.max_epochs, manager.epoch_patience) == (1, manager.get_int("training.patience"))
    assert [shard.rows for shard in manager.shards] == [{"entities": 1, "intent": 100}] * 4


def test_settings_are_typed(job):
    manager = shardfit.TaskManager(job)
    assert (manager.get_float("training.optimizer.lr"), manager.get_bool("model.encoder.highway")) == (0.02, False)
    assert manager.get_strings("tasks.intent.train") == [job["tasks"]["intent"]["train"]]
    assert (manager.get_str("no.such", "fallback"), manager.contains("name"), manager.contains("no")) == (
        "fallback",
        True,
        False,
    )
    for key, message in {"no.such": "no.such is not set", "name": "name is 'requests'"}.items():
        with pytest.raises(shardfit.InputError, match=message):
            manager.get_int(key)


def test_sentences_are_every_example_once_in_the_order_of_training(job, train, monkeypatch):
    seen, loss = [], Network.loss

    def recording(network, task, outputs, examples, custom):
        seen.extend((task, row) for row in examples["row"].tolist())
        return loss(network, task, outputs, examples, custom)

    monkeypatch.setattr(Network, "loss", recording)
    train(job, "parallel.replicas=1")
    manager, rows = shardfit.TaskManager(job), {"intent": requests(400), "entities": requests(4)}
    walked = [(task.name, example.get("tokens") or example["text"].split()) for task, example in manager.sentences()]
    assert sorted(seen) == [(task, row) for task in sorted(rows) for row in range(len(rows[task]))]
    assert walked == [(task, rows[task][row].words) for task, row in seen]
    assert [task.name for task, _ in manager.sentences(seed=1)].count("entities") == 4
    assert list(manager.sentences(seed=1)) != list(manager.sentences())


def test_temperature_repeats_the_small_task_evenly_and_drops_nothing(job):
    walked = list(shardfit.TaskManager(job, ["training.temperature=2"]).sentences())
    assert Counter(task.name for task, _ in walked) == {"entities": 40, "intent": 400}
    assert set(Counter(str(example) for task, example in walked if task.name == "entities").values()) == {10}


def test_batches_hold_rows_of_like_length(job):
    manager = shardfit.TaskManager(job, ["parallel={replicas: 1}"])
    lengths = torch.tensor(
        [len(example["text"].split()) for task, example in manager.sentences() if task.name == "intent"]
    )
    assert sum(len(batch) * batch.max() for batch in lengths.split(16)) < 1.05 * lengths.sum()


@pytest.mark.parametrize(
    ("model", "defaults"),
    [
        ({}, "for an ensemble. In force: optimizer muon, dropout 0, max_epochs 30, patience 5, a refit"),
        ({"hidden": [8], "members": 2}, "for an ensemble. In force: optimizer muon, dropout 0,"),
        (
            {"hidden": [8]},
            "for a plain network, which model.hidden chooses unless model.members is set. "
            "In force: optimizer adam, dropout 0.3, max_epochs 100, patience 10, no refit",
        ),
    ],
)
def test_plan_says_which_defaults_are_in_force(model, defaults, cli, tmp_path):
    job = shapes_job(tmp_path) | {"model": model, "training": {}}
    job["tasks"]["main"].pop("refit", None)
    _, output, _ = cli("plan", write_config(job, tmp_path / "job.yaml"))
    assert f"Defaults: {defaults}" in " ".join(output.split())


def test_a_runs_first_line_says_which_defaults_are_in_force(train, tmp_path):
    job = shapes_job(tmp_path) | {"model": {"hidden": [8]}, "training": {"max_epochs": 1}}
    events = []
    with listening(events.append):
        train(job)
    (line,) = [line for line in map(str, events) if line.startswith("Starting run")]
    assert "Defaults for a plain network, which model.hidden chooses" in line
    assert line.endswith("optimizer adam, dropout 0.3, max_epochs 1, patience 10, no refit")


def test_plan_prints_it_without_training(job, cli, tmp_path):
    status, output, _ = cli("plan", write_config(job, tmp_path / "job.yaml"))
    assert status == 0 and ["intent", "text", "1", "3", "400", "0", "40", "400", "100"] in map(
        str.split, output.splitlines()
    )
    assert f"{shardfit.TaskManager(job).count_parameters()[0]:,} trained" in output
    for line in ("Rounds per epoch: 2", "kB read", "Requests per round: 4 reads, 7 writes, 9 others"):
        assert line in " ".join(output.split())
    assert log_entries(job["store"]) == []
