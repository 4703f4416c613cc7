"""A task's rows in the store: each one's key and marks, and where its values are. None of it enters a model folder."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import JsonValue, TypeAdapter

from shardfit.core.cancellation import stop_if_cancelled
from shardfit.core.errors import DamageError
from shardfit.core.overlap import overlapped
from shardfit.core.records import Record
from shardfit.data.rows.disk_array import (
    DiskArray,
    concatenated,
    count_rows,
    count_true,
    is_among,
    mapped_rows,
    negated,
    selected,
)
from shardfit.data.rows.marks import MARKS_TYPE, RowMark, count_marked, has, marked, with_marks
from shardfit.data.rows.spill import pack_table, unpack_table
from shardfit.storage.fs.blocks import Block, block_for
from shardfit.storage.fs.chunk_cache import read_chunk
from shardfit.storage.fs.json_records import digest, pack_record, reread_record
from shardfit.storage.fs.store import Store
from shardfit.storage.runs.row_changes import RowChanges

ROWS = "rows"
# It starts the name of the rows that a retrain read, which retention may remove.
NIGHTLY = "night-"

# Data that grows at its end shares all blocks but the last with the night before.
_KEYS_PER_BLOCK = 1 << 14
_MARKS_PER_BLOCK = 1 << 20
_COMPRESSED = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)


class RowCounts(Record):
    """How many rows have each use. `apart` counts the dev rows that copy no other row, and `seen` those marked SEEN."""

    train: int
    dev: int
    apart: int
    fair: int
    seen: int
    reference: int
    update_dev: int = 0
    # The rows that are not trained on because of their age, and because the starting weights have learnt them.
    forgotten: int = 0
    inherited: int = 0

    @property
    def used(self) -> int:
        """The number of training and dev rows, plus those that the starting weights have already learnt."""
        return self.train + self.dev + self.inherited


class Updates(Record):
    """The incremental updates since the last full training: how many rows that had, and how many they have added."""

    count: int
    rows_at_first: int
    rows_since: int


class RowSource(Record):
    """Where the rows' values are. `described` is for their kind of model to read, and the rest for retention."""

    described: JsonValue
    blocks: tuple[str, ...] = ()
    segments: tuple[str, ...] = ()
    # The columns that are left out only because the champion left them out.
    left_out: tuple[str, ...] = ()
    # A hash of anything else that preparing takes from the champion.
    inherited: str | None = None


class RowIndex(Record):
    """The stored description of a task's keyed rows. Those of the training files come first, then any of dev files."""

    rows: int
    training_file_rows: int
    keys: tuple[Block, ...]
    marks: tuple[Block, ...]
    # The keys that only the model's ancestors trained on.
    ancestors: tuple[Block, ...] = ()
    ancestor_rows: int = 0
    # Empty if rows are known by their values.
    key_columns: tuple[str, ...]
    # The ids that exports were found to number afresh.
    renumbered: tuple[str, ...]
    group: str | None
    time: str | None
    counts: RowCounts
    # None if there is no earlier model, or its rows are lost.
    changes: RowChanges | None
    # A hash of which rows are for training and which for dev. None if the files and settings alone decide that.
    split: str | None
    source: RowSource
    notices: tuple[str, ...] = ()
    # The column that gives the rows their age. Without one, `nights` has the night on which each came.
    aged_by: str | None = None
    nights: tuple[Block, ...] = ()
    # The half-life in force, and each row's age in half-lives if the rows are weighted by it.
    half_life: str | int | None = None
    half_lives: tuple[Block, ...] = ()
    updates: Updates | None = None

    @property
    def past(self) -> str | None:
        """A hash of what the files and settings alone do not fix: the split, the ages and anything from the champion.

        It is None if there is no such thing. It goes into the fingerprint of the prepared data.
        """
        ages = [block.sha256 for block in self.half_lives]
        others = [each for each in (self.source.left_out, self.source.inherited, ages) if each]
        return digest([self.split, *others]) if others else self.split

    @property
    def weighs_dev_rows(self) -> bool:
        """Whether the dev rows are weighted by age. They are not if they are the newest, or come from dev files."""
        return bool(self.half_lives) and not self.time and self.rows == self.training_file_rows

    @property
    def block_names(self) -> set[str]:
        """The names of all blocks that these rows need."""
        own = (*self.keys, *self.marks, *self.ancestors, *self.nights, *self.half_lives)
        return {block.name for block in own} | set(self.source.blocks)


