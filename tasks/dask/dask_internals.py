"""Every use of a name that Dask does not document: a worker's state, and the scheduler's own handlers.

pyproject.toml bounds Dask at the last release that these were tested with. To raise that bound, run
tests/tasks/test_dask_internals.py and the rest of the suite on the new release.
"""

import asyncio
import concurrent.futures
import logging
import uuid
from collections.abc import Callable, Coroutine
from typing import Any

import dask
from distributed import Client, Status, get_worker

_RESTART_SECONDS = 15
_LOAD_SECONDS = 1


def cancellation_check() -> Callable[[], bool]:
    """Return a function that tells whether nobody waits for the task that is running on this worker any more."""
    worker = get_worker()
    task = worker.state.tasks[worker.get_current_task()]
    return lambda: task.state == "cancelled" or worker.status in (Status.closing, Status.closed)


def stop_profiling_and_pausing() -> None:
    """Switch off this worker's profiler, and keep Dask from pausing the worker for the memory that it uses."""
    worker: Any = get_worker()
    if dask.config.get("distributed.worker.profile.enabled"):
        worker.loop.add_callback(worker.periodic_callbacks["profile"].stop)
    worker.memory_manager.memory_pause_fraction = False


def start_on_loop(client: Client, coroutine: Coroutine[Any, Any, Any]) -> concurrent.futures.Future[Any]:
    """Run a coroutine on the client's event loop, without waiting for it."""
    loop: Any = client.loop
    return asyncio.run_coroutine_threadsafe(coroutine, loop.asyncio_loop)


def close_when_idle(client: Client, seconds: float) -> None:
    """Have the scheduler end by itself, with its workers, after this long without work."""
    client.run_on_scheduler(lambda dask_scheduler: setattr(dask_scheduler, "idle_timeout", seconds))


def workers_of(client: Client, timeout: float) -> dict[str, dict[str, Any]]:
    """Return what the scheduler knows of each worker, by address.

    Raise OSError if the scheduler does not answer, which `Client.scheduler_info` would hide.
    """
    if client.status != "running" or client.scheduler is None:
        raise ConnectionError(f"The client is {client.status}")
    identity = client.sync(client.scheduler.identity, n_workers=-1, callback_timeout=timeout)
    return dict(identity["workers"])


def jobs_on_workers(client: Client) -> dict[str, int]:
    """Count the tasks of all clients on each worker, by address. Return nothing if the scheduler does not answer."""
    try:
        if client.status == "running" and client.scheduler is not None:
            tasks = client.sync(client.scheduler.processing, callback_timeout=_LOAD_SECONDS)
            return {address: len(keys) for address, keys in tasks.items()}
    except (OSError, RuntimeError) as error:
        logging.getLogger(__name__).info("The scheduler did not say which workers are busy: %r", error)
    return {}


def restart_worker(client: Client, address: str) -> None:
    """Have a worker's nanny replace it, without waiting. A worker with no nanny is taken off the cluster."""

    async def restart() -> None:
        """Ask the scheduler to restart the worker, and only log a failure."""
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

    start_on_loop(client, restart())


async def closing_event(client: Client, address: str, since: float) -> dict[str, Any] | None:
    """Return the scheduler's record that Dask itself closed a worker, if there is one from that time on."""
    for moment, event in await _scheduler_of(client).events(topic=address):
        if moment >= since and isinstance(event, dict) and event.get("action") == "closing-worker":
            return event
    return None


async def nanny_log(client: Client, nanny: str) -> list[str]:
    """Fetch a nanny's log by way of the scheduler, since the flow may have no link to the nanny."""
    records = await _scheduler_of(client).proxy(msg={"op": "get_logs"}, worker=nanny)
    return [line for _, line in records]


def _scheduler_of(client: Client) -> Any:
    """Return the client's connection to its scheduler, or raise ConnectionError if it has none."""
    if client.scheduler is None:
        raise ConnectionError(f"The client is {client.status}")
    return client.scheduler
