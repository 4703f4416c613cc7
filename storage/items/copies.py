"""A task's files on a worker's own disk. Local files are used where they are, and others are fetched once."""

import os
import shutil
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from shardfit.configs.schema import Config
from shardfit.core.errors import InputError
from shardfit.core.locations import is_local
from shardfit.core.overlap import MOST_REQUESTS, overlapped
from shardfit.storage.fs.chunk_cache import cache_folder
from shardfit.storage.fs.sources import Source
from shardfit.storage.fs.store import whole_file
from shardfit.storage.items.files import ItemFiles, StoredFile

_IDLE_SECONDS = 24 * 3600


class LocalCopies:
    """Remote files are kept by hash. For each version of the data, a tree of links gives them their folders back."""

    def __init__(self, config: Config, version: str) -> None:
        self._config, self._folder = config, cache_folder(config.compute) / "files"
        self._tree = self._folder / "trees" / version
        self._paths: dict[str, Path] = {}
        self._stamps: dict[Path, tuple[int, int] | None] = {}

    def paths(self, files: Sequence[StoredFile]) -> list[Path]:
        if wanted := [each for each in files if each.name not in self._paths]:
            sources = ItemFiles.find(self._config).still_as(wanted)
            if lost := [each.name for each in wanted if each.name not in sources]:
                raise _changed(lost[0])
            self._take(wanted, sources)
        return [self._paths[each.name] for each in files]

    def are_unchanged(self) -> bool:
        with suppress(OSError):
            os.utime(self._tree)
        return all(_stamp(path) == stamp for path, stamp in self._stamps.items())

    def require_unchanged(self) -> None:
        """A dataset may read a file at any step."""
        for path in (path for path, stamp in self._stamps.items() if _stamp(path) != stamp):
            raise _changed(str(path))

    def _take(self, files: Sequence[StoredFile], sources: Mapping[str, Source]) -> None:
        paths = {name: Path(each.path) for name, each in sources.items() if is_local(each.location)}
        if remote := [each for each in files if each.name not in paths]:
            for folder in (self._folder.parent, self._folder):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            fetched = overlapped(lambda file: self._fetch(file, sources[file.name]), remote, MOST_REQUESTS)
            paths |= dict(zip((each.name for each in remote), fetched, strict=True))
            self._tidy()
        self._paths |= paths
        self._stamps |= {path: _stamp(path) for path in paths.values()}

    def _fetch(self, file: StoredFile, source: Source) -> Path:
        # A stored index gave the hash, so it is not trusted as a path.
        path, kept = self._tree / below(source), self._folder / bytes.fromhex(file.sha256).hex()
        path.parent.mkdir(parents=True, exist_ok=True)
        while not path.exists():
            if not kept.exists():
                with suppress(FileExistsError), whole_file(kept, exclusive=True) as draft:
                    download(source, draft)
            # Another worker may be linking it too, or tidying it away.
            with suppress(FileExistsError, FileNotFoundError):
                os.link(kept, path)
            path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def _tidy(self) -> None:
        """Versions that were not used for a day go, and then the files that only they had."""
        os.utime(self._tree)
        with suppress(FileNotFoundError):
            for tree in self._tree.parent.iterdir():
                if time.time() - tree.stat().st_mtime > _IDLE_SECONDS:
                    shutil.rmtree(tree, ignore_errors=True)
            for path in self._folder.iterdir():
                facts = path.stat()
                if path.is_file() and facts.st_nlink == 1 and time.time() - facts.st_mtime > _IDLE_SECONDS:
                    path.unlink()


def below(source: Source) -> Path:
    """A remote file's path, which cannot lead out of the folder that it is put in."""
    return Path(*(part for part in PurePosixPath(source.path.partition("?")[0]).parts if part.strip("./")))


def download(source: Source, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with source.open(unpack=False) as file, path.open("wb") as copy:
        shutil.copyfileobj(file, copy)
    source.check_unchanged()


def _stamp(path: Path) -> tuple[int, int] | None:
    with suppress(FileNotFoundError):
        facts = path.stat()
        return facts.st_size, facts.st_mtime_ns
    return None


def _changed(name: str) -> InputError:
    return InputError(
        f"{name} has changed or gone since the run began, or a worker cannot see it. Keep the files as they are until "
        "the run ends, and run again."
    )
