"""A folder on any fsspec filesystem, in which a file appears whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem

from shardfit.configs.errors import InputError, StoreError
from shardfit.configs.locations import redacted


def open_filesystem(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    """The filesystem behind a URL, and the path on it."""
    try:
        # A cached listing would hide what other processes wrote.
        filesystem, path = fsspec.url_to_fs(url, use_listings_cache=False)
    except (ImportError, ValueError, OSError) as error:
        raise InputError(
            redacted(f"Cannot open {url}: {error}. Check the URL, or install the package for its protocol.")
        ) from error
    return filesystem, path


@dataclass(frozen=True, repr=False)
class Store:
    """It holds only its URL, so it travels between processes."""

    url: str

    def __repr__(self) -> str:
        return redacted(self.url)

    def __truediv__(self, name: str) -> "Store":
        return Store(f"{self.url.rstrip('/')}/{name}")

    def exists(self, name: str) -> bool:
        filesystem, path = self._locate(name)
        return bool(filesystem.isfile(path))

    def read(self, name: str) -> bytes:
        filesystem, path = self._locate(name)
        return bytes(filesystem.cat_file(path))

    def names(self) -> list[str]:
        """The files directly in this folder, sorted."""
        filesystem, root = open_filesystem(self.url)
        return sorted(path.rpartition("/")[2] for path in filesystem.find(root, maxdepth=1))

    def folders(self) -> list[str]:
        """The folders directly in this folder, sorted."""
        filesystem, root = open_filesystem(self.url)
        found = filesystem.ls(root, detail=True) if filesystem.exists(root) else []
        return sorted(each["name"].rstrip("/").rpartition("/")[2] for each in found if each["type"] == "directory")

    def write(self, name: str, content: bytes, *, durable: bool = True) -> None:
        """Unless `durable`, the file may not outlast a power cut."""
        self._put(name, content, exclusive=False, durable=durable)

    def create(self, name: str, content: bytes) -> None:
        """Write a new file. Of several writers one wins, and the others get FileExistsError."""
        self._put(name, content, exclusive=True)

    def delete(self, names: Iterable[str]) -> None:
        for filesystem, path in map(self._locate, names):
            # `rm` would read brackets in the store's path as a glob.
            filesystem.rm_file(path)

    def delete_all(self) -> None:
        """Delete this folder with all that is in it, if it is there."""
        filesystem, root = open_filesystem(self.url)
        if not isinstance(filesystem, LocalFileSystem):
            for path in filesystem.find(root):
                filesystem.rm_file(path)
        elif filesystem.exists(root):
            shutil.rmtree(root)

    def check_writable(self, key: str = "store") -> None:
        probe = f".probe-{uuid.uuid4().hex}"
        try:
            self.create(probe, b"probe")
            self.delete([probe])
        except InputError:
            raise
        except Exception as error:  # Each filesystem library has exceptions of its own.
            raise InputError(
                redacted(
                    f"{key}: cannot write to {self}: {error.__cause__ or error}. "
                    "Set it to a folder or URL that you can write to."
                )
            ) from error

    def _locate(self, name: str) -> tuple[fsspec.AbstractFileSystem, str]:
        filesystem, root = open_filesystem(self.url)
        return filesystem, f"{root.rstrip('/')}/{name}"

    def _put(self, name: str, content: bytes, *, exclusive: bool, durable: bool = True) -> None:
        filesystem, path = self._locate(name)
        try:
            if isinstance(filesystem, LocalFileSystem):
                with whole_file(Path(path), exclusive=exclusive, durable=durable) as draft:
                    draft.write_bytes(content)
            else:
                filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
                filesystem.pipe_file(path, content, mode="create" if exclusive else "overwrite")
        except OSError as error:
            if exclusive and isinstance(error, FileExistsError) and self.exists(name):
                raise
            raise StoreError(
                redacted(f"Cannot write {name} to {self}: {error}. Mend that, and the same command goes on.")
            ) from error


@contextmanager
def whole_file(path: Path, *, exclusive: bool = False, durable: bool = True) -> Iterator[Path]:
    """Yield a draft to write, which becomes `path` once it is complete and, if `durable`, on disk.

    fsspec's local writes are neither atomic nor exclusive.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.draft")
    try:
        yield draft
        if durable:
            _flush(draft)
        (os.link if exclusive else os.replace)(draft, path)
        if durable:
            _flush(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
