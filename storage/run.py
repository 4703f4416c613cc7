"""A run in the store: its identity, its state as the log tells it, and pruning."""

import math
from collections.abc import Mapping
from typing import Any

from shardfit.configs.errors import InputError
from shardfit.configs.locations import redacted
from shardfit.configs.schema import Config
from shardfit.learning.stopping import Verdict, judge
from shardfit.storage.blocks import block_label, digest
from shardfit.storage.model_folder import holds_model
from shardfit.storage.prepared import Prepared
from shardfit.storage.run_log import (
    Checkpoint,
    Delivery,
    Entry,
    EpochEnd,
    Manifest,
    Start,
    create_entry,
    read_entries,
)
from shardfit.storage.store import Store

_KEPT_ROUNDS = 2


class Run:
    """Reads the log once, and then follows its own commits."""

    def __init__(self, config: Config, identity: dict[str, Any]) -> None:
        self.identity = identity
        self.name = digest(identity)
        self.folder = Store(config.store) / config.name / "runs" / self.name
        self.blocks = self.folder / "blocks"
        self._training, self._staleness = config.training, config.parallel.staleness
        self._entries = list(read_entries(self.folder / "log"))

    @property
    def started(self) -> bool:
        return bool(self._entries)

    @property
    def start(self) -> Start:
        return next(entry for entry in self._entries if isinstance(entry, Start))

    @property
    def replayed_stops(self) -> list[float]:
        """Where in its epoch each round of `parallel.replay` ended."""
        return list(self.identity.get("replay", ()))

    @property
    def manifests(self) -> list[Manifest]:
        return [entry for entry in self._entries if isinstance(entry, Manifest)]

    @property
    def epochs(self) -> list[EpochEnd]:
        return [entry for entry in self._entries if isinstance(entry, EpochEnd)]

    @property
    def verdict(self) -> Verdict:
        return judge([epoch.score for epoch in self.epochs], self._training)

    @property
    def checkpoint(self) -> Checkpoint:
        return next(entry for entry in reversed(self._entries) if isinstance(entry, Start | Manifest)).checkpoint

    @property
    def rounds_done(self) -> int:
        return max((manifest.round for manifest in self.manifests), default=0)

    def manifests_of(self, epoch: int) -> list[Manifest]:
        return [manifest for manifest in self.manifests if manifest.epoch == epoch]

    def checkpoint_of(self, epoch: int) -> Checkpoint:
        return self.manifests_of(epoch)[-1].checkpoint

    def model_folder(self, epoch: int) -> Store:
        return self.folder / "models" / f"epoch-{epoch:04d}"

    def delivery_of(self, epoch: int) -> Delivery | None:
        """The record of this epoch's model, if that model is still there."""
        found = [entry for entry in self._entries if isinstance(entry, Delivery) and entry.epoch == epoch]
        return found[-1] if found and holds_model(self.model_folder(epoch)) else None

    @property
    def outran_its_limits(self) -> bool:
        """Whether, under wider limits, the run went on and pruned the epoch that these limits deliver."""
        wanted = self.verdict.best_epoch
        return wanted != self._best_epoch and self.delivery_of(wanted) is None

    def commit(self, entry: Entry) -> None:
        create_entry(self.folder / "log", len(self._entries), entry)
        self._entries.append(entry)
        self._prune()

    @property
    def _best_epoch(self) -> int:
        """The best of all epochs in the log, whatever the limits are now."""
        unlimited = self._training.model_copy(update={"max_epochs": math.inf, "patience": math.inf})
        return judge([epoch.score for epoch in self.epochs], unlimited).best_epoch

    def _prune(self) -> None:
        """Delete what committed rounds left and no checkpoint needs, leftovers of a crash included."""
        manifests = self.manifests
        if not manifests:
            return
        # Within an epoch of async, shards are still under way from the weights of earlier rounds.
        lag = self._staleness if isinstance(self._entries[-1], Manifest) else 0
        kept = [self.start.checkpoint, *(each.checkpoint for each in manifests)][-_KEPT_ROUNDS - lag :]
        kept += [self.checkpoint_of(best)] if (best := self._best_epoch) else []
        needed = {block.name for checkpoint in kept for block in checkpoint.blocks()}
        needed |= {self.start.constants.name} if self.start.constants else set()
        first_open = block_label(max(manifests[-1].round + 1 - lag, 0), "")
        self.blocks.delete(name for name in self.blocks.names() if name < first_open and name not in needed)


def open_run(config: Config, data: Mapping[str, Prepared], model: Mapping[str, Any]) -> Run:
    """The run that this config and data name, however far it has got.

    The limits are no part of its identity, so that raising them goes on with the same run. Only if
    they were lowered past what it can still deliver do they name a run of their own. Nor are keys at their
    defaults, so that a release which adds a key still finds the runs of the one before.
    """
    limits = {"patience"} if config.training.schedule.ends_at_max_epochs else {"patience", "max_epochs"}
    identity = {
        "tasks": {name: [data[name].fingerprint, task.weight] for name, task in config.tasks.items()},
        "training": config.training.model_dump(mode="json", exclude=limits, exclude_defaults=True),
        "model": dict(model),
        "seed": config.seed,
        "parallel": config.parallel.model_dump(mode="json", exclude={"replay"}, exclude_defaults=True),
        **({"replay": _stops_of(config, config.parallel.replay)} if config.parallel.replay else {}),
    }
    run = Run(config, identity)
    if run.outran_its_limits:
        return Run(config, identity | {"training": config.training.model_dump(mode="json")})
    return run


def _stops_of(config: Config, run: str) -> list[float]:
    folder = Store(run) if "/" in run else Store(config.store) / config.name / "runs" / run
    entries = list(read_entries(folder / "log"))
    stops = [entry.span[1] for entry in entries if isinstance(entry, Manifest)]
    if not (stops and isinstance(entries[0], Start) and entries[0].identity["parallel"].get("sync_fraction") == "auto"):
        raise InputError(
            f"parallel.replay is {redacted(run)!r}, but {folder} holds no rounds that were tuned by sync_fraction: "
            "auto. Give the name that train printed for such a run, or its folder."
        )
    return stops
