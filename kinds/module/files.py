"""Finding and hashing the files of a task of type torch, of which there may be very many."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from shardfit.configs.schema import Config
from shardfit.core.locations import anchored, is_local, redacted
from shardfit.core.records import Record
from shardfit.data.datasets.task_files import file_memory
from shardfit.learning.runtime.read_files import is_cached, native_files
from shardfit.learning.runtime.trees import leaves_of
from shardfit.storage.fs.file_hashes import FileCache, hashes_of
from shardfit.storage.fs.sources import Source, find_sources

DEPENDS = "depends"


class StoredFile(Record):
    """A file's name and hash. The name starts at the config's folder if it lies there, so that a project may move."""

    name: str
    sha256: str

    @property
    def path(self) -> PurePosixPath:
        return PurePosixPath(self.name)


@dataclass(frozen=True)
class ItemFiles:
    """The sources of each split that is set, and of `depends`, by name."""

    config: Config
    sources: Mapping[str, Mapping[str, Source]]

    @classmethod
    def find(cls, config: Config) -> "ItemFiles":
        """Look up the task's files, and those that its options name."""
        ((task, settings),) = config.tasks.items()
        root = config.model.import_path or ""

        def found(split: str, urls: Sequence[str]) -> dict[str, Source]:
            """Look up the files at these URLs, by their names."""
            return {name_of(each, root): each for each in find_sources(urls, f"tasks.{task}.{split}", any_file=True)}

        splits = {split: found(split, urls) for split, urls in settings.files().items()}
        data = {each.path for sources in splits.values() for each in sources.values()}
        named = _files_named_in(settings.options, root, data)
        return cls(config, splits | {DEPENDS: found(DEPENDS, (*settings.depends, *named))})

    @cached_property
    def hashed(self) -> dict[str, tuple[StoredFile, ...]]:
        """Each split's files, with their hashes."""
        hashes = iter(self._memory.hashes([each for sources in self.sources.values() for each in sources.values()]))
        return {
            split: tuple(StoredFile(name=name, sha256=next(hashes)) for name in sources)
            for split, sources in self.sources.items()
        }

    @cached_property
    def by_name(self) -> dict[str, Source]:
        """The files of all splits and of `depends`, by name."""
        return {name: each for sources in self.sources.values() for name, each in sources.items()}

    def described(self, *splits: str) -> dict[str, list[list[str]]]:
        """List the name and hash of each file of these splits, as JSON."""
        return {split: [[each.name, each.sha256] for each in self.hashed.get(split, ())] for split in splits}

    def still_as(self, wanted: Sequence[StoredFile]) -> dict[str, Source]:
        """Return the sources of those `wanted` files that are still there with the same content."""
        sources = self.by_name
        present = [each for each in wanted if each.name in sources]
        hashes = hashes_of([sources[each.name] for each in present], self._memory.recall())
        return {each.name: sources[each.name] for each, now in zip(present, hashes, strict=True) if now == each.sha256}

    @property
    def _memory(self) -> FileCache:
        """The store's cache of file hashes, which saves reading an unchanged file again."""
        return file_memory(self.config, "files")


def name_of(source: Source, root: str) -> str:
    """Name a local file from `root`, and a remote one by its URL without credentials."""
    return source.path.removeprefix(f"{root}/") if is_local(source.location) else redacted(str(source))


def _files_named_in(options: Mapping[str, Any], root: str, data: set[str]) -> list[str]:
    """List the files and pretrained models' folders that the options name, but for the task's own `data`.

    Of any other folder it lists the files that libraries read in native code, where Python does not see it.
    """
    texts = [leaf for _, leaf in leaves_of(options) if isinstance(leaf, str) and is_local(leaf)]
    paths = [anchored(text, Path(root)) for text in texts]
    paths = [path for path in paths if path != root]
    # Unlike a Path's methods, these take any text.
    whole = [path for path in paths if os.path.isfile(path) or os.path.isfile(f"{path}/config.json")]  # noqa: PTH113
    native = []
    for path in filter(os.path.isdir, paths):
        if path not in whole and not is_cached(Path(path), Path(root)):
            native += [str(file) for file in native_files(Path(path)) if str(file) not in data]
    return whole + native
