"""Where a Prefect task's work runs: on a Dask worker, or on the task's own thread."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any, Protocol

from distributed import Client, Future, KilledWorker
from distributed.comm.addressing import get_address_host

from shardfit.configs.errors import InputError, LinkError, ShardfitError
from shardfit.configs.locations import redacted
from shardfit.tasks.cluster import Workforce, local_cluster
from shardfit.tasks.work.runner import Job, Result, Work, run_job

_CONNECT_SECONDS = 10
_PRESENCE_SECONDS = 1


@dataclass(frozen=True)
class Worker:
    """Where a job should run. Another worker may take it over, unless the wish `is_strict`."""

    address: str
    host: str
    is_strict: bool = False

    def strictly(self) -> "Worker":
        return replace(self, is_strict=True)


class Engine(Protocol):
    def run(self, work: Work[Job, Result], job: Job, worker: Worker | None = None) -> Result: ...
    def close(self) -> None: ...

    def workers(self) -> list[Worker]:
        """Those that are there now, at least one, in the order of their names."""

    def places(self, replicas: Sequence[int]) -> list[Worker | None]:
        """For each replica, the worker that it should run on, if it matters."""


class InlineEngine:
    # Threads share PyTorch's generator, so they take turns.
    _turn = threading.Lock()

    def __init__(self, config: Workforce) -> None:
        self._compute = config.compute

    def run(self, work: Work[Job, Result], job: Job, worker: Worker | None = None) -> Result:
        with self._turn:
            return run_job(work, job, self._compute)

    def workers(self) -> list[Worker]:
        return [Worker("inline", "127.0.0.1")]

    def places(self, replicas: Sequence[int]) -> list[Worker | None]:
        return [None] * len(replicas)

    def close(self) -> None:
        pass


class DaskEngine:
    """Starts or joins its cluster at the first job, so that a finished run starts no worker."""

    def __init__(self, config: Workforce) -> None:
        self._config = config
        self._lock = threading.Lock()
        self._resources = ExitStack()
        self._client: Client | None = None
        self._closed = False

    def run(self, work: Work[Job, Result], job: Job, worker: Worker | None = None) -> Result:
        """When a worker dies, Dask replaces it and runs the job again, unless the job was bound to it."""
        client = self._connect()
        wish = {"workers": [worker.address], "allow_other_workers": not worker.is_strict} if worker else {}
        future = client.submit(run_job, work, job, self._config.compute, pure=False, **wish)
        if worker and worker.is_strict:
            _wait_while_present(client, future, worker)
        try:
            result: Result = future.result()
        except KilledWorker as error:
            raise ShardfitError(
                f"Each worker that took on {work.__name__} ({job}) died, most likely for want of memory. "
                "Lower compute.workers or free some memory, and the same command goes on."
            ) from error
        return result

    def workers(self) -> list[Worker]:
        client = self._connect()
        while not (present := client.scheduler_info(n_workers=-1)["workers"]):
            client.wait_for_workers(1)
        # Shorter names first, so that 10 follows 9.
        names = {address: str(facts["name"]) for address, facts in present.items()}
        ordered = sorted(names, key=lambda address: (len(names[address]), names[address]))
        return [Worker(address, get_address_host(address)) for address in ordered]

    def places(self, replicas: Sequence[int]) -> list[Worker | None]:
        """Uneven shares only help if each lands on the device that it was meant for."""
        if self._config.parallel.work_load is None:
            return [None] * len(replicas)
        workers = self.workers()
        return [workers[replica % len(workers)] for replica in replicas]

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


def _wait_while_present(client: Client, future: "Future[Any]", worker: Worker) -> None:
    """Dask would wait for ever for the worker to come back."""
    while not future.done():
        try:
            future.exception(timeout=_PRESENCE_SECONDS)
        except TimeoutError:
            if worker.address not in client.nthreads():
                future.cancel()
                raise LinkError(f"The worker at {worker.address} is gone.") from None


_ENGINES: dict[str, Callable[[Workforce], Engine]] = {"dask": DaskEngine, "inline": InlineEngine}


def open_engine(config: Workforce) -> closing[Engine]:
    return closing(_ENGINES[config.compute.engine](config))
