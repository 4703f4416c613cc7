"""A run in the store: its identity, its state as the log tells it, and pruning."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from shardfit.configs.schema import Config
from shardfit.core.errors import DamageError, InputError, LeaseError
from shardfit.core.locations import redacted
from shardfit.learning.metrics.evaluation import Evaluation
from shardfit.learning.metrics.stopping import Verdict, judge
from shardfit.storage.fs.blocks import block_label, is_intact
from shardfit.storage.fs.json_records import digest, pack_record
from shardfit.storage.fs.lease import Lease
from shardfit.storage.fs.store import Store
from shardfit.storage.runs.run_history import RunHistory
from shardfit.storage.runs.run_log import (
    MOST_PATCHES,
    Entry,
    EpochEnd,
    Rewind,
    RoundEnd,
    RunCheckpoint,
    Start,
    standing_entries,
)

_KEPT_ROUNDS = 2
# Far enough back to pass a checkpoint's patches, and the blocks that they come on top of.
_FURTHEST_FALLBACK = MOST_PATCHES + 2


class Run(RunHistory):
    """A run that this process trains. It reads the log once, and then follows its own commits."""

    def __init__(self, config: Config, identity: dict[str, Any]) -> None:
        """Open the run's folder, which is named by a hash of `identity`: all that decides its weights."""
        super().__init__(Store(config.store) / config.name / "runs" / digest(identity))
        self.identity = identity
        # Those that must hold too for a commit, as the registry's does in a retrain.
        self.outer_leases: list[Lease] = []
        self._training = config.training
        self._staleness = config.parallel.staleness

    @property
    def replayed_stops(self) -> list[float]:
        """Where in its epoch each round ended in the run that `parallel.replay` names.

        That setting names an earlier run whose round lengths were tuned, so that this one repeats them. Without it the
        list is empty.
        """
        return list(self.identity.get("replay", ()))

    @property
    def verdict(self) -> Verdict:
        """The best epoch so far, and whether training is finished."""
        return self._judge(self.epochs)

    @property
    def checkpoint(self) -> RunCheckpoint:
        """The last committed checkpoint."""
        return next(entry for entry in reversed(self._entries) if isinstance(entry, Start | RoundEnd)).checkpoint

    @property
    def rounds_done(self) -> int:
        """The number of the last committed round, or 0 before the first."""
        return max((end.round for end in self.round_ends), default=0)

    def round_ends_of(self, epoch: int) -> list[RoundEnd]:
        """List the committed rounds of one epoch."""
        return [end for end in self.round_ends if end.epoch == epoch]

    def checkpoint_of(self, epoch: int) -> RunCheckpoint:
        """Return the checkpoint at the end of an epoch."""
        return self.round_ends_of(epoch)[-1].checkpoint

    @property
    def outran_its_limits(self) -> bool:
        """Whether the run has lost the weights of the epoch that today's limits would save.

        The limits are max_epochs, patience and max_minutes. If the run once went on under wider ones and found a better
        epoch, the earlier one's weights were pruned, unless it was saved. A discarded run starts again anyway.
        """
        wanted = self.verdict.best_epoch
        return wanted != self._best_epoch and self.saved_model_of(wanted) is None and not self.is_discarded

    @property
    def damage(self) -> DamageError | None:
        """What is wrong with an entry of the log, until a rewind has passed it."""
        broken = standing_entries(self._log).broken
        return broken.error if broken else None

    def commit(self, entry: Entry) -> None:
        """Add an entry to the log, and delete the blocks that are no longer needed."""
        self._append(entry)
        self._prune()

    def rewind(self, damage: DamageError) -> None:
        """Log a rewind to the newest checkpoint before the damage whose blocks are all intact.

        Do nothing unless the damage is to the log, or to a block that it names.
        """
        records = {number: entry for number, entry in self._numbered.items() if isinstance(entry, Start | RoundEnd)}
        damaged = [
            number for number, entry in records.items() if any(block.name == damage.name for block in entry.blocks())
        ]
        if broken := standing_entries(self._log).broken:
            damaged.append(broken.number)
        if not damaged:
            return
        to = min(damaged)
        present = set(self.blocks.names())
        for number in sorted((each for each in records if each < to), reverse=True):
            blocks = list(records[number].blocks())
            if all(each.name in present for each in blocks) and all(is_intact(self.blocks, each) for each in blocks):
                break
            to = number
        self._append(Rewind(to=to, reason=damage.finding))

    @property
    def may_end_with_next_epoch(self) -> bool:
        """Whether training would stop if the next epoch scored worse than all before it."""
        return judge([*(epoch.score for epoch in self.epochs), -math.inf], self._training).finished

    def end_epoch(self, end: EpochEnd, findings: Evaluation) -> None:
        """Commit an epoch's scores, and store its `findings` on the dev rows if it is the best so far."""
        if self._judge([*self.epochs, end]).best_epoch == end.epoch:
            self.folder.write(self._evaluation_name(end.epoch), pack_record(findings))
        self.commit(end)

    def restart_if_discarded(self) -> None:
        """Rewind a run to its start if its checkpoints were discarded."""
        if self.is_discarded:
            # A kill may have cut the deletions short.
            self.discard()
            self._append(Rewind(to=0, reason="Its checkpoints were discarded."))

    def _judge(self, epochs: list[EpochEnd]) -> Verdict:
        """Pick the best of these epochs, and decide whether training is finished.

        A refit, which trains again on all rows up to the epoch chosen before, ignores max_minutes. It must reach that
        epoch, and the run before it has left the time for that.
        """
        seconds = [] if "refit_of" in self.identity else [epoch.seconds for epoch in epochs]
        return judge([epoch.score for epoch in epochs], self._training, seconds)

    @property
    def _best_epoch(self) -> int:
        """The best of all epochs in the log, whatever the limits are now."""
        unlimited = self._training.model_copy(update={"max_epochs": math.inf, "patience": math.inf})
        return judge([epoch.score for epoch in self.epochs], unlimited).best_epoch

    def _append(self, entry: Entry | Rewind) -> None:
        """Add an entry to the log, or raise LeaseError if another process has taken over the run."""
        self._check_leases()
        if not self._log.append(entry):
            self.lease.confirm()
            raise LeaseError(f"Another process wrote to {self.folder / 'log'} without its lease. Run again.")

    def _check_leases(self) -> None:
        """Raise LeaseError if this process has lost its lease on the run, or on what the run is part of."""
        for lease in (self.lease, *self.outer_leases):
            lease.check()

    def _prune(self) -> None:
        """Delete the blocks of committed rounds that are no longer needed, leftovers of a crash included.

        The newest checkpoints stay, with an older one to fall back on, the best epoch's weights and the frozen tensors.
        Once the model is saved, the last checkpoint is enough to go on from. Block names start with their round, so
        those of rounds still under way sort after `first_open`.
        """
        round_ends = self.round_ends
        if not round_ends:
            return
        # Within an epoch of async, shards are still under way from the weights of earlier rounds.
        lag = self._staleness if isinstance(self._entries[-1], RoundEnd) else 0
        checkpoints = [self.start.checkpoint, *(each.checkpoint for each in round_ends)]
        kept = [*checkpoints[-_KEPT_ROUNDS - lag :], *_fallback_among(checkpoints)]
        if self.is_saved:
            # Only wider limits make it go on. If its last checkpoint is damaged then, it trains again from the start.
            kept = checkpoints[-1:]
        needed = {block.name for checkpoint in kept for block in checkpoint.blocks()}
        if best := self._best_epoch:
            needed |= {block.name for block in self.checkpoint_of(best).model_blocks()}
        if self.start.constants:
            needed.add(self.start.constants.name)
        first_open = block_label(max(round_ends[-1].round + 1 - lag, 0), "")
        spare = [name for name in self.blocks.names() if name < first_open and name not in needed]
        self._check_leases()
        self.blocks.delete(spare)


