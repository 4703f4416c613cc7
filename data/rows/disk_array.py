"""Arrays with a value for each row, and set operations on them, in memory that does not follow the row count."""

import copy
import math
import mmap
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import DTypeLike, NDArray

from shardfit.core.cancellation import stop_if_cancelled

Array = NDArray[Any]
Places = NDArray[np.int64]

# How many values are in memory at once.
WINDOW = 1 << 20
_HALF_BITS = np.uint64(32)


class DiskArray:
    """A NumPy array of zeros that lies in a nameless scratch file if it is long. Indexing it gives a copy."""

    def __init__(self, rows: int, kind: DTypeLike, width: int | None = None) -> None:
        """Make so many `rows` of zeros: in memory if they fit one window, and else in a mapped scratch file."""
        values_per_row = width or 1
        self._window = max(WINDOW // values_per_row, 1)
        self._map: mmap.mmap | None = None
        shape = (rows,) if width is None else (rows, width)
        if rows <= self._window:
            self._values: Array = np.zeros(shape, kind)
            return
        with tempfile.TemporaryFile(prefix="shardfit-") as file:
            # Writing the zeros reports a full disk as an error. A sparse file would end the process later.
            for start in range(0, rows, self._window):
                file.write(bytes(min(self._window, rows - start) * values_per_row * np.dtype(kind).itemsize))
            file.flush()
            self._map = mmap.mmap(file.fileno(), 0)
        self._values = np.frombuffer(self._map, kind).reshape(shape)

    @classmethod
    def of(cls, blocks: Iterable[Array], rows: int, kind: DTypeLike, width: int | None = None) -> Self:
        """Join blocks that have so many rows in all."""
        array = cls(rows, kind, width)
        start = 0
        for block in blocks:
            array[start : start + len(block)] = block
            start += len(block)
        assert start == rows
        return array

    @classmethod
    def holding(cls, values: Array) -> Self:
        """Copy a NumPy array."""
        return cls.of([values], len(values), values.dtype)

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, where: slice | Places) -> Array:
        """Copy out a slice, or the rows at some indices. A file is read a part at a time, to bound the memory."""
        if isinstance(where, slice) or self._map is None:
            found = np.array(self._values[where])
            self._release()
            return found
        found = np.empty((len(where), *self._values.shape[1:]), self._values.dtype)
        for part in self._by_window(where):
            found[part] = self._values[where[part]]
        return found

    def __setitem__(self, where: slice | Places, values: Any) -> None:
        """Set a slice, or the rows at some indices. A file is written a part at a time, to bound the memory."""
        if isinstance(where, slice) or self._map is None:
            self._values[where] = values
            self._release()
            return
        values = np.broadcast_to(values, (len(where), *self._values.shape[1:]))
        for part in self._by_window(where):
            self._values[where[part]] = values[part]

    def head(self, rows: int) -> Self:
        """Return a view of the first rows."""
        view = copy.copy(self)
        view._values = self._values[:rows]
        return view

    def spans(self, size: int | None = None) -> list[slice]:
        """List slices that cover the array in order, and each fit in memory. An empty array has one."""
        size = size or self._window
        return [slice(start, min(start + size, len(self))) for start in range(0, max(len(self), 1), size)]

    def blocks(self) -> Iterator[Array]:
        """Yield the values in order, in blocks that fit in memory."""
        return (self[span] for span in self.spans())

    def _by_window(self, places: Places) -> Iterator[Places]:
        """Yield indices into `places`, grouped by the window of the file that they point to.

        Each window's pages are released before the next, so that random access keeps only one in memory.
        """
        windows = places // self._window
        order = np.argsort(windows, kind="stable")
        for part in np.split(order, np.flatnonzero(np.diff(windows[order])) + 1):
            yield part
            self._release()

    def _release(self) -> None:
        """Let the system take the file's pages out of this process's memory."""
        if self._map is not None:
            self._map.madvise(mmap.MADV_DONTNEED)


def positions(rows: int) -> DiskArray:
    """Make the array 0, 1, 2 and so on, with so many rows."""
    blocks = (np.arange(start, min(start + WINDOW, rows)) for start in range(0, rows, WINDOW))
    return DiskArray.of(blocks, rows, np.int64)


