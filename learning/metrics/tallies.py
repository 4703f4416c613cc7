"""Sums and counts that add up across parts of the data, and the metrics that follow from them.

Nothing is divided until every part is in, so a metric does not depend on how the rows were cut.
"""

import math
from dataclasses import astuple, dataclass, fields
from typing import Self

import numpy as np
from numpy.typing import NDArray

from shardfit.core.records import Record
from shardfit.learning.metrics.calibration import Bands

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Metrics = dict[str, float]
Tuning = tuple[float, ...]
"""What a target chooses on the dev rows besides its weights, such as thresholds. It is empty if there is nothing."""

# A difference of sums that is below this share of them is rounding.
RELATIVE_ROUNDING = 1e-12


def headline_of(metrics: Metrics) -> str | None:
    """Name the one metric to show where there is room for no more."""
    for name in ("span_f1", "micro_f1", "accuracy", "rmse"):
        if name in metrics:
            return name
    return min(metrics, default=None)


@dataclass(frozen=True)
class Mass:
    """The sum of the rows' weights, and of their squares. A row with no weight of its own has 1."""

    total: float
    squares: float

    @classmethod
    def of(cls, weights: Floats) -> Self:
        """Sum the rows' weights, and their squares."""
        return cls(float(weights.sum()), float((weights**2).sum()))

    def __add__(self, other: Self) -> Self:
        return type(self)(self.total + other.total, self.squares + other.squares)

    @property
    def effective_rows(self) -> float:
        """The number of rows of equal weight that would say as much as these: Kish's effective sample size."""
        return self.total * (self.total / self.squares)


@dataclass(frozen=True)
class Agreement:
    """Sums for the correlation of predictions with targets. A class is a vector with a single 1."""

    predictions: Floats
    targets: Floats
    squared_predictions: float
    squared_targets: float
    products: float

    @classmethod
    def of(cls, predictions: Floats, targets: Floats, weights: Floats) -> Self:
        """Take the weighted sums from which the correlation of the predictions with the targets follows."""
        return cls(
            predictions=(predictions * weights).sum(axis=0),
            targets=(targets * weights).sum(axis=0),
            squared_predictions=float((predictions * predictions * weights).sum()),
            squared_targets=float((targets * targets * weights).sum()),
            products=float((predictions * targets * weights).sum()),
        )

    def __add__(self, other: Self) -> Self:
        """Add up the sums of two sets of rows, field by field."""
        return type(self)(*(own + others for own, others in zip(astuple(self), astuple(other), strict=True)))

    def evidence(self, mass: Mass) -> float:
        """Compute the correlation in standard errors. For predictions that know nothing, it seldom passes 3."""
        spread_of_predictions = self.squared_predictions - np.dot(self.predictions, self.predictions) / mass.total
        spread_of_targets = self.squared_targets - np.dot(self.targets, self.targets) / mass.total
        if spread_of_predictions <= RELATIVE_ROUNDING * self.squared_predictions or spread_of_targets <= 0:
            return 0.0
        covariance = self.products - np.dot(self.predictions, self.targets) / mass.total
        correlation = covariance / math.sqrt(spread_of_predictions) / math.sqrt(spread_of_targets)
        return float(correlation * math.sqrt(max(mass.effective_rows - 1, 0)))


class Errors(Record):
    """Where a model goes wrong. Labels are given by their positions, and -1 stands for any that training never saw."""

    # (actual, predicted, how often)
    confusion: tuple[tuple[int, int, int], ...] = ()
    # (actual, predicted) for rows that are spread evenly over the data
    pairs: tuple[tuple[float, float], ...] = ()
    # Where a row may have several: (actual, predicted, both) for each label
    labels: tuple[tuple[int, int, int], ...] = ()
    calibration: Bands = ()
    # (level, the share of the targets up to that quantile, its mean)
    quantiles: tuple[tuple[float, float, float], ...] = ()


@dataclass(frozen=True)
class Tally:
    """The sums from which a task's metrics follow. Adding two tallies adds each of their fields."""

    rows: int

    def __add__(self, other: Self) -> Self:
        """Add up the sums of two sets of rows, field by field."""
        return type(self)(*(getattr(self, field.name) + getattr(other, field.name) for field in fields(self)))

    def metrics(self) -> Metrics:
        """Compute the metrics, by name."""
        raise NotImplementedError

    @property
    def effective_rows(self) -> float:
        """How many rows of equal weight would say as much as these."""
        return self.rows

    @property
    def has_score(self) -> bool:
        """Whether `score` is defined."""
        return True

    def score(self) -> float:
        """Compute the skill: 1 is perfect, and 0 is no better than the best constant prediction."""
        raise NotImplementedError

    def error(self) -> tuple[float, float]:
        """Return the sum of the errors by which two models are compared, and the weight of the rows."""
        raise NotImplementedError

    def evidence(self) -> float:
        """Measure how surely the predictions follow the targets, in standard errors."""
        return 0.0

    def mistakes(self) -> Errors:
        """Collect what a report shows of where the model goes wrong."""
        return Errors()

    def never_predicted(self) -> tuple[int, ...]:
        """List the positions of the labels that some rows have, and none was given."""
        return ()

    def shortfall(self) -> str | None:
        """Say how the predictions miss the task's goal, if they do, in a clause."""
        return None

    def best_tuning(self) -> Tuning:
        """Choose the thresholds or shifts that are best for these rows."""
        return ()

    def under(self, tuning: Tuning) -> Self:
        """Return the tally that the same rows would have with the thresholds or quantile shifts in `tuning`."""
        return self


def skill(error: float, error_of_constant: float, weight: float) -> float:
    """Compute the share of the best constant prediction's error that a model removes.

    Both errors are sums over rows, whose total weight is `weight`. If a constant is perfect, return 1 less the mean
    error.
    """
    if error_of_constant > RELATIVE_ROUNDING * error:
        return 1 - error / error_of_constant
    # Where a constant is perfect there is no ratio, but epochs must still rank by their error.
    return 1 - error / weight


def ratios(parts: Floats, wholes: Floats) -> Floats:
    """Divide `parts` by `wholes`. Where a whole is 0, so are its part and the result."""
    return parts / np.where(wholes > 0, wholes, 1)
