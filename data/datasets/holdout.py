"""Which training rows are held out when a task has no dev file."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pandas.util import hash_array

from shardfit.configs.task import TaskConfig
from shardfit.core.errors import InputError
from shardfit.data.columns.id_names import names_a_person
from shardfit.data.datasets.key_index import Hashes, KeyIndex
from shardfit.data.datasets.row_keys import GROUP, KEYS, TIME
from shardfit.data.datasets.spill import TableSpill
from shardfit.learning.inputs.levels import LevelCounts
from shardfit.learning.inputs.spelling import canonical
from shardfit.learning.profiles.profiles import TARGET
from shardfit.learning.profiles.row_sample import RowSample

Flags = NDArray[np.bool_]

COPIES_KEPT_TOGETHER = 16
PAST = " past"
_MOST_COUNTED_ROWS = 100_000
_FEWEST_PEOPLE, _FEWEST_THINGS, _MOST_ROWS_PER_THING = 30, 100, 50
_SAMPLED_TIMES = 20_000


class Past(IntEnum):
    """What the champion did with a row. A group has the highest of its rows'."""

    NEW = 0
    HELD_OUT = 1
    TRAINED = 2


@dataclass(frozen=True)
class Sides:
    """For each row of a block. Those that are `fair` may judge the champion, which never trained on them."""

    held: Flags
    fair: Flags
    half: Flags


@dataclass(frozen=True)
class _Units:
    """A unit is what goes to one side whole: a group, or else a row and its copies. Each array has a value per row."""

    draws: Hashes
    past: NDArray[np.int8]
    times: NDArray[np.float64]
    labels: pa.ChunkedArray | None


