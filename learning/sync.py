"""Folding the replicas' gradient partitions into the global weights.

Every operation works element by element and rounds once, so the number of partitions leaves no
trace in the bits.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from shardfit.configs.schema import ParallelConfig
from shardfit.learning.partitions import GradientPartition

OuterState = dict[str, Tensor]
"""What an outer optimizer keeps between rounds, each tensor as long as the partition."""


def fold(
    weights: Tensor, state: OuterState, gradients: Iterable[GradientPartition], config: ParallelConfig
) -> tuple[Tensor, OuterState]:
    """The next weights and outer state. `gradients` must come in replica order, as float sums depend on it."""
    mean, optimized = _weighted_mean(gradients, len(weights))
    step, moved = _OUTER_OPTIMIZERS[config.sync](mean, state, config)
    if optimized.all():
        return weights - step, moved
    # Buffers take the plain mean, since momentum could push a variance below zero. For a segment that
    # no example reached that mean is zero, so it stands still, and its momentum does not fade.
    kept = {name: torch.where(optimized, tensor, state.get(name, 0.0)) for name, tensor in moved.items()}
    return weights - torch.where(optimized, step, mean), kept


def _weighted_mean(gradients: Iterable[GradientPartition], size: int) -> tuple[Tensor, Tensor]:
    """Each segment's mean, weighted by the examples that reached it, and where the outer optimizer applies."""
    total = torch.zeros(size, dtype=torch.float64)
    lengths = examples = is_buffer = torch.zeros((), dtype=torch.int64)
    for gradient in gradients:
        lengths, is_buffer, examples = gradient.lengths, gradient.is_buffer, examples + gradient.examples
        cuts = lengths.tolist()
        for sums, values, count in zip(
            total.split(cuts), gradient.values.split(cuts), gradient.examples.tolist(), strict=True
        ):
            # A float32 times a row count is exact in float64, fused with the addition or not.
            sums.add_(values, alpha=count)
    for sums, count in zip(total.split(lengths.tolist()), examples.tolist(), strict=True):
        sums.div_(max(count, 1))
    return total.float(), ((examples > 0) & ~is_buffer).repeat_interleave(lengths)


def _average(mean: Tensor, state: OuterState, config: ParallelConfig) -> tuple[Tensor, OuterState]:
    return mean, {}


def _nesterov(mean: Tensor, state: OuterState, config: ParallelConfig) -> tuple[Tensor, OuterState]:
    momentum = state["momentum"] * config.outer_momentum + mean if state else mean
    return (momentum * config.outer_momentum + mean) * config.outer_lr, {"momentum": momentum}


_OUTER_OPTIMIZERS: dict[str, Callable[[Tensor, OuterState, ParallelConfig], tuple[Tensor, OuterState]]] = {
    "average": _average,
    "diloco": _nesterov,
}
