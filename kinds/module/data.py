"""The prepared data of a task of type torch: which files and items each split has. The items stay in their files."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from shardfit.core.records import Record
from shardfit.data.datasets.prepared import TaskData, read_index
from shardfit.kinds.module.copies import LocalCopies
from shardfit.kinds.module.files import DEPENDS, StoredFile
from shardfit.learning.batching.epoch_sizes import even_ranges
from shardfit.learning.batching.item_order import chunk_sizes, selected_by_file
from shardfit.learning.modules.built import Built
from shardfit.learning.modules.items import Items, Positions
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.predicting import Sample
from shardfit.learning.modules.traits import Traits, folders_of
from shardfit.storage.fs.blocks import Block, read_block
from shardfit.storage.fs.store import Store
from shardfit.storage.models.frozen import Frozen, holds_frozen

_MOST_SCORED_CHUNKS = 8
_FEWEST_BATCHES_IN_A_CHUNK = 16


class ItemIndex(Record):
    """What preparing a task of type torch found out.

    If items are held out, dev has the files of train. If the rows are items, `keys` has their hashes and sides.
    """

    files: dict[str, tuple[StoredFile, ...]]
    counts: dict[str, int]
    keys: Block | None
    holds_items_out: bool
    metrics: tuple[str, ...]
    has_rate: bool
    traits: Traits
    frozen: Frozen | None
    notices: tuple[str, ...]
    # False for data from before rows had keys.
    is_keyed: bool = False
    built: Block | None = None
    samples: tuple[Sample, ...] = ()
    # Whether its metrics need the outputs of all items at once.
    gathers_outputs: bool = False
    # If the data is streamed, the items in each training file, with any that are held out.
    items_by_file: tuple[int, ...] = ()


@dataclass(frozen=True)
class Selection:
    """The items of these files at these positions, or all of them. Unless `is_ordered`, scoring shuffles them."""

    files: Sequence[StoredFile]
    positions: Positions | None = None
    is_ordered: bool = False

    def __bool__(self) -> bool:
        """Whether anything is selected."""
        return bool(self.files) and (self.positions is None or bool(len(self.positions)))

    def items(self, learner: ModuleLearner, copies: LocalCopies, *, train: bool = False) -> Items:
        """Make the selected items with a module's dataset."""
        paths = copies.paths(self.files)
        return Items(learner.dataset(paths, train=train), paths, self.positions)


@dataclass(frozen=True)
class ItemData(TaskData):
    """The prepared data of a task of type torch. Dev and test items are scored in batches of `batch_size`."""

    batch_size: int = 1

    @property
    def record(self) -> ItemIndex:
        """The index of this prepared data: its files, its counts, and what was found out about the module."""
        return read_index(self.folder, ItemIndex)

    def is_whole(self) -> bool:
        """Whether the data exists, with all its blocks and the module's frozen tensors. A damaged block raises."""
        # The folder is STORE/NAME/prepared/FINGERPRINT. Reading a block raises if it is damaged.
        home = Store(self.folder.url.rsplit("/", 2)[0])
        return self.exists() and bool(self.keys() and self.built()) and holds_frozen(home, self.record.frozen)

    def built(self) -> Built:
        """Read what the module's `prepare` returned, and the shapes and attributes that it had when first built."""
        return _read_built(self.folder, self.record.built) if self.record.built else Built()

    @property
    def is_from_keyed_rows(self) -> bool:
        """Whether its rows have keys, which those of older formats lack."""
        return self.record.is_keyed

    @property
    def schema(self) -> None:
        """None, since the module alone knows its inputs and targets."""

    @property
    def needs_refit(self) -> bool:
        """Always false: a task of type torch is never trained again with its dev items."""
        return False

    @property
    def notices(self) -> tuple[str, ...]:
        return self.record.notices

    def rows(self, split: str) -> int:
        """Count a split's items."""
        return self.record.counts.get(split, 0)

    def chunk_rows(self, split: str) -> list[int]:
        """List the number of items in each chunk of a split. A chunk is the unit that workers are given.

        Streamed training data has a chunk for each file, and other training data is cut evenly. Dev and test are cut
        into runs of batches, and a short last batch counts as full.
        """
        if split == "train" and self.record.items_by_file:
            return _training_items_by_file(self)
        if split == "train":
            return chunk_sizes(self.rows(split))
        return [len(each) * self.batch_size for each in self.batches(split)]

    def batches(self, split: str) -> list[range]:
        """Cut the batches of dev or test into chunks for the workers, and give each chunk's batch numbers.

        There is only one chunk if the module's metrics need all outputs at once.
        """
        count = math.ceil(self.rows(split) / self.batch_size)
        if not count:
            return []
        if self.record.gathers_outputs:
            return [range(count)]
        chunks = min(math.ceil(count / _FEWEST_BATCHES_IN_A_CHUNK), _MOST_SCORED_CHUNKS)
        return even_ranges(count, chunks)

    def keys(self) -> tuple[Positions, NDArray[np.bool_]]:
        """Read each training item's hash, and whether it is held out.

        Both are empty where whole files, and not single items, are held out and compared between nights.
        """
        block = self.record.keys
        if not block:
            return np.zeros(0, np.int64), np.zeros(0, bool)
        stored = read_block(self.folder, block)
        return stored["keys"].numpy(), stored["held"].numpy()

    def selection(self, split: str) -> Selection:
        """Select a split's items.

        Those are the items at its stored positions, or else on its side of the stored held-out flags, or else all items
        of its files.
        """
        files = self.record.files.get(split, ())
        stored = read_block(self.folder, self.record.keys) if self.record.keys else {}
        positions = stored.get(f"{split} positions")
        if positions is not None:
            return Selection(files, positions.numpy())
        if self.record.holds_items_out and split in ("train", "dev"):
            return Selection(files, np.flatnonzero(stored["held"].numpy() == (split == "dev")))
        return Selection(files)

    def can_score(self, selection: Selection) -> bool:
        """Whether a selection has items, and every folder if the dataset numbers its classes by their folders."""
        wanted = self.record.traits.folders
        return bool(selection) and wanted in (None, folders_of(each.path for each in selection.files))

    def depends(self) -> tuple[StoredFile, ...]:
        """Return the files other than data that the module reads, such as those under the task's `depends`."""
        return self.record.files[DEPENDS]


@lru_cache(maxsize=1)
def _training_items_by_file(data: ItemData) -> list[int]:
    """Count the items that are trained on in each streamed file. The last result is cached."""
    return selected_by_file(data.record.items_by_file, data.selection("train").positions)


@lru_cache(maxsize=1)
def _read_built(folder: Store, block: Block) -> Built:
    """Read the stored values that a module is built from. The last result is cached, since every job needs it."""
    return Built(read_block(folder, block))
