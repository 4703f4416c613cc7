"""Which round comes next, and committing one that is done."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardfit.flows.training.summary import announce_round
from shardfit.kinds.run_spec import RunSpec
from shardfit.learning.batching.epoch_sizes import tuned_fraction
from shardfit.learning.batching.planning import Round, Shard
from shardfit.storage.runs.run import Run
from shardfit.storage.runs.run_log import RoundEnd, RunCheckpoint, Stint
from shardfit.tasks.jobs.local_steps import Report


def rounds_left(spec: RunSpec, run: Run, epoch: int) -> Iterator[Round]:
    """Yield the epoch's rounds that have rows and are not committed.

    With sync_fraction auto, each round's length follows from the commit before it.
    """
    if spec.config.parallel.sync_fraction == "auto":
        return _tuned_rounds(spec, run, epoch)
    rounds = spec.plan(epoch).rounds()
    return (each for each in rounds if each.number > run.rounds_done and rows_in(each.shards))


def rows_in(shards: Iterable[Shard]) -> Counter[str]:
    """Count the rows of these shards, by task."""
    return sum((Counter(shard.rows) for shard in shards), Counter[str]())


@dataclass(frozen=True)
class FinishedRound:
    """A round whose blocks are written, with the log entry that will commit it."""

    round: Round
    round_end: RoundEnd
    reports: Sequence[Report]

    def commit(self, spec: RunSpec, run: Run) -> None:
        """Append the round to the run's log, and announce its progress."""
        run.commit(self.round_end)
        announce_round(spec, run, self.round, self.reports)


def finished_round(
    round_: Round, checkpoint: RunCheckpoint, reports: Sequence[Report], started: float, **facts: Any
) -> FinishedRound:
    """Make a round's log entry from its shards' reports. `facts` are further fields of that entry."""
    by_worker: dict[str, float] = {}
    for report in reports:
        by_worker[report.worker] = by_worker.get(report.worker, 0.0) + report.seconds
    steps: Mapping[int, int] = {report.shard.number: sum(report.shard.steps.values()) for report in reports}
    loss_sum = sum(report.loss_sum for report in reports)
    targets = sum(report.targets for report in reports)
    round_end = RoundEnd(
        round=round_.number,
        epoch=round_.epoch,
        span=round_.span,
        shards=tuple(steps),
        checkpoint=checkpoint,
        examples=rows_in(report.shard for report in reports),
        loss=loss_sum / (targets or 1),
        seconds=time.perf_counter() - started,
        stepping_seconds=max(by_worker.values()),
        seconds_per_step=tuple(report.seconds / max(steps[report.shard.number], 1) for report in reports),
        environments=tuple(sorted({report.environment for report in reports})),
        stints=tuple(Stint(worker=report.worker, began=report.began, seconds=report.seconds) for report in reports),
        **facts,
    )
    return FinishedRound(round_, round_end, reports)


def _tuned_rounds(spec: RunSpec, run: Run, epoch: int) -> Iterator[Round]:
    """Yield the rounds of sync_fraction auto. Each must be committed before the next is asked for."""
    plan = spec.plan(epoch)
    while True:
        done = run.round_ends_of(epoch)
        # A round's span is the shares of the epoch at which it starts and ends.
        start = done[-1].span[1] if done else 0.0
        if start == 1:
            return
        yield plan.round_over(run.rounds_done + 1, len(done), (start, _next_stop(spec, run, start)))


def _next_stop(spec: RunSpec, run: Run, start: float) -> float:
    """Choose the share of the epoch at which the round from `start` ends.

    It follows from committed rounds alone, so a resumed run makes the choice that the killed one did. The last round's
    length is adjusted so that communication takes about parallel.communication_share of the time. With parallel.replay,
    an earlier run's stops are repeated, and after those the length stays as it is.
    """
    if run.rounds_done < len(run.replayed_stops):
        return run.replayed_stops[run.rounds_done]
    parallel = spec.config.parallel
    wanted = spec.pace.sync_fraction or 1.0
    if run.round_ends:
        last = run.round_ends[-1]
        last_start, last_stop = last.span
        wanted = last_stop - last_start
        if not parallel.replay:
            wanted = tuned_fraction(wanted, last.seconds, last.stepping_seconds, parallel.communication_share)
    # Even rounds to the end of the epoch, each of a step at least.
    length = max(wanted, 1 / spec.steps_per_epoch)
    count = max(round((1 - start) / length), 1)
    return 1.0 if count == 1 else start + (1 - start) / count
