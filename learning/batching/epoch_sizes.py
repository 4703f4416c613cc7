"""The sizes of batches, rounds and epochs that a config may leave open, settled from the row counts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from shardfit.configs.own_module import fewest_rounds
from shardfit.configs.schema import Config
from shardfit.configs.sync_modes import Dispatch
from shardfit.core.errors import InputError

_BATCH_SIZES = (16, 32, 64, 128, 256)
_FEWEST_STEPS_PER_EPOCH = 32
# An ensemble passes over a small table several times in an epoch, and sizes its batches for that many rows.
_MOST_PASSES = 4
_SMALL_TABLE_ROWS = 2048
_FIRST_TUNED_STEPS = 32
_MOST_TUNING_FACTOR = 2.0
_LEAST_SECONDS = 1e-9
_EXACT_DECIMALS = 6

ChunkRows = Mapping[str, Sequence[int]]
"""For each task, the number of rows in each of its chunks."""


@dataclass(frozen=True)
class EpochSizes:
    """How an epoch is cut into rounds and batches. `batch_sizes` has one for each replica."""

    batch_sizes: tuple[int, ...]
    shards_per_epoch: int
    temperature: float = 1.0
    replicate: bool = False
    sync_fraction: float | None = None
    epoch_size: int | None = None
    passes: int = 1

    @property
    def replicas(self) -> int:
        return len(self.batch_sizes)

    @property
    def batch_size(self) -> str:
        """The batch size as text: one number, or each replica's if they differ."""
        if len(set(self.batch_sizes)) == 1:
            return str(self.batch_sizes[0])
        return "+".join(map(str, self.batch_sizes))

    @property
    def rounds_per_epoch(self) -> int:
        return math.ceil(self.shards_per_epoch / self.replicas)

    @property
    def has_even_shards(self) -> bool:
        """Whether an epoch's rows can simply be cut into equal shards, since no setting asks for another split.

        Those that do are unequal batch sizes, `replicate` (each replica sees all rows), `sync_fraction` (a round covers
        a given share of the epoch) and `epoch_size` (an epoch has a given number of steps).
        """
        return len(set(self.batch_sizes)) == 1 and not (self.replicate or self.sync_fraction or self.epoch_size)

    def spans(self) -> list[tuple[float, float]]:
        """List where each round starts and ends, as shares of the epoch."""
        count = self.rounds_per_epoch
        if self.sync_fraction:
            starts = [index * self.sync_fraction for index in range(count)]
        else:
            starts = [index / count for index in range(count)]
        if self.epoch_size:
            starts = [round(start * self.epoch_size) / self.epoch_size for start in starts]
        return list(pairwise([*starts, 1.0]))


def even_ranges(size: int, count: int) -> list[range]:
    """Cut `range(size)` into `count` ranges whose lengths differ by at most one, the longer ones first."""
    length, extra = divmod(size, count)
    starts = [part * length + min(part, extra) for part in range(count + 1)]
    return [range(start, stop) for start, stop in pairwise(starts)]


def split_batch(rows: int, work_load: Sequence[float]) -> tuple[int, ...]:
    """Split a step's rows among the replicas, in proportion to their `work_load`.

    Each share rounds half up. The last one takes any shortfall, and any excess is cut off the end.
    """
    sizes: list[int] = []
    for load in work_load[:-1]:
        share = math.floor(rows * load / sum(work_load) + 0.5)
        sizes.append(min(share, rows - sum(sizes)))
    return (*sizes, rows - sum(sizes))


def rows_per_epoch(chunk_rows: ChunkRows, sizes: EpochSizes) -> dict[str, int]:
    """Count each task's rows in an epoch, over all replicas.

    A temperature above 1 repeats the rows of the smaller tasks, which brings their counts nearer to the largest.
    `epoch_size` fixes the number of steps. Otherwise an epoch makes `passes` over the rows, and with `replicate` each
    replica does.
    """
    totals = {task: sum(chunks) for task, chunks in chunk_rows.items()}
    largest = max(totals.values())
    rows = dict.fromkeys(totals, 0)
    for task, total in totals.items():
        if total:
            rows[task] = round(largest * (total / largest) ** (1 / sizes.temperature))
    passes: float = sizes.passes
    if sizes.epoch_size:
        passes = sizes.epoch_size * sum(sizes.batch_sizes) / sum(rows.values())
    elif sizes.replicate:
        passes = sizes.passes * sizes.replicas
    return {task: _round_up(count * passes) for task, count in rows.items()}


