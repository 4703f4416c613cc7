"""A run may not start from a model that has trained on its dev rows, whose scores would then flatter it."""

import re
from collections.abc import Mapping
from dataclasses import replace

from shardfit.configs.schema import Config
from shardfit.core.errors import DamageError, RequestError, SeenRowsError
from shardfit.data.datasets.identity import ancestors_in, parent_model
from shardfit.data.datasets.prepared import Prepared
from shardfit.flows.runtime.progress import Notice, announce
from shardfit.kinds.builtin.seen_rows import SeenJob
from shardfit.storage.fs.store import Store
from shardfit.storage.models.model_folder import StoredModel
from shardfit.storage.runs.run_history import RunHistory
from shardfit.tasks.engines import Engine
from shardfit.tasks.steps import seen_step

_PLACE_IN_A_STORE = re.compile(r"/(runs/[^/]+/models|registry/versions)/[^/]+(/before-refit)?/?$")


def require_unseen_dev_rows(engine: Engine, config: Config, data: Mapping[str, Prepared]) -> None:
    if not (parent := parent_model(config)):
        return
    run = _run_of(parent, config)
    for task, old in ((task, old) for task, old in _pairs(parent, config) if data[task].rows("dev")):
        share = _seen_share(engine, task, data[task], run, old) if run else None
        if share is None:
            announce(
                Notice(
                    f"{task}: the starting model's prepared data is not in its store. If it was trained on the dev "
                    "rows, their scores are too good."
                )
            )
        elif share:
            raise SeenRowsError(
                f"model.init_from was trained on about {share:.0%} of the dev rows of tasks.{task}, so their scores "
                f"would be too good. Hold out the rows that it held out, give new rows as tasks.{task}.dev, or remove "
                "model.init_from."
            )


def _pairs(parent: StoredModel, config: Config) -> list[tuple[str, str]]:
    """Each task with the parent's that may have had its rows. One that was renamed still inherits the shared layers."""
    if parent.module:
        return [(task, parent.module.task) for task in config.tasks]
    known = ancestors_in(parent, config.tasks)
    left = {old: each.settings.kind.inputs for old, each in parent.tasks.items() if old not in known.values()}
    new = {task: each.kind.inputs for task, each in config.tasks.items() if task not in known}
    return [*known.items(), *((task, old) for task in new for old in left if new[task] == left[old])]


def _run_of(model: StoredModel, config: Config) -> RunHistory | None:
    """A folder that was copied out of its store may still have its run in this one."""
    folder = Store(str(config.model.init_from))
    url = str(folder.local_path.resolve()) if folder.local_path else folder.url
    home, is_in_a_store = _PLACE_IN_A_STORE.subn("", url)
    homes = [*[Store(home)] * is_in_a_store, Store(config.store) / model.name]
    for place in (each / "runs" / model.run for each in homes):
        try:
            if (run := RunHistory(place)).started:
                return run
        except RequestError as refusal:
            # Whoever may read a model need not be let into the rest of its store.
            announce(Notice(f"{place} cannot be read: {refusal.reason}."))
    return None


def _seen_share(engine: Engine, task: str, data: Prepared, run: RunHistory, old: str) -> float | None:
    earlier = replace(data, folder=run.home / "prepared" / run.prepared[old], fingerprint=run.prepared[old])
    try:
        return seen_step(engine, SeenJob(task, data, earlier)) if earlier.exists() else None
    except DamageError as damage:
        if damage.folder != str(earlier.folder):
            raise
        return None
