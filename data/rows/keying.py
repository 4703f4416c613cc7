"""From the rows that a kind of model has read to their keys and their split. It is the same for every kind."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from shardfit.configs.task import TaskConfig
from shardfit.core.errors import InputError, listed
from shardfit.data.rows.ages import Ageing, Timeline, apply_ages
from shardfit.data.rows.disk_array import (
    DiskArray,
    aggregate_by_hash,
    concatenated,
    copy_numbers,
    count_rows,
    count_true,
    is_among,
    mapped_rows,
    negated,
    positions,
    selected,
)
from shardfit.data.rows.holdout import (
    REFERENCE_SHARE,
    HoldoutCorrection,
    HoldoutUnits,
    PreviousSplit,
    halves,
    held_out_by_hash,
    newest_rows,
    reference_sample,
)
from shardfit.data.rows.keyed_rows import KeyedRows, Lineage, RowIndex, RowSource
from shardfit.data.rows.keys import RowKeys, count_changes, hand_out_keys
from shardfit.data.rows.marks import RowMark, count_marked, has, marked, with_marks
from shardfit.data.rows.matching import UNPAIRED, IdTrust, Matching, RowId
from shardfit.data.rows.updates import dev_rows_of_an_update
from shardfit.data.rows.values import HASHED, TIME, RowValues
from shardfit.data.rows.variants import is_mostly_seen, without_seen_rows
from shardfit.data.values.rows import counted
from shardfit.storage.fs.blocks import Block


@dataclass(frozen=True)
class FoundRows:
    """What a kind of model knows of tonight's rows. Those of the training files come first."""

    values: RowValues
    training_file_rows: int
    # Hashes. Rows with the same draw are held out together, and rows with the same hash in `copies` are one row.
    draws: DiskArray
    copies: DiskArray
    source: RowSource
    # The ids to choose from, in order of preference.
    ids: Sequence[RowId] = ()
    # The column by which rows are held out together, and each row's hash of it.
    group: str | None = None
    groups: DiskArray | None = None
    # The column by which the newest rows are held out, and each row's value of it.
    time: str | None = None
    times: DiskArray | None = None
    correction: HoldoutCorrection | None = None
    # The bytes that keeping each row takes, if they count. Reference rows are then dev rows.
    sizes: DiskArray | None = None
    notices: Sequence[str] = ()
    # How old the rows are by a column. With none, they go by the night on which they came, and then by their place in
    # `order`, or else by their position.
    timeline: Timeline | None = None
    order: DiskArray | None = None
    # Whether each row is a file, which may hold any number of items.
    are_files: bool = False


@dataclass(frozen=True)
class EarlierRows:
    """An earlier model's rows. `tonight` has tonight's rows in the same form, if that is not their own.

    If their own form changes each night, `offered_keys` has a key for each of tonight's rows that does not.
    """

    lineage: Lineage
    values: RowValues
    tonight: RowValues | None = None
    offered_keys: DiskArray | None = None
    key_columns: tuple[str, ...] = ()
    renumbered: tuple[str, ...] = ()
    time: str | None = None
    nights: DiskArray | None = None

    @classmethod
    def of(cls, rows: KeyedRows, values: RowValues) -> "EarlierRows":
        """Read what is stored of an earlier model's rows, and put it together with their `values`."""
        index = rows.index()
        return cls(
            lineage=rows.lineage(),
            values=values,
            key_columns=index.key_columns,
            renumbered=index.renumbered,
            time=index.time,
            nights=rows.nights(),
        )


