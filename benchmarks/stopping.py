"""The seconds from a stop until the command and all its processes have ended, with both workers in mid-shard."""

import argparse
import os
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import httpx
import psutil
from command import command_for, entries_in, wait_for
from fashion import CONFIG, DATA_HELP, workload

from shardfit.flows.runtime.local_server import LocalServer, new_password

EARLY = "SIGTERM while the workers start"


def cancel(api: str, password: str) -> None:
    with httpx.Client(base_url=api, auth=httpx.BasicAuth(*password.split(":"))) as server:
        (run,) = server.post("flow_runs/filter", json={"limit": 1, "sort": "START_TIME_DESC"}).json()
        server.post(f"flow_runs/{run['id']}/set_state", json={"state": {"type": "CANCELLING"}}).raise_for_status()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help=DATA_HELP)
    data = parser.parse_args().data
    api = LocalServer(socket.create_server(("127.0.0.1", 0)), tempfile.mkdtemp(), password := new_password()).api_url
    server = {"PREFECT_API_URL": api, "PREFECT_API_AUTH_STRING": password}
    stops = {
        "Ctrl-C": lambda flow: os.killpg(flow.pid, signal.SIGINT),
        "SIGTERM": lambda flow: flow.terminate(),
        "Cancel": lambda flow: cancel(api, password),
        "SIGKILL": lambda flow: flow.kill(),
        EARLY: lambda flow: flow.terminate(),
    }
    # A shell's background job ignores SIGINT, and its children would too.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with workload(data) as folder:
        for name, stop in stops.items():
            # One row a step makes a shard last for minutes.
            command = command_for(folder, CONFIG, "training.batch_size=1", "parallel.shards_per_epoch=2")
            environment = os.environ | (server if name == "Cancel" else {})
            claims = len(entries_in(folder / "runs", "lease"))
            flow = subprocess.Popen(command, stderr=subprocess.DEVNULL, env=environment, start_new_session=True)
            wait_for(lambda claims=claims: len(entries_in(folder / "runs", "lease")) > claims, flow)
            time.sleep(0.5 if name == EARLY else 20)
            children = psutil.Process(flow.pid).children(recursive=True)
            started = time.perf_counter()
            stop(flow)
            status = flow.wait()
            ended = time.perf_counter() - started
            psutil.wait_procs(children)
            print(
                f"{name}: status {status} after {ended:.1f} s, no process after {time.perf_counter() - started:.1f} s"
            )


if __name__ == "__main__":
    main()
