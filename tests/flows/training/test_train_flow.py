import json
import re
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from oracles import on
from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.sorting import FlowRunSort
from samples import log_entries, said, settings_for, shapes, shapes_job, write

import shardfit
from shardfit.learning.networks.network import Network
from shardfit.tasks.dask import worker_pool as worker_pool

FAST = "training.optimizer.lr=0.01"


def latest_flow_run():
    with get_client(sync_client=True) as client:
        return client.read_flow_runs(sort=FlowRunSort.START_TIME_DESC, limit=1)[0]


def test_each_shard_and_partition_is_a_prefect_task(train, recorded_tasks, cluster, tmp_path):
    train(shapes_job(tmp_path), on(cluster), "parallel={shards_per_epoch: 4, partitions: 3}")
    expected = {"prepare": 1, "initialize": 1, "train": 8, "reduce": 12, "evaluate": 2, "save": 1}
    of_run, deadline = FlowRunFilter(id={"any_": [latest_flow_run().id]}), time.monotonic() + 60
    with get_client(sync_client=True) as client:
        while True:  # The server records task runs in the background.
            names = [run.name for run in client.read_task_runs(flow_run_filter=of_run) if run.state_name == "Completed"]
            if len(names) >= sum(expected.values()) or time.monotonic() > deadline:
                break
            time.sleep(0.5)
    assert Counter(name.split()[0] for name in names) == expected
    assert "train epoch 2, round 4, shard 3" in names


def test_a_file_sorted_by_label_trains_as_well_as_a_mixed_one(train, tmp_path):
    frame, test = shapes(1500).drop(columns="price"), str(write(shapes(1000, seed=1), tmp_path / "test.csv"))
    mixed, by_label = (
        train(settings_for(str(write(table, tmp_path / "a.csv")), test=test), FAST).metrics["main"]["test"]["accuracy"]
        for table in (frame, frame.sort_values("label"))
    )
    assert mixed > 0.88 and by_label > mixed - 0.02


def test_every_row_is_seen_once_per_epoch(train, tmp_path, monkeypatch):
    """103 numbered rows, batches of 10, 3 shards."""
    frame = pd.DataFrame({"x": np.arange(103) % 5, "id": np.arange(103)})
    seen, forward = [], Network.forward

    def recording(network, task, examples):
        target = network.tasks[task].target
        seen.extend((examples["target"] * target.deviation + target.mean).round().tolist())
        return forward(network, task, examples)

    monkeypatch.setattr(Network, "forward", recording)
    job = settings_for(str(write(frame, tmp_path / "a.csv")), "id", type="regression", dev_fraction=0)
    result = train(job, "training.batch_size=10", "parallel.shards_per_epoch=3")
    assert sorted(seen[:103]) == sorted(seen[103:]) == list(range(103))
    assert result.rows == {"main": 103}


def test_files_of_0_1_7_and_1000_rows_on_8_replicas(train, cluster, tmp_path):
    for rows in (0, 1, 7, 1000):
        write(shapes(rows, seed=rows), tmp_path / f"part-{rows}.csv")
    job = settings_for(str(tmp_path / "part-*.csv"), dev_fraction=0)
    assert train(job, on(cluster), "parallel.replicas=8").rows == {"main": 1008}
    assert [entry["examples"] for entry in log_entries(job["store"], "round")] == [{"main": 1008}] * 2


def test_more_shards_than_rows(train, cluster, tmp_path):
    job = settings_for(
        str(write(pd.DataFrame({"x": [1, 2, 3], "label": list("aba")}), tmp_path / "a.csv")), dev_fraction=0
    )
    assert train(job, on(cluster), "parallel={replicas: 2, shards_per_epoch: 8}").epochs == 2
    assert [entry["examples"]["main"] for entry in log_entries(job["store"], "round")] == [2, 1, 2, 1]


@pytest.fixture(scope="module")
def overfit(train, tmp_path_factory):
    """A run on few, noisy rows, whose dev score peaks early."""
    folder, frame = tmp_path_factory.mktemp("overfit"), shapes(160).drop(columns="price")
    frame.loc[::4, "label"] = frame.label[::4].map({"big": "small", "small": "big"})
    job = settings_for(str(write(frame[:80], folder / "a.csv")), dev=str(write(frame[80:], folder / "dev.csv")))
    job["training"] = {"max_epochs": 50, "patience": 4, "optimizer": {"lr": 0.01}}
    return job, train(job)


def test_patience_stops_the_run_and_the_best_epoch_is_saved(overfit):
    job, result = overfit
    scores = [entry["score"] for entry in log_entries(job["store"], "epoch")]
    assert result.best_epoch == np.argmax(scores) + 1 == result.epochs - 4 == len(scores) - 4
    measured = shardfit.load(result.model).evaluate(job["tasks"]["main"]["dev"])
    assert measured == pytest.approx(result.metrics["main"]["dev"], abs=1e-12)


def test_a_finished_run_keeps_only_the_best_weights_and_the_last_checkpoint(overfit):
    job, result = overfit
    rounds = log_entries(job["store"], "round")
    last = set(re.findall(r"[\w-]+\.safetensors", json.dumps(rounds[-1]["checkpoint"])))
    best = {block["name"] for block in rounds[result.best_epoch - 1]["checkpoint"]["weights"]}
    assert {path.name for path in Path(job["store"]).glob("*/runs/*/blocks/*")} == best | last


def test_a_finished_run_returns_without_a_worker(train, overfit, monkeypatch):
    job, result = overfit
    monkeypatch.delattr(worker_pool, "local_cluster")
    assert train(job, "compute.engine=dask") == result
    assert "already finished" in said(train)


