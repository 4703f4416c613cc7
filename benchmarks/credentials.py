"""What a password for Prefect and keys for Dask add to start-up, beside the same steps without them."""

import os
import socket
import tempfile
import time
from collections.abc import Callable
from statistics import median
from unittest.mock import patch

from distributed import Client, Security
from fashion import CONFIG
from prefect import get_client
from prefect.settings import temporary_settings

from shardfit import load_config
from shardfit.flows.runtime.local_server import LocalServer, new_password
from shardfit.tasks.dask import cluster
from shardfit.tasks.dask.keys import temporary_keys
from shardfit.tasks.dask.worker_template import worker_template

_TURNS = 7
_REQUESTS = 20


def first_job(keys: Callable[[], Security]) -> float:
    """From before the keys are made, until each worker has answered."""
    started = time.perf_counter()
    with (
        patch.object(cluster, "temporary_keys", keys),
        cluster.local_cluster(load_config(CONFIG)) as workers,
        Client(workers) as client,
    ):
        client.run(os.getpid)
        return time.perf_counter() - started


def requests() -> float:
    """More than a flow makes before its first job. The password's whole cost is a part of this."""
    server = LocalServer(socket.create_server(("127.0.0.1", 0)), tempfile.mkdtemp(), new_password())
    with temporary_settings(server.client_settings), get_client(sync_client=True) as client:
        client.hello()
        started = time.perf_counter()
        for _ in range(_REQUESTS):
            client.hello()
        return time.perf_counter() - started


def main() -> None:
    with worker_template.offered(load_config(CONFIG).compute):
        first_job(Security)
        turns = [(first_job(temporary_keys), first_job(Security)) for _ in range(_TURNS)]
    keyed, plain = map(median, zip(*turns, strict=True))
    print(f"Dask: {keyed:.2f} s with keys and {plain:.2f} s without, which is {keyed / plain:.2f} times")
    print(f"Prefect: {requests():.2f} s for {_REQUESTS} whole requests with the password")


if __name__ == "__main__":
    main()
