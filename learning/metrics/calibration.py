"""Calibration: in each band of predicted probability, how often the outcome was positive."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from shardfit.learning.metrics.ranking import Floats

Bands = tuple[tuple[float, float, int], ...]
"""For each band that has any: the mean probability, the share that came about, and how many there were."""

# A rare class has nearly all of its probabilities below 0.1.
_EDGES = np.array([0.01, 0.03, *np.arange(1, 10) / 10])


@dataclass(frozen=True)
class Calibration:
    """The sums behind a reliability diagram.

    `sums` has a column for each band, and rows for the count, the weight, the probabilities and the outcomes.
    """

    sums: Floats

    @classmethod
    def of(cls, probabilities: Floats, outcomes: NDArray[np.bool_], weights: Floats) -> Self:
        """Sort predictions into bands by their probability, and sum each band's rows, weights and outcomes."""
        bands = np.searchsorted(_EDGES, probabilities)
        terms = (weights > 0, weights, weights * probabilities, np.where(outcomes, weights, 0.0))
        return cls(np.array([np.bincount(bands, each, minlength=len(_EDGES) + 1) for each in terms]))

    def __add__(self, other: Self) -> Self:
        return type(self)(self.sums + other.sums)

    def bands(self) -> Bands:
        """Return the mean probability, the positive share and the count of each band that has rows."""
        bands = []
        for count, weight, expected, found in self.sums.T.tolist():
            if count:
                bands.append((expected / weight, found / weight, int(count)))
        return tuple(bands)
