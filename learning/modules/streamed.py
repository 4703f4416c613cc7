"""A dataset that is made a file at a time, so that only a few of its files are on the disk or in memory at once."""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from copy import copy
from itertools import accumulate, chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from shardfit.core.cancellation import stop_if_cancelled
from shardfit.core.errors import InputError

# Before Python 3.12, only the class of the platform's own paths can have subclasses.
if TYPE_CHECKING:
    _LocalPath = Path
else:
    _LocalPath = type(Path())

_COUNTED_AHEAD = 2

Counts = dict[str, tuple[int, int]]
"""By each file's key, its items with `train` false and true."""


class Fetched(Protocol):
    """A file that is being fetched. It stays on the disk for as long as something refers to this."""

    def wait(self) -> None:
        """Block until the file is on the disk."""


class Stream(Protocol):
    """Where a task's files come from. Training shuffles a `window` of them together."""

    @property
    def window(self) -> int:
        """The number of files that are open, and shuffled together, at once."""

    def fetch(self, key: str) -> Fetched | None:
        """Start to fetch a file. Return None for one that is local anyway."""

    def recall_counts(self, module: str) -> Counts:
        """Return the remembered number of items in each file, as that module counted them."""

    def note_counts(self, module: str, counts: Counts) -> None:
        """Replace the remembered number of items in each file, for that module."""


