"""What a run is made from: a config's files and settings, or a module and data that a program hands over."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

from pydantic import Field

from shardfit.configs.loading import ConfigSource, load_config
from shardfit.configs.schema import Config
from shardfit.configs.training import LAST_EPOCH
from shardfit.data.datasets.identity import describe_model
from shardfit.data.datasets.prepared import Prepared, locate_prepared
from shardfit.data.datasets.task_files import TaskFiles
from shardfit.flows.runtime.checks import check_job
from shardfit.flows.training.item_recipe import ItemRecipe
from shardfit.flows.training.stages import describe_data, prepare_data
from shardfit.flows.training.starting_model import require_unseen_dev_rows
from shardfit.kinds.builtin.prepare import PrepareJob
from shardfit.kinds.module.files import ItemFiles
from shardfit.kinds.run_spec import NetworkSpec, RunSpec
from shardfit.learning.metrics.tallies import Tuning
from shardfit.storage.runs.run import Run, open_run
from shardfit.tasks.engines import Engine


class Recipe(Protocol):
    @property
    def config(self) -> Config: ...

    def open(self, engine: Engine) -> tuple[RunSpec, Run]:
        """Get the data ready, and find the run."""

    def restore(self, engine: Engine) -> None:
        """Write again whatever the store lacks of the data and the starting weights."""

    def refit(self, run: Run) -> "Recipe | None":
        """The training that follows this finished run, if the model must also learn from its dev rows."""


@dataclass(frozen=True)
class FileRecipe:
    """`pasts` says for each task what a champion did with its rows. `claim` hears of a run before any work on it."""

    config: Config
    files: Mapping[str, TaskFiles]
    pasts: Mapping[str, Mapping[str, bytes]] = field(default_factory=dict)
    claim: Callable[[Run, Mapping[str, Prepared]], None] = lambda run, data: None
    refit_of: str | None = None
    # A refit has no dev rows, so it keeps what was chosen on them.
    tunings: Mapping[str, Tuning] = field(default_factory=dict)

    @cached_property
    def _model(self) -> dict[str, Any]:
        return describe_model(self.config)

    @cached_property
    def data(self) -> dict[str, Prepared]:
        return {
            name: locate_prepared(self.config, files, self._model, self.pasts.get(name))
            for name, files in self.files.items()
        }

    def open(self, engine: Engine) -> tuple[RunSpec, Run]:
        run = open_run(
            self.config, {task: data.fingerprint for task, data in self.data.items()}, self._model, self.refit_of
        )
        self.claim(run, self.data)
        self.restore(engine)
        if not (run.started or self.refit_of):
            require_unseen_dev_rows(engine, self.config, self.data)
        if not self.refit_of:
            describe_data(self.files, self.data)
        code, is_refit = self._model["code"], bool(self.refit_of)
        return NetworkSpec(self.config, self.data, run.blocks, code=code, is_refit=is_refit, tunings=self.tunings), run

    def restore(self, engine: Engine) -> None:
        prepare_data(
            engine,
            [
                PrepareJob(self.config, files, self.data[name], pasts=self.pasts.get(name, {}))
                for name, files in self.files.items()
            ],
        )

    def refit(self, run: Run) -> "FileRecipe | None":
        whole = {
            name: replace(files, config=files.config.model_copy(update={"dev_fraction": 0.0}))
            for name, files in self.files.items()
            if self.data[name].index().needs_refit
        }
        if not whole:
            return None
        files = {**self.files, **whole}
        training = self.config.training.model_copy(update={"max_epochs": run.verdict.best_epoch, "monitor": LAST_EPOCH})
        tasks = {name: each.config for name, each in files.items()}
        pasts = {name: each for name, each in self.pasts.items() if name not in whole}
        config = self.config.model_copy(update={"tasks": tasks, "training": training})
        return FileRecipe(config, files, pasts, self.claim, run.name, run.epochs[run.verdict.best_epoch - 1].tunings)


class SuppliedConfig(Config):
    """A config that brings its recipe. Prefect records only the settings."""

    recipe: Any = Field(exclude=True, repr=False)


def settings_of(config: ConfigSource, overrides: Sequence[str]) -> Config:
    return config if isinstance(config, SuppliedConfig) else load_config(config, overrides)


def recipe_of(config: Config) -> Recipe:
    if isinstance(config, SuppliedConfig):
        recipe: Recipe = config.recipe
        return recipe
    files = check_job(config)
    return ItemRecipe(config, ItemFiles.find(config)) if config.has_own_module else FileRecipe(config, files)
