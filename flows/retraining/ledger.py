"""What a night writes to the registry: its attempt, an acceptance, and how it ended."""

import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from shardfit.configs.schema import Config
from shardfit.core.cancellation import stop_if_cancelled
from shardfit.core.errors import DamageError, InputError, ShardfitError
from shardfit.core.locations import redacted, redacted_within
from shardfit.data.datasets.prepared import Prepared, profiles_in
from shardfit.data.rows.keyed_rows import RowIndex
from shardfit.flows.runtime.progress import Notice, Status, announce
from shardfit.flows.training.recipe import Recipe
from shardfit.kinds.ancestors import Champion, starting_tasks
from shardfit.kinds.jobs import ReadJob, RowsJob
from shardfit.kinds.protocol import Challenger, Kind, Review
from shardfit.promotion.gate import Comparison, Ruling
from shardfit.storage.fs.json_records import digest
from shardfit.storage.models.model_folder import read_profiles
from shardfit.storage.registry.entries import Acceptance, Attempt, Decision, Fingerprints, Undecided
from shardfit.storage.registry.registry import Registry
from shardfit.storage.registry.versions import Version, library_versions
from shardfit.storage.runs.results import TrainResult
from shardfit.storage.runs.run import Run


@dataclass(frozen=True)
class Waivers:
    ignore_champion: bool
    accept_data: bool

    def reopen(self, earlier: Decision) -> bool:
        """Whether a rejection may have come from a test that is waived now."""
        if earlier.version or earlier.against is None or earlier.waived == "champion":
            return False
        return self.ignore_champion or (self.accept_data and not earlier.waived)


def fingerprints_of(kind: Kind) -> Fingerprints:
    """Describe what a retrain is given, without opening a file that has not changed. The champion has no part in it."""
    config = kind.config
    settings = config.model_dump(
        mode="json",
        include={"seed": True, "tasks": True, "training": True, "parallel": True, "retrain": {"warm_start"}},
        exclude={"tasks": {"__all__": {"train", "dev", "test", "depends"}}},
        exclude_defaults=True,
    )
    # A section that differs from its default only in keys that are left out must count as absent.
    settings = {section: keys for section, keys in settings.items() if keys != {}}
    gate = config.retrain.model_dump(mode="json", exclude={"warm_start", "keep"}, exclude_defaults=True)
    model = kind.describe_model()
    return Fingerprints(data=digest(kind.describe_data()), settings=digest([settings, model]), gate=digest(gate))


