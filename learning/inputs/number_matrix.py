"""A table's numbers as one column of vectors, so that a wide table costs no call for each of its columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

NUMBERS = " numbers"
"""That column's name. No input has it, since names are trimmed."""


def as_column(matrix: NDArray[Any]) -> dict[str, pa.Array]:
    """Wrap a matrix as the column `NUMBERS`. A matrix of no width gives no column."""
    width = matrix.shape[1]
    return {NUMBERS: pa.FixedSizeListArray.from_arrays(matrix.ravel(), width)} if width else {}


def number_matrix(table: pa.Table) -> NDArray[np.float64]:
    """Return the numbers as (rows, columns), with NaN for missing. The matrix may share the table's memory."""
    if NUMBERS not in table.column_names:
        return np.empty((table.num_rows, 0))
    column = table[NUMBERS]
    vectors = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return np.asarray(vectors.flatten()).reshape(-1, column.type.list_size)


def narrowed(table: pa.Table) -> pa.Table:
    """Cast the numbers to the smallest type that holds them exactly, to save space in a scratch file."""
    matrix = number_matrix(table)
    for kind in (np.uint8, np.float32):
        # The first row rules most tables out.
        if matrix.size and _casts_exactly(matrix[:1], kind) and _casts_exactly(matrix, kind):
            return _with_matrix(table, matrix.astype(kind))
    return table


def widened(table: pa.Table) -> pa.Table:
    """Cast the numbers back to float64, after `narrowed`."""
    matrix = number_matrix(table)
    return table if matrix.dtype == np.float64 else _with_matrix(table, matrix.astype(np.float64))


def _casts_exactly(matrix: NDArray[np.float64], kind: type[np.number[Any]]) -> bool:
    """Whether a cast to `kind` and back keeps every bit."""
    with np.errstate(invalid="ignore", over="ignore"):
        return np.array_equal(matrix.astype(kind).astype(np.float64).view(np.uint64), matrix.view(np.uint64))


def _with_matrix(table: pa.Table, matrix: NDArray[Any]) -> pa.Table:
    """Replace the column that holds all of a table's numbers with this matrix."""
    return table.set_column(table.column_names.index(NUMBERS), NUMBERS, as_column(matrix)[NUMBERS])


def with_named_numbers(table: pa.Table, names: Sequence[str]) -> pa.Table:
    """Split the column `NUMBERS` into a column for each of the `names`."""
    others = {name: table[name] for name in table.column_names if name != NUMBERS}
    return pa.table(dict(zip(names, number_matrix(table).T, strict=True)) | others)
