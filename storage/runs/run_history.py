"""A run's folder as any reader sees it, with no config at hand."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime

from pydantic import TypeAdapter

from shardfit.core.errors import DamageError, LeaseError
from shardfit.core.records import Record
from shardfit.learning.metrics.evaluation import Evaluation, TaskEvaluation
from shardfit.learning.metrics.optimism import Optimism, optimism_of
from shardfit.storage.fs.json_records import pack_record, read_record
from shardfit.storage.fs.lease import Lease
from shardfit.storage.fs.store import Store
from shardfit.storage.models.model_folder import holds_model
from shardfit.storage.runs.run_log import (
    Discard,
    Entry,
    EpochEnd,
    RoundEnd,
    SavedModel,
    Start,
    open_log,
    standing_entries,
)
from shardfit.storage.runs.run_order import places_of_runs

REPORT = "report.html"
_KEPT = "kept"
_ROW_NAMES = "rows.json"


class _RowNames(Record):
    tasks: dict[str, str]


class RunHistory:
    """A run as its log tells it. Reading one needs no config."""

    def __init__(self, folder: Store) -> None:
        self.folder = folder
        self.name = folder.url.rpartition("/")[2]
        self.home = Store(folder.url.rsplit("/", 2)[0])
        self.blocks = folder / "blocks"
        self._log = open_log(folder)
        self.lease = Lease(self._log, self.home, self.name, f"run {self.name}")
        self._standing: dict[int, Entry] = {}
        self._changes = 0

    @property
    def _numbered(self) -> dict[int, Entry]:
        """The entries that no rewind has undone, by number."""
        if self._changes != self._log.changes:
            self._standing = standing_entries(self._log).entries
            self._changes = self._log.changes
        return self._standing

    @property
    def _entries(self) -> list[Entry]:
        """The log's entries that no rewind has undone, in order."""
        return list(self._numbered.values())

    @property
    def started(self) -> bool:
        return bool(self._entries)

    @property
    def start(self) -> Start:
        """The log's first entry, with the run's identity and its starting weights."""
        return next(entry for entry in self._entries if isinstance(entry, Start))

    @property
    def prepared(self) -> dict[str, str]:
        """The fingerprint of each task's prepared data."""
        return {task: fingerprint for task, (fingerprint, _) in self.start.identity["tasks"].items()}

    @property
    def round_ends(self) -> list[RoundEnd]:
        """The committed rounds, in order."""
        return [entry for entry in self._entries if isinstance(entry, RoundEnd)]

    @property
    def epochs(self) -> list[EpochEnd]:
        """The entries of the epochs that have been scored, in order."""
        return [entry for entry in self._entries if isinstance(entry, EpochEnd)]

    @property
    def saved_models(self) -> list[SavedModel]:
        return [entry for entry in self._entries if isinstance(entry, SavedModel)]

    @property
    def is_saved(self) -> bool:
        """Whether it has a model, and has not gone on training since."""
        return isinstance(self._entries[-1], SavedModel)

    @property
    def is_discarded(self) -> bool:
        """Whether it gave up its checkpoints, and has not started again since."""
        return any(isinstance(entry, Discard) for entry in self._entries[-1:])

    @property
    def chosen_epoch(self) -> int:
        """The epoch that it saved. While it trains, that is the best so far, and 0 before the first.

        Without dev rows the epochs have no score, and the latest counts as the best.
        """
        if self.is_saved:
            return self.saved_models[-1].epoch
        ranked = sorted(self.epochs, key=lambda end: end.epoch if end.score is None else end.score, reverse=True)
        return ranked[0].epoch if ranked else 0

    @property
    def last_commit(self) -> datetime:
        """The time of the run's newest entry."""
        return self._entries[-1].at

    @property
    def refit_of(self) -> str | None:
        """The run whose best epoch this one trained for again, on all rows."""
        return self.start.identity.get("refit_of")

    def sibling(self, name: str) -> "RunHistory":
        """Open another run of the same model."""
        return self if name == self.name else RunHistory(self.home / "runs" / name)

    def optimism(self, epochs: int, best_epoch: int) -> Optimism:
        """Estimate how much picking the best of the first `epochs` flatters its dev score.

        It is measured from each epoch's scores on two `halves` of the dev rows: one half picks, and the other scores.
        """
        directions = self.start.identity["training"].get("directions")
        return optimism_of([end.halves for end in self.epochs[:epochs]], best_epoch, directions)

    def keep(self) -> None:
        """Mark the run so that retention leaves it alone, even if retrain began it."""
        if not is_kept(self.folder):
            self.folder.write(_KEPT, b"This run was used by train.")

    def row_names(self) -> dict[str, str]:
        """Read, for each task, the name of the stored set of rows that the run's data was prepared from.

        The result is empty if they were never noted, or the file is damaged.
        """
        with suppress(FileNotFoundError, DamageError):
            return read_record(self.folder, _ROW_NAMES, TypeAdapter(_RowNames)).tasks
        return {}

    def note_rows(self, names: Mapping[str, str]) -> None:
        """Record which stored set of rows each task's data was prepared from, so that retention keeps them."""
        if names != self.row_names():
            self.folder.write(_ROW_NAMES, pack_record(_RowNames(tasks=names)))

    def model_folder(self, epoch: int) -> Store:
        return self.folder / "models" / f"epoch-{epoch:04d}"

    @property
    def champion_folder(self) -> Store:
        """The folder for what the report needs to know of the champion, which retention may remove."""
        return self.folder / "champion"

    def saved_model_of(self, epoch: int) -> SavedModel | None:
        """Return the entry of this epoch's model, or None if that model is not there."""
        found = [saved for saved in self.saved_models if saved.epoch == epoch]
        return found[-1] if found and holds_model(self.model_folder(epoch)) else None

    def evaluation_of(self, epoch: int) -> dict[str, TaskEvaluation]:
        """Read how an epoch did on dev. That is kept only for an epoch that was the best so far."""
        name = self._evaluation_name(epoch)
        return read_record(self.folder, name, TypeAdapter(Evaluation)).tasks if self.folder.exists(name) else {}

    def sweep(self) -> None:
        """Delete what a crash left: blocks that no entry names, and half-written files. The caller holds the lease."""
        records = (entry for entry in self._log.entries if isinstance(entry, Start | RoundEnd))
        named = {block.name for entry in records for block in entry.blocks()}
        spare = [f"blocks/{name}" for name in self.blocks.names() if name not in named] + self.folder.drafts()
        # After the listing, so that nothing in it can be a later holder's.
        self.lease.confirm()
        self.folder.delete(spare)

    def discard(self) -> None:
        """Give up the checkpoints, and keep the log. The caller holds the lease."""
        if not self.is_discarded and not self._log.append(Discard()):
            raise LeaseError(f"Another process has taken run {self.name}.")
        spare = self.blocks.names()
        self.lease.confirm()
        self.blocks.delete(spare)

    def delete(self) -> None:
        """Delete the run. The log goes last, and from its end, so that readers never find a gap in it."""
        for part in ("models", "findings", "blocks"):
            (self.folder / part).delete_all()
        log = self.folder / "log"
        log.delete(reversed(log.names()))
        self.folder.delete_all()

    @staticmethod
    def _evaluation_name(epoch: int) -> str:
        """Name the file that has an epoch's findings on the dev rows."""
        return f"findings/epoch-{epoch:04d}.json"


def is_kept(run: Store) -> bool:
    """Say whether the run in this folder is marked to be left alone by retention."""
    return run.exists(_KEPT)


def runs_in(home: Store) -> list[RunHistory]:
    """Open a model's runs, with the one that was worked on last at the end."""
    runs = (RunHistory(home / "runs" / name) for name in (home / "runs").folders())
    places = places_of_runs(home)
    return sorted((run for run in runs if run.started), key=lambda run: (places.get(run.name, -1), run.last_commit))
