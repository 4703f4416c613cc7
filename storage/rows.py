"""Rows as they were read, and where each came from."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardfit.configs.reading import DateOrder
from shardfit.storage.number_forms import Mark

_CELLS_PER_BLOCK = 2_000_000
_MOST_ROWS_PER_BLOCK = 50_000
_FEWEST_ROWS_PER_BLOCK = 256


@dataclass(frozen=True)
class Notation:
    """By column, the decimal mark of its numbers and the order of its dates, where its file shows them."""

    marks: Mapping[str, Mark] = field(default_factory=dict)
    orders: Mapping[str, DateOrder] = field(default_factory=dict)


@dataclass(frozen=True)
class Rows:
    """A block of one file's rows. `positions` count in `unit`: lines of a text file, or rows."""

    table: pa.Table
    origin: str
    unit: str
    positions: NDArray[np.int64]
    # Lines with nothing but separators, which were passed over on the way to these rows.
    empty_rows: int = 0
    # Sentences for the user about how these rows were read.
    notes: tuple[str, ...] = ()
    notation: Notation = field(default_factory=Notation)

    def __len__(self) -> int:
        return len(self.positions)

    def place(self, row: int) -> str:
        return f"{self.origin}, {self.unit} {self.positions[row]}"

    def where(self, keep: NDArray[np.bool_]) -> Self:
        return replace(self, table=self.table.filter(keep), positions=self.positions[keep])


class Table(Protocol):
    """Anything that rows are read from. Its `str` names it in messages."""

    def columns(self) -> list[str]: ...
    def blocks(self) -> Iterator[Rows]: ...


def rows_per_block(columns: int) -> int:
    """How many rows to hold at once, so that memory follows neither the length nor the width of a table."""
    return min(max(_CELLS_PER_BLOCK // max(columns, 1), _FEWEST_ROWS_PER_BLOCK), _MOST_ROWS_PER_BLOCK)


def counted(count: int, unit: str = "row") -> str:
    return f"{count:,} {unit}{'' if count == 1 else 's'}"
