"""The reader for each format, and those for Parquet and plain lines."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardfit.configs.errors import InputError, listed
from shardfit.configs.reading import ReadConfig, TableFormat
from shardfit.storage.delimited import CsvFile, TsvFile
from shardfit.storage.headers import Header
from shardfit.storage.json_tables import JsonFile
from shardfit.storage.rows import Rows, rows_per_block
from shardfit.storage.sources import Source, format_suffix
from shardfit.storage.table_file import TableFile, in_lists
from shardfit.storage.workbooks import WorkbookFile

_EXTENSIONS: dict[str, TableFormat] = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".xlsx": "xlsx",
    ".xlsm": "xlsx",
}


class ParquetFile(TableFile):
    format = "parquet"

    def header(self) -> Header:
        with self._open() as file:
            return self._header_of(list(self._stored_names(pq.ParquetFile(file)).values()))

    def _blocks(self) -> Iterator[Rows]:
        with self._open() as file:
            # Left to itself, Arrow buffers whole row groups, and one may be the whole file.
            parquet = pq.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False)
            stored, done = self._stored_names(parquet), 0
            header = self._header_of(list(stored.values()))
            for batch in parquet.iter_batches(rows_per_block(len(stored)), use_threads=False):
                table = pa.table(batch.select(list(stored)).columns, names=header.names)
                rows = Rows(table, str(self), "row", np.arange(done, done + len(batch)) + 1)
                header.check_copies(rows, self.used)
                yield rows
                done += len(batch)

    @staticmethod
    def _stored_names(parquet: pq.ParquetFile) -> dict[int, str]:
        # pandas saves a nameless index as a column, though it is no part of the table.
        names = enumerate(parquet.schema_arrow.names)
        return {position: name for position, name in names if not name.startswith("__index_level_")}


class TextsFile(TableFile):
    """A text on each line, whatever commas and quotes it has, for a model that takes one column."""

    format = "lines"

    def header(self) -> Header:
        if len(names := list(dict.fromkeys(self.wanted))) != 1:
            raise InputError(
                f"read.format is 'lines', which gives {self} one column, but {listed(names, 5)} are needed. "
                "Save it as a table, and leave read.format out."
            )
        return self._header_of(names)

    def _blocks(self) -> Iterator[Rows]:
        names = self.columns()
        with self.open_text() as text:
            lines = islice(enumerate(map(str.strip, text), start=1), self.read.skip_lines, None)
            for block in in_lists((each for each in lines if each[1]), rows_per_block(1)):
                numbers, texts = zip(*block, strict=True)
                yield Rows(pa.table([pa.array(texts)], names=names), str(self), "line", np.array(numbers))


_READERS: dict[str, type[TableFile]] = {
    reader.format: reader for reader in (CsvFile, TsvFile, JsonFile, ParquetFile, WorkbookFile, TextsFile)
}


def format_of(path: str) -> TableFormat | None:
    """The format that a file's extension names."""
    return _EXTENSIONS.get(format_suffix(path))


def open_tables(
    sources: Sequence[Source], read: ReadConfig, optional: str | None = None, wanted: Sequence[str] = ()
) -> list[TableFile]:
    if read.format not in (None, *_READERS):
        raise InputError(f"read.format is {read.format!r}, but tables are read as {listed(list(_READERS))}.")
    if read.format == "lines" and (tables := [source for source in sources if format_of(source.path)]):
        raise InputError(
            f"read.format is 'lines', but {tables[0]} has the extension of a table. Rename it to .txt, or leave "
            "read.format out."
        )
    return [
        _READERS[format_of(source.path) or read.format or "csv"](source, read, optional, wanted=tuple(wanted))
        for source in sources
    ]
