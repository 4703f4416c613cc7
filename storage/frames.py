"""A pandas frame, read as a file would be."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from shardfit.configs.errors import InputError
from shardfit.configs.reading import ReadConfig
from shardfit.storage.headers import Header
from shardfit.storage.json_tables import values_as_array
from shardfit.storage.notation import with_notation
from shardfit.storage.rows import Rows, rows_per_block


class FrameTable:
    """Only the `wanted` columns are converted, so the others may hold anything."""

    def __init__(self, frame: pd.DataFrame, wanted: Sequence[str], read: ReadConfig) -> None:
        if not isinstance(frame, pd.DataFrame):
            raise InputError(f"Expected a pandas DataFrame, not {type(frame).__name__}. Wrap it in pd.DataFrame.")
        self._header = Header.of(frame.columns, str(self), wanted, read)
        self._frame = frame.set_axis(self._header.names, axis="columns")
        self._wanted, self._read = list(wanted), read

    def __str__(self) -> str:
        return "The frame"

    def columns(self) -> list[str]:
        return list(self._frame.columns)

    def blocks(self) -> Iterator[Rows]:
        """An empty frame gives one empty block."""
        return with_notation(self._blocks(), self._read)

    def _blocks(self) -> Iterator[Rows]:
        names = [*self._wanted, *(copy for copy, first in self._header.copies.items() if first in self._wanted)]
        size = rows_per_block(len(names))
        for start in range(0, max(len(self._frame), 1), size):
            part = self._frame.iloc[start : start + size]
            table = pa.table({name: _as_array(part[name]) for name in names})
            rows = Rows(table, str(self), "position", np.arange(start, start + len(part)))
            self._header.check_copies(rows, self._wanted)
            yield rows


def _as_array(column: pd.Series) -> pa.Array:
    if column.dtype != object:
        return pa.array(column, from_pandas=True)
    values = column.where(column.notna(), None).tolist()
    if any(isinstance(value, list | tuple | np.ndarray) for value in values):
        return pa.array([None if value is None else list(map(str, value)) for value in values])
    return values_as_array(values)
