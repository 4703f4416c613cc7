"""Trials side by side on one engine."""

import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextvars import copy_context

from shardfit.core.cancellation import cancellable, stop_if_cancelled
from shardfit.flows.runtime.compute import tasks_at_once
from shardfit.storage.fs.store import Store
from shardfit.tasks.dask.members import Worker
from shardfit.tasks.engines import Engine
from shardfit.tasks.jobs.runner import Effort, Job, Result, Work


def side_by_side(engine: Engine, works: Sequence[Callable[[Engine], None]]) -> None:
    """Call the `works` on threads, as many at a time as there are workers. The first failure ends the others."""
    threads = min(len(works), len(engine.workers()), tasks_at_once())
    claims = _WorkerClaims(engine, threads)
    has_ended = threading.Event()

    def run_on_thread(work: Callable[[Engine], None]) -> None:
        """Call one work with its own share of the workers, and let it be cancelled if another fails."""
        share = _SharedEngine(engine, claims)
        try:
            with cancellable(has_ended.is_set):
                stop_if_cancelled()
                work(share)
        finally:
            share.close()

    if threads == 1:
        for work in works:
            work(engine)
        return
    with ThreadPoolExecutor(threads) as pool:
        try:
            for future in as_completed([pool.submit(copy_context().run, run_on_thread, work) for work in works]):
                future.result()
        finally:
            has_ended.set()


class _WorkerClaims:
    """Keeps the workers of different trials apart.

    The jobs of allreduce wait for each other, so two trials that wanted the same two workers could each get one.
    """

    def __init__(self, engine: Engine, sharers: int) -> None:
        """Start with no claims. `sharers` trials run at once, and `held` has the workers that each claims."""
        self._engine = engine
        self._sharers = sharers
        self._lock = threading.Lock()
        self.held: dict[object, list[Worker]] = {}

    def take(self, holder: object, most: int) -> list[Worker]:
        """Claim up to `most` workers that no other trial holds, within a fair share, preferring the holder's own.

        The claim replaces the holder's last one. If none is free, return the first worker without claiming it.
        """
        present = self._engine.workers()
        capacity = min(len(present), tasks_at_once())
        fair_share = max(capacity // self._sharers, 1)
        with self._lock:
            own = self.held.pop(holder, [])
            taken = {worker for workers in list(self.held.values()) for worker in workers}
            free = [each for each in present if each not in taken]
            free.sort(key=lambda each: each not in own)
            chosen = free[: min(most, fair_share)]
            self.held[holder] = [each for each in present if each in chosen]
            # A job on its own waits for no other, so it may use any worker.
            return self.held[holder] or present[:1]


class _SharedEngine:
    """One trial's view of the engine."""

    def __init__(self, engine: Engine, claims: _WorkerClaims) -> None:
        self.compute = engine.compute
        self._engine = engine
        self._claims = claims
        self.pins_jobs = engine.pins_jobs
        self.runs_in_background = engine.runs_in_background
        self._jobs = 0

    def run(self, work: Work[Job, Result], job: Job, worker: Worker | None, effort: Effort[Result] | None) -> Result:
        """Run a job. A trial that has workers of its own uses them in turn, since its dataset is open there."""
        if worker is None and (own := self._claims.held.get(self)):
            self._jobs += 1
            worker = own[self._jobs % len(own)]
        return self._engine.run(work, job, worker, effort)

    def workers(self, most: int | None = None, favoured: Collection[Worker] = ()) -> list[Worker]:
        """Claim up to `most` workers for this trial alone. Without `most`, list all of the engine's."""
        return self._claims.take(self, most) if most else self._engine.workers()

    def release(self, run: Store) -> None:
        self._engine.release(run)

    def replace(self, worker: Worker, reason: str) -> None:
        self._engine.replace(worker, reason)

    def close(self) -> None:
        """Give this trial's workers up for other trials. The engine itself stays open."""
        self._claims.held.pop(self, None)