class Ledger:
    """Call `begin` under the registry's lease. Its `champion` is then None if there is none, or if it is ignored."""

    def __init__(self, config: Config, waivers: Waivers, *, sends_events: bool) -> None:
        self.registry = Registry(config)
        self.waivers = waivers
        self.champion: Champion | None = None
        self.is_accepted = False
        self._config = config
        self._sends_events = sends_events
        self._is_decided = False
        # What a night that ends without a decision leaves in the store, and what it has found out.
        self._facts: dict[str, Any] = {}

    def begin(self, fingerprints: Fingerprints) -> None:
        for name, task in self._config.tasks.items():
            if not (task.dev or task.dev_fraction):
                raise InputError(
                    f"tasks.{name}.dev_fraction is 0, so no rows are left to judge a challenger on. Raise it, or set "
                    f"tasks.{name}.dev."
                )
        self._fingerprints = fingerprints
        self._against = self.registry.champion_number
        self._standing = None
        if self.waivers.ignore_champion:
            # It only lends its keys, so it may as well be broken.
            with suppress(InputError, DamageError, FileNotFoundError):
                self._standing = Champion.of(self.registry, self._config)
        elif champion := Champion.of(self.registry, self._config):
            champion.require_comparable(self._config)
            self.champion = self._standing = champion
        self.is_accepted = self.registry.has_accepted(fingerprints.data)

    def rows_to_read(self, kind: Kind) -> dict[str, RowsJob]:
        starts = starting_tasks(kind.config)
        champions = self._standing.tasks if self._standing else {}
        return {
            task: ReadJob(
                kind,
                task,
                starts.get(task),
                is_nightly=True,
                champion=champions.get(task),
                is_ignored=self.waivers.ignore_champion and task in champions,
            )
            for task in kind.config.tasks
        }

    def note_rows(self, recipe: Recipe) -> None:
        """Say how tonight's rows differ from the champion's, and refuse them if none can judge a challenger."""
        indexes = {task: rows.index() for task, rows in recipe.rows.items()}
        self._facts = {
            "rows": {task: rows.name for task, rows in recipe.rows.items()},
            "prepared": [data.fingerprint for data in recipe.data().values()],
            "row_changes": {task: index.changes for task, index in indexes.items() if index.changes},
        }
        for task, index in indexes.items():
            if index.changes:
                announce(Status(f"{task}: against version {self._against}, the rows are {index.changes}"))
            elif self.champion and task in self.champion.tasks:
                announce(
                    Notice(f"{task}: the champion's rows are gone from the store, so its stored dev scores stand in.")
                )
            _require_dev_rows(f"tasks.{task}", index)
        if self.champion and self.waivers.accept_data and not self.is_accepted:
            self.registry.note(Acceptance(data=self._fingerprints.data, rows=self._facts["rows"]))
            self.is_accepted = True

    def stop_at(self, faults: Sequence[str]) -> None:
        if faults and not self.is_accepted:
            raise InputError(
                "\n  ".join([f"The data looks broken, so version {self._against} stays the champion.", *faults])
                + "\nRepair the data. If the change is meant, retrain once with --accept-data."
            )
        for fault in faults:
            announce(Notice(f"Accepted: {fault}"))

    def claim(self, run: Run, data: Mapping[str, Prepared]) -> None:
        """Log the attempt, since retention may remove what retrain began, and only that."""
        run.outer_leases.append(self.registry.lease)
        refit_of = run.identity.get("refit_of")
        self._facts["run"] = refit_of or run.name
        if not run.started and run.name not in [attempt.run for attempt in self.registry.attempts[-1:]]:
            prepared = [each.fingerprint for each in data.values()]
            self.registry.note(Attempt(run=run.name, prepared=prepared, refit_of=refit_of, rows=self._facts["rows"]))

    def repeats_a_rollback(self, result: TrainResult) -> Ruling | None:
        for number in sorted(self.registry.barred(ignore_champion=self.waivers.ignore_champion)):
            if self.registry.promotions[number].weights_sha256 == result.weights_sha256:
                return Ruling(False, f"It has the very weights of version {number}, which was rolled back.")
        return None

    def commit(
        self,
        ruling: Ruling,
        recipe: Recipe,
        result: TrainResult,
        challenger: Challenger,
        comparison: Comparison,
        review: Review,
    ) -> Decision:
        stop_if_cancelled()
        decision = Decision(
            fingerprints=self._fingerprints,
            run=result.run,
            epoch=result.best_epoch,
            weights_sha256=result.weights_sha256,
            against=self._against,
            reason=ruling.reason,
            challenger=comparison.challenger,
            champion=comparison.champion,
            champion_on_new_rows=review.on_new_rows,
            waived=self._waived,
            rows=recipe.row_names(challenger.data),
            row_changes=self._facts["row_changes"],
            event=uuid.uuid4() if self._sends_events else None,
        )
        if ruling.passes:
            version = Version(
                number=self.registry.next_number,
                parent=self._against,
                warm_start=recipe.config.model.init_from != self._config.model.init_from,
                data_fingerprint=self._fingerprints.data,
                config=redacted_within(self._config.model_dump(mode="json")),
                result=result,
                libraries=library_versions(),
            )
            # A model that an earlier release saved has no profiles in its folder.
            profiles = read_profiles(challenger.final) or profiles_in(challenger.data)
            decision = self.registry.promote(decision, challenger.final, version, profiles)
        else:
            self.registry.reject(decision)
        self._is_decided = True
        return decision

    def note_skip(self, reason: str) -> None:
        """Log a skipped night only after a stop or a failure, which would otherwise seem to go on."""
        if self.registry.open_trouble:
            self.registry.note(Undecided(outcome="skipped", reason=reason, against=self.registry.champion_number))

    def note_trouble(self, error: Exception) -> None:
        """Log that the night stopped at bad input, or failed."""
        if self._is_decided:
            return
        self.registry.refresh()
        reason = str(error) if isinstance(error, ShardfitError) else repr(error)
        entry = Undecided(
            outcome="stopped" if isinstance(error, InputError) else "failed",
            reason=redacted(reason),
            against=self.registry.champion_number,
            **self._facts,
        )
        self.registry.note(entry)

    @property
    def _waived(self) -> Literal["data checks", "champion"] | None:
        if self.waivers.ignore_champion:
            return "champion"
        return "data checks" if self.is_accepted else None


def _require_dev_rows(key: str, index: RowIndex) -> None:
    if not index.counts.dev:
        raise InputError(
            f"{key}.train has so few rows ({index.counts.train}) that none was held out to judge a challenger on. Add "
            f"rows, or set {key}.dev."
        )
    if index.training_file_rows < index.rows and not index.counts.apart:
        raise InputError(
            f"Every row of {key}.dev is in {key}.train too, so a challenger cannot be judged on them. Take those rows "
            f"out of train, or remove {key}.dev."
        )
