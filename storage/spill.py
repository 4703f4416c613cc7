"""Scratch space on local disk, for data that is passed over more than once."""

import io
import tempfile
from collections.abc import Iterable, Iterator
from typing import Self

import pyarrow as pa

from shardfit.configs.cancellation import stop_if_cancelled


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
        stop_if_cancelled()
        self._file.seek(0, io.SEEK_END)
        self._ends.append(self._ends[-1] + self._file.write(content))
        return len(self._ends) - 2

    def get(self, number: int) -> bytes:
        stop_if_cancelled()
        self._file.seek(self._ends[number])
        return self._file.read(self._ends[number + 1] - self._ends[number])


class TableSpill(Spill):
    """Arrow tables, read back in the order in which they were added."""

    rows = 0

    def append(self, table: pa.Table) -> None:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        self.put(sink.getvalue())
        self.rows += table.num_rows

    def __iter__(self) -> Iterator[pa.Table]:
        for number in range(len(self._ends) - 1):
            yield pa.ipc.open_stream(self.get(number)).read_all()


def in_blocks(tables: Iterable[pa.Table], rows: int) -> Iterator[pa.Table]:
    """The same rows in blocks of one size, so that nothing depends on where files began and ended."""
    waiting: list[pa.Table] = []
    for table in tables:
        waiting.append(table)
        while sum(map(len, waiting)) >= rows:
            joined = pa.concat_tables(waiting)
            yield joined.slice(0, rows)
            waiting = [joined.slice(rows)]
    if sum(map(len, waiting)):
        yield pa.concat_tables(waiting)
