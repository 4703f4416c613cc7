"""What each shard and round holds. Workers decide how fast a round ends, never what is in it."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from shardfit.core.seeds import derive_seed
from shardfit.learning.batching.epoch_sizes import ChunkRows, EpochSizes, even_ranges, rows_per_epoch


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
    batch_size: int

    @property
    def rows(self) -> dict[str, int]:
        """The number of rows of each task."""
        return {task: sum(piece.stop - piece.start for piece in pieces) for task, pieces in self.pieces.items()}

    @property
    def steps(self) -> dict[str, int]:
        """The number of batches of each task."""
        return {task: len(batch_sizes(rows, self.batch_size)) for task, rows in self.rows.items()}


@dataclass(frozen=True)
class Round:
    """Shards that start from the same weights; replica `i` trains `shards[i]`. Numbers count from 1."""

    number: int
    epoch: int
    shards: tuple[Shard, ...]
    # Where the round starts and ends, as shares of its epoch.
    span: tuple[float, float]

    def __str__(self) -> str:
        return f"epoch {self.epoch}, round {self.number}"

    @property
    def common_steps(self) -> dict[str, int]:
        """Each task's number of steps if the replicas step together, which is the most that any shard has."""
        return {task: max(shard.steps[task] for shard in self.shards) for task in self.shards[0].pieces}

    def epochs_done(self, progress: float) -> float:
        """Count the epochs since the start of the run, at a share of the way through this round."""
        first, last = (self.epoch - 1 + end for end in self.span)
        return first + (last - first) * progress


class EpochPlan:
    """An epoch's rounds. Together they hold every row once, unless `sizes` asks for repeats or a set length."""

    def __init__(self, chunk_rows: ChunkRows, sizes: EpochSizes, *, seed: int, epoch: int) -> None:
        self._chunk_rows = chunk_rows
        self._sizes = sizes
        self._seed = seed
        self._epoch = epoch
        self._rows = rows_per_epoch(chunk_rows, sizes)
        self._orders: dict[tuple[str, int], _RowOrder] = {}

    def rounds(self) -> list[Round]:
        """Plan the epoch's rounds, in order.

        The rows are cut into equal shards, one for each replica in a round. If a setting asks for another split, such
        as uneven batches, each round instead shares out the rows in its span of the epoch.
        """
        sizes = self._sizes
        first = (self._epoch - 1) * sizes.rounds_per_epoch + 1
        if not sizes.has_even_shards:
            return [self.round_over(first + index, index, span) for index, span in enumerate(sizes.spans())]
        cuts = {task: even_ranges(rows, sizes.shards_per_epoch) for task, rows in self._rows.items()}
        shards = []
        for index in range(sizes.shards_per_epoch):
            shards.append(self._shard(index, {task: ranges[index] for task, ranges in cuts.items()}))
        rounds = []
        for index, span in enumerate(sizes.spans()):
            own = shards[index * sizes.replicas : (index + 1) * sizes.replicas]
            rounds.append(Round(first + index, self._epoch, tuple(own), span))
        return rounds

    def round_over(self, number: int, index: int, span: tuple[float, float]) -> Round:
        """Plan the round that covers a `span` of the epoch, given as the shares at which it starts and ends.

        `number` counts the rounds of the run from 1, and `index` those of the epoch from 0.
        """
        ranges = {task: self._ranges(rows, span) for task, rows in self._rows.items()}
        shards = (
            self._shard(index * self._sizes.replicas + replica, {task: ranges[task][replica] for task in ranges})
            for replica in range(self._sizes.replicas)
        )
        return Round(number, self._epoch, tuple(shards), span)

    def round_at(self, number: int, index: int, span: tuple[float, float]) -> Round:
        """Rebuild the plan of a round that was trained before, from its number, index in the epoch and span.

        With even shards it is one of the epoch's planned rounds. Otherwise its length may have been tuned at run time,
        so it is planned from its `span`: the shares of the epoch at which it starts and ends.
        """
        return self.rounds()[index] if self._sizes.has_even_shards else self.round_over(number, index, span)

    def steps_before(self, round_: Round) -> tuple[int, int]:
        """Return a replica's steps in this epoch before the round, and its steps in the whole epoch.

        A round whose length was tuned at run time is not among the planned ones, so its start is interpolated.
        """
        rounds = self.rounds()
        starts = [*(each.span[0] for each in rounds), 1]
        steps_per_round = [sum(each.common_steps.values()) for each in rounds]
        steps_at_starts = list(accumulate(steps_per_round, initial=0))
        return round(np.interp(round_.span[0], starts, steps_at_starts)), steps_at_starts[-1]

    def _ranges(self, rows: int, span: tuple[float, float]) -> list[range]:
        """Split the rows that fall in a span of the epoch among the replicas, in proportion to their batch sizes.

        `rows` is a task's count for the whole epoch. With `replicate`, each replica has a range in an order of its own.
        """
        batches = self._sizes.batch_sizes
        epochs_before = self._epoch - 1 if self._sizes.epoch_size else 0
        first, last = (epochs_before + end for end in span)
        if self._sizes.replicate:
            shares = [rows * size / sum(batches) for size in batches]
            return [range(round(share * first), round(share * last)) for share in shares]
        start = round(rows * first)
        length = round(rows * last) - start
        cuts = [start + round(length * taken / sum(batches)) for taken in accumulate(batches, initial=0)]
        return [range(*ends) for ends in pairwise(cuts)]

    def _shard(self, index: int, ranges: Mapping[str, range]) -> Shard:
        """Build the epoch's shard of this index, from the range of each task's shuffled rows that it takes."""
        replica = index % self._sizes.replicas
        pieces = {task: tuple(self._order(task, replica).pieces(rows)) for task, rows in ranges.items()}
        seed = derive_seed(self._seed, "shard", self._epoch, index)
        return Shard(index + 1, seed, pieces, self._sizes.batch_sizes[replica])

    def _order(self, task: str, replica: int) -> "_RowOrder":
        """Return the order of a task's rows. With `replicate`, each replica has its own."""
        owner = replica if self._sizes.replicate else 0
        if (task, owner) not in self._orders:
            # Epochs of a set length share one order, so that each goes on where the last one stopped.
            epoch = 1 if self._sizes.epoch_size else self._epoch
            position = [epoch, list(self._chunk_rows).index(task)]
            if owner:
                position.append(owner)
            self._orders[task, owner] = _RowOrder(self._chunk_rows[task], derive_seed(self._seed, "rows", *position))
        return self._orders[task, owner]


