"""Sums and counts that add up across parts of the data, and the metrics that follow from them.

Nothing is divided until every part is in, so a metric does not depend on how the rows were cut.
"""

import math
from collections import Counter
from dataclasses import astuple, dataclass, fields, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from shardfit.core.records import Record
from shardfit.learning.metrics.calibration import Bands, Calibration
from shardfit.learning.metrics.goals import Goal
from shardfit.learning.metrics.ranking import Ranking

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Metrics = dict[str, float]
Tuning = tuple[float, ...]
"""What a target chooses on the dev rows besides its weights, such as thresholds. It is empty if there is nothing."""

# scikit-learn's floor, so that a confident miss costs the same here as there.
LEAST_PROBABILITY = np.finfo(np.float64).eps
_SAMPLED_ROWS = 600


def headline_of(metrics: Metrics) -> str | None:
    """The one metric to show where there is room for no more."""
    return next(
        (name for name in ("span_f1", "micro_f1", "accuracy", "rmse", *sorted(metrics)) if name in metrics), None
    )


@dataclass(frozen=True)
class Mass:
    """The sum of the rows' weights, and of their squares. A row with no weight of its own has 1."""

    total: float
    squares: float

    @classmethod
    def of(cls, weights: Floats) -> Self:
        return cls(float(weights.sum()), float((weights**2).sum()))

    def __add__(self, other: Self) -> Self:
        return type(self)(self.total + other.total, self.squares + other.squares)

    @property
    def effective_rows(self) -> float:
        """Kish's count: so many rows of equal weight would say as much."""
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
        pairs = [(predictions,) * 2, (targets,) * 2, (predictions, targets)]
        products = (float((a * b * weights).sum()) for a, b in pairs)
        return cls((predictions * weights).sum(axis=0), (targets * weights).sum(axis=0), *products)

    def __add__(self, other: Self) -> Self:
        return type(self)(*(own + others for own, others in zip(astuple(self), astuple(other), strict=True)))

    def evidence(self, mass: Mass) -> float:
        """The correlation in standard errors. For predictions that know nothing, it seldom passes 3."""
        spread_of_predictions = self.squared_predictions - np.dot(self.predictions, self.predictions) / mass.total
        spread_of_targets = self.squared_targets - np.dot(self.targets, self.targets) / mass.total
        if spread_of_predictions <= 1e-12 * self.squared_predictions or spread_of_targets <= 0:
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
    """Every field adds up."""

    rows: int

    def __add__(self, other: Self) -> Self:
        return type(self)(*(getattr(self, field.name) + getattr(other, field.name) for field in fields(self)))

    def metrics(self) -> Metrics:
        raise NotImplementedError

    @property
    def effective_rows(self) -> float:
        return self.rows

    @property
    def has_score(self) -> bool:
        return True

    def score(self) -> float:
        """The skill: 1 is perfect, and 0 is no better than the best constant prediction."""
        raise NotImplementedError

    def evidence(self) -> float:
        """How surely the predictions follow the targets, in standard errors."""
        return 0.0

    def mistakes(self) -> Errors:
        return Errors()

    def never_predicted(self) -> tuple[int, ...]:
        """The positions of the labels that some rows have, and none was given."""
        return ()

    def shortfall(self) -> str | None:
        """How the predictions miss the task's goal, if they do, in words that can follow others."""
        return None

    def best_tuning(self) -> Tuning:
        """For these very rows."""
        return ()

    def under(self, tuning: Tuning) -> Self:
        """The tally of the same rows, had the target been tuned so."""
        return self


