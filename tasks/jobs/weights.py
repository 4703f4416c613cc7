"""The global weights on a worker, which reads them once for all its jobs, and with topk only what has changed."""

from collections.abc import Sequence
from contextlib import suppress

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from shardfit.core.errors import DamageError
from shardfit.core.overlap import overlapped, requests_at_once
from shardfit.kinds.run_spec import RunSpec
from shardfit.learning.sync.outer_step import after_change
from shardfit.storage.fs.blocks import Block, block_for, is_intact, pack_tensors, round_of
from shardfit.storage.runs.run_log import Change, RunCheckpoint
from shardfit.tasks.jobs import resident

_LEAST_MAPPED_WEIGHTS = 1 << 22


def global_weights(spec: RunSpec, checkpoint: RunCheckpoint) -> Tensor:
    """Return the checkpoint's flat weights. They may be shared with later calls, and must not be changed."""

    def read(partition: int) -> Tensor:
        change = checkpoint.changes[partition] if checkpoint.changes else None
        return weight_partition(spec, partition, checkpoint.weights[partition], change)

    count = len(checkpoint.weights)
    if count == 1:
        return read(0)
    partition_bytes = torch.float32.itemsize * spec.size / count
    return torch.cat(list(overlapped(read, range(count), requests_at_once(partition_bytes))))


def borrowed_weights(spec: RunSpec, partitions: Sequence[Block]) -> Tensor:
    """Read the flat weights from their partitions. They may be a view of a file, so copy them at once."""
    if len(partitions) > 1:
        return spec.read_weights(partitions)
    return borrowed_block(spec, partitions[0])["weights"]


def borrowed_block(spec: RunSpec, block: Block) -> dict[str, Tensor]:
    """Return a block's tensors, to be copied from at once. They may be views of its file, and must not be kept.

    Reading a large local file would take twice its size in fresh memory, which costs more than checking its hash.
    """
    folder = spec.blocks.local_path
    if folder and spec.size >= _LEAST_MAPPED_WEIGHTS and is_intact(spec.blocks, block):
        # After a failure, the usual way tries again and explains it.
        with suppress(OSError, SafetensorError):
            return safetensors.torch.load_file(folder / block.name)
    return spec.read_state(block)


def weight_partition(spec: RunSpec, partition: int, block: Block, change: Change | None) -> Tensor:
    """Return a partition of the weights: from this worker's cache, by applying a topk `change`, or from the store.

    It is shared with later calls, and must not be changed.
    """
    weights = _cached_partition(spec, partition, block)
    if weights is None and change:
        weights = _from_change(spec, partition, block, change)
    if weights is None:
        weights = spec.parameter([block]).weight_partition(partition)
    hold_partition(spec, partition, block, weights)
    return weights


def _from_change(spec: RunSpec, partition: int, block: Block, change: Change) -> Tensor | None:
    """Rebuild a partition from the cached one of the round before and the few values that topk changed.

    Return None if that one is not cached, or the result lacks the hash of `block`.
    """
    before = _cached_partition(spec, partition, change.base)
    if before is None:
        return None
    # The whole partition is in the store too.
    with suppress(DamageError):
        after = after_change(before, spec.read_state(change.block))
        if block_for("", pack_tensors({"weights": after})).sha256 == block.sha256:
            return after
    return None


def hold_partition(spec: RunSpec, partition: int, block: Block, weights: Tensor) -> None:
    """Cache a partition of the weights on this worker, so that later jobs need not read its block."""
    resident.keep(spec.blocks, _cache_name(spec, partition, block), block.sha256, round_of(block), {"weights": weights})


def _cached_partition(spec: RunSpec, partition: int, block: Block) -> Tensor | None:
    """Return the weights of this block, if this worker has cached them."""
    kept = resident.find(spec.blocks, _cache_name(spec, partition, block), block.sha256)
    return kept["weights"] if kept else None


def _cache_name(spec: RunSpec, partition: int, block: Block) -> str:
    """Name a partition's place in the worker's cache.

    With topk compression (`is_sparse`), odd and even rounds each have a place, since the dev rows may be scored with
    one round's weights after the next round's have been made.
    """
    return f"weights {partition} {round_of(block) % 2 if spec.config.parallel.is_sparse else 0}"
