"""Check the data, train a challenger, judge it against the champion, and commit the decision."""

from collections.abc import Mapping

from shardfit.configs.schema import Config
from shardfit.core.errors import InputError, SeenRowsError
from shardfit.data.datasets.identity import describe_model
from shardfit.data.datasets.prepared import Prepared, profiles_in
from shardfit.data.datasets.task_files import look_up_splits
from shardfit.flows.retraining.champion import Champion, Standing
from shardfit.flows.retraining.fingerprints import fingerprints_of
from shardfit.flows.retraining.ledger import Ledger, require_dev_rows
from shardfit.flows.retraining.warm_start import open_challenger
from shardfit.flows.runtime.checks import check_job
from shardfit.flows.runtime.references import vouched_for
from shardfit.flows.runtime.run_page import RunPage
from shardfit.flows.train import train_to_the_end
from shardfit.flows.training.recipes import FileRecipe
from shardfit.kinds.builtin.champion import CompareJob
from shardfit.kinds.builtin.seen_rows import MOST_SEEN
from shardfit.learning.metrics.evaluation import TaskEvaluation
from shardfit.learning.metrics.optimism import less_optimism
from shardfit.promotion.gate import Ruling, check_gate, collapse, joint_leak, rule_on
from shardfit.promotion.remarks import lacking_outputs, unpredicted_labels
from shardfit.reports.trackers import Trackers
from shardfit.storage.fs.store import Store
from shardfit.storage.models.model_folder import read_profiles, write_profiles
from shardfit.storage.registry.registry import Decision, Fingerprints, Registry
from shardfit.storage.runs.results import TrainResult
from shardfit.storage.runs.run import Run
from shardfit.tasks.engines import Engine
from shardfit.tasks.steps import compare_step

_NO_STANDING = Standing({}, [], {})


class Challenge:
    """The files are looked up once, so that the decision is recorded for the data that was trained on."""

    def __init__(self, config: Config, registry: Registry, *, ignore_champion: bool, accept_data: bool) -> None:
        self._config, self._files = config, check_job(config)
        splits = {name: files.splits for name, files in self._files.items()}
        fingerprints = fingerprints_of(config, splits, describe_model(config))
        self._ledger = Ledger(config, registry, fingerprints, ignore_champion=ignore_champion)
        self._champion = self._ledger.champion and Champion(self._ledger.champion, registry, config, self._files)
        if accept_data:
            self._ledger.accept_data()

    @staticmethod
    def fingerprints(config: Config) -> Fingerprints:
        """Without opening a file that has not changed."""
        splits = {name: look_up_splits(name, task) for name, task in config.tasks.items()}
        return fingerprints_of(config, splits, describe_model(config))

    def hold(self, engine: Engine, page: RunPage) -> tuple[Decision, TrainResult, Run]:
        champion, ledger, trackers = self._champion, self._ledger, Trackers(self._config)
        reviews = champion.review(engine) if champion else {}
        ledger.stop_at([fault for review in reviews.values() for fault in review.faults])
        pasts = {task: review.pasts for task, review in reviews.items()}
        fresh = FileRecipe(self._config, self._files, pasts, ledger.claim)
        warm_start = champion.as_starting_point() if champion else None
        recipe, spec, run = open_challenger(engine, fresh, warm_start, _require_fair_rows)
        self._check_held_out_rows(recipe.data)
        standing = champion.score(engine, recipe.data, ledger.fingerprints.data) if champion else _NO_STANDING
        result = train_to_the_end(engine, recipe, spec, run, page, trackers)
        decision, passes = self._judge(engine, run, result, recipe.data, standing)
        write_profiles(run.champion_folder, champion.profiles() if champion else {})
        model = _model_of(run, result)
        # A model that an earlier release saved has no profiles in its folder.
        profiles = read_profiles(model) or profiles_in(recipe.data)
        return ledger.commit(decision, passes, result, model, profiles, warm_start=recipe is not fresh), result, run

    def _check_held_out_rows(self, data: Mapping[str, Prepared]) -> None:
        check_gate(self._config, {name: prepared.index().task for name, prepared in data.items()})
        require_dev_rows(data)

    def _judge(
        self, engine: Engine, run: Run, result: TrainResult, data: Mapping[str, Prepared], standing: Standing
    ) -> tuple[Decision, bool]:
        own = {task: found.in_brief() for task, found in run.evaluation_of(result.best_epoch).items()}
        if own.keys() != data.keys():
            raise InputError(f"{run.folder} lacks the scores of its best epoch. Delete that folder and run again.")
        address = vouched_for(run.model_folder(result.best_epoch), self._config)
        jobs = [CompareJob(address, task, self._files[task], data[task]) for task in standing.partial]
        compared = own | dict(zip(standing.partial, compare_step.fan_out(engine, jobs), strict=True))
        ruling = self._ledger.repeats_a_rollback(result) or self._ruling(run, result, own, compared, standing)
        if ruling.passes and (champion := self._champion) and not self._ledger.is_accepted:
            leak = joint_leak(compared, standing.findings, champion.further_columns, self._config)
            ruling = (
                leak or collapse(champion.against_earlier_rows(engine, _model_of(run, result)), self._config) or ruling
            )
        targets = {task: prepared.index().task.target for task, prepared in data.items()}
        kept = self._champion.targets if self._champion and not ruling.passes else {}
        reason = " ".join([ruling.reason, *unpredicted_labels(own, targets), *lacking_outputs(targets, kept)])
        later = self._champion.on_new_rows() if self._champion else {}
        decision = self._ledger.decision(result, reason, compared, standing.findings, later)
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


def _require_fair_rows(recipe: FileRecipe) -> None:
    """These marks also know a row whose values have moved on. With `time` or dev files they include copies."""
    for task, data in recipe.data.items():
        config, fewest = recipe.config.tasks[task], (1 - MOST_SEEN) * data.rows("dev")
        if config.holds_rows_out and not config.time and sum(map(len, data.fair_rows())) < fewest:
            raise SeenRowsError(task)


def _model_of(run: Run, result: TrainResult) -> Store:
    return run.sibling(result.refit_run or run.name).model_folder(result.best_epoch)
