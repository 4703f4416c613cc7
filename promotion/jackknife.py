"""Standard errors of any metric, from how it moves when each fold of the rows is left out in turn."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from typing import Self

import numpy as np

from shardfit.configs.metric_names import SKILL
from shardfit.learning.metrics.differences import Interval, in_step_with_the_loss
from shardfit.learning.metrics.tallies import Metrics, Tally
from shardfit.promotion.groups import has_weight
from shardfit.promotion.limits import CLEAR_ERRORS


@dataclass(frozen=True)
class Jackknife:
    """A model's `metrics` on all rows, and on all but each fold."""

    metrics: Metrics
    left_out: Sequence[Metrics]

    @classmethod
    def of(cls, folds: Sequence[Tally]) -> Self:
        """Leave out each fold in turn, by adding the sum of the folds before it to that of the folds after it."""
        before = list(accumulate(folds))
        after = list(accumulate(reversed(folds)))[::-1]
        rests = []
        for place in range(len(folds)):
            others = []
            if place > 0:
                others.append(before[place - 1])
            if place + 1 < len(folds):
                others.append(after[place + 1])
            if others:
                rests.append(metrics_with_skill(reduce(operator.add, others)))
        return cls(metrics_with_skill(before[-1]), rests)

    def standard_errors(self) -> Metrics:
        """Estimate the standard error of each metric that has a value whichever fold is left out."""
        return {name: _standard_error([each[name] for each in self.left_out]) for name in self._always_defined()}

    def intervals_above(self, other: Self) -> dict[str, Interval]:
        """For each metric, the 95% interval of its value less the other's. Both have the same folds."""
        intervals = {}
        for name in self._always_defined():
            if name in other._always_defined():
                gaps = [own[name] - theirs[name] for own, theirs in zip(self.left_out, other.left_out, strict=True)]
                gap = self.metrics[name] - other.metrics[name]
                reach = CLEAR_ERRORS * _standard_error(gaps)
                intervals[name] = (gap - reach, gap + reach)
        return in_step_with_the_loss(intervals, self.metrics, other.metrics)

    def _always_defined(self) -> list[str]:
        """List the metrics that have a value whichever fold is left out."""
        if not self.left_out:
            return []
        return [name for name in self.metrics if all(name in each for each in self.left_out)]


def metrics_with_skill(tally: Tally) -> Metrics:
    """Compute a tally's metrics and its skill over a constant prediction. Rows without weight have none."""
    if not has_weight(tally):
        return {}
    return tally.metrics() | {SKILL: tally.score()}


def _standard_error(left_out: Sequence[float]) -> float:
    """Compute the jackknife's standard error, from a metric's values with each fold left out in turn."""
    return math.sqrt((len(left_out) - 1) * float(np.var(left_out)))
