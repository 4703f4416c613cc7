"""Train one replica on one shard."""

import math
from dataclasses import dataclass

import torch

from shardfit.learning.batches import shard_batches
from shardfit.learning.devices import describe_environment
from shardfit.learning.optimizers import build_optimizer, learning_rate, optimizer_state
from shardfit.learning.partitions import gradient_partitions
from shardfit.learning.planning import Round, Shard
from shardfit.learning.replica import take_steps
from shardfit.storage.blocks import Block, read_block, write_block
from shardfit.storage.run import block_label
from shardfit.storage.run_log import Checkpoint
from shardfit.tasks.work.divergence import diverged
from shardfit.tasks.work.setup import Setup


@dataclass(frozen=True)
class ShardJob:
    setup: Setup
    round: Round
    replica: int
    weights: tuple[Block, ...]
    optimizer_state: Block | None

    @property
    def shard(self) -> Shard:
        return self.round.shards[self.replica]

    def __str__(self) -> str:
        return f"{self.round}, shard {self.shard.number}"


@dataclass(frozen=True)
class ShardResult:
    replica: int
    gradients: tuple[Block, ...]
    optimizer_state: Block
    examples: dict[str, int]
    loss_sum: float
    targets: int
    environment: str


def shard_jobs(setup: Setup, round_: Round, checkpoint: Checkpoint) -> list[ShardJob]:
    """A job for each shard that has rows."""
    return [
        ShardJob(setup, round_, replica, checkpoint.weights, checkpoint.replica_states[replica])
        for replica, shard in enumerate(round_.shards)
        if any(shard.rows.values())
    ]


def train_shard(job: ShardJob, device: torch.device) -> ShardResult:
    setup, config, (first, last) = job.setup, job.setup.config, job.round.span
    weights = setup.read_weights(job.weights)
    network = setup.network_with(weights, device)
    state = read_block(setup.blocks, job.optimizer_state) if job.optimizer_state else {}
    optimizer = build_optimizer(network, config.training.optimizer, state)
    objectives = setup.objectives()
    torch.manual_seed(job.shard.seed)
    steps = take_steps(
        network,
        optimizer,
        shard_batches(job.shard, setup.pace.batch_size, setup.load_chunk, device),
        objectives,
        rate_at=lambda progress: learning_rate(config.training, first + (last - first) * progress),
    )
    if not math.isfinite(steps.loss_sum):
        raise diverged(config, str(job), "the loss is")
    number = job.round.number
    return ShardResult(
        replica=job.replica,
        gradients=tuple(
            write_block(setup.blocks, block_label(number, "gradient", job.replica, partition), vars(gradient))
            for partition, gradient in enumerate(
                gradient_partitions(weights, network, steps.reached, steps.targets, len(job.weights))
            )
        ),
        optimizer_state=write_block(
            setup.blocks, block_label(number, "optimizer", job.replica), optimizer_state(optimizer)
        ),
        examples=job.shard.rows,
        loss_sum=steps.loss_sum,
        targets=steps.targets,
        environment=describe_environment(device),
    )