def mapped_rows(function: Callable[..., Array], *arrays: DiskArray) -> DiskArray:
    """Apply a NumPy function that works row by row to arrays of one length, a block at a time."""
    kind = function(*(array[:0] for array in arrays)).dtype
    blocks = (function(*(array[span] for array in arrays)) for span in arrays[0].spans())
    return DiskArray.of(blocks, len(arrays[0]), kind)


def count_rows(function: Callable[..., Array], *arrays: DiskArray) -> int:
    """Count the rows for which a function gives anything but zero."""
    return sum(int(np.count_nonzero(function(*(array[span] for array in arrays)))) for span in arrays[0].spans())


def count_true(array: DiskArray) -> int:
    """Count the rows whose value is true, or not zero."""
    return count_rows(np.asarray, array)


def negated(flags: DiskArray) -> DiskArray:
    """Flag the rows whose value is false, or zero."""
    return mapped_rows(np.logical_not, flags)


def selected(array: DiskArray, is_wanted: DiskArray) -> DiskArray:
    """Return the values of the rows whose flag is set."""
    blocks = (array[span][is_wanted[span]] for span in array.spans())
    return DiskArray.of(blocks, count_true(is_wanted), array[:0].dtype)


def fill_missing(hashes: DiskArray, others: DiskArray) -> DiskArray:
    """Replace each hash that is 0, and so missing, by the row's other one."""
    return mapped_rows(np.where, negated(hashes), others, hashes)


def concatenated(*arrays: DiskArray) -> DiskArray:
    """Join arrays into a new one. Given one, it copies it."""
    blocks = (block for array in arrays for block in array.blocks())
    return DiskArray.of(blocks, sum(map(len, arrays)), arrays[0][:0].dtype)


def buckets(*arrays: DiskArray) -> Iterator[list[tuple[Places, Array]]]:
    """Cut arrays of hashes into parts that fit in memory, such that equal hashes meet in one part.

    For each part, yield the places and the hashes that each array has in it.
    """
    longest = max(map(len, arrays))
    count = max(math.ceil(longest / WINDOW), 1)

    def part_of(array: DiskArray, number: int) -> tuple[Places, Array]:
        """Collect the places and the hashes of an array that fall into the part with this number."""
        places = []
        hashes = []
        for span in array.spans():
            stop_if_cancelled()
            block = array[span]
            # Scale each hash's upper half to the range from 0 to `count`.
            parts = ((block >> _HALF_BITS) * np.uint64(count)) >> _HALF_BITS
            inside = np.flatnonzero(parts == number)
            places.append(inside + span.start)
            hashes.append(block[inside])
        return np.concatenate(places), np.concatenate(hashes)

    for number in range(count):
        yield [part_of(array, number) for array in arrays]


def is_among(hashes: DiskArray, others: DiskArray) -> DiskArray:
    """Flag the hashes that are in `others`."""
    found = DiskArray(len(hashes), bool)
    for (places, own), (_, theirs) in buckets(hashes, others):
        found[places] = pd.Index(own).isin(theirs)
    return found


def earlier_copies(hashes: Array) -> Places:
    """Count, for each hash, the equal ones before it."""
    ordered = np.sort(hashes)
    copies = np.zeros(len(hashes), np.int64)
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    if len(repeated):
        places = np.flatnonzero(pd.Index(hashes).isin(repeated))
        copies[places] = pd.Series(places).groupby(hashes[places], sort=False).cumcount()
    return copies


def copy_numbers(hashes: DiskArray) -> DiskArray:
    """Count, for each hash, the equal ones before it. This is `earlier_copies` for any number of rows."""
    numbers = DiskArray(len(hashes), np.int64)
    for ((places, part),) in buckets(hashes):
        numbers[places] = earlier_copies(part)
    return numbers


def aggregate_by_hash(hashes: DiskArray, values: DiskArray, aggregate: str) -> DiskArray:
    """Give each row an aggregate of pandas, such as max, of the values of all rows that have its hash."""
    found = DiskArray(len(hashes), values[:0].dtype)
    for ((places, part),) in buckets(hashes):
        found[places] = pd.Series(values[places]).groupby(part, sort=False).transform(aggregate).to_numpy()
    return found
