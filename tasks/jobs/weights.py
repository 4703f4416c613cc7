"""The global weights on a worker, which reads them once for all its jobs, and with topk only what has changed."""

from contextlib import suppress

import torch
from torch import Tensor

from shardfit.core.errors import DamageError
from shardfit.core.overlap import overlapped, requests_at_once
from shardfit.kinds.run_spec import RunSpec
from shardfit.learning.sync.outer_step import after_change
from shardfit.storage.fs.blocks import Block, block_for, pack_tensors, round_of
from shardfit.storage.runs.run_log import Change, RunCheckpoint
from shardfit.tasks.jobs import resident


def global_weights(spec: RunSpec, checkpoint: RunCheckpoint) -> Tensor:
    """It may be shared with later calls, so it must not be changed."""

    def read(partition: int) -> Tensor:
        change = checkpoint.changes[partition] if checkpoint.changes else None
        return weight_partition(spec, partition, checkpoint.weights[partition], change)

    count = len(checkpoint.weights)
    return (
        torch.cat(list(overlapped(read, range(count), requests_at_once(4 * spec.size / count))))
        if count > 1
        else read(0)
    )


def weight_partition(spec: RunSpec, partition: int, block: Block, change: Change | None) -> Tensor:
    """It is shared with later calls, so it must not be changed."""
    weights = _held(spec, partition, block)
    if weights is None and change and (before := _held(spec, partition, change.base)) is not None:
        # The whole partition is in the store too.
        with suppress(DamageError):
            after = after_change(before, spec.read_state(change.block))
            weights = after if block_for("", pack_tensors({"weights": after})).sha256 == block.sha256 else None
    if weights is None:
        weights = spec.parameter([block]).weight_partition(partition)
    hold_partition(spec, partition, block, weights)
    return weights


def hold_partition(spec: RunSpec, partition: int, block: Block, weights: Tensor) -> None:
    resident.keep(spec.blocks, _name(spec, partition, block), block.sha256, round_of(block), {"weights": weights})


def _held(spec: RunSpec, partition: int, block: Block) -> Tensor | None:
    return (resident.find(spec.blocks, _name(spec, partition, block), block.sha256) or {}).get("weights")


def _name(spec: RunSpec, partition: int, block: Block) -> str:
    """topk holds two rounds, since the dev rows may be scored after the next reduce."""
    return f"weights {partition} {round_of(block) % 2 if spec.config.parallel.is_sparse else 0}"
