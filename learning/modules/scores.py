"""A model's value for each target, so that two models can be compared target by target."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import torch

from shardfit.learning.modules.values import Values, ValueTally

_MOST_TARGETS = 1 << 22


@dataclass(frozen=True)
class Scores(ValueTally):
    """The sums are of all batches. `batches` has the values of the first few million targets."""

    batches: Sequence[Values] = ()

    @classmethod
    def gathered(cls, scored: Iterable[tuple[Values, ValueTally]]) -> Self:
        total, batches = ValueTally(0, {}, 0.0), []
        for values, tally in scored:
            if total.rows < _MOST_TARGETS:
                batches.append({name: each.to("cpu", torch.float32, copy=True) for name, each in values.items()})
            total += tally
        return cls(total.rows, total.sums, total.squared_loss, batches)

    def part(self, numbers: Iterable[int]) -> Self:
        return self.gathered((self.batches[each], ValueTally.of(self.batches[each])) for each in numbers)

    def paired_error(self, other: Self, metric: str) -> float | None:
        """The standard error of the difference between their means. It is None unless their targets pair up."""
        pairs = [
            (own.get(metric), theirs.get(metric)) for own, theirs in zip(self.batches, other.batches, strict=False)
        ]
        gaps = [a.double() - b for a, b in pairs if a is not None and b is not None and len(a) == len(b)]
        if len(gaps) < len(pairs) or sum(map(len, gaps)) < 2:
            return None
        return float(torch.cat(gaps).std()) / math.sqrt(sum(map(len, gaps)))

    def folds(self, count: int) -> list[tuple[float, float]]:
        """The sum of the losses and their number, for each of up to `count` runs of neighbouring targets."""
        losses = torch.cat([batch["loss"] for batch in self.batches]).double()
        return [(float(part.sum()), len(part)) for part in losses.tensor_split(min(count, len(losses)))]

    def lead_over(self, other: Self) -> float:
        """By how many standard errors its loss is the lower one."""
        error = self.paired_error(other, "loss") or math.hypot(self.standard_error, other.standard_error)
        return (other.loss - self.loss) / max(error, 1e-12)
