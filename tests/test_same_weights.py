"""The promise: kill any process, change the worker count, and get the same weights."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from oracles import on
from samples import eventually, log_entries, shapes_job, write_config

from shardfit.storage.store import Store
from shardfit.tasks.work.shard import train_shard


def restless_job(folder):
    """Dropout, shuffling, a schedule, outer momentum and several rounds an epoch are all on."""
    folder.mkdir(exist_ok=True)
    return shapes_job(folder, rows=600) | {
        "model": {"hidden": [32, 32], "dropout": 0.3},
        "training": {"max_epochs": 6, "schedule": {"name": "cosine", "warmup_epochs": 1}},
        "parallel": {"replicas": 3, "shards_per_epoch": 6, "partitions": 2, "sync": "diloco"},
    }


@pytest.fixture(scope="module")
def clean(train, tmp_path_factory):
    return train(restless_job(tmp_path_factory.mktemp("clean")))


def test_one_worker_two_workers_and_inline_agree(train, cluster, clean, tmp_path):
    environment = dict(os.environ)
    one = train(restless_job(tmp_path / "one"), "compute={workers: 1, device: cpu}")
    two = train(restless_job(tmp_path / "two"), on(cluster))
    assert one.weights_sha256 == two.weights_sha256 == clean.weights_sha256
    assert one.metrics == two.metrics == clean.metrics
    assert dict(os.environ) == environment


def test_layers_that_are_wide_enough_for_other_kernels_agree_too(train, cluster, tmp_path):
    wide = ["model.hidden=[512, 512]", "training={max_epochs: 1, batch_size: 64}", "parallel={replicas: 2}"]
    inline = train(restless_job(tmp_path / "inline"), *wide)
    assert train(restless_job(tmp_path / "two"), *wide, on(cluster)).weights_sha256 == inline.weights_sha256


def test_another_seed_gives_other_weights(train, clean, tmp_path):
    assert train(restless_job(tmp_path), "seed=1").weights_sha256 != clean.weights_sha256


def start_training(folder):
    """The command, with no Prefect server set, so that it starts its own. Returns two rounds later."""
    job = restless_job(folder) | {"compute": {"workers": 2, "device": "cpu"}}
    command = [sys.executable, "-m", "shardfit", "train", write_config(job, folder / "job.yaml"), "--json"]
    rounds = len(log_entries(job["store"], "round"))
    # A suite that runs in the background ignores SIGINT, and its children would too.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    flow = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True)
    signal.signal(signal.SIGINT, inherited)
    while len(log_entries(job["store"], "round")) < rounds + 2:
        assert flow.poll() is None, flow.stderr.read()
        time.sleep(0.01)
    return flow, psutil.Process(flow.pid).children(recursive=True)


def test_sigkill_of_the_flow_then_ctrl_c_then_sigkill_of_the_server(clean, tmp_path):
    flow, children = start_training(tmp_path)
    sockets = [each for process in [psutil.Process(flow.pid), *children] for each in process.net_connections()]
    flow.kill()
    flow.communicate()
    committed = log_entries(tmp_path / "store")
    assert flow.returncode == -signal.SIGKILL and "model" not in [entry["kind"] for entry in committed]
    assert len(children) >= 3 and {each.laddr.ip for each in sockets} == {"127.0.0.1"}
    assert eventually(lambda: all(map(has_ended, children)))

    flow, children = start_training(tmp_path)
    os.killpg(flow.pid, signal.SIGINT)
    messages = flow.communicate(timeout=60)[1]
    assert flow.returncode == 130 and "Stopped." in messages and "Traceback" not in messages
    assert eventually(lambda: all(map(has_ended, children)))

    flow, children = start_training(tmp_path)
    (server,) = (child for child in children if "shardfit.flows.server_process" in child.cmdline())
    server.kill()
    output, messages = flow.communicate(timeout=120)
    assert json.loads(output)["weights_sha256"] == clean.weights_sha256
    assert "Resuming" in messages and log_entries(tmp_path / "store")[: len(committed)] == committed


def test_sigkill_of_a_worker_after_it_wrote_its_gradients(train, cluster, clean, tmp_path, monkeypatch):
    from shardfit.flows import train as flow_module
    from shardfit.tasks.steps import Step

    witness = tmp_path / "killed"

    def dies_once(job, device):
        result = train_shard(job, device)
        if (job.round.number, job.replica) == (4, 1) and not witness.exists():
            witness.write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    monkeypatch.setattr(flow_module, "train_step", Step("train", dies_once))
    result = train(restless_job(tmp_path), on(cluster))
    cluster.wait_for_workers(2, timeout=120)
    assert not psutil.pid_exists(int(witness.read_text()))
    assert result.weights_sha256 == clean.weights_sha256


def test_dying_after_each_write_in_turn(train, tmp_path, monkeypatch):
    """A copy of the store just after a write is all that a kill at that moment would leave."""
    job, put, remains = shapes_job(tmp_path, rows=100) | {"parallel": {"sync": "diloco"}}, Store._put, []

    def copying(store, name, content, **options):
        put(store, name, content, **options)
        remains.append(shutil.copytree(job["store"], tmp_path / str(len(remains))))

    with monkeypatch.context() as patch:
        patch.setattr(Store, "_put", copying)
        expected = train(job)
    assert len(remains) > 20 and not log_entries(remains[0]) and not log_entries(remains[-2], "model")
    for store in remains:
        resumed = train(job, f"store={store}")
        assert (resumed.weights_sha256, resumed.metrics) == (expected.weights_sha256, expected.metrics)
        assert block_names(resumed) == block_names(expected)


def block_names(result):
    return sorted(path.name for path in Path(result.model).parent.parent.glob("blocks/*"))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
