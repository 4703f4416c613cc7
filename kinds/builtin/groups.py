"""Finding the column by which rows are held out together."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from shardfit.data.columns.id_names import FEWEST_PEOPLE, names_a_person
from shardfit.data.datasets.task_files import TaskFiles
from shardfit.data.rows.disk_array import DiskArray, buckets
from shardfit.data.rows.values import HASHED
from shardfit.kinds.builtin.typed_rows import TypedRows

_FEWEST_THINGS = 100
_MOST_ROWS_PER_THING = 50
# Of all rows: the least share whose id repeats, and the most that one id may have.
_LEAST_REPEATED_SHARE = 0.1
_MOST_SHARE_OF_ONE = 0.25


def choose_group(typed: TypedRows, columns: Sequence[str], files: TaskFiles) -> str | None:
    """Choose the column by which rows are held out together: the task's `group`, or else an id that repeats.

    An id of people is preferred, and then the one with the most values.
    """
    if files.config.group:
        return files.config.group
    rows = typed.count("train")
    ranks = {}
    for column in columns:
        hashes = DiskArray.of((table[HASHED + column].to_numpy() for table in typed.tables("train")), rows, np.uint64)
        sizes = _rows_per_value(hashes)
        if _is_a_repeated_id(column, sizes, rows):
            ranks[column] = names_a_person(column), sizes.total()
    return max(ranks, key=ranks.__getitem__, default=None)


def _rows_per_value(hashes: DiskArray) -> Counter[int]:
    """Count how many values have each number of rows."""
    sizes = Counter[int]()
    for ((_, part),) in buckets(hashes):
        _, rows = np.unique(part[part != 0], return_counts=True)
        found, counts = np.unique(rows, return_counts=True)
        sizes.update(dict(zip(found.tolist(), counts.tolist(), strict=True)))
    return sizes


def _is_a_repeated_id(column: str, sizes: Counter[int], rows: int) -> bool:
    """Whether a column's values repeat as the ids of customers do. `sizes` counts the values by their rows.

    Enough rows must share a value with another, and no value may fill too many. The ids of a few shops or of common
    products are categories, which a model is meant to learn. So there must be many values, and with few rows each
    unless the column's name speaks of people.
    """
    filled = sum(size * count for size, count in sizes.items())
    if filled - sizes[1] < _LEAST_REPEATED_SHARE * rows or max(sizes) > _MOST_SHARE_OF_ONE * rows:
        return False
    if names_a_person(column):
        return sizes.total() >= FEWEST_PEOPLE
    return sizes.total() >= max(_FEWEST_THINGS, filled / _MOST_ROWS_PER_THING)
