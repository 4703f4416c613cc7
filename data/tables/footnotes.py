"""Lines below a table, such as its source, that are no rows of it."""

import re
from collections.abc import Sequence

from shardfit.data.tables.records import RawRow

MOST_FOOTNOTES = 100

_LETTER = re.compile(r"[^\W\d_]")
_THIRD_WORD = re.compile(r"\s\S+\s+[^\W\d_]")
# How a remark may differ from a column's values: by a letter, a colon, an opening sign, a full stop or a third word.
_SIGNS_OF_PROSE = (_LETTER, re.compile(r":(?!\d)"), re.compile(r"^\W"), re.compile(r"\.$"), _THIRD_WORD)
_FIGURE = re.compile(r"[-+\d.,]+")


def count_footnotes(records: Sequence[RawRow], columns: range) -> int:
    """Count the footnotes among the last filled records of a table that spans these `columns`.

    The first is a remark, and none has the shape of a row. They never outnumber the rows that they are compared with.
    """
    for count in range(min(MOST_FOOTNOTES, len(records) // 2), 0, -1):
        rows = records[:-count]
        below = records[-count:]
        has_a_row = any(_may_be_a_row(each, rows, columns) for each in reversed(below))
        if not has_a_row and _is_a_remark(below[0], rows):
            return count
    return 0


def _may_be_a_row(record: RawRow, rows: Sequence[RawRow], columns: range) -> bool:
    """Say whether a record at the end of a table may be data like the `rows` above it, and not a footnote.

    It may if it spans the table's `columns` and starts with an empty cell. Otherwise it needs several filled cells, a
    figure if all rows have one, and either as many fields as some row or a start that is no remark.
    """
    starts_empty = not any(map(str.strip, record.fields[: columns.start + 1]))
    if starts_empty and len(record.fields) >= columns.stop and any(map(str.strip, record.fields[: columns.stop])):
        return True
    if record.filled == 1:
        return False
    if not _has_a_figure(record) and all(map(_has_a_figure, rows)):
        return False
    return any(len(row.fields) == len(record.fields) for row in rows) or not _is_a_remark(record, rows)


def _has_a_figure(record: RawRow) -> bool:
    """Say whether any of a record's fields looks like a plain number."""
    return any(_FIGURE.fullmatch(field.strip()) for field in record.fields)


def _is_a_remark(record: RawRow, rows: Sequence[RawRow]) -> bool:
    """Say whether a record's first filled cell reads as a remark, and not as a value of its column.

    It needs letters, and a space or a colon. It must also follow a blank line where the row above does not, or show a
    sign of prose that no value above it has.
    """
    column, text = next((at, field.strip()) for at, field in enumerate(record.fields) if field.strip())
    if not (_LETTER.search(text) and re.search("[ :]", text)):
        return False
    if record.follows_a_gap and not rows[-1].follows_a_gap:
        return True
    cells = (row.fields[column].strip() for row in rows if column < len(row.fields))
    values = list(filter(None, cells))
    # In a column of phrases, or an empty one, any text may be a value.
    if 2 * sum(bool(_THIRD_WORD.search(value)) for value in values) >= len(values):
        return False
    return any(sign.search(text) and not any(map(sign.search, values)) for sign in _SIGNS_OF_PROSE)
