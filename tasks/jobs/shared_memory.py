"""allreduce's link between workers on one Linux machine, whose tensors need not pass through a socket."""

import logging
import mmap
import os
import secrets
import select
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor

from shardfit.core.cancellation import stop_if_cancelled
from shardfit.core.errors import LinkError
from shardfit.learning.training.link import LONGEST_STEP, Link, Messages, nothing_to_wait_for

# Each tensor starts at a multiple of this, so that its bytes can be viewed as any type.
_ALIGNMENT = 64
_SPIN_SECONDS = 0.01
_SLEEP_MILLISECONDS = 100


class _Outbox:
    """A file in memory that one worker writes and another reads. It goes with the last process that has it open."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._bytes = torch.empty(0, dtype=torch.uint8)

    def places_of(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Both workers ask for the same shapes, and so find them at the same places."""
        starts = list(accumulate((each.nbytes + -each.nbytes % _ALIGNMENT for each in tensors), initial=0))
        if starts[-1] > len(self._bytes):
            # Memory that is lacking is an error here, and would be a bus error at the first write.
            os.posix_fallocate(self._descriptor, 0, starts[-1])
            self._bytes = torch.frombuffer(mmap.mmap(self._descriptor, starts[-1]), dtype=torch.uint8)
        return [
            self._bytes[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            for start, tensor in zip(starts, tensors, strict=False)
        ]


class _Signals:
    """A pipe to each peer, and one from each. That from a lost peer is at its end."""

    def __init__(self, outgoing: Sequence[int], incoming: Sequence[int]) -> None:
        self._outgoing = outgoing
        self._incoming = [(each, select.poll()) for each in incoming]
        for descriptor, poller in self._incoming:
            poller.register(descriptor, select.POLLIN)

    def wait_for_all(self) -> None:
        for descriptor in self._outgoing:
            os.write(descriptor, b".")
        began = time.monotonic()
        for descriptor, poller in self._incoming:
            # Workers that sleep at each step wake slowly, and the scheduler tends to put them on one core.
            while not poller.poll(0 if time.monotonic() - began < _SPIN_SECONDS else _SLEEP_MILLISECONDS):
                stop_if_cancelled()
                os.sched_yield()
                if time.monotonic() - began > LONGEST_STEP.total_seconds():
                    raise LinkError(f"Another worker's step has taken over {LONGEST_STEP}.")
            if not os.read(descriptor, 1):
                raise LinkError("Another worker left the round.")


Outboxes = Mapping[int, Sequence[_Outbox]]
"""Two for each peer. Exchanges take them in turn, since the peer may still read the last one."""


class SharedMemoryLink(Link):
    def __init__(self, rank: int, signals: _Signals, written: Outboxes, read: Outboxes) -> None:
        super().__init__(rank, len(written) + 1)
        self._signals = signals
        self._written = written
        self._read = read
        self._turn = 0

    def start(self, outgoing: Messages, incoming: Messages) -> Callable[[], None]:
        for peer in self.peers:
            tensors = list(filter(Tensor.numel, outgoing[peer]))
            for tensor, place in zip(tensors, self._written[peer][self._turn].places_of(tensors), strict=True):
                place.copy_(tensor)
        self._signals.wait_for_all()
        for peer in self.peers:
            tensors = list(filter(Tensor.numel, incoming[peer]))
            for tensor, place in zip(tensors, self._read[peer][self._turn].places_of(tensors), strict=True):
                tensor.copy_(place)
        self._turn = 1 - self._turn
        return nothing_to_wait_for


@contextmanager
def through_shared_memory(link: Link) -> Iterator[SharedMemoryLink | None]:
    """None unless every worker can open the files of every other, as on one machine and under one user."""
    with ExitStack() as files:

        def kept(descriptor: int) -> int:
            files.callback(os.close, descriptor)
            return descriptor

        def new_file() -> int:
            return kept(os.memfd_create(f"shardfit-{token}")) if hasattr(os, "memfd_create") else -1

        token = secrets.randbits(63)
        pairs = [[new_file(), new_file()] for _ in range(link.size)]
        pipes = [list(map(kept, os.pipe())) for _ in range(link.size)]
        addresses = [[os.getpid(), token, reader, *pair] for (reader, _), pair in zip(pipes, pairs, strict=True)]
        arrived = link.swap(torch.tensor(addresses)).tolist()
        shared = None
        try:
            read = {}
            incoming = []
            for peer in link.peers:
                pid, theirs, reader, *pair = arrived[peer]
                read[peer] = [_Outbox(kept(_open_outbox(pid, theirs, each))) for each in pair]
                incoming.append(kept(os.open(f"/proc/{pid}/fd/{reader}", os.O_RDONLY | os.O_NONBLOCK)))
            written = {peer: list(map(_Outbox, pairs[peer])) for peer in link.peers}
            signals = _Signals([pipes[peer][1] for peer in link.peers], incoming)
            shared = SharedMemoryLink(link.rank, signals, written, read)
        except OSError as error:
            logging.getLogger(__name__).info("The workers share no memory: %s", error)
        yield shared if link.gather(torch.tensor([bool(shared)])).all() else None


def _open_outbox(pid: int, token: int, descriptor: int) -> int:
    path = Path(f"/proc/{pid}/fd/{descriptor}")
    # On another machine, the same numbers may lead to any file.
    if path.readlink() != Path(f"/memfd:shardfit-{token} (deleted)"):
        raise FileNotFoundError(f"{path} is no worker's.")
    return os.open(path, os.O_RDWR)
