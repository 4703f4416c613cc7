"""The files of a task that sets `stream_files`: fetched as they are needed, and counted once."""

import heapq
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from pydantic import TypeAdapter

from shardfit.configs.schema import Config
from shardfit.core.errors import DamageError, InputError
from shardfit.core.locations import is_local
from shardfit.core.records import Record
from shardfit.data.datasets.task_files import file_memory
from shardfit.kinds.module.files import DEPENDS, ItemFiles, StoredFile
from shardfit.learning.modules.items import Items
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.streamed import Counts, StreamedPath, stream_of
from shardfit.learning.trials import leaks
from shardfit.storage.fs.file_hashes import hashes_of
from shardfit.storage.fs.json_records import digest, pack_record, read_record
from shardfit.storage.fs.scratch_copies import Copy, ScratchCopies, scratch_copies_in
from shardfit.storage.fs.sources import Source, safe_relative_path
from shardfit.storage.fs.store import Store

# A batch may take items from two windows, while a third is fetched.
_WINDOWS_ON_DISK = 3
_COUNTS = "item-counts.json"
# Tonight's module, its champion, and a few trials of a search.
_REMEMBERED_MODULES = 4


class _Remembered(Record):
    """The counts of items in each file, for a few modules, with the latest last."""

    counts: list[tuple[str, Counts]]


@dataclass(frozen=True)
class FileStream:
    """Fetches a task's files as they are needed, and remembers how many items each has.

    `depends` is a hash of the other files that the module reads. There are `copies` if any file is remote.
    """

    window: int
    notes: Store
    depends: str
    copies: ScratchCopies | None
    _remote: dict[str, tuple[Source, str, Path]] = field(default_factory=dict)

    @classmethod
    def of(cls, files: ItemFiles, folder: Path) -> Self:
        """Set up the stream, with its copies in `folder`. Refuse a cache that is too small for it."""
        config = files.config
        (task,) = config.tasks.values()
        assert task.stream_files
        sizes = [each.size for each in files.by_name.values() if not is_local(each.location)]
        copies = None
        if sizes:
            _require_room(config, heapq.nlargest(_WINDOWS_ON_DISK * task.stream_files, sizes))
            copies = scratch_copies_in(folder, os.getpid())
            copies.most_bytes = config.compute.cache_gb * 1e9 / _most_workers(config)
        depends = digest(hashes_of(list(files.sources[DEPENDS].values()), file_memory(config, "files").recall()))
        return cls(task.stream_files, Store(config.store) / config.name / "hashes", depends, copies)

    def path(self, file: StoredFile, source: Source) -> StreamedPath:
        """Return the path that a file has once it is fetched. Opening that path fetches it."""
        key = digest([file.name, file.sha256])
        if is_local(source.location):
            return StreamedPath.of(Path(source.path), self, key)
        assert self.copies is not None
        path = self.copies.folder / key / safe_relative_path(source.path)
        self._remote[key] = source, file.sha256, path
        return StreamedPath.of(path, self, key)

    def fetch(self, key: str) -> Copy | None:
        """Start downloading the remote file with this key, and return its copy. Return None for a local file."""
        return self.copies.fetch(*self._remote[key]) if self.copies and key in self._remote else None

    def recall_counts(self, module: str) -> Counts:
        """Read the cached number of items in each file, or nothing if this module has not counted them yet.

        `module` is a hash of the module, and `depends` one of the other files that it reads, since both affect counts.
        """
        return self._remembered().get(module + self.depends, {})

    def note_counts(self, module: str, counts: Counts) -> None:
        """Store how many items a module finds in each file, and forget the counts of the oldest modules."""
        name = module + self.depends
        others = [(each, known) for each, known in self._remembered().items() if each != name]
        kept = [*others, (name, counts)][-_REMEMBERED_MODULES:]
        self.notes.write(_COUNTS, pack_record(_Remembered(counts=kept)))

    def _remembered(self) -> dict[str, Counts]:
        """Read all stored counts. If they are lost or damaged there are none, which only means counting again."""
        with suppress(FileNotFoundError, DamageError):
            return dict(read_record(self.notes, _COUNTS, TypeAdapter(_Remembered)).counts)
        return {}


def check_files_stand_alone(learner: ModuleLearner, files: Sequence[Path]) -> None:
    """Refuse to stream a dataset that makes other items of a file when it gets that file alone."""
    if not stream_of(files):
        return
    few = [each for each in dict.fromkeys([*files[:2], files[-1]]) if isinstance(each, StreamedPath)]
    # The copies stay on disk for as long as this list holds them.
    fetched = [each.fetch() for each in few]
    paths = [Path(os.fspath(each)) for each in few]
    together = Items(learner.dataset(paths, train=False), paths)
    leaks.check_files_are_used(learner, together)
    if leaks.depends_on_folders(learner, together):
        raise InputError(
            "The module's dataset numbers its classes by the folders that it is given, but with stream_files it gets "
            "one file at a time. Learn the classes in prepare, or give them under options."
        )
    fetched.clear()


def _most_workers(config: Config) -> int:
    """Count the processes on one machine that may stream at once."""
    if config.compute.engine == "inline":
        return 1
    return config.compute.workers or config.parallel.replicas


def _require_room(config: Config, largest: Sequence[int]) -> None:
    """Refuse a cache in which the replicas could not each hold the `largest` files."""
    replicas = config.parallel.replicas
    needed = replicas * sum(largest)
    if needed > round(config.compute.cache_gb * 1e9):
        (task,) = config.tasks
        raise InputError(
            f"compute.cache_gb is {config.compute.cache_gb:g}, but each of {replicas} replicas may hold {len(largest)} "
            f"files at once, which is {needed / 1e9:.3g} GB in all. Raise it, or lower tasks.{task}.stream_files."
        )
