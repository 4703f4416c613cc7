"""Choosing the threshold that meets a goal."""

from collections.abc import Callable
from typing import Literal, Self

import numpy as np

from shardfit.configs.threshold import Threshold
from shardfit.core.records import Record
from shardfit.learning.metrics.ranking import Floats, Ranking

_ROUNDING = 1e-9


class Goal(Record):
    """What a threshold is chosen for: the best F1 or macro F1, or a precision or recall of at `least` some value."""

    metric: Literal["f1", "macro_f1", "precision", "recall"]
    least: float = 0.0

    @classmethod
    def of(cls, threshold: Threshold | None) -> Self | None:
        """Read a task's `threshold` setting. A plain number has no goal.

        A name such as f1 is a metric to maximize. A dict such as {precision: 0.9} gives the least that one must reach.
        """
        if isinstance(threshold, dict):
            ((metric, least),) = threshold.items()
            return cls(metric=metric, least=least)
        return cls(metric=threshold) if isinstance(threshold, str) else None

    def threshold(self, ranking: Ranking) -> float:
        """Rate every possible threshold by the goal's metric, and return the best."""
        merits = _MERITS[self.metric](ranking, self.least - _ROUNDING)
        return ranking.threshold_below(int(merits.argmax()))

    def is_missed_by(self, value: float) -> bool:
        """Whether this precision or recall is below the goal's least, by more than rounding."""
        return value < self.least - _ROUNDING


def _f1(hits: Floats, misses: Floats) -> Floats:
    """Compute F1 from the true positives, `hits`, and the sum of false positives and false negatives, `misses`."""
    return 2 * hits / (2 * hits + misses)


def _misses(ranking: Ranking) -> Floats:
    """Sum the false positives and false negatives at each threshold."""
    return ranking.false_alarms + (float(ranking.hits[-1]) - ranking.hits)


def _macro_f1(ranking: Ranking, least: float) -> Floats:
    """Sum the F1 of both classes at each threshold. `least` is unused, but all ratings of thresholds take it."""
    true_negatives = float(ranking.false_alarms[-1]) - ranking.false_alarms
    return _f1(ranking.hits, _misses(ranking)) + _f1(true_negatives, _misses(ranking))


def _most_where(wanted: Floats, bounded: Floats, least: float) -> Floats:
    """Rate thresholds by `wanted` where `bounded` reaches `least`. All others rate lower, by how near they come."""
    return np.where(bounded >= least, 1 + wanted, bounded)


_MERITS: dict[str, Callable[[Ranking, float], Floats]] = {
    "f1": lambda ranking, least: _f1(ranking.hits, _misses(ranking)),
    "macro_f1": _macro_f1,
    "precision": lambda ranking, least: _most_where(ranking.recalls, ranking.precisions, least),
    "recall": lambda ranking, least: _most_where(ranking.precisions, ranking.recalls, least),
}
