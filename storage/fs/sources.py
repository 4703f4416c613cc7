"""From paths, URLs and globs to the files behind them, and to hashes of their content."""

import hashlib
import json
import posixpath
import re
import shutil
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from glob import escape, has_magic
from pathlib import Path, PurePosixPath
from typing import IO, Any

from fsspec import AbstractFileSystem
from fsspec.compression import compr
from fsspec.spec import AbstractBufferedFile
from fsspec.utils import glob_translate

from shardfit.core.cancellation import stop_if_cancelled
from shardfit.core.errors import InputError, ShardfitError
from shardfit.core.locations import is_redacted, redacted
from shardfit.storage.fs.bounded import Unpacked
from shardfit.storage.fs.filesystems import FIRST_PATIENCE_SECONDS, Answer, open_filesystem, with_retries
from shardfit.storage.fs.folders import is_hidden, is_side_file

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz"}

# What filesystems call the facts that change when a file does. `created` is the local ctime, which
# moves even when a copy keeps the size and the modification time.
_CHANGE_FIELDS = ("mtime", "created", "ino", "etag", "LastModified", "last_modified", "generation")
_LEADING_UNDERSCORES = re.compile(r"/_+(?=[^/]+\.\w+$)")
_HASHED_BYTES = 4 << 20
_NAME_THE_TABLE = "Its files hold deleted rows too, so name the table's folder, and nothing beside it."


@dataclass(frozen=True, repr=False)
class Source:
    """One input file. `location` is the URL or glob that led to it, and opens its filesystem."""

    location: str
    path: str
    # Empty where the filesystem does not tell when a file changed.
    stamp: str
    size: int

    def __repr__(self) -> str:
        """Show the file's path, or its URL without credentials."""
        filesystem = self._filesystem
        return self.path if "file" in filesystem.protocol else redacted(filesystem.unstrip_protocol(self.path))

    @property
    def _filesystem(self) -> AbstractFileSystem:
        return open_filesystem(self.location)[0]

    @contextmanager
    def open(self, *, unpack: bool = True) -> Iterator[IO[bytes]]:
        """Open the file as bytes, decompressed if `unpack`. Raise InputError if it changes meanwhile."""
        if unpack and (_suffix(self.path) in (".zip", ".tar", ".tgz", ".7z") or format_suffix(self.path) == ".tar"):
            raise InputError(f"{self} is an archive. Unpack it, and name the files in it.")
        if unpack and _suffix(self.path) in (".xlsb", ".numbers"):
            raise InputError(f"{self} is a kind of workbook that cannot be read. Save it as .xlsx or CSV.")
        # gcsfs's default cache reads ahead by a way of its own, which would bypass `_fetch_unchanged`.
        options = {"cache_type": "readahead"} if "gcs" in self._filesystem.protocol else {}
        with self._request(lambda: self._filesystem.open(self.path, "rb", **options)) as raw:
            self.check_unchanged()
            if isinstance(raw, AbstractBufferedFile):
                fetch = raw.cache.fetcher

                def fetch_with_retries(start: int, end: int) -> bytes:
                    """Fetch a range of the remote file, with retries, and check that the file has not changed."""
                    return self._request(lambda: self._fetch_unchanged(lambda: fetch(start, end)))

                raw.cache.fetcher = fetch_with_retries
            compression = compression_of(self.path) if unpack else None
            with compr[compression](raw, mode="rb") as file:
                yield Unpacked(file, str(self), raw).buffered() if compression else file
            if not isinstance(raw, AbstractBufferedFile):
                # A file on a disk may have been overwritten in place.
                self.check_unchanged()

    def check_unchanged(self) -> None:
        """Raise InputError if the file has changed since it was listed."""
        if _stamp(self._request(lambda: self._filesystem.info(self.path))) != self.stamp:
            raise InputError(f"{self} changed while it was being read. Run again once it is fully written.")

    def _fetch_unchanged(self, fetch: Callable[[], bytes]) -> bytes:
        """Call `fetch` for a range of the file's bytes, and raise InputError if it has changed since its listing."""
        try:
            content = fetch()
        except OSError:
            self.check_unchanged()
            raise
        # Only an open file on S3 keeps to the version that it found.
        if self.stamp and "s3" not in self._filesystem.protocol:
            self.check_unchanged()
        return content

    def _request(self, request: Callable[[], Answer]) -> Answer:
        """Make a request with retries, and turn its failure into an InputError without credentials."""
        try:
            return with_retries(self.location, request)
        except FileNotFoundError:
            raise InputError(
                f"{self} does not exist on {socket.gethostname()}. Workers read the input themselves, so keep it "
                "where each of them finds it until the run ends."
            ) from None
        except ShardfitError:
            raise
        except Exception as error:  # noqa: BLE001  Each filesystem library has exceptions of its own.
            message = f"Cannot read {self}: {error}. Check that you have access to it."
            raise InputError(redacted(message, self.location)) from None


