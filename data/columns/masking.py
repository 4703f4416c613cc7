"""Summaries of id columns that can be stored, since they have stand-ins for the ids."""

from collections import Counter
from dataclasses import replace

import numpy as np
from pandas.util import hash_array

from shardfit.data.columns.free_text import is_a_phrase
from shardfit.data.columns.type_inference import ColumnSummary
from shardfit.learning.inputs.levels import LevelCounts


def masked(column: ColumnSummary) -> ColumnSummary:
    """Replace the values in a column's summary by stand-ins, so that it can be stored without any id.

    The result still shows whether the column holds ids, but not how to read it as an input.
    """
    if column.is_masked:
        return column
    return replace(
        column,
        words=_hashed(column.words),
        padded=_hashed(column.padded),
        some_numbers=set(map(float, range(len(column.some_numbers)))),
        is_masked=True,
    )


def merged(earlier: ColumnSummary, later: ColumnSummary) -> ColumnSummary:
    """Add `later` to `earlier`, which may be changed. If either is masked both are, so that equal values meet."""
    if earlier.is_masked or later.is_masked:
        earlier = masked(earlier)
        later = masked(later)
    earlier.merge(later)
    return earlier


def _hashed(levels: LevelCounts) -> LevelCounts:
    """Put a hash in place of each value. That of a phrase is a phrase too, so that free text still shows."""
    hashes = hash_array(np.array(list(levels.counts), dtype=object), categorize=False).tolist()
    counts = Counter[str]()
    for (value, count), own in zip(levels.counts.items(), hashes, strict=True):
        counts[f"{own} was a phrase" if is_a_phrase(value) else str(own)] = count
    return replace(levels, counts=counts)
