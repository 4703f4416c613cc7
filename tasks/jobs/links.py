"""The routes between allreduce's workers: shared memory, torch.distributed, or the store, where they always meet."""

import hashlib
import hmac
import itertools
import json
import logging
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor

from shardfit.configs.compute import Route
from shardfit.core.errors import InputError, LinkError, NcclStartError, StoreError
from shardfit.learning.sync.partitions import bytes_of
from shardfit.learning.training.link import LONGEST_STEP, Alone, Link, Messages, nothing_to_wait_for
from shardfit.storage.fs.blocks import pack_tensors
from shardfit.storage.runs.mailbox import Mailbox
from shardfit.tasks.jobs import resident
from shardfit.tasks.jobs.shared_memory import SharedMemoryLink, through_shared_memory
from shardfit.tasks.jobs.threads import starting_patient_threads

_PROBE_SECONDS = 3
# Far more than the messages that are ever under way between two workers.
_TAGS = 1 << 16


@dataclass(frozen=True)
class Seat:
    """A worker's place among `size`. It listens at `host`. The `secret` came with its job, and is not in the store."""

    mailbox: Mailbox
    rank: int
    size: int
    host: str
    secret: bytes = field(repr=False)


class StoreLink(Link):
    """A link through files in the store, for workers that cannot reach each other."""

    def __init__(self, mailbox: Mailbox, rank: int, size: int) -> None:
        """Link the worker `rank` to the others, of `size` in all, through the mailbox.

        `_exchanges` numbers the messages. `_posted` names those of the last exchange, which the next one deletes.
        """
        super().__init__(rank, size)
        self._mailbox = mailbox
        self._exchanges = 0
        self._posted: list[str] = []

    def start(self, outgoing: Messages, incoming: Messages) -> Callable[[], None]:
        """Write a file of tensors for each peer, and wait for theirs to fill `incoming`. It is done on return."""
        self._exchanges += 1
        posted = []
        for peer in self.peers:
            # safetensors refuses two views of one tensor.
            letter = {str(number): tensor.to("cpu", copy=True) for number, tensor in enumerate(outgoing[peer])}
            posted.append(f"{self._exchanges}-{self.rank}-{peer}")
            self._mailbox.post(posted[-1], pack_tensors(letter))
        for peer in self.peers:
            letter = safetensors.torch.load(self._mailbox.receive(f"{self._exchanges}-{peer}-{self.rank}"))
            for number, tensor in enumerate(incoming[peer]):
                tensor.copy_(letter[str(number)])
        # Every peer has posted for this exchange, so it has read the one before.
        self._mailbox.discard(self._posted)
        self._posted = posted
        return nothing_to_wait_for


class _Rendezvous(dist.Store):  # type: ignore[name-defined, misc]
    """The store in which a process group's members meet. PyTorch's TCPStore would listen on every interface."""

    def __init__(self, mailbox: Mailbox) -> None:
        super().__init__()
        self._mailbox = mailbox

    def set(self, key: str, value: Any) -> None:
        """Publish a value for the other workers, as a message in the store."""
        self._mailbox.post(_key_name(key), value.encode() if isinstance(value, str) else bytes(value))

    def get(self, key: str) -> bytes:
        """Wait until a worker has set this key, and return its value."""
        return self._mailbox.receive(_key_name(key))

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        """Wait until all keys are set. `timeout` is ignored, since closing the mailbox ends the wait."""
        for key in keys:
            self.get(key)

    def check(self, keys: list[str]) -> bool:
        """Tell whether the keys are set. NCCL's monitor calls this from a thread where an error ends the process."""
        try:
            return all(self._mailbox.holds(_key_name(key)) for key in keys)
        except StoreError as error:
            logging.getLogger(__name__).warning("NCCL's monitor got no answer from the store. %s", error)
            return False

    def clone(self) -> "_Rendezvous":
        """Return this same object. It holds no connection, so threads may share it."""
        return self


def _key_name(key: str) -> str:
    """Turn a key of torch.distributed, which may hold any character, into a safe name for a file."""
    return f"key-{hashlib.sha256(key.encode()).hexdigest()[:16]}"


class DirectLink(Link):
    """A link with a process group of its own, so that any default group of the user's is left alone."""

    def __init__(self, seat: Seat) -> None:
        super().__init__(seat.rank, seat.size)
        # The group holds only the C++ half of this object.
        self._rendezvous = _Rendezvous(seat.mailbox)
        self._group: Any = None

    def authenticate(self, secret: bytes) -> None:
        """Check that each peer knows the secret, since gloo takes whoever connects first for the peer.

        Each proof is for one direction, so that an echo does not pass.
        """

        def proofs(pairs: Iterable[tuple[int, int]]) -> Tensor:
            """Sign each pair of sender and receiver with the secret, as a row of bytes."""
            return torch.tensor([list(hmac.digest(secret, b"%d>%d" % pair, "sha256")) for pair in pairs])

        arrived = self.swap(proofs((self.rank, peer) for peer in range(self.size)))
        if not torch.equal(arrived, proofs((peer, self.rank) for peer in range(self.size))):
            raise LinkError("A process that is no worker of this run connected in a worker's place.")

    def close(self, *, is_done: bool) -> None:
        """Drop the group. Its sockets close with it, which frees any peer that still waits."""
        self._group = None


