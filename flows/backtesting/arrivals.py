"""The order in which a task's training files arrived."""

import posixpath
from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby
from typing import Self

from shardfit.configs.task import TaskConfig
from shardfit.core.locations import is_local, redacted
from shardfit.data.rows.time_order import with_numbers_by_value, without_class_folders
from shardfit.storage.fs.filesystems import open_filesystem
from shardfit.storage.fs.sources import Source, find_sources


@dataclass(frozen=True)
class ArrivalOrder:
    """A task's training files, grouped into the steps in which they arrived.

    `sources` are in the order in which training reads them. `steps` has their positions, in order of arrival.
    """

    sources: list[Source]
    steps: list[list[int]]

    @classmethod
    def of(cls, name: str, task: TaskConfig) -> Self:
        """Find a task's training files, and work out the order in which they arrived.

        A list of locations keeps its order, and the files of each folder or glob are sorted by name. Each step lists
        the files that arrived together: one, or for a user's module all whose paths differ only in their class folders.
        """
        has_module = bool(task.module)
        sources = find_sources(task.files()["train"], f"tasks.{name}.train", any_file=has_module)
        steps = []
        for _, positions in groupby(range(len(sources)), lambda position: sources[position].location):
            by_name = defaultdict(list)
            for position in positions:
                path = sources[position].path
                by_name[without_class_folders(path) if has_module else path].append(position)
            steps += [by_name[each] for each in sorted(by_name, key=with_numbers_by_value)]
        return cls(sources, steps)

    def positions(self, start: int, stop: int) -> list[int]:
        """List the positions in `sources` of the files that arrived in the steps from `start` and before `stop`."""
        return sorted(position for step in self.steps[start:stop] for position in step)

    def locations(self, start: int, stop: int) -> tuple[str, ...]:
        """List the paths or URLs of the files that arrived in the steps from `start` and before `stop`."""
        return tuple(_location_of(self.sources[position]) for position in self.positions(start, stop))

    def title(self, step: int) -> str:
        """Name a step by its file, less the folders that all files share."""
        shared = posixpath.commonpath([posixpath.dirname(source.path) for source in self.sources])
        first, *others = self.steps[step]
        name = redacted(self.sources[first].path.removeprefix(f"{shared}/").partition("?")[0])
        return f"{name} and {len(others):,} more" if others else name


def _location_of(source: Source) -> str:
    """Give a path or URL for this one file, with the host and the login of the folder or glob that it was found by."""
    if is_local(source.location):
        return source.path
    pattern = open_filesystem(source.location)[1].rstrip("/")
    if pattern == source.path:
        return source.location
    # Within the URL, put the file's own path in place of the part of the glob that differs from it.
    folder = posixpath.commonpath([posixpath.dirname(pattern), source.path])
    before, _, after = source.location.rpartition(pattern.removeprefix(folder))
    return before + source.path.removeprefix(folder) + after.removeprefix("/")
