"""The flat parameter vector, its segments (one per tensor) and its partitions (even ranges)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn

from shardfit.learning.planning import even_ranges


@dataclass(frozen=True)
class GradientPartition:
    """One replica's `global - local` over one partition.

    The partition crosses segments: `lengths` says how much of each, and `examples` how many
    examples reached each.
    """

    values: Tensor
    lengths: Tensor
    examples: Tensor


def trainable(network: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in network.parameters() if parameter.requires_grad]


def flatten(network: nn.Module) -> Tensor:
    return nn.utils.parameters_to_vector(trainable(network)).detach().cpu()


@torch.no_grad()
def load_flat(network: nn.Module, weights: Tensor) -> None:
    """Copy the vector into the network. PyTorch's own helper would alias it instead."""
    parameters = trainable(network)
    segments = weights.split([parameter.numel() for parameter in parameters])
    for parameter, segment in zip(parameters, segments, strict=True):
        parameter.copy_(segment.view_as(parameter))


def split_weights(weights: Tensor, partitions: int) -> list[Tensor]:
    return [weights[part.start : part.stop] for part in even_ranges(len(weights), partitions)]


def gradient_partitions(
    start: Tensor, network: nn.Module, reached: Sequence[int], partitions: int
) -> Iterator[GradientPartition]:
    """How far the network moved from the flat weights `start`, cut into partitions."""
    gradient = start - flatten(network)
    segments = list(pairwise(accumulate((parameter.numel() for parameter in trainable(network)), initial=0)))
    for part in even_ranges(len(gradient), partitions):
        overlaps = torch.tensor([min(stop, part.stop) - max(first, part.start) for first, stop in segments])
        inside = overlaps > 0
        yield GradientPartition(gradient[part.start : part.stop], overlaps[inside], torch.tensor(reached)[inside])
