"""Finding and hashing the files of a task of type torch, of which there may be very many."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from pydantic import TypeAdapter

from shardfit.configs.schema import Config
from shardfit.core.errors import DamageError
from shardfit.core.locations import anchored, is_local, redacted
from shardfit.core.overlap import MOST_REQUESTS, overlapped
from shardfit.core.records import Record
from shardfit.learning.runtime.factory_files import is_cached
from shardfit.learning.runtime.own_files import native_files
from shardfit.learning.runtime.trees import leaves_of
from shardfit.storage.fs.blocks import pack_record, read_record
from shardfit.storage.fs.sources import Source, find_sources, hash_source
from shardfit.storage.fs.store import Store

DEPENDS = "depends"
_NOTE = "files.json"


class StoredFile(Record):
    """Its `name` starts at the config's folder if it lies there, so that a project may move."""

    name: str
    sha256: str

    @property
    def path(self) -> PurePosixPath:
        return PurePosixPath(self.name)


class _Hashes(Record):
    known: dict[str, str]


@dataclass(frozen=True)
class ItemFiles:
    """The sources of each split that is set, and of `depends`, by name."""

    config: Config
    sources: Mapping[str, Mapping[str, Source]]

    @classmethod
    def find(cls, config: Config) -> "ItemFiles":
        ((task, settings),), root = config.tasks.items(), config.model.import_path or ""

        def found(split: str, urls: Sequence[str]) -> dict[str, Source]:
            return {name_of(each, root): each for each in find_sources(urls, f"tasks.{task}.{split}", any_file=True)}

        splits = {split: found(split, urls) for split, urls in settings.files().items()}
        data = {each.path for sources in splits.values() for each in sources.values()}
        named = _files_named_in(settings.options, root, data)
        return cls(config, splits | {DEPENDS: found(DEPENDS, (*settings.depends, *named))})

    @cached_property
    def hashed(self) -> dict[str, tuple[StoredFile, ...]]:
        """One note remembers all the hashes, since a note for each file would take a request for each."""
        known, found = self._remembered(), dict[str, str]()
        hashed = {}
        for split, sources in self.sources.items():
            hashes = list(hashes_of(list(sources.values()), known))
            hashed[split] = tuple(
                StoredFile(name=name, sha256=each) for name, each in zip(sources, hashes, strict=True)
            )
            found |= {_key(source): each for source, each in zip(sources.values(), hashes, strict=True) if source.stamp}
        if found != known:
            self._memory.write(_NOTE, pack_record(_Hashes(known=found)))
        return hashed

    @cached_property
    def by_name(self) -> dict[str, Source]:
        return {name: each for sources in self.sources.values() for name, each in sources.items()}

    def described(self, *splits: str) -> dict[str, list[list[str]]]:
        return {split: [[each.name, each.sha256] for each in self.hashed.get(split, ())] for split in splits}

    def still_as(self, wanted: Sequence[StoredFile]) -> dict[str, Source]:
        """Those of these files that are here with that content."""
        sources = self.by_name
        present = [each for each in wanted if each.name in sources]
        hashes = hashes_of([sources[each.name] for each in present], self._remembered())
        return {each.name: sources[each.name] for each, now in zip(present, hashes, strict=True) if now == each.sha256}

    @property
    def _memory(self) -> Store:
        return Store(self.config.store) / self.config.name / "hashes"

    def _remembered(self) -> dict[str, str]:
        with suppress(FileNotFoundError, DamageError):
            return read_record(self._memory, _NOTE, TypeAdapter(_Hashes)).known
        return {}


def hashes_of(sources: Sequence[Source], known: Mapping[str, str]) -> Iterator[str]:
    keys = list(map(_key, sources))
    unknown = [source for source, key in zip(sources, keys, strict=True) if key not in known]
    is_near = all(is_local(source.location) for source in unknown)
    fresh = map(hash_source, unknown) if is_near else overlapped(hash_source, unknown, MOST_REQUESTS)
    return (known.get(key) or next(fresh) for key in keys)


def name_of(source: Source, root: str) -> str:
    return source.path.removeprefix(f"{root}/") if is_local(source.location) else redacted(str(source))


def _key(source: Source) -> str:
    return hashlib.sha256(f"{source.location.partition(':')[0]} {source.path} {source.stamp}".encode()).hexdigest()[:24]


def _files_named_in(options: Mapping[str, Any], root: str, data: set[str]) -> list[str]:
    """With a pretrained model's folder, and of any other folder the files that Python does not see being read."""
    texts = [leaf for _, leaf in leaves_of(options) if isinstance(leaf, str) and is_local(leaf)]
    paths = [path for text in texts if (path := anchored(text, Path(root))) != root]
    # Unlike a Path's methods, these take any text.
    whole = [path for path in paths if os.path.isfile(path) or os.path.isfile(f"{path}/config.json")]  # noqa: PTH113
    folders = (Path(path) for path in filter(os.path.isdir, paths) if path not in whole)
    folders = (each for each in folders if not is_cached(each, Path(root)))
    return [*whole, *(str(file) for folder in folders for file in native_files(folder) if str(file) not in data)]
