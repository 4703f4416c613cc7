"""Rows as they were read, and where each came from."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Protocol, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardfit.data.values.notation import Notation

BYTES_PER_BLOCK = 32 << 20
MIXED = pa.struct({"text": pa.string(), "unit": pa.string()})
"""A column of a sheet or of JSON, where a cell may be text or a stored number. Only the latter has a unit: "" or %."""

_CELLS_PER_BLOCK = 2_000_000
_MOST_ROWS_PER_BLOCK = 50_000
_FEWEST_ROWS_PER_BLOCK = 256


@dataclass(frozen=True)
class Rows:
    """A block of one file's rows. `positions` count in `unit`: lines of a text file, or rows."""

    table: pa.Table
    origin: str
    unit: str
    positions: NDArray[np.int64]
    # Empty rows of a sheet and lines with nothing but separators, which were passed over on the way to these rows.
    empty_rows: int = 0
    # Sentences for the user about how these rows were read.
    notes: tuple[str, ...] = ()
    notation: Notation = field(default_factory=Notation)
    # The positions of rows of sums that keep their place, though they are no data.
    sums: tuple[int, ...] = ()
    # Whether each row shows a notation of its own, as a file of that one row would.
    stand_alone: bool = False

    def __len__(self) -> int:
        return len(self.positions)

    def place(self, row: int) -> str:
        """Name a row's file and line, for a message."""
        return f"{self.origin}, {self.unit} {self.positions[row]}"

    @property
    def is_data(self) -> NDArray[np.bool_]:
        """Whether each row is data, and not a row of sums."""
        return ~np.isin(self.positions, self.sums)

    def where(self, keep: NDArray[np.bool_]) -> Self:
        """Return the rows whose flag in `keep` is set."""
        return replace(self, table=self.table.filter(keep), positions=self.positions[keep])

    def between(self, start: int, stop: int) -> Self:
        """Return the rows from index `start` up to `stop`."""
        return replace(self, table=self.table.slice(start, stop - start), positions=self.positions[start:stop])

    def holding(self, table: pa.Table) -> Self:
        """Return the same rows with other columns."""
        return replace(self, table=table)


class Table(Protocol):
    """Anything that rows are read from. Its `str` names it in messages."""

    def columns(self) -> list[str]: ...
    def blocks(self) -> Iterator[Rows]: ...


def mixed(text: pa.Array, units: pa.Array) -> pa.Array:
    """Make a column of text in which `units` marks the cells that store a number, or a plain one if none does."""
    return text if units.null_count == len(units) else pa.StructArray.from_arrays([text, units], fields=list(MIXED))


def as_written(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the text of a column that mixes text with stored numbers, and any other column as it is."""
    return pc.struct_field(column, "text") if column.type == MIXED else column


def text_values(column: pa.ChunkedArray | pa.Array) -> pa.Array | None:
    """Return the values that the file holds as text, and null for the rest. Other columns give None."""
    if column.type == MIXED:
        column = pc.if_else(pc.struct_field(column, "unit").is_null(), pc.struct_field(column, "text"), None)
    if not is_text(column.type):
        return None
    return (column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column).cast(pa.string())


def is_text(kind: pa.DataType) -> bool:
    """Say whether an Arrow type holds text, also through a dictionary."""
    if pa.types.is_dictionary(kind):
        kind = kind.value_type
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def rows_per_block(columns: int) -> int:
    """Choose how many rows to hold at once, so that memory follows neither a table's length nor its width."""
    return min(max(_CELLS_PER_BLOCK // max(columns, 1), _FEWEST_ROWS_PER_BLOCK), _MOST_ROWS_PER_BLOCK)


def spans(sizes: NDArray[np.int64], most_rows: int, most_bytes: float) -> Iterator[tuple[int, int]]:
    """Cut rows of these sizes into runs within both bounds. A row that is too large has a run to itself."""
    before = np.concatenate([[0], sizes.cumsum()])
    start = 0
    while start < len(sizes):
        fitting = int(np.searchsorted(before, before[start] + most_bytes, "right")) - 1
        stop = max(min(fitting, start + most_rows), start + 1)
        yield start, stop
        start = stop


def counted(count: int, unit: str = "row") -> str:
    """Write a count with its unit, as in 1 row or 1,200 rows."""
    return f"{count:,} {unit}{'' if count == 1 else 's'}"
