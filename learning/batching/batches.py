"""A shard's rows as a stream of batches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import torch
from torch import Tensor

from shardfit.core.seeds import derive_seed
from shardfit.learning.batching.examples import Examples, join, row_count, row_lengths, take, target_of
from shardfit.learning.batching.planning import Piece, Shard, batch_sizes, step_order
from shardfit.learning.runtime.devices import moved

_BATCHES_SORTED_TOGETHER = 32


@dataclass(frozen=True)
class Batch:
    """The rows of one step, and how far through the shard the middle of that step lies."""

    task: str
    examples: Examples
    progress: float

    @property
    def rows(self) -> int:
        return row_count(self.examples) if self.examples else 0

    @property
    def target_count(self) -> int:
        """The number of targets: one for each row, or for a tagger one for each token."""
        return len(target_of(self.examples))

    def cut(self, rows: range) -> "Batch":
        """Return a batch with only these rows."""
        device = next(iter(self.examples.values())).device
        return replace(self, examples=take(self.examples, torch.arange(rows.start, rows.stop, device=device)))


def shuffled_rows(count: int, seed: int) -> Tensor:
    """Return the numbers below `count` in a seeded order."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


def shard_batches(
    shard: Shard,
    load_chunk: Callable[[str, int], Examples],
    device: torch.device,
    steps: Mapping[str, int] | None = None,
) -> Iterator[Batch]:
    """Yield the batches of a shard, with each task's spread evenly among the others'.

    `steps` sets how many batches each task gets. A task that runs out of rows gets empty ones, so that replicas which
    step together stay in step.
    """
    streams = {task: _task_batches(shard, task, load_chunk, device) for task, rows in shard.rows.items() if rows}
    for progress, task in step_order(steps or shard.steps):
        examples = next(streams[task], {}) if task in streams else {}
        yield Batch(task, examples, progress)


def _task_batches(
    shard: Shard, task: str, load_chunk: Callable[[str, int], Examples], device: torch.device
) -> Iterator[Examples]:
    """Return an iterator over one task's batches in a shard.

    A table's chunk goes to the device once. Sequences stay on the host, where their lengths can be read without waiting
    for the device, and an encoder moves what it needs.
    """
    sizes = batch_sizes(shard.rows[task], shard.batch_size)
    loaded = (_rows_of(piece, load_chunk(task, piece.chunk)) for piece in shard.pieces[task])
    first_chunk, first_rows = next(loaded)
    pieces = chain([(first_chunk, first_rows)], loaded)
    if row_lengths(first_chunk) is not None:
        return _by_length(pieces, sizes, shard.seed)
    return _gather(_on_device(pieces, device), sizes)


def _on_device(pieces: Iterator[tuple[Examples, Tensor]], device: torch.device) -> Iterator[tuple[Examples, Tensor]]:
    """Move each chunk of rows, and the row numbers to take from it, to the device."""
    for chunk, rows in pieces:
        yield {name: moved(tensor, device) for name, tensor in chunk.items()}, moved(rows, device)


def _rows_of(piece: Piece, chunk: Examples) -> tuple[Examples, Tensor]:
    """Return the chunk, and the piece's rows of it in their shuffled order."""
    return chunk, shuffled_rows(row_count(chunk), piece.order_seed)[piece.start : piece.stop]


def _gather(pieces: Iterator[tuple[Examples, Tensor]], sizes: Sequence[int]) -> Iterator[Examples]:
    """Yield batches of the given sizes. Each piece is a chunk and the rows to take, and a batch may span several."""
    chunk, rows = next(pieces)
    for wanted in sizes:
        parts = []
        while wanted > len(rows):
            parts.append(take(chunk, rows))
            wanted -= len(rows)
            chunk, rows = next(pieces)
        yield join([*parts, take(chunk, rows[:wanted])])
        rows = rows[wanted:]


def _by_length(pieces: Iterator[tuple[Examples, Tensor]], sizes: Sequence[int], seed: int) -> Iterator[Examples]:
    """Yield batches of rows of similar length, so that padding costs little, in an order that is still random."""
    pools = [
        sizes[first : first + _BATCHES_SORTED_TOGETHER] for first in range(0, len(sizes), _BATCHES_SORTED_TOGETHER)
    ]
    for number, examples in enumerate(_gather(pieces, [sum(pool) for pool in pools])):
        lengths = row_lengths(examples)
        assert lengths is not None
        batches = lengths.argsort(stable=True).split(list(pools[number]))
        for position in shuffled_rows(len(batches), derive_seed(seed, "pool", number)).tolist():
            yield take(examples, batches[position])
