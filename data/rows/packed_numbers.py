"""A table's numbers in a form that compresses well, and loses no bit.

Most numbers in files have a few decimals, whose bits in a float64 look random. As whole numbers they are far smaller.
"""

import json

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardfit.learning.inputs.number_matrix import NUMBERS, as_column, number_matrix

_SCALES = b"scales"
_MOST_DECIMALS = 6
_PROBED_ROWS = 256
# A float64 holds every whole number below this.
_LARGEST = 2.0**52
# The codes of numbers start here, so that 0 is left for a missing one.
_FIRST_CODE = np.uint64(2)
_ONE = np.uint64(1)
_SIGN_BIT = np.uint64(63)


def packed(table: pa.Table) -> pa.Table:
    """Recode a table's numbers so that they compress well. Only `unpacked` can read the result, and only whole.

    A column with few decimals is scaled to whole numbers. Any other has the scale 0, and keeps its bits.
    """
    if NUMBERS not in table.column_names:
        return table
    columns = np.ascontiguousarray(number_matrix(table).T)
    scales = np.zeros((len(columns), 1))
    probes = columns[:, :: max(len(table) // _PROBED_ROWS, 1)]
    for decimals in reversed(range(_MOST_DECIMALS + 1)):
        scales[_are_whole(probes, 10.0**decimals)] = 10.0**decimals
    scales[~_are_whole(columns, scales)] = 0
    with np.errstate(invalid="ignore", over="ignore"):
        sizes = np.abs(columns * scales).round().astype(np.uint64)
        # The lowest bit holds the sign.
        codes = (sizes << _ONE) + np.signbit(columns) + _FIRST_CODE
    codes = np.where(np.isnan(columns), np.uint64(0), codes)
    codes = np.where(scales == 0, columns.view(np.uint64), codes)
    # Each column's first bytes together, then its second ones, and so on.
    planes = np.ascontiguousarray(codes.view(np.uint8).reshape(*codes.shape, -1).transpose(0, 2, 1))
    stored = as_column(planes.reshape(len(table), -1))[NUMBERS]
    table = table.set_column(table.column_names.index(NUMBERS), NUMBERS, stored)
    return table.replace_schema_metadata({_SCALES: json.dumps(scales.ravel().tolist())})


def unpacked(table: pa.Table) -> pa.Table:
    """Restore the exact numbers of a table that `packed` recoded."""
    if NUMBERS not in table.column_names:
        return table
    scales = np.array(json.loads(table.schema.metadata[_SCALES]))
    planes = number_matrix(table).reshape(len(scales), -1, len(table))
    codes = np.zeros((len(scales), len(table)), np.uint64)
    for place in range(planes.shape[1]):
        if planes[:, place].any():
            codes.view(np.uint8)[:, place :: planes.shape[1]] = planes[:, place]
    columns = codes.view(np.float64)
    own = codes[scales > 0]
    values = ((own - _FIRST_CODE) >> _ONE).view(np.int64) / scales[scales > 0, None]
    values.view(np.uint64)[:] |= own << _SIGN_BIT
    values[own == 0] = np.nan
    columns[scales > 0] = values
    numbers = as_column(np.ascontiguousarray(columns.T))[NUMBERS]
    return table.set_column(table.column_names.index(NUMBERS), NUMBERS, numbers).replace_schema_metadata()


def _are_whole(columns: NDArray[np.float64], scales: float | NDArray[np.float64]) -> NDArray[np.bool_]:
    """Flag the columns that lose nothing if they are multiplied by their scale and stored as whole numbers.

    Each row of `columns` is one column of the data, and a scale is a power of ten. Missing values are passed over.
    """
    with np.errstate(invalid="ignore", over="ignore", divide="ignore"):
        scaled = (columns * scales).round()
        is_exact = (scaled / scales == columns) & (np.abs(scaled) < _LARGEST)
    return np.asarray((is_exact | np.isnan(columns)).all(axis=1))
