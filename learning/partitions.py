"""The flat vector of all that training changes, its segments (one per tensor) and its partitions (even ranges).

The trainable parameters come first, and then the buffers. A tied tensor appears once, and a frozen one never.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn

from shardfit.learning.planning import even_ranges


@dataclass(frozen=True)
class GradientPartition:
    """One replica's `global - local` over one partition.

    The partition crosses segments: `lengths` says how much of each, `examples` how many examples
    reached each, and `is_buffer` which of them are no parameters.
    """

    values: Tensor
    lengths: Tensor
    examples: Tensor
    is_buffer: Tensor


def trainable(network: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in network.parameters() if parameter.requires_grad]


def saved_buffers(network: nn.Module) -> dict[str, Tensor]:
    persistent = network.state_dict().keys()
    return {name: buffer for name, buffer in network.named_buffers() if name in persistent}


def named_tensors(network: nn.Module) -> dict[str, Tensor]:
    """Every parameter and saved buffer once, sharing the network's memory."""
    return {name: tensor.detach() for name, tensor in (*network.named_parameters(), *saved_buffers(network).items())}


def constant_tensors(network: nn.Module) -> dict[str, Tensor]:
    """What the flat vector lacks: the frozen parameters, and the buffers that float32 might not hold exactly."""
    frozen = {name: each.detach() for name, each in network.named_parameters() if not each.requires_grad}
    return frozen | {name: each for name, each in saved_buffers(network).items() if each.dtype != torch.float32}


def load_named(network: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    own = named_tensors(network)
    for name, tensor in tensors.items():
        own[name].copy_(tensor)


def flatten(network: nn.Module) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1).float() for tensor in _segments(network)]).cpu()


@torch.no_grad()
def load_flat(network: nn.Module, weights: Tensor) -> None:
    tensors = _segments(network)
    for tensor, segment in zip(tensors, weights.split([tensor.numel() for tensor in tensors]), strict=True):
        values = segment.view(tensor.shape).to(tensor.device)
        if tensor.dtype != torch.float32:
            # A counter stays an integer, and a value that never moved keeps the digits that float32 drops.
            moved = values if tensor.is_floating_point() else values.round()
            values = torch.where(tensor.float() == values, tensor, moved.to(tensor.dtype))
        tensor.copy_(values)


def split_weights(weights: Tensor, partitions: int) -> list[Tensor]:
    return [weights[part.start : part.stop] for part in even_ranges(len(weights), partitions)]


def gradient_partitions(
    start: Tensor, network: nn.Module, reached: Sequence[int], targets: int, partitions: int
) -> Iterator[GradientPartition]:
    """How far the network moved from the flat weights `start`, cut into partitions.

    `reached` counts examples for each trainable parameter. A buffer that moved counts all `targets`.
    """
    end = flatten(network)
    gradient = start - end
    segments = list(pairwise(accumulate((tensor.numel() for tensor in _segments(network)), initial=0)))
    counts = list(reached)
    for first, stop in segments[len(reached) :]:
        # A mask of infinities has not moved, though the difference is NaN.
        still = start[first:stop] == end[first:stop]
        gradient[first:stop].masked_fill_(still, 0)
        counts.append(0 if still.all() else targets)
    is_buffer = torch.arange(len(segments)) >= len(reached)
    for part in even_ranges(len(gradient), partitions):
        overlaps = torch.tensor([min(stop, part.stop) - max(first, part.start) for first, stop in segments])
        inside = overlaps > 0
        values = gradient[part.start : part.stop]
        yield GradientPartition(values, overlaps[inside], torch.tensor(counts)[inside], is_buffer[inside])


def _segments(network: nn.Module) -> list[Tensor]:
    return [*trainable(network), *saved_buffers(network).values()]
