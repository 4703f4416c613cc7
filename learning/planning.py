"""What each shard and round holds. Workers decide how fast a round ends, never what is in it."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from shardfit.configs.schema import Config
from shardfit.learning.seeds import derive_seed

_BATCH_SIZES = (16, 32, 64, 128, 256)
_FEWEST_STEPS_PER_EPOCH = 32
_MOST_STEPS_PER_SHARD = 500

ChunkRows = Mapping[str, Sequence[int]]
"""For each task, the number of rows in each of its chunks."""


@dataclass(frozen=True)
class Pace:
    """The sizes that a config may leave open, settled from the row counts."""

    batch_size: int
    shards_per_epoch: int
    replicas: int
    temperature: float = 1.0

    @property
    def rounds_per_epoch(self) -> int:
        return math.ceil(self.shards_per_epoch / self.replicas)


@dataclass(frozen=True)
class Piece:
    """A range of one chunk's rows, in the order that `order_seed` shuffles them into."""

    chunk: int
    start: int
    stop: int
    order_seed: int


@dataclass(frozen=True)
class Shard:
    """One slice of every task's training rows."""

    number: int
    seed: int
    pieces: Mapping[str, tuple[Piece, ...]]

    @property
    def rows(self) -> dict[str, int]:
        return {task: sum(piece.stop - piece.start for piece in pieces) for task, pieces in self.pieces.items()}


@dataclass(frozen=True)
class Round:
    """Shards that start from the same weights; replica `i` trains `shards[i]`. Numbers count from 1."""

    number: int
    epoch: int
    shards: tuple[Shard, ...]
    # Where the round starts and ends, in epochs since the start of the run.
    span: tuple[float, float]

    def __str__(self) -> str:
        return f"epoch {self.epoch}, round {self.number}"


def even_ranges(size: int, count: int) -> list[range]:
    """Cut `range(size)` into `count` ranges whose lengths differ by at most one, the longer ones first."""
    length, extra = divmod(size, count)
    return [range(*ends) for ends in itertools.pairwise(part * length + min(part, extra) for part in range(count + 1))]


def rows_per_epoch(chunk_rows: ChunkRows, temperature: float) -> dict[str, int]:
    """Each task's rows, with the smaller tasks' raised by the temperature. None is ever lowered."""
    sizes = {task: sum(chunks) for task, chunks in chunk_rows.items()}
    largest = max(sizes.values())
    return {task: rows and round(largest * (rows / largest) ** (1 / temperature)) for task, rows in sizes.items()}


def settle_pace(config: Config, chunk_rows: ChunkRows) -> Pace:
    rows = sum(rows_per_epoch(chunk_rows, config.training.temperature).values())
    replicas = config.parallel.replicas
    roomy = [size for size in _BATCH_SIZES if rows / size >= _FEWEST_STEPS_PER_EPOCH]
    batch_size = config.training.batch_size or max(roomy, default=_BATCH_SIZES[0])
    rounds = math.ceil(rows / (replicas * batch_size * _MOST_STEPS_PER_SHARD))
    return Pace(
        batch_size, config.parallel.shards_per_epoch or rounds * replicas, replicas, config.training.temperature
    )


def plan_epoch(chunk_rows: ChunkRows, pace: Pace, *, seed: int, epoch: int) -> list[Round]:
    """The rounds of an epoch. Together they hold every row once, and more only as the temperature asks."""
    rows = rows_per_epoch(chunk_rows, pace.temperature)
    cuts = {
        task: list(_cut(chunks, rows[task], pace.shards_per_epoch, derive_seed(seed, "rows", epoch, position)))
        for position, (task, chunks) in enumerate(chunk_rows.items())
    }
    shards = [
        Shard(index + 1, derive_seed(seed, "shard", epoch, index), {task: cuts[task][index] for task in cuts})
        for index in range(pace.shards_per_epoch)
    ]
    count = pace.rounds_per_epoch
    return [
        Round(
            number=(epoch - 1) * count + index + 1,
            epoch=epoch,
            shards=tuple(shards[index * pace.replicas : (index + 1) * pace.replicas]),
            span=(epoch - 1 + index / count, epoch - 1 + (index + 1) / count),
        )
        for index in range(count)
    ]


def batch_sizes(rows: int, batch_size: int) -> list[int]:
    """The size of each step over `rows` rows.

    A remainder under half a batch is evened out with the batch before it, since a whole step on a
    few rows is mostly noise.
    """
    full, rest = divmod(rows, batch_size)
    if full and 0 < rest < batch_size / 2:
        return [batch_size] * (full - 1) + [len(half) for half in even_ranges(batch_size + rest, 2)]
    return [batch_size] * full + ([rest] if rest else [])


def _cut(chunks: Sequence[int], rows: int, shards: int, seed: int) -> Iterator[tuple[Piece, ...]]:
    """Lay the chunks end to end in a seeded order, again and again, and cut the first rows into even shards."""
    line = (
        (chunk, derive_seed(lap_seed, "within", chunk))
        for lap_seed in itertools.count(seed)
        for chunk in sorted(range(len(chunks)), key=lambda chunk: derive_seed(lap_seed, "order", chunk))
    )
    chunk, order_seed, start, left = 0, 0, 0, 0
    for share in even_ranges(rows, shards):
        pieces, wanted = [], len(share)
        while wanted:
            while not left:
                chunk, order_seed = next(line)
                start, left = 0, chunks[chunk]
            taken = min(wanted, left)
            pieces.append(Piece(chunk, start, start + taken, order_seed))
            start, left, wanted = start + taken, left - taken, wanted - taken
        yield tuple(pieces)
