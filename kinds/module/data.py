"""The prepared data of a task of type torch: which files and items each split has. The items stay in their files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardfit.configs.schema import Config
from shardfit.core.records import Record
from shardfit.data.datasets.prepared import Prepared, read_index
from shardfit.kinds.module.copies import LocalCopies
from shardfit.kinds.module.files import DEPENDS, ItemFiles, StoredFile
from shardfit.learning.batching.epoch_sizes import even_ranges
from shardfit.learning.modules.items import Items, Positions, chunk_sizes
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.traits import Traits, folders_of
from shardfit.storage.fs.blocks import Block, digest, read_block
from shardfit.storage.fs.store import Store
from shardfit.storage.models.frozen import Frozen

_MOST_SCORED_CHUNKS, _FEWEST_BATCHES_IN_A_CHUNK = 8, 16


class ItemIndex(Record):
    """If items are held out, dev has the files of train. With few training files, `keys` has a key for each item."""

    files: dict[str, tuple[StoredFile, ...]]
    counts: dict[str, int]
    keys: Block | None
    holds_items_out: bool
    metrics: tuple[str, ...]
    has_rate: bool
    traits: Traits
    frozen: Frozen | None
    notices: tuple[str, ...]


@dataclass(frozen=True)
class Selection:
    """The items of these files at these positions, or all of them."""

    files: Sequence[StoredFile]
    positions: Positions | None = None

    def __bool__(self) -> bool:
        return bool(self.files) and (self.positions is None or bool(len(self.positions)))

    def items(self, learner: ModuleLearner, copies: LocalCopies, *, train: bool = False) -> Items:
        paths = copies.paths(self.files)
        return Items(learner.dataset(paths, train=train), paths, self.positions)


@dataclass(frozen=True)
class ItemData(Prepared):
    """Dev and test items are scored in batches of `batch_size`."""

    batch_size: int = 1

    @property
    def record(self) -> ItemIndex:
        return read_index(self.folder, ItemIndex)

    def rows(self, split: str) -> int:
        return self.record.counts.get(split, 0)

    def chunk_rows(self, split: str) -> list[int]:
        if split == "train":
            return chunk_sizes(self.rows(split))
        return [len(each) * self.batch_size for each in self.batches(split)]

    def batches(self, split: str) -> list[range]:
        """The numbers of the batches in each chunk that is scored."""
        count = -(-self.rows(split) // self.batch_size)
        return even_ranges(count, min(-(-count // _FEWEST_BATCHES_IN_A_CHUNK), _MOST_SCORED_CHUNKS)) if count else []

    def keys(self) -> tuple[Positions, NDArray[np.bool_]]:
        """Of each item of the training files, and whether it is held out. Both are empty if there are many files."""
        if not (block := self.record.keys):
            return np.zeros(0, np.int64), np.zeros(0, bool)
        stored = read_block(self.folder, block)
        return stored["keys"].numpy(), stored["held"].numpy()

    def dev_keys(self) -> Positions:
        """Empty if there are many training files."""
        if not (block := self.record.keys):
            return np.zeros(0, np.int64)
        stored = read_block(self.folder, block)
        return stored.get("dev", stored["keys"][stored["held"]]).numpy()

    def selection(self, split: str) -> Selection:
        files = self.record.files.get(split, ())
        if self.record.holds_items_out and split in ("train", "dev"):
            return Selection(files, np.flatnonzero(self.keys()[1] == (split == "dev")))
        return Selection(files)

    def can_score(self, selection: Selection) -> bool:
        """A dataset that numbers its classes by their folders needs them all."""
        wanted = self.record.traits.folders
        return bool(selection) and wanted in (None, folders_of(each.path for each in selection.files))

    def depends(self) -> tuple[StoredFile, ...]:
        return self.record.files[DEPENDS]


def locate_items(config: Config, files: ItemFiles, model: Mapping[str, Any], past: ItemData | None) -> ItemData:
    """Where the prepared data is, or will be. `model` is from `describe_model`."""
    (task,), training = config.tasks.values(), config.training
    described = {
        "files": files.described("train", "dev", "test", DEPENDS),
        "task": task.model_dump(mode="json", include={"module", "options", "dev_fraction"}),
        "code": [model["code"], model.get("files")],
        "seed": config.seed,
        "past": past and past.fingerprint,
        # Preparing tries these on the module.
        "tried": [
            training.model_dump(mode="json", include={"optimizer", "parts", "schedule"}),
            config.parallel.average_optimizer_state,
        ],
    }
    batch_size = training.batch_size or max((training.total_batch_size or 1) // config.parallel.replicas, 1)
    fingerprint = digest(described)
    return ItemData(Store(config.store) / config.name / "prepared" / fingerprint, fingerprint, batch_size)
