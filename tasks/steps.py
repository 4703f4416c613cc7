"""The Prefect tasks. Each runs on a thread of the flow's process and hands one job to the engine."""

from collections.abc import Iterable
from typing import Generic

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.utilities.annotations import quote

from shardfit.tasks.engines import Engine
from shardfit.tasks.work.deliver import deliver_model
from shardfit.tasks.work.evaluate import evaluate_chunks
from shardfit.tasks.work.initialize import initialize
from shardfit.tasks.work.prepare import prepare
from shardfit.tasks.work.reduce import reduce_partition
from shardfit.tasks.work.runner import Job, Result, Work
from shardfit.tasks.work.shard import train_shard


class Step(Generic[Job, Result]):
    """A work function as a Prefect task."""

    def __init__(self, name: str, work: Work[Job, Result]) -> None:
        # The store is the cache, so Prefect need not hash arguments or keep results.
        @task(name=name, task_run_name=f"{name} {{job}}", cache_policy=NO_CACHE, persist_result=False)
        def run(engine: Engine, job: Job) -> Result:
            return engine.run(work, job)

        self.task = run

    def __call__(self, engine: Engine, job: Job) -> Result:
        return self.fan_out(engine, [job])[0]

    def fan_out(self, engine: Engine, jobs: Iterable[Job]) -> list[Result]:
        """One task run per job, side by side. The results are in the order of the jobs."""
        # quote keeps Prefect from searching each job for futures.
        futures = [self.task.submit(engine, quote(job)) for job in jobs]  # type: ignore[arg-type]
        return [future.result() for future in futures]


prepare_step = Step("prepare", prepare)
initialize_step = Step("initialize", initialize)
train_step = Step("train", train_shard)
reduce_step = Step("reduce", reduce_partition)
evaluate_step = Step("evaluate", evaluate_chunks)
deliver_step = Step("deliver", deliver_model)
