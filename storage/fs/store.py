"""A folder on any fsspec filesystem, in which a file appears whole or not at all."""

import errno
import hashlib
import os
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

from shardfit.core.errors import InputError, RequestError, ShardfitError
from shardfit.core.locations import redacted
from shardfit.core.overlap import MOST_REQUESTS, overlapped
from shardfit.storage.fs.filesystems import FIRST_PATIENCE_SECONDS, Answer, open_filesystem, with_retries

PROBE = ".probe-"
DRAFT = ".draft"

_HASHED_BYTES = 8 << 20
# Elsewhere fsspec makes an exclusive write of a look and a write. That passes any probe, and loses a race.
_ATOMIC_PROTOCOLS = {"file", "memory", "s3", "gs", "abfs"}
_proven_exclusive: set[str] = set()
_memory_lock = threading.Lock()


@dataclass(frozen=True, repr=False)
class Store:
    """A folder on any filesystem. It holds only its URL, so it can be sent to other processes."""

    url: str

    def __repr__(self) -> str:
        return redacted(self.url)

    def __truediv__(self, name: str) -> "Store":
        return Store(f"{self.url.rstrip('/')}/{name}")

    @property
    def is_local(self) -> bool:
        return isinstance(open_filesystem(self.url)[0], LocalFileSystem)

    @property
    def local_path(self) -> Path | None:
        """The folder's path on this machine, or None if it is on another filesystem."""
        return Path(open_filesystem(self.url)[1]) if self.is_local else None

    def exists(self, name: str) -> bool:
        """Say whether the folder has a file of this name."""
        # fsspec's `isfile` and `find` take a request that failed for a file that is absent.
        with suppress(FileNotFoundError):
            return bool(
                self._request("look up", name, lambda filesystem, path: filesystem.info(path))["type"] == "file"
            )
        return False

    def read(self, name: str) -> bytes:
        """Read a whole file, or raise FileNotFoundError."""
        return bytes(self._request("read", name, lambda filesystem, path: filesystem.cat_file(path)))

    def read_start(self, name: str, count: int) -> bytes:
        """Read the first `count` bytes of a file."""
        return bytes(
            self._request("read", name, lambda filesystem, path: filesystem.cat_file(path, start=0, end=count))
        )

    def sha256(self, name: str) -> str:
        """Compute a file's hash, in little memory."""

        def hashed(filesystem: AbstractFileSystem, path: str) -> str:
            """Compute the file's SHA-256, a piece at a time."""
            sha256 = hashlib.sha256()
            with filesystem.open(path, "rb", cache_type="none") as file:
                while part := file.read(_HASHED_BYTES):
                    sha256.update(part)
            return sha256.hexdigest()

        return self._request("read", name, hashed)

    def names(self) -> list[str]:
        """List the files directly in this folder, sorted."""
        return [name for name, info in self._listing().items() if info["type"] != "directory"]

    def folders(self) -> list[str]:
        """List the folders directly in this folder, sorted."""
        return [name for name, info in self._listing().items() if info["type"] == "directory"]

    def age(self, name: str) -> float:
        """Return the seconds since a file was written, or 0 if it is gone or the filesystem does not tell."""

        def seconds(filesystem: AbstractFileSystem, path: str) -> float:
            """Return the seconds since the file was modified, or 0 if that is not known."""
            with suppress(FileNotFoundError, NotImplementedError):
                return float(time.time() - filesystem.modified(path).timestamp())
            return 0.0

        return self._request("look up", name, seconds)

    def drafts(self) -> list[str]:
        """List the files, at any depth, of writes that are under way or were killed. Only a local folder has any."""
        root = self.local_path
        if root is None:
            return []
        paths = (Path(folder, name) for folder, _, names in os.walk(root) for name in names if name.endswith(DRAFT))
        return [str(path.relative_to(root)) for path in paths]

    def write(self, name: str, content: bytes, *, durable: bool = True) -> None:
        """Write or replace a file atomically. Unless `durable`, it may not survive a power cut."""
        self._put(name, content, exclusive=False, durable=durable)

    def upload(self, name: str, file: IO[bytes]) -> None:
        """Write a large file in little memory. A local one gets the read and write permissions of its folder.

        On another filesystem a failure may leave a part of it, so check its hash before you rely on it.
        """

        def copy(filesystem: AbstractFileSystem, path: str) -> None:
            """Copy the open file to the path from its start, so that a retry sends all of it."""
            file.seek(0)
            if isinstance(filesystem, LocalFileSystem):
                with whole_file(Path(path)) as draft, draft.open("wb") as target:
                    draft.chmod(draft.parent.stat().st_mode & 0o666)
                    shutil.copyfileobj(file, target)
            else:
                with filesystem.open(path, "wb", block_size=_HASHED_BYTES) as target:
                    shutil.copyfileobj(file, target)

        self._request("write", name, copy)

    def create(self, name: str, content: bytes) -> None:
        """Write a new file. Of writers with different contents one wins, and the others get FileExistsError."""
        self._require_atomic("store")
        self._put(name, content, exclusive=True)

    def delete(self, names: Iterable[str]) -> None:
        """Delete those of the files that are there, in any order."""

        def delete_one(name: str) -> None:
            """Delete a file, unless it is gone already."""
            with suppress(FileNotFoundError):
                # `rm` would read brackets in the store's path as a glob.
                self._request("delete", name, lambda filesystem, path: filesystem.rm_file(path))

        wanted = list(names)
        if len(wanted) > 1 and not self.is_local:
            list(overlapped(delete_one, wanted, MOST_REQUESTS))
            return
        for name in wanted:
            delete_one(name)

    def delete_all(self) -> None:
        """Delete this folder with all that is in it, if it is there."""
        if self.is_local:
            with suppress(FileNotFoundError):
                self._request("delete", "", lambda _, path: shutil.rmtree(path))
            return
        for name in self.folders():
            (self / name).delete_all()
        self.delete(self.names())

    def check_writable(self, key: str = "store", *, exclusive: bool = True) -> None:
        """Raise InputError unless a probe file can be written. `key` names the setting, for messages.

        With `exclusive`, the first check in a process also proves that the store refuses a second writer.
        """
        if exclusive:
            self._require_atomic(key)
        probe = f"{PROBE}{uuid.uuid4().hex}"
        wants_proof = exclusive and self.url not in _proven_exclusive
        try:
            self._put(probe, b"first", exclusive=exclusive, patience=FIRST_PATIENCE_SECONDS)
            if wants_proof:
                with suppress(FileExistsError):
                    self.create(probe, b"second")
            first_write_won = not wants_proof or self.read(probe) == b"first"
            self.delete([probe])
        except RequestError as error:
            raise InputError(
                f"{key}: cannot write to {self}: {error.reason}. Set it to a folder or URL that you can write to, "
                "and put any credentials in the environment."
            ) from None
        if not first_write_won:
            raise InputError(
                f"{key}: {self} let a second writer replace a file that it had to refuse, so two runs could corrupt "
                "each other there. Use a store that honours exclusive writes, which S3 calls If-None-Match."
            )
        if exclusive:
            _proven_exclusive.add(self.url)

    def _require_atomic(self, key: str) -> None:
        """Raise InputError if the filesystem has no atomic way to create a file."""
        # A subclass counts as its base, and a wrapper, which may cache, does not count as what it wraps.
        filesystem, _ = open_filesystem(self.url)
        protocols = set[str]()
        for base in type(filesystem).__mro__:
            named = vars(base).get("protocol", ())
            protocols.update([named] if isinstance(named, str) else named)
        if protocols.isdisjoint(_ATOMIC_PROTOCOLS):
            raise InputError(
                f"{key}: {self} is on a filesystem where two writers can both create one file, so two runs could "
                "corrupt each other there. Use a local folder, S3, GCS or Azure. Input files may stay where they are."
            )

    def _listing(self) -> dict[str, dict[str, Any]]:
        """Return the details of each file and folder in this one, by name. A missing folder is empty."""

        def list_folder(filesystem: AbstractFileSystem, path: str) -> dict[str, dict[str, Any]]:
            """Return the details of what the folder holds, sorted, by name within it."""
            found = {each["name"].rstrip("/"): each for each in filesystem.ls(path.rstrip("/"), detail=True)}
            # S3's console makes a folder by an empty file of the folder's own name.
            return {name.rpartition("/")[2]: found[name] for name in sorted(found) if name != path.rstrip("/")}

        with suppress(FileNotFoundError):
            return self._request("list", "", list_folder)
        return {}

    def _put(
        self, name: str, content: bytes, *, exclusive: bool, durable: bool = True, patience: float | None = None
    ) -> None:
        """Write a file atomically. With `exclusive`, raise FileExistsError if it is there."""

        def put(filesystem: AbstractFileSystem, path: str) -> None:
            """Write the content to the path. An error about a folder or a bucket becomes a PermissionError."""
            try:
                if isinstance(filesystem, LocalFileSystem):
                    with whole_file(Path(path), exclusive=exclusive, durable=durable) as draft:
                        draft.write_bytes(content)
                else:
                    _upload(filesystem, path, content, exclusive)
            except (FileNotFoundError, FileExistsError, NotADirectoryError) as error:
                if exclusive and isinstance(error, FileExistsError) and self.exists(name):
                    raise
                # These speak of the bucket or a folder, and callers would take them for news of the file.
                raise PermissionError(str(error)) from None

        self._request("write", name, put, patience)

    def _request(
        self, verb: str, name: str, request: Callable[[AbstractFileSystem, str], Answer], patience: float | None = None
    ) -> Answer:
        """Make a request on a file, with retries.

        FileNotFoundError and FileExistsError pass through, and all else becomes a StoreError without credentials.
        """
        filesystem, root = open_filesystem(self.url)
        try:
            return with_retries(self.url, lambda: request(filesystem, f"{root.rstrip('/')}/{name}"), patience)
        except (FileNotFoundError, NotADirectoryError):
            raise FileNotFoundError(str(self / name)) from None
        except (FileExistsError, ShardfitError, MemoryError):
            raise
        except Exception as error:  # noqa: BLE001  Each filesystem library has exceptions of its own.
            reason = redacted(str(error) or repr(error), self.url).rstrip(".")
            is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
            fix = "The disk is full. Free some space" if is_full else "Fix that"
            raise RequestError(f"{verb} {self / name}", reason, fix) from None


