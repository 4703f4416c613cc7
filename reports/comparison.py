"""A challenger's metrics beside the champion's, and the champion's on new rows beside its own dev scores."""

from collections.abc import Mapping
from dataclasses import dataclass

from shardfit.configs.metric_names import Directions, verdict_on
from shardfit.core.figures import difference
from shardfit.learning.metrics.differences import in_step_with_the_loss
from shardfit.promotion.limits import CLEAR_ERRORS
from shardfit.storage.registry.entries import Decision
from shardfit.storage.runs.night_findings import Breakdown


@dataclass(frozen=True)
class MetricPair:
    """A metric's `value` beside its `reference`. `interval` is that of the value less the reference."""

    task: str
    rows: int
    metric: str
    value: float
    reference: float | None
    interval: tuple[float, float] | None
    directions: Directions | None

    @property
    def change(self) -> str:
        """The value less the reference, as text with any interval. Empty if there is no reference."""
        return "" if self.reference is None else difference(self.value - self.reference, self.interval)

    @property
    def verdict(self) -> str:
        """`better` or `worse` if the whole interval of the difference says so, and else empty."""
        return "" if self.reference is None else verdict_on(self.metric, self.interval, self.directions)


def compared_metrics(
    decision: Decision, breakdowns: Mapping[str, Breakdown] | None = None, directions: Directions | None = None
) -> list[MetricPair]:
    """Pair each of the challenger's metrics with the champion's."""
    pairs = []
    for task, found in decision.challenger.items():
        champion = decision.champion[task].metrics if task in decision.champion else {}
        intervals = (breakdowns or {}).get(task, Breakdown()).intervals
        for metric, value in found.metrics.items():
            pairs.append(
                MetricPair(task, found.rows, metric, value, champion.get(metric), intervals.get(metric), directions)
            )
    return pairs


def new_row_metrics(decision: Decision, directions: Directions | None = None) -> list[MetricPair]:
    """Pair each of the champion's metrics on the new rows with that on its own dev rows.

    `promised` is the dev score with which it was promoted. Where the standard error is known, a pair has the 95%
    interval of its gap. Metrics that only restate the loss take their interval from the loss's.
    """
    pairs = []
    for task, later in decision.champion_on_new_rows.items():
        shared = {metric: promised for metric, promised in later.promised.items() if metric in later.metrics}
        intervals = {}
        for metric in shared.keys() & later.errors.keys():
            gap = later.metrics[metric] - shared[metric]
            reach = CLEAR_ERRORS * later.errors[metric]
            intervals[metric] = (gap - reach, gap + reach)
        intervals = in_step_with_the_loss(intervals, later.metrics, shared)
        for metric, promised in shared.items():
            value = later.metrics[metric]
            pairs.append(MetricPair(task, later.rows, metric, value, promised, intervals.get(metric), directions))
    return pairs
