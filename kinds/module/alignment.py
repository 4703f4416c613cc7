"""Tonight's items as an earlier model makes them, with its own vocabulary and scaling.

An item is the same for both if it has the same place in the same file.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset

from shardfit.core.errors import DamageError, InputError
from shardfit.data.rows.disk_array import DiskArray
from shardfit.data.rows.keying import EarlierRows, FoundRows
from shardfit.data.rows.values import Hashes
from shardfit.kinds.ancestors import Ancestor
from shardfit.kinds.module.copies import LocalCopies
from shardfit.kinds.module.prepare import ModuleJob
from shardfit.kinds.module.rows import item_values
from shardfit.learning.modules.items import Items, Positions
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.serving.addresses import trusted_address
from shardfit.serving.module_model import ModuleAddress
from shardfit.storage.models.model_folder import read_description
from shardfit.storage.models.own_module import read_built


def aligned(
    earlier: ModuleLearner, tonight: ModuleLearner, files: Sequence[Path], count: int
) -> tuple[Items, NDArray[np.bool_]]:
    """Make tonight's `count` items of these files with an earlier model's dataset, and flag those that it can make.

    It cannot make those of a file on which its dataset fails, as at a new label, or finds another number of items.
    Placeholders stand in for those, so that every item keeps its position.
    """
    dataset = _dataset_if_possible(earlier, files)
    if dataset is not None and len(dataset) == count:
        return Items(dataset, files), np.ones(count, bool)
    parts = []
    is_made = []
    with suppress(InputError):
        for file in files:
            size = len(tonight.dataset([file], train=False))
            part = _dataset_if_possible(earlier, [file])
            fits = part is not None and len(part) == size
            parts.append(part if fits else range(size))
            is_made.append(np.full(size, fits))
    if sum(map(len, is_made)) != count or not count:
        return Items(range(count), files), np.zeros(count, bool)
    return Items(ConcatDataset(parts), files), np.concatenate(is_made)  # type: ignore[arg-type]


def _dataset_if_possible(learner: ModuleLearner, files: Sequence[Path]) -> Any:
    """Make the dataset of these files, or return None if the module refuses them."""
    with suppress(InputError):
        return learner.dataset(files, train=False)
    return None


@dataclass(frozen=True, kw_only=True)
class FoundItems(FoundRows):
    """Rows that are items, with the `learner` that made them and their `hashes` by split."""

    job: ModuleJob
    local_files: LocalCopies
    learner: ModuleLearner
    hashes: Mapping[str, Positions]

    def added_to(self, earlier: EarlierRows, ancestor: Ancestor) -> EarlierRows:
        """Add tonight's items to an earlier model's rows, as that model makes them.

        Without this, new scaling would make every item look new. New items take their keys from that form too, so they
        are known again on the next night even if tonight's challenger is not promoted.
        """
        hashes = self._as_made_by(ancestor)
        if hashes is None:
            return earlier
        own = np.concatenate(list(self.hashes.values())).view(np.uint64)
        # These tell repeated events apart.
        numbers = self.copies[:] - own
        return replace(earlier, tonight=item_values(hashes), offered_keys=DiskArray.holding(hashes + numbers))

    def _as_made_by(self, ancestor: Ancestor) -> Hashes | None:
        """Hash the items as an earlier model makes them, or return None if it makes them as tonight's does."""
        if not (ancestor.folder and self.job.maker.can_be_retrained):
            return None
        try:
            address = trusted_address(ancestor.folder, self.job.config)
            assert isinstance(address, ModuleAddress)
            if address.is_built_like(self.learner.module):
                return None
            earlier = self._opened(address)
        except (InputError, DamageError):
            return None
        hashes = [self._hashes_by(earlier, split) for split in self.hashes]
        return np.concatenate(hashes).view(np.uint64)

    def _opened(self, address: ModuleAddress) -> ModuleLearner:
        """Open an earlier model, or if an edit has broken it, build tonight's module from what that one prepared."""
        with suppress(InputError):
            return address.open(lambda _: None).learner
        return self.job.maker.build(read_built(address.folder, read_description(address.folder)))

    def _hashes_by(self, earlier: ModuleLearner, split: str) -> Positions:
        """Hash a split's items as the earlier model makes them. One that it cannot make keeps tonight's hash."""
        hashes = self.hashes[split].copy()
        items, is_made = aligned(earlier, self.learner, self.local_files.paths(self.job.files[split]), len(hashes))
        waiting = [np.flatnonzero(is_made)]
        # A dataset may meet a new label only when its item is loaded, so a part that fails is halved.
        while waiting:
            places = waiting.pop()
            try:
                hashes[places] = items.at(places).keys()
            except InputError:
                if len(places) > 1:
                    waiting += np.array_split(places, 2)
        return hashes
