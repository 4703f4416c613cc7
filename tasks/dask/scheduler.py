"""Reaching a Dask scheduler, and the few things that are asked of it."""

import asyncio
import concurrent.futures
import logging
import uuid
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from distributed import Client, Future, Security
from distributed.comm.core import CommClosedError

from shardfit.configs.compute import ComputeConfig
from shardfit.core.errors import InputError
from shardfit.core.locations import redacted

Answer = TypeVar("Answer")

_CONNECT_SECONDS = 10
_CLOSE_SECONDS = 2
_RESTART_SECONDS = 15
_LOAD_SECONDS = 1


@contextmanager
def connected(address: str, compute: ComputeConfig, keys: Security | None) -> Iterator[Client]:
    """`keys` are those of a local cluster. Without them or compute.tls, Dask's own settings apply."""
    tls = compute.tls
    try:
        if tls:
            keys = Security(
                require_encryption=True, tls_ca_file=tls.ca, tls_client_cert=tls.cert, tls_client_key=tls.key
            )
        client = Client(address, security=keys, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        is_encrypted = tls or address.startswith("tls://")
        raise InputError(
            f"compute.address is {redacted(address)!r}, but no Dask scheduler answers there "
            f"({redacted(str(error.__cause__ or error))}). "
            + (
                "Check it and compute.tls."
                if is_encrypted
                else "Start one, or remove the setting to use local workers."
            )
        ) from error
    try:
        yield client
    finally:
        try:
            client.close(_CLOSE_SECONDS)
        except OSError as error:
            logging.getLogger(__name__).info("The scheduler did not take our leave: %r", error)


def close_when_idle(client: Client, seconds: float) -> None:
    """Have the scheduler end by itself, with its workers, if the flow's whole machine vanishes."""
    client.run_on_scheduler(lambda dask_scheduler: setattr(dask_scheduler, "idle_timeout", seconds))


def workers_of(client: Client, seconds: float) -> dict[str, dict[str, Any]]:
    """What the scheduler knows of each worker, by address. `scheduler_info` would hide that it has gone."""
    if client.status != "running" or client.scheduler is None:
        raise ConnectionError(f"The client is {client.status}")
    return dict(client.sync(client.scheduler.identity, n_workers=-1, callback_timeout=seconds)["workers"])


def jobs_on_workers(client: Client) -> dict[str, int]:
    """How many tasks of any client each worker has now, by address. It is empty if the scheduler does not say."""
    try:
        if client.status == "running" and client.scheduler is not None:
            tasks = client.sync(client.scheduler.processing, callback_timeout=_LOAD_SECONDS)
            return {address: len(keys) for address, keys in tasks.items()}
    except (OSError, RuntimeError) as error:
        logging.getLogger(__name__).info("The scheduler did not say which workers are busy: %r", error)
    return {}


def run_on(client: Client, address: str, deed: Callable[[], Answer]) -> concurrent.futures.Future[Answer]:
    """Beside any job that the worker has."""

    async def ask() -> Any:
        # On its own loop, a client answers with a coroutine.
        return (await client.run(deed, workers=[address]))[address]

    return _start(client, ask())


def restart_worker(client: Client, address: str) -> None:
    """Its nanny kills it and starts another. One with no nanny is taken off the cluster. This does not wait."""

    async def restart() -> None:
        try:
            assert client.scheduler is not None
            await client.scheduler.restart_workers(
                workers=[address],
                timeout=_RESTART_SECONDS,
                wait_for_workers=False,
                on_error="return",
                stimulus_id=f"shardfit-{uuid.uuid4().hex}",
            )
        except OSError as error:  # Its whole machine may be gone.
            logging.getLogger(__name__).info("The worker at %s was not restarted: %r", address, error)

    _start(client, restart())


def fetch(client: Client, task: "Future[Any]") -> concurrent.futures.Future[Any]:
    """A task's result, as a future that can be waited for in slices without breaking off the transfer."""

    async def gather() -> Any:
        try:
            return await client.gather(task, asynchronous=True)
        except OSError as error:
            if task.status == "error":  # The job's own.
                raise
            raise CommClosedError(f"The result could not be fetched: {error}") from error

    return _start(client, gather())


def _start(client: Client, work: Coroutine[Any, Any, Any]) -> concurrent.futures.Future[Any]:
    loop: Any = client.loop
    return asyncio.run_coroutine_threadsafe(work, loop.asyncio_loop)
