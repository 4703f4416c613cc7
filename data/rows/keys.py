"""Hand out the rows' keys. A row that an earlier night had keeps its key, whatever has become of its values."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd

from shardfit.data.rows.disk_array import (
    DiskArray,
    aggregate_by_hash,
    concatenated,
    copy_numbers,
    count_true,
    fill_missing,
    is_among,
    mapped_rows,
)
from shardfit.data.rows.marks import MARKS_TYPE, RowMark, count_marked, marked, with_marks
from shardfit.data.rows.matching import UNPAIRED, Matching
from shardfit.data.rows.values import rehashed
from shardfit.storage.runs.row_changes import RowChanges


@dataclass(frozen=True)
class RowKeys:
    """Each row's key, and its `marks`: NEW, CHANGED, REPEATED or none of them."""

    keys: DiskArray
    marks: DiskArray


def hand_out_keys(copies: DiskArray, ids: DiskArray | None, earlier: tuple[Matching, DiskArray] | None) -> RowKeys:
    """Give each row a key: that of the earlier row it is paired with, that of the row it repeats, or a new one.

    Rows with the same hash in `copies` repeat each other. A new key comes from the row's id, or else from that hash.
    `earlier` is the pairing with an earlier model's rows, and their keys.
    """
    is_copy = mapped_rows(lambda numbers: numbers > 0, copy_numbers(copies))
    keys = concatenated(copies) if ids is None else fill_missing(ids, copies)
    is_old = DiskArray(len(copies), bool)
    is_changed = DiskArray(len(copies), bool)
    old_keys = DiskArray(0, np.uint64)
    if earlier:
        matching, old_keys = earlier
        is_old = mapped_rows(lambda partners: partners != UNPAIRED, matching.pairs.partners)
        is_changed = matching.is_changed()
        keys = mapped_rows(np.where, is_old, matching.pairs.carried(old_keys), keys)
    is_repeated = DiskArray(len(copies), bool)
    if count_true(is_copy):
        # A copy of an old row is the one that repeats, even if it stands first.
        has_old_copy = aggregate_by_hash(copies, is_old, "max")
        is_repeated = mapped_rows(lambda old, copy, known: ~old & (copy | known), is_old, is_copy, has_old_copy)
    is_new = mapped_rows(lambda old, repeated: ~old & ~repeated, is_old, is_repeated)
    if earlier or ids is not None:
        keys = _without_clashes(keys, is_new, copies, old_keys)
    if count_true(is_repeated):
        unrepeated = mapped_rows(lambda repeated, own: np.where(repeated, np.uint64(0), own), is_repeated, keys)
        originals = aggregate_by_hash(copies, unrepeated, "max")
        keys = mapped_rows(np.where, is_repeated, originals, keys)
    flags = {RowMark.NEW: is_new, RowMark.CHANGED: is_changed, RowMark.REPEATED: is_repeated}
    return RowKeys(keys, with_marks(DiskArray(len(keys), MARKS_TYPE), flags))


def count_changes(matching: Matching, marks: DiskArray) -> RowChanges:
    """Count tonight's rows by how they differ from the earlier ones."""
    changed = count_marked(marks, RowMark.CHANGED)
    return RowChanges(
        unchanged=matching.pairs.count - changed,
        new=count_marked(marks, RowMark.NEW),
        changed=changed,
        repeated=count_marked(marks, RowMark.REPEATED),
        vanished=matching.old.rows - matching.pairs.count,
        columns=_changed_columns(matching, marked(marks, RowMark.CHANGED)) if changed else {},
    )


def _without_clashes(keys: DiskArray, is_new: DiskArray, copies: DiskArray, old_keys: DiskArray) -> DiskArray:
    """Rehash the key of each new row that an old or another new row has too, until none is shared.

    That happens when an id is reused for another row. The row's hash in `copies` is mixed in, so that rows which clash
    get different keys.
    """
    while True:
        among_new = mapped_rows(np.where, is_new, keys, copies)
        clashes = mapped_rows(
            lambda new, known, number: new & (known | (number > 0)),
            is_new,
            is_among(keys, old_keys),
            copy_numbers(among_new),
        )
        if not count_true(clashes):
            return keys
        keys = mapped_rows(
            lambda clash, own, values: np.where(clash, rehashed(rehashed(own) + values), own), clashes, keys, copies
        )


def _changed_columns(matching: Matching, is_changed: DiskArray) -> dict[str, int]:
    """Count the changed rows by column, with the most often changed first.

    Each cell's hash is compared with that in the earlier row that it is paired with. Columns with the same title, which
    is the name shown to the user, count as one.
    """
    titles = [matching.new.titles.get(name, name) for name in matching.new.columns]
    places = pd.Series(range(len(titles))).groupby(titles, sort=False).indices
    # Half of each hash is enough to tell two values apart.
    old = DiskArray.of(matching.old.cell_hashes(), matching.old.rows, np.uint32, len(titles))
    counts = Counter[str]()
    start = 0
    for cells in matching.new.cell_hashes():
        span = slice(start, start + len(cells))
        wanted = is_changed[span]
        differs = cells[wanted].astype(np.uint32) != old[matching.pairs.partners[span][wanted]]
        for title in {titles[column] for column in np.flatnonzero(differs.any(axis=0))}:
            counts[title] += int(differs[:, places[title]].any(axis=1).sum())
        start = span.stop
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))