def _upload(filesystem: AbstractFileSystem, path: str, content: bytes, exclusive: bool) -> None:
    """Write a file to a filesystem that is not local. With `exclusive`, raise FileExistsError if another won."""
    if not filesystem.async_impl:
        # Object stores have no folders, and would make a bucket out of a typing error.
        filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
    try:
        needs_lock = exclusive and isinstance(filesystem, MemoryFileSystem)
        with _memory_lock if needs_lock else nullcontext():
            filesystem.pipe_file(path, content, mode="create" if exclusive else "overwrite")
    except OSError as error:
        # Servers word a refusal differently, and a write whose answer was lost is refused when it is sent again.
        if not exclusive or isinstance(error, PermissionError) or not filesystem.exists(path):
            raise
        if filesystem.cat_file(path) != content:
            raise FileExistsError(path.rpartition("/")[2]) from None


@contextmanager
def whole_file(path: Path, *, exclusive: bool = False, durable: bool = True) -> Iterator[Path]:
    """Yield a draft to write, which becomes `path` once it is complete and, if `durable`, on disk.

    fsspec's local writes are neither atomic nor exclusive.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}{DRAFT}")
    try:
        yield draft
        if durable:
            _flush(draft)
        if exclusive:
            _link(draft, path)
        else:
            draft.replace(path)
        if durable:
            _flush(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def _link(draft: Path, path: Path) -> None:
    """Give the draft its name by a hard link, which fails if that name is taken."""
    try:
        os.link(draft, path)
    except OSError:
        # NFS sends a request again if its answer was lost, and then reports the first one's link as a rival's.
        if draft.stat().st_nlink == 1 and not (path.exists() and path.samefile(draft)):
            raise


def _flush(path: Path) -> None:
    """Force a file or a folder onto the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
