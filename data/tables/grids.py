"""The table within a grid of cells, such as a text file or a sheet: without any title, footnotes and gaps."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardfit.core.errors import InputError
from shardfit.data.tables.footnotes import MOST_FOOTNOTES, count_footnotes
from shardfit.data.tables.headers import Header, folded
from shardfit.data.tables.records import RawBlock, RawRow
from shardfit.data.tables.table_file import TableFile
from shardfit.data.values.notation import Notation
from shardfit.data.values.rows import Rows, counted

OPENING_RECORDS = 100

# Footnotes are compared with the rows just above them, and with fewer of those in a wide table.
_CLOSING_RECORDS = 2 * MOST_FOOTNOTES
_CLOSING_CELLS = 200_000
_QUOTED_CHARACTERS = 60


class TableStart(NamedTuple):
    """Where a table starts, among the filled records at the top of a grid."""

    position: int
    # How many of the wanted names it holds.
    matches: int
    is_header: bool


def find_start(opening: Sequence[RawRow], wanted: Collection[str], given: Sequence[str] | None) -> TableStart:
    """Find the header, or else the first row, among the records at the top of a grid.

    `given` are the names from read.columns. A file that has a header all the same is read by its header.
    """
    names = set(map(folded, given or wanted))
    filled = [record.filled for record in opening]
    matches = [len(names.intersection(map(folded, record.fields))) for record in opening]
    # A title has fewer cells than the header under it.
    places = [at for at, count in enumerate(filled) if count > max(filled[:at], default=0)]
    widest = max(filled)
    # Prefer the most expected names, then a record over half as wide as the widest, and then the first.
    best = max(places, key=lambda at: (matches[at], 2 * filled[at] > widest, -at))
    if given is None or matches[best] > len(given) / 2:
        return TableStart(best, matches[best], is_header=True)
    rows = (at for at, record in enumerate(opening) if len(record.fields) > 1 or len(given) <= 2)
    return TableStart(next(rows, 0), 0, is_header=False)


@dataclass
class Grid:
    """A table's header, by which raw blocks become rows. `first` is the header or, with read.columns, the first row."""

    file: TableFile
    unit: str
    header: Header
    first: RawRow
    is_header: bool
    # The fields of a whole row. A separator at the end of a line can set it apart from the header.
    _width: int = 0
    # How many fields the rows have had that leave off their last cells.
    _short_sizes: set[int] = field(default_factory=set)

    @classmethod
    def of(cls, file: TableFile, unit: str, first: RawRow, *, is_header: bool) -> "Grid":
        """Take the column names from `first` if it `is_header`, and else from read.columns."""
        names = first.fields if is_header else _given_names(file, first, unit)
        return cls(file, unit, Header.of(names, str(file), file.wanted, file.read), first, is_header)

    def rows(self, blocks: Iterable[RawBlock], title: Sequence[RawRow], notation: Notation) -> Iterator[Rows]:
        """Yield each block as rows, with notes on the title and the footnotes that were left out."""
        notes = self._passed_over(title, "above the table, as a title does")
        for block, footnotes in self._with_footnotes(blocks):
            if footnotes and footnotes[0].line in block.lines:
                notes += self._passed_over(footnotes, "below the table, as a footnote does")
            rows = self._as_rows(block, footnotes, notation)
            yield self.header.checked(replace(rows, notes=(*notes, *rows.notes)), self.file.used)
            notes = []

    def _passed_over(self, records: Sequence[RawRow], where: str) -> list[str]:
        """Write a note on the records that were left out, if there are any."""
        if not records:
            return []
        words = " ".join(" ".join(records[0].fields).split())[:_QUOTED_CHARACTERS]
        return [f"{counted(len(records), self.unit)} stood {where}: {words!r}."]

    def _with_footnotes(self, blocks: Iterable[RawBlock]) -> Iterator[tuple[RawBlock, Sequence[RawRow]]]:
        """Yield each block with the table's footnotes.

        Only the last two blocks get any, since they may start in either.
        """
        waiting = deque[RawBlock]()
        for block in blocks:
            if len(waiting) == 2:
                yield waiting.popleft(), ()
            waiting.append(block)
        footnotes = self._footnotes_in(waiting)
        while waiting:
            yield waiting.popleft(), footnotes

    def _footnotes_in(self, blocks: Iterable[RawBlock]) -> list[RawRow]:
        """Find the footnotes at the end of a table's last blocks."""
        columns = len(self.header.names)
        # In a table of one column, every line has the shape of a row.
        if columns == 1:
            return []
        count = min(_CLOSING_RECORDS, _CLOSING_CELLS // columns)
        records: list[RawRow] = []
        ends_in_a_gap = False
        for block in blocks:
            records += block.last_records(count, follows_a_gap=ends_in_a_gap)
            ends_in_a_gap = not block.is_filled[-1]
        footnotes = count_footnotes(records[-count:], self._named_columns)
        return records[len(records) - footnotes :]

    def _as_rows(self, block: RawBlock, footnotes: Sequence[RawRow], notation: Notation) -> Rows:
        """Cut a block into columns, without its empty lines, repeated headers and footnotes."""
        offsets = np.asarray(block.fields.offsets)
        names = self.header.names
        sizes = np.diff(offsets)
        starts = offsets[:-1]
        keep = block.is_filled
        if len(names) == 1:
            # In a table of one column, a blank line is a missing value.
            keep |= sizes == 1
        empty = int((~keep & (sizes > 1)).sum())
        headers = self._repeated_headers(block, keep)
        keep[headers] = False
        if footnotes:
            keep &= block.lines < footnotes[0].line
        sizes = sizes[keep]
        starts = starts[keep]
        lines = block.lines[keep]
        overflows = block.filled_before[starts + sizes] > block.filled_before[starts + np.minimum(sizes, len(names))]
        self._refuse_long_rows(sizes, overflows, lines)
        notes = [f"The header stands again in {self.unit} {block.lines[at]}, which is no row." for at in headers]
        notes += self._note_short_rows(sizes, lines, lacks_line_end=block.lacks_line_end and bool(keep[-1]))
        table = pa.table({name: block.take(pa.array(starts + at, mask=sizes <= at)) for at, name in enumerate(names)})
        return Rows(
            table,
            origin=str(self.file),
            unit=self.unit,
            positions=lines,
            empty_rows=empty,
            notes=(*block.notes, *notes),
            notation=notation,
        )

    def _refuse_long_rows(
        self, sizes: NDArray[np.int32], overflows: NDArray[np.bool_], lines: NDArray[np.int64]
    ) -> None:
        """Refuse the first row that has more fields than the table. `overflows` flags those with a value beyond it.

        The first row sets `_width`, the number of fields in a whole row. That may differ from the header's, where lines
        end in a separator.
        """
        columns = len(self.header.names)
        if len(sizes) and not self._width:
            self._width = columns if overflows[0] else max(int(sizes[0]), self._named_columns.stop)
        wrong = overflows | (sizes > self._width)
        if not wrong.any():
            return
        row = wrong.argmax()
        expected = f"the table has {columns} columns" if sizes[row] != columns else f"the first row has {self._width}"
        fix = f"Fix the {self.unit}, quote values that hold the separator, or set read.delimiter or read.skip_lines."
        if self.is_header and (sizes == columns + 1).all():
            fix += " If each row starts with its name, as R writes it, start the header with a separator."
        raise InputError(
            f"{self.file}, {self.unit} {lines[row]} has {counted(sizes[row], 'field')}, but {expected}. {fix}"
        )

    @property
    def _named_columns(self) -> range:
        """The columns from the first that has a name to the last."""
        if not self.is_header:
            return range(len(self.header.names))
        named = [at for at, name in enumerate(self.first.fields) if name.strip()]
        return range(named[0], named[-1] + 1)

    def _note_short_rows(
        self, sizes: NDArray[np.int32], lines: NDArray[np.int64], *, lacks_line_end: bool
    ) -> list[str]:
        """Write a note on the first row that lacks its last cells, and refuse a file that seems cut short.

        A short last line with no line end is accepted only if an earlier row has as few fields.
        """
        is_short = sizes < self._width
        if not is_short.any():
            return []
        if lacks_line_end and is_short[-1] and sizes[-1] not in {*self._short_sizes, *sizes[:-1].tolist()}:
            raise InputError(
                f"{self.file} stops within {self.unit} {lines[-1]}, after {sizes[-1]} of {self._width} fields, so it "
                "seems cut short. Copy it again, or end that line if it is whole."
            )
        is_first = not self._short_sizes
        self._short_sizes.update(sizes[is_short].tolist())
        note = f"Rows with too few fields, first in {self.unit} {lines[is_short][0]}, have empty cells at their end."
        return [note] if is_first else []

    def _repeated_headers(self, block: RawBlock, filled: NDArray[np.bool_]) -> list[int]:
        """Find the rows that repeat the header, as in files that were joined, perhaps with their byte-order marks."""
        header = self.first.fields
        if not self.is_header or len(header) < 2:
            return []
        last = block.fields.values.take(np.asarray(block.fields.offsets)[1:][filled] - 1)
        suspects = np.flatnonzero(filled)[np.asarray(pc.equal(last, header[-1]))]
        rows = zip(suspects.tolist(), block.fields.take(suspects).to_pylist(), strict=True)
        return [at for at, fields in rows if fields[1:] == header[1:] and fields[0].strip('\ufeff"') == header[0]]


def _given_names(file: TableFile, first: RawRow, unit: str) -> list[str]:
    """Return the names in read.columns, without the optional one if the first row is one field short."""
    given = list(file.read.columns or ())
    fields = first.fields
    if len(fields) == len(given) - 1 and file.optional in given:
        return [name for name in given if name != file.optional]
    place = f"{file}, {unit} {first.line}"
    if len(fields) < len(given) or any(map(str.strip, fields[len(given) :])):
        raise InputError(
            f"{place} has {counted(len(fields), 'field')}, but read.columns names {len(given)}. Name every column, "
            "or set read.skip_lines to pass over a title."
        )
    return given
