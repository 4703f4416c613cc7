"""A query's whole result on local disk, and the Parquet file that it gives."""

import hashlib
import pickle
import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from decimal import Decimal
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from shardfit.core.cancellation import stop_if_cancelled
from shardfit.data.rows.spill import Spill
from shardfit.data.sql.column_types import ColumnType
from shardfit.data.tables.headers import folded
from shardfit.data.tables.table_file import in_lists

Row = tuple[Any, ...]

_CELLS_PER_BLOCK = 100_000
_BYTES_PER_BLOCK = 4 << 20
_FIRST_BLOCK = 16
_BLOCK_GROWTH = 4
_BIRTH = re.compile(r"birth|born|^dob$")
_CALENDAR = ("year", "quarter", "month", "week", "day")


class Result(Spill):
    """A query's rows, in blocks on disk. What is pickled here stays in nameless files of this process."""

    def __init__(self, names: Sequence[str], version: int | None = None) -> None:
        super().__init__()
        # Of the Delta table that the rows are from.
        self.version = version
        self._columns = [ColumnType(name) for name in names]
        self._most_rows = _CELLS_PER_BLOCK // len(names) + 1
        self._blocks: list[int] = []
        self.rows = 0
        self.next_block = _FIRST_BLOCK

    def add(self, rows: Sequence[Sequence[Any]]) -> None:
        """Store a block of rows, and set `next_block` to how many to fetch next."""
        columns = zip(self._columns, zip(*rows, strict=True), strict=True)
        packed = pickle.dumps([column.add(values) for column, values in columns])
        self._blocks.append(self.put(packed))
        self.rows += len(rows)
        fitting_rows = _BYTES_PER_BLOCK * len(rows) // len(packed) + 1
        self.next_block = min(self._most_rows, _BLOCK_GROWTH * len(rows), fitting_rows)

    def write(self, file: IO[bytes]) -> None:
        """Write Parquet, in the order of the query."""
        self._write(file, self._rows())

    def write_sorted(self, file: IO[bytes], time: str | None) -> None:
        """Write Parquet, sorted so that the same rows in any order give the same bytes."""
        keys = self._sort_columns(time)
        names = ", ".join([*(f"key{at}" for at in keys), "hash"])
        entries = ((*(_sortable(row[at]) for at in keys), _hash(row), pickle.dumps(row)) for row in self._rows())
        # A database with no name is a private temporary file, and SQLite sorts on disk.
        with closing(sqlite3.connect("")) as sorter:
            sorter.execute("PRAGMA temp_store = FILE")
            sorter.execute(f"CREATE TEMP TABLE entries ({names}, packed)")
            sorter.executemany(f"INSERT INTO entries VALUES ({'?, ' * len(keys)}?, ?)", entries)
            in_order = sorter.execute(f"SELECT packed FROM entries ORDER BY {names}")
            self._write(file, (pickle.loads(packed) for (packed,) in in_order))

    def _sort_columns(self, time: str | None) -> list[int]:
        """Choose the columns to sort by, as indices: those that best tell the order in which the rows came.

        They are the `time` column, a serial id, a column of dates and the parts of a date, as far as the result has
        them. The data checks tell a season from a fault by how alike neighbouring rows are. So shuffled rows would stop
        sound nights, and rows that were sorted by any other column would excuse its faults.
        """
        columns = self._columns
        names = [folded(column.name) for column in self._columns]
        given = [at for at, name in enumerate(names) if time and name == folded(time)]
        ids = [at for at, name in enumerate(names) if name == "id" or (at == 0 and name.endswith("_id"))]
        serial = [at for at in ids if columns[at].may_be_serial(self.rows)]
        # One that is often empty, as the day of a cancellation is, would sort the rows by their outcome.
        dates = [at for at, each in enumerate(columns) if each.holds_dates and each.nulls < self.rows / 10]
        dates = [at for at in dates if not _BIRTH.search(names[at])]
        calendar = [names.index(name) for name in _CALENDAR if name in names]
        calendar = [at for at in calendar if columns[at].holds_integers]
        return list(dict.fromkeys([*given[:1], *serial[:1], *dates[:1], *calendar]))

    def _rows(self) -> Iterator[Row]:
        """Read the rows back from disk, in the order of the query."""
        for block in self._blocks:
            yield from zip(*pickle.loads(self.get(block)), strict=True)

    def _write(self, file: IO[bytes], rows: Iterator[Row]) -> None:
        """Write rows as Parquet, a block at a time, in the types that hold all of each column's values."""
        schema = pa.schema([(column.name, column.arrow) for column in self._columns])
        with pq.ParquetWriter(file, schema) as writer:
            for block in in_lists(rows, self._most_rows, _text_length):
                stop_if_cancelled()
                columns = zip(self._columns, zip(*block, strict=True), strict=True)
                writer.write_table(pa.table([column.converted(values) for column, values in columns], schema=schema))


def _hash(row: Row) -> bytes:
    """Hash a row's text, since equal rows may pickle differently."""
    return hashlib.blake2b(repr(row).encode(), digest_size=16).digest()


def _text_length(row: Row) -> int:
    """Count the characters of a row's texts, as an estimate of its size."""
    return sum([len(value) for value in row if type(value) is str])


def _sortable(value: Any) -> float | str | None:
    """Convert a value to a type that SQLite can store and sort."""
    if isinstance(value, int | float | Decimal):
        return float(value)
    return None if value is None else str(value)
