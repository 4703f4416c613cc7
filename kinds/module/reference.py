"""The reference rows of a task of type torch, which are kept as copies of their files."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from shardfit.core.errors import DamageError
from shardfit.data.rows.disk_array import DiskArray
from shardfit.data.rows.holdout import MOST_REFERENCE_BYTES
from shardfit.data.rows.keyed_rows import KeyedRows
from shardfit.data.rows.marks import RowMark, has
from shardfit.data.rows.reference import FILE_HASH, KEY, ReferenceRows
from shardfit.data.rows.values import Hashes
from shardfit.kinds.module.files import ItemFiles
from shardfit.kinds.module.rows import ItemRows
from shardfit.learning.modules.items import Items
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.traits import Traits, folders_of
from shardfit.learning.trials.repeats import occurrences
from shardfit.storage.fs.blocks import Block, is_intact, read_verified
from shardfit.storage.fs.sources import safe_relative_path

_ITEM = "item"


def keep_reference_files(rows: KeyedRows, files: ItemFiles) -> None:
    """Store the files and keys of the rows that no run trains on, to compare later challengers on them.

    If those files are too large in all, keep no rows.
    """
    found = ItemRows.of(rows)
    is_wanted = has(found.marks, RowMark.REFERENCE)
    wanted = found.selection(is_wanted).files if is_wanted.any() else []
    sources = files.by_name
    if sum(sources[file.name].size for file in wanted) > MOST_REFERENCE_BYTES:
        wanted = []
        is_wanted[:] = False
    kept = {}
    for file in wanted:
        block = Block(name=f"file-{file.sha256}", sha256=file.sha256)
        kept[file.name] = block
        if not is_intact(rows.blocks.folder, block):
            with sources[file.name].open(unpack=False) as content:
                rows.blocks.folder.upload(block.name, content)
            sources[file.name].check_unchanged()
    columns: dict[str, Any] = {KEY: rows.keys()[:][is_wanted]}
    if found.are_items:
        columns[_ITEM] = found.item_hashes()[is_wanted]
    else:
        columns[FILE_HASH] = pa.array([file.sha256 for file in wanted], pa.string())
    ReferenceRows(rows).write(pa.table(columns), kept)


@dataclass(frozen=True)
class KeptItems:
    """The files of a version's reference rows. If its rows are items, `hashes` picks them from those files."""

    paths: Sequence[Path]
    hashes: Hashes | None

    def for_each(self, champion: ModuleLearner, *others: ModuleLearner) -> list[Items] | None:
        """Make the kept items once with the champion's dataset, and once with each other module's.

        Return None if they do not all get the same items, or get none.
        """
        made = [Items(each.dataset(self.paths, train=False), self.paths) for each in (champion, *others)]
        if self.hashes is not None:
            if len(set(map(len, made))) > 1:
                return None
            # Of an item that came several times, only so many were held out.
            keys = made[0].keys()
            wanted = self.hashes.view(np.int64)
            places = np.flatnonzero(np.isin(keys + occurrences(keys), wanted + occurrences(wanted)))
            made = [each.at(places) for each in made]
        return made if all(map(len, made)) else None


@contextmanager
def reference_items(rows: KeyedRows, traits: Traits, is_aged: DiskArray | None = None) -> Iterator[KeptItems | None]:
    """Copy the files that a version kept out of training to a scratch folder, and yield them for scoring.

    Rows that `is_aged` flags are left out. Yield None if the rest are missing or damaged, or lack a class.
    """
    with tempfile.TemporaryDirectory(prefix="shardfit-") as folder:
        try:
            kept = _laid_out(rows, Path(folder), traits, is_aged)
        except DamageError:
            kept = None
        yield kept


def _laid_out(rows: KeyedRows, folder: Path, traits: Traits, is_aged: DiskArray | None) -> KeptItems | None:
    """Copy the reference files into `folder`. Return None if there are none, or they lack a class's folder."""
    found = ReferenceRows(rows).read()
    if found is None:
        return None
    table, files = found
    if is_aged is not None:
        table = ReferenceRows(rows).without_aged(table, is_aged)
    if FILE_HASH in table.column_names:
        left = set(table[FILE_HASH].to_pylist())
        files = {name: block for name, block in files.items() if block.sha256 in left}
    paths = [folder / safe_relative_path(name) for name in files]
    if not len(table) or traits.folders not in (None, folders_of(paths)):
        return None
    for path, block in zip(paths, files.values(), strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(read_verified(rows.blocks.folder, block))
    return KeptItems(paths, table[_ITEM].to_numpy() if _ITEM in table.column_names else None)
