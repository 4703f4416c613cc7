"""Check the data, train a challenger, judge it against the champion, and commit the decision."""

from collections.abc import Mapping

from shardfit.configs.schema import Config
from shardfit.core.cancellation import stop_if_cancelled
from shardfit.core.errors import InputError
from shardfit.core.locations import redacted_within
from shardfit.flows.retraining.champion import Champion, Standing
from shardfit.flows.runtime.checks import check_job
from shardfit.flows.runtime.compute import engine_for
from shardfit.flows.runtime.progress import Notice, announce
from shardfit.flows.runtime.references import vouched_for
from shardfit.flows.runtime.run_page import RunPage
from shardfit.flows.train import train_to_the_end
from shardfit.flows.training.recipes import FileRecipe
from shardfit.learning.metrics.evaluation import TaskEvaluation
from shardfit.learning.metrics.optimism import less_optimism
from shardfit.learning.promotion.gate import Ruling, check_gate, collapse, joint_leak, rule_on
from shardfit.learning.promotion.remarks import lacking_outputs, unpredicted_labels
from shardfit.reports.trackers import Trackers
from shardfit.storage.datasets.identity import describe_model
from shardfit.storage.datasets.prepared import Prepared, profiles_in
from shardfit.storage.fs.store import Store
from shardfit.storage.models.model_folder import read_profiles, write_profiles
from shardfit.storage.registry.fingerprints import fingerprints_of
from shardfit.storage.registry.registry import Attempt, Decision, Registry
from shardfit.storage.registry.versions import Version, library_versions
from shardfit.storage.runs.results import TrainResult
from shardfit.storage.runs.run import Run
from shardfit.tasks.data.champion import CompareJob
from shardfit.tasks.data.review import Review
from shardfit.tasks.engines import Engine
from shardfit.tasks.steps import compare_step

_NO_STANDING = Standing({}, [], {})