def _fallback_among(checkpoints: Sequence[RunCheckpoint]) -> list[RunCheckpoint]:
    """List the newest checkpoint that shares no block with the last, if it is recent, to rewind to after damage.

    A replica's state is read only after its worker is lost, so damage to it shows late.
    """
    last = {block.name for block in checkpoints[-1].blocks()}
    for checkpoint in reversed(checkpoints[-_FURTHEST_FALLBACK:]):
        if last.isdisjoint(block.name for block in checkpoint.blocks()):
            return [checkpoint]
    return []


def open_run(config: Config, prepared: Mapping[str, str], model: Mapping[str, Any], refit_of: str | None = None) -> Run:
    """Open the run that this config and the fingerprints of its prepared data name, however far it has got.

    The limits `patience`, `max_minutes` and `max_epochs` are no part of its identity, so that raising them goes on with
    the same run. But `max_epochs` is, if the learning rate depends on it, through the schedule or a module's own rate
    (`has_rate`). Limits that were lowered, so that their best epoch has already been deleted, name a run of their own.
    Keys at their defaults are left out too, so that a release which adds a key still finds the runs of the one before.
    """
    ends_at_max_epochs = config.training.schedule.ends_at_max_epochs or model.get("has_rate")
    limits = {"patience", "max_minutes"}
    if not ends_at_max_epochs:
        limits.add("max_epochs")
    identity: dict[str, Any] = {
        "tasks": {name: [prepared[name], task.weight] for name, task in config.tasks.items()},
        "training": config.training.model_dump(mode="json", exclude=limits, exclude_defaults=True),
        "model": dict(model),
        "seed": config.seed,
        "parallel": config.parallel.model_dump(mode="json", exclude={"replay"}, exclude_defaults=True),
    }
    if config.parallel.replay:
        identity["replay"] = _stops_of(config, config.parallel.replay)
    if refit_of:
        identity["refit_of"] = refit_of
    run = Run(config, identity)
    if run.outran_its_limits:
        unset = None if config.training.max_minutes else {"max_minutes"}
        return Run(config, identity | {"training": config.training.model_dump(mode="json", exclude=unset)})
    return run


def _stops_of(config: Config, run: str) -> list[float]:
    """Read where each round ended in the run that parallel.replay names."""
    folder = Store(run) if "/" in run else Store(config.store) / config.name / "runs" / run
    history = RunHistory(folder)
    stops = [end.span[1] for end in history.round_ends]
    if not (stops and history.start.identity["parallel"].get("sync_fraction") == "auto"):
        raise InputError(
            f"parallel.replay is {redacted(run)!r}, but {folder} holds no rounds that were tuned by sync_fraction: "
            "auto. Give the name that train printed for such a run, or its folder."
        )
    return stops
