"""Pair tonight's rows with those of an earlier night: by their id, or else by their values."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from shardfit.data.rows.disk_array import (
    DiskArray,
    Places,
    buckets,
    concatenated,
    count_rows,
    count_true,
    earlier_copies,
    mapped_rows,
    negated,
)
from shardfit.data.rows.moved_values import Matcher, Matrix, ScaledRows, find_matcher
from shardfit.data.rows.values import Hashes, RowValues, rehashed
from shardfit.learning.inputs.number_matrix import as_column, number_matrix
from shardfit.learning.profiles.profiles import TARGET
from shardfit.learning.profiles.row_sample import RowSample
from shardfit.learning.targets.row_weights import WEIGHT

UNPAIRED = -1

# So many old rows show which columns have moved on.
_PROBES = 64
_FEWEST_PROBES = 3
# Each search finds one set of columns that changed together.
_MOST_SEARCHES = 3
# An id that pairs fewer changed rows than this is believed, since they cannot show otherwise.
_FEWEST_ROWS_TO_DOUBT = 20
_COMPARED_PAIRS = 1_000
# How often a row's value is nearer to its own old value than to another row's: halfway from chance to always.
_LEAST_LIKENESS = 0.75
# Rows in the same order are the same rows if this share is so many times nearer to its partner than to another.
_LEAST_NEAR_SHARE = 0.9
_NEARER = 5


class IdTrust(Enum):
    """How far an id is trusted to say which row is which."""

    # The user named it, so it alone says which row is which.
    FULL = auto()
    # It is a file's name, so the same content under another name is the same file.
    UNLESS_MOVED = auto()
    # It was found in the data, and each export may number it afresh.
    CHECKED = auto()


@dataclass(frozen=True)
class RowId:
    """The hashed columns that make up an id."""

    columns: Sequence[str]
    trust: IdTrust


class Pairs:
    """A pairing of two nights' rows. `partners` has, for each of tonight's, the index of its old row or UNPAIRED."""

    def __init__(self, old_rows: int, new_rows: int) -> None:
        self.partners = mapped_rows(lambda zeros: zeros + UNPAIRED, DiskArray(new_rows, np.int64))
        # Whether each old row has a partner. `count` is the number of pairs.
        self.is_taken = DiskArray(old_rows, bool)
        self.count = 0

    @property
    def has_leftovers(self) -> bool:
        """Whether both nights have rows without a partner."""
        return self.count < min(len(self.is_taken), len(self.partners))

    def copy(self) -> "Pairs":
        other = Pairs(0, 0)
        other.partners = concatenated(self.partners)
        other.is_taken = concatenated(self.is_taken)
        other.count = self.count
        return other

    def add(self, old: DiskArray, new: DiskArray, *, only_distinct: bool = False) -> None:
        """Pair the leftover rows that have equal hashes, in their order. A hash of 0 pairs with none.

        With `only_distinct`, leave out any hash that several old rows have, since those are equal by chance.
        """
        if not self.has_leftovers:
            return
        for (old_places, old_hashes), (new_places, new_hashes) in buckets(old, new):
            is_free = ~self.is_taken[old_places] & (old_hashes != 0)
            if only_distinct:
                is_free &= ~pd.Index(old_hashes).duplicated(keep=False)
            is_open = self.partners[new_places] == UNPAIRED
            offered = pd.Index(_numbered(old_hashes[is_free]))
            found = offered.get_indexer(_numbered(new_hashes[is_open]))
            partners = old_places[is_free][found[found >= 0]]
            self.partners[new_places[is_open][found >= 0]] = partners
            self.is_taken[partners] = True
            self.count += len(partners)

    def remove(self, is_wrong: DiskArray) -> None:
        """Unpair the flagged rows of tonight."""
        for span in is_wrong.spans():
            places = np.flatnonzero(is_wrong[span]) + span.start
            self.is_taken[self.partners[places]] = False
            self.partners[places] = UNPAIRED
            self.count -= len(places)

    def carried(self, old: DiskArray) -> DiskArray:
        """Look up each of tonight's rows' partner in an array of the old rows. A row with no partner gets zero."""

        def look_up(partners: Places) -> NDArray[Any]:
            found = np.zeros(len(partners), old[:0].dtype)
            found[partners != UNPAIRED] = old[partners[partners != UNPAIRED]]
            return found

        return mapped_rows(look_up, self.partners)


class Matching:
    """The pairs of two nights' rows, by the columns that both have.

    `is_renumbered` says that the id turned out to be no key, and so was not used. Rows that `are_timed` have the same
    column as their time on both nights.
    """

    def __init__(self, old: RowValues, new: RowValues, row_id: RowId | None, *, are_timed: bool) -> None:
        """Pair each of the `new` rows with the `old` row that it is, by `row_id` if that works and else by values.

        An id is passed over if the old rows lack it, or if the export numbered it anew. If the rows `are_timed`, two
        with different times are different rows, unless an id that the user named pairs them.
        """
        retyped = new.retyped_columns(old)
        old = old.with_floats(retyped)
        new = new.with_floats(retyped)
        shared = new.shared_with(old)
        self.old = old.only(shared)
        self.new = new.only(shared)
        # A column that changed its type counts in whether a row has changed, but rows are found again without it.
        self._inputs = [name for name in shared if name not in (TARGET, WEIGHT, *retyped)]
        self._contents = (self.old.hashes(), self.new.hashes())
        if row_id and not all(map(old.has_column, row_id.columns)):
            row_id = None
        pairs = self._by_id(row_id) if row_id else None
        self.is_renumbered = row_id is not None and pairs is None
        if pairs is None:
            pairs = self._by_values(Pairs(old.rows, new.rows), only_distinct=False)
            pairs = self._with_pairs_in_order(pairs)
        self.pairs = pairs
        self._is_by_named_key = row_id is not None and row_id.trust is IdTrust.FULL
        if are_timed and not self._is_by_named_key:
            self._unpair_rows_of_other_times()

    def missed_by_named_key(self) -> int:
        """Count the rows that the task's key fails to pair with an old row, though their values would.

        Return 0 unless they outnumber the pairs, which suggests that the key is now written in another way.
        """
        if not self._is_by_named_key or 2 * self.pairs.count >= min(self.old.rows, self.new.rows):
            return 0
        missed = self._by_values(self.pairs, only_distinct=True).count - self.pairs.count
        return missed if missed > max(self.pairs.count, _FEWEST_ROWS_TO_DOUBT) else 0

    def is_changed(self) -> DiskArray:
        """Flag those of tonight's rows whose partner has other values."""
        old, new = self._contents
        return mapped_rows(
            lambda partners, before, now: (partners != UNPAIRED) & (before != now),
            self.pairs.partners,
            self.pairs.carried(old),
            new,
        )

    def _by_id(self, row_id: RowId) -> Pairs | None:
        """Pair the rows by their id, or return None if the id does not tell which row is which.

        An id that the user named (FULL) decides alone. With any other, rows with equal values pair first, and the id
        pairs the rest. Under a file's name (UNLESS_MOVED), equal inputs are enough for that. Only an id that was found
        in the data (CHECKED) can give None, if the export numbered it anew.
        """
        old_ids = self.old.only(row_id.columns).hashes()
        new_ids = self.new.only(row_id.columns).hashes()
        old_contents, new_contents = self._contents
        unchanged = Pairs(self.old.rows, self.new.rows)
        unchanged.add(mapped_rows(np.add, old_ids, old_contents), mapped_rows(np.add, new_ids, new_contents))
        if not unchanged.has_leftovers:
            return unchanged
        pairs = unchanged.copy()
        pairs.add(old_ids, new_ids)
        if row_id.trust is IdTrust.FULL:
            return pairs
        if row_id.trust is IdTrust.CHECKED and self._is_numbered_afresh(unchanged, pairs):
            return None
        # Equal values now go before an equal id, so start again from the unchanged rows.
        pairs = unchanged
        pairs.add(old_contents, new_contents, only_distinct=True)
        if row_id.trust is IdTrust.UNLESS_MOVED:
            old, new = self._only_inputs()
            # A copy that kept its name does not make the one that moved doubtful.
            unpaired = mapped_rows(
                lambda hashes, taken: np.where(taken, np.uint64(0), hashes), old.hashes(), pairs.is_taken
            )
            pairs.add(unpaired, new.hashes(), only_distinct=True)
        pairs.add(old_ids, new_ids)
        return pairs

    def _unpair_rows_of_other_times(self) -> None:
        """Undo the pairs whose two rows have different times.

        If all pairs differ, the column holds the date of the export, and they all stay.
        """
        before = self.pairs.carried(self.old.times())
        now = self.new.times()
        is_known = mapped_rows(
            lambda partners, old, new: (partners != UNPAIRED) & np.isfinite(old) & np.isfinite(new),
            self.pairs.partners,
            before,
            now,
        )
        differs = mapped_rows(lambda known, old, new: known & (old != new), is_known, before, now)
        if count_true(differs) < count_true(is_known):
            self.pairs.remove(differs)

    def _is_numbered_afresh(self, unchanged: Pairs, by_id: Pairs) -> bool:
        """Say whether an id was numbered anew in tonight's export, and so does not identify rows.

        It was if the rows that it pairs are unlike each other, or if their values give them other partners. `unchanged`
        has the pairs that agree in id and values, and `by_id` adds those that agree in the id alone.
        """
        by_values = self._by_values(unchanged, only_distinct=True)
        contradicted = count_rows(
            lambda own, others: (others != UNPAIRED) & (own != others), by_id.partners, by_values.partners
        )
        changed = by_id.count - unchanged.count
        if contradicted >= max(changed / 2, _FEWEST_ROWS_TO_DOUBT):
            return True
        return changed >= _FEWEST_ROWS_TO_DOUBT and not self._are_alike(unchanged, by_id, self._inputs)

    def _are_alike(self, before: Pairs, after: Pairs, columns: Sequence[str]) -> bool:
        """Say whether the pairs that `after` adds to `before` look like the same rows.

        They do if a value is mostly nearer to its partner's than to another row's. A date counts once: its hour and its
        weekday come round again, so they agree in rows that are months apart.
        """
        if not columns or after.count == before.count:
            return True
        own, others = self._gaps(before, after, self.old.only(columns).without_parts().columns)
        return bool(np.count_nonzero(own < others) >= _LEAST_LIKENESS * np.count_nonzero(own != others))

    def _with_pairs_in_order(self, pairs: Pairs) -> Pairs:
        """Pair the leftover rows by their order if all their values have moved a little, as after a new scaling.

        The new pairs are kept only if there are enough to judge, and nearly all lie several times nearer to each other
        than to an unrelated row. Otherwise `pairs` is returned as it is.
        """
        if not (self._inputs and pairs.has_leftovers):
            return pairs
        in_order = pairs.copy()
        is_open = mapped_rows(lambda partners: partners == UNPAIRED, pairs.partners)
        in_order.add(_hashes_of_order(negated(pairs.is_taken)), _hashes_of_order(is_open))
        if in_order.count - pairs.count < _FEWEST_ROWS_TO_DOUBT:
            return pairs
        # Two categories are no further apart than two numbers that differ by a standard deviation.
        own, others = (gaps.clip(max=1).sum(axis=1) for gaps in self._gaps(pairs, in_order, self._inputs))
        return in_order if np.mean(_NEARER * own < others) >= _LEAST_NEAR_SHARE else pairs

    def _gaps(self, before: Pairs, after: Pairs, columns: Sequence[str]) -> tuple[Matrix, Matrix]:
        """Sample the pairs that `after` adds to `before`, and measure how far apart their values are.

        Return two matrices: each value's distance from its partner's, and from that of an unrelated old row.
        """
        sample = RowSample(_COMPARED_PAIRS)
        for span in after.partners.spans():
            partners = after.partners[span]
            places = np.flatnonzero(partners != before.partners[span])
            sample.add(pa.table({"new": places + span.start, "old": partners[places]}))
        old = self.old.only(columns)
        scaled = ScaledRows(old)
        earlier = _rows_at(scaled.matrices(old), sample.rows["old"].to_numpy())
        tonight = _rows_at(scaled.matrices(self.new.only(columns)), sample.rows["new"].to_numpy())
        return np.abs(tonight - earlier), np.abs(tonight - np.roll(earlier, len(earlier) // 2, axis=0))

    def _by_values(self, known: Pairs, *, only_distinct: bool) -> Pairs:
        """Extend the `known` pairs by comparing values, and return the result.

        Pair equal rows first, and then rows with equal inputs. For the rest, search a few times for columns to ignore
        or round so that a sample of the unpaired old rows is found again. With `only_distinct`, values that several old
        rows share pair nothing.
        """
        pairs = known.copy()
        if not self._inputs:
            return pairs
        pairs.add(*self._contents, only_distinct=only_distinct)
        if not pairs.has_leftovers:
            return pairs
        old, new = self._only_inputs()
        scaled = ScaledRows(old)
        labels = [name for name in self.new.columns if name == TARGET]
        targets = [each.only(labels).hashes() for each in (self.old, self.new)]
        exact = Matcher(np.zeros(next(scaled.matrices(old)).shape[1]))

        def add_by(matcher: Matcher) -> None:
            grids = list(zip(_hashes_by_grid(matcher, scaled, old), _hashes_by_grid(matcher, scaled, new), strict=True))
            # Among rows with equal inputs, those that also agree on the target go together.
            for hashes in grids:
                with_targets = (mapped_rows(np.add, *each) for each in zip(hashes, targets, strict=True))
                pairs.add(*with_targets, only_distinct=only_distinct)
            for hashes in grids:
                pairs.add(*hashes, only_distinct=only_distinct)

        def unpaired() -> Iterator[Matrix]:
            return _rows_where(scaled.matrices(new), mapped_rows(lambda each: each == UNPAIRED, pairs.partners))

        add_by(exact)
        for _ in range(_MOST_SEARCHES):
            if not pairs.has_leftovers or old.rows - pairs.count < _FEWEST_PROBES:
                break
            lost = RowSample(_PROBES)
            for matrix in _rows_where(scaled.matrices(old), negated(pairs.is_taken)):
                lost.add(pa.table(as_column(matrix)))
            probes = number_matrix(lost.rows).astype(np.float32)
            matcher = find_matcher(exact, probes, lambda: scaled.matrices(old), unpaired)
            if matcher is exact:
                break
            before = pairs.copy()
            add_by(matcher)
            # The search picks the columns that agree, so some rows of any two tables may. The rest must bear it out.
            if not self._are_alike(before, pairs, [*self._inputs, *labels]):
                return before
        return pairs

    def _only_inputs(self) -> tuple[RowValues, RowValues]:
        """Return the old rows and tonight's, to be compared without their targets and weights."""
        return self.old.only(self._inputs), self.new.only(self._inputs)


def _numbered(hashes: Hashes) -> Hashes:
    """Give the second and later copies of a hash a hash of their own."""
    return hashes + rehashed(earlier_copies(hashes).view(np.uint64))


def _hashes_of_order(is_open: DiskArray) -> DiskArray:
    """Hash each flagged row's place among the flagged rows, so that two nights' rows pair in order."""
    hashes = DiskArray(len(is_open), np.uint64)
    before = np.uint64(0)
    for span in is_open.spans():
        places = before + is_open[span].cumsum(dtype=np.uint64)
        hashes[span] = rehashed(places)
        before = places[-1]
    return hashes


def _hashes_by_grid(matcher: Matcher, scaled: ScaledRows, values: RowValues) -> list[DiskArray]:
    """Hash all rows with the matcher, and return an array for each of the shifted grids to which it rounds values."""
    arrays: list[DiskArray] = []
    start = 0
    for matrix in scaled.matrices(values):
        grids = matcher.keys(matrix)
        if not arrays:
            arrays = [DiskArray(values.rows, np.uint64) for _ in grids]
        for array, hashes in zip(arrays, grids, strict=True):
            array[start : start + len(matrix)] = hashes
        start += len(matrix)
    return arrays


def _rows_where(matrices: Iterator[Matrix], is_wanted: DiskArray) -> Iterator[Matrix]:
    """Yield the flagged rows of each matrix."""
    start = 0
    for matrix in matrices:
        yield matrix[is_wanted[start : start + len(matrix)]]
        start += len(matrix)


def _rows_at(matrices: Iterator[Matrix], places: Places) -> Matrix:
    """Gather the rows at these indices from a stream of matrices, in the order of the indices."""
    order = np.argsort(places)
    ordered = places[order]
    found = []
    start = 0
    for matrix in matrices:
        inside = ordered[(ordered >= start) & (ordered < start + len(matrix))]
        found.append(matrix[inside - start])
        start += len(matrix)
    return np.concatenate(found)[np.argsort(order)]
