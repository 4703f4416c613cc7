"""The data checks on the rows that a version answered last. They run when metrics are read, not for each request."""

import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from shardfit.data.formats.dicts import DictRows
from shardfit.learning.inputs.number_matrix import with_named_numbers
from shardfit.promotion.data_checks import DataChecks
from shardfit.promotion.limits import FEWEST_ROWS
from shardfit.serving.endpoint.columns import InputColumns, Row

_MOST_ROWS = 2_000
_MOST_BYTES = 8 << 20
# Each is a series for Prometheus to keep.
_MOST_COLUMNS = 200


@dataclass(frozen=True)
class ColumnDrift:
    """How far a column has moved from the training data. `shift` is None for dates, which always move on."""

    column: str
    shift: float | None
    is_broken: bool


class RecentRows:
    """The last rows that were answered for one task."""

    def __init__(self, columns: InputColumns, checks: DataChecks) -> None:
        layout = columns.layout
        self._layout = layout
        self._checks = checks
        self._lock = threading.Lock()
        self._reader = DictRows(layout.input_columns, layout.settings.read, holds_lists=columns.are_sentences)
        self._rows = deque[tuple[Row, int]]()
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, rows: Sequence[Row], size: int) -> None:
        """Keep the rows of a request of `size` bytes, and drop the oldest beyond the limits."""
        with self._lock:
            for row in rows[-_MOST_ROWS:]:
                self._rows.append((row, size // len(rows)))
                self._bytes += size // len(rows)
            while len(self._rows) > _MOST_ROWS or self._bytes > _MOST_BYTES:
                _, row_size = self._rows.popleft()
                self._bytes -= row_size

    def drift(self) -> list[ColumnDrift]:
        """Measure each column's drift. The broken columns come first, and then those that moved most.

        A column is broken if it fails a data check. Dates get no shift, since they always move on. With too few recent
        rows, the list is empty.
        """
        with self._lock:
            rows = [row for row, _ in self._rows]
        if len(rows) < FEWEST_ROWS:
            return []
        tables = self._reader.converted(rows, self._layout.inputs)
        columns = self._checks.columns(with_named_numbers(pa.concat_tables(tables), self._layout.numbers))
        broken = {fault.column for fault in self._checks.faults(columns)}
        dates = {each.parts[0]: each.name for each in self._layout.readings.dates}
        found = [
            ColumnDrift(dates.get(name, name).strip(), None if each.is_date else max(each.shift, 0), name in broken)
            for name, each in columns.items()
        ]
        return sorted(found, key=lambda each: (not each.is_broken, -(each.shift or 0)))[:_MOST_COLUMNS]
