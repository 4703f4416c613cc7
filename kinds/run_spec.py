"""What every job of a run needs to know. It holds addresses and settings, never tensors."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import torch
from torch import Tensor

from shardfit.configs.schema import Config
from shardfit.core.seeds import derive_seed
from shardfit.data.datasets.prepared import Prepared, TaskData
from shardfit.learning.batching.batches import shard_batches
from shardfit.learning.batching.epoch_sizes import ChunkRows, EpochSizes, choose_epoch_sizes, rows_per_epoch
from shardfit.learning.batching.examples import Examples, take
from shardfit.learning.batching.planning import EpochPlan, Round, Shard
from shardfit.learning.metrics.tallies import Tally, Tuning
from shardfit.learning.networks.learner import Learner
from shardfit.learning.networks.task_schema import TaskSchema
from shardfit.learning.runtime.generators import seed_generators
from shardfit.learning.sync.partitions import constant_tensors, load_flat, load_named
from shardfit.learning.training.context import TrainingContext
from shardfit.learning.training.replica import Objective, Replica
from shardfit.learning.training.updates import Updater
from shardfit.storage.fs.blocks import Block, block_label, read_block, write_block
from shardfit.storage.fs.store import Store
from shardfit.storage.runs.all_reduce import AllReduceParameter
from shardfit.storage.runs.run_log import RunCheckpoint


@dataclass(frozen=True)
class RunSpec(ABC):
    """A run's config and data, and how a worker builds its network. Each kind of model has a subclass.

    `size`, the length of the flat vector, and `constants` are known once the run has begun. If `traced`, each step is
    recorded for callbacks.
    """

    config: Config
    data: Mapping[str, TaskData]
    blocks: Store
    size: int = 0
    constants: Block | None = None
    traced: bool = False
    # What was chosen on the dev rows, by task, for the model that is saved and tested.
    tunings: Mapping[str, Tuning] = field(default_factory=dict, kw_only=True)

    def __str__(self) -> str:
        return self.config.name

    @abstractmethod
    def objectives(self) -> dict[str, Objective]:
        """Return each task's weight and custom loss."""

    @abstractmethod
    def new_network(self) -> Learner:
        """Build the network with its first weights. An implementation calls `_seed_weights` just before it builds."""

    @abstractmethod
    def start_weights(self, network: Learner) -> str | None:
        """Overlay the drawn weights with any that the run starts from, and perhaps say what was done."""

    @abstractmethod
    def save(self, network: Learner, folder: Store, *, run: str, epoch: int) -> str:
        """Write a model folder, and return the hash of its weights."""

    def describe_defaults(self) -> str | None:
        """Say which set of defaults the config chose, if this kind of model has several."""
        return None

    @property
    def schemas(self) -> dict[str, TaskSchema]:
        """The schema of each built-in task. A module of the user's own has none."""
        return {task: data.schema for task, data in self.data.items() if data.schema}

    @property
    def chunk_rows(self) -> ChunkRows:
        return {task: prepared.chunk_rows("train") for task, prepared in self.data.items()}

    @property
    def pace(self) -> EpochSizes:
        """The sizes of an epoch's batches, shards and rounds."""
        return choose_epoch_sizes(self.config, self.chunk_rows)

    @property
    def steps_per_epoch(self) -> float:
        return sum(rows_per_epoch(self.chunk_rows, self.pace).values()) / sum(self.pace.batch_sizes)

    def plan(self, epoch: int) -> EpochPlan:
        return EpochPlan(self.chunk_rows, self.pace, seed=self.config.seed, epoch=epoch)

    def load_chunk(self, task: str, chunk: int) -> Examples:
        return Prepared.of(self.data[task]).load("train", chunk)

    def parameter(self, blocks: Iterable[Block]) -> AllReduceParameter:
        """Open the run's flat vector, as far as these blocks hold it."""
        parallel = self.config.parallel
        return AllReduceParameter(
            "model",
            parallel.partitions,
            self.size,
            self.blocks,
            blocks=blocks,
            compression=parallel.compression,
            topk_share=parallel.topk_share,
        )

    def read_weights(self, partitions: Sequence[Block]) -> Tensor:
        """Read the stored partitions, and join them into one flat vector of all trained weights."""
        return self.parameter(partitions).get_weights().result()

    def read_state(self, block: Block | None) -> dict[str, Tensor]:
        return read_block(self.blocks, block) if block else {}

    def write_constants(self, network: Learner) -> Block | None:
        """Store the tensors that training never changes, if the network has any."""
        constants = constant_tensors(network)
        return write_block(self.blocks, block_label(0, "constants"), constants) if constants else None

    def write_changed_state(self, network: Learner, round_number: int, replica: int) -> Block | None:
        """Store what a replica's training has changed besides the trained weights, such as attributes, if anything."""
        state = network.changed_state()
        return write_block(self.blocks, block_label(round_number, "module", replica), state) if state else None

    def network_on(self, device: torch.device, module_state: Block | None = None) -> Learner:
        """Build a network on a device, with everything loaded but its trained weights.

        `constants` are the tensors that training never changes. `module_state` has what it changed besides the trained
        weights, such as attributes.
        """
        network = self._blank_network(device)
        if self.constants:
            load_named(network, _read_constants(self.blocks, self.constants))
        network.load_changed_state(self.read_state(module_state))
        return network

    def network_with(self, weights: Tensor, device: torch.device, module_state: Block | None = None) -> Learner:
        """Build a network with these flat weights."""
        network = self.network_on(device, module_state)
        load_flat(network, weights)
        return network

    def network_at(self, checkpoint: RunCheckpoint, device: torch.device) -> Learner:
        """Build the network as it was at a checkpoint."""
        return self.network_with(self.read_weights(checkpoint.weights), device, checkpoint.module_state)

    def updater(self, network: Learner, state: Mapping[str, Tensor], round_: Round) -> Updater:
        """Build the optimizer from its `state`, at the place in the schedule where this round starts."""
        before, per_epoch = self.plan(round_.epoch).steps_before(round_)
        step = (round_.epoch - 1) * per_epoch + before
        steps = self.config.training.max_epochs * per_epoch
        return Updater(network, self.config.training, state, (step, steps))

    def tallies(
        self, network: Learner, task: str, split: str, chunk: int
    ) -> Iterator[tuple[bool | None, Tally | None]]:
        """Score one chunk of dev or test, and yield a tally for each half of its rows, after the flag of that half.

        Rows that were not split into halves give one tally, with None for the flag. A tally is None if the outputs are
        not finite.
        """
        examples = Prepared.of(self.data[task]).load(split, chunk)
        parts: list[tuple[bool | None, Examples]] = []
        if "half" in examples:
            for side in (False, True):
                places = (examples["half"] == side).nonzero()[:, 0]
                if len(places):
                    parts.append((side, take(examples, places)))
        for half, rows in parts or [(None, examples)]:
            outputs = network.infer(task, rows)
            yield half, network.tally(task, outputs, rows) if outputs.isfinite().all() else None

    def replica(
        self,
        network: Learner,
        round_: Round,
        shard: Shard,
        device: torch.device,
        steps: Mapping[str, int] | None = None,
    ) -> Replica:
        """Set a network up to train on one shard."""
        context = TrainingContext(self.config.parallel.sub_models, sum(shard.rows.values()))
        batches = shard_batches(shard, self.load_chunk, device, steps)
        context.load_state({"epoch": round_.epoch})
        precision = self.config.training.precision
        return Replica(network, context, batches, self.objectives(), traced=self.traced, precision=precision)

    def _blank_network(self, device: torch.device) -> Learner:
        return self.new_network().to(device)

    def _seed_weights(self) -> None:
        """Seed the random generators before a network is built, so that every worker builds the same one.

        That matters for random values which a user's module draws but does not save with its weights.
        """
        seed_generators(derive_seed(self.config.seed, "weights"))


_read_constants = lru_cache(maxsize=1)(read_block)