@dataclass(frozen=True)
class Lineage:
    """What a model did with its rows, and the keys that only its ancestors trained on."""

    keys: DiskArray
    marks: DiskArray
    ancestors: DiskArray

    def keys_marked(self, wanted: RowMark) -> DiskArray:
        """Return the keys of the rows that have any of the wanted marks."""
        return selected(self.keys, marked(self.marks, wanted))

    def trained_keys(self) -> DiskArray:
        """Return the keys of the rows that the model trained on, or that a model which it started from did."""
        return concatenated(self.keys_marked(RowMark.TRAIN | RowMark.INHERITED), self.ancestors)

    def learnt_keys(self, *, is_refit: bool) -> DiskArray:
        """Return the keys of the rows that the served weights have learnt.

        A refit trains again on the dev rows too, so it adds those, except any that are reserved from all training.
        """
        if not is_refit:
            return self.trained_keys()
        is_added = mapped_rows(lambda own: has(own, RowMark.DEV) & ~has(own, RowMark.RESERVED), self.marks)
        return concatenated(self.trained_keys(), selected(self.keys, is_added))


@dataclass(frozen=True)
class RowBlocks:
    """Compressed tables that are named by their hash, so that all nights which have the same rows share them."""

    folder: Store

    @classmethod
    def of(cls, home: Store) -> "RowBlocks":
        """Return the blocks in a model's folder of the store."""
        return cls(home / ROWS / "blocks")

    def write(self, label: str, table: pa.Table) -> Block:
        """Store a table, unless the same one is already there."""
        content = pack_table(table, _COMPRESSED).to_pybytes()
        block = block_for(label, content, ".arrow")
        if not self.folder.exists(block.name):
            self.folder.write(block.name, content)
        return block

    def read(self, block: Block) -> pa.Table:
        """Read a table. A damaged block is deleted before DamageError is raised."""
        stop_if_cancelled()
        try:
            return unpack_table(read_chunk(self.folder, block))
        except DamageError:
            # So that the next reading of the files writes it again.
            self.folder.delete([block.name])
            raise

    def write_array(self, label: str, array: DiskArray, size: int = _KEYS_PER_BLOCK) -> tuple[Block, ...]:
        """Store an array as blocks of up to `size` rows."""
        tables = (pa.table({label: array[span]}) for span in array.spans(size) if span.stop)
        return tuple(overlapped(lambda table: self.write(label, table), tables, 2))

    def arrays(self, blocks: Iterable[Block]) -> Iterator[NDArray[Any]]:
        """Yield the values of the blocks that `write_array` stored."""
        return (self.read(block).column(0).to_numpy() for block in blocks)


