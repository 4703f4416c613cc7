"""The rows of an incremental update: those that the champion has not learnt, and a sample of those that it has."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardfit.core.seeds import derive_seed
from shardfit.data.rows.ages import weights_of
from shardfit.data.rows.disk_array import DiskArray, count_rows, count_true, mapped_rows
from shardfit.data.rows.holdout import HoldoutUnits, newest_rows
from shardfit.data.rows.keyed_rows import KeyedRows, Lineage, Updates
from shardfit.data.rows.marks import RowMark, has, marked, with_marks
from shardfit.data.rows.values import rehashed, uniform

# With four, a model's error creeps up from night to night. With nine it follows that of a full training.
_OLD_ROWS_PER_NEW_ONE = 9
# Fewer would be learnt by heart.
_FEWEST_OLD_ROWS = 2_000
_MOST_OLD_SHARE = 1 / 3
_NEWER_SHARE = 0.5


def dev_rows_of_an_update(marks: DiskArray, by_time: HoldoutUnits | None) -> DiskArray:
    """Flag the dev rows of an incremental update: those dev rows that the champion has not learnt.

    `by_time` is given if the newest rows are held out. Then nearly all of tonight's new rows are dev rows. Only their
    newer half is taken, so that it shows what an update has learnt from the older half. Old rows that are RESERVED,
    which no run may train on, are then left out.
    """
    is_free = mapped_rows(lambda own: has(own, RowMark.DEV) & ~has(own, RowMark.SEEN | RowMark.LEARNT), marks)
    if by_time is None:
        return is_free
    is_free = mapped_rows(
        lambda free, own: free & (has(own, RowMark.NEW) | ~has(own, RowMark.RESERVED)), is_free, marks
    )
    # The rows of a night often share one date, so their draws break the ties.
    is_newer = newest_rows(replace(by_time, are_groups=True), _NEWER_SHARE, is_free)
    return is_free if is_newer is None else mapped_rows(np.logical_and, is_free, is_newer)


def store_for_update(rows: KeyedRows, champion: KeyedRows, inherited: DiskArray, seed: int, variant: KeyedRows) -> None:
    """Store at `variant` the split for an incremental update, which goes on from the champion's weights.

    It trains on the rows that the champion has not learnt, and on a sample of those that it has, but never on a
    RESERVED (held out) or FORGOTTEN (too old) row. Its dev rows are those marked UPDATE_DEV. `inherited` has the keys
    of all rows that the champion has learnt. The index also counts the updates and rows since the last full training.
    """
    index = rows.index()
    lineage = rows.lineage()
    unused = RowMark.RESERVED | RowMark.FORGOTTEN
    is_new = mapped_rows(lambda own: ~has(own, unused | RowMark.LEARNT | RowMark.UPDATE_DEV), lineage.marks)
    is_old = mapped_rows(lambda own: has(own, RowMark.LEARNT) & ~has(own, unused), lineage.marks)
    new = count_rows(lambda own: has(own, RowMark.NEW) & ~has(own, RowMark.FORGOTTEN), lineage.marks)
    earlier = champion.index()
    updates = earlier.updates or Updates(count=0, rows_at_first=earlier.counts.used, rows_since=0)
    updates = updates.model_copy(update={"count": updates.count + 1, "rows_since": updates.rows_since + new})

    half_lives = rows.half_lives()
    salt = np.uint64(derive_seed(seed, "update", updates.count, index.rows))
    is_drawn, half_lives = _draw_old_rows(lineage.keys, is_old, half_lives, _sample_size(new, is_old), salt)
    is_dev = marked(lineage.marks, RowMark.UPDATE_DEV)
    flags = {
        RowMark.TRAIN: mapped_rows(np.logical_or, is_new, is_drawn),
        RowMark.DEV: is_dev,
        RowMark.HALF: mapped_rows(np.logical_and, is_dev, marked(lineage.marks, RowMark.HALF)),
        RowMark.REFERENCE: mapped_rows(_is_unlearnt_reference_row, lineage.marks),
        RowMark.INHERITED: marked(lineage.marks, RowMark.LEARNT),
    }
    marks = with_marks(lineage.marks, flags)
    sides = variant.describe_sides(Lineage(lineage.keys, marks, inherited), is_plain=False)
    if half_lives is not None:
        sides["half_lives"] = variant.write_half_lives(half_lives)
    variant.publish(index.model_copy(update=sides | {"updates": updates}))


def _is_unlearnt_reference_row(marks: NDArray[Any]) -> NDArray[np.bool_]:
    """Flag the reference rows that the champion has not trained on, so that they can still score an update."""
    return has(marks, RowMark.REFERENCE) & ~has(marks, RowMark.SEEN | RowMark.LEARNT)


def _sample_size(new: int, is_old: DiskArray) -> float:
    """Choose how many old rows an incremental update trains on beside so many `new` ones.

    It is a multiple of the new rows, with a minimum, and is capped at a share of all old rows. Even so, it is never
    fewer than the new rows.
    """
    wanted = max(_OLD_ROWS_PER_NEW_ONE * new, _FEWEST_OLD_ROWS)
    return max(min(wanted, _MOST_OLD_SHARE * count_true(is_old)), new, 1)


def _draw_old_rows(
    keys: DiskArray, is_old: DiskArray, half_lives: DiskArray | None, size: float, salt: np.uint64
) -> tuple[DiskArray, DiskArray | None]:
    """Draw about `size` of the rows that `is_old` flags, each with a chance that follows its weight by age.

    Return the flags of the drawn rows, and the ages in half-lives by which to weigh all rows from then on.
    """
    if half_lives is None:
        weights = mapped_rows(lambda old: np.where(old, 1.0, 0.0), is_old)
    else:
        weights = mapped_rows(lambda old, weight: np.where(old, weight, 0.0), is_old, weights_of(half_lives))
    total = sum(block.sum() for block in weights.blocks())
    factor = size / total if total else 1.0
    is_drawn = mapped_rows(lambda own, weight: uniform(rehashed(own ^ salt)) < factor * weight, keys, weights)
    if half_lives is None:
        return is_drawn, None
    # A row that was unlikely to be drawn must not be weighed down a second time.
    oldest = np.float32(max(np.log2(factor), 0))
    return is_drawn, mapped_rows(lambda drawn, ages: np.where(drawn, ages.clip(max=oldest), ages), is_drawn, half_lives)
