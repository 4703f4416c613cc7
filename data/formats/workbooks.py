"""Workbooks. A sheet is read as the CSV file that it would be saved as, with numbers at full precision."""

import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime, time
from functools import partial
from itertools import chain, islice
from typing import IO, Any

import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from shardfit.core.errors import InputError, listed
from shardfit.data.tables.grids import OPENING_RECORDS, Grid, find_start
from shardfit.data.tables.headers import Header
from shardfit.data.tables.records import RawBlock, RawRow
from shardfit.data.tables.table_file import TableFile, in_lists
from shardfit.data.values.notation import Notation
from shardfit.data.values.rows import Rows, rows_per_block
from shardfit.storage.fs.bounded import check_expansion


class _Number(str):
    """The text of a cell that stores a number, which no decimal mark can change."""

    unit = ""


class _Percentage(_Number):
    unit = "%"


@dataclass(frozen=True)
class _Sheet:
    is_visible: bool
    # The cells of every row, from the first. It is told whether formulas must give way to their results.
    rows: Callable[[bool], Iterable[list[str]]]


class _Workbook(TableFile):
    def _header(self) -> Header:
        with self._table() as (grid, _, _):
            return grid.header

    def _blocks(self) -> Iterator[Rows]:
        """Turn the sheet's rows below the header into blocks, each row padded to the table's width."""
        with self._table() as (grid, records, title):
            width = len(grid.header.names)
            # An empty row is counted for a note or, in a table of one column, is a missing value.
            fitted = (self._fitted(record, width) for record in _with_gaps(records, grid.first.line))
            blocks = in_lists(fitted, rows_per_block(width), lambda record: sum(map(len, record.fields)))
            yield from grid.rows(map(_as_block, blocks), title, Notation(is_sheet=True))

    def _sheets(self, file: IO[bytes]) -> dict[str, _Sheet]:
        """Open the workbook, and return its sheets by name. Each format implements it."""
        raise NotImplementedError

    @contextmanager
    def _table(self) -> Iterator[tuple[Grid, Iterator[RawRow], Sequence[RawRow]]]:
        """Find the sheet and its header, and yield (grid, data rows, title rows).

        The grid has the columns' names, and title rows are any above the table. A workbook that would unpack to far
        more than its size is refused first.
        """
        with self._open() as file:
            with self._parsing():
                if zipfile.is_zipfile(file):
                    parts = zipfile.ZipFile(file).infolist()
                    packed = sum(each.compress_size for each in parts)
                    unpacked = sum(each.file_size for each in parts)
                    check_expansion(str(self), packed, unpacked, "Save it as CSV")
                file.seek(0)
                sheets = self._sheets(file)
            records = self._records(self._choose_sheet(sheets), computed=True)
            opening = list(islice(records, OPENING_RECORDS))
            start = find_start(opening, self.wanted, self.read.columns)
            first = opening[start.position]
            below = opening[start.position + 1 :] if start.is_header else opening[start.position :]
            # A sheet does not store the empty cells at the end of a row.
            first = self._fitted(first, max(len(record.fields) for record in [first, *below]))
            yield (
                Grid.of(self, "row", first, is_header=start.is_header),
                chain(below, records),
                opening[: start.position],
            )

    def _fitted(self, record: RawRow, width: int) -> RawRow:
        """Fill a row up to the table's width, and refuse a longer one."""
        if len(record.fields) > width:
            raise InputError(
                f"{self}, row {record.line} has {record.fields[-1][:60]!r} to the right of the table. "
                "Clear that cell, or give its column a name."
            )
        return RawRow(record.line, record.fields + [""] * (width - len(record.fields)))

    def _choose_sheet(self, sheets: dict[str, _Sheet]) -> _Sheet:
        """Choose the sheet in read.sheet, or else the only one that shows the most of the wanted columns."""
        name = self.read.sheet
        if name is not None and name not in sheets:
            raise InputError(f"{self} has no sheet {name!r}. Set read.sheet to one of {listed(list(sheets))}.")
        shown = [title for title, sheet in sheets.items() if sheet.is_visible] if name is None else [name]
        openings = {
            title: list(islice(self._records(sheets[title], computed=False), OPENING_RECORDS)) for title in shown
        }
        fits = {
            title: find_start(top, self.wanted, self.read.columns).matches for title, top in openings.items() if top
        }
        if not fits:
            raise self._empty()
        best = [title for title, fit in fits.items() if fit == max(fits.values())]
        if len(best) > 1:
            raise InputError(f"{self} has tables on the sheets {listed(best)}. Set read.sheet to one of them.")
        return sheets[best[0]]

    def _records(self, sheet: _Sheet, *, computed: bool) -> Iterator[RawRow]:
        """Yield the rows that hold anything, without their empty last cells.

        If `computed`, a formula's cell gives its saved result.
        """
        with self._parsing():
            for number, fields in islice(enumerate(sheet.rows(computed), start=1), self.read.skip_lines, None):
                while fields and not fields[-1].strip():
                    fields.pop()
                if fields:
                    yield RawRow(number, fields)

    @contextmanager
    def _parsing(self) -> Iterator[None]:
        """Turn the errors of the workbook libraries into an InputError."""
        try:
            yield
        except InputError:
            raise
        except (zipfile.BadZipFile, CalamineError, SyntaxError, LookupError, TypeError, ValueError) as error:
            raise self._unreadable(error) from error


