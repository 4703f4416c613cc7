"""Metrics for each value of a column."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardfit.configs.reading import ReadConfig
from shardfit.core.errors import InputError, listed
from shardfit.data.values.cells import read_cells
from shardfit.data.values.rows import Rows, as_written
from shardfit.learning.inputs.spelling import canonical
from shardfit.learning.metrics.tallies import Integers, Metrics
from shardfit.learning.modules.items import Items, array_of
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.scores import Scores

# By column and value, the metrics and the count of `rows`.
SegmentMetrics = dict[str, dict[str, Metrics]]

MISSING = "(missing)"
MOST_SEGMENTS = 1_000


class Segmenter:
    """Numbers the values of one column as they come."""

    def __init__(self, column: str) -> None:
        self.column = column
        self.values: dict[str, int] = {}

    def of_rows(self, rows: Rows, read: ReadConfig) -> Integers:
        """Number each row by its value in the column, so that rows of one value, a segment, share a number."""
        if pa.types.is_nested(as_written(rows.table[self.column]).type):
            raise InputError(f"{rows.origin}: the column {self.column!r} holds lists. Name one with single values.")
        return self._numbers(read_cells(rows, self.column, read).text, rows.origin)

    def of_items(self, items: Items) -> Integers:
        """Give each of a module's items, which must be dicts, the number of its segment."""
        values = [self._value_in(items.load([place], place)[0]) for place in range(len(items))]
        return self._numbers(pa.array(values, pa.string()), "The input")

    def _value_in(self, item: Any) -> str | None:
        """Return an item's value under the column's key, as text. Refuse an item that has no single value there."""
        if not (isinstance(item, Mapping) and self.column in item):
            found = f"has the keys {listed(list(map(str, item)))}" if isinstance(item, Mapping) else "is no dict"
            raise InputError(
                f"An item lacks {self.column!r}: it {found}. Let the module's dataset give dicts with that key."
            )
        value = item[self.column]
        array = array_of(value)
        if array is not None and array.size == 1:
            return str(array.item())
        if value is None or isinstance(value, str):
            return value
        raise InputError(f"An item's {self.column!r} is a {type(value).__name__}. Name a key with one text or number.")

    def _numbers(self, texts: pa.Array, origin: str) -> Integers:
        """Look up the number of each value, and give new values the next numbers."""
        encoded = canonical(texts).fill_null("").dictionary_encode()
        names = [value or MISSING for value in encoded.dictionary.to_pylist()]
        numbers = [self.values.setdefault(name, len(self.values)) for name in names]
        if len(self.values) > MOST_SEGMENTS:
            raise InputError(
                f"{origin}: the column {self.column!r} has over {MOST_SEGMENTS:,} values, such as {listed(names, 3)}, "
                "which are too many for segments. Name a coarser one."
            )
        return np.asarray(np.array(numbers, dtype=np.int64)[encoded.indices.to_numpy()])


def column_names(by: str | Iterable[str] | None) -> list[str]:
    """List the columns that `by` names, each once."""
    if by is None:
        return []
    return [by] if isinstance(by, str) else list(dict.fromkeys(by))


def largest_first(found: Mapping[str, Metrics]) -> dict[str, Metrics]:
    """Sort segments by their count of rows, and then by name."""
    return dict(sorted(found.items(), key=lambda each: (-each[1]["rows"], each[0])))


def items_by_value(items: Items, column: str) -> dict[str, Items]:
    """Split a module's items into segments, each in the order for scoring."""
    segmenter = Segmenter(column)
    numbers = segmenter.of_items(items)
    return {value: items.at(np.flatnonzero(numbers == number)).shuffled() for value, number in segmenter.values.items()}


def module_segments(learner: ModuleLearner, items: Items, batch_size: int, by: Sequence[str]) -> SegmentMetrics:
    """Score a module's items for each value of the keys `by`."""
    segments = {}
    for column in by:
        found = {}
        for value, own in items_by_value(items, column).items():
            found[value] = {"rows": len(own), **Scores.gathered(own.scored(learner, batch_size), learner).metrics()}
        segments[column] = largest_first(found)
    return segments
