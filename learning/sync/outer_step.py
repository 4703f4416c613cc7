"""Folding the replicas' mean move into the global weights, and their optimizer states into one."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from shardfit.configs.parallel import ParallelConfig
from shardfit.configs.sync_modes import OuterState, Update
from shardfit.learning.sync.compression import decode, encode
from shardfit.learning.sync.gradients import Gradient, after_move

# With topk, this many times as many values come back as a replica sent, since the replicas pick different ones.
DOWN_TO_UP = 2


@dataclass(frozen=True)
class OuterStep:
    """One update of the global weights. `staleness` counts the updates since its replica started."""

    config: ParallelConfig
    is_first: bool = False
    staleness: int = 0

    def apply(self, weights: Tensor, state: OuterState, mean: Gradient) -> tuple[Tensor, OuterState, dict[str, Tensor]]:
        """Apply the replicas' mean move. Return the next weights, the outer optimizer's next state, and the change.

        The change is empty unless topk is on. Then it has the largest values of the move, which alone are applied. The
        rest waits in the state, as a residual, for a later round.
        """
        if not self.config.is_sparse:
            return *self._dense_step(weights, state, mean), {}
        move = mean.parameters + state.get("residual", 0.0)
        sent = encode(move, "topk", DOWN_TO_UP * self.config.topk_share)
        change = sent | {"buffers": after_move(weights[len(move) :], mean.values[len(move) :])}
        # The residual is read and written in every round, and is only sent later, so it need not be exact.
        residual = (move - decode(sent)[: len(move)]).bfloat16()
        return after_change(weights, change), {"residual": residual}, change

    def _dense_step(self, weights: Tensor, state: OuterState, mean: Gradient) -> tuple[Tensor, OuterState]:
        """Take the outer optimizer's step on all values, with no topk, and return the next weights and outer state.

        `mean` is the replicas' mean move: the weights before the round less those after it. Only parameters that some
        example reached, the `optimized` ones, take that step and get new state.
        """
        step, next_state = self.config.mode.step(mean.values, state, self.config, Update(self.is_first, self.staleness))
        optimized = mean.optimized()
        if optimized is None:
            return weights - step, next_state
        # Buffers take the plain mean, since momentum could push a variance below zero. For a segment that
        # no example reached that mean is zero, so it stands still, and its momentum does not fade.
        kept_state = {name: torch.where(optimized, tensor, state.get(name, 0.0)) for name, tensor in next_state.items()}
        after = weights - torch.where(optimized, step, mean.values)
        first_buffer = int(mean.lengths[~mean.is_buffer].sum())
        after[first_buffer:] = after_move(weights[first_buffer:], mean.values[first_buffer:])
        return after, kept_state


def after_change(weights: Tensor, change: Mapping[str, Tensor]) -> Tensor:
    """Apply a topk-compressed update to the flat vector of weights, and return the result.

    The update has amounts to subtract from a few of the parameters, and new values for all buffers, which come last.
    """
    count = len(weights) - len(change["buffers"])
    return torch.cat([weights[:count] - decode(change)[:count], change["buffers"]])


def mean_state(states: Iterable[tuple[Mapping[str, Tensor], int]]) -> dict[str, Tensor]:
    """Average each named tensor over the states that have it, weighted by their examples."""
    sums: dict[str, Tensor] = {}
    counts = Counter[str]()
    for state, examples in states:
        for name, tensor in state.items():
            sums[name] = tensor.double() * examples + sums.get(name, 0.0)
            counts[name] += examples
    return {name: (total / counts[name]).float() for name, total in sums.items()}
