"""The paired difference between two models' errors on the same rows."""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from shardfit.core.records import Record

# The sum of a model's errors on some rows, and the weight of those rows.
Fold = tuple[float, float]

_INTERVAL_ERRORS = 2


class Difference(Record):
    """How a challenger's error differs from the champion's.

    `change` is the share by which the challenger's is higher, and `error` is the standard error of that share.
    """

    rows: int
    challenger: float
    champion: float
    change: float
    error: float

    @classmethod
    def of(cls, rows: int, ours: Sequence[Fold], theirs: Sequence[Fold], least_scale: float = 0.0) -> Self:
        """Compare the challenger's errors, `ours`, with the champion's on the same folds.

        The change is a share of the champion's error, or of `least_scale` if that is larger.
        """
        own, weights = np.array(ours).T
        others = np.array(theirs)[:, 0]
        total = weights.sum() or 1.0
        gap = (own - others).sum() / total
        residuals = own - others - gap * weights
        error = math.sqrt((residuals**2).sum() * len(weights) / max(len(weights) - 1, 1)) / total
        scale = max(abs(others.sum() / total), least_scale, np.finfo(np.float32).eps)
        return cls(
            rows=rows,
            challenger=own.sum() / total,
            champion=others.sum() / total,
            change=gap / scale,
            error=error / scale,
        )

    @property
    def interval(self) -> tuple[float, float]:
        """The confidence interval of the change, at about 95%."""
        return self.change - _INTERVAL_ERRORS * self.error, self.change + _INTERVAL_ERRORS * self.error

    def is_loss(self, share: float, errors: float) -> bool:
        """Whether the challenger is worse by more than this share, and by so many standard errors."""
        return self.change > max(share, errors * self.error)

    def is_gain(self, errors: float) -> bool:
        """Whether the challenger is better by more than so many standard errors."""
        return -self.change > errors * self.error

    def shifted(self, change: float) -> Self:
        """Return a copy with `change` added to its own."""
        return self.model_copy(update={"change": self.change + change})

    def __str__(self) -> str:
        low, high = self.interval
        return f"{self.change:+.1%} ({low:+.1%} to {high:+.1%})"
