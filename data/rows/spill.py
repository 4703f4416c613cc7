"""Scratch space on local disk, for data that is passed over more than once."""

import io
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardfit.core.cancellation import stop_if_cancelled
from shardfit.data.values.notation import Notation
from shardfit.data.values.rows import Rows, spans, text_values

# Encoding a text takes some hundred times its size.
_TEXT_BYTES_PER_BLOCK = 1 << 20


class Spill:
    """Numbered byte strings in one nameless file, which not even a killed process leaves behind."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="shardfit-")  # noqa: SIM115
        self._ends = [0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def put(self, content: bytes) -> int:
        """Append a byte string, and return its number."""
        stop_if_cancelled()
        self._file.seek(0, io.SEEK_END)
        self._ends.append(self._ends[-1] + self._file.write(content))
        return len(self._ends) - 2

    def get(self, number: int) -> bytes:
        """Read the byte string of this number."""
        stop_if_cancelled()
        self._file.seek(self._ends[number])
        return self._file.read(self._ends[number + 1] - self._ends[number])


class TableSpill(Spill):
    """Arrow tables, read back in the order in which they were added."""

    rows = 0

    def append(self, table: pa.Table) -> None:
        self.put(pack_table(table))
        self.rows += table.num_rows

    def __iter__(self) -> Iterator[pa.Table]:
        return (unpack_table(self.get(number)) for number in range(len(self._ends) - 1))


class _SpilledRows(NamedTuple):
    """The numbers under which a block's table and positions are in the file, and the rest of its `Rows`."""

    table: int
    positions: int
    origin: str
    unit: str
    notation: Notation


class RowsSpill(Spill):
    """Blocks of rows with their places in the files, but without their notes."""

    def __init__(self) -> None:
        super().__init__()
        self._blocks: list[_SpilledRows] = []

    def add(self, rows: Rows) -> int:
        """Append a block, and return its number."""
        table = self.put(pack_table(rows.table))
        positions = self.put(rows.positions.astype(np.int64).tobytes())
        self._blocks.append(_SpilledRows(table, positions, rows.origin, rows.unit, rows.notation))
        return len(self._blocks) - 1

    def blocks(self, numbers: Iterable[int]) -> Iterator[Rows]:
        """Read the blocks of these numbers."""
        for number in numbers:
            block = self._blocks[number]
            positions = np.frombuffer(self.get(block.positions), np.int64)
            table = unpack_table(self.get(block.table))
            yield Rows(table, block.origin, block.unit, positions, notation=block.notation)


def pack_table(table: pa.Table, options: pa.ipc.IpcWriteOptions | None = None) -> pa.Buffer:
    """Serialize a table as an Arrow stream."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    return sink.getvalue()


def unpack_table(content: bytes) -> pa.Table:
    """Read a table that `pack_table` serialized."""
    return pa.ipc.open_stream(content).read_all()


def in_blocks(tables: Iterable[pa.Table], rows: int, texts: Sequence[str] = ()) -> Iterator[pa.Table]:
    """Regroup rows into blocks whose bounds depend on the rows alone, and not on where files began and ended.

    A block has at most `rows` rows, and fewer if the values in the columns `texts` are long.
    """
    waiting: list[pa.Table] = []
    for table in tables:
        joined = pa.concat_tables([*waiting, table])
        *full, last = (joined[start:stop] for start, stop in bounded_spans(joined, rows, texts))
        yield from full
        waiting = [last]
    yield from filter(len, waiting)


def bounded_spans(table: pa.Table, rows: int, texts: Sequence[str]) -> list[tuple[int, int]]:
    """Cut a table into runs of up to so many `rows`, and fewer if its `texts` are long. An empty table is one run."""
    sizes = np.zeros(len(table), np.int64)
    for name in texts:
        column = text_values(table[name])
        if column is not None:
            sizes += np.asarray(pc.binary_length(column).fill_null(0), np.int64)
    return list(spans(sizes, rows, _TEXT_BYTES_PER_BLOCK)) or [(0, 0)]
