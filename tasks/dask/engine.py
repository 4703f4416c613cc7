"""Running jobs on Dask workers, one on each at a time.

A job is bound to its worker. Dask would otherwise run it again in silence, and blame each death on every job that
waited there.
"""

import threading
import time
from collections.abc import Collection
from concurrent.futures import CancelledError, wait
from functools import partial
from typing import Any

from distributed import KilledWorker
from distributed.client import ClosedClientError
from distributed.comm.core import CommClosedError

from shardfit.configs.compute import ComputeConfig
from shardfit.core.cancellation import stop_if_cancelled
from shardfit.core.errors import DeviceError, LostPeerError, ShardfitError, StoppedError, WorkerLostError
from shardfit.storage.fs.store import Store
from shardfit.tasks.dask.cluster import EngineConfig
from shardfit.tasks.dask.deadlines import Deadlines
from shardfit.tasks.dask.job import submit_job
from shardfit.tasks.dask.members import DIED, Member, Worker
from shardfit.tasks.dask.scheduler import fetch
from shardfit.tasks.dask.worker_pool import Notify, WorkerPool
from shardfit.tasks.jobs import resident
from shardfit.tasks.jobs.runner import Effort, Job, Result, Work

_WATCH_SECONDS = 0.1


class DaskEngine:
    """The engine of Dask workers. It starts or joins its cluster at the first job, so a finished run starts none."""

    pins_jobs = True
    runs_in_background = True

    def __init__(self, config: EngineConfig, compute: ComputeConfig, notify: Notify) -> None:
        self.compute = compute
        self._config = config
        self._notify = notify
        self._deadlines = Deadlines(config.compute.deadline_seconds)
        self._lock = threading.Lock()
        self._pool: WorkerPool | None = None
        self._is_closed = False

    def run(self, work: Work[Job, Result], job: Job, worker: Worker | None, effort: Effort[Result] | None) -> Result:
        """Run a job once, on `worker` if it is still there. If its worker is lost, raise an error that says how.

        A job has a deadline only with `effort`, which gives the seconds of work that a result stands for, even if it
        was merely fetched. Later deadlines for that `work` follow from those seconds, and grow after a miss. A worker
        whose GPU fails is replaced.
        """
        with self._open_pool().lending(worker) as member:
            deadline = self._deadlines.of(work) if effort else None
            started = time.monotonic()
            try:
                result: Result = self._attempt(member, work, job, deadline)
            except DeviceError as error:
                self.replace(member.worker, "lost its GPU")
                raise self._loss_error(f"The worker {member} {member.fate}", f" {error}", job, worker) from None
            except WorkerLostError as error:
                fate = str(error)
                cause = ""
                if deadline and time.monotonic() - started >= deadline:
                    self._deadlines.missed(work, deadline)
                    fate = f"was ended at its deadline of {deadline:g} seconds"
                    cause = " If it is only slow, raise compute.deadline_seconds."
                elif fate == DIED:
                    found = member.cause_of_death()
                    cause = f" It {found}." if found else " No nanny told why, so see the log of its machine."
                raise self._loss_error(f"The worker {member} {fate}", cause, job, worker) from None
            if effort:
                self._deadlines.met(work, max(time.monotonic() - started, effort(result)))
            return result

    def workers(self, most: int | None = None, favoured: Collection[Worker] = ()) -> list[Worker]:
        """List the usable workers, or the `most` that are least busy. The first call starts the cluster."""
        return self._open_pool().workers(most, favoured)

    def release(self, run: Store) -> None:
        """Have every worker free the tensors that it keeps for a run."""
        if self._pool:
            self._pool.tell_all(partial(resident.release, run))

    def replace(self, worker: Worker, reason: str) -> None:
        """Give a stuck worker up and have it restarted, which ends its job."""
        self._open_pool().replace(worker, reason)

    def close(self) -> None:
        """Refuse further jobs, and close the pool of workers if one was started."""
        with self._lock:
            self._is_closed = True
        if self._pool:
            self._pool.close()

    def _loss_error(self, news: str, cause: str, job: object, wanted: Worker | None) -> ShardfitError:
        """Make the error for a lost worker, from `news` of its loss and a sentence on the `cause`.

        It is a WorkerLostError, which is retried, unless the job needed that very worker.
        """
        if wanted and wanted.is_strict:
            return LostPeerError(f"{news}.{cause}")
        self._notify(f"{news}, and left {job} undone.{cause}")
        return WorkerLostError(f"{news}.{cause}")

    def _open_pool(self) -> WorkerPool:
        """Return the pool of workers, which the first call starts."""
        with self._lock:
            if self._is_closed:
                raise StoppedError("The run ended before this job began.")
            if self._pool is None:
                self._pool = WorkerPool(self._config, self.compute, self._notify)
            return self._pool

    def _attempt(self, member: Member, work: Work[Job, Result], job: Job, deadline: float | None) -> Any:
        """Submit the job to this worker and wait for its result, watching for a stop and for the worker's loss."""
        try:
            future = submit_job(member.client, member.worker.address, work, job, self.compute, deadline)
            fetching = fetch(member.client, future)
            try:
                while not wait([fetching], _WATCH_SECONDS).done:
                    stop_if_cancelled()
                    if self._is_closed:
                        raise StoppedError("The run ended before this job did.")
                    if member.fate:
                        raise WorkerLostError(member.fate)
                return fetching.result()
            finally:
                # That ends the fetching too. A job that is still running sees it, and gives up.
                future.release()
        except KilledWorker:
            raise WorkerLostError(DIED) from None
        except (CancelledError, ClosedClientError, CommClosedError):
            if self._is_closed:
                raise StoppedError("The run ended before this job did.") from None
            self._open_pool().forget(member, "was cut off with the scheduler")
            raise WorkerLostError(member.fate) from None