class StreamedPath(_LocalPath):
    """The place of a file that is fetched when it is opened. A path that is derived from it is an ordinary one."""

    stream: Stream | None = None
    key = ""

    @staticmethod
    def of(path: Path, stream: Stream, key: str) -> "StreamedPath":
        """Make a path that fetches its file from `stream`, where it has this `key`."""
        streamed = StreamedPath(path)
        streamed.stream = stream
        streamed.key = key
        return streamed

    def fetch(self) -> Fetched | None:
        """Start to fetch the file, and return a handle that keeps it on the disk. A local file gives None."""
        return self.stream.fetch(self.key) if self.stream else None

    def __fspath__(self) -> str:
        """Return the path as text once the file is there. Python calls this whenever the path is opened."""
        if fetched := self.fetch():
            fetched.wait()
        return str(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the path with its stream and key, which a plain path would drop."""
        return StreamedPath.of, (Path(str(self)), self.stream, self.key)


def stream_of(files: Sequence[Path]) -> Stream | None:
    """Return the stream that these files are fetched from, or None if they are ordinary files."""
    return files[0].stream if files and isinstance(files[0], StreamedPath) else None


Read = Callable[[list[Path], bool, int], Any]
"""Makes the dataset of some files, for training or not. An iterable one draws from the given seed."""


class _Open(NamedTuple):
    """One file's dataset, and the handle that keeps the file on the disk."""

    dataset: Any
    fetched: Fetched | None


class FileByFile:
    """The items of each of the `files` in turn. Their counts are remembered if the `module` has a name."""

    def __init__(self, files: Sequence[StreamedPath], read: Read, module: str | None, *, train: bool) -> None:
        """Count the items of each file, so that an item's position tells which file to open.

        `read(files, train, seed)` makes a dataset. `module` is the name under which the counts are remembered between
        runs, or None to count afresh.
        """
        stream = stream_of(files)
        assert stream is not None
        self.window = stream.window
        self._stream = stream
        self._files = files
        self._read = read
        self._module = module
        self._train = train
        counts = self._counted()
        # Each file has two counts, of which the second is for training.
        self.counts = [counts[file.key][train] for file in files]
        self._starts = list(accumulate(self.counts, initial=0))
        # By the file's number, the oldest first.
        self._open: dict[int, _Open] = {}

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, position: int) -> Any:
        """Load an item, and open its file if need be. If too many are open, the oldest is closed."""
        if not 0 <= position < len(self):
            raise IndexError(position)
        number = bisect_right(self._starts, position) - 1
        if number not in self._open:
            if len(self._open) >= self.window:
                del self._open[next(iter(self._open))]
            # With another seed for training, the checks notice an iterable whose order is drawn.
            self._open[number] = self._opened(number, seed=int(self._train))
        return self._open[number].dataset[position - self._starts[number]]

    def files_of(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """Find the number of each item's file."""
        return np.searchsorted(self._starts, positions, "right") - 1

    def in_windows(
        self, batches: Sequence[NDArray[np.int64]], seeds: Mapping[int, int], afterwards: Sequence[int]
    ) -> Iterator[tuple[range, "FileByFile"]]:
        """Yield runs of batch numbers, each with a copy of this dataset in which just their files are open.

        `batches` has each batch's item positions, and `seeds` the seed for reading each file. Meanwhile the next files
        are fetched, and at the end those that are needed `afterwards`.
        """
        runs = _runs([self.files_of(positions).tolist() for positions in batches], self.window)
        opened: dict[int, _Open] = {}
        fetched: dict[int, Fetched | None] = {}
        for place, (numbers, files) in enumerate(runs):
            opened = {number: each for number, each in opened.items() if number in files}
            later = (number for _, others in runs[place + 1 :] for number in others)
            ahead = _first_others(chain(later, afterwards), files, self.window)
            wanted = [*files, *ahead]
            # What is done with goes first, and makes room.
            fetched = {number: each for number, each in fetched.items() if number in wanted}
            fetched |= {number: self._files[number].fetch() for number in wanted}
            for number in files:
                if number not in opened:
                    opened[number] = self._opened(number, seeds.get(number, 0))
            view = copy(self)
            view._open = dict(opened)
            yield numbers, view
            view._open.clear()

    def _opened(self, number: int, seed: int) -> _Open:
        """Fetch a file and make its dataset, which must have the items that were counted before.

        If it has another number, the remembered counts are cleared before the error, so that the next run counts again.
        """
        file = self._files[number]
        fetched = file.fetch()
        dataset = self._read([Path(file.__fspath__())], self._train, seed)
        if len(dataset) != self.counts[number]:
            if self._module:
                self._stream.note_counts(self._module, {})
            raise InputError(
                f"The module's dataset finds {len(dataset):,} items in {file.name}, and found {self.counts[number]:,} "
                "before. Give a file the same number each time, and list any other file that it reads under depends."
            )
        return _Open(dataset, fetched)

    def _counted(self) -> Counts:
        """Return each file's number of items, for scoring and for training. Only files not remembered are read."""
        counts = self._stream.recall_counts(self._module) if self._module else {}
        unknown = [file for file in self._files if file.key not in counts]
        fetched = deque((file.fetch() for file in unknown[:_COUNTED_AHEAD]), _COUNTED_AHEAD + 1)
        for place, file in enumerate(unknown):
            stop_if_cancelled()
            fetched.extend(each.fetch() for each in unknown[place + _COUNTED_AHEAD : place + _COUNTED_AHEAD + 1])
            path = Path(file.__fspath__())
            # Both now, so that the file is fetched once.
            counts[file.key] = len(self._read([path], False, 0)), len(self._read([path], True, 0))
        if unknown and self._module:
            self._stream.note_counts(self._module, counts)
        return counts


def _runs(files_by_batch: Sequence[Sequence[int]], window: int) -> list[tuple[range, dict[int, None]]]:
    """Group consecutive batches that together need at most `window` files. A batch that needs more starts a group.

    Each group is its range of batch numbers, and its files in order as the keys of a dict.
    """
    runs: list[tuple[range, dict[int, None]]] = []
    for number, needed in enumerate(files_by_batch):
        files = dict.fromkeys(needed)
        if runs:
            numbers, held = runs[-1]
            new = files.keys() - held.keys()
            if not new or len(held) + len(new) <= window:
                held.update(files)
                runs[-1] = range(numbers.start, number + 1), held
                continue
        runs.append((range(number, number + 1), files))
    return runs


def _first_others(numbers: Iterable[int], known: Collection[int], most: int) -> list[int]:
    """List the first `most` of the numbers that are not `known`, each once."""
    found: dict[int, None] = {}
    for number in numbers:
        if len(found) == most:
            break
        if number not in known:
            found[number] = None
    return list(found)
