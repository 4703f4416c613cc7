"""The spec of a run whose task is of type torch, as the builder's is too."""

import socket
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from weakref import WeakValueDictionary

import torch
from torch import nn

from shardfit.core.errors import InputError
from shardfit.kinds.module.copies import LocalCopies
from shardfit.kinds.module.data import ItemData
from shardfit.kinds.module.makers import ModuleMaker, untrained
from shardfit.kinds.run_spec import RunSpec
from shardfit.learning.batching.planning import Round, Shard
from shardfit.learning.metrics.tallies import Tally
from shardfit.learning.modules.items import Items, ScoredBatch
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.replica import ModuleReplica, Step
from shardfit.learning.modules.scores import metrics_if_defined
from shardfit.learning.modules.spares import Spares
from shardfit.learning.modules.state import ModuleState, Place
from shardfit.learning.modules.values import HalfTally, ValueTally
from shardfit.learning.networks.learner import Learner
from shardfit.learning.sync.partitions import load_named, saved_buffers
from shardfit.learning.training.context import TrainingContext
from shardfit.learning.training.replica import Objective, Replica
from shardfit.storage.fs.store import Store
from shardfit.storage.models.own_module import inherit_weights


@dataclass
class _Opened:
    """What a worker keeps between jobs, since making a dataset may mean reading and tokenizing every file."""

    data: ItemData
    copies: LocalCopies
    spares: Spares
    items: dict[str, Items] = field(default_factory=dict)
    # The module that made each dataset, if that still refers to it, and the attributes that have been copied there.
    owners: WeakValueDictionary[str, nn.Module] = field(default_factory=WeakValueDictionary)
    copied: set[Place] = field(default_factory=set)


# At most one entry: that of the data which this worker had last.
_opened: list[_Opened] = []


def forget_modules() -> None:
    """Free the modules and datasets that this process keeps between jobs."""
    _opened.clear()


