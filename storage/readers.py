"""Streaming readers for CSV, TSV, JSON Lines and Parquet. They split files into rows and judge no value."""

import csv
import io
import json
import lzma
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from typing import IO, Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardfit.configs.errors import InputError, listed
from shardfit.configs.schema import ReadConfig, TableFormat
from shardfit.storage.rows import Rows, column_names, rows_per_block
from shardfit.storage.sources import Source, format_suffix

Item = TypeVar("Item")

_EXTENSIONS: dict[str, TableFormat] = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
}
_LINES_THAT_NAME_KEYS = 10_000
_LONGEST_VALUE = 1 << 24


@dataclass(frozen=True)
class TableFile:
    """A file of rows. One with no header may lack the column `optional`."""

    source: Source
    read: ReadConfig
    optional: str | None = None

    format: ClassVar[str]

    def __str__(self) -> str:
        return str(self.source)

    def columns(self) -> list[str]:
        """The column names, from the start of the file alone."""
        raise NotImplementedError

    def blocks(self) -> Iterator[Rows]:
        raise NotImplementedError

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        try:
            with self.source.open() as file:
                yield file
        except UnicodeError as error:
            raise InputError(
                f"{self} is not {self.read.encoding} text. Set read.encoding to its encoding, such as cp1252 "
                "or utf-16, or save it as CSV, TSV, JSON Lines or Parquet."
            ) from error
        except (OSError, EOFError, zlib.error, lzma.LZMAError, pa.ArrowException) as error:
            raise InputError(
                f"Cannot read {self} as {self.format}: {str(error).rstrip('.')}. Check that it is complete, and "
                "that its extension matches its content."
            ) from error

    @contextmanager
    def open_text(self) -> Iterator[IO[str]]:
        # utf-8-sig also reads files without a byte-order mark.
        encoding = "utf-8-sig" if self.read.encoding.lower() in ("utf-8", "utf8") else self.read.encoding
        with self._open() as file:
            yield io.TextIOWrapper(file, encoding=encoding, newline="")

    def _empty(self) -> InputError:
        return InputError(f"{self} is empty. Give a file with column names and rows.")


class _Record(NamedTuple):
    line: int
    fields: list[str]
    # Whether it spans lines that each have as many separators as a row, as between two stray quotes.
    swallows: bool

    @property
    def is_filled(self) -> bool:
        return any(map(str.strip, self.fields))


def _swallows_rows(fields: list[str], extra_lines: int, delimiter: str) -> bool:
    # Prose of two or three lines may well have the right number of commas by chance.
    if extra_lines < (1 if delimiter == "\t" else 3):
        return False
    return "".join(fields).count(delimiter) == extra_lines * (len(fields) - 1) > 0


class CsvFile(TableFile):
    format = "csv"
    delimiters = ",;\t|"

    def columns(self) -> list[str]:
        with self.open_text() as text:
            return self._split_header(self._records(text))[0]

    def blocks(self) -> Iterator[Rows]:
        with self.open_text() as text:
            names, records = self._split_header(self._records(text))
            for block in in_lists(records, rows_per_block(len(names))):
                # In a table of one column, "" is how a missing value is written.
                lines = [each for each in block if len(each.fields) > 1 or each.is_filled or len(names) == 1]
                filled = [each for each in lines if each.is_filled or len(names) == 1]
                yield self._as_rows(names, filled, empty_rows=len(lines) - len(filled))

    def _records(self, text: IO[str]) -> Iterator[_Record]:
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_VALUE))
        opening = []
        for line in text:
            opening.append(line)
            if line.strip():
                break
        delimiter = self.read.delimiter or max(self.delimiters, key="".join(opening).count)
        reader = csv.reader(
            chain(opening, text),
            delimiter=delimiter,
            quoting=csv.QUOTE_MINIMAL if self.read.quotes else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=True,
        )
        start = 1
        try:
            for fields in reader:
                if fields:
                    yield _Record(start, fields, _swallows_rows(fields, reader.line_num - start, delimiter))
                start = reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{self}, line {start}: cannot split the row ({error}). Close the quote that opens there and "
                "double any quote inside a quoted value, or set read.quotes to false if quotes are plain text."
            ) from error

    def _split_header(self, records: Iterator[_Record]) -> tuple[list[str], Iterator[_Record]]:
        first = next((record for record in records if record.is_filled), None)
        if first is None:
            raise self._empty()
        header, given = [field.strip() for field in first.fields], self.read.columns
        # A model trained on files with no header can still be given one that has it.
        if given is None or len(set(given) & set(header)) > len(given) / 2:
            return column_names(header, str(self)), records
        names = [name for name in given if name != self.optional or len(header) >= len(given)]
        if len(names) != len(header):
            raise InputError(
                f"{self}, line {first.line} has {len(header)} fields, but read.columns names {len(given)}. "
                "Name every column, and remove any title above the rows."
            )
        return column_names(names, "read.columns"), chain([first], records)

    def _as_rows(self, names: list[str], records: list[_Record], empty_rows: int) -> Rows:
        for line, fields, _ in records:
            if len(fields) != len(names):
                raise InputError(
                    f"{self}, line {line} has {len(fields)} fields, but the table has {len(names)} columns. "
                    "Mend the line, quote values that hold the separator, or set read.delimiter."
                )
        cells = pa.array([record.fields for record in records], pa.list_(pa.string())).values
        firsts = np.arange(len(records)) * len(names)
        table = pa.table({name: cells.take(firsts + position) for position, name in enumerate(names)})
        lines = np.array([record.line for record in records], np.int64)
        return Rows(table, str(self), "line", lines, empty_rows, tuple(each.line for each in records if each.swallows))


