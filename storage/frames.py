"""A pandas frame, read as a file would be."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from shardfit.configs.errors import InputError
from shardfit.storage.readers import values_as_array
from shardfit.storage.rows import Rows, column_names, rows_per_block


class FrameTable:
    """Only the `wanted` columns are converted, so the others may hold anything."""

    def __init__(self, frame: pd.DataFrame, wanted: Sequence[str]) -> None:
        if not isinstance(frame, pd.DataFrame):
            raise InputError(f"Expected a pandas DataFrame, not {type(frame).__name__}. Wrap it in pd.DataFrame.")
        self._frame = frame.set_axis(column_names(frame.columns, str(self)), axis="columns")
        self._wanted = list(wanted)

    def __str__(self) -> str:
        return "The frame"

    def columns(self) -> list[str]:
        return list(self._frame.columns)

    def blocks(self) -> Iterator[Rows]:
        """An empty frame gives one empty block."""
        size = rows_per_block(len(self._wanted))
        for start in range(0, max(len(self._frame), 1), size):
            part = self._frame.iloc[start : start + size]
            table = pa.table({name: _as_array(part[name]) for name in self._wanted})
            yield Rows(table, str(self), "position", np.arange(start, start + len(part)))


def _as_array(column: pd.Series) -> pa.Array:
    if column.dtype != object:
        return pa.array(column, from_pandas=True)
    values = column.where(column.notna(), None).tolist()
    if any(isinstance(value, list | tuple | np.ndarray) for value in values):
        return pa.array([None if value is None else list(map(str, value)) for value in values])
    return values_as_array(values)