@dataclass(frozen=True)
class LabelTally(Tally):
    """Rows count by their weights, except in `confusion`."""

    mass: Mass
    actual: Floats
    predicted: Floats
    hits: Floats
    # Labels that training never saw have negative ids. They can only be misses, and have no loss.
    unseen: Counter[int]
    loss_sum: float
    loss_rows: float
    confusion: Counter[tuple[int, int]]

    @staticmethod
    def of_choices(
        choices: Integers,
        labels: Integers,
        classes: int,
        loss_sum: float,
        loss_rows: float,
        weights: Floats | None = None,
    ) -> "LabelTally":
        weights = np.ones(len(labels)) if weights is None else weights
        known, is_hit = labels >= 0, choices == labels
        return LabelTally(
            rows=len(labels),
            mass=Mass.of(weights),
            actual=weight_by_id(labels[known], weights[known], classes),
            predicted=weight_by_id(choices, weights, classes),
            hits=weight_by_id(labels[is_hit], weights[is_hit], classes),
            unseen=weight_of_unseen(labels[~known], weights[~known]),
            loss_sum=loss_sum,
            loss_rows=loss_rows,
            confusion=Counter(zip(labels.clip(-1).tolist(), choices.tolist(), strict=True)),
        )

    @property
    def effective_rows(self) -> float:
        return self.mass.effective_rows

    def evidence(self) -> float:
        sums = (self.mass.total, float(self.actual.sum()), float(self.hits.sum()))
        return Agreement(self.predicted, self.actual, *sums).evidence(self.mass)

    def mistakes(self) -> Errors:
        return Errors(confusion=tuple((*cell, count) for cell, count in sorted(self.confusion.items())))

    def metrics(self) -> Metrics:
        return ({"loss": self.loss_sum / self.loss_rows} if self.loss_rows else {}) | {
            "accuracy": float(self.hits.sum()) / self.mass.total,
            "f1": self._macro_mean(ratios(2 * self.hits, self.actual + self.predicted)),
        }

    def _macro_mean(self, by_label: Floats) -> float:
        """Over the labels that occur or are predicted."""
        return float(by_label.sum() / (np.count_nonzero(self.actual + self.predicted) + len(self.unseen)))


@dataclass(frozen=True)
class Rule:
    """How one of two classes is chosen: the `positive` one from the `threshold` up, or with none the likelier."""

    positive: int = 1
    threshold: float | None = None
    goal: Goal | None = None

    def __add__(self, other: Self) -> Self:
        return self

    def choices(self, probabilities: Floats) -> Integers:
        if self.threshold is None:
            return np.asarray(probabilities.argmax(axis=1))
        return np.where(probabilities[:, self.positive] >= self.threshold, self.positive, 1 - self.positive)


