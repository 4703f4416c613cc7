"""Which training files each version was given, so that a night can tell which have arrived since."""

from collections.abc import Collection, Mapping
from contextlib import suppress

from pydantic import TypeAdapter

from shardfit.core.errors import DamageError
from shardfit.core.records import Record
from shardfit.storage.fs.json_records import pack_record, read_record
from shardfit.storage.fs.store import Store


class _FileList(Record):
    hashes: dict[str, str]


_FILE_LIST = TypeAdapter(_FileList)


class FileLists:
    """The hashes of each night's training files by name, stored under the fingerprint of its data."""

    def __init__(self, home: Store) -> None:
        self._folder = home / "registry" / "files"

    def write(self, fingerprint: str, hashes: Mapping[str, str]) -> None:
        """Store the hash of each training file, by its name, under the fingerprint of the night's data."""
        self._folder.write(f"{fingerprint}.json", pack_record(_FileList(hashes=hashes)))

    def read(self, fingerprint: str) -> dict[str, str] | None:
        """Read the list for this fingerprint, or return None if it is missing or damaged."""
        with suppress(FileNotFoundError, DamageError):
            return read_record(self._folder, f"{fingerprint}.json", _FILE_LIST).hashes
        return None

    def keep_only(self, wanted: Collection[str]) -> None:
        """Delete the lists of all other fingerprints."""
        self._folder.delete([name for name in self._folder.names() if name.removesuffix(".json") not in wanted])
