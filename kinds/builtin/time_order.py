"""Finding the date column that a table's rows follow."""

from collections import Counter

import numpy as np
import pandas as pd

from shardfit.kinds.builtin.typed_rows import TypedRows
from shardfit.learning.inputs.number_matrix import number_matrix

# Of the steps from one date to another between neighbouring rows, the least share that must go forward. Shuffled rows
# have a half, and files that are each in order, or a few late entries, nearly all.
_LEAST_FORWARD_SHARE = 0.95
# With fewer dates, the newest is too large a share to hold out.
_FEWEST_DATES = 5


def ordering_date(typed: TypedRows) -> str | None:
    """Name the first date column whose values rise along the rows, or from each file to the next.

    Only whole days count, so the timestamps of one export are no such column.
    """
    columns = typed.parsed.columns
    for date in columns.readings.dates:
        if _is_in_order(typed, columns.numbers.index(date.parts[0])):
            return date.name
    return None


def _is_in_order(typed: TypedRows, place: int) -> bool:
    file_ends = typed.counts_by_file()["rows"].cumsum().to_numpy()
    steps = Counter[bool]()
    files = []
    last = np.empty(0)
    start = 0
    for table in typed.tables("train"):
        days = np.floor(number_matrix(table)[:, place])
        filled = np.concatenate([last, days[~np.isnan(days)]])
        moves = np.diff(filled)
        steps.update({True: int((moves > 0).sum()), False: int((moves < 0).sum())})
        last = filled[-1:]
        numbers = file_ends.searchsorted(np.arange(start, start + len(days)), "right")
        files.append(pd.Series(days).groupby(numbers).agg(["min", "max"]))
        start += len(days)
    if steps.total() + 1 < _FEWEST_DATES:
        return False
    if max(steps.values()) >= _LEAST_FORWARD_SHARE * steps.total():
        return True
    # Each file may be a period whose rows are in any order, whatever the files are called.
    spans = pd.concat(files).groupby(level=0).agg({"min": "min", "max": "max"}).dropna().sort_values("min")
    follows = spans["min"].to_numpy()[1:] >= spans["max"].to_numpy()[:-1]
    return len(spans) > 1 and bool(follows.mean() >= _LEAST_FORWARD_SHARE)
