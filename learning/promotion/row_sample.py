"""A random sample of a stream of rows, in bounded memory."""

import numpy as np
import pyarrow as pa

from shardfit.learning.inputs.number_matrix import number_matrix

_MOST_ROWS = 20_000
_MOST_CELLS = 2_000_000
_MOST_BYTES = 32 << 20


def rows_that_fit(table: pa.Table, most: int = _MOST_ROWS) -> int:
    """How many rows like these a sample may have."""
    columns = table.num_columns + max(number_matrix(table.slice(0, 0)).shape[1] - 1, 0)
    return max(min(most, _MOST_CELLS // columns, _MOST_BYTES * len(table) // max(table.nbytes, 1)), 1)


class RowSample:
    """Every row has the same chance, and the rows keep their order. `count` is how many it was given."""

    def __init__(self, most: int = 4_000) -> None:
        self._most, self._random, self.count = most, np.random.default_rng(0), 0
        self._draws = np.empty(0)
        self.rows: pa.Table = pa.table({})

    def add(self, table: pa.Table) -> None:
        if not len(table):
            return
        self._most = rows_that_fit(table, self._most)
        draws = np.concatenate([self._draws, self._random.random(len(table))])
        kept = np.sort(np.argsort(draws)[: self._most])
        earlier = [self.rows.take(kept[kept < len(self._draws)])] if self.count else []
        later = table.take(kept[kept >= len(self._draws)] - len(self._draws))
        self.rows, self._draws = pa.concat_tables([*earlier, later]).combine_chunks(), draws[kept]
        self.count += len(table)
