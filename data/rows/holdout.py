"""Which training rows are held out as dev rows, and which are kept as reference rows."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardfit.data.rows.disk_array import DiskArray, Places, count_rows, count_true, mapped_rows
from shardfit.data.rows.values import Hashes, rehashed, salt_of, uniform
from shardfit.learning.inputs.levels import LevelCounts
from shardfit.learning.inputs.spelling import canonical
from shardfit.learning.profiles.row_sample import RowSample

# A twentieth costs a refit little. At the bound, a mean error has a standard error of about 2%.
REFERENCE_SHARE = 0.05
MOST_REFERENCE_ROWS = 2_000
MOST_REFERENCE_BYTES = 256 << 20

_POSSIBLE_HASHES = 2.0**64
_SAMPLED_TIMES = 20_000
# Old rows change sides only if the dev rows are off by this many standard errors, and by this share.
_CHANCE_ERRORS = 4
_TOLERATED_SHARE = 0.3


class PreviousSplit(IntEnum):
    """What the earlier model did with a row. A group has the highest value among its rows."""

    NEW = 0
    HELD_OUT = 1
    TRAINED = 2


@dataclass(frozen=True)
class HoldoutUnits:
    """The units that go to train or dev whole: groups, or else a row and its copies. Each array is by row.

    `draws` are hashes that serve as random numbers, which the rows of a unit share. `past` has each unit's
    PreviousSplit.
    """

    draws: DiskArray
    past: DiskArray
    times: DiskArray | None
    are_groups: bool


# A function that takes the flags of the held-out rows and corrects them, so that every class is left to train on.
HoldoutCorrection = Callable[[DiskArray, HoldoutUnits], DiskArray]


def held_out_by_hash(units: HoldoutUnits, share: float) -> DiskArray:
    """Flag the dev rows: about `share` of the new units (groups, or a row and its copies), picked by their hash.

    Units that the earlier model had stay in their split. But if its dev rows are far from `share`, as after a new
    dev_fraction, a second hash picks enough of them to change sides.
    """
    share_to_hold_out, share_to_train_on = _shares_that_change_split(units.past, share)
    # Of a few groups, the hash might pick none.
    least = min(draws.min() for draws in units.draws.blocks()) if units.are_groups else np.uint64(0)

    def is_held(draws: Hashes, past: NDArray[np.int8]) -> NDArray[np.bool_]:
        second_draws = uniform(rehashed(draws))
        is_drawn = (draws < np.uint64(share * _POSSIBLE_HASHES)) | (draws == least)
        stays_held = second_draws >= share_to_train_on
        becomes_held = second_draws < share_to_hold_out
        # In the order of PreviousSplit.
        return np.asarray(np.choose(past, [is_drawn, stays_held, becomes_held]))

    return mapped_rows(is_held, units.draws, units.past)


def newest_rows(units: HoldoutUnits, share: float, is_offered: DiskArray) -> DiskArray | None:
    """Flag the newest `share` of the rows that `is_offered` flags, or return None if none is newer than another.

    Rows of one time stay together. Groups go by the time of their first row, and by their hash among equals. The cutoff
    is estimated from a sample, and all rows from it on are flagged, even those that are not offered.
    """
    assert units.times is not None
    ties = DiskArray(len(units.draws), np.float64)
    if units.are_groups:
        ties = mapped_rows(uniform, units.draws)
    sample = RowSample(_SAMPLED_TIMES)
    for span in ties.spans():
        sample.add(pa.table({"time": units.times[span], "tie": ties[span]}).filter(is_offered[span]))
    if not sample.count:
        return None
    cutoffs, counts = np.unique(np.column_stack(sample.rows.columns), axis=0, return_counts=True)
    if len(cutoffs) < 2:
        return None
    # The share of rows that each cutoff but the first would hold out.
    newer_shares = 1 - counts.cumsum()[:-1] / counts.sum()
    time, tie = cutoffs[1 + np.abs(newer_shares - share).argmin()]
    return mapped_rows(lambda times, own: (times > time) | ((times == time) & (own >= tie)), units.times, ties)


def halves(units: HoldoutUnits) -> DiskArray:
    """Cut the rows into two random halves, and flag the second. Groups, copies and rows of one time stay together."""
    hashes = units.draws
    if units.times is not None and not units.are_groups:
        hashes = mapped_rows(rehashed, units.times)
    return mapped_rows(lambda block: block % np.uint64(2) == 1, hashes)


def reference_sample(units: DiskArray, is_offered: DiskArray, sizes: DiskArray, share: float) -> DiskArray:
    """Flag the reference rows, which a version keeps for scoring later models: a `share` of the offered rows.

    `units` has the hash that ranks each row, and `sizes` its bytes. The lowest ranks are picked, up to twice the share
    and to fixed limits on rows and bytes. So as the data grows, rows leave the sample from the highest rank down, and
    none that was passed over joins it.
    """
    ranks = mapped_rows(lambda hashes: uniform(rehashed(hashes ^ salt_of("reference"))), units)
    # One large group must not take far more than the share.
    most = min(MOST_REFERENCE_ROWS, math.ceil(2 * share * count_true(is_offered)))
    lowest = pd.DataFrame({"rank": ranks[:0], "size": sizes[:0]})
    for span in ranks.spans():
        is_drawn = is_offered[span] & (ranks[span] < share)
        drawn = pd.DataFrame({"rank": ranks[span][is_drawn], "size": sizes[span][is_drawn]})
        lowest = pd.concat([lowest, drawn], ignore_index=True).nsmallest(most + 1, "rank")
    is_beyond_bounds = (np.arange(len(lowest)) >= most) | (lowest["size"].cumsum() > MOST_REFERENCE_BYTES)
    cutoff = min(lowest["rank"][is_beyond_bounds], default=share)
    return mapped_rows(lambda offered, own: offered & (own < cutoff), is_offered, ranks)


def keeping_every_class(labels: Callable[[], Iterable[pa.ChunkedArray]]) -> HoldoutCorrection:
    """Make a function that corrects the holdout, so that no class lies wholly in the dev rows.

    It moves all rows of such a class to training, with their groups. `labels` yields the rows' targets in blocks.
    """

    def by_row() -> Iterable[tuple[slice, pa.Array, Places]]:
        start = 0
        for target in labels():
            yield slice(start, start + len(target)), *_labels_by_row(target)
            start += len(target)

    def correct(is_held: DiskArray, units: HoldoutUnits) -> DiskArray:
        """Return the flags `is_held`, less the groups of rows that have a class with no training row."""
        trained = LevelCounts()
        held = LevelCounts()
        for span, found, rows in by_row():
            trained.add(found.filter(~is_held[span][rows]))
            held.add(found.filter(is_held[span][rows]))
        untrained = pa.array(held.counts.keys() - trained.counts.keys(), pa.string())
        # Labels that rarely repeat are refused later.
        if not len(untrained) or not trained.rows or trained.rarely_repeats:
            return is_held
        spared = [units.draws[span][rows[np.asarray(pc.is_in(found, untrained))]] for span, found, rows in by_row()]
        draws = np.unique(np.concatenate(spared))
        return mapped_rows(lambda own, block: own & ~np.isin(block, draws), is_held, units.draws)

    return correct


def _shares_that_change_split(past: DiskArray, share: float) -> tuple[float, float]:
    """Return the shares of old training rows to hold out, and of old dev rows to train on.

    Both are 0 unless the dev rows are far from `share`, as after a new dev_fraction.
    """
    held = count_rows(lambda block: block == PreviousSplit.HELD_OUT, past)
    trained = count_rows(lambda block: block == PreviousSplit.TRAINED, past)
    wanted = share * (held + trained)
    is_off = abs(held - wanted) > max(_CHANCE_ERRORS * math.sqrt(wanted), _TOLERATED_SHARE * wanted)
    if is_off or (wanted and not held):
        to_hold_out = max(wanted - held, 0) / max(trained, 1)
        to_train_on = max(1 - wanted / max(held, 1), 0)
        return to_hold_out, to_train_on
    return 0.0, 0.0


def _labels_by_row(target: pa.ChunkedArray) -> tuple[pa.Array, Places]:
    """Return each label, and the index of its row. A sentence has many labels."""
    labels = target.combine_chunks()
    if pa.types.is_list(labels.type):
        return labels.flatten(), np.asarray(pc.list_parent_indices(labels))
    return canonical(labels), np.arange(len(labels))
