"""The columns by which converted rows are held out: a hash of the inputs, hashes of ids, and the time."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pandas.util import hash_array

from shardfit.core.errors import InputError
from shardfit.core.seeds import derive_seed
from shardfit.data.columns.layout import Layout
from shardfit.data.datasets.key_index import Hashes
from shardfit.data.values.cells import read_cells
from shardfit.data.values.rows import Rows, as_written
from shardfit.learning.inputs.number_matrix import NUMBERS, number_matrix
from shardfit.learning.inputs.spelling import canonical

# No input has these names, since names are trimmed. GROUP goes before a column's name.
KEYS, TIME, GROUP = " keys", " time", " group "

_CELLS_IN_CACHE = 16_000
# A month, a quarter or a week, such as 2024-01, 2024Q1 or 2024-W05.
_PERIOD = r"^(?P<year>\d{4})(?:[-/.]|[- ]?[QWM])(?P<part>\d\d?)$"


def row_keys(
    rows: Rows, converted: pa.Table, layout: Layout, ids: Sequence[str], clock: Layout | None
) -> Mapping[str, NDArray[np.generic]]:
    """`clock` converts the time column alone. Any thread may call it."""
    inputs, read = layout.identifying(converted), layout.settings.read
    keys = _number_keys(number_matrix(inputs), np.array([_salt(name) for name in layout.numbers], dtype=np.uint64))
    for name in set(inputs.column_names) - {NUMBERS}:
        keys += _text_keys(name, inputs[name].combine_chunks())
    found: dict[str, NDArray[np.generic]] = {KEYS: keys}
    for name in ids:
        is_there = name in rows.table.column_names and not pa.types.is_nested(as_written(rows.table[name]).type)
        values = canonical(read_cells(rows, name, read).text) if is_there else pa.nulls(len(rows), pa.string())
        found[GROUP + name] = _text_keys("", values)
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


def _salt(name: str) -> np.uint64:
    """A header in another letter case holds out the same rows."""
    return np.uint64(derive_seed(name.casefold()))


def _number_keys(matrix: NDArray[np.float64], salts: Hashes) -> Hashes:
    """A missing value adds nothing, so neither does a column that old rows lack."""
    keys = []
    for part in np.array_split(matrix, matrix.size // _CELLS_IN_CACHE + 1):
        # Adding zero turns -0.0 into 0.0.
        salted = hash_array((part + 0.0).view(np.uint64).ravel()).reshape(part.shape) ^ salts
        keys.append(hash_array(salted.ravel()).reshape(part.shape).sum(axis=1, where=~np.isnan(part)))
    return np.concatenate(keys)


def _text_keys(name: str, column: pa.Array) -> Hashes:
    distinct = column.fill_null("").dictionary_encode()
    keys = hash_array(hash_array(np.asarray(distinct.dictionary)) ^ _salt(name))
    return np.where(np.asarray(column.is_valid()), keys[np.asarray(distinct.indices)], np.uint64(0))
