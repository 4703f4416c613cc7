"""The paired difference between two models' errors on the same rows."""

import math
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from shardfit.configs.metric_names import SKILL
from shardfit.core.records import Record

# The sum of a model's errors on some rows, and the weight of those rows.
Fold = tuple[float, float]
Interval = tuple[float, float]

_INTERVAL_ERRORS = 2
# A module works out its loss and its metrics apart, in float32.
_ROUNDING = 1e-4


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
        """Compare the challenger's errors, `ours`, with the champion's on the same groups of rows.

        Each fold is a group's summed error and its weight, and their scatter gives the standard error. The change is a
        share of the champion's error, or of `least_scale` if that is larger.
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
    def interval(self) -> Interval:
        """The confidence interval of the change, at about 95%."""
        return self.within(_INTERVAL_ERRORS * self.error)

    def within(self, reach: float) -> Interval:
        """Return the interval of the relative change in error, plus or minus `reach`.

        If neither model's error is negative, it cannot fall by more than 100%, so the interval stops at -1.
        """
        low = self.change - reach
        if min(self.challenger, self.champion) >= 0:
            low = max(low, -1.0)
        return low, self.change + reach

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


def in_step_with_the_loss(
    intervals: Mapping[str, Interval], ours: Mapping[str, float], theirs: Mapping[str, float]
) -> dict[str, Interval]:
    """Give each metric that only restates a squared-error loss the loss's interval, in its own unit.

    The intervals are of `ours` less `theirs`. Estimated apart, one could exclude zero while another does not.
    """
    found = dict(intervals)
    if "loss" not in intervals or ours["loss"] == theirs["loss"]:
        return found
    for name in _restating_the_loss(ours, theirs):
        if name in intervals:
            slope = (ours[name] - theirs[name]) / (ours["loss"] - theirs["loss"])
            low, high = sorted(slope * end for end in intervals["loss"])
            found[name] = (low, high)
    return found


def _restating_the_loss(ours: Mapping[str, float], theirs: Mapping[str, float]) -> list[str]:
    """List RMSE if it is the root of both losses, and R2 and skill too if both are against the same variance."""
    for metrics in (ours, theirs):
        if "rmse" not in metrics or not math.isclose(metrics["rmse"] ** 2, metrics["loss"], rel_tol=_ROUNDING):
            return []
    names = ["rmse"]
    for name in ("r2", SKILL):
        if name not in ours or name not in theirs:
            continue
        if math.isclose((1 - ours[name]) * theirs["loss"], (1 - theirs[name]) * ours["loss"], rel_tol=_ROUNDING):
            names.append(name)
    return names
