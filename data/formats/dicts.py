"""Rows that come as dicts. Each stands alone, since those of one list may have different authors."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from shardfit.configs.reading import ReadConfig
from shardfit.core.errors import InputError, listed
from shardfit.data.formats.python_values import as_array
from shardfit.data.tables.headers import Header
from shardfit.data.values.rows import Rows, rows_per_block

Dict = Mapping[str, Any]
Result = TypeVar("Result")

_ORIGIN = "The input"
_MOST_COMPARED = 50


class DictRows:
    """A reader of dicts. Keys match the `wanted` columns as a header's names do, and an absent one is a gap."""

    def __init__(self, wanted: Sequence[str], read: ReadConfig, *, holds_lists: bool) -> None:
        self._wanted = list(wanted)
        self._read = read
        self._holds_lists = holds_lists
        # Most dicts have the same keys, so each set of keys is matched to the wanted columns once.
        self._keys_among = lru_cache(maxsize=64)(self._match)

    def converted(self, dicts: Sequence[Dict], convert: Callable[[Rows], Result]) -> Iterator[Result]:
        """Convert the dicts a block at a time. An error is that of the first bad dict, with its index in `row`."""
        size = rows_per_block(len(self._wanted))
        for start in range(0, len(dicts), size):
            yield from self._by_halves(dicts[start : start + size], start, convert)

    def _by_halves(self, dicts: Sequence[Dict], start: int, convert: Callable[[Rows], Result]) -> list[Result]:
        """Convert the dicts. If they are refused, convert each half in turn, to find the first dict at fault.

        `start` is the index of the first of them in the whole input.
        """
        try:
            return [_each_alone(self._rows(dicts, start), convert)]
        except InputError as error:
            if len(dicts) == 1:
                error.row = start
                raise
        half = len(dicts) // 2
        return self._by_halves(dicts[:half], start, convert) + self._by_halves(dicts[half:], start + half, convert)

    def _rows(self, dicts: Sequence[Dict], start: int) -> Rows:
        """Make a block of rows from dicts, of which the first has the index `start` in the whole input."""
        try:
            values_by_row = map(self._values, dicts)
            values_by_column = zip(*values_by_row, strict=True)
            columns = zip(self._wanted, values_by_column, strict=True)
            arrays = [as_array(values, name, holds_lists=self._holds_lists) for name, values in columns]
        except InputError as error:
            raise InputError(f"{_ORIGIN}, row {start}: {error}", column=error.column) from error
        return Rows(pa.Table.from_arrays(arrays, self._wanted), _ORIGIN, "row", np.arange(start, start + len(dicts)))

    def _values(self, record: Dict) -> list[Any]:
        """Return a dict's values in the order of the wanted columns."""
        if not isinstance(record, Mapping):
            raise InputError(f"it is a {type(record).__name__}. Give a dict of values by column.")
        keys, copies = self._keys_among(tuple(record))
        for name, key, copy in copies:
            if str(record[key]).strip() != str(record[copy]).strip():
                raise InputError(f"{key!r} and {copy!r} hold different values. Remove one.", column=name)
        return list(map(record.get, keys))

    def _match(self, keys: tuple[str, ...]) -> tuple[list[str], list[tuple[str, str, str]]]:
        """Match a dict's keys to the wanted columns, and refuse keys that look misspelt.

        Return the key of each wanted column, and (column, its key, other key) for each further key of the same column.
        A column with no key gets its own name, and so reads as missing, but a dict that has none of them is refused.
        """
        header = Header.of(keys, "it", self._wanted, self._read)
        wanted = set(self._wanted)
        found = dict(zip(header.names, keys, strict=True))
        absent = [name for name in self._wanted if name not in found]
        spare = sorted(found.keys() - wanted)
        if len(absent) == len(wanted):
            raise InputError(f"it has none of the keys {listed(absent, 5)}. Add them.", column=absent[0])
        for name in absent[:_MOST_COMPARED]:
            # A misspelt key would otherwise pass for a missing value.
            if near := get_close_matches(name, spare[:_MOST_COMPARED], 1, cutoff=0.8):
                raise InputError(f"it lacks {name!r}, but has {near[0]!r}. Rename it, or add {name!r}.", column=name)
        copies = [(first, found[first], found[copy]) for copy, first in header.copies.items() if first in wanted]
        return [found.get(name, name) for name in self._wanted], copies


def _each_alone(rows: Rows, convert: Callable[[Rows], Result]) -> Result:
    """Convert the rows by training's notation: its decimal mark and its order of day and month.

    If that fails, convert them again, with each row's notation judged from that row alone. So no row affects how
    another is read.
    """
    try:
        # Most rows are written as in training, and this way is quicker.
        return convert(rows)
    except InputError:
        return convert(replace(rows, stand_alone=True))