class GlooLink(DirectLink):
    """A link of plain gloo messages. gloo's collectives hand over to a thread of their own, which costs more."""

    sends_in_background = True

    def __init__(self, seat: Seat) -> None:
        """Join the workers' gloo group, listening only at the seat's host."""
        super().__init__(seat)
        backends: Any = dist
        with _as_link_errors(), starting_patient_threads():
            options = backends.ProcessGroupGloo._Options()
            options._devices = [backends.ProcessGroupGloo.create_device(seat.host)]
            options._timeout = LONGEST_STEP
            self._group = backends.ProcessGroupGloo(self._rendezvous, self.rank, self.size, options)
        # A message's tag is its number among those between two workers.
        self._sent = {peer: itertools.count() for peer in self.peers}
        self._received = {peer: itertools.count() for peer in self.peers}
        self._under_way: list[Any] = []

    def start(self, outgoing: Messages, incoming: Messages) -> Callable[[], None]:
        """Begin to receive from and send to each peer in the background, and return a function that waits for it."""
        # Each tensor that is on a GPU, with the one on the CPU that receives for it.
        staged = []
        with _as_link_errors():
            for peer in self.peers:
                for tensor in filter(Tensor.numel, incoming[peer]):
                    on_host = tensor if tensor.is_cpu else torch.empty_like(tensor, device="cpu")
                    self._under_way.append(self._group.recv([on_host], peer, next(self._received[peer]) % _TAGS))
                    if on_host is not tensor:
                        staged.append((tensor, on_host))
            for peer in self.peers:
                for tensor in filter(Tensor.numel, outgoing[peer]):
                    tag = next(self._sent[peer]) % _TAGS
                    self._under_way.append(self._group.send([tensor.cpu().contiguous()], peer, tag))

        def wait() -> None:
            """Wait for every message under way, and copy what arrived for a GPU onto it."""
            with _as_link_errors():
                while self._under_way:
                    self._under_way.pop(0).wait()
            for tensor, on_host in staged:
                tensor.copy_(on_host)

        return wait

    def close(self, *, is_done: bool) -> None:
        super().close(is_done=is_done)
        self._under_way.clear()


class NcclLink(DirectLink):
    """A link between GPUs."""

    def __init__(self, seat: Seat, device: torch.device) -> None:
        """Join the workers' NCCL group, with this worker's GPU."""
        super().__init__(seat)
        self._device = device
        backends: Any = dist
        with _as_link_errors(), starting_patient_threads():
            options = backends.ProcessGroupNCCL.Options()
            options._timeout = LONGEST_STEP
            self._group = backends.ProcessGroupNCCL(self._rendezvous, self.rank, self.size, options)

    def start(self, outgoing: Messages, incoming: Messages) -> Callable[[], None]:
        """Send all that goes to one peer as one message of bytes. It ends with a spare byte, so none is empty."""
        spare = torch.zeros(1, dtype=torch.uint8, device=self._device)
        sent = []
        arrived = []
        for worker in range(self.size):
            parts = [bytes_of(tensor.contiguous()).to(self._device) for tensor in outgoing.get(worker, ())]
            sent.append(torch.cat([*parts, spare]))
            arrived.append(spare.new_empty(sum(tensor.nbytes for tensor in incoming.get(worker, ())) + 1))
        with _as_link_errors():
            self._group.alltoall(arrived, sent).wait()
        for peer in self.peers:
            parts = list(arrived[peer][:-1].split([tensor.nbytes for tensor in incoming[peer]] or [0]))
            for tensor, part in zip(incoming[peer], parts, strict=False):
                bytes_of(tensor).copy_(part)
        return nothing_to_wait_for

    def close(self, *, is_done: bool) -> None:
        """End the NCCL group: shut it down in order if the work `is_done`, and abort it after a failure."""
        group = self._group
        super().close(is_done=is_done)
        # Dropping the group would abort it, and with it what a slower peer has yet to receive. After a failure,
        # though, a shutdown would wait for the peer that is gone. PyTorch 2.6 has it under a private name.
        with _as_link_errors():
            if not is_done:
                group.abort()
            elif hasattr(group, "shutdown"):
                group.shutdown()
            else:
                group._shutdown()