def choose_epoch_sizes(config: Config, chunk_rows: ChunkRows) -> EpochSizes:
    """Choose the batch sizes, passes and rounds that the config leaves open.

    An ensemble passes over a small table several times in an epoch, to get enough steps. A round is the training
    between two syncs of the replicas: `sync_fraction` of an epoch, which for auto starts at a fixed number of steps.
    """
    training = config.training
    parallel = config.parallel
    one_pass = EpochSizes((1,), 1, training.temperature)
    batches = _batch_sizes(config, sum(rows_per_epoch(chunk_rows, one_pass).values()))
    sizes = replace(one_pass, batch_sizes=batches, replicate=parallel.replicate, epoch_size=training.epoch_size)
    steps = sum(rows_per_epoch(chunk_rows, sizes).values()) / sum(batches)
    if config.model.members and not training.epoch_size:
        sizes = replace(sizes, passes=min(math.ceil(_FEWEST_STEPS_PER_EPOCH / steps), _MOST_PASSES))
        steps *= sizes.passes

    fraction = parallel.sync_fraction
    if fraction == "auto":
        fraction = min(_FIRST_TUNED_STEPS / steps, 1.0)
    if fraction and fraction * steps * min(batches) < 1 and fraction < 1:
        raise InputError(
            f"parallel.sync_fraction is {fraction:g}, which leaves a replica less than a row in a round. Raise it."
        )
    rounds = _round_up(1 / fraction) if fraction else _default_rounds(config, chunk_rows, steps)
    shards = parallel.shards_per_epoch or rounds * parallel.replicas
    sizes = replace(sizes, shards_per_epoch=shards, sync_fraction=fraction)
    if shards % parallel.replicas and not sizes.has_even_shards:
        raise InputError(
            f"parallel.shards_per_epoch is {shards}, but training.epoch_size and uneven batches need every replica "
            f"in every round. Make it a multiple of parallel.replicas, which is {parallel.replicas}."
        )
    return sizes


def _default_rounds(config: Config, chunk_rows: ChunkRows, steps: float) -> int:
    """Choose how many rounds an epoch has if the config does not say. Each replica takes `steps` in an epoch.

    The parallel mode gives the number. It is raised for models or sparse updates that need frequent syncs, and lowered
    if a shard would have fewer files than are streamed at once.
    """
    parallel = config.parallel
    rounds = math.ceil(parallel.mode.rounds_per_epoch(steps, parallel.replicas))
    needs_short_rounds = config.model_kind.needs_short_rounds or parallel.is_sparse
    if needs_short_rounds and parallel.mode.dispatch is Dispatch.EACH_ROUND:
        rounds = max(rounds, fewest_rounds(steps))
    window = max(task.stream_files or 0 for task in config.tasks.values())
    if window and parallel.mode.dispatch is Dispatch.EACH_STEP:
        # Items are shuffled within a shard, so each should have a whole window of files.
        files = sum(map(len, chunk_rows.values()))
        rounds = min(rounds, max(files // (window * parallel.replicas), 1))
    return rounds


def _round_up(value: float) -> int:
    """Round up, unless the value exceeds a whole number by a rounding error only."""
    return math.ceil(round(value, _EXACT_DECIMALS))


def tuned_fraction(last: float, seconds: float, stepping_seconds: float, communication_share: float) -> float:
    """Choose the next round's share of an epoch, so that syncing takes about `communication_share` of the time.

    The last round covered the share `last` and took `seconds`, of which `stepping_seconds` were training steps. The
    share at most doubles or halves.
    """
    communication = max(seconds - stepping_seconds, 0.0)
    wanted_stepping = communication * (1 - communication_share) / communication_share
    factor = wanted_stepping / max(stepping_seconds, _LEAST_SECONDS)
    factor = min(max(factor, 1 / _MOST_TUNING_FACTOR), _MOST_TUNING_FACTOR)
    return min(last * factor, 1.0)


def _batch_sizes(config: Config, rows: int) -> tuple[int, ...]:
    """Choose each replica's batch size. The default is the largest that leaves an epoch enough steps."""
    training = config.training
    parallel = config.parallel
    if config.model.members:
        rows = max(rows, min(rows * _MOST_PASSES, _SMALL_TABLE_ROWS))
    fitting = [size for size in _BATCH_SIZES if rows / size >= _FEWEST_STEPS_PER_EPOCH]
    each = training.batch_size or max(fitting, default=_BATCH_SIZES[0])
    total = training.total_batch_size or each * parallel.replicas
    sizes = split_batch(total, parallel.work_load or (1,) * parallel.replicas)
    if not min(sizes):
        raise InputError(
            f"A step of {total} rows splits into {list(sizes)}, which leaves a replica with none. Raise the batch "
            "size, even out parallel.work_load, or lower parallel.replicas."
        )
    if parallel.sub_models > min(sizes):
        raise InputError(
            f"parallel.sub_models is {parallel.sub_models}, but a batch has only {min(sizes)} rows to share. "
            "Lower it, or raise training.batch_size."
        )
    return sizes
