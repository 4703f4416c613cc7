"""Copies of remote files that one process fetches ahead of their use, and drops afterwards."""

import atexit
import fcntl
import hashlib
import os
import shutil
import uuid
import weakref
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache
from pathlib import Path

from shardfit.core.cancellation import stop_if_cancelled
from shardfit.core.errors import InputError, StoreError
from shardfit.storage.fs.sources import Source, download_unchecked
from shardfit.storage.fs.store import whole_file

_DOWNLOADS_AT_ONCE = 4
_POLL_SECONDS = 0.2


class Copy:
    """A local copy of a file, which may still be downloading. It stays for as long as something refers to this."""

    def __init__(self, source: Source, sha256: str, path: Path, downloads: ThreadPoolExecutor) -> None:
        """Start to download the file to `path`, on one of the threads of `downloads`."""
        self.size = source.size
        self._file = source, sha256, path
        self.arrival: Future[None] = downloads.submit(_download, *self._file)
        self._is_here = False

    def wait(self) -> None:
        """Wait until the file has arrived, and try once more if its download failed."""
        if self._is_here:
            return
        while not wait([self.arrival], _POLL_SECONDS).done:
            stop_if_cancelled()
        # It may have failed long ago, so the error that counts is that of an attempt now.
        if self.arrival.exception():
            _download(*self._file)
        self._is_here = True


class ScratchCopies:
    """A process's copies: those in use, and the most recently requested ones up to `most_bytes` in all.

    Pickled, it serves a helper process that works while this one waits, at the same paths.
    """

    def __init__(self, folder: Path, *, is_helper: bool = False) -> None:
        self.folder = folder
        self.most_bytes = 0.0
        self._is_helper = is_helper
        self._process = os.getpid()
        self._downloads = ThreadPoolExecutor(_DOWNLOADS_AT_ONCE)
        self._present = weakref.WeakValueDictionary[Path, Copy]()
        # The size and the download of each file that this process has to delete.
        self._owned: dict[Path, tuple[int, Future[None]]] = {}
        self._bytes = 0
        # The oldest first.
        self._recent: dict[Path, Copy] = {}
        # These have left `_recent`, but may still be in use.
        self._evicted: set[Path] = set()
        atexit.register(self._delete_all)

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle only the folder, so that a helper process finds the same files, but tracks its own copies."""
        return _for_a_helper, (self.folder,)

    def fetch(self, source: Source, sha256: str, path: Path) -> Copy:
        """Start to download a file to `path`, unless it is here, and return the copy to wait for.

        The copy becomes the last to be evicted. This process deletes it later, unless it is a helper process and found
        the file there already. `path` must lie in a subfolder of `folder` that holds no other copy.
        """
        copy = self._present.get(path)
        if copy is None:
            self._make_room(source.size)
            is_borrowed = self._is_helper and path.exists()
            copy = Copy(source, sha256, path, self._downloads)
            self._present[path] = copy
            if not is_borrowed:
                self._bytes += copy.size
                self._owned[path] = copy.size, copy.arrival
        self._evicted.discard(path)
        self._recent.pop(path, None)
        self._recent[path] = copy
        return copy

    def _make_room(self, size: int) -> None:
        """Evict the oldest copies until `size` more bytes fit, or only copies in use are left."""
        self._delete_unused()
        while self._recent and self._bytes + size > self.most_bytes:
            oldest = next(iter(self._recent))
            del self._recent[oldest]
            self._evicted.add(oldest)
            self._delete_unused()

    def _delete_unused(self) -> None:
        """Delete the evicted copies that nothing refers to any more.

        `_present` holds weak references, so a copy drops out of it when its last user lets go.
        """
        # A finalizer could run on a download's own thread, and wait there for that download.
        for path in [each for each in self._evicted if each not in self._present]:
            self._evicted.remove(path)
            self._delete(path)

    def _delete_all(self) -> None:
        """Delete every copy that this process fetched, as it exits."""
        for path in list(self._owned):
            self._delete(path)

    def _delete(self, path: Path) -> None:
        """Delete a copy of this process, once its download has ended."""
        # A forked loader only reads.
        if os.getpid() != self._process or path not in self._owned:
            return
        size, arrival = self._owned.pop(path)
        if not arrival.cancel():
            wait([arrival])
        shutil.rmtree(self.folder / path.relative_to(self.folder).parts[0], ignore_errors=True)
        self._bytes -= size


@cache
def scratch_copies_in(parent: Path, process: int) -> ScratchCopies:
    """Make this process's folder of copies, after deleting the folders of processes that have ended.

    `process` is the caller's process id. It only keys the cache, so that a forked process gets a folder of its own.
    """
    parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    for each in parent.glob("*.lock"):
        with suppress(BlockingIOError, FileNotFoundError), each.open("r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(each.with_suffix(""), ignore_errors=True)
            each.unlink()
    folder = parent / uuid.uuid4().hex
    # It is locked before others can see it, and stays open for as long as the process lives.
    with whole_file(folder.with_suffix(".lock"), durable=False) as draft:
        fcntl.flock(os.open(draft, os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_EX)
    return ScratchCopies(folder)


def _for_a_helper(folder: Path) -> ScratchCopies:
    """Unpickle the copies in a helper process, which never deletes the files that it finds there."""
    return ScratchCopies(folder, is_helper=True)


def _download(source: Source, sha256: str, path: Path) -> None:
    """Download a file unless it is there, and check that it has the expected hash."""
    if path.exists():
        return
    try:
        with whole_file(path, durable=False) as draft:
            download_unchecked(source, draft)
            with draft.open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != sha256:
                    raise StoreError(
                        f"{source} arrived with other content than it had when the run began. Keep the files as they "
                        "are until the run ends, and run again."
                    )
    except InputError as error:
        # It must not pass for a file that a model cannot read.
        raise StoreError(str(error)) from None
