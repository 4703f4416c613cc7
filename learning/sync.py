"""Folding the replicas' mean move into the global weights, and their optimizer states into one.

Every operation works element by element, so the number of partitions leaves no trace in the bits.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from shardfit.configs.parallel import ParallelConfig, Sync
from shardfit.learning.gradients import Gradient

OuterState = dict[str, Tensor]
"""What an outer optimizer keeps between rounds, each tensor as long as the partition."""


@dataclass(frozen=True)
class Fold:
    """One update of the global weights. `staleness` counts the updates since its replica started."""

    config: ParallelConfig
    is_first: bool = False
    staleness: int = 0

    def apply(self, weights: Tensor, state: OuterState, mean: Gradient) -> tuple[Tensor, OuterState]:
        """The next weights and outer state."""
        step, moved = _OUTER_OPTIMIZERS[self.config.sync](mean.values, state, self)
        optimized = mean.optimized()
        if optimized is None:
            return weights - step, moved
        # Buffers take the plain mean, since momentum could push a variance below zero. For a segment that
        # no example reached that mean is zero, so it stands still, and its momentum does not fade.
        kept = {name: torch.where(optimized, tensor, state.get(name, 0.0)) for name, tensor in moved.items()}
        return weights - torch.where(optimized, step, mean.values), kept


def mean_state(states: Iterable[tuple[Mapping[str, Tensor], int]]) -> dict[str, Tensor]:
    """The mean of each named tensor over the states that have it, weighted by their examples."""
    sums: dict[str, Tensor] = {}
    counts = Counter[str]()
    for state, examples in states:
        for name, tensor in state.items():
            sums[name] = tensor.double() * examples + sums.get(name, 0.0)
            counts[name] += examples
    return {name: (total / counts[name]).float() for name, total in sums.items()}


def _average(mean: Tensor, state: OuterState, fold: Fold) -> tuple[Tensor, OuterState]:
    return mean, {}


def _nesterov(mean: Tensor, state: OuterState, fold: Fold) -> tuple[Tensor, OuterState]:
    config = fold.config
    momentum = state["momentum"] * config.outer_momentum + mean if state else mean
    return (momentum * config.outer_momentum + mean) * config.outer_lr, {"momentum": momentum}


def _elastic(mean: Tensor, state: OuterState, fold: Fold) -> tuple[Tensor, OuterState]:
    return mean if fold.is_first else mean * fold.config.moving_rate, {}


def _on_arrival(mean: Tensor, state: OuterState, fold: Fold) -> tuple[Tensor, OuterState]:
    # Shards that overlap in time make much the same move, so taking each in full would overshoot.
    return mean / (1 + fold.staleness), {}


_OUTER_OPTIMIZERS: dict[Sync, Callable[[Tensor, OuterState, Fold], tuple[Tensor, OuterState]]] = {
    "average": _average,
    "diloco": _nesterov,
    "elastic": _elastic,
    "async": _on_arrival,
}
