"""A stop does not wait for the shard that is being trained, leaves no process, and loses no finished work."""

import json
import os
import signal
import subprocess
import sys
from subprocess import PIPE

import httpx
import psutil
import pytest
from oracles import on
from prefect.exceptions import CancelledRun
from prefect_api import request, search, status_without_a_password
from samples import log_entries, restless_job, write_config
from servers import eventually, has_ended


def start_training(job, folder, trap, **environment):
    """The command, which starts its own Prefect server unless one is set. Returns a round later, in mid-shard."""
    compute = {"workers": 1, "device": "cpu", "silence_seconds": 3600}
    config = write_config(job | {"compute": compute}, folder / "job.yaml")
    rounds = len(log_entries(job["store"], "round"))
    # A suite that runs in the background ignores SIGINT, and its children would too.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    command = [sys.executable, "-m", "shardfit", "train", config, "--json"]
    flow = subprocess.Popen(
        command, stdout=PIPE, stderr=PIPE, text=True, start_new_session=True, env=os.environ | environment
    )
    signal.signal(signal.SIGINT, inherited)
    eventually(lambda: len(log_entries(job["store"], "round")) > rounds or flow.poll() is not None, 180)
    trap.bait()
    assert trap.caught(unless=lambda: flow.poll() is not None), flow.stderr.read()
    return flow, psutil.Process(flow.pid).children(recursive=True)


def answer_to_a_stranger(port):
    try:
        status = status_without_a_password(f"http://127.0.0.1:{port}/api")
        return status if status == 401 else httpx.get(f"http://127.0.0.1:{port}/health").status_code
    except httpx.TransportError:
        return "hangs up"


def all_end(processes):
    return eventually(lambda: all(map(has_ended, processes)))


@pytest.mark.thorough
def test_sigkill_then_ctrl_c_then_sigterm_then_sigkill_of_the_server(train, prefect_url, trap, tmp_path):
    """The lease of the killed flow would last an hour, were it waited for. The workers' template dies last."""
    job = restless_job(tmp_path, trap)
    job["training"]["max_epochs"] = 6
    clean = train(job, f"store={tmp_path / 'clean'}")
    trap.slow_down(0.02)
    flow, children = start_training(job, tmp_path, trap)
    sockets = [each for process in [psutil.Process(flow.pid), *children] for each in process.net_connections()]
    answers = [answer_to_a_stranger(each.laddr.port) for each in sockets if each.status == "LISTEN"]
    is_forked = any(child.ppid() != flow.pid for child in children)
    flow.kill()
    flow.communicate()
    # Prefect, Dask's pages, and its scheduler, nanny and worker.
    assert set(answers) == {401, 404, "hangs up"} and answers.count("hangs up") == 3
    assert is_forked == (sys.platform == "linux")
    committed = log_entries(job["store"])
    assert len(children) >= 3 and {each.laddr.ip for each in sockets} == {"127.0.0.1"}
    assert all_end(children)

    for sent, send in [(signal.SIGINT, os.killpg), (signal.SIGTERM, os.kill)]:
        flow, children = start_training(job, tmp_path, trap, PREFECT_API_URL=prefect_url)
        send(flow.pid, sent)
        messages = flow.communicate(timeout=60)[1]
        assert flow.returncode == 128 + sent and "Stopped." in messages, messages
        assert "Traceback" not in messages and "lease" not in messages
        assert all_end(children)

    flow, children = start_training(job, tmp_path, trap)
    (server,) = (child for child in children if "shardfit.flows.runtime.server_process" in child.cmdline())
    server.kill()
    for template in {child.parent() for child in children} - {psutil.Process(flow.pid)}:
        template.kill()
    trap.slow_down(0)
    trap.let_go()
    output, messages = flow.communicate(timeout=120)
    assert json.loads(output)["weights_sha256"] == clean.weights_sha256 and all_end(children)
    assert "401" not in messages.split() and "shardfit:" not in messages
    assert "Resuming" in messages and log_entries(job["store"])[: len(committed)] == committed


def test_cancel_in_prefect_ends_the_run_and_the_shard_on_the_cluster(train, prefect_url, cluster, trap, tmp_path):
    job = restless_job(tmp_path, trap)
    clean = train(job, f"store={tmp_path / 'clean'}")
    running, _ = trap.catch(train, job, on(cluster))
    (run,) = search(prefect_url, "flow_runs", limit=1, sort="START_TIME_DESC")
    request("POST", prefect_url, f"flow_runs/{run['id']}/set_state", {"state": {"type": "CANCELLING"}})
    with pytest.raises(CancelledRun):
        running.result(60)
    assert request("GET", prefect_url, f"flow_runs/{run['id']}").json()["state_type"] == "CANCELLED"
    steps = trap.steps
    trap.let_go()
    assert not eventually(lambda: trap.steps > steps, 0.5)
    assert train(job).weights_sha256 == clean.weights_sha256
