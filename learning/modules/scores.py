"""A model's value for each target, so that two models can be compared target by target."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from shardfit.core.errors import InputError
from shardfit.learning.metrics.tallies import Metrics
from shardfit.learning.modules.items import ScoredBatch
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.values import Values, ValueTally

_MOST_TARGETS = 1 << 22
_LEAST_ERROR = 1e-12


@dataclass(frozen=True)
class Scores(ValueTally):
    """A tally of all batches, and in `batches` the values of the first few million targets."""

    batches: Sequence[Values] = ()

    @classmethod
    def gathered(cls, scored: Iterable[ScoredBatch], learner: ModuleLearner | None = None) -> Self:
        """Add up scored batches, with the `learner`'s own metrics if they are defined on these items."""
        total = ValueTally(0, {}, 0.0)
        batches = []
        outputs = []
        for batch in scored:
            if total.rows < _MOST_TARGETS:
                batches.append({name: each.to("cpu", torch.float32, copy=True) for name, each in batch.values.items()})
            total += batch.tally
            outputs.append(batch.outputs)
        if learner:
            total = total.with_metrics(metrics_if_defined(learner, outputs))
        return cls(total.rows, total.sums, total.squared_loss, batches)

    def __add__(self, other: Self) -> Self:
        return replace(super().__add__(other), batches=[*self.batches, *other.batches])

    def part(self, numbers: Iterable[int]) -> Self:
        """Select the batches with these numbers."""
        return self.gathered(ScoredBatch(self.batches[each], ValueTally.of(self.batches[each]), {}) for each in numbers)

    @property
    def standard_error(self) -> float:
        means = _means_of([batch["loss"] for batch in self.batches])
        return super().standard_error if means is None else _error_of(means)

    def paired_error(self, other: Self, metric: str) -> float | None:
        """Estimate the standard error of the difference between the means. Return None unless the targets pair up."""
        gaps = []
        for own, theirs in zip(self.batches, other.batches, strict=False):
            if metric not in own or metric not in theirs or len(own[metric]) != len(theirs[metric]):
                return None
            gaps.append(own[metric].double() - theirs[metric])
        if sum(map(len, gaps)) < 2:
            return None
        means = _means_of(gaps)
        return _error_of(torch.cat(gaps) if means is None else means)

    @property
    def independent_losses(self) -> int:
        """The number of losses, or of batches if the step returns only their means."""
        losses = [batch["loss"] for batch in self.batches]
        means = _means_of(losses)
        return sum(map(len, losses)) if means is None else len(means)

    def folds(self, count: int) -> list[tuple[float, int]]:
        """Cut the targets into `count` runs of neighbours, and give the sum and the number of each run's losses."""
        losses = torch.cat([batch["loss"] for batch in self.batches]).double()
        return [(float(part.sum()), len(part)) for part in losses.tensor_split(count)]

    def lead_over(self, other: Self) -> float:
        """Compute by how many standard errors this loss is lower than the other."""
        error = self.paired_error(other, "loss") or math.hypot(self.standard_error, other.standard_error)
        return (other.loss - self.loss) / max(error, _LEAST_ERROR)


def metrics_if_defined(learner: ModuleLearner, outputs: Sequence[Values]) -> Metrics:
    """Compute the module's metrics, or none if they fail, as AUC does on items that lack a class."""
    with suppress(InputError):
        return learner.metrics(outputs)
    return {}


def _means_of(batches: Sequence[Tensor]) -> Tensor | None:
    """Return each batch's one value, if there are several batches and each only repeats its mean."""
    filled = [each for each in batches if len(each)]
    if len(filled) > 1 and all((each == each[0]).all() for each in filled):
        return torch.stack([each[0] for each in filled]).double()
    return None


def _error_of(values: Tensor) -> float:
    """Estimate the standard error of the values' mean."""
    return float(values.std()) / math.sqrt(len(values))
