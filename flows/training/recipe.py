"""What a run is made from: a kind of model with its files and settings, and the rows of each task."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic import Field

from shardfit.configs.loading import ConfigSource, load_config
from shardfit.configs.schema import Config
from shardfit.configs.training import LAST_EPOCH, UpdateConfig
from shardfit.data.datasets.prepared import TaskData
from shardfit.data.rows.keyed_rows import KeyedRows
from shardfit.flows.runtime.checks import check_store, find_kind
from shardfit.flows.runtime.progress import Notice, Status, announce
from shardfit.flows.training.stages import prepare_data
from shardfit.kinds.ancestors import Champion
from shardfit.kinds.jobs import PrepareJob, RefitJob, RowsJob, UpdateJob, WarmStartJob, has_rows, rows_for_training
from shardfit.kinds.protocol import Kind, Refit
from shardfit.kinds.run_spec import RunSpec
from shardfit.storage.models.model_folder import before_refit
from shardfit.storage.runs.run import Run, open_run
from shardfit.tasks.engines import Engine
from shardfit.tasks.steps import read_step


@dataclass(frozen=True)
class Recipe:
    """All that a run is made from.

    Attributes:
        kind: The kind of model, with its config and files.
        sources: The job that stores each task's rows.
        claim: Called with the run and its data before it trains.
        refit_of: The run that this one refits, if any.
    """

    kind: Kind
    sources: Mapping[str, RowsJob]
    claim: Callable[[Run, Mapping[str, TaskData]], None] = lambda run, data: None
    refit_of: Refit | None = None

    @classmethod
    def for_training(cls, kind: Kind) -> "Recipe":
        """Make the recipe of plain training, with no champion."""
        return cls(kind, rows_for_training(kind))

    @property
    def config(self) -> Config:
        return self.kind.config

    @property
    def rows(self) -> dict[str, KeyedRows]:
        return {task: source.rows for task, source in self.sources.items()}

    @property
    def jobs(self) -> list[PrepareJob]:
        """The job that prepares each task's data."""
        return [PrepareJob(self.kind, task, source) for task, source in self.sources.items()]

    def data(self) -> dict[str, TaskData]:
        """Locate each task's prepared data, whether or not it is written yet."""
        return {job.task: job.data() for job in self.jobs}

    def read(self, engine: Engine) -> None:
        """Store each task's keyed rows."""
        if unread := [source for source in self.sources.values() if not has_rows(source)]:
            announce(Status("Reading the data"))
            read_step.fan_out(engine, unread)

    def restore(self, engine: Engine) -> None:
        """Write whatever the store lacks of the rows and the prepared data."""
        prepare_data(engine, self.jobs)

    def find_run(self) -> tuple[RunSpec, Run]:
        """Open the run that belongs to this data and these settings. The data must be prepared."""
        data = self.data()
        fingerprints = {task: each.fingerprint for task, each in data.items()}
        followed = self.refit_of.run if self.refit_of else None
        run = open_run(self.config, fingerprints, self.kind.identify_model(data), followed)
        return self.kind.spec(data, run.blocks, self.refit_of), run

    def open(self, engine: Engine) -> tuple[RunSpec, Run]:
        """Prepare any data that is missing, find the run, and return its spec and the run.

        `claim` is called with the run before it trains, so that retrain can log it. Row counts and notices are
        announced, but not again for a refit.
        """
        self.restore(engine)
        spec, run = self.find_run()
        self.claim(run, spec.data)
        if not self.refit_of:
            self._describe(spec.data)
        return spec, run

    def row_names(self, data: Mapping[str, TaskData]) -> dict[str, str]:
        """Name the rows behind each task's data.

        Data that an earlier release prepared is left out, since it may be split otherwise than those rows.
        """
        return {task: rows.name for task, rows in self.rows.items() if data[task].is_from_keyed_rows}

    def warm_start(self, champion: Champion) -> "Recipe":
        """Make the recipe of the same run, starting from the champion's weights.

        Those are the weights from before any refit, which have not seen its dev rows. Each task that the champion has
        is split anew, so that no row it trained on is held out.
        """
        model = self.config.model.model_copy(update={"init_from": before_refit(champion.folder).url})
        sources = {
            task: WarmStartJob(source, champion.tasks[task]) if task in champion.tasks else source
            for task, source in self.sources.items()
        }
        return replace(self, kind=self.kind.under(self.config.model_copy(update={"model": model})), sources=sources)

    def update(self, champion: Champion, rate_factor: float, epochs: int) -> "Recipe":
        """Make the recipe of a short run from the champion's weights, on its unseen rows and a sample of the others."""
        config = self.config
        model = config.model.model_copy(update={"init_from": champion.folder.url})
        own = {"rate_factor": rate_factor, "max_epochs": epochs, "patience": epochs, "epoch_size": None}
        training = UpdateConfig.model_validate(dict(config.training) | own)
        return replace(
            self,
            kind=self.kind.under(config.model_copy(update={"model": model, "training": training})),
            sources={task: UpdateJob(job, champion.tasks[task], config.seed) for task, job in self.sources.items()},
        )

    def refit(self, run: Run, data: Mapping[str, TaskData]) -> "Recipe | None":
        """Make the recipe that follows this finished run, if the model must also learn from its dev rows.

        The refit trains for as many epochs as the run's best took, and takes over the thresholds tuned at that epoch,
        since it has no dev rows to choose by. Return None if no task needs one.
        """
        wanted = [task for task, each in data.items() if each.needs_refit]
        if not wanted:
            return None
        config = self.config
        best_epoch = run.verdict.best_epoch
        tasks = config.tasks | {task: config.tasks[task].model_copy(update={"dev_fraction": 0.0}) for task in wanted}
        training = config.training.model_copy(update={"max_epochs": best_epoch, "monitor": LAST_EPOCH})
        return replace(
            self,
            kind=self.kind.under(config.model_copy(update={"tasks": tasks, "training": training})),
            sources={**self.sources, **{task: RefitJob(self.sources[task]) for task in wanted}},
            refit_of=Refit(run.name, run.epochs[best_epoch - 1].tunings),
        )

    def _describe(self, data: Mapping[str, TaskData]) -> None:
        """Announce each task's row counts and notices."""
        for task, prepared in data.items():
            counts = [f"{prepared.rows(split):,} {split}" for split in ("train", "dev", "test") if prepared.rows(split)]
            announce(Status(f"{task}: {', '.join(counts)} {self.kind.unit}"))
            for notice in (*self.kind.notices(task), *prepared.notices, *self.rows[task].index().notices):
                announce(Notice(f"{task}: {notice}"))
        if not any(prepared.rows("dev") for prepared in data.values()) and self.config.training.monitor != LAST_EPOCH:
            announce(
                Notice(f"There are no dev {self.kind.unit}, so training runs to max_epochs and saves the last epoch.")
            )


class SuppliedConfig(Config):
    """A config that brings its recipe. Prefect records only the settings."""

    recipe: Any = Field(exclude=True, repr=False)


def settings_of(config: ConfigSource, overrides: Sequence[str]) -> Config:
    """Load a config with its overrides. A SuppliedConfig is returned as it is, since loading would drop its recipe."""
    return config if isinstance(config, SuppliedConfig) else load_config(config, overrides)


def recipe_of(config: Config) -> Recipe:
    """Return the recipe that a config brings, or else look up and check its files and make one."""
    if isinstance(config, SuppliedConfig):
        recipe: Recipe = config.recipe
        return recipe
    kind = find_kind(config)
    check_store(kind)
    kind.check_files()
    return Recipe.for_training(kind)