@dataclass(frozen=True)
class KeyedRows:
    """The address of one task's rows. Those of a warm start or a refit add a suffix to the name of the night's own."""

    home: Store
    name: str

    @property
    def folder(self) -> Store:
        return self.home / ROWS

    @property
    def blocks(self) -> RowBlocks:
        return RowBlocks.of(self.home)

    def variant(self, suffix: str) -> "KeyedRows":
        """Return the address of the same rows with other marks, as for a refit, in which dev rows become train rows."""
        return KeyedRows(self.home, f"{self.name}.{suffix}")

    def exists(self) -> bool:
        return self.folder.exists(self._file)

    def index(self) -> RowIndex:
        """Read the index, or raise DamageError if it is missing."""
        try:
            return reread_record(self.folder, self._file, _INDEX)
        except FileNotFoundError:
            raise DamageError(str(self.folder), self._file, "is missing") from None

    def publish(self, index: RowIndex) -> None:
        """Write the index, which marks the rows as complete."""
        self.folder.write(self._file, pack_record(index))

    def withdraw(self) -> None:
        """Delete the index, so that the rows count as not stored."""
        self.folder.delete([self._file])

    def owns(self, damage: DamageError) -> bool:
        """Say whether the damage is to the stored rows of this model."""
        return damage.folder.startswith(str(self.folder))

    def keys(self) -> DiskArray:
        """Read each row's key: a hash that identifies it from one night to the next."""
        index = self.index()
        return DiskArray.of(self.blocks.arrays(index.keys), index.rows, np.uint64)

    def marks(self) -> DiskArray:
        """Read each row's RowMark bits, which say what it is used for."""
        index = self.index()
        return DiskArray.of(self.blocks.arrays(index.marks), index.rows, MARKS_TYPE)

    def nights(self) -> DiskArray:
        """Read the night on which each row came, counted from 0."""
        index = self.index()
        if not index.nights:
            return DiskArray(index.rows, np.uint32)
        return DiskArray.of(self.blocks.arrays(index.nights), index.rows, np.uint32)

    def half_lives(self) -> DiskArray | None:
        """Read each row's age in half-lives, or return None if the rows are not weighted by age."""
        index = self.index()
        if not index.half_lives:
            return None
        return DiskArray.of(self.blocks.arrays(index.half_lives), index.rows, np.float32)

    def write_half_lives(self, ages: DiskArray) -> tuple[Block, ...]:
        """Store each row's age in half-lives, and return the blocks for the index."""
        return self.blocks.write_array("ages", ages, _MARKS_PER_BLOCK)

    def lineage(self) -> Lineage:
        """Read the rows' keys and marks, and the keys that only the models which this one started from trained on."""
        index = self.index()
        return Lineage(
            self.keys(),
            self.marks(),
            DiskArray.of(self.blocks.arrays(index.ancestors), index.ancestor_rows, np.uint64),
        )

    def describe_sides(self, lineage: Lineage, *, is_plain: bool) -> dict[str, Any]:
        """Store each row's marks (its RowMark flags), and return the fields of a RowIndex that describe the split.

        It first marks as FAIR the dev rows that share no key with a row outside dev, and that the earlier model has not
        seen. It also stores the `ancestors`: the keys that only earlier models trained on. The split gets a hash unless
        it `is_plain`, which means that the files and settings alone decide it.
        """
        marks = lineage.marks
        is_dev = marked(marks, RowMark.DEV)
        others = selected(lineage.keys, negated(is_dev))
        # Looking up the few that have copies is quicker than looking up all.
        copied = selected(others, is_among(others, selected(lineage.keys, is_dev)))
        apart = mapped_rows(lambda dev, copy: dev & ~copy, is_dev, is_among(lineage.keys, copied))
        is_fair = mapped_rows(np.logical_and, apart, negated(marked(marks, RowMark.SEEN)))
        marks = with_marks(marks, {RowMark.FAIR: is_fair})
        ancestors = lineage.ancestors
        if len(ancestors):
            trained = lineage.keys_marked(RowMark.TRAIN | RowMark.INHERITED)
            ancestors = selected(ancestors, negated(is_among(ancestors, trained)))
        return {
            "marks": self.blocks.write_array("marks", marks, _MARKS_PER_BLOCK),
            "ancestors": self.blocks.write_array("keys", ancestors),
            "ancestor_rows": len(ancestors),
            "split": None if is_plain else _hash_of_sides(marks),
            "counts": RowCounts(
                train=count_marked(marks, RowMark.TRAIN),
                dev=count_marked(marks, RowMark.DEV),
                apart=count_true(apart),
                fair=count_marked(marks, RowMark.FAIR),
                seen=count_rows(lambda each: has(each, RowMark.DEV) & has(each, RowMark.SEEN), marks),
                reference=count_marked(marks, RowMark.REFERENCE),
                update_dev=count_marked(marks, RowMark.UPDATE_DEV),
                forgotten=count_marked(marks, RowMark.FORGOTTEN),
                inherited=count_rows(
                    lambda each: has(each, RowMark.INHERITED) & ~has(each, RowMark.TRAIN | RowMark.FORGOTTEN), marks
                ),
            ),
        }

    @property
    def _file(self) -> str:
        return f"{self.name}.json"


_INDEX = TypeAdapter(RowIndex)


def night_of(name: str) -> str:
    """Strip the suffix of a warm start or a refit from the name of stored rows, which leaves the night's own name."""
    return name.partition(".")[0]


def stored_rows(home: Store) -> Sequence[KeyedRows]:
    """List all keyed rows in a model's store."""
    names = (home / ROWS).names()
    return [KeyedRows(home, name.removesuffix(".json")) for name in names if name.endswith(".json")]


def with_their_marks(
    tables: Iterable[pa.Table], marks: DiskArray, start: int = 0
) -> Iterator[tuple[int, pa.Table, NDArray[Any]]]:
    """Yield, for each table, the index of its first row, the table, and its rows' marks."""
    for table in tables:
        yield start, table, marks[start : start + len(table)]
        start += len(table)


def _hash_of_sides(marks: DiskArray) -> str:
    """Hash which rows are for training, and which for each half of dev."""
    sha256 = hashlib.sha256()
    for block in marks.blocks():
        sha256.update((block & MARKS_TYPE(RowMark.TRAIN | RowMark.DEV | RowMark.HALF)).tobytes())
    return sha256.hexdigest()
