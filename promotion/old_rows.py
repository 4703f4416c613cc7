"""What has become of an earlier model's rows: which aged out of a sliding window, and how many were rewritten."""

from dataclasses import dataclass
from itertools import islice

import numpy as np

from shardfit.data.rows.disk_array import (
    DiskArray,
    copy_numbers,
    count_rows,
    count_true,
    is_among,
    mapped_rows,
    positions,
    selected,
)
from shardfit.data.rows.keyed_rows import KeyedRows
from shardfit.data.rows.marks import RowMark, has
from shardfit.data.values.rows import counted
from shardfit.promotion.limits import MOST_SHOWN, REWRITTEN_SHARE
from shardfit.storage.runs.row_changes import RowChanges


@dataclass(frozen=True)
class OldRows:
    """What has become of an earlier model's rows.

    `is_aged` has a flag for each of them. `rewritten` is the share that changed, were copied more than is usual
    or vanished, and `text` says so in words.
    """

    is_aged: DiskArray
    rewritten: float
    text: str
    # Next to no row is left, and nothing shows that the data has merely moved on.
    is_replaced: bool = False
    # How many rows are gone other than by age.
    vanished: int = 0


def trace_old_rows(
    earlier: KeyedRows,
    tonight: KeyedRows,
    times: DiskArray | None = None,
    start: float = -np.inf,
    order: DiskArray | None = None,
) -> OldRows:
    """Work out which of the earlier rows have aged out, and what share of them was rewritten.

    A row has aged out if tonight's window leaves it out, or if it vanished and all that are left are newer. Without
    `times`, later rows are newer, by their places in `order` or else as they stand. `start` is the time of tonight's
    oldest row, which decides if no row is left.
    Rewritten rows are those that changed, vanished other than by age, or were copied more often than is usual in this
    data.
    """
    index = earlier.index()
    changes = tonight.index().changes
    assert changes is not None
    count = index.training_file_rows
    is_aged = DiskArray(index.rows, bool)
    is_left = is_among(earlier.keys(), tonight.keys()).head(count)
    if not count_true(is_left):
        has_moved_on = times is not None and not count_rows(lambda each: each > start, times)
        return OldRows(is_aged, 0.0, "None of the old rows is left as it was.", is_replaced=not has_moved_on)
    # With no time to tell them apart, some rows seem to be left only because a newer one is equal to them.
    by_chance = int(REWRITTEN_SHARE * count) if times is None else 0
    if count_true(is_left) <= by_chance:
        return OldRows(is_aged, 0.0, "Hardly any of the old rows is left as it was.", is_replaced=True)
    if changes.vanished:
        if times is None:
            times = order or positions(count)
            oldest = _place_of_a_row_left(is_left, times, by_chance)
        else:
            oldest = min(times[span][is_left[span]].min(initial=np.inf) for span in is_left.spans())
        for span in is_left.spans():
            is_aged[span] = ~is_left[span] & (times[span] <= oldest)
    vanished = max(changes.vanished - count_true(is_aged), 0)
    if tonight.index().counts.forgotten:
        is_forgotten = is_among(earlier.keys(), tonight.lineage().keys_marked(RowMark.FORGOTTEN))
        is_aged = mapped_rows(np.logical_or, is_aged, is_forgotten)
    repeated = count_rows(lambda marks: has(marks, RowMark.REPEATED) & has(marks, RowMark.SEEN), tonight.marks())
    unusual = max(repeated - _usual_repeats(earlier, changes), 0.0) if repeated else 0.0
    rewritten = (changes.changed + unusual + vanished) / index.rows
    return OldRows(is_aged, rewritten, _described(changes, repeated, vanished), vanished=vanished)


def are_still_there(earlier: KeyedRows, tonight: KeyedRows) -> bool:
    """Say whether tonight has all rows that were new or changed on an earlier night."""
    keys = earlier.lineage().keys_marked(RowMark.NEW | RowMark.CHANGED)
    return not count_rows(np.invert, is_among(keys, tonight.keys()))


def _place_of_a_row_left(is_left: DiskArray, places: DiskArray, skipped: int) -> int:
    """Give the first of the `places` whose row is left, after skipping so many."""
    by_place = DiskArray(len(places), bool)
    for span in places.spans():
        by_place[places[span]] = is_left[span]
    (place,) = selected(positions(len(places)), by_place)[skipped : skipped + 1]
    return int(place)


def _usual_repeats(earlier: KeyedRows, changes: RowChanges) -> float:
    """Estimate how many of tonight's added rows would repeat an old one by nature, as in a log of clicks.

    The chance that an added row is new is about the share of old rows that occur only once.
    """
    numbers = copy_numbers(earlier.keys())
    alone = count_rows(lambda each: each == 0, numbers) - count_rows(lambda each: each == 1, numbers)
    return (1 - alone / len(numbers)) * (changes.new + changes.repeated)


def _described(changes: RowChanges, repeated: int, vanished: int) -> str:
    """Write sentences on the old rows that changed, were copied or vanished."""
    sentences = []
    for name, count in islice(changes.columns.items(), MOST_SHOWN):
        verb = "has" if count == 1 else "have"
        sentences.append(f"{counted(count, 'old row')} {verb} another {name!r}.")
    if repeated:
        sentences.append(f"Copies of old rows make up {counted(repeated)}.")
    if vanished:
        verb = "is" if vanished == 1 else "are"
        sentences.append(f"{counted(vanished, 'old row')} {verb} gone, though older ones are still there.")
    return " ".join(sentences)
