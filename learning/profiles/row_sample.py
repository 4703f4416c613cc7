"""A random sample of a stream of rows, in bounded memory."""

from functools import cached_property

import numpy as np
import pyarrow as pa

from shardfit.learning.inputs.number_matrix import number_matrix

_MOST_ROWS = 20_000
_MOST_CELLS = 2_000_000
_MOST_BYTES = 32 << 20
_NO_ROWS = pa.table({})


def rows_that_fit(table: pa.Table, most: int = _MOST_ROWS) -> int:
    """Work out how many rows like these a sample may have, within its limits of rows, cells and bytes."""
    columns = table.num_columns + max(number_matrix(table.slice(0, 0)).shape[1] - 1, 0)
    by_cells = _MOST_CELLS // columns
    by_bytes = _MOST_BYTES * len(table) // max(table.nbytes, 1)
    return max(min(most, by_cells, by_bytes), 1)


class RowSample:
    """A uniform sample of the rows that it is given, in their order. `count` is how many it was given."""

    def __init__(self, most: int = 4_000) -> None:
        self._most = most
        self.count = 0
        self._draws = np.empty(0)
        self._rows = _NO_ROWS
        # Drawn from only when the next comes or the sample is asked for, which a lone prediction never does.
        self._waiting: pa.Table | None = None

    @cached_property
    def _random(self) -> np.random.Generator:
        return np.random.default_rng(0)

    @property
    def rows(self) -> pa.Table:
        """The sample of all rows that have been added."""
        self._draw()
        return self._rows

    def add(self, table: pa.Table) -> None:
        """Offer a block of rows to the sample. It is drawn from only when the next comes, or `rows` is read."""
        if len(table):
            self._draw()
            self._waiting = table
            self.count += len(table)

    def _draw(self) -> None:
        """Give each waiting row a random number, and keep the rows with the lowest of all numbers so far."""
        table = self._waiting
        if table is None:
            return
        self._most = rows_that_fit(table, self._most)
        self._waiting = None
        draws = np.concatenate([self._draws, self._random.random(len(table))])
        kept = np.sort(np.argsort(draws)[: self._most])
        earlier = [self._rows.take(kept[kept < len(self._draws)])] if len(self._draws) else []
        later = table.take(kept[kept >= len(self._draws)] - len(self._draws))
        self._rows = pa.concat_tables([*earlier, later]).combine_chunks()
        self._draws = draws[kept]
