"""A table's numbers as one column of vectors, so that a wide table costs no call for each of its columns."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

NUMBERS = " numbers"
"""That column's name. No input has it, since names are trimmed."""


def as_column(matrix: NDArray[np.float64]) -> dict[str, pa.Array]:
    """No column at all, if the rows have no numbers."""
    width = matrix.shape[1]
    return {NUMBERS: pa.FixedSizeListArray.from_arrays(matrix.ravel(), width)} if width else {}


def number_matrix(table: pa.Table) -> NDArray[np.float64]:
    """Rows by columns, with NaN for missing. It may share the table's memory."""
    if NUMBERS not in table.column_names:
        return np.empty((table.num_rows, 0))
    column = table[NUMBERS]
    vectors = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return np.asarray(vectors.flatten()).reshape(-1, column.type.list_size)


def with_named_numbers(table: pa.Table, names: Sequence[str]) -> pa.Table:
    """The same table, with a column for each number."""
    others = {name: table[name] for name in table.column_names if name != NUMBERS}
    return pa.table(dict(zip(names, number_matrix(table).T, strict=True)) | others)
