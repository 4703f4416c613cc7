"""allreduce's link between workers on one Linux machine, whose tensors need not pass through a socket."""

import logging
import mmap
import os
import secrets
import select
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate, zip_longest
from pathlib import Path

import torch
from torch import Tensor

from shardfit.core.cancellation import stop_if_cancelled
from shardfit.core.errors import LinkError
from shardfit.learning.training.link import LONGEST_STEP, Link, Messages, nothing_to_wait_for

# Each tensor starts at a multiple of this, so that its bytes can be viewed as any type.
_ALIGNMENT = 64
# A long exchange takes several turns of this size, so that the shared memory does not grow with the model.
_TURN_BYTES = 4 << 20
_SPIN_SECONDS = 0.01
_SLEEP_MILLISECONDS = 100


class _Outbox:
    """A file in memory that one worker writes and another reads. It goes with the last process that has it open."""

    def __init__(self, descriptor: int) -> None:
        """Wrap the open `descriptor` of the shared file, which is mapped into memory only on first use."""
        self._descriptor = descriptor
        self._size = 0
        # The whole file, as each type that has been asked for.
        self._views: dict[torch.dtype, Tensor] = {}

    def places_of(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Lay contiguous tensors out in the file. Both workers ask for the same sizes, and so get the same places."""
        starts = list(accumulate(map(_room_for, tensors), initial=0))
        if starts[-1] > self._size:
            self._grow(starts[-1])
        places = []
        for start, tensor in zip(starts, tensors, strict=False):
            if tensor.dtype not in self._views:
                self._views[tensor.dtype] = self._views[torch.uint8].view(tensor.dtype)
            places.append(self._views[tensor.dtype].as_strided(tensor.shape, tensor.stride(), start // tensor.itemsize))
        return places

    def _grow(self, size: int) -> None:
        """Enlarge the shared file to `size` bytes, and map it into memory again."""
        # Memory that is lacking is an error here, and would be a bus error at the first write.
        os.posix_fallocate(self._descriptor, 0, size)
        self._views = {torch.uint8: torch.frombuffer(mmap.mmap(self._descriptor, size), dtype=torch.uint8)}
        self._size = size


def _room_for(tensor: Tensor) -> int:
    """Count the bytes that a tensor takes in shared memory, rounded up so that the next one is aligned."""
    return tensor.nbytes + -tensor.nbytes % _ALIGNMENT


def _in_turns(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """Group contiguous tensors into turns that each fit the shared memory at once. Cut those that are too long."""
    turns: list[list[Tensor]] = [[]]
    filled = 0
    for tensor in filter(Tensor.numel, tensors):
        is_too_long = tensor.nbytes > _TURN_BYTES
        parts = tensor.view(-1).split(_TURN_BYTES // tensor.itemsize) if is_too_long else [tensor]
        for part in parts:
            if filled + part.nbytes > _TURN_BYTES:
                turns.append([])
                filled = 0
            turns[-1].append(part)
            filled += _room_for(part)
    return turns


class _Channel:
    """The way to one peer: two outboxes and a pipe in each direction.

    Turns use the outboxes alternately, since the peer may still read the last one.
    """

    def __init__(self, written: Sequence[_Outbox], read: Sequence[_Outbox], pipe_out: int, pipe_in: int) -> None:
        """Take the outboxes that this worker writes and reads, and the pipes that signal when one is filled."""
        self._written = written
        self._read = read
        self._pipe_out = pipe_out
        self._pipe_in = pipe_in
        self._poller = select.poll()
        self._poller.register(pipe_in, select.POLLIN)
        self._outbox = 0

    def send(self, tensors: Sequence[Tensor]) -> None:
        """Copy the tensors into shared memory, and signal the peer through the pipe that they are there."""
        for tensor, place in zip(tensors, self._written[self._outbox].places_of(tensors), strict=True):
            place.copy_(tensor)
        os.write(self._pipe_out, b".")

    def receive(self, tensors: Sequence[Tensor]) -> None:
        """Wait for the peer's signal, fill the tensors from shared memory, and switch to the other pair of outboxes."""
        self._wait()
        for tensor, place in zip(tensors, self._read[self._outbox].places_of(tensors), strict=True):
            tensor.copy_(place)
        self._outbox = 1 - self._outbox

    def _wait(self) -> None:
        """Wait for the peer's signal, first spinning and then sleeping. Raise LinkError if it is lost or too slow."""
        began = time.monotonic()
        # Workers that sleep at each step wake slowly, and the scheduler tends to put them on one core.
        while not self._poller.poll(0 if time.monotonic() - began < _SPIN_SECONDS else _SLEEP_MILLISECONDS):
            stop_if_cancelled()
            os.sched_yield()
            if time.monotonic() - began > LONGEST_STEP.total_seconds():
                raise LinkError(f"Another worker's step has taken over {LONGEST_STEP}.")
        # The pipe from a lost peer is at its end.
        if not os.read(self._pipe_in, 1):
            raise LinkError("Another worker left the round.")


class SharedMemoryLink(Link):
    """A link with a channel to each peer."""

    def __init__(self, rank: int, channels: Mapping[int, _Channel]) -> None:
        super().__init__(rank, len(channels) + 1)
        self._channels = channels

    def start(self, outgoing: Messages, incoming: Messages) -> Callable[[], None]:
        """Exchange the tensors with every peer, in turns that each fit the shared memory. It is done on return."""
        turns = {}
        for peer in self.peers:
            sent = _in_turns(tensor.contiguous() for tensor in outgoing[peer])
            turns[peer] = list(zip_longest(sent, _in_turns(incoming[peer]), fillvalue=()))
        for number in range(max(map(len, turns.values()))):
            due = [(self._channels[peer], *own[number]) for peer, own in turns.items() if number < len(own)]
            # Every worker sends to all before it waits for any, so no two wait for each other.
            for channel, to_send, _ in due:
                channel.send(to_send)
            for channel, _, to_receive in due:
                channel.receive(to_receive)
        return nothing_to_wait_for


@contextmanager
def through_shared_memory(link: Link) -> Iterator[SharedMemoryLink | None]:
    """Yield a link through shared memory, or None unless every worker can open the files of every other.

    Each worker makes two files in memory and a pipe for each peer. Over the existing `link` it sends their descriptors
    and its process id, by which the peer opens them under /proc.
    """
    with ExitStack() as files:

        def closed_later(descriptor: int) -> int:
            """Return a file descriptor, which will be closed when the link is."""
            files.callback(os.close, descriptor)
            return descriptor

        def new_file() -> int:
            """Create a file in memory, and return its descriptor, or -1 on a system that has no such files."""
            return closed_later(os.memfd_create(f"shardfit-{token}")) if hasattr(os, "memfd_create") else -1

        token = secrets.randbits(63)
        pairs = [[new_file(), new_file()] for _ in range(link.size)]
        pipes = [list(map(closed_later, os.pipe())) for _ in range(link.size)]
        addresses = [[os.getpid(), token, reader, *pair] for (reader, _), pair in zip(pipes, pairs, strict=True)]
        arrived = link.swap(torch.tensor(addresses)).tolist()
        shared = None
        try:
            channels = {}
            for peer in link.peers:
                pid, peer_token, reader, *pair = arrived[peer]
                written = [_Outbox(each) for each in pairs[peer]]
                read = [_Outbox(closed_later(_open_outbox(pid, peer_token, each))) for each in pair]
                _, pipe_out = pipes[peer]
                pipe_in = closed_later(os.open(f"/proc/{pid}/fd/{reader}", os.O_RDONLY | os.O_NONBLOCK))
                channels[peer] = _Channel(written, read, pipe_out, pipe_in)
            shared = SharedMemoryLink(link.rank, channels)
        except OSError as error:
            logging.getLogger(__name__).info("The workers share no memory: %s", error)
        have_all_opened = link.gather(torch.tensor([bool(shared)])).all()
        yield shared if have_all_opened else None


def _open_outbox(pid: int, token: int, descriptor: int) -> int:
    """Open another process's outbox, if its name has that worker's token."""
    path = Path(f"/proc/{pid}/fd/{descriptor}")
    # On another machine, the same numbers may lead to any file.
    if path.readlink() != Path(f"/memfd:shardfit-{token} (deleted)"):
        raise FileNotFoundError(f"{path} is no worker's.")
    return os.open(path, os.O_RDWR)
