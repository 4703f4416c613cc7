"""A worker as a job names it, and all that the pool knows of it."""

import concurrent.futures
import random
import time
from dataclasses import dataclass, field, replace
from typing import Any

from distributed import Client, Future

from shardfit.tasks.dask.post_mortem import WorkerProcess, cause_of_death

DIED = "died or left"


@dataclass(frozen=True)
class Worker:
    """Where a job should run. If it is gone, another worker takes the job, unless it `is_strict`."""

    address: str
    host: str
    is_strict: bool = False

    def strictly(self) -> "Worker":
        """Return this worker as the only one that may take a job."""
        return replace(self, is_strict=True)


@dataclass
class Member:
    """A worker of the pool, and its state.

    Attributes:
        client: The connection to its scheduler.
        worker: Its address and host.
        name: Its name in Dask.
        nanny: The address of the process that restarts it, if it has one.
        first_seen: The scheduler's time of the first heartbeat that the pool saw.
        pid: Its process id, once it has answered.
        inspection: The job that checks it, until the result has been judged.
        is_fit: Whether it has passed that check, or needs none.
        is_taking_work: Whether Dask has it as running, and not as paused or closing.
        is_busy: Whether it has one of this flow's jobs.
        fate: How it was lost, as the end of a sentence, or None while it is there.
        heartbeat: The scheduler's time of its last heartbeat.
        silent_seconds: How long it has been without a new one.
        since: When it joined, or when it was given up.
        last_used: When it last got a job. Of equally free workers, the one used last gets the next.
    """

    client: Client
    worker: Worker
    name: str
    nanny: str | None
    first_seen: float
    pid: concurrent.futures.Future[int]
    inspection: "Future[Any] | None"
    is_fit: bool
    is_taking_work: bool = True
    is_busy: bool = False
    fate: str | None = None
    heartbeat: float = 0.0
    silent_seconds: float = 0.0
    since: float = field(default_factory=time.monotonic)
    # It starts at random, so that flows which share a cluster settle on different workers.
    last_used: float = field(default_factory=lambda: -random.SystemRandom().random())

    def __str__(self) -> str:
        # Unless it is given one, a worker's name is its address.
        return f"{self.name} at {self.worker.address}".removeprefix(f"{self.worker.address} ")

    @property
    def is_usable(self) -> bool:
        """Whether it may be given jobs, busy or not.

        It has passed its inspection (`is_fit`), is neither paused nor closing, and has not been lost (`fate`).
        """
        return self.is_fit and self.is_taking_work and not self.fate and self.client.status == "running"

    def cause_of_death(self) -> str | None:
        """Ask why the worker ended, of the scheduler and of its nanny, the Dask process that started it."""
        has_told_pid = self.pid.done() and not self.pid.cancelled() and not self.pid.exception()
        pid = self.pid.result() if has_told_pid else None
        return cause_of_death(self.client, WorkerProcess(self.worker.address, self.nanny, pid, self.first_seen))
