"""Numbered entries that are never replaced. Of two writers who know the same entries, only one adds the next."""

import re
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from typing import Generic, TypeVar

from pydantic import Field, TypeAdapter

from shardfit.configs.errors import StoreError
from shardfit.learning.records import Record
from shardfit.storage.blocks import pack_record, read_record
from shardfit.storage.store import Store

_READERS = 16


class Dated(Record):
    at: datetime = Field(default_factory=lambda: datetime.now(UTC))


Entry = TypeVar("Entry", bound=Dated)


class NumberedLog(Generic[Entry]):
    def __init__(self, folder: Store, kind: TypeAdapter[Entry]) -> None:
        self._folder, self._kind = folder, kind
        self.entries: list[Entry] = []
        self.catch_up()

    def catch_up(self) -> None:
        """Read what others have added."""
        names = [name for name in self._folder.names() if re.fullmatch(r"\d{8}\.json", name)]
        for number, name in enumerate(names):
            if name != _name(number):
                raise StoreError(
                    f"{self._folder / _name(number)} is missing. Restore it, or delete the run or registry that it "
                    "belongs to and train again."
                )
        with ThreadPoolExecutor(_READERS) as pool:
            fresh = names[len(self.entries) :]
            self.entries += pool.map(lambda name: read_record(self._folder, name, self._kind), fresh)

    def append(self, entry: Entry) -> bool:
        """Whether it was added. If not, another writer took its number."""
        try:
            self._folder.create(_name(len(self.entries)), pack_record(entry))
        except FileExistsError:
            return False
        self.entries.append(entry)
        return True


def _name(number: int) -> str:
    return f"{number:08d}.json"
