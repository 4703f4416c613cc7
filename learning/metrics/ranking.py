"""ROC and precision-recall curves, from ranking rows by the probability of one label."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Ranking:
    """For each distinct score from the highest down, the weight of the positives and negatives at or above it."""

    scores: Floats
    hits: Floats
    false_alarms: Floats

    @classmethod
    def of(cls, scores: Floats, has_label: NDArray[np.bool_], weights: Floats) -> Self:
        """Sort the rows by falling score, and sum the weight with and without the label down to each distinct score."""
        order = np.argsort(-scores, kind="stable")
        # The last row of each run of equal scores.
        lasts = np.flatnonzero(np.diff(scores[order], append=-np.inf))
        hits = np.where(has_label, weights, 0.0)[order].cumsum()[lasts]
        false_alarms = np.where(has_label, 0.0, weights)[order].cumsum()[lasts]
        return cls(scores[order][lasts], hits, false_alarms)

    def auc(self) -> float:
        """Compute the share of (negative, positive) pairs that are ranked rightly, a tie counting as half."""
        doubled = np.diff(self.false_alarms, prepend=0) * (self.hits + np.append(0, self.hits[:-1]))
        return float(doubled.sum() / (2 * self.hits[-1] * self.false_alarms[-1]))

    def average_precision(self) -> float:
        """Compute the area under the precision-recall curve, as each precision times the gain in recall."""
        return float((np.diff(self.recalls, prepend=0) * self.precisions).sum())

    @property
    def has_both_kinds(self) -> bool:
        """Whether there are both positive and negative rows."""
        return bool(self.hits[-1] and self.false_alarms[-1])

    @property
    def precisions(self) -> Floats:
        """The precision with each distinct score as the threshold."""
        return self.hits / (self.hits + self.false_alarms)

    @property
    def recalls(self) -> Floats:
        """The recall with each distinct score as the threshold."""
        return self.hits / float(self.hits[-1])

    def threshold_below(self, place: int) -> float:
        """Return a threshold halfway from the score at `place` to the next, so that rounding moves no row across it."""
        score = self.scores[place]
        lower = self.scores[place + 1] if place + 1 < len(self.scores) else 0.0
        return float(min(max((score + lower) / 2, np.nextafter(lower, 1)), score))
