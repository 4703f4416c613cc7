"""CSV and TSV files, in the dialect that each was saved in."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardfit.core.errors import InputError
from shardfit.core.limits import LONGEST_LINE, LONGEST_VALUE, MOST_COLUMNS
from shardfit.data.tables.dialects import (
    DELIMITERS,
    QUOTED_VALUE,
    Dialect,
    choose_delimiter,
    opening_records,
    quotes_are_text,
)
from shardfit.data.tables.grids import OPENING_RECORDS, Grid, find_start
from shardfit.data.tables.headers import Header
from shardfit.data.tables.records import RawBlock, RawRow
from shardfit.data.tables.table_file import TableFile
from shardfit.data.values.notation import Notation
from shardfit.data.values.rows import Rows, rows_per_block

_OPENING_CHARACTERS = 1 << 20
_SHOWN_CHARACTERS = 20
# So many lines of prose may have the commas of a row without a note being worth it.
_MOST_LINES_BY_CHANCE = 3
_FEWEST_COUNTED_ROWS = 3


class CsvFile(TableFile):
    format = "csv"
    usual_delimiter = ","

    def _header(self) -> Header:
        with self._table() as (grid, _, _):
            return grid.header

    def _blocks(self) -> Iterator[Rows]:
        """Split the lines below the header into blocks of rows."""
        with self._table() as (grid, splitter, title):
            width = len(grid.header.names)
            # A table of one column shows no separator.
            notation = Notation(delimiter=splitter.dialect.delimiter if width > 1 else None)
            yield from grid.rows(splitter.blocks(width), title, notation)

    @contextmanager
    def _table(self) -> Iterator[tuple[Grid, "_Splitter", Sequence[RawRow]]]:
        """Find the dialect and the header from the first lines, and yield (grid, splitter, title rows).

        The grid has the columns' names, the splitter cuts the lines below the header into fields, and title rows are
        any above the table. A header that lacks a cell for R's row names gets an empty one. `optional` is the target's
        column in a file for prediction, which may be absent.
        """
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_VALUE))
        with self._lines() as lines:
            top = _take_lines(lines, OPENING_RECORDS, _OPENING_CHARACTERS)
            dialect = self._dialect(top)
            top_line = self.read.skip_lines + 1
            if not (opening := opening_records(top, dialect, top_line)):
                raise self._empty()
            start = find_start(opening, self.wanted, self.read.columns)
            first = opening[start.position]
            if dialect.delimiter == "\t" and self.read.quotes is None:
                with self._lines() as again:
                    if quotes_are_text(islice(again, first.line - top_line, None)):
                        dialect = replace(dialect, quotes=False)
            if not start.is_header and not start.position and len(first.fields) == 1:
                # With one column and no header, a blank line at the top is a row too.
                first = first._replace(line=top_line)
            below = top[first.line - top_line :]
            splitter = _Splitter(self, chain(below, lines), dialect, first.line)
            if start.is_header:
                first = splitter.record()
                if _has_row_names(first, opening[start.position + 1 :], below):
                    first = first._replace(fields=["", *first.fields])
            elif self.optional not in (self.read.columns or ()):
                # Where the target may be absent, only the first row's width tells whether it is.
                first = _filled_up(first, opening[start.position :], len(self.read.columns or ()))
            yield Grid.of(self, "line", first, is_header=start.is_header), splitter, opening[: start.position]

    @contextmanager
    def _lines(self) -> Iterator[Iterator[str]]:
        """Open the file, and yield its lines after read.skip_lines."""
        with self.open_text() as text:
            yield self._without_nul(islice(text, self.read.skip_lines, None))

    def _without_nul(self, lines: Iterator[str]) -> Iterator[str]:
        """Pass the lines on, and refuse one with a NUL character, which shows damage or a wrong encoding."""
        for number, line in enumerate(lines, start=self.read.skip_lines + 1):
            if "\0" in line:
                near = line[: line.index("\0") + 1][-_SHOWN_CHARACTERS:]
                raise InputError(
                    f"{self}, line {number} holds a NUL character, in {near!r}. Remove it, or export the file again "
                    "if it is damaged. If every line has some, set read.encoding, as to utf-16."
                )
            yield line

    def _dialect(self, top: list[str]) -> Dialect:
        """Take the separator from read.delimiter, or else choose it from the `top` lines of the file."""
        dialect = Dialect(self.read.delimiter or self.usual_delimiter, self.read.quotes is not False)
        return dialect if self.read.delimiter else choose_delimiter(top, dialect, self.wanted, self.read.columns)


class TsvFile(CsvFile):
    format = "tsv"
    usual_delimiter = "\t"


class _Splitter:
    """A splitter of a file's lines into records. `line` is the number of the first."""

    def __init__(self, file: TableFile, lines: Iterator[str], dialect: Dialect, line: int) -> None:
        self._file = file
        self._lines = lines
        self.dialect = dialect
        self._line = line
        # Warnings about quoted values that span many lines, kept until they go out with their block.
        self._notes: list[str] = []
        # The table's width, which `blocks` sets.
        self._columns = 0

    def record(self) -> RawRow:
        """Split off the next record alone."""
        return self._split_quoted([next(self._lines)])[0]

    def blocks(self, columns: int) -> Iterator[RawBlock]:
        """Split the remaining lines, a block at a time, for a table of so many columns.

        Arrow splits a plain block. One with quotes, a very long line or spaces as its delimiter takes the slower csv
        module.
        """
        self._columns = columns
        while lines := _take_lines(self._lines, rows_per_block(columns), LONGEST_LINE):
            text = pa.array(lines, pa.string())
            has_quotes = self.dialect.quotes and b'"' in text.buffers()[2].to_pybytes()
            is_long = pc.max(pc.binary_length(text)).as_py() > LONGEST_VALUE
            if has_quotes or is_long or self.dialect.delimiter == " ":
                block = RawBlock.of(self._split_quoted(lines), self._notes)
                self._notes.clear()
            else:
                block = self._split_plain(text)
            self._check_delimiter(block)
            yield replace(block, lacks_line_end=not lines[-1].endswith(("\n", "\r")))

    def _check_delimiter(self, block: RawBlock) -> None:
        """Refuse a whole row with another separator, which would pass for one that has only its first cell."""
        alone = np.flatnonzero(np.asarray(block.fields.value_lengths()) == 1)
        # With two columns, 0,5 would look like such a row.
        if self._columns < 3 or not len(alone):
            return
        texts = block.fields.take(alone).flatten()
        for other in DELIMITERS.replace(self.dialect.delimiter, ""):
            is_row = np.asarray(pc.count_substring(texts, other)) >= self._columns - 1
            # Prose has a space after its punctuation.
            is_row &= ~np.asarray(pc.match_substring(texts, f"{other} "))
            if is_row.any():
                raise InputError(
                    f"{self._file}, line {block.lines[alone[is_row][0]]} has {other!r} between its fields, but the "
                    f"table has {self.dialect.delimiter!r}. Use one separator throughout."
                )

    def _split_plain(self, lines: pa.Array) -> RawBlock:
        """Split lines that have no quote. It gives what `_split_quoted` would, several times sooner."""
        lines = pc.utf8_rtrim(lines, "\r\n")
        first = self._line
        self._line += len(lines)
        split = pc.split_pattern(lines, self.dialect.delimiter)
        if b" " in lines.buffers()[2].to_pybytes():
            split = pa.ListArray.from_arrays(split.offsets, pc.ascii_ltrim(split.values, " "))
        return RawBlock(split, np.arange(first, self._line))

    def _split_quoted(self, lines: list[str]) -> list[RawRow]:
        """Split the records that start in these lines. If the last runs on, its further lines are added to them."""
        count = len(lines)
        records = []
        done = 0

        def further() -> Iterator[str]:
            for line in self._lines:
                lines.append(line)
                yield line

        reader = self.dialect.reader(chain(lines[:], further()))
        while done < count:
            try:
                fields = next(reader)
            except csv.Error as error:
                fields = self._without_padding(lines[done : reader.line_num], self._line + done, error)
            if len(fields) > MOST_COLUMNS + 1:
                raise InputError(
                    f"{self._file}, line {self._line + done} has {len(fields):,} fields, and the limit is "
                    f"{MOST_COLUMNS:,}. Put each row on a line of its own, or remove columns."
                )
            if reader.line_num > done + 1 and self._file.read.quotes is None:
                self._check_multiline_value(lines[done : reader.line_num], fields, self._line + done)
            records.append(RawRow(self._line + done, fields or [""]))
            done = reader.line_num
        self._line += done
        return records

    def _without_padding(self, lines: list[str], line: int, error: csv.Error) -> list[str]:
        """Split a record that the csv module refused, once the spaces after its quoted values are gone."""
        end = rf"(?:{re.escape(self.dialect.delimiter)}|[\r\n]|$)"
        padding = re.compile(rf"(?:^|(?<={re.escape(self.dialect.delimiter)})) *+({QUOTED_VALUE}) *(?={end})")
        try:
            (fields,) = self.dialect.reader([padding.sub(r"\1", "".join(lines))])
        except (csv.Error, ValueError):
            fault = f"a value passes the limit of {LONGEST_VALUE:,} characters" if "limit" in str(error) else error
            raise InputError(
                f"{self._file}, line {line}: cannot split the row ({fault}). Close any quote that opens there and "
                "double any quote inside a quoted value, or set read.quotes to false if quotes are plain text."
            ) from error
        return fields

    def _check_multiline_value(self, lines: list[str], fields: list[str], line: int) -> None:
        """Refuse a quoted value whose lines look like rows, as when two stray quotes join them.

        They look so if each has about as many delimiters as a row. If white space follows a delimiter other than a tab,
        the value may be prose, and gets only a note, and that only if it has many lines.
        """
        delimiter = self.dialect.delimiter
        widths = range(max(len(fields), 2), max(len(fields), self._columns) + 1)
        if any(each.count(delimiter) + 1 not in widths for each in lines if each.strip()):
            return
        problem = "runs over lines that look like rows of their own. Fix the quotes, or set read.quotes"
        # Prose may have the right number of commas by chance, but has a space or a line's end after each.
        if delimiter == "\t" or not any(re.search(rf"{re.escape(delimiter)}\s", field) for field in fields):
            raise InputError(
                f"{self._file}, line {line}: a quoted value {problem}: to false if quotes are plain text, and to "
                "true if it is one value."
            )
        if len(lines) > _MOST_LINES_BY_CHANCE:
            self._notes.append(f"The quoted value in line {line} {problem} to false if they are plain text.")