@contextmanager
def _as_link_errors() -> Iterator[None]:
    """Turn an error of torch.distributed into a LinkError."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        # NCCL gives its reason on the last of several lines. PyTorch may add a C++ stack trace.
        reason = " ".join(str(error).partition("Exception raised from")[0].split())
        raise LinkError(f"The link between the workers broke: {reason}") from None


@contextmanager
def _as_nccl_start_errors(*, by_nccl: bool) -> Iterator[None]:
    """Turn a LinkError into an NcclStartError if the link is `by_nccl`, so that gloo can be tried in its place."""
    try:
        yield
    except LinkError as error:
        if by_nccl:
            raise NcclStartError(str(error)) from None
        raise


@dataclass(frozen=True)
class _KeptLink:
    """A link that outlives its round. Workers know by its `name` that they hold ends of the same one."""

    name: str
    # What it was opened for: the run, the rank, the number of workers and the route that was asked for.
    purpose: tuple[object, ...]
    link: Link
    route: str
    closing: ExitStack


# A process keeps at most one, and only between two rounds.
_kept: list[_KeptLink] = []


@contextmanager
def open_link(seat: Seat, route: Route, device: torch.device) -> Iterator[tuple[Link, str]]:
    """Yield a link to the other workers, and the name of its route, such as gloo or store.

    Connecting is slow, so a gloo or shared memory link stays open after the round, and is reused if all workers still
    have it.
    """
    if seat.size == 1:
        yield Alone(), "one worker"
        return
    if route == "store":
        yield StoreLink(seat.mailbox, seat.rank, seat.size), "store"
        return
    purpose = seat.mailbox.store, seat.rank, seat.size, route
    with ExitStack() as closing:
        if kept := _reusable_link(seat, purpose, closing):
            name = kept.name
            link = kept.link
            taken = kept.route
        else:
            name = seat.mailbox.prefix
            link, taken = _connect(seat, route, device, closing)
        yield link, taken
        # NCCL and the store's link go on using the round's mailbox, which is pruned.
        if isinstance(link, GlooLink | SharedMemoryLink):
            _close_kept()
            _kept.append(_KeptLink(name, purpose, link, taken, closing.pop_all()))
            resident.at_release(seat.mailbox.store, _close_kept)


def _reusable_link(seat: Seat, purpose: tuple[object, ...], closing: ExitStack) -> _KeptLink | None:
    """Return the link that was kept from the round before, if every worker has its end of it. Else close it.

    It must have been opened for the same `purpose`. `closing` takes over the duty to close a link that is returned.
    """
    kept = _take_kept()
    with ExitStack() as undecided:
        if kept:
            undecided.enter_context(kept.closing)
        name = kept.name if kept and kept.purpose == purpose else None
        names = _tell_all(seat, "kept", name)
        if name is None or set(names) != {name}:
            return None
        closing.enter_context(undecided.pop_all())
    return kept


def _take_kept() -> _KeptLink | None:
    """Remove and return the link that this process kept from the round before, if there is one."""
    # The end of a run closes it from another thread.
    with suppress(IndexError):
        return _kept.pop()
    return None


def _close_kept() -> None:
    """Close the link that this process kept from the round before, if there is one."""
    if kept := _take_kept():
        kept.closing.close()


def _connect(seat: Seat, route: Route, device: torch.device, closing: ExitStack) -> tuple[Link, str]:
    """Open the quickest link that `route` allows and that all workers can use.

    That is NCCL, shared memory or gloo, in this order, or the store if the workers cannot reach each other. Return the
    link and its route's name. `closing` will close it.
    """
    gpus = _meet(seat, device)
    if gpus is None:
        if route != "auto":
            raise InputError(f"compute.route is {route!r}, but the workers cannot reach each other. Set it to auto.")
        return StoreLink(seat.mailbox, seat.rank, seat.size), "store"
    # NCCL needs a GPU for each worker.
    by_nccl = route != "gloo" and len(set(gpus) - {""}) == seat.size and dist.is_nccl_available()
    with _as_nccl_start_errors(by_nccl=by_nccl):
        link = NcclLink(seat, device) if by_nccl else GlooLink(seat)
        closing.push(lambda failure, *_: link.close(is_done=failure is None))
        link.authenticate(seat.secret)
    if by_nccl:
        return link, "nccl"
    if route != "gloo":
        shared = closing.enter_context(through_shared_memory(link))
        if shared:
            return shared, "shared memory"
    return link, "gloo"


def _tell_all(seat: Seat, subject: str, news: Any) -> list[Any]:
    """Post `news` for the other workers in the store, and return what each worker posted on this subject, by rank."""
    seat.mailbox.post(f"{subject}-{seat.rank}", json.dumps(news).encode())
    return [json.loads(seat.mailbox.receive(f"{subject}-{peer}")) for peer in range(seat.size)]


def _meet(seat: Seat, device: torch.device) -> list[str] | None:
    """Test whether all workers can connect to each other, and return None if not.

    Otherwise list the id of each worker's GPU, which is empty for a worker without one.
    """
    gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""
    family = socket.AF_INET6 if ":" in seat.host else socket.AF_INET
    with socket.create_server((seat.host, 0), family=family, backlog=seat.size) as server:
        hellos = _tell_all(seat, "hello", [seat.host, server.getsockname()[1], gpu])
        reached = _tell_all(seat, "reached", all(_answers(host, port) for host, port, _ in hellos))
    return [peer_gpu for _, _, peer_gpu in hellos] if all(reached) else None


def _answers(host: str, port: int) -> bool:
    """Tell whether a connection to this port succeeds."""
    try:
        socket.create_connection((host, port), _PROBE_SECONDS).close()
    except OSError:
        return False
    return True