class _RowOrder:
    """A task's rows without end: its chunks in a seeded order, which is drawn anew for each lap."""

    def __init__(self, chunks: Sequence[int], seed: int) -> None:
        """Keep each chunk's number of rows. `_laps` caches the shuffled order of the chunks for each pass over them."""
        self._chunks = chunks
        self._seed = seed
        self._rows = sum(chunks)
        self._laps: dict[int, tuple[list[int], list[int]]] = {}

    def pieces(self, rows: range) -> Iterator[Piece]:
        """Yield the pieces of chunks that make up this range of the order."""
        position = rows.start
        while position < rows.stop:
            lap, offset = divmod(position, self._rows)
            order, starts = self._lap(lap)
            place = bisect_right(starts, offset) - 1
            chunk = order[place]
            start = offset - starts[place]
            stop = min(self._chunks[chunk], start + rows.stop - position)
            yield Piece(chunk, start, stop, derive_seed(self._seed + lap, "within", chunk))
            position += stop - start

    def _lap(self, lap: int) -> tuple[list[int], list[int]]:
        """Return the shuffled order of the chunks in this pass over the rows, and the row at which each starts."""
        if lap not in self._laps:
            order = sorted(range(len(self._chunks)), key=lambda chunk: derive_seed(self._seed + lap, "order", chunk))
            self._laps[lap] = order, list(accumulate((self._chunks[chunk] for chunk in order), initial=0))
        return self._laps[lap]


def step_order(steps: Mapping[str, int]) -> list[tuple[float, str]]:
    """Spread each task's steps evenly. Each is given as (how far through the shard its middle lies, task)."""
    return sorted(((step + 0.5) / count, task) for task, count in steps.items() for step in range(count))


def batch_sizes(rows: int, batch_size: int) -> list[int]:
    """List the size of each step over `rows` rows.

    A remainder under half a batch is evened out with the batch before it, since a whole step on a
    few rows is mostly noise.
    """
    full, rest = divmod(rows, batch_size)
    if full and 0 < rest < batch_size / 2:
        return [batch_size] * (full - 1) + [len(half) for half in even_ranges(batch_size + rest, 2)]
    sizes = [batch_size] * full
    if rest:
        sizes.append(rest)
    return sizes
