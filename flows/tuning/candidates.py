"""From a trial's values to its run, on the same files and the same dev rows as every other trial."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from shardfit.core.errors import InputError
from shardfit.data.datasets.identity import describe_model
from shardfit.data.datasets.prepared import TaskData
from shardfit.flows.training.recipe import Recipe
from shardfit.flows.tuning.space import Space, Values, described
from shardfit.kinds.module.data import ItemData
from shardfit.kinds.module.kind import ModuleKind
from shardfit.kinds.run_spec import RunSpec
from shardfit.learning.batching.epoch_sizes import choose_epoch_sizes
from shardfit.storage.runs.run import Run
from shardfit.tasks.engines import Engine


class _DevItems(NamedTuple):
    """What identifies a module's dev items: how many they are, their files' hashes, and their positions in those."""

    size: int
    file_hashes: list[str]
    positions: bytes


class Candidates:
    """Makes the recipe and the run for any values of the space.

    `recipe` is that of the config as it stands. Its files were looked up once, and all trials read those.
    """

    def __init__(self, space: Space, recipe: Recipe) -> None:
        self.space = space
        self._recipe = recipe
        # No lease covers the preparing of data, which trials share.
        self._preparing = threading.Lock()

    def recipe_for(self, values: Values) -> Recipe:
        """Make the recipe of a trial with these values."""
        own = self._recipe
        config = self.space.config_for(values)
        tasks = {}
        for name, task in own.config.tasks.items():
            # Only the varied keys are taken over, since `task` may have a snapshot in place of its query.
            keys = {key.split(".")[2] for key in values if key.startswith(f"tasks.{name}.")}
            tasks[name] = task.model_copy(update={key: getattr(config.tasks[name], key) for key in keys})
        return Recipe.for_training(own.kind.under(config.model_copy(update={"tasks": tasks})))

    def open(self, engine: Engine, values: Values) -> tuple[Recipe, RunSpec, Run]:
        """Prepare a trial's data, and return its recipe, spec and run.

        Trials prepare one at a time, since they share data. A trial whose module has other dev items than the config's
        is refused, since the scores would not compare.
        """
        with self._preparing, _blaming_the_space(values):
            recipe = self.recipe_for(values)
            spec, run = recipe.open(engine)
            self._require_same_items(recipe)
        return recipe, spec, run

    def check(self, engine: Engine) -> None:
        """Prepare the data, and refuse a search that it shows cannot work.

        There must be dev rows. Each choice and both ends of each range must give valid epoch sizes, and must leave a
        user's module with the same dev items.
        """
        _, spec, _ = self.open(engine, {})
        if not any(prepared.rows("dev") for prepared in spec.data.values()):
            key = f"tasks.{next(iter(spec.data))}"
            raise InputError(f"There are no dev rows to compare trials on. Raise {key}.dev_fraction, or set {key}.dev.")
        for values in self.space.probes():
            with _blaming_the_space(values):
                recipe = self.recipe_for(values)
                choose_epoch_sizes(recipe.config, spec.chunk_rows)
                if isinstance(recipe.kind, ModuleKind):
                    recipe.restore(engine)
                    self._require_same_items(recipe)

    def identity(self) -> object:
        """Describe all that decides a trial's outcome, as the key under which the search is stored.

        The number of trials is no part of it, so a search with more trials goes on from the stored ones.
        """
        tune = self._recipe.config.tune.model_dump(mode="json", include={"concurrency", "prune"})
        log_scales = {key: getattr(each, "log", None) for key, each in self.space.dimensions.items()}
        return [tune, log_scales, *map(self._identity_of, ({}, *self.space.probes()))]

    def prepared_for(self, all_values: Iterable[Values]) -> dict[str, TaskData]:
        """Locate the prepared data that trials with these values read, by its fingerprint."""
        prepared = {}
        for values in all_values:
            for data in self.recipe_for(values).data().values():
                prepared[data.fingerprint] = data
        return prepared

    def _identity_of(self, values: Values) -> object:
        """Describe the data and the settings that these values lead to, as a part of the search's identity."""
        with _blaming_the_space(values):
            recipe = self.recipe_for(values)
            config = recipe.config
            return [
                values,
                [recipe.kind.locate(task, None).fingerprint for task in config.tasks],
                {name: task.weight for name, task in config.tasks.items()},
                describe_model(config),
                config.model_dump(mode="json", include={"seed", "training", "parallel"}, exclude_defaults=True),
            ]

    def _require_same_items(self, recipe: Recipe) -> None:
        """Refuse a trial whose module has other dev items than the config's, as when an option reaches its dataset."""
        if isinstance(recipe.kind, ModuleKind):
            found = _dev_items(recipe)
            wanted = _dev_items(self._recipe)
            if found != wanted:
                raise InputError(
                    f"the module then has other dev items ({found.size:,}, against {wanted.size:,}), so the scores "
                    "would not compare. Remove the option that changes the items, or let it change only training items."
                )


@contextmanager
def _blaming_the_space(values: Values) -> Iterator[None]:
    """Name a trial's values in any InputError of the block."""
    try:
        yield
    except InputError as error:
        if not values or str(error).startswith("tune.space"):
            raise
        raise InputError(f"tune.space gives {described(values)}: {error}") from error


def _dev_items(recipe: Recipe) -> _DevItems:
    """Identify a module's dev items, by their count, their files' hashes and their positions."""
    (data,) = recipe.data().values()
    assert isinstance(data, ItemData)
    held = data.selection("dev")
    return _DevItems(
        size=data.rows("dev"),
        file_hashes=[file.sha256 for file in held.files],
        positions=b"" if held.positions is None else held.positions.tobytes(),
    )
