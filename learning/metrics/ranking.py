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
