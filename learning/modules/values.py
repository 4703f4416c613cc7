"""What a module's `step` returns: a value for each target, for the loss and any metrics."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor

from shardfit.core.errors import InputError
from shardfit.learning.metrics.tallies import Metrics, Tally

Values = dict[str, Tensor]

_ONE_EACH = 'Return one value for each target, as in {"loss": F.cross_entropy(logits, labels, reduction="none")}'


def checked_values(given: Any) -> Values:
    if not isinstance(given, Mapping) or "loss" not in given:
        raise InputError(f"The module's step returned a {type(given).__name__} with no 'loss'. {_ONE_EACH}.")
    for name, values in given.items():
        if not isinstance(values, Tensor) or not values.ndim:
            what = "a single number" if isinstance(values, Tensor | float) else f"a {type(values).__name__}"
            raise InputError(f"The module's step returned {what} as {name!r}. {_ONE_EACH}.")
    return {str(name): values.flatten() for name, values in given.items()}


@dataclass(frozen=True)
class ValueTally(Tally):
    """`rows` counts the targets. `sums` has the sum and the count of each metric."""

    sums: Mapping[str, tuple[float, int]]
    squared_loss: float

    @classmethod
    def of(cls, values: Values) -> Self:
        wide = {name: each.detach().cpu().double() for name, each in values.items()}
        sums = {name: (float(each.sum()), len(each)) for name, each in wide.items()}
        return cls(len(wide["loss"]), sums, float(wide["loss"].square().sum()))

    def __add__(self, other: Self) -> Self:
        sums = dict(self.sums)
        for name, (total, count) in other.sums.items():
            own = sums.get(name, (0.0, 0))
            sums[name] = own[0] + total, own[1] + count
        return replace(
            other, rows=self.rows + other.rows, sums=sums, squared_loss=self.squared_loss + other.squared_loss
        )

    def metrics(self) -> Metrics:
        return {name: total / count for name, (total, count) in self.sums.items() if count and math.isfinite(total)}

    @property
    def has_score(self) -> bool:
        return False

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.sums["loss"][0])

    @property
    def loss(self) -> float:
        return self.metrics().get("loss", math.inf)

    @property
    def standard_error(self) -> float:
        rows = max(self.rows, 2)
        return math.sqrt(max(self.squared_loss / rows - self.loss**2, 0) / (rows - 1)) if self.loss < math.inf else 0.0
