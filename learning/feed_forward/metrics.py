"""The metrics that a user chooses for a module, by name or as functions, pooled over rows."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from shardfit.learning.metrics.classes import ClassTally
from shardfit.learning.metrics.numbers import NumberTally
from shardfit.learning.metrics.tallies import Metrics, Tally
from shardfit.learning.modules.values import ValueTally

Metric = Callable[[Tensor, Tensor], Tensor | float]
"""It takes the outputs and targets of some rows, and returns its mean over them."""

CLASS_METRICS = ("loss", "accuracy", "f1", "auc", "perplexity", "top_K")
NUMBER_METRICS = ("loss", "rmse", "mse", "mae", "r2")
_LARGEST_EXPONENT = 700


@dataclass(frozen=True)
class ModuleTally(ValueTally):
    """A built-in metric has nothing in `sums`, and comes from `usual`. That is None for targets of other kinds."""

    usual: Tally | None = None
    is_usual_loss: bool = False

    def __add__(self, other: Self) -> Self:
        usual = self.usual + other.usual if self.usual and other.usual else self.usual or other.usual
        return replace(super().__add__(other), usual=usual)

    def metrics(self) -> Metrics:
        found = self.usual.metrics() if self.usual else {}
        if "loss" in found:
            found |= {"mse": found["loss"], "perplexity": math.exp(min(found["loss"], _LARGEST_EXPONENT))}
        found |= super().metrics()
        return {name: found[name] for name in self.sums if math.isfinite(found.get(name, math.nan))}

    @property
    def has_score(self) -> bool:
        """Under a loss of the user's, outputs may mean something else than the score takes them for."""
        return self.is_usual_loss

    def score(self) -> float:
        assert self.usual is not None
        return self.usual.score()


@dataclass(frozen=True)
class TopK:
    """The share of labels that are among the highest outputs. A negative label is left out."""

    count: int

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        highest = outputs.topk(min(self.count, outputs.shape[1]), dim=1).indices
        return (highest == targets.unsqueeze(1)).any(dim=1)[targets >= 0].double().mean()


def top_k(name: str) -> Metric | None:
    """The metric of a name such as top_5."""
    return TopK(int(match[1])) if (match := re.fullmatch(r"top_([1-9]\d*)", name)) else None


def class_tally(outputs: Tensor, targets: Tensor) -> Tally:
    """A negative label is one that the user's loss ignores."""
    probabilities = outputs.double().softmax(dim=1).movedim(1, -1).flatten(0, -2)
    labels = targets.flatten()
    return ClassTally.of(probabilities[labels >= 0].numpy(), labels[labels >= 0].numpy())


def number_tally(outputs: Tensor, targets: Tensor, centre: float) -> Tally:
    return NumberTally.of(outputs.double().flatten().numpy(), targets.double().flatten().numpy(), centre)
