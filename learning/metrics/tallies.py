"""Sums and counts that add up across parts of the data, and the metrics that follow from them.

Nothing is divided until every part is in, so a metric does not depend on how the rows were cut.
"""

import math
from collections import Counter
from dataclasses import astuple, dataclass, fields
from typing import Self

import numpy as np
from numpy.typing import NDArray

from shardfit.core.records import Record

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Metrics = dict[str, float]

# scikit-learn's floor, so that a confident miss costs the same here as there.
_LEAST_PROBABILITY = np.finfo(np.float64).eps
_SAMPLED_ROWS = 600


def headline_of(metrics: Metrics) -> str | None:
    """The one metric to show where there is room for no more."""
    return next((name for name in ("span_f1", "accuracy", "rmse", *sorted(metrics)) if name in metrics), None)


@dataclass(frozen=True)
class Agreement:
    """Sums for the correlation of predictions with targets. A class is a vector with a single 1."""

    predictions: Floats
    targets: Floats
    squared_predictions: float
    squared_targets: float
    products: float

    @classmethod
    def of(cls, predictions: Floats, targets: Floats) -> Self:
        products = (float((a * b).sum()) for a, b in [(predictions,) * 2, (targets,) * 2, (predictions, targets)])
        return cls(predictions.sum(axis=0), targets.sum(axis=0), *products)

    def __add__(self, other: Self) -> Self:
        return type(self)(*(own + others for own, others in zip(astuple(self), astuple(other), strict=True)))

    def evidence(self, rows: int) -> float:
        """The correlation in standard errors. For predictions that know nothing, it seldom passes 3."""
        spread_of_predictions = self.squared_predictions - np.dot(self.predictions, self.predictions) / rows
        spread_of_targets = self.squared_targets - np.dot(self.targets, self.targets) / rows
        if spread_of_predictions <= 1e-12 * self.squared_predictions or spread_of_targets <= 0:
            return 0.0
        covariance = self.products - np.dot(self.predictions, self.targets) / rows
        return float(covariance * math.sqrt((rows - 1) / (spread_of_predictions * spread_of_targets)))


class Errors(Record):
    """Where a model goes wrong. Labels are given by their positions, and -1 stands for any that training never saw."""

    # (actual, predicted, how often)
    confusion: tuple[tuple[int, int, int], ...] = ()
    # (actual, predicted) for rows that are spread evenly over the data
    pairs: tuple[tuple[float, float], ...] = ()


@dataclass(frozen=True)
class Tally:
    """Every field adds up."""

    rows: int

    def __add__(self, other: Self) -> Self:
        return type(self)(*(getattr(self, field.name) + getattr(other, field.name) for field in fields(self)))

    def metrics(self) -> Metrics:
        raise NotImplementedError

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


@dataclass(frozen=True)
class LabelTally(Tally):
    actual: Integers
    predicted: Integers
    hits: Integers
    # Labels that training never saw have negative ids. They can only be misses, and have no loss.
    unseen: Counter[int]
    loss_sum: float
    loss_rows: int
    confusion: Counter[tuple[int, int]]

    @staticmethod
    def of_choices(choices: Integers, labels: Integers, classes: int, loss_sum: float, loss_rows: int) -> "LabelTally":
        return LabelTally(
            rows=len(labels),
            actual=np.bincount(labels[labels >= 0], minlength=classes),
            predicted=np.bincount(choices, minlength=classes),
            hits=np.bincount(labels[choices == labels], minlength=classes),
            unseen=Counter(labels[labels < 0].tolist()),
            loss_sum=loss_sum,
            loss_rows=loss_rows,
            confusion=Counter(zip(labels.clip(-1).tolist(), choices.tolist(), strict=True)),
        )

    def evidence(self) -> float:
        sums = (self.predicted.astype(np.float64), self.actual.astype(np.float64))
        return Agreement(*sums, self.rows, int(self.actual.sum()), int(self.hits.sum())).evidence(self.rows)

    def mistakes(self) -> Errors:
        return Errors(confusion=tuple((*cell, count) for cell, count in sorted(self.confusion.items())))

    def metrics(self) -> Metrics:
        mentions = self.actual + self.predicted
        f1_sum = (2 * self.hits / np.maximum(mentions, 1)).sum()
        return ({"loss": self.loss_sum / self.loss_rows} if self.loss_rows else {}) | {
            "accuracy": int(self.hits.sum()) / self.rows,
            "f1": float(f1_sum / (np.count_nonzero(mentions) + len(self.unseen))),
        }