class XlsxFile(_Workbook):
    """An .xlsx file, read by openpyxl, which streams a sheet and tells a formula with no result from an empty cell."""

    format = "xlsx"

    def _sheets(self, file: IO[bytes]) -> dict[str, _Sheet]:
        """List the sheets by name, without reading their rows yet."""
        sheets = _load_workbook(file, computed=False).worksheets
        return {each.title: _Sheet(each.sheet_state == "visible", partial(self._rows, file, each)) for each in sheets}

    def _rows(self, file: IO[bytes], sheet: Any, computed: bool) -> Iterator[list[str]]:
        """Yield each row's cells as text. The saved results are read only once a formula turns up."""
        results = None
        for number, cells in _numbered_cells(sheet):
            if computed and number >= self.read.skip_lines and any(cell.data_type == "f" for cell in cells):
                results = results or _numbered_cells(_load_workbook(file, computed=True)[sheet.title])
                cells = self._computed(cells, next(found for at, found in results if at == number))
            yield [_as_text(cell.value, is_percent=_shows_percent(cell)) for cell in cells]

    def _computed(self, cells: Sequence[Any], results: Sequence[Any]) -> Sequence[Any]:
        """Return a row's saved results, and refuse a formula that has none."""
        for cell, result in zip(cells, results, strict=True):
            if cell.data_type == "f" and result.value is None and result.data_type == "n":
                raise InputError(
                    f"{self}, cell {cell.coordinate} holds a formula that was never worked out. "
                    "Open the workbook in a spreadsheet and save it."
                )
        return results


class XlsFile(_Workbook):
    format = "xls"

    def _sheets(self, file: IO[bytes]) -> dict[str, _Sheet]:
        """List the worksheets by name, without reading their rows yet. calamine gives only the results of formulas."""
        book = CalamineWorkbook.from_filelike(file)

        def rows(name: str, computed: bool) -> Iterator[list[str]]:
            sheet = book.get_sheet_by_name(name)
            if not sheet.start:
                return
            # calamine gives every number as a float.
            for row in sheet.iter_rows():
                yield [_as_text(int(each) if isinstance(each, float) and each.is_integer() else each) for each in row]

        sheets = [each for each in book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
        return {
            each.name: _Sheet(each.visible == SheetVisibleEnum.Visible, partial(rows, each.name)) for each in sheets
        }


class OdsFile(XlsFile):
    format = "ods"


def _load_workbook(file: IO[bytes], *, computed: bool) -> Any:
    """Open an .xlsx file for streaming. If `computed`, a formula's cell holds its saved result."""
    import openpyxl

    with warnings.catch_warnings():
        # They concern styles and extensions, which are not read.
        warnings.filterwarnings("ignore", module="openpyxl")
        return openpyxl.load_workbook(file, read_only=True, data_only=computed, keep_links=False)


def _numbered_cells(sheet: Any) -> Iterator[tuple[int, Sequence[Any]]]:
    """Yield the cells of each of a sheet's rows, after the row's index from 0."""
    # The size that a sheet states may be wrong, which would lose rows.
    sheet.reset_dimensions()
    return enumerate(sheet.iter_rows())


def _shows_percent(cell: Any) -> bool:
    """Say whether a cell stores a number that the sheet displays as a percentage."""
    return type(cell.value) in (int, float) and cell.has_style and (cell.number_format or "").endswith("0%")


def _as_text(value: object, *, is_percent: bool = False) -> str:
    """Write a cell's value as text. A stored number gets a subclass of str that marks it as one."""
    if type(value) in (int, float):
        return _Percentage(value) if is_percent else _Number(value)
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    return "" if value is None else str(value)


def _as_block(records: list[RawRow]) -> RawBlock:
    """Make a block of a sheet's rows, which keeps track of the cells that store numbers or percentages."""
    units = [getattr(field, "unit", None) for record in records for field in record.fields]
    return replace(RawBlock.of(records), units=pa.array(units, pa.string()))


def _with_gaps(records: Iterable[RawRow], before: int) -> Iterator[RawRow]:
    """Put an empty record in place of each row that is absent, from the row after `before` on."""
    for record in records:
        yield from (RawRow(line, []) for line in range(before + 1, record.line))
        yield record
        before = record.line
