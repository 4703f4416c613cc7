"""The table within a grid of cells, such as a text file or a sheet: below any title, and without the gaps."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardfit.core.errors import InputError
from shardfit.data.tables.headers import Header, folded
from shardfit.data.tables.table_file import TableFile
from shardfit.data.values.notation import Notation
from shardfit.data.values.rows import Rows, counted, mixed

OPENING_RECORDS = 100


class Record(NamedTuple):
    line: int
    fields: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(field.strip()) for field in self.fields)


class Piece(NamedTuple):
    """Records in a row: a list of text for each, where each starts, and what the user should hear of them."""

    fields: pa.ListArray
    lines: NDArray[np.int64]
    notes: tuple[str, ...] = ()
    # Of a sheet: for each field that stores a number, its unit.
    units: pa.Array | None = None

    @classmethod
    def of(cls, records: Sequence[Record], notes: Sequence[str] = ()) -> "Piece":
        fields = pa.array([record.fields for record in records], pa.list_(pa.string()))
        return cls(fields, np.array([record.line for record in records], np.int64), tuple(notes))

    def take(self, places: NDArray[np.int32]) -> pa.Array:
        cells = self.fields.values.take(places)
        return cells if self.units is None else mixed(cells, self.units.take(places))


class Start(NamedTuple):
    """Where a table starts, among the filled records at the top of a grid."""

    position: int
    # How many of the wanted names it holds.
    matches: int
    is_header: bool


def find_start(opening: Sequence[Record], wanted: Collection[str], given: Sequence[str] | None) -> Start:
    """`given` are the names from read.columns. A file that has a header all the same is read by its header."""
    names, filled = set(map(folded, given or wanted)), [record.filled for record in opening]
    matches = [len(names.intersection(map(folded, record.fields))) for record in opening]
    # A title has fewer cells than the header under it.
    places = [at for at, count in enumerate(filled) if count > max(filled[:at], default=0)]
    best = max(places, key=lambda at: (matches[at], 2 * filled[at] > max(filled), -at))
    if given is None or matches[best] > len(given) / 2:
        return Start(best, matches[best], is_header=True)
    rows = (at for at, record in enumerate(opening) if len(record.fields) > 1 or len(given) <= 2)
    return Start(next(rows, 0), 0, is_header=False)


@dataclass
class Grid:
    """Turns pieces into rows. `first` is the header or, with read.columns, the first row."""

    file: TableFile
    unit: str
    header: Header
    first: Record
    is_header: bool
    # Every row has as many fields as the first, which a separator at the end of a line can set apart from the header.
    _width: int | None = None

    @classmethod
    def of(cls, file: TableFile, unit: str, first: Record, *, is_header: bool) -> "Grid":
        names = first.fields if is_header else _given_names(file, first, unit)
        return cls(file, unit, Header.of(names, str(file), file.wanted, file.read), first, is_header)

    def rows(self, pieces: Iterable[Piece], title: Sequence[Record], notation: Notation) -> Iterator[Rows]:
        notes = []
        if title:
            words = " ".join(" ".join(title[0].fields).split())[:60]
            notes.append(f"{counted(len(title), self.unit)} stood above the table, as a title does: {words!r}.")
        for piece in pieces:
            rows, notes = self._as_rows(piece._replace(notes=(*notes, *piece.notes)), notation), []
            yield self.header.checked(rows, self.file.used)

    def _as_rows(self, piece: Piece, notation: Notation) -> Rows:
        cells, starts, names = piece.fields.values, np.asarray(piece.fields.offsets), self.header.names
        sizes, starts = np.diff(starts), starts[:-1]
        is_filled = (np.asarray(pc.binary_length(cells)) > 0) & ~np.asarray(pc.utf8_is_space(cells))
        filled_before = np.concatenate([[0], is_filled.cumsum(dtype=np.int32)])
        # In a table of one column, a blank line is a missing value.
        keep = (filled_before[starts + sizes] > filled_before[starts]) | ((sizes == 1) & (len(names) == 1))
        empty, headers = int((~keep & (sizes > 1)).sum()), self._repeated_headers(piece, keep)
        keep[headers] = False
        sizes, starts, lines = sizes[keep], starts[keep], piece.lines[keep]
        overflows = filled_before[starts + sizes] > filled_before[starts + np.minimum(sizes, len(names))]
        width = self._check_widths(sizes, overflows, lines)
        blank = pa.repeat("", len(starts))
        table = pa.table({name: piece.take(starts + at) if at < width else blank for at, name in enumerate(names)})
        notes = [f"The header stands again in {self.unit} {piece.lines[at]}, which is no row." for at in headers]
        return Rows(table, str(self.file), self.unit, lines, empty, (*piece.notes, *notes), notation)

    def _check_widths(self, sizes: NDArray[np.int32], overflows: NDArray[np.bool_], lines: NDArray[np.int64]) -> int:
        if not len(sizes):
            return 0
        columns = len(self.header.names)
        if self._width is None:
            lacks_named = not self.is_header or any(map(str.strip, self.first.fields[sizes[0] :]))
            self._width = columns if overflows[0] or (sizes[0] < columns and lacks_named) else int(sizes[0])
        if (wrong := overflows | (sizes != self._width)).any():
            row = wrong.argmax()
            expected = (
                f"the table has {columns} columns" if sizes[row] != columns else f"the first row has {self._width}"
            )
            as_r = self.is_header and (sizes == columns + 1).all()
            raise InputError(
                f"{self.file}, {self.unit} {lines[row]} has {counted(sizes[row], 'field')}, but {expected}. Fix "
                f"the {self.unit}, quote values that hold the separator, or set read.delimiter or read.skip_lines."
                + " If each row starts with its name, as R writes it, start the header with a separator."
                * bool(as_r)
            )
        return self._width

    def _repeated_headers(self, piece: Piece, filled: NDArray[np.bool_]) -> list[int]:
        """Files that were joined end to end have them, perhaps each behind a byte-order mark."""
        header = self.first.fields
        if not self.is_header or len(header) < 2:
            return []
        last = piece.fields.values.take(np.asarray(piece.fields.offsets)[1:][filled] - 1)
        suspects = np.flatnonzero(filled)[np.asarray(pc.equal(last, header[-1]))]
        rows = zip(suspects.tolist(), piece.fields.take(suspects).to_pylist(), strict=True)
        return [at for at, fields in rows if fields[1:] == header[1:] and fields[0].strip('\ufeff"') == header[0]]


def _given_names(file: TableFile, first: Record, unit: str) -> list[str]:
    given, fields = list(file.read.columns or ()), first.fields
    if len(fields) == len(given) - 1 and file.optional in given:
        return [name for name in given if name != file.optional]
    place = f"{file}, {unit} {first.line}"
    if len(fields) < len(given) or any(map(str.strip, fields[len(given) :])):
        raise InputError(
            f"{place} has {counted(len(fields), 'field')}, but read.columns names {len(given)}. Name every column, "
            "or set read.skip_lines to pass over a title."
        )
    return given
