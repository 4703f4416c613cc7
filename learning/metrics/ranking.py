"""What follows from ranking rows by the probability of one label."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Ranking:
    """For each distinct score from the highest down: the weight of the rows at or above it, with the label and not."""

    scores: Floats
    hits: Floats
    false_alarms: Floats

    @classmethod
    def of(cls, scores: Floats, has_label: NDArray[np.bool_], weights: Floats) -> Self:
        order = np.argsort(-scores, kind="stable")
        lasts = np.flatnonzero(np.diff(scores[order], append=-np.inf))
        hits, false_alarms = ((weights * each)[order].cumsum()[lasts] for each in (has_label, ~has_label))
        return cls(scores[order][lasts], hits, false_alarms)

    def auc(self) -> float:
        """The share of (negative, positive) pairs that are ranked rightly, a tie counting as half."""
        doubled = np.diff(self.false_alarms, prepend=0) * (self.hits + np.append(0, self.hits[:-1]))
        return float(doubled.sum() / (2 * self.hits[-1] * self.false_alarms[-1]))

    def average_precision(self) -> float:
        return float((np.diff(self.recalls, prepend=0) * self.precisions).sum())

    @property
    def has_both_kinds(self) -> bool:
        return bool(self.hits[-1] and self.false_alarms[-1])

    @property
    def precisions(self) -> Floats:
        return self.hits / (self.hits + self.false_alarms)

    @property
    def recalls(self) -> Floats:
        return self.hits / float(self.hits[-1])

    def threshold_below(self, place: int) -> float:
        """Halfway to the next score, so that rounding moves no row across it."""
        score = self.scores[place]
        lower = self.scores[place + 1] if place + 1 < len(self.scores) else 0.0
        return float(min(max((score + lower) / 2, np.nextafter(lower, 1)), score))
