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


def holdout_columns(
    rows: Rows, layout: Layout, ids: Sequence[str], clock: Layout | None
) -> Mapping[str, NDArray[np.generic]]:
    """`clock` converts the time column alone. Any thread may call it."""
    read = layout.settings.read
    found: dict[str, NDArray[np.generic]] = {}
    for name in ids:
        is_there = name in rows.table.column_names and not pa.types.is_nested(as_written(rows.table[name]).type)
        values = canonical(read_cells(rows, name, read).text) if is_there else pa.nulls(len(rows), pa.string())
        found[HASHED + name] = column_hashes("", values)
    return found | ({TIME: _times(rows, clock)} if clock else {})


def _times(rows: Rows, clock: Layout) -> NDArray[np.float64]:
    """A row with no time counts as the oldest."""
    table = clock.inputs(rows)
    if clock.numbers:
        return np.nan_to_num(number_matrix(table)[:, 0], nan=-np.inf)
    (name,) = clock.categories
    text = table[name].combine_chunks()
    parts = pc.extract_regex(text, _PERIOD)
    if (unread := np.asarray(pc.and_(text.is_valid(), parts.is_null()))).any():
        raise InputError(
            f"{rows.place(int(unread.argmax()))}: the task's time is the column {name!r}, but "
            f"{text[int(unread.argmax())].as_py()[:60]!r} is no date or number. Correct it, or name another column."
        )
    year, part = (np.asarray(pc.struct_field(parts, each).cast(pa.float64())) for each in ("year", "part"))
    return np.where(np.isnan(year), -np.inf, year * 100 + part)
