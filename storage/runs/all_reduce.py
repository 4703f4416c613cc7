"""A flat parameter vector that lives in a store, cut into partitions that are each reduced on their own."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import get_args

import torch
from torch import Tensor

from shardfit.configs.parallel import Compression
from shardfit.core.errors import InputError, StoreError, listed
from shardfit.core.locations import anchored
from shardfit.core.overlap import overlapped, requests_at_once
from shardfit.learning.batching.epoch_sizes import even_ranges
from shardfit.learning.sync.compression import BLOCK
from shardfit.learning.sync.gradients import Gradient, weighted_mean
from shardfit.storage.fs.blocks import Block, block_label, read_block, write_block
from shardfit.storage.fs.store import Store

# For each partition and step, the blocks by sender. Weights have one sender, 0.
_BlocksByPartition = dict[int, dict[int, dict[int, Block]]]


class AllReduceParameter:
    """A flat float32 vector that processes share through a store, cut into partitions that are reduced on their own.

    Any number of processes may open the same `id` in the same store. They bring their own barriers. `init` writes the
    weights of step 0, and the gradients of step n lead to the weights of step n. Without a `step`, a method takes the
    newest that has all its weights, or the one after it. Name the step, and a retry is safe.

    Args:
        id: The vector's name in the store.
        partitions: How many parts to cut it into.
        size: Its length.
        store: A folder or an fsspec URL.
        compression: How gradients are compressed.
        blocks: The only blocks to read. With these, the store is never listed.
        topk_share: The share of a gradient that the compression topk sends.

    Example:
        >>> shared = AllReduceParameter("sum", partitions=1, size=3, store="blocks")
        >>> shared.init(torch.zeros(3))
        >>> shared.put_gradients(torch.ones(3), sender=0, step=1)
        >>> mean = shared.aggregate_gradient_partition(0, step=1)
        >>> shared.send_weight_partition(0, shared.weight_partition(0, step=0) - 0.1 * mean, step=1)
        >>> shared.get_weights().result()
        tensor([-0.1000, -0.1000, -0.1000])
    """

    def __init__(
        self,
        id: str | int,
        partitions: int,
        size: int,
        store: Store | str | os.PathLike[str],
        *,
        compression: Compression = "none",
        blocks: Iterable[Block] | None = None,
        topk_share: float | None = None,
    ) -> None:
        """Describe a flat vector of `size` parameters, cut into `partitions` that are exchanged through the `store`.

        With topk compression, which needs a `topk_share`, partitions are cut at multiples of `BLOCK` values. If
        `blocks` are given, only those are read, and the store is not listed.
        """
        if not re.fullmatch(r"[\w.-]{1,80}", str(id)):
            raise InputError(f"id is {id!r}. Use up to 80 letters, digits, dots, dashes and underscores.")
        # topk needs the error feedback that only a run has.
        known = [each for each in get_args(Compression) if each != "topk" or topk_share]
        if compression not in known:
            raise InputError(f"compression is {compression!r}. Use one of {listed(known)}.")
        unit = BLOCK if compression == "topk" else 1
        self._share = topk_share or 1.0
        most = math.ceil(size / unit)
        if not 1 <= partitions <= most:
            found = f"{size} parameters"
            if compression == "topk":
                found += f", which topk sends in blocks of {unit}"
            raise InputError(f"partitions is {partitions}, but there are {found}. Use from 1 to {most}.")
        self.id = id
        self.partitions = partitions
        self.size = size
        self.compression = compression
        self.store = store if isinstance(store, Store) else Store(anchored(store, Path()))
        self._ranges = [range(each.start * unit, min(each.stop * unit, size)) for each in even_ranges(most, partitions)]
        self._blocks = None if blocks is None else list(blocks)
        self._aggregated: dict[int, Gradient] = {}

    def partition_range(self, partition: int) -> range:
        """Return the positions in the vector that a partition covers."""
        if not 0 <= partition < self.partitions:
            raise InputError(f"partition is {partition}. Use from 0 to {self.partitions - 1}.")
        return self._ranges[partition]

    def weight_block_id(self, partition: int, step: int = 0) -> str:
        """Return the id of a partition's weights. A block's file is named by its id and its hash."""
        return block_label(step, f"{self.id}-weights", partition, 0)

    def gradient_block_id(self, sender: int, partition: int, step: int = 1) -> str:
        """Return the id of one sender's gradient for a partition."""
        return block_label(step, f"{self.id}-gradient", partition, sender)

    def init(self, weights: Tensor, partition: int | None = None) -> tuple[Block, ...]:
        """Store the starting weights, given whole: every partition of them, or one."""
        found = self._find("weights")
        partitions = self._all_partitions if partition is None else [partition]
        if any(step > 0 for each in partitions for step in found[each]):
            raise InputError(f"{self.store} already has later weights of {self.id!r}. Skip init, or use another id.")
        return self.send_weights(weights, 0, partitions)

    def send_weights(self, weights: Tensor, step: int, partitions: Iterable[int] | None = None) -> tuple[Block, ...]:
        """Publish partitions of a whole vector, by default all."""
        whole = _checked(weights, self.size, "weights")
        parts = {each: self.partition_range(each) for each in partitions or self._all_partitions}
        return tuple(
            self.send_weight_partition(each, whole[part.start : part.stop], step) for each, part in parts.items()
        )

    def get_weights(self, step: int | None = None) -> Future[Tensor]:
        """Fetch the whole vector on another thread, and return a future of it."""
        wanted = self._newest_step() if step is None else step
        executor = ThreadPoolExecutor(1)
        future = executor.submit(self._read_weights, self._all_partitions, wanted)
        executor.shutdown(wait=False)
        return future

    def put_gradients(
        self, gradient: Tensor | Gradient, sender: int = 0, step: int | None = None, *, examples: int = 1
    ) -> tuple[Block, ...]:
        """Write one sender's whole gradient, a compressed block for each partition. `examples` is its weight."""
        if not isinstance(gradient, Gradient):
            gradient = Gradient.plain(_checked(gradient, self.size, "gradient"), examples)
        if sender < 0 or examples < 0:
            raise InputError(f"sender is {sender} and examples is {examples}. Use 0 or more.")
        step = self._next_step(step)
        packed = (
            (self.gradient_block_id(sender, partition, step), gradient.pack(part, self.compression, self._share))
            for partition, part in enumerate(self._ranges)
        )
        # A gradient is used once and can be made again, so it need not survive a power cut.
        return tuple(
            overlapped(lambda each: write_block(self.store, *each, durable=False), packed, self._requests_at_once)
        )

    def aggregate_gradient_partition(
        self, partition: int, step: int | None = None, *, senders: int | None = None
    ) -> Tensor:
        """Average a partition's gradients, weighted by examples. With `senders`, that many must have arrived."""
        size = len(self.partition_range(partition))
        step = self._next_step(step)
        arrived = self._find("gradient")[partition][step]
        if len(arrived) < (senders or 1):
            raise InputError(
                f"Partition {partition} of {self.id!r} has {len(arrived)} of {senders or 1} gradients for step {step}. "
                "Wait for each sender's put_gradients."
            )
        mean = weighted_mean(map(Gradient.unpack, self._read([arrived[sender] for sender in sorted(arrived)])))
        self._aggregated[partition] = mean
        return _checked(mean.values, size, "stored gradient")

    def send_weight_partition(self, partition: int, weights: Tensor, step: int | None = None) -> Block:
        """Publish a partition's next weights, always in float32."""
        values = _checked(weights, len(self.partition_range(partition)), f"weights of partition {partition}")
        return write_block(self.store, self.weight_block_id(partition, self._next_step(step)), {"weights": values})

    def weight_partition(self, partition: int, step: int | None = None) -> Tensor:
        """Read one partition of the weights."""
        self.partition_range(partition)
        return self._read_weights([partition], self._newest_step() if step is None else step)

    def gradient_partition(self, partition: int) -> Tensor:
        """Return what this object last aggregated for a partition, and zeros before that."""
        if partition not in self._aggregated:
            return torch.zeros_like(self.weight_partition(partition))
        return self._aggregated[partition].values

    def aggregated(self, partition: int) -> Gradient:
        """Return what this object last aggregated for a partition, with each segment's count of examples.

        A segment is one tensor's part of the flat vector. Unlike `gradient_partition`, this raises KeyError before the
        first aggregation.
        """
        return self._aggregated[partition]

    def prune(self, keep: int = 2) -> None:
        """Delete the blocks of all but the newest `keep` steps."""
        first_kept = self._newest_step() - max(keep, 1) + 1
        names: list[str] = []
        for role in ("weights", "gradient"):
            for by_step in self._find(role).values():
                for step, by_sender in by_step.items():
                    if step < first_kept:
                        names += [block.name for block in by_sender.values()]
        self.store.delete(names)

    @property
    def _all_partitions(self) -> range:
        return range(self.partitions)

    @property
    def _requests_at_once(self) -> int:
        """How many partitions to read or write at the same time, given their size."""
        return requests_at_once(torch.float32.itemsize * self.size / self.partitions)

    def _read(self, blocks: Iterable[Block]) -> Iterator[dict[str, Tensor]]:
        """Read blocks in order, with several requests under way at once."""
        return overlapped(partial(read_block, self.store), blocks, self._requests_at_once)

    def _read_weights(self, partitions: Sequence[int], step: int) -> Tensor:
        """Read these partitions of a step's weights, and join them."""
        found = self._find("weights")
        for partition in partitions:
            if not found[partition][step]:
                raise InputError(
                    f"Partition {partition} of {self.id!r} has no weights for step {step} in {self.store}."
                )
        stored = self._read(found[partition][step][0] for partition in partitions)
        parts = [
            _checked(tensors["weights"], len(self._ranges[partition]), f"stored partition {partition}")
            for partition, tensors in zip(partitions, stored, strict=True)
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _next_step(self, step: int | None) -> int:
        """Return `step`, or by default the one after the newest that has all its weights."""
        return self._newest_step() + 1 if step is None else step

    def _newest_step(self) -> int:
        """Find the last step for which every partition has its weights."""
        found = self._find("weights")
        partitions: Sequence[int] = self._all_partitions
        if self._blocks is not None and found:
            # A job may be given the blocks of only some partitions.
            partitions = list(found)
        whole = set.intersection(*(set(found[partition]) for partition in partitions))
        if not whole:
            raise InputError(f"{self.store} lacks the weights of {self.id!r}. Call init first, for every partition.")
        return max(whole)

    def _find(self, role: str) -> _BlocksByPartition:
        """Find the blocks of one role, "weights" or "gradient", by partition, step and sender."""
        pattern = re.compile(rf"(\d+)-{re.escape(str(self.id))}-{role}-(\d+)-(\d+)-([0-9a-f]+)\.safetensors")
        known = {block.name: block for block in self._blocks or ()}
        found: _BlocksByPartition = defaultdict(lambda: defaultdict(dict))
        names = self.store.names() if self._blocks is None else list(known)
        for match in filter(None, map(pattern.fullmatch, names)):
            step, partition, sender = map(int, match.groups()[:3])
            if sender in found[partition][step]:
                raise StoreError(
                    f"{self.store} has two different blocks for {match[0].rpartition('-')[0]}. Give each sender its "
                    "own number, send once in a step, and use a new id or store to start over."
                )
            found[partition][step][sender] = known.get(match[0]) or Block(name=match[0], sha256=match[4])
        return found


def _checked(values: Tensor, size: int, what: str) -> Tensor:
    """Check that the values are a flat vector of this size, and return it as float32 on the CPU."""
    vector = torch.as_tensor(values).detach()
    if vector.shape != (size,):
        raise InputError(f"The {what} must be a flat vector of {size} values, not of the shape {tuple(vector.shape)}.")
    return vector.to("cpu", torch.float32)
