"""Writing a file as it was when it had only some of its rows."""

import csv
import io
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from shardfit.data.formats.delimited import CsvFile
from shardfit.data.values.rows import MIXED, Rows
from shardfit.flows.backtesting.timed_rows import TimedRows
from shardfit.storage.fs.store import Store

_LONGEST_STEM = 40
_POSITION_DIGITS = 6


def write_cut_files(rows: TimedRows, positions: Sequence[int], start: float, end: float, folder: Store) -> list[str]:
    """Copy the files at these `positions` into the folder, with only their rows from the time `start` to before `end`.

    Returns the locations of the copies that have any rows. Each keeps its name from night to night, as an export that
    grows does. Other files in the folder are deleted.
    """
    names = []
    for position in positions:
        times = rows.times[position]
        wanted = (times >= start) & (times < end)
        if not wanted.any():
            continue
        file = rows.files[position]
        table = _rows_where(rows.blocks[position], wanted)
        stem = f"{position:0{_POSITION_DIGITS}d}-{_plain_stem(file.source.path)}"
        if isinstance(file, CsvFile):
            name = f"{stem}.{file.format}"
            content = _as_text(table, file, rows.blocks[position][0].notation.delimiter)
        else:
            name = f"{stem}.parquet"
            content = _as_parquet(table)
        # A file that is left as it is need not be hashed again.
        if not folder.exists(name) or folder.read(name) != content:
            folder.write(name, content)
        names.append(name)
    folder.delete(set(folder.names()) - set(names))
    return [(folder / name).url for name in names]


def with_plain_names(message: str, folder: Store) -> str:
    """Shorten each location of a copy under `folder` to the name of the user's own file, which is the one to repair."""
    return re.sub(rf"{re.escape(folder.url)}/\w+/\w+/\d{{{_POSITION_DIGITS}}}-", "", message)


def _plain_stem(path: str) -> str:
    """Give enough of a file's name for a message about its cut copy to be understood."""
    name = path.partition("?")[0].rpartition("/")[2]
    return re.sub(r"[^\w-]", "_", name.partition(".")[0])[:_LONGEST_STEM]


def _rows_where(blocks: Sequence[Rows], wanted: NDArray[np.bool_]) -> pa.Table:
    """Join a file's blocks into one table, and keep the `wanted` rows."""
    mixed = {field.name for rows in blocks for field in rows.table.schema if field.type == MIXED}
    tables = [_as_mixed(rows.table, mixed) for rows in blocks]
    return pa.concat_tables(tables, promote_options="permissive").filter(wanted)


def _as_mixed(table: pa.Table, names: set[str]) -> pa.Table:
    """Convert the named columns to the type MIXED, so that the table can be joined with blocks that have that type.

    MIXED is for a column in which a sheet or JSON stores both text and numbers.
    """
    for position, field in enumerate(table.schema):
        if field.name in names and field.type != MIXED:
            text = table[position].combine_chunks().cast(pa.string())
            column = pa.StructArray.from_arrays([text, pa.nulls(len(text), pa.string())], fields=list(MIXED))
            table = table.set_column(position, field.name, column)
    return table


def _as_text(table: pa.Table, file: CsvFile, delimiter: str | None) -> bytes:
    """Write a table as delimited text that is read with the same settings as the `file` it came from.

    The delimiter stays, since it hints at a decimal mark.
    """
    read = file.read
    text = io.StringIO()
    text.write("\n" * read.skip_lines)
    separator = delimiter or file.usual_delimiter
    if read.quotes is False:
        writer = csv.writer(text, delimiter=separator, quoting=csv.QUOTE_NONE, quotechar=None)
    else:
        writer = csv.writer(text, delimiter=separator)
    if not read.columns:
        writer.writerow(table.column_names)
    writer.writerows(zip(*(column.to_pylist() for column in table.columns), strict=True))
    return text.getvalue().encode(read.encoding)


def _as_parquet(table: pa.Table) -> bytes:
    content = io.BytesIO()
    pq.write_table(table, content)
    return content.getvalue()
