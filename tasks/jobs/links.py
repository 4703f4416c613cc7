"""The routes between allreduce's workers: shared memory, torch.distributed, or the store, where they always meet."""

import hashlib
import hmac
import json
import logging
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor

from shardfit.configs.compute import Route
from shardfit.core.errors import InputError, LinkError, NcclStartError, StoreError
from shardfit.learning.training.link import LONGEST_STEP, Alone, Link, row_of, stacked
from shardfit.storage.runs.mailbox import Mailbox
from shardfit.tasks.jobs.shared_memory import through_shared_memory
from shardfit.tasks.jobs.threads import starting_patient_threads

_PROBE_SECONDS = 3


@dataclass(frozen=True)
class Seat:
    """A worker's place among `size`. It listens at `host`. The `secret` came with its job, and is not in the store."""

    mailbox: Mailbox
    rank: int
    size: int
    host: str
    secret: bytes = field(repr=False)


class StoreLink:
    def __init__(self, mailbox: Mailbox, rank: int, size: int) -> None:
        self._mailbox, self.rank, self.size = mailbox, rank, size
        self._peers = [peer for peer in range(size) if peer != rank]
        self._exchanges = 0
        self._posted: list[str] = []

    def swap(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        rows = [row_of(tensors, peer) for peer in range(self.size)]
        return self._exchange({str(peer): rows[peer] for peer in self._peers}, str(self.rank), rows[self.rank])

    def gather(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self._exchange({"all": tensors}, "all", tensors)

    def _exchange(
        self, letters: Mapping[str, Mapping[str, Tensor]], address: str, own: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        self._exchanges += 1
        names = [f"{self._exchanges}-{self.rank}-{to}" for to in letters]
        for name, letter in zip(names, letters.values(), strict=True):
            self._mailbox.post(name, safetensors.torch.save({key: each.contiguous() for key, each in letter.items()}))
        arrived = [
            own
            if peer == self.rank
            else safetensors.torch.load(self._mailbox.receive(f"{self._exchanges}-{peer}-{address}"))
            for peer in range(self.size)
        ]
        # Every peer has posted for this exchange, so it has read the one before.
        self._mailbox.discard(self._posted)
        self._posted = names
        return stacked(own, arrived)


class _Rendezvous(dist.Store):  # type: ignore[name-defined, misc]
    """PyTorch's own TCPStore would listen on every interface."""

    def __init__(self, mailbox: Mailbox) -> None:
        super().__init__()
        self._mailbox = mailbox

    def set(self, key: str, value: Any) -> None:
        self._mailbox.post(_key_name(key), value.encode() if isinstance(value, str) else bytes(value))

    def get(self, key: str) -> bytes:
        return self._mailbox.receive(_key_name(key))

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: list[str]) -> bool:
        """NCCL's monitor polls it, from a thread where an error would end the process."""
        try:
            return all(self._mailbox.holds(_key_name(key)) for key in keys)
        except StoreError as error:
            logging.getLogger(__name__).warning("NCCL's monitor got no answer from the store. %s", error)
            return False

    def clone(self) -> "_Rendezvous":
        """It holds no connection, so threads may share it."""
        return self


def _key_name(key: str) -> str:
    return f"key-{hashlib.sha256(key.encode()).hexdigest()[:16]}"


class DirectLink:
    """A process group of its own, so that any default group of the user's is left alone."""

    def __init__(self, seat: Seat, device: torch.device) -> None:
        self.rank, self.size, self._device = seat.rank, seat.size, device
        # The group holds only the C++ half of this object.
        self._rendezvous = _Rendezvous(seat.mailbox)
        backends: Any = dist
        with _breaking(), starting_patient_threads():
            if device.type == "cuda":
                options = backends.ProcessGroupNCCL.Options()
                options._timeout = LONGEST_STEP
                self._group = backends.ProcessGroupNCCL(self._rendezvous, self.rank, self.size, options)
            else:
                options = backends.ProcessGroupGloo._Options()
                options._devices, options._timeout = [backends.ProcessGroupGloo.create_device(seat.host)], LONGEST_STEP
                self._group = backends.ProcessGroupGloo(self._rendezvous, self.rank, self.size, options)

    def swap(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self._exchange(tensors, lambda tensor, peer: tensor[peer])

    def gather(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self._exchange(tensors, lambda tensor, peer: tensor)

    def authenticate(self, secret: bytes) -> None:
        """gloo takes whoever connects first for the peer. Each proof is for one direction, so an echo is none."""

        def proofs(pairs: Iterable[tuple[int, int]]) -> Tensor:
            return torch.tensor([list(hmac.digest(secret, b"%d>%d" % pair, "sha256")) for pair in pairs])

        arrived = self.swap({"proof": proofs((self.rank, peer) for peer in range(self.size))})["proof"]
        if not torch.equal(arrived, proofs((peer, self.rank) for peer in range(self.size))):
            raise LinkError("A process that is no worker of this run connected in a worker's place.")

    def close(self, *, is_done: bool) -> None:
        """Its sockets close with it, which frees any peer that still waits."""
        group = self._group
        del self._group
        if self._device.type == "cuda":
            # Dropping the group would abort it, and with it what a slower peer has yet to receive. After a failure,
            # though, a shutdown would wait for the peer that is gone. PyTorch 2.6 has it under a private name.
            with _breaking():
                (getattr(group, "shutdown", None) or group._shutdown)() if is_done else group.abort()

    def _exchange(self, tensors: Mapping[str, Tensor], meant_for: Callable[[Tensor, int], Tensor]) -> dict[str, Tensor]:
        arrived, works = {}, []
        with _breaking():
            for tag, (name, tensor) in enumerate(tensors.items()):
                rows = [meant_for(tensor.to(self._device), peer).contiguous() for peer in range(self.size)]
                arrived[name] = rows[0].new_empty(self.size, *rows[0].shape)
                works += self._start(rows, arrived[name], tag)
            for work in works:
                work.wait()
        return {name: arrived[name].to(tensor.device) for name, tensor in tensors.items()}

    def _start(self, rows: list[Tensor], arrived: Tensor, tag: int) -> list[Any]:
        if self._device.type == "cuda":
            return [self._group.alltoall(list(arrived), rows)]
        # gloo's collectives hand over to a thread of their own, which costs more than these plain messages.
        peers = [peer for peer in range(self.size) if peer != self.rank]
        works = [self._group.recv([arrived[peer]], peer, tag) for peer in peers]
        works += [self._group.send([rows[peer]], peer, tag) for peer in peers]
        arrived[self.rank] = rows[self.rank]
        return works


@contextmanager
def _breaking() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        # NCCL gives its reason on the last of several lines. PyTorch may add a C++ stack trace.
        reason = " ".join(str(error).partition("Exception raised from")[0].split())
        raise LinkError(f"The link between the workers broke: {reason}") from None


@contextmanager
def _starting(*, by_nccl: bool) -> Iterator[None]:
    """Tell a start of NCCL that fails from a link that breaks later, since gloo may work in its place."""
    try:
        yield
    except LinkError as error:
        if by_nccl:
            raise NcclStartError(str(error)) from None
        raise


@contextmanager
def open_link(seat: Seat, route: Route, device: torch.device) -> Iterator[tuple[Link, str]]:
    """The link, and the name of the route that it takes."""
    if seat.size == 1:
        yield Alone(), "one worker"
        return
    gpus = None if route == "store" else _meet(seat, device)
    if gpus is None:
        if route not in ("auto", "store"):
            raise InputError(f"compute.route is {route!r}, but the workers cannot reach each other. Set it to auto.")
        yield StoreLink(seat.mailbox, seat.rank, seat.size), "store"
        return
    # NCCL needs a GPU for each worker.
    by_nccl = route != "gloo" and len(set(gpus) - {""}) == seat.size and dist.is_nccl_available()
    with _starting(by_nccl=by_nccl):
        link = DirectLink(seat, device if by_nccl else torch.device("cpu"))
    try:
        with _starting(by_nccl=by_nccl):
            link.authenticate(seat.secret)
        with nullcontext() if by_nccl or route == "gloo" else through_shared_memory(link) as shared:
            yield (shared, "shared memory") if shared else (link, "nccl" if by_nccl else "gloo")
    except BaseException:
        link.close(is_done=False)
        raise
    link.close(is_done=True)


def _meet(seat: Seat, device: torch.device) -> list[str] | None:
    """Each worker's GPU, if all can connect to all."""
    mailbox, rank, size, host = seat.mailbox, seat.rank, seat.size, seat.host

    def tell_all(subject: str, news: Any) -> list[Any]:
        mailbox.post(f"{subject}-{rank}", json.dumps(news).encode())
        return [json.loads(mailbox.receive(f"{subject}-{peer}")) for peer in range(size)]

    gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""
    with socket.create_server(
        (host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=size
    ) as door:
        hellos = tell_all("hello", [host, door.getsockname()[1], gpu])
        reached = tell_all("reached", all(_answers(peer_host, port) for peer_host, port, _ in hellos))
    return [peer_gpu for _, _, peer_gpu in hellos] if all(reached) else None


def _answers(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), _PROBE_SECONDS).close()
    except OSError:
        return False
    return True
