"""Sums and counts that add up across parts of the data, and the metrics that follow from them.

Nothing is divided until every part is in, so a metric does not depend on how the rows were cut.
"""

import math
from collections import Counter
from dataclasses import dataclass, fields
from typing import Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Metrics = dict[str, float]

# scikit-learn's floor, so that a confident miss costs the same here as there.
_LEAST_PROBABILITY = np.finfo(np.float64).eps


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
        """Higher is better: 1 is perfect, and 0 is no better than the best constant prediction."""
        raise NotImplementedError


@dataclass(frozen=True)
class LabelTally(Tally):
    actual: Integers
    predicted: Integers
    hits: Integers
    # Labels that training never saw have negative ids. They can only be misses, and have no loss.
    unseen: Counter[int]
    loss_sum: float
    loss_rows: int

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
        )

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

    @classmethod
    def of(cls, probabilities: Floats, labels: Integers) -> Self:
        classes, known = probabilities.shape[1], labels >= 0
        of_truth = probabilities[known, labels[known]]
        log_loss = float(-np.log(of_truth.clip(_LEAST_PROBABILITY)).sum())
        return cls(
            **vars(LabelTally.of_choices(probabilities.argmax(axis=1), labels, classes, log_loss, len(of_truth))),
            squared_error=float((probabilities**2).sum() - 2 * of_truth.sum() + len(labels)),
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


@dataclass(frozen=True)
class NumberTally(Tally):
    absolute_error: float
    squared_error: float
    offsets: float
    squared_offsets: float

    @classmethod
    def of(cls, predictions: Floats, targets: Floats, centre: float) -> Self:
        """`centre` lies near the targets, so that their variance survives a large mean."""
        errors, offsets = predictions - targets, targets - centre
        sums = (np.abs(errors), errors**2, offsets, offsets**2)
        return cls(len(targets), *(float(values.sum()) for values in sums))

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


def _skill(error: float, error_of_constant: float, rows: int) -> float:
    # Where a constant is perfect there is no ratio, but epochs must still rank by their error.
    return 1 - error / (error_of_constant or rows)


def _auc(negatives: Floats, positives: Floats) -> float:
    """The share of (negative, positive) pairs that are ranked rightly, a tie counting as half."""
    ranked = np.sort(negatives)
    doubled = np.searchsorted(ranked, positives, "left") + np.searchsorted(ranked, positives, "right")
    return int(doubled.sum()) / (2 * len(negatives) * len(positives))
