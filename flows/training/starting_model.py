"""A run may not start from a model that has trained on its dev rows, whose scores would then flatter it."""

import re
from collections.abc import Mapping
from dataclasses import replace

from shardfit.configs.schema import Config
from shardfit.core.errors import DamageError, SeenRowsError
from shardfit.flows.runtime.progress import Notice, announce
from shardfit.storage.datasets.identity import ancestors_in, parent_model
from shardfit.storage.datasets.prepared import Prepared
from shardfit.storage.fs.store import Store
from shardfit.storage.models.model_folder import StoredModel
from shardfit.storage.runs.run_history import RunHistory
from shardfit.tasks.data.seen_rows import SeenJob
from shardfit.tasks.engines import Engine
from shardfit.tasks.steps import seen_step

MOST_SEEN = 0.05
_PLACE_IN_A_STORE = re.compile(r"/(runs/[^/]+/models|registry/versions)/[^/]+(/before-refit)?/?$")


def require_unseen_dev_rows(engine: Engine, config: Config, data: Mapping[str, Prepared]) -> None:
    if not (parent := parent_model(config)):
        return
    tasks = dict.fromkeys(data, parent.module.task) if parent.module else ancestors_in(parent, config.tasks)
    run = _run_of(parent, config)
    for task, old in ((task, old) for task, old in tasks.items() if data[task].rows("dev")):
        share = _seen_share(engine, task, data[task], run, old) if run else None
        if share is None:
            announce(
                Notice(
                    f"{task}: the starting model's prepared data is not in its store. If it was trained on the dev "
                    "rows, their scores are too good."
                )
            )
        elif share > MOST_SEEN:
            raise SeenRowsError(
                f"model.init_from was trained on about {share:.0%} of the dev rows of tasks.{task}, so their scores "
                f"would be too good. Hold out the rows that it held out, give new rows as tasks.{task}.dev, or remove "
                "model.init_from."
            )


def _run_of(model: StoredModel, config: Config) -> RunHistory | None:
    """A folder that was copied out of its store may still have its run in this one."""
    home, is_in_a_store = _PLACE_IN_A_STORE.subn("", str(config.model.init_from))
    homes = [*[Store(home)] * is_in_a_store, Store(config.store) / model.name]
    return next((run for each in homes if (run := RunHistory(each / "runs" / model.run)).started), None)


def _seen_share(engine: Engine, task: str, data: Prepared, run: RunHistory, old: str) -> float | None:
    earlier = replace(data, folder=run.home / "prepared" / run.prepared[old], fingerprint=run.prepared[old])
    try:
        return seen_step(engine, SeenJob(task, data, earlier)) if earlier.exists() else None
    except DamageError as damage:
        if damage.folder != str(earlier.folder):
            raise
        return None