@dataclass(frozen=True)
class Keying:
    """How one task's rows get their keys, and are split into train, dev and reference rows.

    Rows keep the keys that they have in `earlier`, and also their sides if `keeps_sides`. `start` has the rows of
    model.init_from, and may be `earlier` itself. `learnt` has the keys that the champion's served weights have learnt,
    if an update may go on from those.
    """

    task: TaskConfig
    key: str
    earlier: EarlierRows | None
    keeps_sides: bool
    start: EarlierRows | None
    keeps_reference_rows: bool
    learnt: DiskArray | None = None

    def store(self, found: FoundRows, rows: KeyedRows) -> None:
        """Give this run's rows their keys and their uses (train, dev or reference), and store that at `rows`.

        A key is a hash that follows a row from run to run, so the rows are first paired with the earlier model's, by an
        id column or by their values. An id that each export numbers afresh is given up. Rows that are too old get no
        use, and those that model.init_from (`start`) trained on leave dev. With no column to age rows by, `nights`
        records the run that first had each.
        """
        row_id = self._choose_id(found)
        matching = self._match(self.earlier, found, row_id) if self.earlier else None
        renumbered = self.earlier.renumbered if self.earlier else ()
        notices = list(found.notices)
        if matching and row_id and matching.is_renumbered:
            renumbered += _column_names(row_id)
            notices.append(
                f"The column {listed(_column_names(row_id))} is numbered afresh in each export, so rows are known by "
                f"their values. If it does tell them apart, set {self.key}.key."
            )
            row_id = None
        missed = matching.missed_by_named_key() if matching else 0
        if missed:
            notices.append(
                f"By {self.key}.key, {counted(missed)} are new that have the values of rows which vanished. If "
                f"{listed(self.task.key)} is only written in another way, the earlier model is scored on rows that it "
                "trained on. Write it as before, or remove the key."
            )
        keyed = self._hand_out_keys(found, row_id, matching)
        nights = None if found.timeline else self._nights(matching)
        ageing = self._ageing(found, nights)
        notices += ageing.notices
        lineage = Lineage(keyed.keys, self._mark_uses(found, keyed, ageing.is_forgotten), DiskArray(0, np.uint64))
        if self.start:
            lineage, dropped = self._inherit(lineage, found, row_id, self.start)
            if dropped:
                notices.append(f"{counted(dropped)} of dev are not scored, since model.init_from was trained on them.")
        half_lives: tuple[Block, ...] = ()
        if ageing.half_lives is not None:
            of_dev_files = DiskArray(found.values.rows - found.training_file_rows, np.float32)
            half_lives = rows.write_half_lives(concatenated(ageing.half_lives, of_dev_files))
        index = RowIndex(
            rows=found.values.rows,
            training_file_rows=found.training_file_rows,
            keys=rows.blocks.write_array("keys", keyed.keys),
            key_columns=_column_names(row_id) if row_id else (),
            renumbered=renumbered,
            group=found.group,
            time=found.time,
            changes=count_changes(matching, keyed.marks) if matching else None,
            source=found.source,
            notices=tuple(notices),
            aged_by=found.timeline.column if found.timeline else None,
            nights=() if nights is None else rows.blocks.write_array("nights", nights),
            half_life=self.task.fixed_half_life,
            half_lives=half_lives,
            **rows.describe_sides(lineage, is_plain=self._is_plain_split(found, lineage.marks)),
        )
        rows.publish(index)

    def _is_plain_split(self, found: FoundRows, marks: DiskArray) -> bool:
        """Say whether the files and the settings alone decide which rows are for training and which for dev.

        They do not if the split depends on another model: that of model.init_from (`start`), or an earlier one whose
        rows stay in train or dev as they were. Nor do they if the time column in use is not the one that the config
        names, or if any row is in neither train nor dev.
        """
        if self.start or (self.earlier and self.keeps_sides) or found.time != self.task.time_column:
            return False
        return count_marked(marks, RowMark.TRAIN | RowMark.DEV) == len(marks)

    def _nights(self, matching: Matching | None) -> DiskArray | None:
        """Number each row by the retraining run that first had it, or return None if there was no earlier run."""
        if not (matching and self.earlier):
            return None
        before = self.earlier.nights or DiskArray(matching.old.rows, np.uint32)
        tonight = np.uint32(max(block.max(initial=0) for block in before.blocks()) + 1)
        return mapped_rows(
            lambda partners, old: np.where(partners == UNPAIRED, tonight, old),
            matching.pairs.partners,
            matching.pairs.carried(before),
        )

    def _ageing(self, found: FoundRows, nights: DiskArray | None) -> Ageing:
        """Apply the task's window and half-life, if it has either."""
        count = found.training_file_rows
        if not (self.task.window or self.task.fixed_half_life):
            return Ageing(DiskArray(count, bool))
        timeline = found.timeline
        if timeline is None:
            nights = nights or DiskArray(count, np.uint32)
            timeline = Timeline.by_arrival(nights, found.order or positions(count))
        return apply_ages(self.task, self.key, timeline, found.draws.head(count), are_files=found.are_files)

    def _choose_id(self, found: FoundRows) -> RowId | None:
        """Choose the columns that identify a row, or return None if only its values can.

        An id that needs no check, or that the earlier run chose, is taken as it is. Otherwise it is the first that no
        row lacks (a hash of 0) and that only copies of a row share. Columns that were found to be numbered afresh in
        each export are passed over.
        """
        renumbered = self.earlier.renumbered if self.earlier else ()
        offered = [each for each in found.ids if _column_names(each)[0] not in renumbered]
        for row_id in found.ids:
            was_chosen_before = self.earlier and _column_names(row_id) == self.earlier.key_columns
            if row_id.trust is not IdTrust.CHECKED or was_chosen_before:
                return row_id
        for row_id in offered:
            ids = found.values.only(row_id.columns).hashes()
            if count_rows(lambda block: block == 0, ids):
                continue
            # A row that is there twice does not count against its id.
            repeats = count_true(copy_numbers(ids))
            if not repeats or repeats == count_true(copy_numbers(_whole_rows(found, ids))):
                return row_id
        return None

    def _hand_out_keys(self, found: FoundRows, row_id: RowId | None, matching: Matching | None) -> RowKeys:
        """Give each row its key: that of the earlier model's row which `matching` pairs it with, or else a new one.

        Copies of a row share a key. With an id, equal rows are copies only if their ids are equal too. A file's name
        (`UNLESS_MOVED`) is the exception, since the same content under another name is the same file.
        """
        ids = found.values.only(row_id.columns).hashes() if row_id else None
        copies = found.copies
        if ids is not None and row_id and row_id.trust is not IdTrust.UNLESS_MOVED:
            copies = _whole_rows(found, ids)
        if ids is None and self.earlier:
            ids = self.earlier.offered_keys
        earlier = (matching, self.earlier.lineage.keys) if matching and self.earlier else None
        return hand_out_keys(copies, ids, earlier)

    def _mark_uses(self, found: FoundRows, keyed: RowKeys, is_forgotten: DiskArray) -> DiskArray:
        """Split the rows into train, dev and reference rows, and return their marks (RowMark flags) with those uses.

        The training files' rows come first, and all after them are dev. Reference rows are kept for scoring later
        models, so this run's and the earlier model's are RESERVED from training, and `is_forgotten` flags rows too old
        to use. SEEN rows are those that the earlier model trained on, and HALF is one half of dev. `learnt` has the
        keys that the served weights know, if an incremental update may go on from those.
        """
        count = found.training_file_rows
        was_dev, was_reference, was_trained = self._earlier_uses(keyed.keys)
        past = mapped_rows(partial(self._previous_split, found), was_dev, was_trained)
        units = self._units(found, past.head(count))
        in_dev_files = negated(DiskArray(found.values.rows - count, bool))
        is_kept = negated(is_forgotten)
        is_dev = concatenated(self._held_out(found, units, is_kept), in_dev_files)
        is_used = concatenated(is_kept, in_dev_files)
        is_reference = DiskArray(len(is_dev), bool)
        if self.keeps_reference_rows:
            is_reference = self._reference_rows(found, keyed.keys, units, is_dev, is_kept)
        is_reserved = concatenated(mapped_rows(np.logical_or, is_reference, was_reference).head(count), in_dev_files)
        every_other_dev_row = DiskArray.holding(np.arange(len(in_dev_files)) % 2 == 1)
        is_seen = mapped_rows(lambda each: each == PreviousSplit.TRAINED, past)
        # A row of the training files also counts as seen if another of its group was trained on.
        for span in units.past.spans():
            is_seen[span] = units.past[span] == PreviousSplit.TRAINED
        is_trained = mapped_rows(lambda used, dev, reserved: used & ~dev & ~reserved, is_used, is_dev, is_reserved)
        flags = {
            RowMark.TRAIN: is_trained,
            RowMark.DEV: is_dev,
            RowMark.HALF: mapped_rows(np.logical_and, is_dev, concatenated(halves(units), every_other_dev_row)),
            RowMark.RESERVED: is_reserved,
            RowMark.REFERENCE: is_reference,
            RowMark.WAS_DEV: was_dev,
            RowMark.SEEN: is_seen,
            RowMark.FORGOTTEN: negated(is_used),
        }
        if self.learnt is None:
            return with_marks(keyed.marks, flags)
        marks = with_marks(keyed.marks, flags | {RowMark.LEARNT: is_among(keyed.keys, self.learnt)})
        return with_marks(marks, {RowMark.UPDATE_DEV: dev_rows_of_an_update(marks, units if found.time else None)})

    def _earlier_uses(self, keys: DiskArray) -> tuple[DiskArray, DiskArray, DiskArray]:
        """Flag the keys by their use in the earlier model, and return (was dev, was reference, was trained on).

        A reference row is flagged only if tonight's model must not train on it. Unless rows keep their split, nothing
        is flagged.
        """
        nowhere = DiskArray(len(keys), bool)
        if not (self.earlier and self.keeps_sides):
            return nowhere, nowhere, nowhere
        lineage = self.earlier.lineage
        was_reference = nowhere
        if self.keeps_reference_rows and self.earlier is not self.start:
            was_reference = is_among(keys, lineage.keys_marked(RowMark.REFERENCE))
        return is_among(keys, lineage.keys_marked(RowMark.DEV)), was_reference, is_among(keys, lineage.trained_keys())

    def _previous_split(
        self, found: FoundRows, was_dev: NDArray[np.bool_], was_trained: NDArray[np.bool_]
    ) -> NDArray[np.int8]:
        """Return what the earlier model did with each row, as a PreviousSplit: trained on it, held it out, or neither.

        Its dev rows count as trained on if the holdout has changed from random to newest rows, and as new after the
        opposite change.
        """
        was_by_time = bool(self.earlier and self.earlier.time)
        if found.time and not was_by_time:
            # Rows that were held out at random lie among the model's own, which it can interpolate.
            held = PreviousSplit.TRAINED
        elif was_by_time and not found.time:
            held = PreviousSplit.NEW
        else:
            held = PreviousSplit.HELD_OUT
        return np.select([was_trained, was_dev], [PreviousSplit.TRAINED, held], PreviousSplit.NEW).astype(np.int8)

    def _units(self, found: FoundRows, past: DiskArray) -> HoldoutUnits:
        """Form the units that are held out whole: groups if there are any, and else rows.

        `past` has each row's PreviousSplit. A group takes the highest among its rows, and the time of its first row.
        """
        times = None if found.times is None else found.times.head(len(past))
        if found.groups is None:
            return HoldoutUnits(found.draws.head(len(past)), past, times, are_groups=False)
        groups = found.groups.head(len(past))
        starts = None if times is None else aggregate_by_hash(groups, times, "min")
        return HoldoutUnits(groups, aggregate_by_hash(groups, past, "max"), starts, are_groups=True)

    def _held_out(self, found: FoundRows, units: HoldoutUnits, is_kept: DiskArray) -> DiskArray:
        """Flag the dev rows among the training files' rows that `is_kept` flags as recent enough to use.

        They are the newest if there is a time column, and else are picked by hash. `found.correction` then gives rows
        back, so that every class is left to train on.
        """
        task = self.task
        if not task.holds_rows_out:
            return DiskArray(len(units.draws), bool)
        share = task.dev_share(count_true(is_kept))
        is_held = newest_rows(units, share, is_kept) if found.time else held_out_by_hash(units, share)
        if is_held is None:
            raise InputError(
                f"{self.key}.time is {found.time!r}, which is the same in all rows, so none is newer than the "
                "rest. Name another column, or remove the key."
            )
        if found.correction:
            is_held = found.correction(mapped_rows(lambda held, kept: held | ~kept, is_held, is_kept), units)
        return mapped_rows(np.logical_and, is_held, is_kept)

    def _reference_rows(
        self, found: FoundRows, keys: DiskArray, units: HoldoutUnits, is_dev: DiskArray, is_kept: DiskArray
    ) -> DiskArray:
        """Flag the reference rows: a sample that is never trained on, and is kept for scoring later models.

        They come from the dev rows if those are a random sample, which costs no training row, or if rows have `sizes`
        in bytes to stay within. Otherwise they come from the training files' rows that are not too old (`is_kept`), and
        `found.correction` gives back those without which a class would have no training row.
        """
        count = found.training_file_rows
        hashes = keys if found.groups is None else found.groups
        if found.sizes is not None:
            return reference_sample(hashes, is_dev, found.sizes, 1.0)
        weightless_rows = DiskArray(len(keys), np.int8)
        if self.task.holds_rows_out and not found.time:
            share = min(REFERENCE_SHARE / self.task.dev_share(count_true(is_kept)), 1.0)
            return reference_sample(hashes, is_dev, weightless_rows, share)
        none_of_dev_files = DiskArray(len(keys) - count, bool)
        in_training_files = concatenated(is_kept, none_of_dev_files)
        is_drawn = reference_sample(hashes, in_training_files, weightless_rows, REFERENCE_SHARE).head(count)
        if found.correction:
            by_key = replace(units, draws=hashes.head(count))
            is_unused = mapped_rows(lambda drawn, dev, kept: drawn | dev | ~kept, is_drawn, is_dev.head(count), is_kept)
            is_spare = found.correction(is_unused, by_key)
            is_drawn = mapped_rows(np.logical_and, is_drawn, is_spare)
        return concatenated(is_drawn, none_of_dev_files)

    def _inherit(
        self, lineage: Lineage, found: FoundRows, row_id: RowId | None, start: EarlierRows
    ) -> tuple[Lineage, int]:
        """Take the rows that model.init_from (`start`) trained on out of dev, and refuse it if they are most of dev.

        Return the new lineage, which is the rows' keys and uses with the keys that `start` trained on, and the number
        of dev rows lost. If `start` is not the earlier model, its keys differ from ours, so the rows are looked up in
        it anew. A group counts as seen if any of its rows is.
        """
        trained = start.lineage.trained_keys()
        if start is self.earlier:
            is_seen = marked(lineage.marks, RowMark.SEEN)
        else:
            # Its keys are of another line of models.
            own_keys = self._keys_in(start, found, row_id)
            is_seen = is_among(own_keys, trained)
            if found.groups is not None:
                is_seen = aggregate_by_hash(found.groups, is_seen, "max")
            trained = concatenated(trained, selected(lineage.keys, is_seen))
        dev = count_marked(lineage.marks, RowMark.DEV)
        seen = count_rows(lambda marks, own: has(marks, RowMark.DEV) & own, lineage.marks, is_seen)
        if is_mostly_seen(seen, dev):
            raise InputError(
                f"model.init_from was trained on {seen / dev:.0%} of the dev rows of {self.key}, so their scores would "
                f"be too good. Hold out the rows that it held out, give new rows as {self.key}.dev, or remove "
                "model.init_from."
            )
        return Lineage(lineage.keys, without_seen_rows(lineage.marks, is_seen), trained), seen

    def _keys_in(self, other: EarlierRows, found: FoundRows, row_id: RowId | None) -> DiskArray:
        """Return the keys that tonight's rows have among another model's rows.

        The id is not used if it turns out to be numbered anew since that model's export.
        """
        matching = self._match(other, found, row_id)
        usable = None if matching.is_renumbered else row_id
        return replace(self, earlier=other)._hand_out_keys(found, usable, matching).keys

    def _match(self, earlier: EarlierRows, found: FoundRows, row_id: RowId | None) -> Matching:
        """Pair tonight's rows with an earlier model's, comparing their times too if both have the same time column.

        `earlier.tonight` has tonight's rows in the form in which that model stored its own, if that form is another.
        """
        # Rows that are compared in encoded form lack the time.
        are_timed = found.times is not None and earlier.time == found.time and earlier.values.has_column(TIME)
        return Matching(earlier.values, earlier.tonight or found.values, row_id, are_timed=are_timed)


def _column_names(row_id: RowId) -> tuple[str, ...]:
    """Return the user's names for an id's columns."""
    return tuple(name.removeprefix(HASHED) for name in row_id.columns)


def _whole_rows(found: FoundRows, ids: DiskArray) -> DiskArray:
    """Hash each row's id and values together. A row with no id keeps the hash that it has in `found.copies`."""
    return mapped_rows(
        lambda own, values, copies: np.where(own == 0, copies, own + values), ids, found.values.hashes(), found.copies
    )
