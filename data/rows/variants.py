"""The same rows with another split: for a warm start, and for a refit."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardfit.data.rows.disk_array import DiskArray, count_true, mapped_rows
from shardfit.data.rows.keyed_rows import KeyedRows, Lineage
from shardfit.data.rows.marks import RowMark, has, marked, with_marks


def is_mostly_seen(seen: int, dev: int) -> bool:
    """Say whether a model has trained on so many of the dev rows that training should not start from it."""
    return 2 * seen > dev


def without_seen_rows(marks: DiskArray, is_seen: DiskArray) -> DiskArray:
    """Return the marks with the rows that a starting model has trained on taken out of the dev and reference rows.

    Reference rows are kept to score later models on. The rows that `is_seen` flags become training rows, unless they
    are RESERVED (no run may train on them) or FORGOTTEN (too old).
    """

    def is_trained(block: NDArray[Any], seen: NDArray[np.bool_]) -> NDArray[np.bool_]:
        return has(block, RowMark.TRAIN) | (seen & ~has(block, RowMark.RESERVED | RowMark.FORGOTTEN))

    def keeping(mark: RowMark) -> DiskArray:
        return mapped_rows(lambda block, seen: has(block, mark) & ~seen, marks, is_seen)

    flags = {mark: keeping(mark) for mark in (RowMark.DEV, RowMark.HALF, RowMark.REFERENCE)}
    return with_marks(marks, flags | {RowMark.TRAIN: mapped_rows(is_trained, marks, is_seen)})


def store_for_warm_start(rows: KeyedRows, champion: KeyedRows | None, variant: KeyedRows) -> None:
    """Store at `variant` the split for a model that starts from the champion's weights.

    The rows that the champion trained on, marked SEEN, are no longer dev or reference rows. The keys of all that it and
    its ancestors trained on are stored too, since the new model inherits what they learnt.
    """
    lineage = rows.lineage()
    marks = without_seen_rows(lineage.marks, marked(lineage.marks, RowMark.SEEN))
    # Of a champion that has no keyed rows, only the rows that are still here are known.
    inherited = champion.lineage().trained_keys() if champion else lineage.keys_marked(RowMark.SEEN)
    sides = variant.describe_sides(Lineage(lineage.keys, marks, inherited), is_plain=False)
    variant.publish(rows.index().model_copy(update=sides))


def store_for_refit(rows: KeyedRows, variant: KeyedRows) -> None:
    """Store at `variant` the split for a refit, which trains on the dev rows too and so has none.

    RESERVED rows, which no run may train on, stay out. The split is plain if it simply trains on every row.
    """
    index = rows.index()
    lineage = rows.lineage()
    nowhere = DiskArray(index.rows, bool)
    is_trained = mapped_rows(
        lambda block: has(block, RowMark.TRAIN | RowMark.DEV) & ~has(block, RowMark.RESERVED), lineage.marks
    )
    marks = with_marks(lineage.marks, {RowMark.TRAIN: is_trained, RowMark.DEV: nowhere, RowMark.HALF: nowhere})
    is_plain = count_true(is_trained) == index.rows
    sides = variant.describe_sides(Lineage(lineage.keys, marks, lineage.ancestors), is_plain=is_plain)
    variant.publish(index.model_copy(update=sides))
