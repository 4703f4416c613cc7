"""Real servers and workers, each a process of its own."""

import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from contextvars import copy_context

import psutil

# As docs/how-to/cluster.md says to start workers.
WORKER_SETTINGS = {
    "MALLOC_TRIM_THRESHOLD_": "1073741824",
    "MALLOC_MMAP_THRESHOLD_": "33554432",
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "1s",
}


def eventually(condition, seconds=30, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()) and time.monotonic() < deadline:
        time.sleep(pause)
    return outcome


def in_background(function, *arguments):
    """On a thread that sees this one's Prefect server."""
    return ThreadPoolExecutor(1).submit(copy_context().run, function, *arguments)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def has_ended(process):
    try:
        return (psutil.Process(process) if isinstance(process, int) else process).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def kill_all_of(process):
    """SIGKILL a process that `Processes` started, with its children."""
    if process.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()


class Processes(ExitStack):
    """Each writes to NAME.log in `folder`, and is killed at the end."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def start(self, name, *command, port=None, output=None, **environment):
        with (self.folder / f"{name}.log").open("a") as log:
            process = subprocess.Popen(
                list(map(str, command)),
                stdout=output or log,
                stderr=log,
                cwd=self.folder,
                env=os.environ | environment,
                start_new_session=True,
            )
        self.callback(kill_all_of, process)
        if port:
            eventually(lambda: listens(port) or process.poll() is not None, 180)
            assert listens(port), self.log_of(name)
        return process

    def log_of(self, name):
        return (self.folder / f"{name}.log").read_text()

    def moto(self, port):
        return self.start("s3", *moto_command("127.0.0.1", port), port=port)

    def scheduler(self, port, *options, **environment):
        command = scheduler_command("127.0.0.1", port)
        return self.start("scheduler", *command, *options, port=port, **WORKER_SETTINGS | environment)

    def worker(self, address, *options, **environment):
        command = worker_command(address, "127.0.0.1")
        return self.start("workers", *command, *options, **WORKER_SETTINGS | environment)


def moto_command(host, port):
    return [sys.executable, "-m", "moto.server", "-H", host, "-p", port]


def scheduler_command(host, port):
    return [sys.executable, "-m", "dask", "scheduler", "--host", host, "--port", port, *_no_dashboard(host)]


def worker_command(address, host):
    options = ["--host", host, "--nthreads", 1, "--memory-limit", 0]
    return [sys.executable, "-m", "dask", "worker", address, *options, *_no_dashboard(host)]


def _no_dashboard(host):
    """Dask listens for HTTP even without one."""
    return ["--no-dashboard", "--dashboard-address", f"{host}:0"]
