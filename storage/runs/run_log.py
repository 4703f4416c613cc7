"""A run's log: numbered entries that are never replaced. Adding one is the only way to change a run."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter

from shardfit.core.errors import DamageError
from shardfit.core.records import Record
from shardfit.learning.metrics.optimism import HalfScores
from shardfit.learning.metrics.tallies import Metrics, Tuning
from shardfit.storage.fs.blocks import Block
from shardfit.storage.fs.numbered_log import Claim, Dated, NumberedLog
from shardfit.storage.fs.store import Store


class Checkpoint(Record):
    """The blocks that hold all of training's state. A state is None until something has stepped it."""

    weights: tuple[Block, ...]
    outer_states: tuple[Block | None, ...]
    replica_states: tuple[Block | None, ...]
    # What a replica keeps beside its optimizer: its own weights with elastic, or what compression rounded away.
    private_states: tuple[Block | None, ...]
    # What a user's module changed outside the flat vector, such as an EMA or a counter. It is the first replica's.
    module_state: Block | None = None

    def blocks(self) -> Iterator[Block]:
        states = (*self.outer_states, *self.replica_states, *self.private_states, self.module_state)
        return filter(None, (*self.weights, *states))


class Start(Dated):
    """The first entry: what the run is, and its starting weights."""

    kind: Literal["start"] = "start"
    identity: dict[str, Any]
    # The settings, if any, that keep the run from repeating.
    depends_on_timing: tuple[str, ...]
    # The length of the flat vector.
    size: int
    # Frozen tensors, which are written once for the whole run.
    constants: Block | None
    checkpoint: Checkpoint

    def blocks(self) -> Iterator[Block]:
        return filter(None, (*self.checkpoint.blocks(), self.constants))


class Stint(Record):
    """When a worker stepped through a shard, in seconds of Unix time by its own clock."""

    worker: str
    began: float
    seconds: float


class Manifest(Dated):
    """One committed round."""

    kind: Literal["round"] = "round"
    round: int
    epoch: int
    # The part of the epoch that it covers, and the numbers of the shards that it took in.
    span: tuple[float, float]
    shards: tuple[int, ...]
    checkpoint: Checkpoint
    examples: dict[str, int]
    # The rows of stragglers.
    dropped: dict[str, int] = Field(default_factory=dict)
    # With async, the rounds since its shard started. With allreduce, how the workers were linked.
    staleness: int = 0
    route: str | None = None
    loss: float
    seconds: float
    # The time that the busiest worker spent in steps, and each shard's time for one.
    stepping_seconds: float
    seconds_per_step: tuple[float, ...]
    environments: tuple[str, ...]
    stints: tuple[Stint, ...] = ()

    def blocks(self) -> Iterator[Block]:
        return self.checkpoint.blocks()


class EpochEnd(Dated):
    """An epoch's scores. `score` is None where no task has dev rows."""

    kind: Literal["epoch"] = "epoch"
    epoch: int
    loss: float
    rows_per_second: float
    score: float | None
    task_scores: dict[str, float]
    dev: dict[str, Metrics]
    halves: tuple[HalfScores, ...] = ()
    # What was chosen on the dev rows. The scores are under it.
    tunings: dict[str, Tuning] = Field(default_factory=dict)
    # What it counts for against max_minutes: its training and scoring, and as much again if a refit will repeat it.
    seconds: float = 0.0


class SavedModel(Dated):
    """An epoch that was saved as a model, and its test metrics."""

    kind: Literal["model"] = "model"
    epoch: int
    weights_sha256: str
    test: dict[str, Metrics]


class Discard(Dated):
    """A trial that lost gave up its blocks. Its scores stand, but to go on it must start again."""

    kind: Literal["discard"] = "discard"


class Rewind(Dated):
    """After damage: of the entries before this one, only those numbered below `to` still count."""

    kind: Literal["rewind"] = "rewind"
    to: int
    reason: str


Entry = Start | Manifest | EpochEnd | SavedModel | Discard
RunLog = NumberedLog[Entry | Rewind]
_ENTRY: TypeAdapter[Any] = TypeAdapter(Annotated[Entry | Rewind | Claim, Field(discriminator="kind")])


def open_log(run: Store) -> RunLog:
    return NumberedLog(run / "log", _ENTRY, bears_damage=True)


def standing_entries(log: RunLog) -> tuple[dict[int, Entry], tuple[int, DamageError] | None]:
    """The entries that count, by number, and the damaged one at which they end if no rewind has passed it."""
    standing: dict[int, Entry] = {}
    broken = None
    for number, entry in enumerate(log.entries):
        if isinstance(entry, Rewind) and (broken is None or entry.to <= broken[0]):
            standing, broken = {each: standing[each] for each in standing if each < entry.to}, None
        elif isinstance(entry, DamageError):
            broken = broken or (number, entry)
        elif broken is None and isinstance(entry, Entry):
            standing[number] = entry
    return standing, broken
