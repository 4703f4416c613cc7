"""Folding the replicas' mean move into the global weights, and their optimizer states into one."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from shardfit.configs.parallel import ParallelConfig
from shardfit.configs.sync_modes import OuterState, Update
from shardfit.learning.sync.gradients import Gradient, after_move


@dataclass(frozen=True)
class OuterStep:
    """One update of the global weights. `staleness` counts the updates since its replica started."""

    config: ParallelConfig
    is_first: bool = False
    staleness: int = 0

    def apply(self, weights: Tensor, state: OuterState, mean: Gradient) -> tuple[Tensor, OuterState]:
        """The next weights and outer state."""
        step, moved = self.config.mode.step(mean.values, state, self.config, Update(self.is_first, self.staleness))
        optimized = mean.optimized()
        if optimized is None:
            return weights - step, moved
        # Buffers take the plain mean, since momentum could push a variance below zero. For a segment that
        # no example reached that mean is zero, so it stands still, and its momentum does not fade.
        kept = {name: torch.where(optimized, tensor, state.get(name, 0.0)) for name, tensor in moved.items()}
        after, first = weights - torch.where(optimized, step, mean.values), int(mean.lengths[~mean.is_buffer].sum())
        after[first:] = after_move(weights[first:], mean.values[first:])
        return after, kept


def mean_state(states: Iterable[tuple[Mapping[str, Tensor], int]]) -> dict[str, Tensor]:
    """The mean of each named tensor over the states that have it, weighted by their examples."""
    sums: dict[str, Tensor] = {}
    counts = Counter[str]()
    for state, examples in states:
        for name, tensor in state.items():
            sums[name] = tensor.double() * examples + sums.get(name, 0.0)
            counts[name] += examples
    return {name: (total / counts[name]).float() for name, total in sums.items()}
