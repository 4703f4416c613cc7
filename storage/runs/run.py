"""A run in the store: its identity, its state as the log tells it, and pruning."""

import math
from collections.abc import Mapping, Sequence
from itertools import islice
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
    """Reads the log once, and then follows its own commits."""

    def __init__(self, config: Config, identity: dict[str, Any]) -> None:
        super().__init__(Store(config.store) / config.name / "runs" / digest(identity))
        self.identity = identity
        # Those that must hold too for a commit, as the registry's does in a retrain.
        self.outer_leases: list[Lease] = []
        self._training = config.training
        self._staleness = config.parallel.staleness

    @property
    def replayed_stops(self) -> list[float]:
        """Where in its epoch each round of `parallel.replay` ended."""
        return list(self.identity.get("replay", ()))

    @property
    def verdict(self) -> Verdict:
        return self._judge(self.epochs)

    @property
    def checkpoint(self) -> RunCheckpoint:
        return next(entry for entry in reversed(self._entries) if isinstance(entry, Start | RoundEnd)).checkpoint

    @property
    def rounds_done(self) -> int:
        return max((manifest.round for manifest in self.manifests), default=0)

    def manifests_of(self, epoch: int) -> list[RoundEnd]:
        return [manifest for manifest in self.manifests if manifest.epoch == epoch]

    def checkpoint_of(self, epoch: int) -> RunCheckpoint:
        return self.manifests_of(epoch)[-1].checkpoint

    @property
    def outran_its_limits(self) -> bool:
        """Whether, under wider limits, the run went on and pruned the epoch that these limits save."""
        wanted = self.verdict.best_epoch
        return wanted != self._best_epoch and self.saved_model_of(wanted) is None and not self.is_discarded

    @property
    def damage(self) -> DamageError | None:
        """What is wrong with an entry of the log, until a rewind has passed it."""
        broken = standing_entries(self._log)[1]
        return broken and broken[1]

    def commit(self, entry: Entry) -> None:
        self._append(entry)
        self._prune()

    def rewind(self, damage: DamageError) -> None:
        """Go back to the newest checkpoint that is whole, if the damage is to the log or to a block that it names."""
        records = {number: entry for number, entry in self._numbered.items() if isinstance(entry, Start | RoundEnd)}
        naming = [number for number, entry in records.items() if damage.name in (b.name for b in entry.blocks())]
        broken = standing_entries(self._log)[1]
        if not (naming or broken):
            return
        to = min(naming + ([broken[0]] if broken else []))
        present = set(self.blocks.names())
        for number in sorted((each for each in records if each < to), reverse=True):
            blocks = list(records[number].blocks())
            if all(each.name in present for each in blocks) and all(is_intact(self.blocks, each) for each in blocks):
                break
            to = number
        self._append(Rewind(to=to, reason=damage.finding))

    @property
    def may_end_with_next_epoch(self) -> bool:
        """Whether it would, if that epoch scored worse than all before it."""
        return judge([*(epoch.score for epoch in self.epochs), -math.inf], self._training).finished

    def end_epoch(self, end: EpochEnd, findings: Evaluation) -> None:
        if self._judge([*self.epochs, end]).best_epoch == end.epoch:
            self.folder.write(self._evaluation_name(end.epoch), pack_record(findings))
        self.commit(end)

    def restart_if_discarded(self) -> None:
        if self.is_discarded:
            # A kill may have cut the deletions short.
            self.discard()
            self._append(Rewind(to=0, reason="Its checkpoints were discarded."))

    def _judge(self, epochs: list[EpochEnd]) -> Verdict:
        # A refit must reach the epoch that was chosen, and the run before it has left the time for that.
        seconds = [] if "refit_of" in self.identity else [epoch.seconds for epoch in epochs]
        return judge([epoch.score for epoch in epochs], self._training, seconds)

    @property
    def _best_epoch(self) -> int:
        """The best of all epochs in the log, whatever the limits are now."""
        unlimited = self._training.model_copy(update={"max_epochs": math.inf, "patience": math.inf})
        return judge([epoch.score for epoch in self.epochs], unlimited).best_epoch

    def _append(self, entry: Entry | Rewind) -> None:
        self._check_leases()
        if not self._log.append(entry):
            self.lease.confirm()
            raise LeaseError(f"Another process wrote to {self.folder / 'log'} without its lease. Run again.")

    def _check_leases(self) -> None:
        for lease in (self.lease, *self.outer_leases):
            lease.check()

    def _prune(self) -> None:
        """Delete what committed rounds left and no checkpoint needs, leftovers of a crash included."""
        manifests = self.manifests
        if not manifests:
            return
        # Within an epoch of async, shards are still under way from the weights of earlier rounds.
        lag = self._staleness if isinstance(self._entries[-1], RoundEnd) else 0
        checkpoints = [self.start.checkpoint, *(each.checkpoint for each in manifests)]
        kept = [*checkpoints[-_KEPT_ROUNDS - lag :], *_fallback_among(checkpoints)]
        if self.is_saved:
            # Only wider limits make it go on. If its last checkpoint is damaged then, it trains again from the start.
            kept = checkpoints[-1:]
        needed = {block.name for checkpoint in kept for block in checkpoint.blocks()}
        if best := self._best_epoch:
            needed |= {block.name for block in self.checkpoint_of(best).model_blocks()}
        needed |= {self.start.constants.name} if self.start.constants else set()
        first_open = block_label(max(manifests[-1].round + 1 - lag, 0), "")
        spare = [name for name in self.blocks.names() if name < first_open and name not in needed]
        self._check_leases()
        self.blocks.delete(spare)