def safe_relative_path(path: str) -> Path:
    """Turn a remote file's path into a relative one that cannot lead out of its folder."""
    return Path(*(part for part in PurePosixPath(path.partition("?")[0]).parts if part.strip("./")))


def download(source: Source, path: Path) -> None:
    """Copy a file to a local path, and check that it has not changed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with source.open(unpack=False) as file, path.open("wb") as copy:
        shutil.copyfileobj(file, copy)
    source.check_unchanged()


def download_unchecked(source: Source, path: Path) -> None:
    """Copy a file in as few requests as possible. It may have changed, so check the hash of the copy."""
    source._request(lambda: source._filesystem.get_file(source.path, str(path)))


def compression_of(path: str) -> str | None:
    """Name the compression that a path's extension stands for, if any."""
    return COMPRESSIONS.get(_suffix(path))


def format_suffix(path: str) -> str:
    """Return the file's extension, looking past one for compression."""
    if compression_of(path):
        return _suffix(path.partition("?")[0].rpartition(".")[0])
    return _suffix(path)


def _suffix(path: str) -> str:
    """Return a path's last extension in lower case, ignoring a URL's query."""
    # pathlib takes ten times as long, which shows with thousands of files.
    return posixpath.splitext(path.partition("?")[0].rstrip("/"))[1].lower()


def find_sources(locations: Iterable[str], key: str, *, any_file: bool = False) -> list[Source]:
    """List the files in the order given, with those of each folder or glob sorted.

    `key` names the setting, for messages. Names that start with an underscore, such as _SUCCESS, are skipped as hidden.
    With `any_file`, those that have an extension, such as _DSC0001.jpg, are kept.
    """
    return [source for location in locations for source in _expand(location, key, any_file)]


def hash_source(source: Source) -> str:
    """Compute the SHA-256 of a file as it is stored."""
    sha256 = hashlib.sha256()
    with source.open(unpack=False) as file:
        while block := file.read(_HASHED_BYTES):
            stop_if_cancelled()
            sha256.update(block)
    source.check_unchanged()
    return sha256.hexdigest()


def _expand(location: str, key: str, any_file: bool) -> list[Source]:
    """List the data files that one path, folder or glob stands for.

    `key` names the setting, for messages. With `any_file`, a file name that starts with an underscore and has an
    extension does not count as hidden. A glob of Parquet files within a Delta table is refused.
    """
    # A tuned config or a prefect.yaml may have one, and a server may answer it with other rows.
    if is_redacted(location):
        raise InputError(f"{key} is {redacted(location)}, where *** hides a part that may be secret. Write it in full.")
    filesystem, path = open_filesystem(location)

    try:
        is_folder, found = with_retries(location, lambda: _look_up(filesystem, path), FIRST_PATIENCE_SECONDS)
    except FileNotFoundError:
        raise InputError(
            f"{key}: {redacted(location)} does not exist. Check the path; in a config, a relative one "
            "starts at the config file."
        ) from None
    except Exception as error:  # noqa: BLE001  Each filesystem library has exceptions of its own.
        raise InputError(
            redacted(f"{key}: cannot reach {location}: {error}. Check the address and your access to it.", location)
        ) from None
    if is_folder:
        _check_folder(f"{key}: {redacted(location)}", path.rstrip("/"), found)
    elif has_magic(path) and any(name.endswith(".parquet") for name in found):
        folder = _folder_before_wildcards(location)
        if is_delta_table(folder):
            raise InputError(f"{key}: {redacted(location)} lies in a Delta table. {_NAME_THE_TABLE}")

    def is_data(name: str) -> bool:
        """Say whether a listed name is a data file, and no folder, hidden file, README or backup."""
        if found[name]["type"] == "directory":
            return False
        if is_folder and (is_side_file(name) or name.endswith("/")):
            return False
        shown = _LEADING_UNDERSCORES.sub("/", name) if any_file else name
        return not is_hidden(shown, path)

    files = sorted(filter(is_data, found))
    if not files:
        problem = "is a folder with no data file. Add some" if is_folder else "matches no file. Check the pattern"
        raise InputError(f"{key}: {redacted(location)} {problem}.")
    return [Source(location, name, _stamp(found[name]), found[name]["size"] or 0) for name in files]