def test_changing_the_limits_gives_what_a_fresh_run_would(train, tmp_path):
    job = shapes_job(tmp_path)
    fresh = {n: train(job, f"store={tmp_path / str(n)}", f"training.max_epochs={n}") for n in (1, 5)}
    short = train(job)
    longer = train(job, "training.max_epochs=5")
    assert "Resuming" in said(train) and "prepared earlier" in said(train)
    assert (longer.run, longer.weights_sha256) == (short.run, fresh[5].weights_sha256)
    assert train(job) == short
    assert train(job, "training.max_epochs=1").weights_sha256 == fresh[1].weights_sha256


def test_a_schedule_that_ends_at_max_epochs_makes_it_part_of_the_run(train, tmp_path):
    job, cosine = shapes_job(tmp_path), "training.schedule.name=cosine"
    assert train(job, cosine).run != train(job, cosine, "training.max_epochs=1").run


def test_a_deleted_model_is_saved_again(train, tmp_path):
    result = train(shapes_job(tmp_path))
    Path(result.model, "model.json").unlink()
    assert shardfit.load(train(shapes_job(tmp_path)).model).weights_sha256 == result.weights_sha256


@pytest.fixture(scope="module")
def baseline(train, tmp_path_factory):
    job = shapes_job(tmp_path_factory.mktemp("baseline"), rows=100)
    job["training"]["max_epochs"] = 1
    return job, train(job)


@pytest.mark.parametrize(
    "override",
    [
        "seed=1",
        "tasks.main.dev_fraction=0.3",
        "tasks.main.weight=3",
        "model.hidden=[]",
        "model.activation=tanh",
        "model.dropout=0",
        "model.numeric=standard",
        "model.bins=3",
        "model.embedding_size=2",
        "training.batch_size=7",
        "parallel.replicas=3",
        "parallel.shards_per_epoch=4",
        "parallel.sync=diloco",
    ],
)
def test_a_setting_reaches_the_run_and_the_weights(train, baseline, override):
    job, result = baseline
    changed = train(job, override)
    assert changed.run != result.run and changed.weights_sha256 != result.weights_sha256


def test_a_loss_that_is_not_finite_is_never_committed(train, cluster, tmp_path):
    job = shapes_job(tmp_path, target="mass", type="regression")
    with pytest.raises(shardfit.DivergedError, match=r"epoch 1, round 1, shard 1.*Lower training\.optimizer\.lr"):
        train(job, on(cluster), "training.optimizer={name: sgd, lr: 1000}")
    assert [entry["kind"] for entry in log_entries(job["store"])] == ["start"]
    assert latest_flow_run().state.is_failed()


def test_weights_that_are_not_finite_are_never_committed(train, tmp_path):
    job = shapes_job(tmp_path)
    with pytest.raises(shardfit.DivergedError, match=r"round 1: the weights are.*parallel\.outer_lr"):
        train(job, "parallel={sync: diloco, outer_lr: 1e60}")
    assert log_entries(job["store"], "round") == []


def test_a_useless_model_is_called_useless(train, tmp_path):
    frame = shapes(300).drop(columns="price")
    dev = write(frame.assign(label=frame.label.map({"big": "small", "small": "big"})), tmp_path / "dev.csv")
    train(shapes_job(tmp_path, dev=str(dev)), FAST)
    assert "no better than a constant prediction" in said(train)


def test_a_change_of_threads_is_announced(train, tmp_path):
    job, threads = shapes_job(tmp_path), torch.get_num_threads()
    train(job)
    assert "set-ups" not in said(train)
    train(job, "training.max_epochs=3", "compute.threads=3")
    assert "threads 1" in said(train) and "threads 3" in said(train)
    assert torch.get_num_threads() == threads


def test_inline_training_leaves_the_callers_generator_alone(train, tmp_path):
    before = torch.get_rng_state()
    shardfit.load(train(shapes_job(tmp_path)).model)
    assert torch.equal(torch.get_rng_state(), before)


def test_two_tasks_share_one_model(train, tmp_path):
    job = shapes_job(tmp_path, rows=800)
    prices = write(shapes(500, seed=1).drop(columns="label"), tmp_path / "prices.csv")
    job["tasks"]["price"] = {"type": "regression", "train": str(prices), "target": "price"}
    result = train(job, FAST, "training.max_epochs=6")
    assert result.metrics["main"]["dev"]["accuracy"] > 0.85 and result.metrics["price"]["dev"]["r2"] > 0.7
    model = shardfit.load(result.model)
    assert model.predict(shapes(50), task="price").prediction.between(700, 1300).all()
    with pytest.raises(shardfit.InputError, match="Name one"):
        model.predict(shapes(50))


def test_a_password_in_a_url_reaches_neither_the_error_nor_prefect(prefect_url, tmp_path):
    with pytest.raises(shardfit.InputError) as caught:
        shardfit.train(shapes_job(tmp_path) | {"store": "nosuch://me:hunter2@127.0.0.1/runs"})
    recorded = json.dumps(latest_flow_run().model_dump(mode="json"))
    assert "nosuch://***@127.0.0.1" in recorded and "hunter2" not in recorded + str(caught.value)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["parallel.partitions=100000"], "parallel.partitions is 100000, but the model has only"),
        (["store=memory://runs", "compute.engine=dask"], "worker processes cannot see"),
    ],
)
def test_settings_that_cannot_work_are_refused(train, tmp_path, overrides, message):
    with pytest.raises(shardfit.InputError, match=message):
        train(shapes_job(tmp_path), *overrides)
