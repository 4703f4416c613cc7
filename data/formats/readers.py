"""The reader for each format, and the one for plain lines."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import pyarrow as pa

from shardfit.configs.reading import ReadConfig, TableFormat
from shardfit.core.errors import InputError, listed
from shardfit.data.formats.delimited import CsvFile, TsvFile
from shardfit.data.formats.json_tables import JsonFile
from shardfit.data.formats.parquet_tables import ParquetFile
from shardfit.data.formats.workbooks import OdsFile, XlsFile, XlsxFile
from shardfit.data.tables.headers import Header
from shardfit.data.tables.table_file import TableFile, in_lists
from shardfit.data.tables.totals import Sums
from shardfit.data.values.rows import Rows, rows_per_block
from shardfit.storage.fs.sources import Source, format_suffix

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
    ".xls": "xls",
    ".ods": "ods",
}
WORKBOOKS = ("xlsx", "xls", "ods")


class TextsFile(TableFile):
    """A file with a text on each line, whatever commas and quotes it has, for a model that takes one column."""

    format = "lines"

    def _header(self) -> Header:
        """Name the file's only column after the one that the model takes, and refuse a model that takes more."""
        names = list(dict.fromkeys(self.wanted))
        if len(names) != 1:
            raise InputError(
                f"read.format is 'lines', which gives {self} one column, but {listed(names, 5)} are needed. "
                "Save it as a table, and leave read.format out."
            )
        return self._header_of(names)

    def _blocks(self) -> Iterator[Rows]:
        """Yield the trimmed lines after read.skip_lines, as blocks of one column."""
        names = self.columns()
        with self.open_text() as text:
            lines = islice(enumerate(map(str.strip, text), start=1), self.read.skip_lines, None)
            for block in in_lists(lines, rows_per_block(1), lambda line: len(line[1])):
                numbers, texts = zip(*block, strict=True)
                yield Rows(pa.table([pa.array(texts)], names=names), str(self), "line", np.array(numbers))


_READERS: dict[str, type[TableFile]] = {
    reader.format: reader for reader in (CsvFile, TsvFile, JsonFile, ParquetFile, XlsxFile, XlsFile, OdsFile, TextsFile)
}


def format_of(path: str) -> TableFormat | None:
    """Return the format that a file's extension names, if any."""
    return _EXTENSIONS.get(format_suffix(path))


def open_tables(
    sources: Sequence[Source],
    read: ReadConfig,
    optional: str | None = None,
    wanted: Sequence[str] = (),
    sums: Sums = "none",
) -> list[TableFile]:
    """Make a reader for each file: by its extension, or else by read.format, or else for CSV."""
    if read.format not in (None, *_READERS):
        raise InputError(f"read.format is {read.format!r}, but tables are read as {listed(list(_READERS))}.")
    if read.format == "lines" and (tables := [source for source in sources if format_of(source.path)]):
        raise InputError(
            f"read.format is 'lines', but {tables[0]} has the extension of a table. Rename it to .txt, or leave "
            "read.format out."
        )
    readers = [_READERS[format_of(source.path) or read.format or "csv"] for source in sources]
    return [
        reader(source, read, optional, wanted=tuple(wanted), sums=sums)
        for reader, source in zip(readers, sources, strict=True)
    ]
