"""Where a Prefect task's work runs: on a Dask worker, or on the task's own thread."""

from collections.abc import Callable, Collection
from contextlib import closing
from typing import Protocol

from shardfit.configs.compute import ComputeConfig
from shardfit.core.cancellation import cancellable
from shardfit.kinds.module.spec import forget_modules
from shardfit.learning.runtime.devices import choose_device
from shardfit.storage.fs.store import Store
from shardfit.tasks.dask.cluster import EngineConfig
from shardfit.tasks.dask.engine import DaskEngine
from shardfit.tasks.dask.members import Worker
from shardfit.tasks.dask.worker_pool import Notify
from shardfit.tasks.jobs import resident
from shardfit.tasks.jobs.runner import Effort, Job, Result, Work, run_job


class Engine(Protocol):
    """What runs a flow's jobs."""

    compute: ComputeConfig
    # Whether a job runs on the worker that it is sent to.
    pins_jobs: bool
    # Whether the flow may work while a job runs.
    runs_in_background: bool

    def run(self, work: Work[Job, Result], job: Job, worker: Worker | None, effort: Effort[Result] | None) -> Result:
        """Run a job once, on `worker` if one is given. It has a deadline only if its result tells its `effort`."""

    def workers(self, most: int | None = None, favoured: Collection[Worker] = ()) -> list[Worker]:
        """List the workers that are there now, or the `most` that are least busy: at least one, in order of name."""

    def replace(self, worker: Worker, reason: str) -> None:
        """End a worker that is stuck, and so the job that it has."""

    def release(self, run: Store) -> None:
        """Free what the workers keep of a run."""

    def close(self) -> None: ...


class InlineEngine:
    """The engine that runs each job on its task's own thread.

    Its jobs share the random generators with the flow's callbacks, so the two take turns.
    """

    pins_jobs = True
    runs_in_background = False

    def __init__(self, config: EngineConfig, compute: ComputeConfig, notify: Notify) -> None:
        self.compute = compute
        self._is_closed = False

    def run(self, work: Work[Job, Result], job: Job, worker: Worker | None, effort: Effort[Result] | None) -> Result:
        """Run the job on this thread, with no deadline. It stops early if the engine is closed."""
        with cancellable(lambda: self._is_closed):
            return run_job(work, job, self.compute)

    def workers(self, most: int | None = None, favoured: Collection[Worker] = ()) -> list[Worker]:
        """List the one worker, which is this process."""
        return [Worker("inline", "127.0.0.1")]

    def replace(self, worker: Worker, reason: str) -> None:
        """Do nothing, since the one worker has no other to wait for."""

    def release(self, run: Store) -> None:
        """Free the tensors that this process keeps for a run."""
        resident.release(run)

    def close(self) -> None:
        """Make any job that is still running stop at its next check, and give the user's program its memory back."""
        self._is_closed = True
        forget_modules()


class _TaskRunnerEngine(InlineEngine):
    """The engine under a Prefect task runner with workers of its own. It travels there with each task."""

    pins_jobs = False


_OpenEngine = Callable[[EngineConfig, ComputeConfig, Notify], Engine]
_ENGINES: dict[str, _OpenEngine] = {"dask": DaskEngine, "inline": InlineEngine}


def open_engine(config: EngineConfig, notify: Notify, *, has_runner: bool = False) -> closing[Engine]:
    """Open the engine that the config names, or the one for a task runner that brings its own workers.

    `notify` is told of lost and unfit workers, from any thread.
    """
    compute = _on_one_device(config.compute, is_remote=has_runner or bool(config.compute.address))
    kind: _OpenEngine = _TaskRunnerEngine if has_runner else _ENGINES[compute.engine]
    return closing(kind(config, compute, notify))


def _on_one_device(compute: ComputeConfig, *, is_remote: bool) -> ComputeConfig:
    """Settle the device `auto` once for all workers.

    A shared cluster's workers come and go, so there the config alone decides. On the run's own cluster the first
    worker settles it, and the others must agree.
    """
    if compute.device != "auto" or compute.cluster:
        return compute
    if not is_remote:
        device = choose_device("auto").type
    elif "GPU" in compute.wanted_resources:
        device = "cuda"
    else:
        device = "cpu"
    return compute.model_copy(update={"device": device})
