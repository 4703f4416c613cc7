"""The hashes of input files, remembered so that an unchanged file is not read again."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from pydantic import TypeAdapter

from shardfit.core.errors import DamageError
from shardfit.core.locations import is_local
from shardfit.core.overlap import MOST_REQUESTS, overlapped
from shardfit.core.records import Record
from shardfit.storage.fs.json_records import pack_record, read_record
from shardfit.storage.fs.sources import Source, hash_source
from shardfit.storage.fs.store import Store


class _Note(Record):
    known: dict[str, str]


@dataclass(frozen=True)
class FileCache:
    """One note on many files, since a note for each would take a request for each. A damaged one counts as empty."""

    folder: Store
    name: str

    def recall(self) -> dict[str, str]:
        """What was noted, by each file's `version_of`."""
        with suppress(FileNotFoundError, DamageError):
            return read_record(self.folder, self.name, TypeAdapter(_Note)).known
        return {}

    def replace(self, sources: Sequence[Source], facts: Sequence[str], known: Mapping[str, str]) -> None:
        """Note a fact for each of these files, and forget all others. `known` is what `recall` gave."""
        found = {version_of(source): fact for source, fact in zip(sources, facts, strict=True) if source.stamp}
        if found != known:
            self.folder.write(self.name, pack_record(_Note(known=found)))

    def hashes(self, sources: Sequence[Source]) -> list[str]:
        """The SHA-256 of each file."""
        known = self.recall()
        found = hashes_of(sources, known)
        self.replace(sources, found, known)
        return found


def hashes_of(sources: Sequence[Source], known: Mapping[str, str]) -> list[str]:
    """The SHA-256 of each file. Only those that are not `known` are read."""
    versions = list(map(version_of, sources))
    unknown = [source for source, version in zip(sources, versions, strict=True) if version not in known]
    is_near = all(is_local(source.location) for source in unknown)
    fresh = map(hash_source, unknown) if is_near else overlapped(hash_source, unknown, MOST_REQUESTS)
    return [known.get(version) or next(fresh) for version in versions]


def version_of(source: Source) -> str:
    """A name that changes whenever the file does."""
    return hashlib.sha256(f"{source.location.partition(':')[0]} {source.path} {source.stamp}".encode()).hexdigest()[:24]
