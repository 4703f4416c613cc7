"""What a night writes to the registry, whatever its kind of task: its attempt, an acceptance, and its decision."""

from collections.abc import Mapping, Sequence

from shardfit.configs.schema import Config
from shardfit.core.cancellation import stop_if_cancelled
from shardfit.core.errors import InputError
from shardfit.core.locations import redacted_within
from shardfit.data.datasets.prepared import Prepared
from shardfit.flows.runtime.progress import Notice, announce
from shardfit.learning.metrics.evaluation import TaskEvaluation
from shardfit.learning.profiles.profiles import Profile
from shardfit.promotion.gate import Ruling
from shardfit.storage.fs.store import Store
from shardfit.storage.registry.registry import Attempt, Decision, Fingerprints, NewRows, Registry
from shardfit.storage.registry.versions import Version, library_versions
from shardfit.storage.runs.results import TrainResult
from shardfit.storage.runs.run import Run


class Ledger:
    """`champion` is None if there is none, or if it is ignored."""

    def __init__(
        self, config: Config, registry: Registry, fingerprints: Fingerprints, *, ignore_champion: bool
    ) -> None:
        for name, task in config.tasks.items():
            if not (task.dev or task.dev_fraction):
                raise InputError(
                    f"tasks.{name}.dev_fraction is 0, so no rows are left to judge a challenger on. Raise it, or set "
                    f"tasks.{name}.dev."
                )
        self._config, self._registry, self.fingerprints = config, registry, fingerprints
        self._against, self._ignores_champion = registry.champion_number, ignore_champion
        self.champion = None if ignore_champion else registry.champion()
        self.is_accepted = registry.has_accepted(fingerprints.data)

    def accept_data(self) -> None:
        if self.champion:
            self._registry.accept(self.fingerprints.data)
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
        """Retention may remove what retrain began, and only that."""
        run.outer_leases.append(self._registry.lease)
        if not run.started and run.name not in [attempt.run for attempt in self._registry.attempts[-1:]]:
            prepared = [each.fingerprint for each in data.values()]
            self._registry.note(Attempt(run=run.name, prepared=prepared, refit_of=run.identity.get("refit_of")))

    def repeats_a_rollback(self, result: TrainResult) -> Ruling | None:
        for number in sorted(self._registry.barred(ignore_champion=self._ignores_champion)):
            if self._registry.promotions[number].weights_sha256 == result.weights_sha256:
                return Ruling(False, f"It has the very weights of version {number}, which was rolled back.")
        return None

    def decision(
        self,
        result: TrainResult,
        reason: str,
        challenger: dict[str, TaskEvaluation],
        champion: dict[str, TaskEvaluation],
        on_new_rows: dict[str, NewRows],
    ) -> Decision:
        return Decision(
            fingerprints=self.fingerprints,
            run=result.run,
            epoch=result.best_epoch,
            weights_sha256=result.weights_sha256,
            against=self._against,
            reason=reason,
            challenger=challenger,
            champion=champion,
            champion_on_new_rows=on_new_rows,
            waived="champion" if self._ignores_champion else "data checks" if self.is_accepted else None,
        )

    def commit(
        self,
        decision: Decision,
        passes: bool,
        result: TrainResult,
        model: Store,
        profiles: dict[str, Profile],
        *,
        warm_start: bool,
    ) -> Decision:
        stop_if_cancelled()
        if not passes:
            return self._registry.reject(decision)
        version = Version(
            number=self._registry.next_number,
            parent=self._against,
            warm_start=warm_start,
            data_fingerprint=self.fingerprints.data,
            config=redacted_within(self._config.model_dump(mode="json")),
            result=result,
            libraries=library_versions(),
        )
        return self._registry.promote(decision, model, version, profiles)


def require_dev_rows(data: Mapping[str, Prepared]) -> None:
    for name, prepared in data.items():
        if not prepared.rows("dev"):
            raise InputError(
                f"tasks.{name}.train has so few rows ({prepared.rows('train')}) that none was held out to judge a "
                f"challenger on. Add rows, or set tasks.{name}.dev."
            )
