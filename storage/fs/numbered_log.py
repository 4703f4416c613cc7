"""Numbered entries that are never replaced. Of two writers who know the same entries, only one adds the next."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from typing import Generic, Literal, TypeVar

from pydantic import Field, TypeAdapter

from shardfit.core.cancellation import cancellable
from shardfit.core.errors import DamageError, StoreError
from shardfit.core.records import Record
from shardfit.storage.fs.json_records import pack_record, read_record
from shardfit.storage.fs.store import Store

_READERS = 16


class Dated(Record):
    """A record with the time at which it was made."""

    at: datetime = Field(default_factory=lambda: datetime.now(UTC))


class Claim(Dated):
    """The entry by which a process takes the lease. Its number is the fencing token: earlier writers find it taken.

    `machine` is the same only for processes that can see each other, and `born` tells a reused process id.
    """

    kind: Literal["lease"] = "lease"
    id: str
    host: str
    machine: str
    pid: int
    born: float
    seconds: float

    @property
    def holder(self) -> str:
        """The process that holds the lease, in words for a message."""
        return f"process {self.pid} on {self.host}"


Entry = TypeVar("Entry", bound=Dated)


class NumberedLog(Generic[Entry]):
    """An append-only log with a file for each entry.

    If it `tolerates_damage`, `entries` holds the error in place of an entry that cannot be read.
    """

    def __init__(self, folder: Store, kind: TypeAdapter[Entry], *, tolerates_damage: bool = False) -> None:
        self._folder = folder
        self._kind = kind
        self._tolerates_damage = tolerates_damage
        self.entries: list[Entry | Claim | DamageError] = []
        # It rises whenever the entries may have changed.
        self.changes = 0
        self.catch_up()

    @property
    def last_claim(self) -> Claim | None:
        """The newest entry by which a process took the lease, if any did."""
        return next((entry for entry in reversed(self.entries) if isinstance(entry, Claim)), None)

    def is_current(self) -> bool:
        """Say, without listing the folder, whether the last known entry is still the last."""
        count = len(self.entries)
        if self._folder.exists(_file_name(count)):
            return False
        if not count:
            return True
        last = _file_name(count - 1)
        return self._folder.exists(last) and self._read(last) == self.entries[-1]

    def catch_up(self) -> None:
        """Read what others have added, or all of it again if they have deleted the log and perhaps begun it anew.

        The log counts as deleted if it has become shorter, or the last claim of its lease is no longer in its place. A
        gap in the numbers raises StoreError.
        """
        names = [name for name in self._folder.names() if re.fullmatch(r"\d{8}\.json", name)]
        for number, name in enumerate(names):
            if name != _file_name(number):
                raise StoreError(
                    f"{self._folder / _file_name(number)} is missing. Restore it, or delete the run or registry that "
                    "it belongs to and train again."
                )
        claim = self.last_claim
        if len(names) < len(self.entries) or (claim and self._read(names[self.entries.index(claim)]) != claim):
            self.entries.clear()
        self.changes += 1
        is_over = threading.Event()

        def read(name: str) -> Entry | DamageError:
            """Read an entry on a helper thread, which stops retrying once the caller has given up."""
            with cancellable(is_over.is_set):
                return self._read(name)

        with ThreadPoolExecutor(_READERS) as pool:
            try:
                self.entries += pool.map(read, names[len(self.entries) :])
            finally:
                is_over.set()

    def append(self, entry: Entry | Claim) -> bool:
        """Add the next entry. Return False if another writer took its number."""
        try:
            self._folder.create(_file_name(len(self.entries)), pack_record(entry))
        except FileExistsError:
            return False
        self.entries.append(entry)
        self.changes += 1
        return True

    def _read(self, name: str) -> Entry | DamageError:
        """Read one entry's file. For a damaged one, return the error if the log tolerates damage, and else raise it."""
        try:
            return read_record(self._folder, name, self._kind)
        except DamageError as damage:
            if self._tolerates_damage:
                return damage
            raise


def _file_name(number: int) -> str:
    return f"{number:08d}.json"
