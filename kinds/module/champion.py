"""The champion of a task of type torch, on a worker: whether today's code still runs it as it was trained."""

import math
from dataclasses import replace
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
import torch

from shardfit.configs.schema import Config
from shardfit.core.errors import InputError
from shardfit.data.rows.marks import RowMark, has
from shardfit.kinds.module.copies import LocalCopies
from shardfit.kinds.module.data import ItemData, Selection
from shardfit.kinds.module.makers import ModuleMaker, untrained
from shardfit.kinds.module.rows import ItemRows
from shardfit.kinds.protocol import Night
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.scores import Scores
from shardfit.learning.modules.source import ModuleClass
from shardfit.learning.modules.traits import folders_of
from shardfit.serving.addresses import vouched_for
from shardfit.serving.module_model import ModuleAddress, origin_of
from shardfit.storage.models.dev_values import read_dev_values
from shardfit.storage.models.own_module import load_own_module

MOST_CHECKED_ITEMS = 20_000
SAME_LOSS = 1e-3
_COMPARED_KEYS = 8
_LEAST_RECALLED_SHARE = 0.25


class Scorer:
    """Scores any model on tonight's files, and never twice on the same items."""

    def __init__(self, config: Config, maker: ModuleMaker, data: ItemData, device: torch.device) -> None:
        self.config = config
        self.maker = maker
        self.data = data
        self.device = device
        self.copies = LocalCopies(config, data.fingerprint)
        self.copies.paths(data.depends())
        self._known: WeakKeyDictionary[ModuleLearner, dict[object, Scores]] = WeakKeyDictionary()

    @cached_property
    def untrained(self) -> ModuleLearner:
        return untrained(self.maker, self.config, self.data, self.copies).to(self.device)

    def __call__(
        self, learner: ModuleLearner, selection: Selection, *, most: int | None = None, batch_size: int | None = None
    ) -> Scores:
        known, size = self._known.setdefault(learner, {}), batch_size or self.data.batch_size
        key = tuple(selection.files), None if selection.positions is None else selection.positions.tobytes(), most, size
        if key not in known:
            items = selection.items(learner, self.copies)
            scored = (items.sample(most) if most else items).scored(learner, size, self.config.compute.loaders)
            known[key] = Scores.gathered(scored)
        return known[key]


