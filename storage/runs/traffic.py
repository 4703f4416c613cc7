"""What a round asks of the store, worked out from the settings alone."""

from dataclasses import dataclass, fields

import torch

from shardfit.configs.parallel import ParallelConfig
from shardfit.configs.sync_modes import Dispatch
from shardfit.learning.sync.compression import BLOCK, encode


@dataclass(frozen=True)
class Traffic:
    """Bytes are those of tensors. Names, receipts and the log add a few hundred for each request."""

    reads: int = 0
    writes: int = 0
    # Listings, deletions, and looking for a file that is not there.
    others: int = 0
    read_bytes: float = 0
    written_bytes: float = 0

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(*(getattr(self, each.name) + getattr(other, each.name) for each in fields(self)))

    def __mul__(self, times: int) -> "Traffic":
        return Traffic(*(getattr(self, each.name) * times for each in fields(self)))

    @property
    def requests(self) -> int:
        return self.reads + self.writes + self.others


def round_traffic(parallel: ParallelConfig, weight_bytes: int, state_bytes: int, workers: int) -> Traffic:
    """Of a full round after the first two, with no fault, once the workers hold the prepared data.

    `state_bytes` is one replica's optimizer state. `workers` only matters to allreduce, whose gradients are left out.
    """
    weights, state = (parallel.partitions, weight_bytes), (1, state_bytes)
    commit = Traffic(writes=1, others=1)
    if parallel.mode.dispatch is Dispatch.EACH_STEP:
        return (_read(*weights) + _read(*state)) * workers + _written(*weights) + _written(*state) + commit
    sent = sum(tensor.nbytes for tensor in encode(torch.zeros(BLOCK), parallel.compression).values()) / (4 * BLOCK)
    gradient, receipt = (parallel.partitions, weight_bytes * sent), Traffic(others=1) + _written(1, 0)
    shard = _read(*weights) + _written(*gradient) + _read(*gradient) + receipt
    reduce = _read(*weights) + _written(*weights)
    if parallel.average_optimizer_state:
        shard += _read(*state)
        reduce += _written(*state)
    shard += _read(*state) + _written(*state)
    if parallel.mode.keeps_own_weights or parallel.feeds_errors_back:
        shard += _read(1, weight_bytes) + _written(1, weight_bytes)
    if tensors := parallel.mode.outer_tensors:
        outer = parallel.partitions, tensors * weight_bytes
        reduce += _read(*outer) + _written(*outer)
    if parallel.mode.dispatch is Dispatch.ON_ARRIVAL:
        return shard + reduce + commit
    return shard * parallel.replicas + reduce + commit


def _read(blocks: int, size: float) -> Traffic:
    return Traffic(reads=blocks, read_bytes=size)


def _written(blocks: int, size: float) -> Traffic:
    """Each block is deleted again within a few rounds."""
    return Traffic(writes=blocks, others=blocks, written_bytes=size)
