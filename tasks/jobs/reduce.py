"""Fold a round's gradients into one partition of the global weights, or its optimizer states into one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shardfit.core.overlap import meanwhile
from shardfit.kinds.run_spec import RunSpec
from shardfit.learning.batching.planning import Round
from shardfit.learning.sync.outer_step import OuterStep, mean_state
from shardfit.storage.fs.blocks import Block, block_label, write_block
from shardfit.storage.runs.run_log import Change, RunCheckpoint
from shardfit.tasks.jobs.divergence import require_finite
from shardfit.tasks.jobs.shard import ShardResult
from shardfit.tasks.jobs.weights import hold_partition, weight_partition


@dataclass(frozen=True)
class ReduceJob:
    """The update of one partition of the weights from the replicas' gradients.

    With async, `stale` has the older weights that the shard started from. With topk, `change` leads from the weights of
    the round before to `weights`, which spares reading them.
    """

    spec: RunSpec
    round: Round
    partition: int
    weights: Block
    outer_state: Block | None
    gradients: tuple[Block, ...]
    outer_step: OuterStep
    stale: Block | None = None
    change: Change | None = None

    def __str__(self) -> str:
        return f"{self.round}, partition {self.partition + 1}"


@dataclass(frozen=True)
class ReduceResult:
    """A partition's next weights and outer optimizer state, and with topk the values that changed."""

    weights: Block
    outer_state: Block | None
    change: Change | None


@dataclass(frozen=True)
class StatesJob:
    """The replicas' optimizer states after a round, which are to be averaged."""

    spec: RunSpec
    round: Round
    # Each replica's optimizer state, and its weight in the mean.
    states: tuple[tuple[Block | None, int], ...]

    def __str__(self) -> str:
        return f"{self.round}, optimizer state"


def reduce_jobs(
    spec: RunSpec, round_: Round, checkpoint: RunCheckpoint, shards: Sequence[ShardResult], outer_step: OuterStep
) -> list[ReduceJob]:
    """Plan a job for each partition of the weights, which folds the shards' gradients into it."""
    jobs = []
    for partition, (weights, state) in enumerate(zip(checkpoint.weights, checkpoint.outer_states, strict=True)):
        gradients = tuple(shard.gradients[partition] for shard in shards)
        change = checkpoint.changes[partition] if checkpoint.changes else None
        jobs.append(ReduceJob(spec, round_, partition, weights, state, gradients, outer_step, change=change))
    return jobs


def reduce_partition(job: ReduceJob, device: torch.device) -> ReduceResult:
    """Average a partition's gradients and store its next weights, on the CPU and a few gradients at a time.

    The outer step turns the mean into new weights, its own next state, and with topk the `change` that workers can read
    in place of the whole weights. With async, the shard started from older, `stale` weights, so its moves of buffers
    are redone from the current ones.
    """
    spec = job.spec
    partition = job.partition
    number = job.round.number
    parameter = spec.parameter(job.gradients)
    with (
        meanwhile(lambda: weight_partition(spec, partition, job.weights, job.change)) as fetched,
        meanwhile(lambda: spec.read_state(job.outer_state)) as outer_state,
    ):
        parameter.aggregate_gradient_partition(partition, number - job.outer_step.staleness, senders=len(job.gradients))
    before = fetched.result()
    mean = parameter.aggregated(partition)
    if job.stale and mean.is_buffer.any():
        mean = mean.with_buffers_rebased(spec.parameter([job.stale]).weight_partition(partition), before)
    weights, state, change = job.outer_step.apply(before, outer_state.result(), mean)
    require_finite(weights, before, spec.config, str(job.round))

    def write(role: str, tensors: Mapping[str, Tensor]) -> Block | None:
        """Store this partition's tensors of one role as a block, unless there are none."""
        return write_block(spec.blocks, block_label(number, role, partition), tensors) if tensors else None

    with meanwhile(lambda: (write("outer", state), write("change", change))) as others:
        block = parameter.send_weight_partition(partition, weights, number)
    # Without topk the weights are read back, so that damage shows while the round before is still kept.
    if change:
        hold_partition(spec, partition, block, weights)
    outer, changed = others.result()
    return ReduceResult(block, outer, Change(base=job.weights, block=changed) if changed else None)


def average_states(job: StatesJob, device: torch.device) -> Block:
    """Store the mean of the replicas' optimizer states, weighted by their examples."""
    state = mean_state((job.spec.read_state(block), examples) for block, examples in job.states)
    return write_block(job.spec.blocks, block_label(job.round.number, "optimizer"), state)


def checkpoint_after(
    before: RunCheckpoint, shards: Sequence[ShardResult], partitions: Sequence[ReduceResult]
) -> RunCheckpoint:
    """Put the next checkpoint together. A replica that sat the round out keeps its state."""
    changes = {
        "weights": tuple(partition.weights for partition in partitions),
        "outer_states": tuple(partition.outer_state for partition in partitions),
        "changes": tuple(partition.change for partition in partitions if partition.change),
        "module_state": min(shards, key=lambda shard: shard.replica).module_state,
    }
    return before.with_states({shard.replica: shard.state for shard in shards}).model_copy(update=changes)
