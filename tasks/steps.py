"""The Prefect tasks. Each runs on a thread of the flow's process and hands one job to the engine."""

from collections.abc import Callable, Iterable
from functools import cache
from itertools import zip_longest
from queue import SimpleQueue
from typing import Any, Generic

from distributed import KilledWorker
from prefect import State, Task
from prefect.cache_policies import NO_CACHE
from prefect.futures import PrefectFuture

from shardfit.core.cancellation import stop_if_cancelled
from shardfit.core.errors import ShardfitError, WorkerLostError
from shardfit.kinds.jobs import compare_models, keep_reference_rows, prepare, review_night, store_rows
from shardfit.serving.dev_importance import explain_dev_rows
from shardfit.tasks.dask.members import Worker
from shardfit.tasks.engines import Engine
from shardfit.tasks.jobs.allreduce import train_by_allreduce
from shardfit.tasks.jobs.evaluate import evaluate_chunks
from shardfit.tasks.jobs.initialize import initialize
from shardfit.tasks.jobs.predict import predict_file
from shardfit.tasks.jobs.reduce import average_states, reduce_partition
from shardfit.tasks.jobs.runner import Effort, Job, Result, Work
from shardfit.tasks.jobs.save import save_checkpoint
from shardfit.tasks.jobs.score import score_models
from shardfit.tasks.jobs.shard import train_shard


class _Assignment(Generic[Job]):
    """The one argument of a task: a job, its engine and any worker that it should run on.

    It is a plain class, since Prefect and Dask would search a dataclass or a tuple for futures, and rebuild it.
    """

    def __init__(self, engine: Engine, job: Job, worker: Worker | None) -> None:
        self.engine = engine
        self.job = job
        self.worker = worker


class Step(Generic[Job, Result]):
    """A work function as a Prefect task.

    `effort` says how many seconds of work a result stands for, where that can be more than it took to fetch. Deadlines
    follow it. A step whose time grows with the data has None, and no deadline.
    """

    def __init__(self, name: str, work: Work[Job, Result], effort: Effort[Result] | None = lambda _: 0.0) -> None:
        """Wrap `work`, which runs on a worker. `effort` tells from a result how much work it was, for deadlines."""

        def run(assignment: _Assignment[Job]) -> Result:
            """Hand the job to its engine. This is the body of the Prefect task."""
            return assignment.engine.run(work, assignment.job, assignment.worker, effort)

        @cache
        def task_with(retries: int) -> Task[..., Result]:
            """Make the Prefect task, which is retried so many times if it loses its worker."""
            # The store is the cache, so Prefect need not hash arguments or keep results.
            return Task(
                run,
                name=name,
                task_run_name=f"{name} {{assignment.job}}",
                cache_policy=NO_CACHE,
                persist_result=False,
                retries=retries,
                retry_condition_fn=_lost_its_worker,
            )

        self._name = name
        self._task_with = task_with

    def __call__(self, engine: Engine, job: Job) -> Result:
        """Run one job, and wait for its result."""
        return self.result_of(job, self.submit(engine, job))

    def submit(self, engine: Engine, job: Job, worker: Worker | None = None) -> PrefectFuture[Result]:
        """Start a task run for one job, which is retried if it loses its worker."""
        stop_if_cancelled()
        return self._task_with(engine.compute.retries).submit(_Assignment(engine, job, worker))

    def result_of(self, job: Job, future: PrefectFuture[Result]) -> Result:
        """Wait for a task run's result, with one clear error if each try lost its worker."""
        try:
            return future.result()
        # The second comes from prefect-dask's task runner.
        except (WorkerLostError, KilledWorker) as error:
            raise ShardfitError(
                f"{self._name} {job} lost its worker each time that it was tried. {str(error).rstrip('.')}. "
                "Fix that, and the same command goes on."
            ) from None

    def start(
        self, engine: Engine, jobs: Iterable[Job], workers: Iterable[Worker | None] = ()
    ) -> Callable[[], list[Result]]:
        """Start a task run for each job. Call what it returns to wait for the results, in the jobs' order."""
        futures = [(job, self.submit(engine, job, worker)) for job, worker in zip_longest(jobs, workers)]
        return lambda: [self.result_of(job, future) for job, future in futures]

    def fan_out(self, engine: Engine, jobs: Iterable[Job], workers: Iterable[Worker | None] = ()) -> list[Result]:
        """Run the jobs side by side, and return their results in the jobs' order."""
        return self.start(engine, jobs, workers)()


def _lost_its_worker(task: object, task_run: object, state: State[Any]) -> bool:
    """Tell Prefect to retry a failed task run only if its worker was lost."""
    return isinstance(state.data, WorkerLostError)


class PendingJobs(Generic[Job, Result]):
    """Task runs of one step, taken in the order in which they end."""

    def __init__(self, step: Step[Job, Result], engine: Engine) -> None:
        self._step = step
        self._engine = engine
        self._ended = SimpleQueue[tuple[Job, PrefectFuture[Result]]]()
        self.pending: list[Job] = []

    def submit(self, job: Job, worker: Worker | None = None) -> None:
        """Start a job, whose result `wait` returns once it has ended."""
        future = self._step.submit(self._engine, job, worker)
        self.pending.append(job)
        future.add_done_callback(lambda _: self._ended.put((job, future)))

    @property
    def has_finished_job(self) -> bool:
        """Whether `wait` would return at once."""
        return not self._ended.empty()

    def wait(self, seconds: float | None = None) -> tuple[Job, Result]:
        """Return the next job to end, and its result. Raise what the job raised, or `queue.Empty` after `seconds`."""
        job, future = self._ended.get(timeout=seconds)
        self.pending = [each for each in self.pending if each is not job]
        return job, self._step.result_of(job, future)


read_step = Step("read", store_rows, effort=None)
prepare_step = Step("prepare", prepare, effort=None)
initialize_step = Step("initialize", initialize, effort=None)
train_step = Step("train", train_shard, lambda result: result.report.seconds if result else 0.0)
reduce_step = Step("reduce", reduce_partition)
states_step = Step("reduce", average_states)
allreduce_step = Step("train", train_by_allreduce)
evaluate_step = Step("evaluate", evaluate_chunks)
review_step = Step("check", review_night, effort=None)
compare_step = Step("evaluate", compare_models, effort=None)
keep_step = Step("save", keep_reference_rows, effort=None)
explain_step = Step("explain", explain_dev_rows, effort=None)
predict_step = Step("predict", predict_file, effort=None)
score_step = Step("evaluate", score_models, effort=None)
save_step = Step("save", save_checkpoint)
