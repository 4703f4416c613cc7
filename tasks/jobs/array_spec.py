"""The spec of a run whose module and arrays a program handed to the builder."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from shardfit.learning.batching.batches import shard_batches
from shardfit.learning.batching.epoch_sizes import ChunkRows
from shardfit.learning.batching.planning import Shard
from shardfit.learning.feed_forward.blueprint import Blueprint, ModuleSource, build_module
from shardfit.learning.feed_forward.network import Goal, Supervised
from shardfit.learning.metrics.tallies import Tally
from shardfit.learning.modules.items import Items, chunk_sizes
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.replica import Step
from shardfit.learning.networks.learner import Learner
from shardfit.learning.sync.partitions import load_named
from shardfit.learning.training.context import TrainingContext
from shardfit.storage.datasets.arrays import Arrays
from shardfit.storage.fs.blocks import Block
from shardfit.storage.fs.store import Store
from shardfit.storage.models.model_folder import Usage, save_module
from shardfit.tasks.jobs.module_spec import ModuleSpec


@dataclass(frozen=True, kw_only=True)
class ArraySpec(ModuleSpec):
    """`start` holds the module's tensors by name, until the run has begun. `first_epoch` is the user's count.

    A Dataset that is `augmented` travels with each job, and any other data is read from the store.
    """

    module: Blueprint[ModuleSource]
    goal: Blueprint[Goal]
    augmented: Blueprint[Arrays] | None
    start: Block
    usage: Usage
    first_epoch: int

    @property
    def chunk_rows(self) -> ChunkRows:
        stored = super().chunk_rows
        return {task: chunk_sizes(sum(rows)) for task, rows in stored.items()} if self.augmented else stored

    def new_network(self) -> Supervised:
        self._seed_weights()
        return Supervised(build_module(self.module), self.goal.build())

    def start_weights(self, network: Learner) -> None:
        load_named(network.get_submodule("module"), self.read_state(self.start))
        network.load_changed_state({})

    def steps(
        self,
        learner: ModuleLearner,
        shard: Shard,
        context: TrainingContext,
        device: torch.device,
        steps: Mapping[str, int] | None,
    ) -> Iterator[Step]:
        if self.augmented:
            items = Items(self.augmented.build())
            return items.steps(learner, shard, steps, context.sub_models, self.config.compute.loaders)
        return (
            (batch.progress, batch.rows, [part.examples for part in context.fetch_batch(iter([batch]))])
            for batch in shard_batches(shard, self.load_chunk, device, steps)
        )

    def tallies(self, network: Learner, task: str, split: str, chunk: int) -> Iterator[tuple[None, Tally | None]]:
        assert isinstance(network, Supervised)
        return ((None, tally) for tally in network.tallies(self.data[task].load(split, chunk)))

    def usage_of(self, network: Learner) -> Usage:
        assert isinstance(network, Supervised)
        return self.usage.model_copy(update={"changed": tuple(network.state.changed_attributes())})

    def save(self, network: Learner, folder: Store, *, run: str, epoch: int) -> str:
        return save_module(folder, network.get_submodule("module"), self.first_epoch + epoch, self.usage_of(network))
