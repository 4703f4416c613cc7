"""Writing tables of predictions as CSV, TSV, JSON lines or Parquet."""

import csv
import json
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shardfit.configs.reading import TableFormat
from shardfit.core.errors import InputError
from shardfit.core.locations import redacted
from shardfit.data.formats.readers import WORKBOOKS, format_of
from shardfit.data.rows.spill import TableSpill
from shardfit.serving.output_files import output_file

_FORMULA = r"(?s)^[\s\pZ\pC]*(=|[+@-].)"
_SIGNED_NUMBER = r"^\s*[+-][\d.,]+([eE][+-]?\d+)?\s*$"


class TableWriter:
    """Writes tables that have the same column names, one after another.

    A spreadsheet runs a CSV cell such as `=1+2` as a formula. Unless `verbatim`, such a cell gets an
    apostrophe in front, and is counted in `escaped`.
    """

    def __init__(self, *, verbatim: bool) -> None:
        self._verbatim = verbatim
        self.escaped = 0

    def to_url(self, tables: Iterable[pa.Table], url: str) -> None:
        """Write a file, whose extension chooses the format and any compression."""
        format_ = format_of(url)
        if format_ is None or format_ in WORKBOOKS:
            raise InputError(
                f"The output {redacted(url)} names no format that is written. End it in .csv, .tsv, .jsonl or .parquet."
            )
        with output_file(url) as file:
            self.to_stream(tables, file, format_)

    def to_stream(self, tables: Iterable[pa.Table], file: IO[bytes], format_: TableFormat = "csv") -> None:
        """Write the tables to an open binary file, in the given format."""
        writers: dict[TableFormat, Callable[[], None]] = {
            "csv": lambda: self._delimited(tables, file, ","),
            "tsv": lambda: self._delimited(tables, file, "\t"),
            "jsonl": lambda: _json_lines(tables, file),
            "parquet": lambda: _parquet(tables, file),
        }
        writers[format_]()

    def _delimited(self, tables: Iterable[pa.Table], file: IO[bytes], delimiter: str) -> None:
        """Write the tables as CSV or TSV, under one header line."""
        for position, table in enumerate(tables):
            if position == 0:
                file.write(_as_lines([self._cells(pa.chunked_array([table.column_names]))], delimiter))
            file.write(_as_lines(zip(*map(self._cells, table.columns), strict=True), delimiter))

    def _cells(self, column: pa.ChunkedArray) -> list[object]:
        """Return a column's values, with an apostrophe before each text that a spreadsheet would run as a formula.

        Signed numbers stay as they are, and with `verbatim` all texts do. `escaped` counts the changed cells.
        """
        if pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        if not self._verbatim and column.type in (pa.string(), pa.large_string(), pa.string_view()):
            column = column.cast(pa.string())
            risky = pc.and_not(
                pc.match_substring_regex(column, _FORMULA), pc.match_substring_regex(column, _SIGNED_NUMBER)
            )
            self.escaped += pc.sum(risky).as_py() or 0
            column = pc.if_else(risky, pc.binary_join_element_wise("'", column, ""), column)
        return list(column.to_pylist())


def _as_lines(rows: Iterable[Sequence[object]], delimiter: str) -> bytes:
    """Join each row's cells into a line that ends in a line feed."""
    lines: list[str] = []
    # The csv module quotes only the line breaks that its own line end has, so it is given both.
    csv.writer(SimpleNamespace(write=lines.append), delimiter=delimiter, lineterminator="\r\n").writerows(rows)
    return "".join(line.removesuffix("\r\n") + "\n" for line in lines).encode()


def _json_lines(tables: Iterable[pa.Table], file: IO[bytes]) -> None:
    """Write each row as a line of JSON, with null for NaN."""
    for table in tables:
        # JSON has no NaN.
        records = ({key: None if value != value else value for key, value in row.items()} for row in table.to_pylist())
        file.write("".join(json.dumps(each, ensure_ascii=False, default=str) + "\n" for each in records).encode())


def _parquet(tables: Iterable[pa.Table], file: IO[bytes]) -> None:
    """Write Parquet by way of a scratch file, since the one schema is known only after the last table."""
    with TableSpill() as spill:
        schemas: dict[pa.Schema, None] = {}
        for table in tables:
            spill.append(table)
            schemas[table.schema.remove_metadata()] = None
        schema = pa.schema([common_field(fields) for fields in zip(*schemas, strict=True)])
        with pq.ParquetWriter(file, schema) as writer:
            for table in spill:
                writer.write_table(table.cast(schema))


def common_field(fields: Iterable[pa.Field]) -> pa.Field:
    """Find a field that holds the values of all these, which share a name."""
    schemas = [pa.schema([field]) for field in fields]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").field(0)
    except pa.ArrowTypeError:  # Numbers in one file and words in the next.
        return pa.field(schemas[0].names[0], pa.string())
