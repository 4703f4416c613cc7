"""Fold a round's gradients into one partition of the global weights, and describe the finished round."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from shardfit.learning.partitions import GradientPartition
from shardfit.learning.planning import Round
from shardfit.learning.sync import fold
from shardfit.storage.blocks import Block, read_block, write_block
from shardfit.storage.run import block_label
from shardfit.storage.run_log import Checkpoint, Manifest
from shardfit.tasks.work.divergence import diverged
from shardfit.tasks.work.setup import Setup
from shardfit.tasks.work.shard import ShardResult


@dataclass(frozen=True)
class ReduceJob:
    setup: Setup
    round: Round
    partition: int
    weights: Block
    outer_state: Block | None
    gradients: tuple[Block, ...]

    def __str__(self) -> str:
        return f"{self.round}, partition {self.partition + 1}"


@dataclass(frozen=True)
class ReduceResult:
    weights: Block
    outer_state: Block | None


def reduce_jobs(setup: Setup, round_: Round, checkpoint: Checkpoint, shards: Sequence[ShardResult]) -> list[ReduceJob]:
    """A job for each partition. `shards` is in replica order."""
    return [
        ReduceJob(setup, round_, partition, weights, state, tuple(shard.gradients[partition] for shard in shards))
        for partition, (weights, state) in enumerate(zip(checkpoint.weights, checkpoint.outer_states, strict=True))
    ]


def reduce_partition(job: ReduceJob, device: torch.device) -> ReduceResult:
    """It stays on the CPU, and holds one gradient at a time."""
    blocks, before = job.setup.blocks, job.setup.read_weights([job.weights])
    weights, state = fold(
        before,
        read_block(blocks, job.outer_state) if job.outer_state else {},
        (GradientPartition(**read_block(blocks, gradient)) for gradient in job.gradients),
        job.setup.config.parallel,
    )
    # A module may hold a mask of infinities, which never moves.
    if not (weights.isfinite() | (weights == before)).all():
        raise diverged(job.setup.config, str(job.round), "the weights are")
    number = job.round.number
    return ReduceResult(
        write_block(blocks, block_label(number, "weights", job.partition), {"weights": weights}),
        write_block(blocks, block_label(number, "outer", job.partition), state) if state else None,
    )


def manifest_of(
    round_: Round,
    before: Checkpoint,
    shards: Sequence[ShardResult],
    partitions: Sequence[ReduceResult],
    seconds: float,
) -> Manifest:
    stepped = {shard.replica: shard.optimizer_state for shard in shards}
    examples = sum((Counter(shard.examples) for shard in shards), Counter[str]())
    return Manifest(
        round=round_.number,
        epoch=round_.epoch,
        checkpoint=Checkpoint(
            weights=tuple(partition.weights for partition in partitions),
            outer_states=tuple(partition.outer_state for partition in partitions),
            replica_states=tuple(stepped.get(replica, old) for replica, old in enumerate(before.replica_states)),
        ),
        examples=examples,
        loss=sum(shard.loss_sum for shard in shards) / sum(shard.targets for shard in shards),
        seconds=seconds,
        environments=tuple(sorted({shard.environment for shard in shards})),
    )
