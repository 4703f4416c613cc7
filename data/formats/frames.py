"""A pandas frame, read as a file would be."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from shardfit.configs.reading import ReadConfig
from shardfit.core.errors import InputError
from shardfit.data.formats.python_values import LISTS, as_array
from shardfit.data.tables.first_rows import with_notation
from shardfit.data.tables.headers import Header, folded
from shardfit.data.tables.totals import Sums, without_sums
from shardfit.data.values.rows import Rows, rows_per_block


class FrameTable:
    """A reader of a frame's `wanted` columns, which may be levels of its index. The others may hold anything."""

    def __init__(self, frame: pd.DataFrame, wanted: Sequence[str], read: ReadConfig, sums: Sums = "none") -> None:
        """Match the `wanted` names with the frame's columns, after making columns of any wanted levels of its index."""
        if not isinstance(frame, pd.DataFrame):
            raise InputError(f"Expected a pandas DataFrame, not {type(frame).__name__}. Wrap it in pd.DataFrame.")
        absent = set(map(folded, wanted)) - {folded(str(name)) for name in frame.columns}
        levels = [at for at, name in enumerate(frame.index.names) if name is not None and folded(str(name)) in absent]
        if levels:
            frame = frame.reset_index(levels)
        self._header = Header.of(frame.columns, str(self), wanted, read)
        self._frame = frame.set_axis(self._header.names, axis="columns")
        self._wanted = list(wanted)
        self._read = read
        self._sums = sums

    def __str__(self) -> str:
        return "The frame"

    def columns(self) -> list[str]:
        return list(self._frame.columns)

    def blocks(self) -> Iterator[Rows]:
        """Yield the rows in blocks, all with the decimal marks and date order that the first one shows.

        Rows of totals are kept, marked or left out, as `sums` says. An empty frame gives one empty block.
        """
        return without_sums(lambda: with_notation(self._blocks(), self._wanted), self._wanted, self._read, self._sums)

    def _blocks(self) -> Iterator[Rows]:
        """Convert the wanted columns to Arrow a block at a time, and check that columns of the same name agree."""
        names = [*self._wanted, *(copy for copy, first in self._header.copies.items() if first in self._wanted)]
        size = rows_per_block(len(names))
        for start in range(0, max(len(self._frame), 1), size):
            part = self._frame.iloc[start : start + size]
            table = pa.table({name: _as_array(part[name]) for name in names})
            rows = Rows(table, str(self), "position", np.arange(start, start + len(part)))
            yield self._header.checked(rows, self._wanted)


def _as_array(column: pd.Series) -> pa.Array:
    """Convert a pandas column to Arrow. Objects, and types that Arrow lacks, go value by value."""
    if isinstance(column.dtype, pd.SparseDtype):
        column = column.sparse.to_dense()
    kind = column.dtype.categories.dtype if isinstance(column.dtype, pd.CategoricalDtype) else column.dtype
    # Arrow has no such types, so they are read as the text that pandas saves.
    if not (kind == np.dtype(object) or isinstance(kind, pd.IntervalDtype | pd.PeriodDtype) or kind.kind == "c"):
        return pa.array(column, from_pandas=True)
    values = column.astype(object).where(column.notna(), None).tolist()
    holds_lists = all(each is None or isinstance(each, LISTS) for each in values) and column.notna().any()
    return as_array(values, str(column.name), holds_lists=holds_lists)
