"""What a module's `step` returns: a value for each target, for the loss and any metrics."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self

import torch
from torch import Tensor

from shardfit.core.errors import InputError
from shardfit.learning.metrics.tallies import Metrics, Tally

Values = dict[str, Tensor]

_COUNT = "count"
_FORM = 'Return a dict such as {"loss": loss}, with a number for the batch or a value for each target'


def checked_values(given: Any, items: int) -> Values:
    """Check what `step` returned, and give it a value for each target.

    A mean is repeated for the targets that it stands for: as many as `count` says, or else the batch's items.
    """
    if isinstance(given, Tensor):
        given = {"loss": given}
    elif hasattr(given, "to_tuple"):
        # The rest of a Hugging Face model's output, such as its logits, are no metrics.
        given = {"loss": given.get("loss")}
    if not isinstance(given, Mapping) or given.get("loss") is None:
        raise InputError(f"The module's step returned a {type(given).__name__} with no 'loss'. {_FORM}.")
    found = {}
    for name, values in given.items():
        if not isinstance(values, Tensor | Real):
            raise InputError(f"The module's step returned a {type(values).__name__} as {name!r}. {_FORM}.")
        found[str(name)] = values if isinstance(values, Tensor) else torch.tensor(float(values))
    if _COUNT in found and not found[_COUNT].ndim:
        items = round(float(found.pop(_COUNT)))
    return {name: values.flatten() if values.ndim else values.expand(items) for name, values in found.items()}


def is_a_mean(values: Tensor) -> bool:
    """Whether these values are one number, a batch's mean, that `checked_values` repeated for each target."""
    return values.stride() == (0,)


@dataclass(frozen=True)
class ValueTally(Tally):
    """The sum and the count of each metric, in `sums`. `rows` counts the targets."""

    sums: Mapping[str, tuple[float, int]]

    @classmethod
    def of(cls, values: Values) -> Self:
        """Sum up one batch's loss and metrics, in double precision."""
        wide = {name: each.detach().cpu().double() for name, each in values.items()}
        sums = {name: (float(each.sum()), len(each)) for name, each in wide.items()}
        return cls(len(wide["loss"]), sums)

    def __add__(self, other: Self) -> Self:
        """Pool two tallies, by adding each metric's sum and count."""
        sums = dict(self.sums)
        for name, (total, count) in other.sums.items():
            own_total, own_count = sums.get(name, (0.0, 0))
            sums[name] = own_total + total, own_count + count
        return replace(other, rows=self.rows + other.rows, sums=sums)

    def with_metrics(self, metrics: Metrics) -> Self:
        """Return a copy with further metrics, such as AUC, that were computed on all its items at once.

        A tally holds sums and counts, so each is stored as the sum whose mean is that metric.
        """
        count = max(self.rows, 1)
        return replace(self, sums={**self.sums, **{name: (each * count, count) for name, each in metrics.items()}})

    def metrics(self) -> Metrics:
        """Compute the mean of each metric that has targets and a finite sum."""
        return {name: total / count for name, (total, count) in self.sums.items() if count and math.isfinite(total)}

    @property
    def has_score(self) -> bool:
        """Always false: a module's own metrics give no standard score."""
        return False

    @property
    def is_finite(self) -> bool:
        """Whether the sum of the losses is finite."""
        total, _ = self.sums["loss"]
        return math.isfinite(total)

    @property
    def loss(self) -> float:
        """The mean loss, which is infinite if there is no target or it is not finite."""
        return self.metrics().get("loss", math.inf)


@dataclass(frozen=True)
class HalfTally(ValueTally):
    """One half of the dev items. A metric such as AUC does not add up, so it carries those `of_both` halves."""

    of_both: Metrics

    def __add__(self, other: Self) -> Self:
        """Pool the two halves, with the metrics that were computed on both at once."""
        return super().__add__(other).with_metrics(self.of_both)
