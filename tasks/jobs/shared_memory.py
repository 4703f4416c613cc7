"""allreduce's link between workers on one Linux machine, whose tensors need not pass through a socket."""

import logging
import mmap
import os
import secrets
import select
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from torch import Tensor

from shardfit.core.cancellation import stop_if_cancelled
from shardfit.core.errors import LinkError
from shardfit.learning.training.link import LONGEST_STEP, Link, row_of, stacked

# Each tensor starts at a multiple of this, so that its bytes can be viewed as any type.
_ALIGNMENT = 64
_SPIN_SECONDS, _SLEEP_MILLISECONDS = 0.01, 100


class _Outbox:
    """A file in memory that one worker writes and the others read. It goes with the last process that has it open."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._bytes = descriptor, torch.empty(0, dtype=torch.uint8)

    def places_of(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Every worker asks for the same shapes, and so finds them at the same places."""
        starts, end = {}, 0
        for name, tensor in tensors.items():
            starts[name], end = end, end + tensor.nbytes + -tensor.nbytes % _ALIGNMENT
        if end > len(self._bytes):
            # Memory that is lacking is an error here, and would be a bus error at the first write.
            os.posix_fallocate(self._descriptor, 0, end)
            self._bytes = torch.frombuffer(mmap.mmap(self._descriptor, end), dtype=torch.uint8)
        return {
            name: self._bytes[starts[name] : starts[name] + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            for name, tensor in tensors.items()
        }


class _Signals:
    """A pipe to each peer, and one from each. That from a lost peer is at its end."""

    def __init__(self, outgoing: Sequence[int], incoming: Sequence[int]) -> None:
        self._outgoing, self._incoming = outgoing, [(each, select.poll()) for each in incoming]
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


class SharedMemoryLink:
    """`outboxes` has two for each worker. Exchanges take them in turn, since a peer may still read the last one."""

    def __init__(self, rank: int, signals: _Signals, outboxes: Sequence[Sequence[_Outbox]]) -> None:
        self.rank, self.size = rank, len(outboxes)
        self._signals, self._outboxes, self._turn = signals, outboxes, 0

    def swap(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        for name, place in self._own_places(tensors).items():
            for peer in set(range(self.size)) - {self.rank}:
                place[peer] = tensors[name][peer]
        # It must be a copy, since a peer that runs ahead soon writes to its outbox again.
        return stacked(tensors, [row_of(each, self.rank) for each in self._wait_for_all(tensors)])

    def gather(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        for name, place in self._own_places(tensors).items():
            place.copy_(tensors[name])
        return stacked(tensors, self._wait_for_all(tensors))

    def _own_places(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self._outboxes[self.rank][self._turn].places_of(tensors)

    def _wait_for_all(self, own: Mapping[str, Tensor]) -> list[Mapping[str, Tensor]]:
        self._signals.wait_for_all()
        turn, self._turn = self._turn, 1 - self._turn
        return [own if peer == self.rank else pair[turn].places_of(own) for peer, pair in enumerate(self._outboxes)]


@contextmanager
def through_shared_memory(link: Link) -> Iterator[SharedMemoryLink | None]:
    """None unless every worker can open the files of every other, as on one machine and under one user."""
    with ExitStack() as files:

        def kept(descriptor: int) -> int:
            files.callback(os.close, descriptor)
            return descriptor

        token, peers = secrets.randbits(63), [peer for peer in range(link.size) if peer != link.rank]
        own = [kept(os.memfd_create(f"shardfit-{token}")) if hasattr(os, "memfd_create") else -1 for _ in range(2)]
        pipes = [list(map(kept, os.pipe())) for _ in range(link.size)]
        addresses = torch.tensor([[os.getpid(), token, reader, *own] for reader, _ in pipes])
        arrived, outboxes, incoming, shared = link.swap({"address": addresses}), [], [], None
        try:
            for pid, theirs, reader, *pair in arrived["address"].tolist():
                outboxes.append([_Outbox(kept(_open_outbox(pid, theirs, each))) for each in pair])
                incoming.append(kept(os.open(f"/proc/{pid}/fd/{reader}", os.O_RDONLY | os.O_NONBLOCK)))
            signals = _Signals([pipes[peer][1] for peer in peers], [incoming[peer] for peer in peers])
            shared = SharedMemoryLink(link.rank, signals, outboxes)
        except OSError as error:
            logging.getLogger(__name__).info("The workers share no memory: %s", error)
        yield shared if link.gather({"opened": torch.tensor([bool(shared)])})["opened"].all() else None


def _open_outbox(pid: int, token: int, descriptor: int) -> int:
    path = Path(f"/proc/{pid}/fd/{descriptor}")
    # On another machine, the same numbers may lead to any file.
    if path.readlink() != Path(f"/memfd:shardfit-{token} (deleted)"):
        raise FileNotFoundError(f"{path} is no worker's.")
    return os.open(path, os.O_RDWR)
