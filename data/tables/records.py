"""The lines of a text file or the rows of a sheet, split into fields."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardfit.data.values.rows import mixed


class RawRow(NamedTuple):
    """One record of a text file or row of a sheet, with the number of its first line."""

    line: int
    fields: list[str]
    # Whether the record before it is empty. Only `RawBlock.last_records` tells.
    follows_a_gap: bool = False

    @property
    def filled(self) -> int:
        """How many of its fields hold anything."""
        return sum(bool(field.strip()) for field in self.fields)


@dataclass(frozen=True)
class RawBlock:
    """Consecutive records: each one's fields and first line, and notes on them for the user."""

    fields: pa.ListArray
    lines: NDArray[np.int64]
    notes: tuple[str, ...] = ()
    # Of a sheet: for each field that stores a number, its unit.
    units: pa.Array | None = None
    # Whether the file stops within the last line.
    lacks_line_end: bool = False

    @classmethod
    def of(cls, records: Sequence[RawRow], notes: Sequence[str] = ()) -> Self:
        fields = pa.array([record.fields for record in records], pa.list_(pa.string()))
        return cls(fields, np.array([record.line for record in records], np.int64), tuple(notes))

    @cached_property
    def filled_before(self) -> NDArray[np.int32]:
        """A running count of the fields that hold anything: one entry before each field, and a last one for all."""
        cells = self.fields.values
        is_filled = (np.asarray(pc.binary_length(cells)) > 0) & ~np.asarray(pc.utf8_is_space(cells))
        return np.concatenate([np.zeros(1, np.int32), is_filled.cumsum(dtype=np.int32)])

    @property
    def is_filled(self) -> NDArray[np.bool_]:
        """Whether each record holds anything."""
        return np.asarray(np.diff(self.filled_before[np.asarray(self.fields.offsets)]) > 0)

    def take(self, places: pa.Array | NDArray[np.int32]) -> pa.Array:
        """Return the fields at these places, and an empty one where a place is null.

        Places count through the fields of all records. For a sheet, the column also marks the cells that store a
        number, each with its unit.
        """
        cells = self.fields.values.take(places).fill_null("")
        return cells if self.units is None else mixed(cells, self.units.take(places))

    def last_records(self, count: int, *, follows_a_gap: bool) -> list[RawRow]:
        """Return up to `count` of the last records that hold anything, each flagged if the one before it is empty.

        `follows_a_gap` gives that flag for the block's first record.
        """
        gaps = np.concatenate([[follows_a_gap], ~self.is_filled])
        places = np.flatnonzero(self.is_filled)
        places = places[max(len(places) - count, 0) :]
        fields = self.fields.take(places).to_pylist()
        return list(map(RawRow, self.lines[places].tolist(), fields, gaps[places].tolist()))
