"""The tally of predicted quantiles, and the shifts that make each true on the dev rows."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from shardfit.learning.metrics.numbers import NumberTally
from shardfit.learning.metrics.tallies import Errors, Floats, Mass, Metrics, Tuning


@dataclass(frozen=True)
class Ranges:
    """How raw quantiles become predictions: each gets its shift, and they are put in order, within the limits."""

    levels: tuple[float, ...]
    shifts: tuple[float, ...]
    limits: tuple[float, float]

    def __add__(self, other: Self) -> Self:
        """Keep the ranges when tallies are added, since they all have the same."""
        return self

    def bounds(self, raw: Floats) -> Floats:
        """Turn the network's quantiles into predictions: shift each, clip it to the limits, and sort each row."""
        return np.sort((raw + self.shifts).clip(*self.limits), axis=1)


@dataclass(frozen=True)
class QuantileTally(NumberTally):
    """The tally of a regression that also predicts quantiles."""

    ranges: Ranges
    # For each part of the rows: their raw quantiles, targets and weights.
    parts: tuple[tuple[Floats, Floats, Floats], ...]

    def metrics(self) -> Metrics:
        """Add the pinball loss, and the share of the targets that lie between the lowest and highest quantile."""
        raw, targets, weights = self._rows
        levels = np.array(self.ranges.levels)
        above = targets[:, None] - self.ranges.bounds(raw)
        losses = np.maximum(levels * above, (levels - 1) * above).mean(axis=1)
        found = super().metrics() | {"pinball": float(np.average(losses, weights=weights))}
        if len(levels) > 1:
            is_covered = (above[:, 0] >= 0) & (above[:, -1] <= 0)
            found["coverage"] = float(np.average(is_covered, weights=weights))
        return found

    def mistakes(self) -> Errors:
        """Add for each quantile its level, the share of the targets at or below it, and its mean."""
        raw, targets, weights = self._rows
        bounds = self.ranges.bounds(raw)
        below = np.average(targets[:, None] <= bounds, axis=0, weights=weights)
        means = np.average(bounds, axis=0, weights=weights)
        found = tuple(zip(self.ranges.levels, below.tolist(), means.tolist(), strict=True))
        return super().mistakes().model_copy(update={"quantiles": found})

    def best_tuning(self) -> Tuning:
        """Find the shift for each quantile after which the right share of these rows' targets lies below it."""
        raw, targets, weights = self._rows
        return tuple(
            _conformal_shift(targets - each, weights, level)
            for each, level in zip(raw.T, self.ranges.levels, strict=True)
        )

    def under(self, tuning: Tuning) -> Self:
        """Return the tally of the same rows with the quantiles shifted by `tuning`. An empty one changes nothing."""
        return replace(self, ranges=replace(self.ranges, shifts=tuning)) if tuning else self

    @property
    def _rows(self) -> tuple[Floats, Floats, Floats]:
        """The raw quantiles, targets and weights of all rows, joined from the batches that were added up."""
        raw, targets, weights = map(np.concatenate, zip(*self.parts, strict=True))
        return raw, targets, weights


def _conformal_shift(residuals: Floats, weights: Floats, level: float) -> float:
    """Find the residual that a new row falls below with a chance of `level`.

    A new row falls below the kth of n residuals with a chance of k / (n + 1). With weights, n is the effective number
    of rows, and each residual stands at the middle of its own weight. Between residuals, it interpolates.
    """
    order = np.argsort(residuals, kind="stable")
    mass = Mass.of(weights)
    shares = weights[order] / mass.total
    row_share = 1 / mass.effective_rows
    chances = (shares.cumsum() + (row_share - shares) / 2) / (1 + row_share)
    return float(np.interp(level, chances, residuals[order]))
