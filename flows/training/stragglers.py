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
from shardfit.tasks.steps import PendingJobs, train_step

# A slow worker gives up by itself. This is for one that does not answer at all, and leaves time to load and save.
GRACE_SECONDS = 10.0


def train_punctual_shards(engine: Engine, run: Run, jobs: Sequence[ShardJob]) -> list[ShardResult]:
    """Train the shards, and return in replica order the results of those that kept to the last round's pace.

    A shard gives up when its time limit, the allowance, runs out. At least `min_share` of them finish: if too many give
    up, some are trained again with no time limit. Once enough have, workers that stay silent are not waited for.
    """
    parallel = jobs[0].spec.config.parallel
    # Rounding first keeps a product such as 0.28 * 25 from counting as more than 7.
    needed = math.ceil(round(parallel.min_share * len(jobs), 6))
    timed = _with_time_limits(jobs, run, needed)
    running = PendingJobs(train_step, engine)
    results: list[ShardResult] = []
    for job, worker in zip(timed, fixed_places(engine, jobs), strict=True):
        running.submit(job, worker)
    patience = max(job.allowance or 0 for job in timed) + GRACE_SECONDS
    given_up: list[ShardJob] = []
    while running.pending:
        try:
            job, result = running.wait(patience if len(results) >= needed else None)
        except Empty:
            silent = "; ".join(map(str, running.pending))
            announce(Notice(f"Going on without {silent}: no answer came for {patience:.0f} seconds."))
            break
        if result is None:
            given_up.append(job)
        else:
            results.append(result)
        if len(results) + len(running.pending) < needed:
            # So many were late that the pace itself has changed.
            running.submit(replace(given_up.pop(), allowance=None))
    return sorted(results, key=lambda result: result.replica)


def _with_time_limits(jobs: Sequence[ShardJob], run: Run, needed: int) -> list[ShardJob]:
    """Give each job a time limit, from the slowest of the last round's `needed` quickest shards.

    The first round has no limits.
    """
    last_paces = run.round_ends[-1].seconds_per_step if run.round_ends else ()
    if not last_paces:
        return [replace(job, allowance=None) for job in jobs]
    quickest = sorted(last_paces)[:needed]
    seconds_per_step = jobs[0].spec.config.parallel.straggler_factor * quickest[-1]
    return [replace(job, allowance=seconds_per_step * sum(job.shard.steps.values())) for job in jobs]
