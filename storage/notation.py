"""How a file writes its numbers and dates, as its first rows show. Later rows that differ are refused, not misread."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from shardfit.configs.reading import ReadConfig
from shardfit.storage.dates import look_like_dates, orders_shown
from shardfit.storage.number_forms import Mark, marks_shown
from shardfit.storage.rows import Notation, Rows

# Without one of these, a value is read the same way in every notation.
_TELLING = r"\d,|^\s*,\d|\d\.\d+\.\d|^\s*\d\d?[-/]\d\d?[-/]"


def with_notation(blocks: Iterable[Rows], read: ReadConfig, delimiter: str | None = None) -> Iterator[Rows]:
    """One program wrote all of a file with a `delimiter`, so there one column's decimal mark speaks for the rest."""
    notation = None
    for rows in blocks:
        if notation is None and len(rows):
            notation = _notation_of(rows.table, read, delimiter)
            commas = read.decimal is None and "," in notation.marks.values()
            notes = ["Commas in numbers are read as decimal marks. If they are none, set read.decimal."] * commas
            yield replace(rows, notation=notation, notes=(*rows.notes, *notes))
        else:
            yield replace(rows, notation=notation) if notation else rows


def _notation_of(table: pa.Table, read: ReadConfig, delimiter: str | None) -> Notation:
    columns = zip(table.column_names, table.columns, strict=True)
    texts = {name: column for name, column in columns if column.type in (pa.string(), pa.large_string())}
    is_telling = (pc.any(pc.match_substring_regex(column, _TELLING)).as_py() for column in texts.values())
    if delimiter != ";" and not read.decimal and not any(is_telling):
        return Notation()
    shown, orders = dict[str, set[Mark]](), {}
    for name, column in texts.items():
        values = pc.utf8_trim_whitespace(column.drop_null().unique())
        marks, numbers = marks_shown(values)
        # A few words are for missing values, and more make it a column of text.
        if len(values) - numbers <= max(numbers, 2):
            shown[name] = marks
        if len(found := orders_shown(values.filter(look_like_dates(values)))) == 1:
            orders[name] = found.pop()
    if read.decimal:
        return Notation(dict.fromkeys(shown, read.decimal), orders)
    overall = set[Mark]().union(*shown.values()) if delimiter else set()
    # Where semicolons separate, commas are the usual decimal marks.
    usual: set[Mark] = overall if len(overall) == 1 else {"unsure"} if overall or delimiter == ";" else set()
    return Notation({name: min(marks or usual) for name, marks in shown.items() if len(marks or usual) == 1}, orders)
