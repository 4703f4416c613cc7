"""What a round asks of the store, worked out from the settings alone."""

from dataclasses import dataclass, fields

import torch

from shardfit.configs.parallel import ParallelConfig
from shardfit.configs.schema import Config
from shardfit.configs.sync_modes import Dispatch
from shardfit.learning.sync.compression import BLOCK, encode
from shardfit.learning.sync.outer_step import DOWN_TO_UP

ROUNDS_BETWEEN_STATES = 4
"""A replica's state stays on its worker, and is written after this many rounds at the latest."""


def writes_every_state(config: Config) -> bool:
    """Say whether each replica's optimizer state is stored after every round.

    Otherwise a state may live only in its worker's memory, and is rebuilt after a loss by training its shards again.
    """
    parallel = config.parallel
    # Averaging the states needs them all. A cluster may end a worker at any time, which should lose only one shard.
    if parallel.average_optimizer_state or config.compute.cluster:
        return True
    # Here timing decides which shards a replica trains on, so they could not be trained again from the plan.
    return parallel.drop_stragglers or parallel.mode.dispatch is Dispatch.ON_ARRIVAL


@dataclass(frozen=True)
class Traffic:
    """Counts of requests to the store, and of their tensors' bytes. Each request adds a few hundred more bytes."""

    reads: float = 0
    writes: float = 0
    # Listings, deletions, and looking for a file that is not there.
    others: float = 0
    read_bytes: float = 0
    written_bytes: float = 0

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(*(getattr(self, each.name) + getattr(other, each.name) for each in fields(self)))

    def __mul__(self, times: float) -> "Traffic":
        return Traffic(*(getattr(self, each.name) * times for each in fields(self)))

    @property
    def requests(self) -> float:
        return self.reads + self.writes + self.others


def round_traffic(config: Config, weight_bytes: int, state_bytes: int, workers: int) -> Traffic:
    """Estimate the mean requests and bytes to and from the store, for a full round with no fault.

    It assumes that the workers hold the prepared data and have room for the states. `state_bytes` is one replica's
    optimizer state. With allreduce, the gradients are left out.
    """
    parallel = config.parallel
    # Pairs such as these two are a number of blocks, and their bytes together.
    weights = (parallel.partitions, weight_bytes)
    state = (1, state_bytes)
    commit = Traffic(writes=1, others=1)
    receipt = _written(1, 0)
    # With allreduce, only the checkpoint goes through the store.
    if parallel.mode.dispatch is Dispatch.EACH_STEP:
        return _read(*weights) * workers + _written(*weights) + _written(parallel.replicas, state_bytes) + commit
    gradient = parallel.partitions, weight_bytes * _share_sent(parallel, parallel.topk_share)
    # `shard` is the traffic for each replica's shard, and `reduce` that for each update of the global weights.
    shard = _written(*gradient) + _read(*gradient) + Traffic(others=1) + receipt
    reduce = _written(*weights)
    # With topk, the workers read only the change in the weights, and what it leaves out is kept as a residual.
    if parallel.is_sparse:
        change = parallel.partitions, weight_bytes * _share_sent(parallel, DOWN_TO_UP * parallel.topk_share)
        residual = parallel.partitions, weight_bytes / 2
        reduce += _written(*change) + _read(*change) * (workers - 1) + _read(*residual) + _written(*residual)
    else:
        readers = 1 if parallel.mode.dispatch is Dispatch.ON_ARRIVAL else workers
        reduce += _read(*weights) * readers
    # Beside its optimizer state, a replica may keep its own weights, or what compression left out.
    has_private = parallel.mode.keeps_own_weights or parallel.feeds_errors_back
    saving = _written(*state)
    if has_private:
        saving += _written(1, weight_bytes)
    if writes_every_state(config):
        shard += saving
    else:
        shard += (saving + receipt) * (1 / ROUNDS_BETWEEN_STATES)
    if parallel.average_optimizer_state:
        shard += _read(*state) * 2
        if has_private:
            shard += _read(1, weight_bytes)
        reduce += _written(*state)
    if tensors := parallel.mode.outer_tensors:
        outer = parallel.partitions, tensors * weight_bytes
        reduce += _read(*outer) + _written(*outer)
    # With async, a round is a single shard.
    if parallel.mode.dispatch is Dispatch.ON_ARRIVAL:
        return shard + reduce + commit
    return shard * parallel.replicas + reduce + commit


def _share_sent(parallel: ParallelConfig, topk_share: float) -> float:
    """Measure the share of a tensor's bytes that is left after compression."""
    encoded = encode(torch.zeros(BLOCK), parallel.compression, topk_share)
    return sum(tensor.nbytes for tensor in encoded.values()) / (torch.float32.itemsize * BLOCK)


def _read(blocks: int, size: float) -> Traffic:
    """Count the traffic of reading blocks that have `size` bytes together."""
    return Traffic(reads=blocks, read_bytes=size)


def _written(blocks: int, size: float) -> Traffic:
    """Count the traffic of writing blocks, and of deleting them again within a few rounds."""
    return Traffic(writes=blocks, others=blocks, written_bytes=size)
