"""A built-in task's typed rows in the store, and what their columns are."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
from pydantic import Field

from shardfit.core.overlap import overlapped
from shardfit.core.records import Record
from shardfit.data.columns.layout import Layout
from shardfit.data.rows.disk_array import DiskArray, Places, positions
from shardfit.data.rows.keyed_rows import KeyedRows, RowBlocks, with_their_marks
from shardfit.data.rows.packed_numbers import unpacked
from shardfit.data.rows.time_order import are_in_order
from shardfit.data.rows.values import HASHED, TIME, RowValues
from shardfit.learning.inputs.number_matrix import number_matrix
from shardfit.learning.inputs.readings import Readings
from shardfit.learning.inputs.spelling import respelt
from shardfit.learning.metrics.tallies import Floats
from shardfit.learning.networks.task_schema import TaskSettings
from shardfit.storage.fs.blocks import Block

# With fewer dates, the newest is too large a share to hold out.
_FEWEST_DATES = 5


class Columns(Record):
    """The part of a layout that says what typed rows hold."""

    numbers: tuple[str, ...]
    categories: tuple[str, ...]
    texts: tuple[str, ...]
    readings: Readings
    labels_are_numbers: bool
    truth_labels: tuple[str, str] | None
    composes_tokens: bool

    @classmethod
    def of(cls, layout: Layout) -> Self:
        """Take from a layout the fields that say what its converted rows hold."""
        return cls(**{name: getattr(layout, name) for name in cls.model_fields})

    def layout(self, settings: TaskSettings) -> Layout:
        """Make the layout that reads a file into these columns."""
        layout: Layout = settings.kind.inputs.load("layout")(settings, **dict(self))
        return layout


class SplitRows(Record):
    """One split's blocks of typed rows. `files` counts each file's `rows` and its `unlabelled` ones."""

    tables: tuple[Block, ...]
    rows: int
    unlabelled: int
    files: Block


class Parsed(Record):
    """What parsing a task's files gave.

    `compared` are the columns by which two rows are equal, and `titles` the user's names for them.
    """

    columns: Columns
    splits: dict[str, SplitRows]
    # By column, the code that each number stands for. They grow with the data, so stored rows do not have them.
    codes: dict[str, dict[str, str]]
    compared: tuple[str, ...] = ()
    titles: dict[str, str] = Field(default_factory=dict)
    # The columns that are ignored as ids.
    ids: tuple[str, ...] = ()
    writes_lists: bool
    notices: tuple[str, ...]
    # The positions of the training files in their order of arrival, if that is not their own.
    file_order: tuple[int, ...] = ()


@dataclass(frozen=True)
class TypedRows:
    """Reads a task's typed rows from the store."""

    blocks: RowBlocks
    parsed: Parsed

    @classmethod
    def of(cls, rows: KeyedRows) -> Self:
        """Open the converted rows whose blocks are listed in the index of these keyed rows."""
        return cls(rows.blocks, Parsed.model_validate(rows.index().source.described))

    @property
    def keyed_splits(self) -> list[str]:
        """The splits whose rows are tracked from night to night, in order: train, and dev if it has its own files."""
        return [split for split in ("train", "dev") if split in self.parsed.splits]

    def count(self, *splits: str) -> int:
        """Count the labelled rows of these splits."""
        return sum(self.parsed.splits[split].rows for split in splits)

    def counts_by_file(self) -> pd.DataFrame:
        """Read how many `rows` and `unlabelled` rows each file of the keyed splits has."""
        tables = (self.blocks.read(self.parsed.splits[split].files) for split in self.keyed_splits)
        return pa.concat_tables(tables).to_pandas()

    def tables(self, *splits: str) -> Iterator[pa.Table]:
        """Yield the blocks of these splits, with the hashed ids and the time."""
        stored = (block for split in splits for block in self.parsed.splits[split].tables)
        return overlapped(self._read, stored)

    def where(self, flags: DiskArray) -> Iterator[pa.Table]:
        """Yield, block by block, the rows of the training and dev files whose flag is set."""
        for _, table, own in with_their_marks(self.tables(*self.keyed_splits), flags):
            yield table.filter(own)

    def times(self, date: str | None = None) -> DiskArray:
        """Read the time of each row of the training files, from the task's time column or else from `date`.

        A row with no time counts as the oldest.
        """

        def times_in(table: pa.Table) -> Floats:
            """Read the time of each row of a block."""
            if TIME in table.column_names:
                return np.asarray(table[TIME])
            first_part = self.parts_of([str(date)])[0]
            place = self.parsed.columns.numbers.index(first_part)
            return np.nan_to_num(number_matrix(table)[:, place], nan=-np.inf)

        return DiskArray.of(map(times_in, self.tables("train")), self.count("train"), np.float64)

    def ordering_date(self) -> str | None:
        """Name the first date column that the rows of the training files follow.

        Only whole days count, so the timestamps of one export are no such column.
        """
        columns = self.parsed.columns
        file_ends = self.counts_by_file()["rows"].cumsum().to_numpy()

        def blocks(place: int) -> Iterator[tuple[Places, Floats]]:
            """Yield, for each block, the number of each row's file, and its day in the numeric column at `place`."""
            start = 0
            for table in self.tables("train"):
                files = file_ends.searchsorted(np.arange(start, start + len(table)), "right")
                yield files, np.floor(number_matrix(table)[:, place])
                start += len(table)

        for date in columns.readings.dates:
            if are_in_order(blocks(columns.numbers.index(date.parts[0])), _FEWEST_DATES):
                return date.name
        return None

    def order(self) -> DiskArray:
        """Give each row of the training files its place, with the files in their order of arrival."""
        count = self.count("train")
        order = list(self.parsed.file_order)
        if not order:
            return positions(count)
        sizes = self.counts_by_file()["rows"].to_numpy()[: len(order)]
        starts = np.empty_like(sizes)
        starts[order] = sizes[order].cumsum() - sizes[order]
        places = (np.arange(start, start + size) for start, size in zip(starts, sizes, strict=True))
        return DiskArray.of(places, count, np.int64)

    def parts_of(self, names: Sequence[str]) -> list[str]:
        """Name the converted columns that come from these columns of the files."""
        dates = {column.name: column.parts for column in self.parsed.columns.readings.dates}
        return [part for name in names for part in dates.get(name, [name])]

    def values(self) -> RowValues:
        """Describe the values of the training and dev rows, by which they are paired with another night's."""
        parsed = self.parsed
        splits = self.keyed_splits
        return RowValues(
            self.count(*splits), lambda: self.tables(*splits), parsed.compared, parsed.columns.numbers, parsed.titles
        )

    def _read(self, block: Block) -> pa.Table:
        """Read a block, and give each category that is stored as a number its original spelling, or code.

        The known codes grow with the data, so they are applied here and not stored in the block.
        """
        table = unpacked(self.blocks.read(block))
        for name, codes in self.parsed.codes.items():
            spelt = _with_codes(table[name].combine_chunks(), codes)
            table = table.set_column(table.column_names.index(name), name, spelt)
        return table


def is_a_holdout_column(name: str) -> bool:
    """Whether a column is one that was added only for holding rows out: the time, or the hash of an id."""
    return name == TIME or name.startswith(HASHED)


def without_holdout_columns(table: pa.Table) -> pa.Table:
    """Drop the time and the hashed ids, which serve only for holding rows out and are no inputs."""
    return table.select([name for name in table.column_names if not is_a_holdout_column(name)])


def _with_codes(values: pa.Array, codes: Mapping[str, str]) -> pa.Array:
    """Replace each category that is a number by the code that it stands for, if `codes` has one."""
    return respelt(values, lambda written, usual: codes.get(usual, written))
