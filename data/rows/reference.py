"""A version's reference rows: some rows as they were before encoding, which neither it nor its challengers train on."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from pydantic import TypeAdapter

from shardfit.core.errors import DamageError
from shardfit.core.records import Record
from shardfit.data.rows.disk_array import DiskArray, count_rows, is_among, selected
from shardfit.data.rows.keyed_rows import KeyedRows
from shardfit.storage.fs.blocks import Block
from shardfit.storage.fs.json_records import pack_record, read_record
from shardfit.storage.fs.store import Store

KEY = " key"
# The hash of a file that holds the row, if the rows are kept as files.
FILE_HASH = " file"

_REFERENCE = "reference"


class _ReferenceIndex(Record):
    """Where a version's reference rows are stored."""

    table: Block
    # Whole files, by name.
    files: dict[str, Block]
    # Whether each file holds other rows too, and so must go when any row of the version is erased.
    holds_other_rows: bool
    # The rows of the last night that it was checked against.
    checked: str


@dataclass(frozen=True)
class ReferenceRows:
    """A version's reference rows in the store. They lie beside its other rows, outside its model folder."""

    rows: KeyedRows

    def write(self, table: pa.Table, files: Mapping[str, Block] | None = None) -> None:
        """Store the reference rows: the held-out rows that a version keeps, to score later models on.

        `table` has each row's KEY, and its FILE_HASH if each of the stored `files` is one row. Without that column the
        files hold other rows too. The index notes that, since they must then go when any row is erased.
        """
        holds_other_rows = bool(files) and FILE_HASH not in table.column_names
        block = self.rows.blocks.write(_REFERENCE, table)
        self._publish(
            _ReferenceIndex(table=block, files=files or {}, holds_other_rows=holds_other_rows, checked=self.rows.name)
        )

    def read(self) -> tuple[pa.Table, dict[str, Block]] | None:
        """Read the rows that the version kept out of training, to compare later models on. Return None if it has none.

        For a task of type torch, the second part has stored copies of the input files that hold those rows, by name.
        """
        index = self._index()
        if index is None:
            return None
        table = self.rows.blocks.read(index.table)
        return (table, index.files) if len(table) else None

    def without_aged(self, table: pa.Table, is_aged: DiskArray) -> pa.Table:
        """Drop from a `table` of these rows those that have aged out. `is_aged` flags each of the version's rows."""
        aged_keys = selected(self.rows.keys(), is_aged)
        return table.filter(~is_among(DiskArray.holding(table[KEY].to_numpy()), aged_keys)[:])

    def block_names(self) -> set[str]:
        """Return the names of the blocks that hold the rows and their files."""
        index = self._index()
        return {block.name for block in (index.table, *index.files.values())} if index else set()

    def is_checked_against(self, source: KeyedRows) -> bool:
        """Say whether the rows that `source` lacks have already been erased from these reference rows.

        `source` is a later night's data. The answer is yes if there are no reference rows, and no if their index is
        damaged.
        """
        with suppress(DamageError):
            index = self._index()
            return index is None or index.checked == source.name
        return False

    def erase_what_is_gone(self, source: KeyedRows) -> None:
        """Drop the reference rows, a version's copies for scoring, that `source`, a later night's data, no longer has.

        If their stored files hold other rows too, all are dropped once any row of the version is gone. Their old blocks
        are left for sweeping.py to delete.
        """
        index = self._index()
        if index is None:
            return
        table = self.rows.blocks.read(index.table)
        present = source.keys()
        own = DiskArray.holding(table[KEY].to_numpy())
        is_kept = is_among(own, selected(present, is_among(present, own)))[:]
        if index.holds_other_rows and count_rows(np.invert, is_among(self.rows.keys(), present)):
            is_kept[:] = False
        table = table.filter(is_kept)
        files = index.files if len(table) else {}
        if FILE_HASH in table.column_names:
            left = set(table[FILE_HASH].to_pylist())
            files = {name: block for name, block in files.items() if block.sha256 in left}
        block = index.table if is_kept.all() else self.rows.blocks.write(_REFERENCE, table)
        self._publish(index.model_copy(update={"table": block, "files": files, "checked": source.name}))

    def delete(self) -> None:
        """Delete the index. The blocks are left to be swept."""
        self._folder.delete([self._file])

    def _index(self) -> _ReferenceIndex | None:
        """Read the index, or return None if the version has no reference rows."""
        try:
            return read_record(self._folder, self._file, TypeAdapter(_ReferenceIndex))
        except FileNotFoundError:
            return None

    def _publish(self, index: _ReferenceIndex) -> None:
        self._folder.write(self._file, pack_record(index))

    @property
    def _folder(self) -> Store:
        return self.rows.folder / _REFERENCE

    @property
    def _file(self) -> str:
        return f"{self.rows.name}.json"
