"""Connecting to a Dask scheduler, and calls on it that do not block."""

import concurrent.futures
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from distributed import Client, Future, Security
from distributed.comm.core import CommClosedError

from shardfit.configs.compute import ComputeConfig
from shardfit.core.errors import InputError
from shardfit.core.locations import redacted
from shardfit.tasks.dask.dask_internals import start_on_loop

Answer = TypeVar("Answer")

_CONNECT_SECONDS = 10
_CLOSE_SECONDS = 2


@contextmanager
def connected(address: str, compute: ComputeConfig, keys: Security | None) -> Iterator[Client]:
    """Connect to a scheduler, or raise InputError.

    `keys` are those of a cluster that shardfit started. Without them or compute.tls, Dask's own settings apply.
    """
    tls = compute.tls
    try:
        if tls:
            keys = Security(
                require_encryption=True, tls_ca_file=tls.ca, tls_client_cert=tls.cert, tls_client_key=tls.key
            )
        client = Client(address, security=keys, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        if tls or address.startswith("tls://"):
            fix = "Check it and compute.tls."
        else:
            fix = "Start one, or remove the setting to use local workers."
        raise InputError(
            f"compute.address is {redacted(address)!r}, but no Dask scheduler answers there "
            f"({redacted(str(error.__cause__ or error))}). {fix}"
        ) from error
    try:
        yield client
    finally:
        try:
            client.close(_CLOSE_SECONDS)
        except OSError as error:
            logging.getLogger(__name__).info("The scheduler did not take our leave: %r", error)


def run_on(client: Client, address: str, function: Callable[[], Answer]) -> concurrent.futures.Future[Answer]:
    """Call a function on a worker, beside any job that it has."""

    async def ask() -> Any:
        """Run the function on the worker, and return its answer."""
        # On its own loop, a client answers with a coroutine.
        return (await client.run(function, workers=[address]))[address]

    return start_on_loop(client, ask())


def fetch(client: Client, task: "Future[Any]") -> concurrent.futures.Future[Any]:
    """Fetch a task's result, as a future that can be waited for in slices without breaking off the transfer."""

    async def gather() -> Any:
        """Fetch the task's result. A broken transfer raises CommClosedError, to tell it from the job's own OSError."""
        try:
            return await client.gather(task, asynchronous=True)
        except OSError as error:
            if task.status == "error":  # The job's own.
                raise
            raise CommClosedError(f"The result could not be fetched: {error}") from error

    return start_on_loop(client, gather())
