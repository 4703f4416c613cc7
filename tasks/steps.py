"""The Prefect tasks. Each runs on a thread of the flow's process and hands one job to the engine."""

from collections.abc import Iterable
from itertools import zip_longest
from queue import SimpleQueue
from typing import Generic

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.futures import PrefectFuture
from prefect.utilities.annotations import quote

from shardfit.tasks.engines import Engine, Worker
from shardfit.tasks.work.champion import score_champion
from shardfit.tasks.work.deliver import deliver_model
from shardfit.tasks.work.evaluate import evaluate_chunks
from shardfit.tasks.work.initialize import initialize
from shardfit.tasks.work.lockstep import train_in_lockstep
from shardfit.tasks.work.predict import predict_file
from shardfit.tasks.work.prepare import prepare
from shardfit.tasks.work.reduce import average_states, reduce_partition
from shardfit.tasks.work.runner import Job, Result, Work
from shardfit.tasks.work.shard import train_shard


class Step(Generic[Job, Result]):
    """A work function as a Prefect task."""

    def __init__(self, name: str, work: Work[Job, Result]) -> None:
        # The store is the cache, so Prefect need not hash arguments or keep results.
        @task(name=name, task_run_name=f"{name} {{job}}", cache_policy=NO_CACHE, persist_result=False)
        def run(engine: Engine, job: Job, worker: Worker | None) -> Result:
            return engine.run(work, job, worker)

        self.task = run

    def __call__(self, engine: Engine, job: Job) -> Result:
        return self.submit(engine, job).result()

    def submit(self, engine: Engine, job: Job, worker: Worker | None = None) -> PrefectFuture[Result]:
        # quote keeps Prefect from searching each job for futures.
        return self.task.submit(engine, quote(job), worker)  # type: ignore[arg-type]

    def fan_out(self, engine: Engine, jobs: Iterable[Job], workers: Iterable[Worker | None] = ()) -> list[Result]:
        """One task run per job, side by side. The results are in the order of the jobs."""
        futures = [self.submit(engine, job, worker) for job, worker in zip_longest(jobs, workers)]
        return [future.result() for future in futures]


class Arrivals(Generic[Job, Result]):
    """Task runs of one step, taken in the order in which they end."""

    def __init__(self, step: Step[Job, Result], engine: Engine) -> None:
        self._step, self._engine = step, engine
        self._ended = SimpleQueue[tuple[Job, PrefectFuture[Result]]]()
        self.pending: list[Job] = []

    def submit(self, job: Job, worker: Worker | None = None) -> None:
        future = self._step.submit(self._engine, job, worker)
        self.pending.append(job)
        future.add_done_callback(lambda _: self._ended.put((job, future)))

    def wait(self, seconds: float | None = None) -> tuple[Job, Result]:
        """The next job to end, and its result. It raises what the job raised, or `queue.Empty` after `seconds`."""
        job, future = self._ended.get(timeout=seconds)
        self.pending = [each for each in self.pending if each is not job]
        return job, future.result()


prepare_step = Step("prepare", prepare)
initialize_step = Step("initialize", initialize)
train_step = Step("train", train_shard)
reduce_step = Step("reduce", reduce_partition)
states_step = Step("reduce", average_states)
lockstep_step = Step("train", train_in_lockstep)
evaluate_step = Step("evaluate", evaluate_chunks)
champion_step = Step("evaluate", score_champion)
predict_step = Step("predict", predict_file)
deliver_step = Step("deliver", deliver_model)
