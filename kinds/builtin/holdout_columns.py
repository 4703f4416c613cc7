"""What typed rows carry beside the inputs and the target: hashes of ids, and the time."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardfit.core.errors import InputError
from shardfit.data.columns.layout import Layout
from shardfit.data.rows.values import HASHED, TIME, column_hashes
from shardfit.data.values.cells import read_cells
from shardfit.data.values.rows import Rows, as_written
from shardfit.learning.inputs.number_matrix import number_matrix
from shardfit.learning.inputs.spelling import canonical

# A month, a quarter or a week, such as 2024-01, 2024Q1 or 2024-W05.
_PERIOD = r"^(?P<year>\d{4})(?:[-/.]|[- ]?[QWM])(?P<part>\d\d?)$"
_SHOWN_CHARACTERS = 60


def holdout_columns(
    rows: Rows, layout: Layout, ids: Sequence[str], time_layout: Layout | None
) -> Mapping[str, NDArray[np.generic]]:
    """Make the extra columns by which rows are held out: a hash of each of the `ids`, and any time.

    Any thread may call it.
    """
    read = layout.settings.read
    found: dict[str, NDArray[np.generic]] = {}
    for name in ids:
        is_there = name in rows.table.column_names and not pa.types.is_nested(as_written(rows.table[name]).type)
        values = canonical(read_cells(rows, name, read).text) if is_there else pa.nulls(len(rows), pa.string())
        found[HASHED + name] = column_hashes("", values)
    if time_layout:
        found[TIME] = _times(rows, time_layout)
    return found


def _times(rows: Rows, time_layout: Layout) -> NDArray[np.float64]:
    """Read each row's time as a number that sorts as the times do. A row with no time counts as the oldest."""
    table = time_layout.inputs(rows)
    if time_layout.numbers:
        return np.nan_to_num(number_matrix(table)[:, 0], nan=-np.inf)
    (name,) = time_layout.categories
    text = table[name].combine_chunks()
    parts = pc.extract_regex(text, _PERIOD)
    is_unread = np.asarray(pc.and_(text.is_valid(), parts.is_null()))
    if is_unread.any():
        row = int(is_unread.argmax())
        raise InputError(
            f"{rows.place(row)}: the task's time is the column {name!r}, but "
            f"{text[row].as_py()[:_SHOWN_CHARACTERS]!r} is no date or number. Correct it, or name another column."
        )
    year = np.asarray(pc.struct_field(parts, "year").cast(pa.float64()))
    part = np.asarray(pc.struct_field(parts, "part").cast(pa.float64()))
    return np.where(np.isnan(year), -np.inf, year * 100 + part)
