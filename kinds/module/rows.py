"""The rows of a task of type torch: its files, or, if those are few, the items in them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import safetensors.torch
from numpy.typing import NDArray

from shardfit.core.records import Record
from shardfit.core.seeds import derive_seed
from shardfit.data.rows.disk_array import DiskArray
from shardfit.data.rows.holdout import HoldoutCorrection
from shardfit.data.rows.keyed_rows import KeyedRows, Lineage, RowBlocks, RowIndex, RowSource
from shardfit.data.rows.keying import EarlierRows, FoundRows
from shardfit.data.rows.marks import MARKS_TYPE, RowMark, has
from shardfit.data.rows.matching import IdTrust, RowId
from shardfit.data.rows.time_order import with_numbers_by_value, without_class_folders
from shardfit.data.rows.values import HASHED, Hashes, RowValues, rehashed
from shardfit.kinds.module.data import ItemData, Selection
from shardfit.kinds.module.files import StoredFile
from shardfit.kinds.module.holdout import (
    every_class_on_both_sides,
    group_names,
    some_left_to_train_on,
    whole_stretches,
    within,
)
from shardfit.learning.modules.built import Built
from shardfit.learning.modules.items import Positions
from shardfit.learning.profiles.profiles import TARGET
from shardfit.storage.fs.blocks import Block, pack_tensors, read_block

# The columns by which rows are compared. A file's folder may be its label.
_CONTENT = "content"
_NAME = f"{HASHED}file"

Splits = Mapping[str, Sequence[StoredFile]]


class Listing(Record):
    """The files of train and dev. If their items are the rows, `items` has a hash of each, with train's first.

    `previous` is what the champion prepared. An item shares values with the `overlap` items on either side of it.
    """

    files: dict[str, tuple[StoredFile, ...]]
    items: tuple[Block, ...] | None
    previous: Block | None = None
    overlap: int = 0


@dataclass(frozen=True)
class HashedItems:
    """A hash of each item of train and dev, as `Items.keys` gives them, and how far they overlap.

    Equal items are copies, and so one row, only if their `numbers` are equal too.
    """

    hashes: Mapping[str, Positions]
    numbers: Positions
    overlap: int


@dataclass(frozen=True)
class ItemRows:
    """The keyed rows of a task of type torch, with their index and their files."""

    rows: KeyedRows
    index: RowIndex
    listing: Listing

    @classmethod
    def of(cls, rows: KeyedRows) -> Self:
        """Open stored rows, with their index and the list of their files."""
        index = rows.index()
        return cls(rows, index, Listing.model_validate(index.source.described))

    @property
    def are_items(self) -> bool:
        """Whether a row, the unit that is held out and compared between nights, is one item and not a whole file."""
        return self.listing.items is not None

    @property
    def files(self) -> list[StoredFile]:
        """The training files, and then any dev files."""
        return [*self.listing.files["train"], *self.listing.files.get("dev", ())]

    @cached_property
    def marks(self) -> NDArray[Any]:
        """Each row's `RowMark` flags, which say what it is used for.

        If items are overlapping windows, one that shares values with a trained item loses all flags that would have it
        scored. Trained items include the INHERITED ones, which the starting weights have learnt.
        """
        marks = self.rows.marks()[:]
        if not self.listing.overlap:
            return marks
        is_near = within(self.listing.overlap, has(marks, RowMark.TRAIN | RowMark.INHERITED))
        scored = MARKS_TYPE(RowMark.DEV | RowMark.FAIR | RowMark.REFERENCE | RowMark.WAS_DEV)
        return np.where(is_near, marks & ~scored, marks)

    def previous(self) -> Built:
        """Read what the champion had prepared when these rows were stored."""
        if not self.listing.previous:
            return Built()
        table = self.rows.blocks.read(self.listing.previous)
        return Built(safetensors.torch.load(table["previous"][0].as_py()))

    def item_hashes(self) -> Hashes:
        """Read the hash of each item of train and dev. There are none if the rows are whole files."""
        return np.concatenate([np.zeros(0, np.uint64), *self.rows.blocks.arrays(self.listing.items or ())])

    def values(self) -> RowValues:
        """Describe the rows by the items' hashes or the files' contents, for pairing with another night's."""
        return item_values(self.item_hashes()) if self.are_items else file_values(self.files)

    def having(self, mark: RowMark) -> Selection:
        """Select the rows that have this mark."""
        return self.selection(has(self.marks, mark))

    def selection(self, is_wanted: NDArray[np.bool_]) -> Selection:
        """Select the wanted rows. Items can come from only one list of files, so those of the training files win."""
        if not self.are_items:
            return Selection([file for file, wanted in zip(self.files, is_wanted, strict=True) if wanted])
        count = self.index.training_file_rows
        split = "train"
        wanted = is_wanted[:count]
        if not wanted.any() and "dev" in self.listing.files:
            split = "dev"
            wanted = is_wanted[count:]
        return Selection(self.listing.files[split], None if wanted.all() else np.flatnonzero(wanted))


def files_as_rows(
    splits: Splits, sizes: Mapping[str, int], seed: int, correction: HoldoutCorrection | None = None
) -> FoundRows:
    """Describe each file as a row, the unit that is held out and compared between nights.

    Files of one name are held out together. A `correction` adjusts the random holdout, by default so that each class is
    on both sides.
    """
    files = [*splits["train"], *splits.get("dev", ())]
    groups = [name for split in ("train", "dev") if split in splits for name in group_names(splits[split])]
    draws = DiskArray.holding(np.array([derive_seed(seed, "holdout", name) << 1 for name in groups], np.uint64))
    return FoundRows(
        values=file_values(files),
        training_file_rows=len(splits["train"]),
        draws=draws,
        copies=DiskArray.holding(_copies(files, groups, len(splits["train"]))),
        source=_source(Listing(files=_train_and_dev_files(splits), items=None)),
        ids=[RowId([_NAME], IdTrust.UNLESS_MOVED)],
        groups=draws,
        correction=correction or every_class_on_both_sides(splits["train"]),
        sizes=DiskArray.holding(np.array([sizes[file.name] for file in files])),
        order=_order_of_arrival(splits["train"]),
        are_files=True,
    )


