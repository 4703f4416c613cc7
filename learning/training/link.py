"""What allreduce asks of the connection between its workers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta

import torch
from torch import Tensor

# A link gives up on a peer after this long.
LONGEST_STEP = timedelta(minutes=30)

Messages = Mapping[int, Sequence[Tensor]]
"""Tensors by the peer that they go to, or come from. Sender and receiver agree on their number, sizes and types."""


class Link(ABC):
    """One worker's way to the others. Every worker makes the same calls."""

    # Whether tensors on the CPU travel while the worker computes. One worker may then start in several calls what
    # another starts in one.
    sends_in_background = False

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self.peers = [peer for peer in range(size) if peer != rank]

    @abstractmethod
    def start(self, outgoing: Messages, incoming: Messages) -> Callable[[], None]:
        """Send to each peer, and fill the contiguous `incoming` tensors. Call what it returns to wait for both."""

    def exchange(self, outgoing: Messages, incoming: Messages) -> None:
        """Send `outgoing` to the peers, and wait until `incoming` is filled with what they sent."""
        self.start(outgoing, incoming)()

    def swap(self, rows: Tensor) -> Tensor:
        """Send row k to worker k. Row k of the result came from worker k."""
        arrived = torch.empty(rows.shape, dtype=rows.dtype, device=rows.device)
        arrived[self.rank] = rows[self.rank]
        self.exchange({peer: [rows[peer]] for peer in self.peers}, {peer: [arrived[peer]] for peer in self.peers})
        return arrived

    def gather(self, tensor: Tensor) -> Tensor:
        """Send the tensor to all workers. Row k of the result came from worker k."""
        return self.swap(tensor.expand(self.size, *tensor.shape))


class Alone(Link):
    """The link of a worker that has all the replicas."""

    def __init__(self) -> None:
        super().__init__(0, 1)

    def start(self, outgoing: Messages, incoming: Messages) -> Callable[[], None]:
        """Send nothing, since there are no peers."""
        return nothing_to_wait_for


def nothing_to_wait_for() -> None:
    """Do nothing. `start` returns this if the tensors have already arrived."""
