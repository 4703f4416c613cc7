"""A challenger starts from the champion's weights only if those have not seen its dev rows."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from shardfit.configs.schema import Config
from shardfit.core.errors import SeenRowsError
from shardfit.flows.runtime.progress import Notice, Status, announce
from shardfit.flows.training.item_recipe import ItemRecipe
from shardfit.flows.training.recipes import FileRecipe
from shardfit.kinds.run_spec import RunSpec
from shardfit.storage.runs.run import Run
from shardfit.tasks.engines import Engine

AnyRecipe = TypeVar("AnyRecipe", FileRecipe, ItemRecipe)


def open_challenger(
    engine: Engine, fresh: AnyRecipe, warm_start: Config | None, check: Callable[[AnyRecipe], None] = lambda _: None
) -> tuple[AnyRecipe, RunSpec, Run]:
    """Which rows are held out shows only once the data is prepared. `check` may then raise `SeenRowsError` too."""
    if warm_start:
        warm = replace(fresh, config=warm_start)
        try:
            spec, run = warm.open(engine)
            check(warm)
        except SeenRowsError:
            announce(Notice("Training starts from scratch: the champion was trained on rows that are now held out."))
        else:
            announce(Status("Training starts from the champion's weights"))
            return warm, spec, run
    return fresh, *fresh.open(engine)
