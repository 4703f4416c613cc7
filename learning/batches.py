"""A shard's rows as a stream of batches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shardfit.learning.planning import Piece, Shard, batch_sizes

Examples = dict[str, Tensor]
"""Encoded rows: tensors that share their first dimension."""


@dataclass(frozen=True)
class Batch:
    """The rows of one step, and how far through the shard the middle of that step lies."""

    task: str
    examples: Examples
    rows: int
    progress: float


def row_count(examples: Examples) -> int:
    return len(next(iter(examples.values())))


def take(examples: Examples, rows: Tensor) -> Examples:
    return {name: tensor.index_select(0, rows) for name, tensor in examples.items()}


def join(parts: Sequence[Examples]) -> Examples:
    return parts[0] if len(parts) == 1 else {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def shuffled_rows(count: int, seed: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


def shard_batches(
    shard: Shard, batch_size: int, load_chunk: Callable[[str, int], Examples], device: torch.device
) -> Iterator[Batch]:
    """Every task's batches, spread evenly through the shard. Each chunk goes to the device once."""

    def on_device(task: str, piece: Piece) -> tuple[Examples, Tensor]:
        chunk = load_chunk(task, piece.chunk)
        rows = shuffled_rows(row_count(chunk), piece.order_seed)[piece.start : piece.stop]
        return {name: tensor.to(device) for name, tensor in chunk.items()}, rows.to(device)

    def stream(task: str) -> Iterator[Examples]:
        return _gather((on_device(task, piece) for piece in shard.pieces[task]), sizes[task])

    sizes = {task: batch_sizes(rows, batch_size) for task, rows in shard.rows.items()}
    streams = {task: stream(task) for task in sizes}
    steps = sorted(
        ((step + 0.5) / len(of_task), task, rows)
        for task, of_task in sizes.items()
        for step, rows in enumerate(of_task)
    )
    for progress, task, rows in steps:
        yield Batch(task, next(streams[task]), rows, progress)


def _gather(pieces: Iterator[tuple[Examples, Tensor]], sizes: Iterable[int]) -> Iterator[Examples]:
    """Batches of the given sizes, which may straddle pieces."""
    chunk, rows = next(pieces)
    for wanted in sizes:
        parts = []
        while wanted > len(rows):
            parts.append(take(chunk, rows))
            wanted -= len(rows)
            chunk, rows = next(pieces)
        yield join([*parts, take(chunk, rows[:wanted])])
        rows = rows[wanted:]