def _look_up(filesystem: AbstractFileSystem, path: str) -> tuple[bool, dict[str, Any]]:
    """Return whether the path is a folder, and the details of all that it stands for, by name."""
    is_folder = False
    # A file whose name merely looks like a glob wins.
    if has_magic(path) and not filesystem.exists(path):
        found = _glob(filesystem, _with_literal_folders(filesystem, path))
    else:
        found = {path: filesystem.info(path)}
        is_folder = found[path]["type"] == "directory"
    if is_folder:
        found = dict(filesystem.find(path, detail=True))
    # Listings describe a link itself, and a link does not change when its file does.
    return is_folder, {name: filesystem.info(name) if info.get("islink") else info for name, info in found.items()}


def _folder_before_wildcards(pattern: str) -> str:
    """Return the deepest folder of a glob whose path has no wildcard."""
    return re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]


def is_delta_table(location: str) -> bool:
    """Say whether the location is the folder of a Delta table."""
    filesystem, path = open_filesystem(location)
    log = f"{path.rstrip('/')}/_delta_log"
    try:
        return not has_magic(path) and bool(
            with_retries(location, lambda: filesystem.isdir(log), FIRST_PATIENCE_SECONDS)
        )
    except Exception as error:  # noqa: BLE001  Each filesystem library has exceptions of its own.
        raise InputError(redacted(f"Cannot reach {location}: {error}. Check your access to it.", location)) from None


def _check_folder(origin: str, path: str, found: dict[str, Any]) -> None:
    """Refuse a folder whose listing would give wrong rows: one with a Delta table, or a link to a folder."""
    for name, info in found.items():
        if "/_delta_log/" in name.removeprefix(path):
            raise InputError(f"{origin} is a Delta table, or holds one. {_NAME_THE_TABLE}")
        # A listing does not follow it, which would lose its rows.
        if info["type"] == "directory" and info.get("islink") and not is_hidden(name, path):
            raise InputError(f"{origin} holds {name}, a link to another folder. List the folders one by one.")


def _with_literal_folders(filesystem: AbstractFileSystem, pattern: str) -> str:
    """Escape the part of a pattern that names an existing folder, such as `data [old]`."""
    for end in reversed([slash.start() for slash in re.finditer("/", pattern)]):
        if "[" in pattern[:end] and filesystem.isdir(pattern[:end]):
            return escape(pattern[:end]) + pattern[end:]
    return pattern


def _glob(filesystem: AbstractFileSystem, pattern: str) -> dict[str, Any]:
    """List the files that match a pattern, with their details.

    On S3, fsspec's own glob takes a folder that it failed to list for an empty one, which would lose its rows.
    """
    if "s3" not in filesystem.protocol:
        return dict(filesystem.glob(pattern, detail=True))
    root = _folder_before_wildcards(pattern)
    if "**" in pattern:
        found = filesystem.find(root, detail=True)
    else:
        found = {root: {"type": "directory"}}
        for _ in range(pattern[len(root) :].count("/")):
            folders = [name for name, info in found.items() if info["type"] == "directory"]
            found = {info["name"]: info for folder in folders for info in filesystem.ls(folder, detail=True)}
    matches = re.compile(glob_translate(pattern)).match
    return {name: info for name, info in found.items() if matches(name)}


def _stamp(info: dict[str, Any]) -> str:
    """Build a text that changes when the file does. It is empty if the filesystem does not tell."""
    # An ETag says it all, and a listing gives the time to another precision than a look at one file does.
    wanted = ("ETag",) if info.get("ETag") else _CHANGE_FIELDS
    found = {mark: info[mark] for mark in wanted if info.get(mark) is not None}
    if "etag" in found:
        # adlfs before 2026.5 quotes it for one file, and not in a listing.
        found["etag"] = found["etag"].strip('"')
    # memory:// lists a time as a number, and gives it as a date for one file.
    marks = {mark: str(each.timestamp() if isinstance(each, datetime) else each) for mark, each in found.items()}
    return json.dumps([info["size"], marks]) if marks else ""
