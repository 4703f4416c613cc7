"""What allreduce asks of the connection between its workers."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Protocol

import torch
from torch import Tensor

# A link gives up on a peer after this long.
LONGEST_STEP = timedelta(minutes=30)


class Link(Protocol):
    """One worker's way to the others. Every worker makes the same calls, with tensors of the same shapes."""

    rank: int
    size: int

    def swap(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Send row k of each tensor to worker k. Row k of each result came from worker k."""

    def gather(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Send each tensor to all workers. Row k of each result came from worker k."""


def row_of(tensors: Mapping[str, Tensor], worker: int) -> dict[str, Tensor]:
    return {name: tensor[worker] for name, tensor in tensors.items()}


def stacked(sent: Mapping[str, Tensor], arrived: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """A copy of what arrived from each worker, on the devices of what was sent."""
    return {name: torch.stack([each[name].to(tensor.device) for each in arrived]) for name, tensor in sent.items()}


class Alone:
    """The link of a worker that has all the replicas."""

    rank, size = 0, 1

    def swap(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return dict(tensors)

    def gather(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor.unsqueeze(0) for name, tensor in tensors.items()}
