"""Letting a round end without the shards that run late."""

import math
from collections.abc import Sequence
from dataclasses import replace
from queue import Empty

from shardfit.flows.runtime.progress import Notice, announce
from shardfit.flows.training.placement import fixed_places
from shardfit.storage.runs.run import Run
from shardfit.tasks.engines import Engine
from shardfit.tasks.jobs.shard import ShardJob, ShardResult
from shardfit.tasks.steps import Arrivals, train_step

# A slow worker gives up by itself. This is for one that does not answer at all, and leaves time to load and save.
GRACE_SECONDS = 10.0


def train_punctual_shards(engine: Engine, run: Run, jobs: Sequence[ShardJob]) -> list[ShardResult]:
    """The results, in replica order, of the shards that kept to the pace of the last round. At least `min_share` do."""
    parallel = jobs[0].spec.config.parallel
    needed = math.ceil(round(parallel.min_share * len(jobs), 6))
    paces = sorted(pace for last in run.manifests[-1:] for pace in last.seconds_per_step)[:needed]
    limit = parallel.straggler_factor * paces[-1] if paces else None
    arrivals = Arrivals(train_step, engine)
    results = list[ShardResult]()
    timed = [replace(job, allowance=limit and limit * sum(job.shard.steps.values())) for job in jobs]
    for job, worker in zip(timed, fixed_places(engine, jobs), strict=True):
        arrivals.submit(job, worker)
    patience = max(job.allowance or 0 for job in timed) + GRACE_SECONDS
    given_up: list[ShardJob] = []
    while arrivals.pending:
        try:
            job, result = arrivals.wait(patience if len(results) >= needed else None)
        except Empty:
            silent = "; ".join(map(str, arrivals.pending))
            announce(Notice(f"Going on without {silent}: no answer came for {patience:.0f} seconds."))
            break
        if result is None:
            given_up.append(job)
        else:
            results.append(result)
        if len(results) + len(arrivals.pending) < needed:
            # So many were late that the pace itself has changed.
            arrivals.submit(replace(given_up.pop(), allowance=None))
    return sorted(results, key=lambda result: result.replica)