def items_as_rows(splits: Splits, items: HashedItems, seed: int, share: float, blocks: RowBlocks) -> FoundRows:
    """Describe each item as a row, the unit that is held out and compared between nights.

    The items' hashes are stored in `blocks`. `share` is the dev fraction. Equal items are held out together unless
    their `numbers` tell them apart, and overlapping windows are held out in runs of neighbours.
    """
    signed = np.concatenate(list(items.hashes.values()))
    stored = blocks.write_array("keys", DiskArray.holding(signed.view(np.uint64)))
    copies = signed + items.numbers
    correction: HoldoutCorrection = some_left_to_train_on
    if items.overlap:
        correction = whole_stretches(items.overlap, share)
    return FoundRows(
        values=item_values(signed.view(np.uint64)),
        training_file_rows=len(items.hashes["train"]),
        draws=DiskArray.holding(rehashed(copies ^ derive_seed(seed, "holdout"))),
        copies=DiskArray.holding(copies.view(np.uint64)),
        source=_source(Listing(files=_train_and_dev_files(splits), items=stored, overlap=items.overlap)),
        correction=correction,
        # Their files are kept whole, or not at all.
        sizes=DiskArray(len(signed), np.int8),
    )


def with_previous(found: FoundRows, previous: Built, blocks: RowBlocks) -> FoundRows:
    """Store with the rows what the champion's `prepare` returned, since tonight's `prepare` is given that."""
    if previous.prepared is None:
        return found
    content = pa.array([pack_tensors(previous.tensors)], pa.large_binary())
    block = blocks.write("previous", pa.table({"previous": content}))
    listing = Listing.model_validate(found.source.described)
    return replace(found, source=_source(listing.model_copy(update={"previous": block})))


def file_values(files: Sequence[StoredFile]) -> RowValues:
    """Describe files as rows, which are equal if their content and their folder are."""
    columns = {
        _NAME: pa.array([file.name for file in files], pa.string()),
        _CONTENT: pa.array([file.sha256 for file in files], pa.string()),
        TARGET: pa.array([file.path.parent.name for file in files], pa.string()),
    }
    return replace(RowValues.of(pa.table(columns), [_CONTENT, TARGET]), titles={TARGET: "folder"})


def item_values(hashes: Hashes) -> RowValues:
    """Describe items as rows, which are equal if their hashes are."""
    return RowValues.of(pa.table({"item": hashes}), ["item"])


def rows_of_old_data(data: ItemData) -> EarlierRows:
    """Describe the rows of a model from before rows had keys, from its prepared data."""
    files = data.record.files
    if data.record.keys:
        stored = read_block(data.folder, data.record.keys)
        of_dev_files = stored["dev"].numpy() if "dev" in stored else np.zeros(0, np.int64)
        values = item_values(np.concatenate([stored["keys"].numpy(), of_dev_files]).view(np.uint64))
        is_dev = np.concatenate([stored["held"].numpy(), np.ones(len(of_dev_files), bool)])
    else:
        values = file_values([*files["train"], *files.get("dev", ())])
        is_dev = np.arange(values.rows) >= len(files["train"])
    marks = DiskArray.holding(np.where(is_dev, RowMark.DEV, RowMark.TRAIN).astype(MARKS_TYPE))
    return EarlierRows(Lineage(values.hashes(), marks, DiskArray(0, np.uint64)), values)


def _train_and_dev_files(splits: Splits) -> dict[str, tuple[StoredFile, ...]]:
    return {split: tuple(splits[split]) for split in ("train", "dev") if split in splits}


def _source(listing: Listing) -> RowSource:
    """Wrap a listing of files for the rows' index, with the names of the blocks that the store must keep for it.

    `inherited` is the hash of what the champion's `prepare` returned, since tonight's prepared data depends on that.
    """
    blocks = [block.name for block in (*(listing.items or ()), listing.previous) if block]
    inherited = listing.previous.sha256 if listing.previous else None
    return RowSource(described=listing.model_dump(mode="json"), blocks=blocks, inherited=inherited)


def _order_of_arrival(files: Sequence[StoredFile]) -> DiskArray:
    """Give each file its place by name. Files of one name arrive together, whatever their class or their suffix."""
    names = [without_class_folders(file.path.with_suffix("").as_posix()) for file in files]
    places = {name: place for place, name in enumerate(sorted(set(names), key=with_numbers_by_value))}
    return DiskArray.holding(np.array([places[name] for name in names]))


def _copies(files: Sequence[StoredFile], groups: Sequence[str], training_files: int) -> Hashes:
    """Hash each file so that copies share a hash.

    A file repeats an earlier one only if all of its group do, since many images may share one blank mask. Any other
    repeat has its name mixed into its hash. The first `training_files` are train's, and are grouped apart from dev's.
    """
    frame = pd.DataFrame({"hash": [file.sha256 for file in files], "group": groups})
    frame["is_dev"] = frame.index >= training_files
    is_later = frame["hash"].duplicated()
    is_own = is_later & ~is_later.groupby([frame["is_dev"], frame["group"]]).transform("all")
    names = [file.sha256 + file.name if own else file.sha256 for file, own in zip(files, is_own, strict=True)]
    return rehashed(np.array(names, dtype=object))