class TsvFile(CsvFile):
    format = "tsv"
    delimiters = "\t"


class JsonLinesFile(TableFile):
    format = "jsonl"

    def columns(self) -> list[str]:
        return column_names(self._keys(), str(self))

    def blocks(self) -> Iterator[Rows]:
        keys = self._keys()
        known, names = set(keys), column_names(keys, str(self))
        for block in in_lists(self._records(), rows_per_block(len(keys))):
            for line, record in block:
                if not record.keys() <= known:
                    raise InputError(
                        f"{self}, line {line} has the key {min(record.keys() - known)!r}, which the first "
                        f"{_LINES_THAT_NAME_KEYS:,} lines lack. Add it to the first line, as null."
                    )
            columns = [values_as_array([record.get(key) for _, record in block]) for key in keys]
            yield Rows(pa.table(columns, names=names), str(self), "line", np.array([line for line, _ in block]))

    def _keys(self) -> list[str]:
        records = islice(self._records(), _LINES_THAT_NAME_KEYS)
        keys = list(dict.fromkeys(key for _, record in records for key in record))
        if not keys:
            raise self._empty()
        return keys

    def _records(self) -> Iterator[tuple[int, dict[str, Any]]]:
        with self.open_text() as text:
            for number, line in enumerate(text, start=1):
                if line.strip():
                    yield number, self._parse(line, number)

    def _parse(self, line: str, number: int) -> dict[str, Any]:
        advice = 'JSON Lines has one whole object on each line, such as {"age": 39}.'
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise InputError(f"{self}, line {number} is not valid JSON: {error.msg}. {advice}") from error
        if not isinstance(record, dict):
            raise InputError(f"{self}, line {number} is not an object. {advice}")
        return record


class ParquetFile(TableFile):
    format = "parquet"

    def columns(self) -> list[str]:
        with self._open() as file:
            return column_names(self._stored_names(pq.ParquetFile(file)), str(self))

    def blocks(self) -> Iterator[Rows]:
        with self._open() as file:
            # Left to itself, Arrow buffers whole row groups, and one may be the whole file.
            parquet = pq.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False)
            stored, done = self._stored_names(parquet), 0
            for batch in parquet.iter_batches(rows_per_block(len(stored)), use_threads=False):
                table = pa.table(batch.select(stored).columns, names=column_names(stored, str(self)))
                yield Rows(table, str(self), "row", np.arange(done, done + len(batch)) + 1)
                done += len(batch)

    @staticmethod
    def _stored_names(parquet: pq.ParquetFile) -> list[str]:
        # pandas saves a nameless index as a column, though it is no part of the table.
        return [name for name in parquet.schema_arrow.names if not name.startswith("__index_level_")]


_READERS: dict[str, type[TableFile]] = {
    reader.format: reader for reader in (CsvFile, TsvFile, JsonLinesFile, ParquetFile)
}


def format_of(path: str) -> TableFormat | None:
    """The format that a file's extension names."""
    return _EXTENSIONS.get(format_suffix(path))


def open_tables(sources: Iterable[Source], read: ReadConfig, optional: str | None = None) -> list[TableFile]:
    if read.format not in (None, *_READERS):
        raise InputError(f"read.format is {read.format!r}, but tables are read as {listed(list(_READERS))}.")
    return [_READERS[format_of(source.path) or read.format or "csv"](source, read, optional) for source in sources]


def values_as_array(values: Sequence[Any]) -> pa.Array:
    """Python values as one column. Values of several types become the text that a CSV file would hold."""
    kinds = set(map(type, values)) - {type(None)}
    fits_a_float = kinds <= {int, float} and all(abs(value) < 2**53 for value in values if type(value) is int)
    if fits_a_float or kinds == {str} or kinds == {bool}:
        return pa.array(values)
    return pa.array(list(map(_as_text, values)), pa.string())


def _as_text(value: Any) -> str | None:
    if value is None or value != value:  # NaN
        return None
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value)


def in_lists(items: Iterator[Item], size: int) -> Iterator[list[Item]]:
    while block := list(islice(items, size)):
        yield block
