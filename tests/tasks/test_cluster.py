"""A cluster that was started by Dask's own commands, and a task runner of the user's own."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from distributed import Client, Event, Security, rpc
from distributed.comm.core import CommClosedError
from oracles import on
from prefect.settings import PREFECT_RESULTS_PERSIST_BY_DEFAULT, temporary_settings
from prefect_dask import DaskTaskRunner
from samples import log_entries, restless_job, said, shapes_job, write_config
from servers import Processes, eventually, free_port, has_ended, kill_all_of

import shardfit
from shardfit.flows.training import local_rounds
from shardfit.tasks.dask import inspection, worker_pool
from shardfit.tasks.dask.keys import temporary_keys
from shardfit.tasks.engines import open_engine
from shardfit.tasks.jobs.shard import train_shard
from shardfit.tasks.steps import Step


def test_workers_join_and_leave_a_cluster_under_tls_and_are_chosen_by_resources(train, trap, tmp_path):
    job, security = restless_job(tmp_path, trap), Security.temporary()
    clean = train(job, f"store={tmp_path / 'clean'}")
    cert, key, address = tmp_path / "cert.pem", tmp_path / "key.pem", f"tls://127.0.0.1:{(port := free_port())}"
    cert.write_text(security.tls_client_cert)
    key.write_text(security.tls_client_key)
    keys = ["--tls-ca-file", cert, "--tls-cert", cert, "--tls-key", key, "--protocol", "tls"]
    tls = {"ca": str(cert), "cert": str(cert), "key": str(key)}
    compute = f"compute={ {'address': address, 'device': 'cpu', 'tls': tls, 'resources': {'GPU': 1}} }"
    with Processes(tmp_path) as processes:
        # The scheduler has no need of shardfit.
        (tmp_path / "blocked").mkdir()
        (tmp_path / "blocked/shardfit.py").write_text("raise ImportError('No shardfit here')")
        processes.scheduler(port, *keys, PYTHONPATH=str(tmp_path / "blocked"))
        processes.worker(address, *keys, "--name", "plain", "--no-nanny", PYTHONPATH=str(tmp_path / "blocked"))
        with Client(address, security=security, set_as_default=False) as client:
            client.wait_for_workers(1)
            with pytest.raises(shardfit.InputError, match="--resources GPU=1"):
                train(job, compute)
            with pytest.raises(shardfit.InputError, match=r"worker plain .* cannot work: No shardfit here"):
                train(job, compute, "compute.resources={}")
            untuned = {"DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "True", "MALLOC_TRIM_THRESHOLD_": "65536"}
            leaver = processes.worker(address, *keys, "--resources", "GPU=1", "--no-nanny", **untuned)
            client.wait_for_workers(2)
        running, caught = trap.catch(train, job, compute)
        assert caught == leaver.pid
        joiner = processes.worker(address, *keys, "--resources", "GPU=1", "--no-nanny")
        kill_all_of(leaver)
        assert running.result(180).weights_sha256 == clean.weights_sha256
    assert "can halve PyTorch's speed" in said(train) and "profiler slows" in said(train)
    last = log_entries(job["store"], "round")[-1]["stints"]
    assert {stint["worker"].rpartition(":")[2] for stint in last} == {str(joiner.pid)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda found: {"versions": found.versions | {"torch": "1.0"}}, r"has torch 1\.0, but the flow has 2"),
        (lambda found: {"versions": found.versions | {"model.factory's code": "x"}}, "has model.factory's code x"),
        (lambda found: {"probe": ".probe-on-another-disk"}, r"has a .*store of its own"),
    ],
)
def test_an_unfit_worker_is_refused_before_training(train, cluster, trap, tmp_path, monkeypatch, change, message):
    def inspect_worker(config, device):
        found = inspection.inspect_worker(config, device)
        return replace(found, **change(found))

    monkeypatch.setattr(worker_pool, "inspect_worker", inspect_worker)
    with pytest.raises(shardfit.InputError, match=message):
        train(restless_job(tmp_path, trap), on(cluster))
    assert not log_entries(tmp_path / "store")


@pytest.mark.parametrize("scheme", ["tcp", "tls"])
def test_a_local_cluster_answers_only_to_its_own_key(cluster, scheme):
    async def ask(address, keys):
        async with rpc(address, timeout=1, connection_args=keys) as server:
            return (await server.identity())["type"]

    # The stranger trusts the cluster, so it is the cluster that refuses.
    stranger = temporary_keys()
    stranger.tls_ca_file = cluster.security.tls_ca_file
    assert asyncio.run(ask(cluster.scheduler_address, cluster.security.get_connection_args("client"))) == "Scheduler"
    keys = stranger.get_connection_args("client") if scheme == "tls" else {}
    with pytest.raises((OSError, CommClosedError)):
        asyncio.run(ask(cluster.scheduler_address.replace("tls", scheme), keys))


def test_no_other_user_can_put_a_module_on_a_local_clusters_import_path(cluster):
    with Client(cluster, set_as_default=False) as client:
        paths = [*sys.path, *(path for each in client.run(lambda: sys.path).values() for path in each)]
    scratch = [Path(path.partition("dask-scratch-space")[0]) for path in paths if "dask-scratch-space" in path]
    assert scratch and {folder.stat().st_mode & 0o777 for folder in scratch} == {0o700}


def test_a_job_avoids_the_worker_that_another_flow_is_using(cluster, tmp_path):
    def own_address(job, device):
        from distributed import get_worker

        return get_worker().address

    cluster.wait_for_workers(2, timeout=120)
    config = shardfit.load_config(shapes_job(tmp_path), [on(cluster)])
    with open_engine(config, print) as engine, Client(cluster, set_as_default=False) as other:
        for turn in range(2):
            usual, done = engine.run(own_address, None, None, None), Event(f"done-{turn}", client=other)
            assert engine.run(own_address, None, None, None) == usual
            busy = other.submit(lambda name: Event(name).wait(30), done.name, workers=[usual], pure=False)
            assert eventually(lambda usual=usual: other.processing()[usual])
            chosen = [engine.workers(1)[0].address, engine.run(own_address, None, None, None)]
            done.set()
            assert busy.result() and usual not in chosen


@pytest.mark.thorough
def test_prefect_dask_with_persisted_results_and_a_module_that_holds_a_lock(
    train, cluster, trap, tmp_path, monkeypatch
):
    """One shard's worker dies once the shard is done, and the retry finds that."""
    job, witness = restless_job(tmp_path, trap), tmp_path / "killed"
    job["training"]["max_epochs"] = 1
    clean, steps = train(job, f"store={tmp_path / 'clean'}"), trap.steps

    def dies_once(job, device):
        result = train_shard(job, device)
        if (job.round.number, job.replica) == (2, 2) and not witness.exists():
            witness.write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    monkeypatch.setattr(local_rounds, "train_step", Step("train", dies_once))
    own = shardfit.train.with_options(task_runner=DaskTaskRunner(address=cluster.scheduler_address))
    with temporary_settings({PREFECT_RESULTS_PERSIST_BY_DEFAULT: True}):
        result = own(job | {"compute": {"device": "cpu"}})
    cluster.wait_for_workers(2, timeout=120)
    assert (result.weights_sha256, trap.steps) == (clean.weights_sha256, 2 * steps)
    assert eventually(lambda: has_ended(int(witness.read_text())))
    workers = {stint["worker"] for each in log_entries(job["store"], "round") for stint in each["stints"]}
    assert not any(worker.endswith(f":{os.getpid()}") for worker in workers)
    with pytest.raises(shardfit.InputError, match="brings its own workers"):
        own(shapes_job(tmp_path), [on(cluster)])


@pytest.mark.thorough
def test_machines_that_share_nothing_but_a_bucket_give_the_weights_of_one(train, tmp_path):
    apart = ["unshare", "--net", "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.run([*apart, "true"]).returncode:
        pytest.skip("needs iproute2, and leave to make network namespaces")
    jobs = [restless_job(tmp_path) | changes for changes in ({}, {"parallel": {"sync": "allreduce"}})]
    configs = [write_config(job, tmp_path / f"{number}.yaml") for number, job in enumerate(jobs)]
    script = Path(__file__).parents[1] / "support" / "network_namespaces.py"
    done = subprocess.run([*apart, sys.executable, script, tmp_path, *configs], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    results = list(map(json.loads, done.stdout.splitlines()))
    assert [result["weights_sha256"] for result in results] == [train(job).weights_sha256 for job in jobs]
    assert "by way of: store" in results[1]["said"]