class Challenge:
    """The files are looked up once, so that the decision is recorded for the data that was trained on."""

    def __init__(self, config: Config, registry: Registry, *, ignore_champion: bool, accept_data: bool) -> None:
        self._config, self._registry, self._files = config, registry, check_job(config)
        for name, task in config.tasks.items():
            if not (task.dev or task.dev_fraction):
                raise InputError(
                    f"tasks.{name}.dev_fraction is 0, so no rows are left to judge a challenger on. Raise it, or set "
                    f"tasks.{name}.dev."
                )
        splits = {name: files.splits for name, files in self._files.items()}
        self._fingerprints = fingerprints_of(config, splits, describe_model(config))
        self._against, self._ignores_champion = registry.champion_number, ignore_champion
        registered = None if ignore_champion else registry.champion()
        self._champion = registered and Champion(registered, registry, config, self._files)
        if self._champion and accept_data:
            registry.accept(self._fingerprints.data)
        self._is_accepted = registry.has_accepted(self._fingerprints.data)

    def hold(self, page: RunPage) -> tuple[Decision, TrainResult, Run]:
        champion, trackers = self._champion, Trackers(self._config)
        with engine_for(self._config) as engine:
            reviews = champion.review(engine) if champion else {}
            self._stop_at_broken_data(reviews)
            warm_start = champion and champion.as_starting_point()
            pasts = {task: review.pasts for task, review in reviews.items()}
            recipe = FileRecipe(warm_start or self._config, self._files, pasts, self._claim)
            spec, run = recipe.open(engine)
            self._check_held_out_rows(recipe.data)
            standing = champion.score(engine, recipe.data, self._fingerprints.data) if champion else _NO_STANDING
            result = train_to_the_end(engine, recipe, spec, run, page, trackers)
            decision, passes = self._judge(engine, run, result, recipe.data, standing)
        write_profiles(run.champion_folder, champion.profiles() if champion else {})
        stop_if_cancelled()
        if not passes:
            return self._registry.reject(decision), result, run
        version = Version(
            number=self._registry.next_number,
            parent=self._against,
            warm_start=bool(warm_start),
            data_fingerprint=self._fingerprints.data,
            config=redacted_within(self._config.model_dump(mode="json")),
            result=result,
            libraries=library_versions(),
        )
        model = _model_of(run, result)
        # A model that an earlier release saved has no profiles in its folder.
        profiles = read_profiles(model) or profiles_in(recipe.data)
        return self._registry.promote(decision, model, version, profiles), result, run

    def _stop_at_broken_data(self, reviews: Mapping[str, Review]) -> None:
        faults = [fault for review in reviews.values() for fault in review.faults]
        if faults and not self._is_accepted:
            raise InputError(
                "\n  ".join([f"The data looks broken, so version {self._against} stays the champion.", *faults])
                + "\nRepair the data. If the change is meant, retrain once with --accept-data."
            )
        for fault in faults:
            announce(Notice(f"Accepted: {fault}"))

    def _claim(self, run: Run, data: Mapping[str, Prepared]) -> None:
        """Retention may remove what retrain began, and only that."""
        run.outer_leases.append(self._registry.lease)
        if not run.started and run.name not in [attempt.run for attempt in self._registry.attempts[-1:]]:
            prepared = [each.fingerprint for each in data.values()]
            self._registry.note(Attempt(run=run.name, prepared=prepared, refit_of=run.identity.get("refit_of")))

    def _check_held_out_rows(self, data: Mapping[str, Prepared]) -> None:
        check_gate(self._config, {name: prepared.index().task for name, prepared in data.items()})
        for name, prepared in data.items():
            if not prepared.rows("dev"):
                raise InputError(
                    f"tasks.{name}.train has so few rows ({prepared.rows('train')}) that none was held out to judge a "
                    f"challenger on. Add rows, or set tasks.{name}.dev."
                )

    def _judge(
        self, engine: Engine, run: Run, result: TrainResult, data: Mapping[str, Prepared], standing: Standing
    ) -> tuple[Decision, bool]:
        own = {task: found.in_brief() for task, found in run.evaluation_of(result.best_epoch).items()}
        if own.keys() != data.keys():
            raise InputError(f"{run.folder} lacks the scores of its best epoch. Delete that folder and run again.")
        address = vouched_for(run.model_folder(result.best_epoch), self._config)
        jobs = [CompareJob(address, task, self._files[task], data[task]) for task in standing.partial]
        compared = own | dict(zip(standing.partial, compare_step.fan_out(engine, jobs), strict=True))
        ruling = self._repeats_a_rollback(result) or self._ruling(run, result, own, compared, standing)
        if ruling.passes and (champion := self._champion) and not self._is_accepted:
            leak = joint_leak(compared, standing.findings, champion.further_columns, self._config)
            ruling = (
                leak or collapse(champion.against_earlier_rows(engine, _model_of(run, result)), self._config) or ruling
            )
        targets = {task: prepared.index().task.target for task, prepared in data.items()}
        kept = self._champion.targets if self._champion and not ruling.passes else {}
        decision = Decision(
            fingerprints=self._fingerprints,
            run=result.run,
            epoch=result.best_epoch,
            weights_sha256=result.weights_sha256,
            against=self._against,
            reason=" ".join([ruling.reason, *unpredicted_labels(own, targets), *lacking_outputs(targets, kept)]),
            challenger=compared,
            champion=standing.findings,
            champion_on_new_rows=self._champion.on_new_rows() if self._champion else {},
            waived="champion" if self._ignores_champion else "data checks" if self._is_accepted else None,
        )
        return decision, ruling.passes

    def _ruling(
        self,
        run: Run,
        result: TrainResult,
        own: Mapping[str, TaskEvaluation],
        compared: Mapping[str, TaskEvaluation],
        standing: Standing,
    ) -> Ruling:
        optimism = run.optimism(result.epochs, result.best_epoch)
        allowed = {
            task: less_optimism(found, optimism.get(task, {}), standing.optimism.get(task, {}))
            for task, found in compared.items()
        }
        return rule_on(compared, standing.findings, self._config, on_all_rows=own, allowed=allowed)

    def _repeats_a_rollback(self, result: TrainResult) -> Ruling | None:
        for number in sorted(self._registry.barred(ignore_champion=self._ignores_champion)):
            if self._registry.promotions[number].weights_sha256 == result.weights_sha256:
                return Ruling(False, f"It has the very weights of version {number}, which was rolled back.")
        return None


def _model_of(run: Run, result: TrainResult) -> Store:
    return run.sibling(result.refit_run or run.name).model_folder(result.best_epoch)
