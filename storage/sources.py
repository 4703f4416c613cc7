"""From paths, URLs and globs to the files behind them, and to hashes of their content."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from glob import has_magic
from pathlib import PurePosixPath
from typing import IO, Any

from fsspec import AbstractFileSystem

from shardfit.configs.errors import InputError
from shardfit.configs.locations import redacted
from shardfit.storage.store import Store, open_filesystem

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz"}

# What filesystems call the facts that change when a file does. `created` is the local ctime, which
# moves even when a copy keeps the size and the modification time.
_CHANGE_MARKS = ("mtime", "created", "ino", "ETag", "etag", "LastModified", "last_modified", "generation")


@dataclass(frozen=True, repr=False)
class Source:
    """One input file. `location` is the URL or glob that led to it, and opens its filesystem."""

    location: str
    path: str
    # Empty where the filesystem does not tell when a file changed.
    stamp: str

    def __repr__(self) -> str:
        filesystem = self._filesystem
        return self.path if "file" in filesystem.protocol else redacted(filesystem.unstrip_protocol(self.path))

    @property
    def _filesystem(self) -> AbstractFileSystem:
        return open_filesystem(self.location)[0]

    @contextmanager
    def open(self, *, unpack: bool = True) -> Iterator[IO[bytes]]:
        if _suffix(self.path) in (".zip", ".tar", ".xlsx", ".xls"):
            raise InputError(f"{self} is an archive or a workbook. Unpack it or save it as CSV, and name that file.")
        compression = compression_of(self.path) if unpack else None
        with self._filesystem.open(self.path, "rb", compression=compression) as file:
            yield file

    def check_unchanged(self) -> None:
        if _stamp(self._filesystem.info(self.path)) != self.stamp:
            raise InputError(f"{self} changed while it was being read. Run again once it is fully written.")


def compression_of(path: str) -> str | None:
    return COMPRESSIONS.get(_suffix(path))


def format_suffix(path: str) -> str:
    """The file's extension, looking past one for compression."""
    return _suffix(str(PurePosixPath(path.partition("?")[0]).with_suffix("")) if compression_of(path) else path)


def _suffix(path: str) -> str:
    return PurePosixPath(path.partition("?")[0]).suffix.lower()


def find_sources(locations: Iterable[str], key: str) -> list[Source]:
    """The files in the order given, and each glob's matches sorted. `key` names the setting, for messages."""
    return [source for location in locations for source in _expand(location, key)]


def content_hash(source: Source, memory: Store) -> str:
    """The file's SHA-256, remembered in `memory` so that an unchanged file is not read again."""
    # One note per file, however often it changes.
    name = hashlib.sha256(str(source).encode()).hexdigest()
    known, _, stamp = (memory.read(name).decode() if memory.exists(name) else "").partition(" ")
    if source.stamp and stamp == source.stamp:
        return known
    sha256 = hashlib.sha256()
    try:
        with source.open(unpack=False) as file:
            while block := file.read(1 << 22):
                sha256.update(block)
    except OSError as error:
        raise InputError(redacted(f"Cannot read {source}: {error}. Check that you have access to it.")) from error
    source.check_unchanged()
    if source.stamp:
        memory.write(name, f"{sha256.hexdigest()} {source.stamp}".encode())
    return sha256.hexdigest()


def _expand(location: str, key: str) -> list[Source]:
    filesystem, path = open_filesystem(location)
    try:
        # A file whose name merely looks like a glob wins.
        is_glob = has_magic(path) and not filesystem.exists(path)
        found = filesystem.glob(path, detail=True) if is_glob else {path: filesystem.info(path)}
        # Listings describe a link itself, and a link does not change when its file does.
        found = {name: filesystem.info(name) if info.get("islink") else info for name, info in found.items()}
    except FileNotFoundError as error:
        raise InputError(
            f"{key}: {redacted(location)} does not exist. Check the path; in a config, a relative one "
            "starts at the config file."
        ) from error
    except Exception as error:  # Each filesystem library has exceptions of its own.
        raise InputError(
            redacted(f"{key}: cannot reach {location}: {error}. Check the address and your access to it.")
        ) from error
    files = sorted(name for name, info in found.items() if info["type"] != "directory")
    if not files:
        problem = "matches no file. Check the pattern" if is_glob else "is a folder. Add a glob such as /*.parquet"
        raise InputError(f"{key}: {redacted(location)} {problem}.")
    return [Source(location, name, _stamp(found[name])) for name in files]


def _stamp(info: dict[str, Any]) -> str:
    marks = {mark: str(info[mark]) for mark in _CHANGE_MARKS if info.get(mark) is not None}
    return json.dumps([info["size"], marks]) if marks else ""
