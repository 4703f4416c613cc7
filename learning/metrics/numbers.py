"""The tally of predicted numbers."""

import math
from dataclasses import dataclass

import numpy as np

from shardfit.learning.metrics.tallies import (
    RELATIVE_ROUNDING,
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
    """The tally of a regression. `offsets` are the targets less a centre."""

    mass: Mass
    absolute_error: float
    squared_error: float
    offsets: float
    squared_offsets: float
    agreement: Agreement
    samples: tuple[Floats, ...]

    @staticmethod
    def of(predictions: Floats, targets: Floats, centre: float, weights: Floats | None = None) -> "NumberTally":
        """Tally the predictions. `centre` lies near the targets, so their variance survives a large mean."""
        weights = np.ones(len(targets)) if weights is None else weights
        errors = predictions - targets
        offsets = targets - centre
        return NumberTally(
            rows=len(targets),
            mass=Mass.of(weights),
            absolute_error=float((np.abs(errors) * weights).sum()),
            squared_error=float((errors**2 * weights).sum()),
            offsets=float((offsets * weights).sum()),
            squared_offsets=float((offsets**2 * weights).sum()),
            agreement=Agreement.of(predictions - centre, offsets, weights),
            samples=(_thinned(np.column_stack([targets, predictions])),),
        )

    @property
    def effective_rows(self) -> float:
        return self.mass.effective_rows

    @property
    def _spread(self) -> float:
        """The targets' sum of squares about their mean, or 0 if they are constant.

        `offsets` is the sum of the targets less a fixed centre. A result within rounding error of 0 counts as constant.
        """
        spread = self.squared_offsets - self.offsets**2 / self.mass.total
        return spread if spread > RELATIVE_ROUNDING * self.squared_offsets else 0.0

    def metrics(self) -> Metrics:
        """Compute the mean squared error as the loss, RMSE and MAE, and R2 unless the targets are constant."""
        loss = self.squared_error / self.mass.total
        metrics = {"loss": loss, "rmse": math.sqrt(loss), "mae": self.absolute_error / self.mass.total}
        if self._spread:
            metrics["r2"] = self.score()
        return metrics

    def score(self) -> float:
        """Compute R2: the share of the error of always predicting the mean that the model removes."""
        return skill(self.squared_error, self._spread, self.mass.total)

    def error(self) -> tuple[float, float]:
        """Return the summed absolute error, by which two models are compared, and the weight of the rows."""
        # Squared errors have too heavy a tail for a test on a few hundred rows.
        return self.absolute_error, self.mass.total

    def evidence(self) -> float:
        """Measure in standard errors how surely the predictions correlate with the targets, or 0 for constant ones."""
        return self.agreement.evidence(self.mass) if self._spread else 0.0

    def mistakes(self) -> Errors:
        """Return a sample of (actual, predicted) pairs, for the report's scatter plot."""
        return Errors(pairs=_thinned(np.concatenate(self.samples)).tolist())


def _thinned(rows: Floats) -> Floats:
    """Keep at most `_SAMPLED_ROWS` rows, evenly spaced."""
    kept: Integers = np.linspace(0, len(rows) - 1, min(len(rows), _SAMPLED_ROWS)).astype(int)
    return rows[kept]
