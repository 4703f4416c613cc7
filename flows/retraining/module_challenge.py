"""A night of a task of type torch: check the items, train a challenger, judge it, and commit the decision."""

from dataclasses import replace

from shardfit.configs.schema import Config
from shardfit.core.errors import InputError
from shardfit.data.datasets.identity import describe_model
from shardfit.flows.retraining.fingerprints import item_fingerprints
from shardfit.flows.retraining.ledger import Ledger, require_dev_rows
from shardfit.flows.retraining.warm_start import open_challenger
from shardfit.flows.runtime.checks import check_job
from shardfit.flows.runtime.progress import Notice, Status, announce
from shardfit.flows.runtime.references import vouched_for
from shardfit.flows.runtime.run_page import RunPage
from shardfit.flows.train import train_to_the_end
from shardfit.flows.training.item_recipe import ItemRecipe
from shardfit.kinds.builtin.champion import for_the_champion
from shardfit.kinds.module.champion import NightJob, StoredChampion
from shardfit.kinds.module.comparison import Comparison
from shardfit.kinds.module.data import ItemData
from shardfit.kinds.module.files import ItemFiles
from shardfit.kinds.module.review import ItemReview
from shardfit.learning.metrics.optimism import less_optimism
from shardfit.promotion.gate import Ruling, collapsed, rule_on
from shardfit.reports.trackers import Trackers
from shardfit.serving.module_model import ModuleAddress
from shardfit.storage.fs.store import Store
from shardfit.storage.registry.registry import Decision, Fingerprints, NewRows, Registered, Registry
from shardfit.storage.runs.results import TrainResult
from shardfit.storage.runs.run import Run
from shardfit.storage.runs.run_history import RunHistory
from shardfit.tasks.engines import Engine
from shardfit.tasks.steps import compare_modules_step, review_items_step


class ModuleChallenge:
    def __init__(self, config: Config, registry: Registry, *, ignore_champion: bool, accept_data: bool) -> None:
        check_job(config)
        self._config, self._home, self._files = config, registry.home, ItemFiles.find(config)
        (self._task,) = config.tasks
        fingerprints = item_fingerprints(config, self._files, describe_model(config))
        self._ledger = Ledger(config, registry, fingerprints, ignore_champion=ignore_champion)
        self._champion = self._stored(self._ledger.champion) if self._ledger.champion else None
        if accept_data:
            self._ledger.accept_data()

    @staticmethod
    def fingerprints(config: Config) -> Fingerprints:
        return item_fingerprints(config, ItemFiles.find(config), describe_model(config))

    def hold(self, engine: Engine, page: RunPage) -> tuple[Decision, TrainResult, Run]:
        config, ledger, champion, trackers = self._config, self._ledger, self._champion, Trackers(self._config)
        fresh = ItemRecipe(config, self._files, champion.data if champion else None, ledger.claim)
        job = NightJob(config, fresh.maker, fresh.data, champion)
        fresh.restore(engine)
        self._check_dev_items(fresh.data)
        review = self._review(engine, job)
        recipe, spec, run = open_challenger(engine, fresh, self._warm_start(review))
        result = train_to_the_end(engine, recipe, spec, run, page, trackers)
        model = run.model_folder(result.best_epoch)
        found = compare_modules_step(engine, replace(job, challenger=self._address(model)))
        ruling = ledger.repeats_a_rollback(result) or self._ruling(found, run, result)
        later = {}
        if champion and review.on_new_rows:
            later[self._task] = NewRows(rows=review.new_rows, metrics=review.on_new_rows, promised=champion.dev)
        new, old = ({self._task: each} for each in found.pair) if found.pair else ({self._task: found.own}, {})
        decision = ledger.decision(result, f"{ruling.reason} {found.remark}".strip(), new, old, later)
        return ledger.commit(decision, ruling.passes, result, model, {}, warm_start=recipe is not fresh), result, run

    def _stored(self, champion: Registered) -> StoredChampion:
        result, data = champion.version.result, None
        if (run := RunHistory(self._home / "runs" / result.run)).started:
            fingerprint = next(iter(run.prepared.values()))
            data = ItemData(self._home / "prepared" / fingerprint, fingerprint)
        with for_the_champion():
            address = self._address(champion.folder)
        dev, rows = next(iter(result.metrics.values()))["dev"], sum(result.rows.values())
        return StoredChampion(address, data if data and data.exists() else None, dev, rows)

    def _address(self, model: Store) -> ModuleAddress:
        if not isinstance(address := vouched_for(model, self._config), ModuleAddress):
            raise InputError(f"tasks.{self._task}.type is torch, but the champion's is not.")
        return address

    def _check_dev_items(self, data: ItemData) -> None:
        require_dev_rows({self._task: data})
        files, key = data.record.files, f"tasks.{self._task}"
        if self._config.tasks[self._task].dev and {each.sha256 for each in files["dev"]} <= {
            each.sha256 for each in files["train"]
        }:
            raise InputError(
                f"Every file of {key}.dev is in {key}.train too, so a challenger cannot be judged on them. Take those "
                f"files out of train, or remove {key}.dev."
            )

    def _review(self, engine: Engine, job: NightJob) -> ItemReview:
        if not job.champion:
            return ItemReview([], "There is no champion")
        announce(Status("Checking the data against that of the champion"))
        if not job.champion.data:
            announce(
                Notice("The champion's prepared data is gone from the store, so it may be scored on its own items.")
            )
        review = review_items_step(engine, job)
        if review.obstacle:
            announce(
                Notice(f"{review.obstacle}. So it cannot check the new items, and its stored dev scores stand in.")
            )
        self._ledger.stop_at(review.faults)
        return review

    def _warm_start(self, review: ItemReview) -> Config | None:
        config = self._config
        if not (config.retrain.warm_start and self._champion):
            return None
        if review.obstacle or review.is_edited or review.faults:
            announce(Notice("Training starts from scratch, since the module has changed, or the data too much."))
            return None
        start = {"init_from": self._champion.address.folder.url}
        return config.model_copy(update={"model": config.model.model_copy(update=start)})

    def _ruling(self, found: Comparison, run: Run, result: TrainResult) -> Ruling:
        task, own = self._task, {self._task: found.own}
        if not (found.pair and self._ledger.champion):
            return rule_on(own, {}, self._config)
        (new, old), earlier = found.pair, self._ledger.champion.version.result
        history = run.sibling(earlier.run)
        rivals = history.optimism(earlier.epochs, earlier.best_epoch) if len(history.epochs) >= earlier.epochs else {}
        optimism = run.optimism(result.epochs, result.best_epoch).get(task, {})
        allowed = {task: less_optimism(new, optimism, next(iter(rivals.values()), {}))}
        ruling = rule_on({task: new}, {task: old}, self._config, on_all_rows=own, allowed=allowed)
        if ruling.passes and found.objection:
            return Ruling(False, f"{ruling.reason} {found.objection}")
        is_lost = ruling.passes and not self._ledger.is_accepted and found.collapse
        return collapsed(task, is_lost) if is_lost else ruling
