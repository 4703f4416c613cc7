"""The champion of a task of type torch, on a worker: whether today's code still runs it as it was trained."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from shardfit.configs.schema import Config
from shardfit.core.errors import InputError
from shardfit.learning.metrics.tallies import Metrics
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.source import ModuleClass
from shardfit.learning.modules.values import ValueTally
from shardfit.serving.module_model import ModuleAddress, origin_of
from shardfit.storage.fs.store import Store
from shardfit.storage.items.copies import LocalCopies
from shardfit.storage.items.data import ItemData, Selection
from shardfit.storage.items.overlap import Overlap
from shardfit.storage.models.frozen import restore_frozen
from shardfit.storage.models.model_folder import read_description
from shardfit.storage.models.own_module import load_own_module

MOST_CHECKED_ITEMS = 20_000
SAME_LOSS = 1e-3
_COMPARED_KEYS = 8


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
    data: ItemData
    champion: StoredChampion | None
    challenger: ModuleAddress | None = None

    def __str__(self) -> str:
        return next(iter(self.config.tasks))


class Scorer:
    """Scores any model on tonight's files."""

    def __init__(self, job: NightJob, device: torch.device) -> None:
        self.job, self.device, self.copies = job, device, LocalCopies(job.config, job.data.fingerprint)
        self.copies.paths(job.data.depends())

    @cached_property
    def untrained(self) -> ModuleLearner:
        config, learner = self.job.config, ModuleClass.of(self.job.config).build()
        restore_frozen(learner.module, self.job.data.record.frozen, Store(config.store) / config.name)
        return learner.to(self.device)

    def __call__(
        self, learner: ModuleLearner, selection: Selection, *, most: int | None = None, batch_size: int | None = None
    ) -> ValueTally:
        items = selection.items(learner, self.copies)
        items = items.sample(most) if most else items
        return items.score(learner, batch_size or self.job.data.batch_size, self.job.config.compute.loaders)


class ModuleChampion:
    """`learner` is the champion under its own options. It is None, with an `obstacle`, unless it runs as it did."""

    def __init__(self, champion: StoredChampion, score: Scorer) -> None:
        self._address, self._score, self._data = champion.address, score, score.job.data
        self._stored = read_description(champion.address.folder)
        self.origin, self.overlap, self.dev = origin_of(self._stored), Overlap(self._data, champion.data), champion.dev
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
        learner = ModuleClass.of(self._score.job.config).build()
        return load_own_module(self._address.folder, self._stored, learner).to(self._score.device)

    def _as_trained(self) -> ModuleLearner | None:
        learner = self._address.open(lambda _: None).learner.to(self._score.device)
        self.origin.traits.require_folders((each.path for each in self._data.record.files["train"]), "train")
        if not self.is_edited:
            return learner
        if not self._cuts_the_same_items(learner):
            return None
        if self.code_edits:
            earlier, size = self.overlap.earlier(fair=False), self.origin.batch_size
            loss = self._score(learner, earlier, batch_size=size).loss if earlier else math.nan
            if not math.isclose(loss, self.dev["loss"], rel_tol=SAME_LOSS):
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
