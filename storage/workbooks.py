"""Excel workbooks. A sheet is read as the CSV file that it would be saved as, with numbers at full precision."""

import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, time
from itertools import chain, islice
from typing import IO, Any

from shardfit.configs.errors import InputError, listed
from shardfit.storage.bounded import check_expansion
from shardfit.storage.grids import OPENING_RECORDS, Grid, Piece, Record, find_start
from shardfit.storage.headers import Header
from shardfit.storage.rows import Rows, rows_per_block
from shardfit.storage.table_file import TableFile, in_lists


class WorkbookFile(TableFile):
    format = "xlsx"

    def header(self) -> Header:
        with self._table() as (grid, _, _):
            return grid.header

    def _blocks(self) -> Iterator[Rows]:
        with self._table() as (grid, records, title):
            width = len(grid.header.names)
            blocks = in_lists((self._fitted(record, width) for record in records), rows_per_block(width))
            yield from grid.rows(map(Piece.of, blocks), title)

    @contextmanager
    def _table(self) -> Iterator[tuple[Grid, Iterator[Record], Sequence[Record]]]:
        with self._open() as file:
            records = self._records(self._sheet(file), file)
            opening = list(islice(records, OPENING_RECORDS))
            start = find_start(opening, self.wanted, self.read.columns)
            first, below = opening[start.position], opening[start.position + start.is_header :]
            # A sheet does not store the empty cells at the end of a row.
            first = self._fitted(first, max(len(record.fields) for record in [first, *below]))
            yield (
                Grid.of(self, "row", first, is_header=start.is_header),
                chain(below, records),
                opening[: start.position],
            )

    def _fitted(self, record: Record, width: int) -> Record:
        if len(record.fields) > width:
            raise InputError(
                f"{self}, row {record.line} has {record.fields[-1][:60]!r} to the right of the table. "
                "Clear that cell, or give its column a name."
            )
        return Record(record.line, record.fields + [""] * (width - len(record.fields)))

    def _sheet(self, file: IO[bytes]) -> Any:
        """The one in read.sheet, or else the only one that shows the most of the wanted columns."""
        sheets = {sheet.title: sheet for sheet in self._load(file, computed=False).worksheets}
        if (name := self.read.sheet) is not None and name not in sheets:
            raise InputError(f"{self} has no sheet {name!r}. Set read.sheet to one of {listed(list(sheets))}.")
        shown = [title for title, sheet in sheets.items() if sheet.sheet_state == "visible"] if name is None else [name]
        openings = {title: list(islice(self._records(sheets[title], None), OPENING_RECORDS)) for title in shown}
        fits = {
            title: find_start(top, self.wanted, self.read.columns).matches for title, top in openings.items() if top
        }
        if not fits:
            raise self._empty()
        best = [title for title, fit in fits.items() if fit == max(fits.values())]
        if len(best) > 1:
            raise InputError(f"{self} has tables on the sheets {listed(best)}. Set read.sheet to one of them.")
        return sheets[best[0]]

    def _records(self, sheet: Any, file: IO[bytes] | None) -> Iterator[Record]:
        """The rows that hold anything. With the `file`, formulas give way to their results."""
        results = None
        for number, cells in self._cells(sheet):
            if file and any(cell.data_type == "f" for cell in cells):
                results = results or self._cells(self._load(file, computed=True)[sheet.title])
                cells = self._computed(cells, next(found for at, found in results if at == number))
            fields = [self._as_text(cell.value) for cell in cells]
            while fields and not fields[-1].strip():
                fields.pop()
            if fields:
                yield Record(number, fields)

    def _computed(self, cells: Sequence[Any], results: Sequence[Any]) -> Sequence[Any]:
        for cell, result in zip(cells, results, strict=True):
            if cell.data_type == "f" and result.value is None and result.data_type == "n":
                raise InputError(
                    f"{self}, cell {cell.coordinate} holds a formula that was never worked out. "
                    "Open the workbook in a spreadsheet and save it."
                )
        return results

    def _cells(self, sheet: Any) -> Iterator[tuple[int, Sequence[Any]]]:
        # The size that a sheet states may be wrong, which would lose rows.
        sheet.reset_dimensions()
        with self._parsing():
            yield from islice(enumerate(sheet.iter_rows(), start=1), self.read.skip_lines, None)

    def _load(self, file: IO[bytes], *, computed: bool) -> Any:
        import openpyxl

        with self._parsing(), warnings.catch_warnings():
            parts = zipfile.ZipFile(file).infolist()
            packed, unpacked = sum(part.compress_size for part in parts), sum(part.file_size for part in parts)
            check_expansion(str(self), packed, unpacked, "Save it as CSV")
            # They concern styles and extensions, which are not read.
            warnings.filterwarnings("ignore", module="openpyxl")
            return openpyxl.load_workbook(file, read_only=True, data_only=computed, keep_links=False)

    @contextmanager
    def _parsing(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (zipfile.BadZipFile, SyntaxError, LookupError, TypeError, ValueError) as error:
            raise self._unreadable(error) from error

    def _as_text(self, value: object) -> str:
        if isinstance(value, float):
            return repr(value).replace(".", self.read.decimal or ".")
        if isinstance(value, datetime) and value.time() == time():
            return value.date().isoformat()
        return "" if value is None else str(value)
