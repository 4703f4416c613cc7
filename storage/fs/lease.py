"""One writer for a log. Clocks only decide when a lease changes hands; the log's numbers keep a stale writer out."""

import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from shardfit.core.cancellation import stop_if_cancelled
from shardfit.core.errors import LeaseError, StoreError
from shardfit.storage.fs.json_records import digest
from shardfit.storage.fs.numbered_log import Claim, NumberedLog
from shardfit.storage.fs.store import Store

LEASES = "leases"

_BEATS_PER_LEASE = 4
_POLL_SECONDS = 0.5
_RELEASE_SECONDS = 3.0
# A process's start time moves a little when the clock is set.
_BIRTH_TOLERANCE = 2.0
_RELEASED = b"released"

_held_here: set[str] = set()


class Lease:
    """A holder keeps writing the time into its heartbeat, `leases/SUBJECT.ID`.

    One that ends well deletes that file. So the files that are left name the runs which may have leftovers.
    """

    def __init__(self, log: NumberedLog[Any], home: Store, subject: str, title: str) -> None:
        self._log = log
        self._heartbeats = home / LEASES
        self._subject = subject
        self._title = title
        self._claim: Claim | None = None
        self._renewed = 0.0
        self._has_lapsed = False
        # The last heartbeat that was seen of another holder, and since when.
        self._seen = b"", 0.0

    @contextmanager
    def held(self, seconds: float, on_busy: Callable[[str], None] | None = None) -> Iterator[None]:
        """While another process holds it, tell `on_busy` once and wait. With none, raise LeaseError."""
        claim = self._acquire(seconds, on_busy)
        ending = threading.Event()
        left = [_RELEASED]
        beating = threading.Thread(target=self._beat, args=(claim, ending, left), daemon=True)
        beating.start()
        try:
            older = (name for name in self._heartbeats.names() if subject_of(name) == self._subject)
            self._heartbeats.delete({self._heartbeat(each) for each in self._earlier_claims()} & set(older))
            yield
            left.clear()
        finally:
            self._claim = None
            _held_here.discard(claim.id)
            ending.set()
            # A store that does not answer must not hold up a stop. The lease then runs out by itself.
            beating.join(_RELEASE_SECONDS)

    def check(self) -> None:
        """Raise if it has changed hands. That costs a request only if this process has been silent for long."""
        claim = self._claim
        if claim and (self._has_lapsed or self._is_overdue(claim)):
            self._has_lapsed = False
            self.confirm()

    def confirm(self) -> None:
        """Read the log's news, and raise if this process held the lease and has lost it."""
        self._log.catch_up()
        last = self._log.last_claim
        if self._claim and last != self._claim:
            self._has_lapsed = True
            raise LeaseError(
                f"This process lost its lease on {self._title}{f' to {last.holder}' if last else ''}, and has changed "
                "nothing since. Run the same command again for the result."
            )

    def _acquire(self, seconds: float, on_busy: Callable[[str], None] | None) -> Claim:
        told = None
        while True:
            self._log.catch_up()
            last = self._log.last_claim
            if not (last and self._is_alive(last)):
                if claim := self._try_claim(seconds):
                    return claim
                continue
            news = f"The lease on {self._title} is held by {last.holder}, since {last.at:%Y-%m-%d %H:%M:%S} UTC."
            if on_busy is None:
                raise LeaseError(f"{news} Run again once it has ended, or set compute.when_busy to wait.")
            if told != last:
                on_busy(f"{news} Waiting until it ends, or has been silent for {last.seconds:g} seconds.")
                told = last
            while self._is_alive(last):
                stop_if_cancelled()
                time.sleep(_POLL_SECONDS)

    def _try_claim(self, seconds: float) -> Claim | None:
        process = psutil.Process()
        claim = Claim(
            id=uuid.uuid4().hex[:16],
            host=socket.gethostname(),
            machine=_this_machine(),
            pid=process.pid,
            born=process.create_time(),
            seconds=seconds,
        )
        _held_here.add(claim.id)
        try:
            # The heartbeat comes first, since a claim without one counts as released.
            self._renew(claim)
            if self._log.append(claim):
                self._claim = claim
                self._has_lapsed = False
                return claim
            self._heartbeats.delete([self._heartbeat(claim)])
            return None
        finally:
            if self._claim != claim:
                _held_here.discard(claim.id)

    def _earlier_claims(self) -> list[Claim]:
        return [entry for entry in self._log.entries if isinstance(entry, Claim) and entry != self._claim]

    def _is_alive(self, claim: Claim) -> bool:
        if claim.machine == _this_machine() and not _is_running(claim):
            return False
        try:
            beat = self._heartbeats.read(self._heartbeat(claim))
        except FileNotFoundError:
            return False
        if beat != self._seen[0]:
            self._seen = beat, time.monotonic()
        # The holder's clock may be ahead of ours, so a heartbeat that stands still counts too.
        is_moving = time.monotonic() - self._seen[1] < claim.seconds
        return beat.isdigit() and time.time() - int(beat) / 1000 < claim.seconds and is_moving

    def _beat(self, claim: Claim, ending: threading.Event, left: list[bytes]) -> None:
        name = self._heartbeat(claim)
        while not ending.wait(claim.seconds / _BEATS_PER_LEASE):
            with _logging_failure(name):
                self._renew(claim)
        with _logging_failure(name):
            self._heartbeats.write(name, left[0], durable=False) if left else self._heartbeats.delete([name])

    def _renew(self, claim: Claim) -> None:
        now = time.time()
        self._heartbeats.write(self._heartbeat(claim), str(int(now * 1000)).encode(), durable=False)
        self._has_lapsed |= self._is_overdue(claim)
        self._renewed = now

    def _is_overdue(self, claim: Claim) -> bool:
        """By the wall clock, which also counts the time that a machine was suspended, and with room for skew."""
        return time.time() - self._renewed > claim.seconds / 2

    def _heartbeat(self, claim: Claim) -> str:
        return f"{self._subject}.{claim.id}"


def subject_of(heartbeat: str) -> str:
    return heartbeat.partition(".")[0]


@contextmanager
def _logging_failure(name: str) -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        logging.getLogger(__name__).warning("The heartbeat %s was not written. %s", name, error)


def _this_machine() -> str:
    """Containers and clones may share a host name, but not a boot and a namespace of process ids."""
    marks: list[object] = [socket.gethostname()]
    with suppress(OSError):  # Only Linux has these.
        marks += [Path("/proc/sys/kernel/random/boot_id").read_text(), Path("/proc/self/ns/pid").stat().st_ino]
    return digest(marks)


def _is_running(claim: Claim) -> bool:
    if claim.pid == os.getpid():
        return claim.id in _held_here
    try:
        process = psutil.Process(claim.pid)
        return bool(
            process.status() != psutil.STATUS_ZOMBIE and abs(process.create_time() - claim.born) < _BIRTH_TOLERANCE
        )
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return True
