"""One writer for a log. Clocks only decide when a lease changes hands; the log's numbers keep a stale writer out."""

import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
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
_START_TIME_TOLERANCE = 2.0
_RELEASED = b"released"

_held_here: set[str] = set()


class Lease:
    """The right to write to a log. Its holder keeps writing the time into a heartbeat file, `leases/SUBJECT.ID`.

    One that ends well deletes that file. So the files that are left name the runs which may have leftovers.
    """

    def __init__(self, log: NumberedLog[Any], home: Store, subject: str, title: str) -> None:
        """Describe the lease on a log, without taking it.

        `subject` names its heartbeat files, and `title` is for messages.
        """
        self._log = log
        self._heartbeats = home / LEASES
        self._subject = subject
        self._title = title
        self._claim: Claim | None = None
        self._renewed = 0.0
        self._has_lapsed = False
        # The last heartbeat that was seen of another holder, and since when.
        self._seen_beat = b""
        self._seen_since = 0.0

    @contextmanager
    def held(self, seconds: float, on_busy: Callable[[str], None] | None = None) -> Iterator[None]:
        """Hold the lease within this context.

        While another process holds it, tell `on_busy` once and wait. Without `on_busy`, raise LeaseError.
        """
        claim = self._acquire(seconds, on_busy)
        ending = threading.Event()
        succeeded = threading.Event()
        beating = threading.Thread(target=self._beat, args=(claim, ending, succeeded), daemon=True)
        beating.start()
        try:
            self._delete_earlier_heartbeats()
            yield
            succeeded.set()
        finally:
            self._claim = None
            _held_here.discard(claim.id)
            ending.set()
            # A store that does not answer must not hold up a stop. The lease then runs out by itself.
            beating.join(_RELEASE_SECONDS)

    def check(self) -> None:
        """Raise LeaseError if this process held the lease and has lost it.

        The store is asked only if the heartbeat is overdue, or was renewed late since the last check (`_has_lapsed`).
        Otherwise no other process can have taken the lease.
        """
        claim = self._claim
        if claim and (self._has_lapsed or self._is_overdue(claim)):
            self._has_lapsed = False
            self.confirm()

    def confirm(self) -> None:
        """Read the log's new entries, and raise LeaseError if this process held the lease and has lost it."""
        self._log.catch_up()
        last = self._log.last_claim
        if self._claim and last != self._claim:
            self._has_lapsed = True
            to_whom = f" to {last.holder}" if last else ""
            raise LeaseError(
                f"This process lost its lease on {self._title}{to_whom}, and has changed nothing since. Run the same "
                "command again for the result."
            )

    def abandoned_at(self) -> datetime | None:
        """Give the time of the last holder's last heartbeat, if it has died without releasing the lease."""
        claim = self._log.last_claim
        if claim is None or self._is_alive(claim):
            return None
        try:
            beat = self._heartbeats.read(self._heartbeat_name(claim))
        except FileNotFoundError:
            return None
        return datetime.fromtimestamp(int(beat) / 1000, UTC) if beat.isdigit() else None

    def _acquire(self, seconds: float, on_busy: Callable[[str], None] | None) -> Claim:
        """Claim the lease for `seconds` at a time, once no living process holds it.

        While one does, tell `on_busy` and wait, or without `on_busy` raise LeaseError.
        """
        announced = None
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
            if announced != last:
                on_busy(f"{news} Waiting until it ends, or has been silent for {last.seconds:g} seconds.")
                announced = last
            while self._is_alive(last):
                stop_if_cancelled()
                time.sleep(_POLL_SECONDS)

    def _try_claim(self, seconds: float) -> Claim | None:
        """Add a claim to the log, or return None if another process added an entry first."""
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
            self._heartbeats.delete([self._heartbeat_name(claim)])
            return None
        finally:
            if self._claim != claim:
                _held_here.discard(claim.id)

    def _delete_earlier_heartbeats(self) -> None:
        """Delete the heartbeats that earlier holders of this lease left behind."""
        present = set(self._heartbeats.names())
        earlier = [entry for entry in self._log.entries if isinstance(entry, Claim) and entry != self._claim]
        self._heartbeats.delete(present.intersection(map(self._heartbeat_name, earlier)))

    def _is_alive(self, claim: Claim) -> bool:
        """Say whether a claim's holder still runs, as its process and its heartbeat show."""
        if claim.machine == _this_machine() and not _is_running(claim):
            return False
        try:
            beat = self._heartbeats.read(self._heartbeat_name(claim))
        except FileNotFoundError:
            return False
        if beat != self._seen_beat:
            self._seen_beat = beat
            self._seen_since = time.monotonic()
        # The holder's clock may be ahead of ours, so a heartbeat that stands still counts too.
        is_moving = time.monotonic() - self._seen_since < claim.seconds
        is_recent = beat.isdigit() and time.time() - int(beat) / 1000 < claim.seconds
        return is_recent and is_moving

    def _beat(self, claim: Claim, ending: threading.Event, succeeded: threading.Event) -> None:
        """Renew the heartbeat until `ending` is set. Then delete it if the work `succeeded`, or mark it released."""
        name = self._heartbeat_name(claim)
        while not ending.wait(claim.seconds / _BEATS_PER_LEASE):
            with _logging_failure(name):
                self._renew(claim)
        with _logging_failure(name):
            if succeeded.is_set():
                self._heartbeats.delete([name])
            else:
                self._heartbeats.write(name, _RELEASED, durable=False)

    def _renew(self, claim: Claim) -> None:
        """Write the time into the heartbeat, and note if that came so late that the lease may be lost."""
        now = time.time()
        self._heartbeats.write(self._heartbeat_name(claim), str(int(now * 1000)).encode(), durable=False)
        self._has_lapsed |= self._is_overdue(claim)
        self._renewed = now

    def _is_overdue(self, claim: Claim) -> bool:
        """Say whether half of the lease has passed since it was renewed, which leaves room for clock skew.

        It goes by the wall clock, which also counts the time that a machine was suspended.
        """
        return time.time() - self._renewed > claim.seconds / 2

    def _heartbeat_name(self, claim: Claim) -> str:
        """Name the file into which the holder of this claim keeps writing the time."""
        return f"{self._subject}.{claim.id}"


def subject_of(heartbeat: str) -> str:
    """Return the name of the run, search or registry that a heartbeat file belongs to."""
    return heartbeat.partition(".")[0]


@contextmanager
def _logging_failure(name: str) -> Iterator[None]:
    """Turn a failure to write the heartbeat `name` into a warning, since the next beat may well succeed."""
    try:
        yield
    except StoreError as error:
        logging.getLogger(__name__).warning("The heartbeat %s was not written. %s", name, error)


def _this_machine() -> str:
    """Identify this machine by its name, boot and process namespace, since containers may share a host name."""
    marks: list[object] = [socket.gethostname()]
    with suppress(OSError):  # Only Linux has these.
        marks += [Path("/proc/sys/kernel/random/boot_id").read_text(), Path("/proc/self/ns/pid").stat().st_ino]
    return digest(marks)


def _is_running(claim: Claim) -> bool:
    """Say whether the process that made a claim on this machine still runs."""
    if claim.pid == os.getpid():
        return claim.id in _held_here
    try:
        process = psutil.Process(claim.pid)
        return bool(
            process.status() != psutil.STATUS_ZOMBIE and abs(process.create_time() - claim.born) < _START_TIME_TOLERANCE
        )
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return True