def _has_row_names(header: RawRow, rows: Sequence[RawRow], lines: Sequence[str]) -> bool:
    """Say whether the rows start with names that the header lacks, as R writes them.

    Each row then has one field more than the header. A stray separator in every row looks alike, so the names must be
    quoted and distinct, or be 1, 2, 3 and so on.
    """
    rows = rows[: OPENING_RECORDS // 2]
    if {len(row.fields) for row in rows} != {len(header.fields) + 1} or not any(row.fields[-1].strip() for row in rows):
        return False
    names = [row.fields[0] for row in rows]
    are_quoted = all(lines[row.line - header.line].startswith('"') for row in [header, *rows])
    if are_quoted:
        return len(set(names)) == len(names)
    return len(rows) >= _FEWEST_COUNTED_ROWS and names == [str(at + 1) for at in range(len(rows))]


def _filled_up(first: RawRow, rows: Sequence[RawRow], columns: int) -> RawRow:
    """Pad the first row of a file with no header with empty cells, as wide as the widest row, up to `columns`."""
    width = min(max(len(row.fields) for row in rows), columns)
    return first._replace(fields=first.fields + [""] * (width - len(first.fields)))


def _take_lines(lines: Iterator[str], count: int, characters: int) -> list[str]:
    """Take up to `count` lines. Past the third, stop once they hold more than so many characters."""
    taken: list[str] = []
    for line in islice(lines, count):
        taken.append(line)
        characters -= len(line)
        if characters < 0 and len(taken) > 2:
            break
    return taken