class Holdout:
    """Picks rows by a hash of their inputs or their group, not by position, format, label or seed; or the newest.

    So duplicates do not leak from one side to the other. A row that the champion knew stays on the side that it was on.
    Feed it every block in `add`, and then read the `sides` of the same blocks.
    """

    def __init__(self, task: TaskConfig, key: str, scratch: TableSpill) -> None:
        self._task, self._key, self._blocks = task, key, scratch
        self._counted, self._copies = pd.Index([], dtype="uint64"), np.zeros(_MOST_COUNTED_ROWS, np.int64)
        self.group: str | None = None
        self._cutoff = (math.inf, 0.0)
        self._taken = self._released = 0.0
        self._exceptions = np.empty(0, np.uint64)
        self._least_draw = np.uint64(0)

    def add(self, table: pa.Table, past: NDArray[np.int8]) -> pa.Table:
        """Takes the columns of `row_keys` out of converted rows, and returns the rest."""
        own = [name for name in table.column_names if name in (KEYS, TIME) or name.startswith(GROUP)]
        keys = table[KEYS].to_numpy()
        # Holding out all copies of a common row, as in a table of a few categories, would hide that case.
        copy = self._count_copies(keys)
        keys = hash_array(keys + np.where(copy < COPIES_KEPT_TOGETHER, 0, copy).astype(np.uint64))
        labels = {} if self._task.kind.predicts_numbers else {TARGET: table[TARGET]}
        self._blocks.append(pa.table({name: table[name] for name in own} | {KEYS: keys, PAST: past} | labels))
        return table.drop_columns(own)

    def sides(self) -> Iterator[Sides]:
        self._choose_group()
        self._choose_cutoff() if self._task.time else self._balance()
        self._keep_every_class()
        for units in self._units():
            halves = hash_array(units.times) if self._task.time and not self.group else units.draws
            yield Sides(self._held(units), units.past != Past.TRAINED, (halves & np.uint64(1)).astype(bool))

    @property
    def _share(self) -> float:
        return self._task.dev_share(self._blocks.rows)

    def _held(self, units: _Units) -> Flags:
        draws = units.draws / 2**64
        if self._task.time:
            held = (units.times > self._cutoff[0]) | ((units.times == self._cutoff[0]) & (draws >= self._cutoff[1]))
        else:
            again = hash_array(units.draws) / 2**64
            is_new = (units.draws < np.uint64(self._share * 2**64)) | (units.draws == self._least_draw)
            held = np.choose(units.past, [is_new, again >= self._released, again < self._taken])
        return np.asarray(held & ~np.isin(units.draws, self._exceptions))

    def _units(self) -> Iterator[_Units]:
        for block in self._blocks:
            past = block[PAST].to_numpy()
            times = block[TIME].to_numpy() if TIME in block.column_names else np.zeros(len(block))
            draws = self._group_keys(block, self.group) if self.group else block[KEYS].to_numpy()
            if self.group:
                places = self._groups.places(draws)
                past, times = self._group_past[places], self._group_start[places]
            yield _Units(draws, past, times, block[TARGET] if TARGET in block.column_names else None)

    @staticmethod
    def _group_keys(block: pa.Table, column: str) -> Hashes:
        """A row with no value is a group of its own."""
        keys = block[GROUP + column].to_numpy()
        return np.asarray(np.where(keys == 0, block[KEYS].to_numpy(), keys), dtype=np.uint64)

    def _choose_group(self) -> None:
        names = next(iter(self._blocks)).column_names
        found = {}
        for column in (name.removeprefix(GROUP) for name in names if name.startswith(GROUP)):
            filled = (block[GROUP + column].to_numpy() for block in self._blocks)
            index = KeyIndex(keys[keys != 0] for keys in filled)
            if column == self._task.group or _is_a_repeated_id(column, index, self._blocks.rows):
                found[column] = names_a_person(column), index.distinct()
        if not found:
            return
        self.group = group = max(found, key=found.__getitem__)
        self._groups = KeyIndex(self._group_keys(block, group) for block in self._blocks)
        if self._groups.distinct() < 2:
            raise InputError(
                f"{self._key}.group is {group!r}, which has one value in all rows, so none can be held out. Name "
                "another column, or remove the key."
            )
        self._group_past, self._group_start = self._groups.scratch(np.int8), self._groups.scratch(np.float64)
        self._group_start[:] = np.inf
        for block in self._blocks:
            places = self._groups.places(self._group_keys(block, group))
            np.maximum.at(self._group_past, places, block[PAST].to_numpy())
            np.minimum.at(self._group_start, places, block[TIME].to_numpy() if self._task.time else 0.0)
        # Of a few groups, the hash might pick none.
        self._least_draw = min(units.draws.min() for units in self._units())

    def _choose_cutoff(self) -> None:
        """Rows of one time stay together. Groups go by their first row, and by their hash among equals."""
        sample = RowSample(_SAMPLED_TIMES)
        for units in self._units():
            sample.add(pa.table({"time": units.times, "tie": units.draws / 2**64 * bool(self.group)}))
        places, counts = np.unique(np.column_stack(sample.rows.columns), axis=0, return_counts=True)
        if len(places) < 2:
            raise InputError(
                f"{self._key}.time is {self._task.time!r}, which is the same in all rows, so none is newer than the "
                "rest. Name another column, or remove the key."
            )
        newer = 1 - counts.cumsum()[:-1] / counts.sum()
        self._cutoff = tuple(places[1 + np.abs(newer - self._share).argmin()].tolist())

    def _balance(self) -> None:
        """Old rows change sides only if far too few or too many of them are held out, as after a new dev_fraction."""
        counts = [np.bincount(units.past, minlength=len(Past)) for units in self._units()]
        _, held, trained = np.sum(counts, axis=0).tolist()
        wanted = self._share * (held + trained)
        if abs(held - wanted) > max(4 * math.sqrt(wanted), 0.3 * wanted) or (wanted and not held):
            self._taken, self._released = max(wanted - held, 0) / max(trained, 1), max(1 - wanted / max(held, 1), 0)

    def _keep_every_class(self) -> None:
        trained, held = LevelCounts(), LevelCounts()
        for units in self._units():
            if units.labels is None:
                return
            (labels, rows), is_held = _labels_by_row(units.labels), self._held(units)
            trained.add(labels.filter(~is_held[rows]))
            held.add(labels.filter(is_held[rows]))
        # Labels that rarely repeat are refused later.
        if (lost := held.counts.keys() - trained.counts.keys()) and trained.rows and not trained.rarely_repeats:
            found = []
            for units in self._units():
                labels, rows = _labels_by_row(units.labels)
                found.append(np.unique(units.draws[rows[np.asarray(pc.is_in(labels, pa.array(lost, pa.string())))]]))
            self._exceptions = np.concatenate(found)

    def _count_copies(self, keys: Hashes) -> NDArray[np.int64]:
        """How many copies of each row came before it. Only the first distinct rows are counted."""
        if room := _MOST_COUNTED_ROWS - len(self._counted):
            self._counted = self._counted.append(pd.Index(keys).unique().difference(self._counted, sort=False)[:room])
        places, copies = self._counted.get_indexer(keys), np.zeros(len(keys), np.int64)
        counted = places[places >= 0]
        copies[places >= 0] = self._copies[counted] + pd.Series(counted).groupby(counted).cumcount().to_numpy()
        np.add.at(self._copies, counted, 1)
        return copies


def _is_a_repeated_id(column: str, values: KeyIndex, rows: int) -> bool:
    """The ids of a few shops or of common products are categories, which a model is meant to learn."""
    distinct, repeated = values.distinct(), sum(int((sizes > 1).sum()) for sizes in values.sizes())
    if repeated < rows / 10 or max(int(sizes.max()) for sizes in values.sizes()) > rows / 4:
        return False
    if names_a_person(column):
        return distinct >= _FEWEST_PEOPLE
    return distinct >= max(_FEWEST_THINGS, len(values) / _MOST_ROWS_PER_THING)


def _labels_by_row(target: pa.ChunkedArray) -> tuple[pa.Array, NDArray[np.int64]]:
    """Each label, and its row. A sentence has many."""
    labels = target.combine_chunks()
    if pa.types.is_list(labels.type):
        return labels.flatten(), np.asarray(pc.list_parent_indices(labels))
    return canonical(labels), np.arange(len(labels))