@dataclass(frozen=True)
class ClassTally(LabelTally):
    squared_error: float
    # With two classes: the probability of the second, for rows of the first and of the second.
    negatives: tuple[Floats, ...]
    positives: tuple[Floats, ...]
    agreement: Agreement

    @classmethod
    def of(cls, probabilities: Floats, labels: Integers) -> Self:
        classes, known = probabilities.shape[1], labels >= 0
        of_truth = probabilities[known, labels[known]]
        log_loss = float(-np.log(of_truth.clip(_LEAST_PROBABILITY)).sum())
        counts = LabelTally.of_choices(probabilities.argmax(axis=1), labels, classes, log_loss, len(of_truth))
        squares, products = float((probabilities**2).sum()), float(of_truth.sum())
        return cls(
            **vars(counts),
            squared_error=squares - 2 * products + len(labels),
            agreement=Agreement(
                probabilities.sum(axis=0), counts.actual.astype(float), squares, len(of_truth), products
            ),
            negatives=(probabilities[labels == 0, 1],) if classes == 2 else (),
            positives=(probabilities[labels == 1, 1],) if classes == 2 else (),
        )

    def metrics(self) -> Metrics:
        if self.positives and self.actual.all():
            return super().metrics() | {"auc": _auc(np.concatenate(self.negatives), np.concatenate(self.positives))}
        return super().metrics()

    def score(self) -> float:
        # The Brier skill. Accuracy is blind on rare classes, and log loss turns up while accuracy still gains.
        counts = [*self.actual.tolist(), *self.unseen.values()]
        return _skill(self.squared_error, self.rows - sum(count**2 for count in counts) / self.rows, self.rows)

    def evidence(self) -> float:
        return self.agreement.evidence(self.rows)


@dataclass(frozen=True)
class NumberTally(Tally):
    absolute_error: float
    squared_error: float
    offsets: float
    squared_offsets: float
    agreement: Agreement
    samples: tuple[Floats, ...]

    @classmethod
    def of(cls, predictions: Floats, targets: Floats, centre: float) -> Self:
        """`centre` lies near the targets, so that their variance survives a large mean."""
        errors, offsets = predictions - targets, targets - centre
        sums = (np.abs(errors), errors**2, offsets, offsets**2)
        absolute, squared, offset, squared_offset = (float(values.sum()) for values in sums)
        agreement, sample = Agreement.of(predictions - centre, offsets), np.column_stack([targets, predictions])
        return cls(len(targets), absolute, squared, offset, squared_offset, agreement, (_thinned(sample),))

    @property
    def _spread(self) -> float:
        spread = self.squared_offsets - self.offsets**2 / self.rows
        return spread if spread > 1e-12 * self.squared_offsets else 0.0

    def metrics(self) -> Metrics:
        loss = self.squared_error / self.rows
        metrics = {"loss": loss, "rmse": math.sqrt(loss), "mae": self.absolute_error / self.rows}
        return metrics | ({"r2": self.score()} if self._spread else {})

    def score(self) -> float:
        return _skill(self.squared_error, self._spread, self.rows)

    def evidence(self) -> float:
        return self.agreement.evidence(self.rows) if self._spread else 0.0

    def mistakes(self) -> Errors:
        return Errors(pairs=_thinned(np.concatenate(self.samples)).tolist())


def _thinned(rows: Floats) -> Floats:
    kept: Integers = np.linspace(0, len(rows) - 1, min(len(rows), _SAMPLED_ROWS)).astype(int)
    return rows[kept]


def _skill(error: float, error_of_constant: float, rows: int) -> float:
    # Where a constant is perfect there is no ratio, but epochs must still rank by their error.
    return 1 - error / (error_of_constant or rows)


def _auc(negatives: Floats, positives: Floats) -> float:
    """The share of (negative, positive) pairs that are ranked rightly, a tie counting as half."""
    ranked = np.sort(negatives)
    doubled = np.searchsorted(ranked, positives, "left") + np.searchsorted(ranked, positives, "right")
    return int(doubled.sum()) / (2 * len(negatives) * len(positives))
