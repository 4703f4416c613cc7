"""The model in use, as a challenger meets it: what can be checked, compared and inherited."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean

from shardfit.configs.schema import Config
from shardfit.core.errors import InputError, listed
from shardfit.data.datasets.identity import ancestors_in, describe_model, shape_misfit
from shardfit.data.datasets.prepared import Prepared
from shardfit.data.datasets.task_files import TaskFiles, require_columns
from shardfit.flows.runtime.progress import Notice, Status, announce
from shardfit.flows.runtime.references import vouched_for
from shardfit.kinds.builtin.champion import CompareJob, Reader, RebuildJob, RecallJob, for_the_champion
from shardfit.kinds.builtin.review import Review, ReviewJob
from shardfit.learning.metrics.evaluation import TaskEvaluation
from shardfit.learning.metrics.optimism import Optimism
from shardfit.learning.metrics.tallies import Metrics
from shardfit.learning.profiles.profiles import Profile
from shardfit.learning.targets.base import Target
from shardfit.promotion.gate import Recall
from shardfit.promotion.label_checks import lead_of
from shardfit.storage.fs.store import Store
from shardfit.storage.models.model_folder import before_refit, read_description, read_profiles
from shardfit.storage.registry.registry import NewRows, Registered, Registry
from shardfit.storage.runs.run_history import RunHistory
from shardfit.tasks.engines import Engine
from shardfit.tasks.steps import compare_step, rebuild_step, recall_step, review_step

# Where only some of the dev rows are new to the champion, fewer than these decide nothing.
_FEWEST_FAIR_ROWS = 20
_MOST_ROWS = 0.7


@dataclass(frozen=True)
class Standing:
    """How the champion did on the challenger's dev rows. For `partial` tasks that is only those that were new to it."""

    findings: dict[str, TaskEvaluation]
    partial: list[str]
    optimism: Optimism