class ModuleChampion:
    """`learner` is the champion under its own options. It is None, with an `obstacle`, unless it runs as it did."""

    def __init__(self, night: Night, score: Scorer) -> None:
        champion = night.champion
        assert champion is not None
        ((task, rows),) = night.rows.items()
        old = champion.tasks[task]
        address = vouched_for(champion.folder, score.config)
        assert isinstance(address, ModuleAddress)
        self._address = address
        self._score = score
        self._data = score.data
        self._stored = champion.stored
        self.rows = ItemRows.of(rows)
        self.origin = origin_of(self._stored)
        # Its own prepared data, if that is still there.
        self.data = ItemData(old.prepared.folder, old.prepared.fingerprint) if old.prepared else None
        self.dev = champion.version.result.metrics[old.task]["dev"]
        self.means = Scores(0, {name: (mean, 1) for name, mean in self.dev.items()}, 0.0)
        known = {each.name: each.sha256 for each in self._data.depends()}
        files = [name for name, sha256 in self.origin.depends.items() if known.get(name, sha256) != sha256]
        self.code_edits = [*self._address.edits(self._stored), *files]
        self.is_edited = bool(self.code_edits) or self.origin.options != ModuleClass.of(score.config).options
        self.obstacle = f"Since the champion was trained, {(self.code_edits or ['the options'])[0]} changed"
        try:
            self.learner = self._as_trained()
        except InputError as error:
            self.learner = None
            self.obstacle = self.obstacle if self.is_edited else f"The champion does not fit ({str(error).rstrip('.')})"

    def fair(self) -> Selection:
        """Tonight's dev items that neither model has trained on."""
        return self.rows.having(RowMark.FAIR) if self.rows.index.changes else Selection(())

    def arrived(self) -> Selection:
        """The new items. A new folder may be a new class, which it cannot know."""
        if not self.rows.index.changes:
            return Selection(())
        found = self.rows.having(RowMark.NEW)
        if self.rows.are_items or not (self.data and self._data.record.traits.is_labelled_by_folder):
            return found
        folders = folders_of(each.path for each in self.data.record.files["train"])
        return Selection([each for each in found.files if each.path.parent.name in folders])

    def earlier(self, *, fair: bool) -> Selection:
        """What is left of its dev items, in its own order. If `fair`, only those that are still held out."""
        marks = self.rows.marks
        is_left = has(marks, RowMark.WAS_DEV) & ~has(marks, RowMark.CHANGED)
        if fair:
            is_left &= has(marks, RowMark.DEV)
        if self.rows.are_items or not self.data:
            return self.rows.selection(is_left)
        left = {each.sha256: each for each in self.rows.selection(is_left).files}
        named = {(each.name, each.sha256): each for each in self.rows.files}
        before = (each for each in self.data.record.files["dev"] if each.sha256 in left)
        return Selection([named.get((each.name, each.sha256), left[each.sha256]) for each in before])

    def under_tonights_code(self) -> ModuleLearner:
        return load_own_module(self._address.folder, self._stored, self._score.maker.build()).to(self._score.device)

    def recall(self, learner: ModuleLearner, *, fair: bool) -> tuple[Selection, Scores] | None:
        """What is left of its dev items, as `learner` cuts them, with its stored values there. None if too little is.

        If `fair`, they are still held out. A value may depend on its whole batch, so only whole batches count.
        """
        if not self._data.can_score(earlier := self.earlier(fair=fair)):
            return None
        keys, batches = read_dev_values(self._address.folder)
        stored = replace(self.means, batches=batches)
        if self._is_all_of_its_dev(earlier):
            return earlier, stored
        items, size = earlier.items(learner, self._score.copies), self.origin.batch_size
        present, places = np.unique(items.keys(), return_index=True)
        numbers = np.arange(len(keys)) // size
        is_kept = ~np.isin(numbers, numbers[~np.isin(keys, present)])
        if is_kept.sum() <= _LEAST_RECALLED_SHARE * len(keys):
            return None
        positions = items.at(places[present.searchsorted(keys[is_kept])]).positions
        return replace(earlier, positions=positions), stored.part(np.unique(numbers[is_kept]))

    def _is_all_of_its_dev(self, earlier: Selection) -> bool:
        if self.data is None:
            return False
        if not self.rows.are_items:
            return len(earlier.files) == len(self.data.record.files["dev"])
        if earlier.positions is not None:
            return len(earlier.positions) == self.data.rows("dev")
        return [each.sha256 for each in earlier.files] == [each.sha256 for each in self.data.record.files["dev"]]

    def _as_trained(self) -> ModuleLearner | None:
        learner = self._address.open(lambda _: None).learner.to(self._score.device)
        self.origin.traits.require_folders((each.path for each in self._data.record.files["train"]), "train")
        if not self.is_edited:
            return learner
        if not self._cuts_the_same_items(learner):
            return None
        if self.code_edits:
            earlier, stored = self.recall(learner, fair=False) or (None, self.means)
            loss = self._score(learner, earlier, batch_size=self.origin.batch_size).loss if earlier else math.nan
            if not math.isclose(loss, stored.loss, rel_tol=SAME_LOSS):
                return None
        # It fails on a label or an id that only the new options know.
        for selection in filter(None, [self.arrived(), self.fair()]):
            self._score(learner, selection, most=MOST_CHECKED_ITEMS)
        return learner

    def _cuts_the_same_items(self, learner: ModuleLearner) -> bool:
        if not len(keys := self._data.keys()[0]):
            return True
        items = Selection(self._data.record.files["train"]).items(learner, self._score.copies)
        places = np.linspace(0, len(keys) - 1, _COMPARED_KEYS).astype(int)
        return len(items) == len(keys) and np.array_equal(items.at(places).keys(), keys[places])
