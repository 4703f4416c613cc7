"""What a run is made from: a config's files and settings, or a module and data that a program hands over."""

from collections.abc import Sequence
from typing import Any, Protocol

from pydantic import Field

from shardfit.configs.loading import ConfigSource, load_config
from shardfit.configs.schema import Config
from shardfit.flows.checks import check_job
from shardfit.flows.stages import prepare_data
from shardfit.storage.ingredients import describe_model
from shardfit.storage.prepared import locate_prepared
from shardfit.storage.run import Run, open_run
from shardfit.tasks.engines import Engine
from shardfit.tasks.work.setup import NetworkSetup, Setup


class Recipe(Protocol):
    @property
    def config(self) -> Config: ...

    def open(self, engine: Engine) -> tuple[Setup, Run]:
        """Get the data ready, and find the run."""

    def restore(self, engine: Engine) -> None:
        """Write again whatever the store lacks of the data and the starting weights."""


class _FileRecipe:
    def __init__(self, config: Config) -> None:
        self.config, self._files, self._model = config, check_job(config), describe_model(config)
        self._data = {name: locate_prepared(config, files, self._model) for name, files in self._files.items()}

    def open(self, engine: Engine) -> tuple[Setup, Run]:
        self.restore(engine)
        run = open_run(self.config, self._data, self._model)
        return NetworkSetup(self.config, self._data, run.blocks, code=self._model["code"]), run

    def restore(self, engine: Engine) -> None:
        prepare_data(engine, self.config, self._files, self._data)


class SuppliedConfig(Config):
    """A config that brings its recipe. Prefect records only the settings."""

    recipe: Any = Field(exclude=True, repr=False)


def settings_of(config: ConfigSource, overrides: Sequence[str]) -> Config:
    return config if isinstance(config, SuppliedConfig) else load_config(config, overrides)


def recipe_of(config: Config) -> Recipe:
    recipe: Recipe = config.recipe if isinstance(config, SuppliedConfig) else _FileRecipe(config)
    return recipe