@dataclass(frozen=True, kw_only=True)
class ItemSpec(RunSpec):
    """The spec of a run whose module `maker` builds."""

    maker: ModuleMaker

    @property
    def _data(self) -> ItemData:
        """The prepared data of the run's only task."""
        (data,) = self.data.values()
        assert isinstance(data, ItemData)
        return data

    def objectives(self) -> dict[str, Objective]:
        """Return no task weights or losses, since the module's `step` computes its own loss."""
        return {}

    def new_network(self) -> ModuleLearner:
        """Build the user's module as it was before training."""
        return untrained(self.maker, self.config, self._data, self._open().copies)

    def start_weights(self, network: Learner) -> str | None:
        """Load the weights of model.init_from and return a sentence on how many fit, or None if that is not set."""
        assert isinstance(network, ModuleLearner)
        parent = self.config.model.init_from
        (task,) = self.config.tasks.values()
        return inherit_weights(network, Store(parent), task.options) if parent else None

    def write_constants(self, network: Learner) -> None:
        """Write nothing, since the frozen tensors were stored with the prepared data."""

    def replica(
        self,
        network: Learner,
        round_: Round,
        shard: Shard,
        device: torch.device,
        steps: Mapping[str, int] | None = None,
    ) -> Replica:
        """Make the replica that trains the module on one shard of a round, with its batches loaded as it goes."""
        assert isinstance(network, ModuleLearner)
        context = TrainingContext(self.config.parallel.sub_models, sum(shard.rows.values()))
        batches = self._steps(network, round_, shard, steps)
        precision = self.config.training.precision
        return ModuleReplica(network, context, batches, shard.seed, traced=self.traced, precision=precision)

    def tallies(self, network: Learner, task: str, split: str, chunk: int) -> Iterator[tuple[bool, Tally | None]]:
        """Score one chunk of dev or test, and yield each batch's half of the rows with its tally.

        The even batches are one half, and the odd ones the other. A tally whose loss is not finite is given as None.
        """
        assert isinstance(network, ModuleLearner)
        data = self._data
        batches = self._data.batches(split)[chunk]
        found = self._items(network, split).scored(network, data.batch_size, self.config.compute.loaders, batches)
        tallies: Iterator[ValueTally] = (each.tally for each in found)
        if data.record.gathers_outputs:
            tallies = _by_halves(network, list(found))
        for number, tally in enumerate(tallies, batches.start):
            is_second_half = bool(number % 2)
            yield is_second_half, tally if tally.is_finite else None
        self._open().copies.require_unchanged()

    def save(self, network: Learner, folder: Store, *, run: str, epoch: int) -> str:
        """Write a model folder, and return the hash of its weights."""
        assert isinstance(network, ModuleLearner)
        return self.maker.save(network, folder, self._data, run, epoch)

    def _blank_network(self, device: torch.device) -> Learner:
        """Get a module for a new job to load its weights into. Cached datasets are dropped if a file has changed."""
        # Each job starts here. Files that were only written again are looked up afresh, and others are refused then.
        _opened[:] = [each for each in _opened if each.copies.are_unchanged()]
        return self.maker.for_a_job(self.new_network, self._open().spares, device)

    def _steps(
        self, learner: ModuleLearner, round_: Round, shard: Shard, steps: Mapping[str, int] | None
    ) -> Iterator[Step]:
        """Yield a shard's steps, and check before the last that no file has changed meanwhile."""
        items = self._items(learner, "train")
        copies = self._open().copies
        last = sum((steps or shard.steps).values()) - 1
        following = self._shard_after(round_, shard) if items.items_by_file else None
        sub_models = self.config.parallel.sub_models
        loaded = items.steps(learner, shard, steps, sub_models, self.config.compute.loaders, following)
        for number, step in enumerate(loaded):
            if number == last:
                copies.require_unchanged()
            yield step

    def _shard_after(self, round_: Round, shard: Shard) -> Shard | None:
        """Find the shard that the same replica is to train next, as far as the plan tells."""
        replica = (shard.number - 1) % self.config.parallel.replicas
        last_epoch = min(round_.epoch + 1, self.config.training.max_epochs)
        for epoch in range(round_.epoch, last_epoch + 1):
            for later in self.plan(epoch).rounds():
                if later.number > round_.number:
                    return later.shards[replica] if replica < len(later.shards) else None
        return None

    def _open(self) -> _Opened:
        """Return the files, datasets and modules that this worker keeps for the run's data, and drop any other's.

        `_opened` caches at most one entry for the process. The batch size is set to 1 so that it plays no part in the
        comparison.
        """
        data = replace(self._data, batch_size=1)
        if not (_opened and _opened[0].data == data):
            copies = LocalCopies(self.config, data.fingerprint)
            _opened[:] = [_Opened(data, copies, Spares(self.config.parallel.replicas))]
        return _opened[0]

    def _items(self, learner: ModuleLearner, split: str) -> Items:
        """Return a split's items, which a worker makes only once.

        The module that their dataset refers to first gets the `learner`'s present buffers and attributes.
        """
        opened = self._open()
        if split not in opened.items:
            # A module of its own, so that the dataset cannot come to depend on weights that only this worker had.
            owner = self.new_network()
            opened.owners[split] = owner.module
            items = self._data.selection(split).items(owner, opened.copies, train=split == "train")
            if len(items) != self._data.rows(split):
                raise InputError(
                    f"The module's dataset has {len(items):,} {split} items on {socket.gethostname()}, and had "
                    f"{self._data.rows(split):,} when the run began. List any other file that it reads under depends."
                )
            items = items.weighted_by(owner) if split == "train" else items.shuffled()
            opened.items[split] = replace(items, watch=partial(self.maker.watching, opened.copies))
        # A dataset may read the module's attributes or buffers, as in a curriculum.
        module = opened.owners.get(split)
        if module is not None:
            load_named(module, saved_buffers(learner.module))
            opened.copied |= learner.state.changed_attributes().keys()
            if opened.copied:
                ModuleState(module).load(learner.state.attributes(opened.copied))
        return opened.items[split]


def _by_halves(learner: ModuleLearner, batches: Sequence[ScoredBatch]) -> Iterator[ValueTally]:
    """Yield the tally of the even batches and that of the odd ones, each with the module's metrics of its outputs."""
    of_both = learner.metrics([each.outputs for each in batches])
    for half in (batches[::2], batches[1::2]):
        if not half:
            continue
        total = sum((each.tally for each in half), ValueTally(0, {}))
        metrics = of_both if len(half) == len(batches) else metrics_if_defined(learner, [each.outputs for each in half])
        yield HalfTally(total.rows, total.sums, of_both).with_metrics(metrics)
