"""The servers that some runs find already running."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import httpx


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def prefect_server() -> Iterator[dict[str, str]]:
    """Prefect's own command, with its background services. Yields the environment of a client."""
    port = free_port()
    command = ["prefect", "server", "start", "--host", "127.0.0.1", "--port", str(port), "--no-ui"]
    with tempfile.TemporaryDirectory() as home, _serving(command, port, {"PREFECT_HOME": home}):
        yield {"PREFECT_API_URL": f"http://127.0.0.1:{port}/api"}


@contextmanager
def s3_server() -> Iterator[int]:
    """moto, with the bucket `bench`. Yields its port."""
    port = free_port()
    with _serving(["moto.server", "-H", "127.0.0.1", "-p", str(port)], port, {}):
        httpx.put(f"http://127.0.0.1:{port}/bench", trust_env=False).raise_for_status()
        yield port


def s3_environment(port: int) -> dict[str, str]:
    keys = {"AWS_ACCESS_KEY_ID": "bench", "AWS_SECRET_ACCESS_KEY": "bench-secret"}
    return keys | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}


@contextmanager
def _serving(module: Sequence[str], port: int, environment: Mapping[str, str]) -> Iterator[None]:
    command = [sys.executable, "-m", *module]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, env={**os.environ, **environment}, stdout=quiet, stderr=quiet) as server:
        try:
            while not _listens(port):
                if server.poll() is not None:
                    raise RuntimeError(f"{command} ended with status {server.returncode}.")
                time.sleep(0.2)
            yield
        finally:
            server.kill()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
