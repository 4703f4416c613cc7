"""Where a Prefect task's work runs: on a Dask worker, or on the task's own thread."""

import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Protocol

from distributed import Client, KilledWorker

from shardfit.configs.errors import InputError, ShardfitError
from shardfit.configs.locations import redacted
from shardfit.configs.schema import Config
from shardfit.tasks.cluster import local_cluster
from shardfit.tasks.work.runner import Job, Result, Work, run_job

_CONNECT_SECONDS = 10


class Engine(Protocol):
    def run(self, work: Work[Job, Result], job: Job) -> Result: ...
    def close(self) -> None: ...


class InlineEngine:
    # Threads share PyTorch's generator, so they take turns.
    _turn = threading.Lock()

    def __init__(self, config: Config) -> None:
        self._compute = config.compute

    def run(self, work: Work[Job, Result], job: Job) -> Result:
        with self._turn:
            return run_job(work, job, self._compute)

    def close(self) -> None:
        pass


class DaskEngine:
    """Starts or joins its cluster at the first job, so that a finished run starts no worker."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._lock = threading.Lock()
        self._resources = ExitStack()
        self._client: Client | None = None
        self._closed = False

    def run(self, work: Work[Job, Result], job: Job) -> Result:
        """When a worker dies, Dask replaces it and runs the job again."""
        future = self._connect().submit(run_job, work, job, self._config.compute, pure=False)
        try:
            result: Result = future.result()
        except KilledWorker as error:
            raise ShardfitError(
                f"Each worker that took on {work.__name__} ({job}) died, most likely for want of memory. "
                "Lower compute.workers or free some memory, and the same command goes on."
            ) from error
        return result

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._resources.close()

    def _connect(self) -> Client:
        with self._lock:
            if self._closed:
                raise ShardfitError("The run ended before this job began.")
            self._client = self._client or self._resources.enter_context(self._new_client())
            return self._client

    def _new_client(self) -> Client:
        address = self._config.compute.address
        if address is None:
            return Client(self._resources.enter_context(local_cluster(self._config)), set_as_default=False)
        try:
            return Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(
                f"compute.address is {redacted(address)!r}, but no Dask scheduler answers there. "
                "Start one, or remove the setting to use local workers."
            ) from error


_ENGINES: dict[str, Callable[[Config], Engine]] = {"dask": DaskEngine, "inline": InlineEngine}


def open_engine(config: Config) -> closing[Engine]:
    return closing(_ENGINES[config.compute.engine](config))
