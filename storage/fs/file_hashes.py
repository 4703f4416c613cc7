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

_VERSION_DIGITS = 24


class _CachedFacts(Record):
    known: dict[str, str]


@dataclass(frozen=True)
class FileCache:
    """A cache of one fact about each input file, such as its hash.

    All facts lie in one record, since a record for each file would take a request for each.
    """

    folder: Store
    name: str

    def recall(self) -> dict[str, str]:
        """Return the cached facts by each file's `version_of`. A damaged cache counts as empty."""
        with suppress(FileNotFoundError, DamageError):
            return read_record(self.folder, self.name, TypeAdapter(_CachedFacts)).known
        return {}

    def replace(self, sources: Sequence[Source], facts: Sequence[str], known: Mapping[str, str]) -> None:
        """Cache a fact for each of these files, and forget all others.

        A fact is a text worked out from a file's content, such as its hash. A file without a `stamp` is skipped, since
        a change to it would not show. Nothing is written if the result equals `known`, which `recall` gave.
        """
        found = {version_of(source): fact for source, fact in zip(sources, facts, strict=True) if source.stamp}
        if found != known:
            self.folder.write(self.name, pack_record(_CachedFacts(known=found)))

    def hashes(self, sources: Sequence[Source]) -> list[str]:
        """Return the SHA-256 of each file, and update the cache."""
        known = self.recall()
        found = hashes_of(sources, known)
        self.replace(sources, found, known)
        return found


def hashes_of(sources: Sequence[Source], known: Mapping[str, str]) -> list[str]:
    """Return the SHA-256 of each file. Those whose `version_of` is a key of `known` are not read again."""
    versions = list(map(version_of, sources))
    unknown = [source for source, version in zip(sources, versions, strict=True) if version not in known]
    are_local = all(is_local(source.location) for source in unknown)
    fresh = map(hash_source, unknown) if are_local else overlapped(hash_source, unknown, MOST_REQUESTS)
    return [known.get(version) or next(fresh) for version in versions]


def version_of(source: Source) -> str:
    """Return a cache key that changes whenever the file does."""
    protocol = source.location.partition(":")[0]
    return hashlib.sha256(f"{protocol} {source.path} {source.stamp}".encode()).hexdigest()[:_VERSION_DIGITS]
