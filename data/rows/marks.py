"""What is known of each row, as bits."""

from collections.abc import Mapping
from enum import IntFlag, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardfit.data.rows.disk_array import DiskArray, count_rows, mapped_rows

MARKS_TYPE = np.uint16


class RowMark(IntFlag):
    """What a row is used for, and how it compares with an earlier model's. They are stored, so add new ones last."""

    TRAIN = auto()
    DEV = auto()
    # The second half of the dev rows. One half picks an epoch, to show how much luck the other half then misses.
    HALF = auto()
    # No run of this night may train on it, not even a refit.
    RESERVED = auto()
    # A version made of these rows keeps it for later models to be scored on.
    REFERENCE = auto()
    # The rest compare it with the rows of the champion, or else of the model that training starts from.
    NEW = auto()
    CHANGED = auto()
    REPEATED = auto()
    WAS_DEV = auto()
    # That model or an ancestor of it trained on this row, or on another of its group.
    SEEN = auto()
    # It is a dev row that neither model trains on.
    FAIR = auto()
    # It is too old to be used.
    FORGOTTEN = auto()
    # With retrain.incremental: the champion's served weights have learnt it, and an update would hold it out.
    LEARNT = auto()
    UPDATE_DEV = auto()
    # The weights that an update starts from have learnt it.
    INHERITED = auto()


def has(marks: NDArray[Any], wanted: RowMark) -> NDArray[np.bool_]:
    """Flag the rows of a block that have any of the wanted marks."""
    return np.asarray(marks & MARKS_TYPE(wanted) != 0)


def marked(marks: DiskArray, wanted: RowMark) -> DiskArray:
    """Flag the rows that have any of the wanted marks."""
    return mapped_rows(lambda block: has(block, wanted), marks)


def count_marked(marks: DiskArray, wanted: RowMark) -> int:
    """Count the rows that have any of the wanted marks."""
    return count_rows(lambda block: has(block, wanted), marks)


def with_marks(marks: DiskArray, flags: Mapping[RowMark, DiskArray]) -> DiskArray:
    """Set each mark in the rows whose flag is true, and clear it in the others."""

    def apply(block: NDArray[Any], *found: NDArray[np.bool_]) -> NDArray[Any]:
        for mark, is_set in zip(flags, found, strict=True):
            block = np.where(is_set, block | MARKS_TYPE(mark), block & ~MARKS_TYPE(mark))
        return block

    return mapped_rows(apply, marks, *flags.values())
