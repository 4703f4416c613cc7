"""The champion of a task of type torch, on a worker: whether today's code still runs it as it was trained."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
import torch

from shardfit.configs.schema import Config
from shardfit.core.errors import InputError
from shardfit.kinds.module.copies import LocalCopies
from shardfit.kinds.module.data import ItemData, Selection
from shardfit.kinds.module.makers import ModuleMaker, untrained
from shardfit.kinds.module.overlap import Overlap
from shardfit.learning.metrics.tallies import Metrics
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.scores import Scores
from shardfit.learning.modules.source import ModuleClass
from shardfit.serving.module_model import ModuleAddress, origin_of
from shardfit.storage.models.dev_values import read_dev_values
from shardfit.storage.models.model_folder import read_description
from shardfit.storage.models.own_module import load_own_module

MOST_CHECKED_ITEMS = 20_000
SAME_LOSS = 1e-3
_COMPARED_KEYS = 8
_LEAST_RECALLED_SHARE = 0.25


@dataclass(frozen=True)
class StoredChampion:
    """`dev` has the metrics that it was promoted with, and `data` is None if its prepared data is gone."""

    address: ModuleAddress
    data: ItemData | None
    dev: Metrics
    rows: int


@dataclass(frozen=True)
class NightJob:
    config: Config
    maker: ModuleMaker
    data: ItemData
    champion: StoredChampion | None
    challenger: ModuleAddress | None = None

    def __str__(self) -> str:
        return next(iter(self.config.tasks))


class Scorer:
    """Scores any model on tonight's files, and never twice on the same items."""

    def __init__(self, job: NightJob, device: torch.device) -> None:
        self.job, self.device, self.copies = job, device, LocalCopies(job.config, job.data.fingerprint)
        self.copies.paths(job.data.depends())
        self._known: WeakKeyDictionary[ModuleLearner, dict[object, Scores]] = WeakKeyDictionary()

    @cached_property
    def untrained(self) -> ModuleLearner:
        return untrained(self.job.maker, self.job.config, self.job.data, self.copies).to(self.device)

    def __call__(
        self, learner: ModuleLearner, selection: Selection, *, most: int | None = None, batch_size: int | None = None
    ) -> Scores:
        known, size = self._known.setdefault(learner, {}), batch_size or self.job.data.batch_size
        key = tuple(selection.files), None if selection.positions is None else selection.positions.tobytes(), most, size
        if key not in known:
            items = selection.items(learner, self.copies)
            scored = (items.sample(most) if most else items).scored(learner, size, self.job.config.compute.loaders)
            known[key] = Scores.gathered(scored)
        return known[key]


class ModuleChampion:
    """`learner` is the champion under its own options. It is None, with an `obstacle`, unless it runs as it did."""

    def __init__(self, champion: StoredChampion, score: Scorer) -> None:
        self._address, self._score, self._data = champion.address, score, score.job.data
        self._stored = read_description(champion.address.folder)
        self.origin, self.overlap, self.dev = origin_of(self._stored), Overlap(self._data, champion.data), champion.dev
        self.means = Scores(0, {name: (mean, 1) for name, mean in champion.dev.items()}, 0.0)
        known = {each.name: each.sha256 for each in self._data.depends()}
        files = [name for name, sha256 in self.origin.depends.items() if known.get(name, sha256) != sha256]
        self.code_edits = [*self._address.edits(self._stored), *files]
        self.is_edited = bool(self.code_edits) or self.origin.options != ModuleClass.of(score.job.config).options
        self.obstacle = f"Since the champion was trained, {(self.code_edits or ['the options'])[0]} changed"
        try:
            self.learner = self._as_trained()
        except InputError as error:
            self.learner = None
            self.obstacle = self.obstacle if self.is_edited else f"The champion does not fit ({str(error).rstrip('.')})"

    def under_tonights_code(self) -> ModuleLearner:
        return load_own_module(self._address.folder, self._stored, self._score.job.maker.build()).to(self._score.device)

    def recall(self, learner: ModuleLearner, *, fair: bool) -> tuple[Selection, Scores] | None:
        """What is left of its dev items, as `learner` cuts them, with its stored values there. None if too little is.

        If `fair`, they are still held out. A value may depend on its whole batch, so only whole batches count.
        """
        if not self._data.can_score(earlier := self.overlap.earlier(fair=fair)):
            return None
        keys, batches = read_dev_values(self._address.folder)
        stored = replace(self.means, batches=batches)
        if self.overlap.is_whole(earlier):
            return earlier, stored
        items, size = earlier.items(learner, self._score.copies), self.origin.batch_size
        present, places = np.unique(items.keys(), return_index=True)
        numbers = np.arange(len(keys)) // size
        is_kept = ~np.isin(numbers, numbers[~np.isin(keys, present)])
        if is_kept.sum() <= _LEAST_RECALLED_SHARE * len(keys):
            return None
        positions = items.at(places[present.searchsorted(keys[is_kept])]).positions
        return replace(earlier, positions=positions), stored.part(np.unique(numbers[is_kept]))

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
        for selection in filter(None, [self.overlap.arrived(), self.overlap.fair()]):
            self._score(learner, selection, most=MOST_CHECKED_ITEMS)
        return learner

    def _cuts_the_same_items(self, learner: ModuleLearner) -> bool:
        if not len(keys := self._data.keys()[0]):
            return True
        items = Selection(self._data.record.files["train"]).items(learner, self._score.copies)
        places = np.linspace(0, len(keys) - 1, _COMPARED_KEYS).astype(int)
        return len(items) == len(keys) and np.array_equal(items.at(places).keys(), keys[places])
