"""A run's log: numbered entries that are never replaced. Adding one is the only way to change a run."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, TypeAdapter

from shardfit.core.errors import DamageError
from shardfit.core.records import Record
from shardfit.learning.metrics.optimism import HalfScores
from shardfit.learning.metrics.tallies import Metrics, Tuning
from shardfit.storage.fs.blocks import Block
from shardfit.storage.fs.json_records import digest
from shardfit.storage.fs.numbered_log import Claim, Dated, NumberedLog
from shardfit.storage.fs.store import Store

MOST_PATCHES = 60
"""The most patches in one checkpoint, since each entry of the log lists them all."""


class PastRound(Record):
    """A round whose steps the stored states of some replicas lack, with all that it takes to train it again."""

    round: int
    epoch: int
    # Its place among the rounds of its epoch.
    index: int
    span: tuple[float, float]
    weights: tuple[Block, ...]
    module_state: Block | None
    # Those replicas, each with a hash of its gradient, by which its worker knows the state that it kept.
    marks: dict[int, str]


class StateAddress(Record):
    """Where a replica's state is: load its blocks, and then train its shards of the `replays` again."""

    optimizer: Block | None = None
    private: Block | None = None
    replays: tuple[PastRound, ...] = ()

    def after(self, past: PastRound) -> "StateAddress":
        """Return the address of this state after one more round that was not stored."""
        return self.model_copy(update={"replays": (*self.replays, past)})

    def key(self, replica: int) -> str:
        """Hash the address, so that a worker can tell whether the state that it kept is this one.

        It covers the stored blocks, and each round to train again after them, with this replica's mark: the hash of its
        gradient in that round.
        """
        blocks = [block.sha256 if block else None for block in (self.optimizer, self.private)]
        return digest([blocks, [[past.round, past.marks[replica]] for past in self.replays]])


class Change(Record):
    """With topk, the few values in which a partition of the weights differs from its `base`, a round before."""

    base: Block
    block: Block


class Patch(Record):
    """What a round of allreduce changed: of a sparse table only the rows, and every other tensor whole."""

    weights: Block
    # For each replica.
    states: tuple[Block, ...]
    # The share of all weights that the round stepped.
    share: float


class RunCheckpoint(Record):
    """The blocks from which all of training's state follows. A state is None until it is first written."""

    weights: tuple[Block, ...]
    outer_states: tuple[Block | None, ...]
    replica_states: tuple[Block | None, ...]
    # What a replica keeps beside its optimizer: its own weights with elastic, or what compression left out.
    private_states: tuple[Block | None, ...]
    # What a user's module changed outside the flat vector, such as an EMA or a counter. It is the first replica's.
    module_state: Block | None = None
    replays: tuple[PastRound, ...] = ()
    changes: tuple[Change, ...] = ()
    # They come on top of the weights and the replicas' states, in order. An epoch's last checkpoint has none.
    patches: tuple[Patch, ...] = ()

    def state_of(self, replica: int) -> StateAddress:
        """Return the address of one replica's state: its stored blocks, and the rounds to train again after them.

        `replays` are the rounds after which some states were not stored. Each has `marks`, the gradient hashes of those
        replicas, of which only this replica's is kept. The private state is what it holds beside its optimizer.
        """
        own = (past for past in self.replays if replica in past.marks)
        return StateAddress(
            optimizer=self.replica_states[replica],
            private=self.private_states[replica],
            replays=tuple(past.model_copy(update={"marks": {replica: past.marks[replica]}}) for past in own),
        )

    def with_states(self, changed: Mapping[int, StateAddress]) -> "RunCheckpoint":
        """Return a copy in which the `changed` replicas have new states.

        A state's `replays` are the rounds that must be trained again to rebuild it. Each such round is listed once,
        with the `marks` of all its replicas, which are the hashes of their gradients.
        """
        states = [changed.get(replica) or self.state_of(replica) for replica in range(len(self.replica_states))]
        replays: dict[int, PastRound] = {}
        for state in states:
            for past in state.replays:
                marks = replays.get(past.round, past).marks | past.marks
                replays[past.round] = past.model_copy(update={"marks": marks})
        return self.model_copy(
            update={
                "replica_states": tuple(state.optimizer for state in states),
                "private_states": tuple(state.private for state in states),
                "replays": tuple(replays[number] for number in sorted(replays)),
            }
        )

    def model_blocks(self) -> Iterator[Block]:
        """Yield the blocks that are enough to score and save the model, but not to go on training."""
        return filter(None, (*self.weights, self.module_state))

    def blocks(self) -> Iterator[Block]:
        """Yield every block that the checkpoint names."""
        earlier = (block for past in self.replays for block in (*past.weights, past.module_state))
        states = (*self.outer_states, *self.replica_states, *self.private_states)
        changes = (each.block for each in self.changes)
        patches = (block for patch in self.patches for block in (patch.weights, *patch.states))
        return filter(None, (*self.model_blocks(), *states, *earlier, *changes, *patches))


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
    checkpoint: RunCheckpoint

    def blocks(self) -> Iterator[Block]:
        """Yield every block that the entry names."""
        return filter(None, (*self.checkpoint.blocks(), self.constants))


class Stint(Record):
    """When a worker stepped through a shard, in seconds of Unix time by its own clock."""

    worker: str
    began: float
    seconds: float


class RoundEnd(Dated):
    """One committed round."""

    kind: Literal["round"] = "round"
    round: int
    epoch: int
    # The part of the epoch that it covers, and the numbers of the shards that it took in.
    span: tuple[float, float]
    shards: tuple[int, ...]
    checkpoint: RunCheckpoint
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
    """The entry by which a losing trial gives up its blocks. Its scores stand, but to go on it must start again."""

    kind: Literal["discard"] = "discard"


class Rewind(Dated):
    """The entry that follows damage. Of the entries before it, only those numbered below `to` still count."""

    kind: Literal["rewind"] = "rewind"
    to: int
    reason: str


Entry = Start | RoundEnd | EpochEnd | SavedModel | Discard
RunLog = NumberedLog[Entry | Rewind]
_ENTRY: TypeAdapter[Any] = TypeAdapter(Annotated[Entry | Rewind | Claim, Field(discriminator="kind")])


class BrokenEntry(NamedTuple):
    """An entry that cannot be read."""

    number: int
    error: DamageError


class StandingEntries(NamedTuple):
    """The entries that count, by number, and the broken one at which they end, if any."""

    entries: dict[int, Entry]
    broken: BrokenEntry | None


def open_log(run: Store) -> RunLog:
    """Open a run's log. A damaged entry does not raise, since a rewind can pass it."""
    return NumberedLog(run / "log", _ENTRY, tolerates_damage=True)


def standing_entries(log: RunLog) -> StandingEntries:
    """Return the log's entries that still count, by number, and the first damaged one that is not yet undone.

    A rewind drops the entries from its `to` on. Those after a damaged entry are ignored, until a rewind goes back to it
    or further.
    """
    standing: dict[int, Entry] = {}
    broken: BrokenEntry | None = None
    for number, entry in enumerate(log.entries):
        if isinstance(entry, Rewind) and (broken is None or entry.to <= broken.number):
            standing = {each: standing[each] for each in standing if each < entry.to}
            broken = None
        elif broken is None and isinstance(entry, DamageError):
            broken = BrokenEntry(number, entry)
        elif broken is None and isinstance(entry, Entry):
            standing[number] = entry
    return StandingEntries(standing, broken)