class Champion:
    """Its tasks go by the challenger's names. It refuses a challenger that it cannot be compared with."""

    def __init__(
        self, registered: Registered, registry: Registry, config: Config, files: Mapping[str, TaskFiles]
    ) -> None:
        self._folder, self._version, self._config, self._files = registered.folder, registered.version, config, files
        self._stored, self._decision = read_description(self._folder), registry.promotions[self._version.number]
        self._tasks = ancestors_in(self._stored, config.tasks)
        self._run = RunHistory(registry.home / "runs" / self._version.result.run)
        self._start = before_refit(self._folder)
        self._reviews: dict[str, Review] = {}
        self._can_be_built = True
        with for_the_champion():
            self._check_tasks()
            self._check_columns()
        for name in sorted(self._stored.tasks.keys() - self._tasks.values()):
            announce(Notice(f"The champion has the task {name!r}, which the challenger will lack."))

    def review(self, engine: Engine) -> dict[str, Review]:
        self._can_be_built = self._survives_edits(engine)
        if not self._can_be_built:
            announce(
                Notice(
                    f"model.factory has been edited, and no longer builds version {self._version.number} as it was. "
                    "That version opens only with its own code."
                )
            )
        announce(Status(f"Checking the data against that of the champion, version {self._version.number}"))
        self._reviews = dict(
            zip(self._tasks, review_step.fan_out(engine, map(self._review_job, self._tasks)), strict=True)
        )
        for task in (task for task, review in self._reviews.items() if not review.pasts):
            announce(
                Notice(
                    f"{task}: the champion's prepared data is gone from the store, so its rows cannot be told from new "
                    "ones. If old rows have changed since, the comparison flatters it."
                )
            )
        return self._reviews

    def on_new_rows(self) -> dict[str, NewRows]:
        promised = self._version.result.metrics
        return {
            task: NewRows(rows=review.new_rows, metrics=found.metrics, promised=promised[self._tasks[task]]["dev"])
            for task, review in self._reviews.items()
            if (found := review.on_new_rows) and not _knows_the_rows(review)
        }

    def as_starting_point(self) -> Config | None:
        """The config with the champion's weights to start from, if it asks for that and they fit."""
        config = self._config
        if not config.retrain.warm_start:
            return None
        if obstacle := self._obstacle_to_a_warm_start():
            announce(Notice(f"Training starts from scratch: {obstacle}."))
            return None
        return config.model_copy(update={"model": config.model.model_copy(update={"init_from": str(self._start.url)})})

    def score(self, engine: Engine, data: Mapping[str, Prepared], data_fingerprint: str) -> Standing:
        if not self._can_be_built:
            return self._as_recorded(data, data_fingerprint)
        fair = {task: sum(map(len, data[task].fair_rows())) for task in self._tasks}
        tasks = [task for task in fair if fair[task] >= min(data[task].rows("dev"), _FEWEST_FAIR_ROWS)]
        for task in (task for task in fair if task not in tasks):
            announce(Notice(f"{task}: the champion was trained on the held-out rows, so it is not compared on them."))
        announce(Status(f"Scoring the champion, version {self._version.number}, on the held-out rows"))
        address = vouched_for(self._start, self._config)
        jobs = [CompareJob(address, self._tasks[task], self._files[task], data[task]) for task in tasks]
        findings = dict(zip(tasks, compare_step.fan_out(engine, jobs), strict=True))
        for task in (task for task in tasks if _knows_the_rows(self._reviews[task])):
            announce(
                Notice(
                    f"{task}: the champion's rows seem to be here in a form that cannot be recognised, since it "
                    "does far better than it promised. So its stored dev scores are compared."
                )
            )
            findings[task] = self._promised(task)
        for task in (task for task in tasks if self._labels_gained(task, data[task])):
            # These pass over rows whose label a model lacks, so they would not be on the same rows.
            findings[task] = findings[task].without("loss", "auc", "average_precision")
        for task in tasks:
            findings[task] = findings[task].without(*self.targets[task].metrics_unlike(data[task].index().task.target))
        optimism = {task: self._optimism(task, findings[task]) for task in tasks}
        return Standing(findings, [task for task in tasks if fair[task] < data[task].rows("dev")], optimism)

    def against_earlier_rows(self, engine: Engine, model: Store) -> dict[str, Recall]:
        address, before, now = vouched_for(model, self._config), self.profiles(), read_profiles(model)
        own = {task: each.on_earlier_rows or self._promised(task) for task, each in self._reviews.items()}
        jobs = [
            RecallJob(address, task, data, before[task], now[task])
            for task in own
            if task in now and (data := self._earlier(task))
        ]
        scored = zip(jobs, recall_step.fan_out(engine, jobs), strict=True)
        levels = {task: fmean(map(abs, profile.target.quantiles or [0])) for task, profile in before.items()}
        return {
            job.task: Recall(found, own[job.task], levels[job.task], self._reviews[job.task].kept_share > _MOST_ROWS)
            for job, found in scored
            if found
        }

    @property
    def further_columns(self) -> dict[str, list[str]]:
        unchecked = self._config.retrain.unchecked
        return {
            task: [name for name in each.further_columns if name not in unchecked]
            for task, each in self._reviews.items()
        }

    @property
    def targets(self) -> dict[str, Target]:
        tasks = read_description(self._start).tasks
        return {new: tasks[old].target for new, old in self._tasks.items()}

    def profiles(self) -> dict[str, Profile]:
        stored = read_profiles(self._folder)
        return {new: stored[old] for new, old in self._tasks.items() if old in stored}

    def _promised(self, task: str) -> TaskEvaluation:
        return self._decision.challenger[self._tasks[task]]

    def _survives_edits(self, engine: Engine) -> bool:
        if not (self._stored.network.factory and self._run.started):
            return True
        then, now = self._run.start.identity["model"], describe_model(self._config)
        if (then["code"], then.get("files")) == (now["code"], now.get("files")):
            return True
        earlier = {old: data for task, old in self._tasks.items() if (data := self._earlier(task))}
        losses = {old: self._version.result.metrics[old]["dev"]["loss"] for old in earlier}
        return rebuild_step(engine, RebuildJob(vouched_for(self._start, self._config), earlier, losses))

    def _as_recorded(self, data: Mapping[str, Prepared], data_fingerprint: str) -> Standing:
        """Its stored scores serve if the dev rows are still the same."""
        is_same = data_fingerprint == self._version.data_fingerprint
        tasks = [
            task
            for task in self._tasks
            if is_same and (old := self._earlier(task)) and old.rows("dev") == data[task].rows("dev")
        ]
        findings = {task: self._promised(task) for task in tasks}
        return Standing(findings, [], {task: self._optimism(task, findings[task]) for task in tasks})

    def _earlier(self, task: str) -> Prepared | None:
        if not self._run.started:
            return None
        fingerprint = self._run.prepared[self._tasks[task]]
        prepared = Prepared(self._run.home / "prepared" / fingerprint, fingerprint)
        return prepared if prepared.exists() else None

    def _review_job(self, task: str) -> ReviewJob:
        old, result = self._tasks[task], self._version.result
        return ReviewJob(
            champion=vouched_for(self._folder, self._config) if self._can_be_built else None,
            before_refit=vouched_for(self._start, self._config) if self._stored.is_refit else None,
            task=old,
            schema=self._stored.tasks[old],
            files=self._files[task],
            earlier=self._earlier(task),
            profile=self.profiles()[task],
            promised=self._promised(task),
            rows=result.rows[old],
            was_by_time=self._was_by_time(task),
            limits=self._config.retrain,
        )

    def _optimism(self, task: str, found: TaskEvaluation) -> Metrics:
        """Its own best epoch was picked on some of these rows too."""
        old, result = self._tasks[task], self._version.result
        if self._was_by_time(task) or len(self._run.epochs) < result.epochs:
            return {}
        share = min(self._promised(task).rows / found.rows, 1)
        own = self._run.optimism(result.epochs, result.best_epoch).get(old, {})
        return {name: amount * share for name, amount in own.items()}

    def _obstacle_to_a_warm_start(self) -> str | None:
        if misfit := shape_misfit(self._config, self._stored):
            return f"{misfit} in the champion"
        if not self._can_be_built:
            return "the factory has changed"
        for task, review in self._reviews.items():
            for column in self._reader(task).retired_columns:
                return f"the column {column!r} is now ignored, but is an input in the champion"
            for column in review.further_columns:
                return f"the champion does not take the column {column!r}"
            if review.faults:
                return "the data has changed too much for the champion's scaling"
            if self._config.tasks[task].time and not self._was_by_time(task):
                return "the champion was trained on the rows that are now held out"
        return None

    def _labels_gained(self, task: str, prepared: Prepared) -> list[str]:
        known = self._stored.tasks[self._tasks[task]].target.labels
        if gained := sorted(set(prepared.index().task.target.labels) - set(known)):
            announce(Notice(f"{task}: the champion lacks the label {listed(gained)}, and misses every such row."))
        return gained

    def _was_by_time(self, task: str) -> bool:
        return bool(self._version.config["tasks"][self._tasks[task]].get("time"))

    def _reader(self, task: str) -> Reader:
        return Reader(self._stored.tasks[self._tasks[task]], self._files[task])

    def _check_tasks(self) -> None:
        old, new = self._stored.tasks, self._config.tasks
        if self._stored.module:
            raise InputError("It is of type torch, and the config has no such task.")
        for name in sorted(old.keys() & new.keys() - self._tasks.keys()):
            raise InputError(f"tasks.{name}.type is {new[name].type}, but the champion's is {old[name].settings.type}.")
        if not self._tasks:
            raise InputError(f"It has the tasks {listed(list(old))}, and the config none of the same name and type.")
        if self._stored.network.factory not in (None, self._config.model.factory):
            raise InputError(f"It was built by {self._stored.network.factory!r}, which model.factory no longer names.")

    def _check_columns(self) -> None:
        for task in (task for task in self._tasks if self._files[task].inputs):
            reader, splits = self._reader(task), self._files[task].splits
            wanted = [column for column in reader.layout.input_columns if column not in reader.ignored_columns]
            for file in (*splits["train"], *splits.get("dev", ())):
                require_columns(str(file), file.columns(), wanted, "Add it to the file")


def _knows_the_rows(review: Review) -> bool:
    """After an export that changes every text or most columns, old rows pass for new ones."""
    new, earlier = review.on_new_rows, review.on_earlier_rows
    return bool(review.kept_share < 1 - _MOST_ROWS and new and earlier and lead_of(new, earlier) > 2)
