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
"""A function of the outputs and targets of some rows, which returns its mean over them."""

CLASS_METRICS = ("loss", "accuracy", "f1", "auc", "perplexity", "top_K")
NUMBER_METRICS = ("loss", "rmse", "mse", "mae", "r2")
_LARGEST_EXPONENT = 700


@dataclass(frozen=True)
class ModuleTally(ValueTally):
    """The tally of a builder's module.

    A built-in metric has nothing in `sums`, and comes from `usual`. Only classes and numbers have that.
    """

    usual: Tally | None = None
    is_usual_loss: bool = False

    def __add__(self, other: Self) -> Self:
        """Add up two tallies, with the sums for the built-in metrics that either has in `usual`."""
        usual = self.usual or other.usual
        if self.usual and other.usual:
            usual = self.usual + other.usual
        return replace(super().__add__(other), usual=usual)

    def metrics(self) -> Metrics:
        """Compute the metrics that the user chose, built in or their own, and leave out any that is not finite.

        `sums` names the chosen ones. Built-in values come from the tally `usual`, whose loss is the MSE for numbers and
        the cross-entropy for classes, and so also gives `mse` and `perplexity`. The module's own values take
        precedence.
        """
        found = self.usual.metrics() if self.usual else {}
        if "loss" in found:
            found |= {"mse": found["loss"], "perplexity": math.exp(min(found["loss"], _LARGEST_EXPONENT))}
        found |= super().metrics()
        return {name: found[name] for name in self.sums if math.isfinite(found.get(name, math.nan))}

    @property
    def has_score(self) -> bool:
        """Whether the loss is the default one. Under another, outputs may not mean what the score takes them for."""
        return self.is_usual_loss

    def score(self) -> float:
        """Compute the skill from the built-in tally: 1 is perfect, and 0 is no better than a constant."""
        assert self.usual is not None
        return self.usual.score()


@dataclass(frozen=True)
class TopK:
    """The share of labels that are among the highest outputs. A negative label is left out."""

    count: int

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Compute the share of the rows whose label is among their `count` highest outputs."""
        highest = outputs.topk(min(self.count, outputs.shape[1]), dim=1).indices
        is_hit = (highest == targets.unsqueeze(1)).any(dim=1)
        return is_hit[targets >= 0].double().mean()


def top_k(name: str) -> Metric | None:
    """Return the metric of a name such as top_5, or None for any other name."""
    match = re.fullmatch(r"top_([1-9]\d*)", name)
    return TopK(int(match[1])) if match else None


def class_tally(outputs: Tensor, targets: Tensor) -> Tally:
    """Tally logits against labels, without the negative labels, which the user's loss ignores."""
    probabilities = outputs.double().softmax(dim=1).movedim(1, -1).flatten(0, -2)
    labels = targets.flatten()
    return ClassTally.of(probabilities[labels >= 0].numpy(), labels[labels >= 0].numpy())


def number_tally(outputs: Tensor, targets: Tensor, centre: float) -> Tally:
    """Sum the errors of each output against its own target. `centre` is a value near the targets' mean."""
    return NumberTally.of(outputs.double().flatten().numpy(), targets.double().flatten().numpy(), centre)
