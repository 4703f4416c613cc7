"""The spec of a run whose task is of type torch."""

import socket
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from weakref import WeakValueDictionary

import torch
from torch import nn

from shardfit.core.errors import InputError
from shardfit.learning.batching.planning import Shard
from shardfit.learning.metrics.tallies import Tally
from shardfit.learning.modules.items import Items
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.replica import Step
from shardfit.learning.modules.source import ModuleClass
from shardfit.learning.modules.state import ModuleState, Place
from shardfit.learning.networks.learner import Learner
from shardfit.learning.training.context import TrainingContext
from shardfit.storage.fs.blocks import Block
from shardfit.storage.fs.store import Store
from shardfit.storage.items.copies import LocalCopies
from shardfit.storage.items.data import ItemData
from shardfit.storage.models.frozen import restore_frozen
from shardfit.storage.models.model_folder import StoredClass
from shardfit.storage.models.own_module import inherit_weights, save_own_module
from shardfit.tasks.jobs.module_spec import ModuleSpec


@dataclass
class _Opened:
    """A worker keeps its datasets between jobs, since making one may mean reading and tokenizing every file."""

    data: ItemData
    copies: LocalCopies
    items: dict[str, Items] = field(default_factory=dict)
    # The module that made each dataset, if that still refers to it, and the attributes that have been copied there.
    makers: WeakValueDictionary[str, nn.Module] = field(default_factory=WeakValueDictionary)
    copied: set[Place] = field(default_factory=set)


_opened: list[_Opened] = []


@dataclass(frozen=True, kw_only=True)
class ItemSpec(ModuleSpec):
    """`code` is the hash of the module's source when the run began."""

    code: str

    @property
    def _data(self) -> ItemData:
        (data,) = self.data.values()
        assert isinstance(data, ItemData)
        return data

    def new_network(self) -> ModuleLearner:
        source = ModuleClass.of(self.config)
        if source.code() != self.code:
            raise InputError(
                f"{source.key} is {source.name!r}, whose code on {socket.gethostname()} has changed since the run "
                "began. Put it back to resume, or leave it to start a new run."
            )
        self._open().copies.paths(self._data.depends())
        learner = source.build()
        restore_frozen(learner.module, self._data.record.frozen, Store(self.config.store) / self.config.name)
        return learner

    def start_weights(self, network: Learner) -> str | None:
        assert isinstance(network, ModuleLearner)
        parent = self.config.model.init_from
        return inherit_weights(network, Store(parent)) if parent else None

    def write_constants(self, network: Learner) -> None:
        """They were stored with the prepared data."""

    def steps(
        self,
        learner: ModuleLearner,
        shard: Shard,
        context: TrainingContext,
        device: torch.device,
        steps: Mapping[str, int] | None,
    ) -> Iterator[Step]:
        items, copies = self._items(learner, "train"), self._open().copies
        last = sum((steps or shard.steps).values()) - 1
        loaded = items.steps(learner, shard, steps, context.sub_models, self.config.compute.loaders)
        for number, step in enumerate(loaded):
            if number == last:
                copies.require_unchanged()
            yield step

    def tallies(self, network: Learner, task: str, split: str, chunk: int) -> Iterator[tuple[bool, Tally | None]]:
        assert isinstance(network, ModuleLearner)
        data, batches = self._data, self._data.batches(split)[chunk]
        found = self._items(network, split).tallies(network, data.batch_size, self.config.compute.loaders, batches)
        for number, tally in zip(batches, found, strict=True):
            yield bool(number % 2), tally if "loss" in tally.metrics() or not tally.rows else None
        self._open().copies.require_unchanged()

    def save(self, network: Learner, folder: Store, *, run: str, epoch: int) -> str:
        assert isinstance(network, ModuleLearner)
        ((task, settings),), record = self.config.tasks.items(), self._data.record
        origin = StoredClass(
            task=task,
            name=settings.module or "",
            options=settings.options,
            seed=self.config.seed,
            code=self.code,
            depends={each.name: each.sha256 for each in self._data.depends()},
            batch_size=self._data.batch_size,
            frozen=record.frozen,
            traits=record.traits,
        )
        return save_own_module(folder, network, origin, self.config.name, run, epoch)

    def network_on(self, device: torch.device, module_state: Block | None = None) -> Learner:
        # Each job starts here. Files that were only written again are looked up afresh, and others are refused then.
        _opened[:] = [each for each in _opened if each.copies.are_unchanged()]
        return super().network_on(device, module_state)

    def _open(self) -> _Opened:
        data = replace(self._data, batch_size=1)
        if not (_opened and _opened[0].data == data):
            _opened[:] = [_Opened(data, LocalCopies(self.config, data.fingerprint))]
        return _opened[0]

    def _items(self, learner: ModuleLearner, split: str) -> Items:
        opened = self._open()
        if split not in opened.items:
            # A module of its own, so that the dataset cannot come to depend on weights that only this worker had.
            maker = self.new_network()
            opened.makers[split] = maker.module
            items = self._data.selection(split).items(maker, opened.copies, train=split == "train")
            if len(items) != self._data.rows(split):
                raise InputError(
                    f"The module's dataset has {len(items):,} {split} items on {socket.gethostname()}, and had "
                    f"{self._data.rows(split):,} when the run began. List any other file that it reads under depends."
                )
            opened.items[split] = items
        # A dataset may read the module's attributes, as in a curriculum.
        opened.copied |= learner.state.changed_attributes().keys()
        if opened.copied and (module := opened.makers.get(split)) is not None:
            ModuleState(module).load(learner.state.attributes(opened.copied))
        return opened.items[split]
