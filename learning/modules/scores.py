"""A model's value for each target, so that two models can be compared target by target."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from shardfit.core.errors import InputError
from shardfit.learning.metrics.tallies import Metrics
from shardfit.learning.modules.items import ScoredBatch
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.values import Values, ValueTally

# One measurement says nothing of how far it may be off.
FEWEST_MEASUREMENTS = 2
_MOST_TARGETS = 1 << 22
_LEAST_ERROR = 1e-12


@dataclass(frozen=True)
class Scores(ValueTally):
    """A tally of all batches, and in `batches` the values of the first few million targets.

    `measurements` counts, by metric, how many of those values are independent.
    """

    batches: Sequence[Values] = ()
    measurements: Mapping[str, int] = field(default_factory=dict)

    @classmethod
    def gathered(cls, scored: Iterable[ScoredBatch], learner: ModuleLearner | None = None) -> Self:
        """Add up scored batches, with the `learner`'s own metrics if they are defined on these items.

        The sums cover all batches. Each target's own values, which give standard errors, are kept only for the first
        few million.
        """
        total = ValueTally(0, {})
        batches = []
        measurements = Counter[str]()
        outputs = []
        for batch in scored:
            if total.rows < _MOST_TARGETS:
                batches.append({name: each.to("cpu", torch.float32, copy=True) for name, each in batch.values.items()})
                measurements.update({name: len(each) for name, each in batch.values.items()})
            total += batch.tally
            outputs.append(batch.outputs)
        if learner:
            total = total.with_metrics(metrics_if_defined(learner, outputs))
        return cls(total.rows, total.sums, batches, measurements)

    def __add__(self, other: Self) -> Self:
        """Pool the scores of two sets of items."""
        measurements = Counter(self.measurements) + Counter(other.measurements)
        return replace(super().__add__(other), batches=[*self.batches, *other.batches], measurements=measurements)

    def part(self, numbers: Iterable[int]) -> Self:
        """Return the scores of only the batches with these numbers."""
        return self.gathered(ScoredBatch(self.batches[each], ValueTally.of(self.batches[each]), {}) for each in numbers)

    def losses(self) -> Tensor:
        """Join the losses of all the targets in `batches`."""
        return torch.cat([batch["loss"] for batch in self.batches])

    @property
    def standard_error(self) -> float:
        """The standard error of the loss, which is infinite if there are too few measurements to tell.

        It is 0 if the loss itself is not finite, since there is no doubt that such a loss is the worse one.
        """
        if not math.isfinite(self.loss):
            return 0.0
        if self.independent_losses < FEWEST_MEASUREMENTS:
            return math.inf
        return _error_of(self.losses(), self.independent_losses)

    def paired_error(self, other: Self, metric: str) -> float | None:
        """Estimate the standard error of the difference between the means. Return None unless the targets pair up."""
        gaps = []
        for own, theirs in zip(self.batches, other.batches, strict=False):
            if metric not in own or metric not in theirs or len(own[metric]) != len(theirs[metric]):
                return None
            gaps.append(own[metric].double() - theirs[metric])
        count = self.measurements.get(metric, 0)
        if not gaps or count < FEWEST_MEASUREMENTS:
            return None
        return _error_of(torch.cat(gaps), count)

    @property
    def independent_losses(self) -> int:
        """The number of losses, or of groups of items if the step returns only means."""
        return self.measurements.get("loss", 0)

    @property
    def is_by_target(self) -> bool:
        """Whether each target has a loss of its own, as against a share of its batch's mean."""
        return self.independent_losses == sum(len(batch["loss"]) for batch in self.batches)

    def folds(self, count: int) -> list[tuple[float, int]]:
        """Cut the targets into `count` runs of neighbours, and give the sum and the number of each run's losses."""
        losses = self.losses().double()
        return [(float(part.sum()), len(part)) for part in losses.tensor_split(count)]

    def lead_over(self, other: Self) -> float:
        """Compute by how many standard errors this loss is lower than the other.

        The error is that of the differences target by target, or failing that, the two separate errors combined.
        """
        error = self.paired_error(other, "loss") or math.hypot(self.standard_error, other.standard_error)
        return (other.loss - self.loss) / max(error, _LEAST_ERROR)


def metrics_if_defined(learner: ModuleLearner, outputs: Sequence[Values]) -> Metrics:
    """Compute the module's metrics, or none if they fail, as AUC does on items that lack a class."""
    with suppress(InputError):
        return learner.metrics(outputs)
    return {}


def _error_of(values: Tensor, measurements: int) -> float:
    """Estimate the standard error of the mean of values that come from so many independent measurements."""
    variance = float(values.double().var(correction=0)) * measurements / (measurements - 1)
    return math.sqrt(variance / len(values))
