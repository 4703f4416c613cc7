"""A worker as a job wishes for it, and all that the pool knows of it."""

import concurrent.futures
import random
import time
from dataclasses import dataclass, field, replace
from typing import Any

from distributed import Client, Future

from shardfit.tasks.dask.post_mortem import Process, cause_of_death

DIED = "died or left"


@dataclass(frozen=True)
class Worker:
    """Where a job should run. If it is gone, another worker takes the job, unless the wish `is_strict`."""

    address: str
    host: str
    is_strict: bool = False

    def strictly(self) -> "Worker":
        return replace(self, is_strict=True)


@dataclass
class Member:
    """`fate` ends a sentence on how it was lost. Of equally free workers, the one most in `favour` gets a job."""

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
    # It starts by chance, so that flows which share a cluster settle on different workers.
    favour: float = field(default_factory=lambda: -random.SystemRandom().random())

    def __str__(self) -> str:
        # Unless it is given one, a worker's name is its address.
        return f"{self.name} at {self.worker.address}".removeprefix(f"{self.worker.address} ")

    @property
    def is_usable(self) -> bool:
        return self.is_fit and self.is_taking_work and not self.fate and self.client.status == "running"

    def cause_of_death(self) -> str | None:
        pid = self.pid.result() if self.pid.done() and not (self.pid.cancelled() or self.pid.exception()) else None
        return cause_of_death(self.client, Process(self.worker.address, self.nanny, pid, self.first_seen))