@dataclass(frozen=True)
class ClassTally(LabelTally):
    squared_error: float
    rule: Rule
    # With two classes, for each part of the rows: their probabilities, labels and weights.
    parts: tuple[tuple[Floats, Integers, Floats], ...]
    agreement: Agreement
    # Of the positive class, or of more than two, the likeliest.
    calibration: Calibration

    @classmethod
    def of(
        cls, probabilities: Floats, labels: Integers, weights: Floats | None = None, rule: Rule | None = None
    ) -> Self:
        weights, rule = np.ones(len(labels)) if weights is None else weights, rule or Rule()
        classes, known, choices = probabilities.shape[1], labels >= 0, rule.choices(probabilities)
        of_truth, weighted = probabilities[known, labels[known]], probabilities * weights[:, None]
        log_loss = float(-(np.log(of_truth.clip(LEAST_PROBABILITY)) * weights[known]).sum())
        counts = LabelTally.of_choices(choices, labels, classes, log_loss, float(weights[known].sum()), weights)
        squares, products = float((probabilities * weighted).sum()), float((of_truth * weights[known]).sum())
        claimed = np.full(len(labels), rule.positive) if classes == 2 else choices
        return cls(
            **vars(counts),
            squared_error=squares - 2 * products + counts.mass.total,
            rule=rule,
            parts=((probabilities, labels, weights),) if classes == 2 else (),
            agreement=Agreement(weighted.sum(axis=0), counts.actual, squares, counts.loss_rows, products),
            calibration=Calibration.of(probabilities[np.arange(len(labels)), claimed], labels == claimed, weights),
        )

    def metrics(self) -> Metrics:
        shares = {"precision": ratios(self.hits, self.predicted), "recall": ratios(self.hits, self.actual)}
        if not self.parts:
            return super().metrics() | {name: self._macro_mean(each) for name, each in shares.items()}
        found = super().metrics() | {name: float(each[self.rule.positive]) for name, each in shares.items()}
        if not self.actual.all():
            return found
        return found | {
            "auc": self._ranking(known=True).auc(),
            "average_precision": self._ranking().average_precision(),
        }

    def score(self) -> float:
        # The Brier skill. Accuracy is blind on rare classes, and log loss turns up while accuracy still gains.
        counts, total = [*self.actual.tolist(), *self.unseen.values()], self.mass.total
        return skill(self.squared_error, total - sum(count**2 for count in counts) / total, total)

    def evidence(self) -> float:
        return self.agreement.evidence(self.mass)

    def mistakes(self) -> Errors:
        return super().mistakes().model_copy(update={"calibration": self.calibration.bands()})

    def never_predicted(self) -> tuple[int, ...]:
        return tuple(np.flatnonzero((self.actual > 0) & (self.predicted == 0)).tolist())

    def shortfall(self) -> str | None:
        goal = self.rule.goal
        if goal and goal.least and goal.is_missed_by(best := self.metrics()[goal.metric]):
            return f"no threshold gives a {goal.metric} of {goal.least:g}, and the best is {best:.3g}"
        return None

    def best_tuning(self) -> Tuning:
        """The threshold, and the class that it is for, which a refit on more rows might otherwise see differently."""
        goal = self.rule.goal
        threshold = goal.threshold(self._ranking()) if goal and self.actual.all() else self.rule.threshold
        return () if threshold is None else (threshold, self.rule.positive)

    def under(self, tuning: Tuning) -> Self:
        return self.of(*self._rows, replace(self.rule, threshold=tuning[0])) if tuning else self

    @property
    def _rows(self) -> tuple[Floats, Integers, Floats]:
        probabilities, labels, weights = map(np.concatenate, zip(*self.parts, strict=True))
        return probabilities, labels, weights

    def _ranking(self, *, known: bool = False) -> Ranking:
        """If `known`, without the rows of a label that training never saw."""
        (probabilities, labels, weights), positive = self._rows, self.rule.positive
        kept = labels >= 0 if known else slice(None)
        return Ranking.of(probabilities[kept, positive], labels[kept] == positive, weights[kept])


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
        errors, offsets = predictions - targets, targets - centre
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

    def evidence(self) -> float:
        return self.agreement.evidence(self.mass) if self._spread else 0.0

    def mistakes(self) -> Errors:
        return Errors(pairs=_thinned(np.concatenate(self.samples)).tolist())


def _thinned(rows: Floats) -> Floats:
    kept: Integers = np.linspace(0, len(rows) - 1, min(len(rows), _SAMPLED_ROWS)).astype(int)
    return rows[kept]


def skill(error: float, error_of_constant: float, weight: float) -> float:
    # Where a constant is perfect there is no ratio, but epochs must still rank by their error.
    return 1 - error / (error_of_constant if error_of_constant > 1e-12 * error else weight)


def ratios(parts: Floats, wholes: Floats) -> Floats:
    """0 where the whole is."""
    return parts / np.where(wholes > 0, wholes, 1)


def weight_by_id(ids: Integers, weights: Floats, count: int) -> Floats:
    return np.bincount(ids, weights, minlength=count).astype(np.float64)


def weight_of_unseen(ids: Integers, weights: Floats) -> Counter[int]:
    distinct, places = np.unique(ids, return_inverse=True)
    return Counter(dict(zip(distinct.tolist(), weight_by_id(places, weights, len(distinct)).tolist(), strict=True)))