def _fallback_among(checkpoints: Sequence[RunCheckpoint]) -> list[RunCheckpoint]:
    """The newest that shares no block with the last. A state is read only after a loss, so damage shows late."""
    last = {block.name for block in checkpoints[-1].blocks()}
    recent = reversed(checkpoints[-_FURTHEST_FALLBACK:])
    return list(islice((each for each in recent if last.isdisjoint(block.name for block in each.blocks())), 1))


def open_run(config: Config, prepared: Mapping[str, str], model: Mapping[str, Any], refit_of: str | None = None) -> Run:
    """The run that this config and the fingerprints of its prepared data name, however far it has got.

    The limits are no part of its identity, so that raising them goes on with the same run. Only if
    they were lowered past what it can still save do they name a run of their own. Nor are keys at their
    defaults, so that a release which adds a key still finds the runs of the one before.
    """
    ends_at_max_epochs = config.training.schedule.ends_at_max_epochs or model.get("has_rate")
    limits = {"patience", "max_minutes"} | (set() if ends_at_max_epochs else {"max_epochs"})
    identity = {
        "tasks": {name: [prepared[name], task.weight] for name, task in config.tasks.items()},
        "training": config.training.model_dump(mode="json", exclude=limits, exclude_defaults=True),
        "model": dict(model),
        "seed": config.seed,
        "parallel": config.parallel.model_dump(mode="json", exclude={"replay"}, exclude_defaults=True),
        **({"replay": _stops_of(config, config.parallel.replay)} if config.parallel.replay else {}),
        **({"refit_of": refit_of} if refit_of else {}),
    }
    run = Run(config, identity)
    if run.outran_its_limits:
        unset = None if config.training.max_minutes else {"max_minutes"}
        return Run(config, identity | {"training": config.training.model_dump(mode="json", exclude=unset)})
    return run


def _stops_of(config: Config, run: str) -> list[float]:
    folder = Store(run) if "/" in run else Store(config.store) / config.name / "runs" / run
    history = RunHistory(folder)
    stops = [manifest.span[1] for manifest in history.manifests]
    if not (stops and history.start.identity["parallel"].get("sync_fraction") == "auto"):
        raise InputError(
            f"parallel.replay is {redacted(run)!r}, but {folder} holds no rounds that were tuned by sync_fraction: "
            "auto. Give the name that train printed for such a run, or its folder."
        )
    return stops
