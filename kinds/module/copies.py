"""A task's files on a worker's own disk. Local files are used where they are, and others are fetched once."""

import fcntl
import os
import shutil
import time
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from shardfit.configs.schema import Config
from shardfit.core.errors import InputError, listed
from shardfit.core.locations import is_local
from shardfit.core.overlap import MOST_REQUESTS, overlapped
from shardfit.kinds.module.files import DEPENDS, ItemFiles, StoredFile
from shardfit.kinds.module.streaming import FileStream
from shardfit.learning.runtime.read_files import is_cached, noting_reads
from shardfit.storage.fs.chunk_cache import cache_folder
from shardfit.storage.fs.sources import Source, download, safe_relative_path
from shardfit.storage.fs.store import DRAFT, Store, whole_file

_STALE_DRAFT_SECONDS = 24 * 3600


class LocalCopies:
    """Gives the local paths of a task's files, and notices if they change.

    Remote files are kept by hash. For each version of the data, a tree of links gives them their folders back.
    """

    def __init__(self, config: Config, version: str) -> None:
        self._config = config
        self._folder = cache_folder(config.compute) / "files"
        self._tree = self._folder / "trees" / version
        self._paths: dict[str, Path] = {}
        # The size and time of change of every file that is listed or was fetched.
        self._stamps: dict[Path, tuple[int, int] | None] = {}
        self._handed_out: list[Path] = []

    def paths(self, files: Sequence[StoredFile]) -> list[Path]:
        """Return the local path of each file, after fetching it if need be. Refuse one whose content has changed."""
        if wanted := [each for each in files if each.name not in self._paths]:
            sources = self._listing.still_as(wanted)
            if lost := [each.name for each in wanted if each.name not in sources]:
                raise _changed_error(lost[0])
            self._assign_paths(wanted, sources)
        return [self._paths[each.name] for each in files]

    def are_unchanged(self) -> bool:
        """Whether every listed or fetched file still has the size and time of change that were first recorded."""
        return all(_stamp(path) == stamp for path, stamp in self._stamps.items())

    def require_unchanged(self) -> None:
        """Refuse to go on if a file that was handed out has changed, since a dataset may read it at any step."""
        for path in self._handed_out:
            if _stamp(path) != self._stamps[path]:
                raise _changed_error(str(path))

    @contextmanager
    def reading_no_others(self, besides: Collection[str]) -> Iterator[None]:
        """Refuse code in the block that reads a file which is not the task's, since an edit there would go unnoticed.

        The files named in `besides` are allowed, since they are hashed elsewhere.
        """
        read: set[Path] = set()
        with noting_reads(read, self._stamps):
            yield
        root = Path(self._config.model.import_path or "")
        read -= {root / name for name in besides}
        names = sorted(str(path).removeprefix(f"{root}/") for path in read if self._is_untracked(path, root))
        if names:
            (task,) = self._config.tasks
            raise InputError(
                f"The module reads {listed(names, 3)}, so an edit there would go unnoticed. Add the file, its folder "
                f"or a glob to tasks.{task}.depends, as in depends: [{names[0]}]. Keep a cache in a folder whose name "
                "starts with a dot."
            )

    def _is_untracked(self, path: Path, root: Path) -> bool:
        """Whether a file is none of the task's, and lies neither in a cache nor in the store."""
        if not path.is_file() or is_cached(path, root):
            return False
        home = Store(self._config.store) / self._config.name
        resolved = path.resolve()
        for folder in (self._folder, home.local_path):
            if folder and resolved.is_relative_to(folder.resolve()):
                return False
        return resolved not in self._resolved_paths

    @cached_property
    def _resolved_paths(self) -> set[Path]:
        """The paths of the task's known files, with links resolved."""
        return {each.resolve() for each in self._stamps}

    @cached_property
    def _listing(self) -> ItemFiles:
        """The task's files as they are now. The first use records the size and time of change of the local ones."""
        found = ItemFiles.find(self._config)
        local = (Path(each.path) for each in found.by_name.values() if is_local(each.location))
        self._stamps |= {path: _stamp(path) for path in local}
        return found

    def _assign_paths(self, files: Sequence[StoredFile], sources: Mapping[str, Source]) -> None:
        """Give each file a path: its own if it is local, one that fetches it if it is streamed, or else a copy's."""
        paths = {name: Path(each.path) for name, each in sources.items() if is_local(each.location)}
        self._handed_out += paths.values()
        paths |= {each.name: self._stream.path(each, sources[each.name]) for each in files if self._streams(each.name)}
        if remote := [each for each in files if each.name not in paths]:
            self._make_room({self._cached_path(each): sources[each.name].size for each in remote})
            fetched = overlapped(lambda file: self._fetch(file, sources[file.name]), remote, MOST_REQUESTS)
            for file, path in zip(remote, fetched, strict=True):
                paths[file.name] = path
                self._stamps[path] = _stamp(path)
                self._handed_out.append(path)
        self._paths |= paths

    def _streams(self, name: str) -> bool:
        """Whether this file is fetched only when it is opened. One under `depends` never is."""
        (task,) = self._config.tasks.values()
        return bool(task.stream_files) and name not in self._listing.sources[DEPENDS]

    @cached_property
    def _stream(self) -> FileStream:
        """What fetches the files of a task that sets `stream_files`."""
        return FileStream.of(self._listing, self._folder / "streams")

    def _cached_path(self, file: StoredFile) -> Path:
        """Return where a remote file's copy is kept."""
        # A stored index gave the hash, so it is not trusted as a path.
        return self._folder / bytes.fromhex(file.sha256).hex()

    def _fetch(self, file: StoredFile, source: Source) -> Path:
        """Download a file unless the cache has it, link it into the folder of this data, and return that path."""
        path = self._tree / safe_relative_path(source.path)
        kept = self._cached_path(file)
        path.parent.mkdir(parents=True, exist_ok=True)
        while not path.exists():
            if not kept.exists():
                with suppress(FileExistsError), whole_file(kept, exclusive=True) as draft:
                    download(source, draft)
            # Another worker may be linking it too, or tidying it away.
            with suppress(FileExistsError, FileNotFoundError):
                os.link(kept, path)
        return path

    def _make_room(self, wanted: Mapping[Path, int]) -> None:
        """Delete other versions' files until the `wanted` ones, given with their sizes, fit in the cache.

        The versions that were opened longest ago go first, and none that a process has open.
        """
        limit = self._config.compute.cache_gb * 1e9
        whole = (each for name, each in self._listing.by_name.items() if not self._streams(name))
        needed = sum(each.size for each in whole if not is_local(each.location))
        if needed > limit:
            (task,) = self._config.tasks
            raise InputError(
                f"compute.cache_gb is {self._config.compute.cache_gb:g}, but a worker needs all {needed / 1e9:.3g} GB "
                f"of the remote files on its disk, in {self._folder}. Raise it, or stream the data, as with "
                f"tasks.{task}.stream_files: 8."
            )
        os.utime(self._lock)
        trees = filter(Path.is_dir, self._tree.parent.iterdir())
        locks = sorted((Path(f"{each}.lock") for each in trees), key=_time_of_change)
        while self._bytes_beside(wanted) + sum(wanted.values()) > limit and locks:
            with suppress(BlockingIOError, FileNotFoundError), locks.pop(0).open("r+") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(lock.name.removesuffix(".lock"))

    def _bytes_beside(self, wanted: Collection[Path]) -> int:
        """Sum the sizes of the cached files other than the `wanted` ones.

        On the way, delete those that no version of the data links to, and the stale drafts of killed workers.
        """
        total = 0
        for path in self._folder.iterdir():
            if path in wanted or not path.is_file():
                continue
            with suppress(FileNotFoundError):
                facts = path.stat()
                is_under_way = path.suffix == DRAFT and time.time() - facts.st_mtime < _STALE_DRAFT_SECONDS
                if facts.st_nlink > 1:
                    total += facts.st_size
                elif not is_under_way:
                    path.unlink()
        return total

    @cached_property
    def _lock(self) -> int:
        """The descriptor of a shared lock, which keeps other processes from deleting this data's folder of links.

        It is held for as long as this object lives. Its empty file stays.
        """
        for folder in (self._folder.parent, self._folder, self._tree.parent):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = os.open(f"{self._tree}.lock", os.O_RDWR | os.O_CREAT, 0o600)
        weakref.finalize(self, os.close, lock)
        fcntl.flock(lock, fcntl.LOCK_SH)
        return lock


def _stamp(path: Path) -> tuple[int, int] | None:
    """Return a file's size and time of change, or None if it is gone."""
    with suppress(FileNotFoundError):
        facts = path.stat()
        return facts.st_size, facts.st_mtime_ns
    return None


def _time_of_change(path: Path) -> int:
    """Return when a file was last written, in nanoseconds, or 0 if it is gone."""
    stamp = _stamp(path)
    return stamp[1] if stamp else 0


def _changed_error(name: str) -> InputError:
    """Make the error for a file that has changed or gone in the middle of a run."""
    return InputError(
        f"{name} has changed or gone since the run began, or a worker cannot see it. Keep the files as they are until "
        "the run ends, and run again."
    )
