"""Rows as they were read, and where each came from."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardfit.configs.errors import InputError, listed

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
    # Lines with nothing but separators, which were passed over on the way to these rows.
    empty_rows: int = 0
    # Where a quoted value starts that may have swallowed the rows after it.
    swallowing_lines: tuple[int, ...] = ()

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


def column_names(header: Sequence[object], origin: str) -> list[str]:
    """Trimmed names. A nameless column, such as the index that pandas saves, is named as pandas names it."""
    names = [str(name).strip() or f"Unnamed: {position}" for position, name in enumerate(header)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(
            f"{origin} has more than one column named {listed(repeated)}. Rename them, or set read.columns "
            "if the first line is data and not a header."
        )
    return names
