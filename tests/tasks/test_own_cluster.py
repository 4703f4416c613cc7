"""`compute.cluster` with Dask's LocalCluster as its class, and flows that share a cluster."""

import os
import threading
import time
from pathlib import Path

import psutil
import pytest
from oracles import on
from prefect_api import search
from samples import shapes_job
from servers import eventually, has_ended, in_background

import shardfit
from shardfit.core.locations import redacted_within
from shardfit.flows.training import allreduce
from shardfit.tasks.dask import own_cluster
from shardfit.tasks.dask.engine import DaskEngine
from shardfit.tasks.engines import open_engine

SECRET = "hunter2-token"
OPTIONS = {"n_workers": 0, "threads_per_worker": 1, "host": "127.0.0.1", "env": {"ANY_NAME": SECRET}}
LEAKING = {"cores": 1, "memory": "1GB", "partition": "a", "job_script_prologue": [f"export T='{SECRET}'"]}
OPEN_CLUSTER = """
from contextlib import nullcontext
from types import SimpleNamespace

def make():
    return nullcontext(SimpleNamespace(scheduler_address="tcp://192.0.2.1:8786"))
"""


def on_own_cluster(folder, workers, name="distributed:LocalCluster", options=OPTIONS):
    return shapes_job(folder) | {"compute": {"workers": workers, "cluster": {"class": name, "options": options}}}


def keepers():
    running = (each for each in psutil.Process().children() if not has_ended(each))
    return [each for each in running if "cluster_keeper" in " ".join(each.cmdline())]


def test_a_run_outlives_its_cluster_and_stores_none_of_its_options(prefect_url, train, trap, tmp_path):
    job = on_own_cluster(tmp_path, workers=1) | {"name": "own-cluster", "model": trap.model}
    inline = shardfit.retrain(job | {"compute": {"engine": "inline", "device": "cpu"}, "store": str(tmp_path / "b")})
    running, caught = trap.catch(shardfit.retrain, job, ["compute.device=cpu"])
    (keeper,) = keepers()
    keeper.kill()
    assert eventually(lambda: has_ended(caught))
    assert running.result(180).weights_sha256 == inline.weights_sha256
    assert not keepers()

    stored = b"".join(path.read_bytes() for path in Path(job["store"]).rglob("*") if path.is_file())
    recorded = str([run["parameters"] for run in search(prefect_url, "flow_runs", sort="START_TIME_DESC", limit=5)])
    for text in (stored.decode(errors="replace"), recorded):
        assert "distributed:LocalCluster" in text
        assert SECRET not in text


@pytest.mark.thorough
def test_jobs_keep_their_place_in_the_queue_until_a_worker_is_idle(tmp_path, monkeypatch):
    sizes = []
    resize = own_cluster.OwnCluster.resize

    def noting(cluster, size, let_go):
        if not any(each.is_fit for each in engine._pool._members.values()):
            sizes.append(size)
        resize(cluster, size, let_go)

    monkeypatch.setattr(own_cluster.OwnCluster, "resize", noting)
    # Starting takes far longer than this, as a site's queue does.
    monkeypatch.setattr(own_cluster, "_SPARE_SECONDS", 0.1)
    with open_engine(shardfit.load_config(on_own_cluster(tmp_path, workers=2)), print) as engine:
        engine.workers()
    assert len(sizes) > 1
    assert set(sizes) == {2}


@pytest.mark.thorough
def test_a_worker_is_let_go_while_it_is_not_needed(tmp_path, monkeypatch):
    def process_of(job, device):
        return os.getpid()

    config = shardfit.load_config(on_own_cluster(tmp_path, workers=2))
    with open_engine(config, print) as engine:
        assert eventually(lambda: len(engine.workers(2)) == 2, 120)
        processes = [engine.run(process_of, None, worker, None) for worker in engine.workers()]
        monkeypatch.setattr(own_cluster, "_SPARE_SECONDS", 1)
        assert eventually(lambda: sum(map(has_ended, processes)) == 1)
        assert len(engine.workers()) == 1
        assert eventually(lambda: len(engine.workers(2)) == 2, 120)
    assert all(map(has_ended, processes))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("no_such_package:Cluster", {}, "compute.cluster.class is 'no_such_package:Cluster', which cannot be imported"),
        ("dask_jobqueue:SLURMCluster", {"cores": 1}, "did not start.*how much cores and memory"),
        ("dask_jobqueue:SLURMCluster", LEAKING, "unexpected keyword argument.*<options.job_script_prologue>"),
        ("open_cluster:make", {}, "listens at tcp://192.0.2.1:8786 without TLS"),
    ],
)
def test_a_cluster_that_cannot_be_used_is_one_error(train, tmp_path, monkeypatch, name, options, message):
    (tmp_path / "open_cluster.py").write_text(OPEN_CLUSTER)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(shardfit.InputError, match=message) as refusal:
        train(on_own_cluster(tmp_path, 1, name, options))
    assert SECRET not in str(refusal.value)


@pytest.mark.parametrize(
    "setting",
    [
        f"compute.cluster.options.token={SECRET}",
        f"compute.cluster={{class: 'a:B', options: {{token: {SECRET}}}}}",
        f"compute={{cluster: {{class: 'a:B', options: {{token: {SECRET}}}}}}}",
    ],
)
def test_an_override_of_the_options_is_recorded_without_its_value(setting):
    assert redacted_within([setting, "compute.workers=2"]) == [f"{setting.partition('=')[0]}=***", "compute.workers=2"]


def test_two_allreduce_flows_that_reach_for_the_same_workers_both_end(train, cluster, tmp_path, monkeypatch):
    """Each flow lists the workers in its own order, and hands out its first job before either hands out its second."""
    workers = DaskEngine.workers
    submit = allreduce.PendingJobs.submit
    in_step = threading.Barrier(2, timeout=60)
    flows = []

    def in_the_flows_order(engine, *arguments):
        return workers(engine, *arguments)[:: -1 if engine._config.name == "second" else 1]

    def submit_in_step(arrivals, job, worker):
        if job.spec.config.name in flows:
            submit(arrivals, job, worker)
            return
        flows.append(job.spec.config.name)
        in_step.wait()
        submit(arrivals, job, worker)
        in_step.wait()
        # Both jobs reach their workers.
        time.sleep(0.5)

    job = shapes_job(tmp_path) | {"parallel": {"sync": "allreduce"}}
    alone = train(job)
    cluster.wait_for_workers(2, timeout=120)
    monkeypatch.setattr(DaskEngine, "workers", in_the_flows_order)
    monkeypatch.setattr(allreduce.PendingJobs, "submit", submit_in_step)
    running = [in_background(shardfit.train, job | {"name": name}, [on(cluster)]) for name in ("first", "second")]
    assert [each.result(60).weights_sha256 for each in running] == [alone.weights_sha256] * 2
    assert sorted(flows) == ["first", "second"]
