"""Copies of a remote store's rows and prepared data on a worker's own disk, named by hash and kept within a bound."""

import hashlib
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from shardfit.configs.compute import ComputeConfig
from shardfit.storage.fs.blocks import Block, read_verified
from shardfit.storage.fs.store import Store, whole_file

_SUFFIX = ".chunk"


@dataclass(frozen=True)
class ChunkCache:
    """A folder of cached blocks. A machine's workers share it without a lock, so any file may vanish."""

    folder: Path
    most_bytes: int

    def read(self, store: Store, block: Block) -> bytes:
        """Read a block from the cache, or else from the store, and cache it."""
        # A stored index gave the hash, so it is not trusted as a path.
        path = self.folder / f"{bytes.fromhex(block.sha256).hex()}{_SUFFIX}"
        with suppress(OSError):
            content = path.read_bytes()
            if hashlib.sha256(content).hexdigest() == block.sha256:
                os.utime(path)
                return content
        content = read_verified(store, block)
        if len(content) <= self.most_bytes:
            try:
                self._keep(path, content)
            except OSError as error:
                logging.getLogger(__name__).warning("Nothing is cached in %s: %s. Set compute.cache_dir.", path, error)
        return content

    def _keep(self, path: Path, content: bytes) -> None:
        """Cache a block, after evicting the least recently read ones and the drafts of killed workers."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        files = {}
        for each in self.folder.glob(f"*{_SUFFIX}*"):
            with suppress(FileNotFoundError):
                files[each] = each.stat()
        total = len(content)
        for each in sorted(files, key=lambda file: files[file].st_mtime_ns, reverse=True):
            total += files[each].st_size
            if total > self.most_bytes:
                each.unlink(missing_ok=True)
        with whole_file(path, durable=False) as draft:
            draft.touch(0o600)
            draft.write_bytes(content)


_current: ContextVar[ChunkCache | None] = ContextVar("cache", default=None)


def cache_folder(compute: ComputeConfig) -> Path:
    """Return compute.cache_dir, or else shardfit's folder in the user's cache."""
    folder = compute.cache_dir or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "shardfit")
    # Unlike Path.expanduser, this does not raise for a container's user who has no home.
    return Path(os.path.expanduser(folder)).absolute()  # noqa: PTH111


@contextmanager
def caching_chunks(compute: ComputeConfig) -> Iterator[None]:
    """Make `read_chunk` use the cache that `compute` describes, within this context."""
    token = _current.set(ChunkCache(cache_folder(compute), int(compute.cache_gb * 1e9)))
    try:
        yield
    finally:
        _current.reset(token)


def read_chunk(store: Store, block: Block) -> bytes:
    """Read a block, through the cache if one is active and the store is remote."""
    cache = _current.get()
    return cache.read(store, block) if cache and not store.is_local else read_verified(store, block)
