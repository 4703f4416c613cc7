"""The tally of predicted numbers."""

import math
from dataclasses import dataclass

import numpy as np

from shardfit.learning.metrics.tallies import (
    Agreement,
    Errors,
    Floats,
    Integers,
    Mass,
    Metrics,
    Tally,
    skill,
)

_SAMPLED_ROWS = 600


@dataclass(frozen=True)
class NumberTally(Tally):
    mass: Mass
    absolute_error: float
    squared_error: float
    offsets: float
    squared_offsets: float
    agreement: Agreement
    samples: tuple[Floats, ...]

    @staticmethod
    def of(predictions: Floats, targets: Floats, centre: float, weights: Floats | None = None) -> "NumberTally":
        """`centre` lies near the targets, so that their variance survives a large mean."""
        weights = np.ones(len(targets)) if weights is None else weights
        errors = predictions - targets
        offsets = targets - centre
        sums = (np.abs(errors), errors**2, offsets, offsets**2)
        absolute, squared, offset, squared_offset = (float((values * weights).sum()) for values in sums)
        agreement = Agreement.of(predictions - centre, offsets, weights)
        sample = _thinned(np.column_stack([targets, predictions]))
        return NumberTally(
            len(targets), Mass.of(weights), absolute, squared, offset, squared_offset, agreement, (sample,)
        )

    @property
    def effective_rows(self) -> float:
        return self.mass.effective_rows

    @property
    def _spread(self) -> float:
        spread = self.squared_offsets - self.offsets**2 / self.mass.total
        return spread if spread > 1e-12 * self.squared_offsets else 0.0

    def metrics(self) -> Metrics:
        loss = self.squared_error / self.mass.total
        metrics = {"loss": loss, "rmse": math.sqrt(loss), "mae": self.absolute_error / self.mass.total}
        return metrics | ({"r2": self.score()} if self._spread else {})

    def score(self) -> float:
        return skill(self.squared_error, self._spread, self.mass.total)

    def error(self) -> tuple[float, float]:
        # Squared errors have too heavy a tail for a test on a few hundred rows.
        return self.absolute_error, self.mass.total

    def evidence(self) -> float:
        return self.agreement.evidence(self.mass) if self._spread else 0.0

    def mistakes(self) -> Errors:
        return Errors(pairs=_thinned(np.concatenate(self.samples)).tolist())


def _thinned(rows: Floats) -> Floats:
    kept: Integers = np.linspace(0, len(rows) - 1, min(len(rows), _SAMPLED_ROWS)).astype(int)
    return rows[kept]
