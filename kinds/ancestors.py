"""The earlier models that a run has to know: the champion, and the model that training starts from."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from shardfit.configs.schema import Config
from shardfit.configs.task import AUTO
from shardfit.core.errors import DamageError, InputError, RequestError, listed
from shardfit.data.datasets.identity import ancestors_in, parent_model
from shardfit.data.datasets.prepared import Prepared, prepared_of
from shardfit.data.rows.keyed_rows import KeyedRows
from shardfit.learning.metrics.evaluation import TaskEvaluation
from shardfit.learning.metrics.tallies import Metrics
from shardfit.learning.profiles.profiles import Profile
from shardfit.storage.fs.store import Store
from shardfit.storage.models.model_folder import StoredModel, read_description, read_profiles
from shardfit.storage.registry.entries import NewRows
from shardfit.storage.registry.registry import Registry
from shardfit.storage.registry.versions import Version
from shardfit.storage.runs.run_history import RunHistory

_PLACE_IN_A_STORE = re.compile(r"/(runs/[^/]+/models|registry/versions)/[^/]+(/before-refit)?/?$")


@dataclass(frozen=True)
class Ancestor:
    """One task of an earlier model, and what its store still has of its rows.

    A model from before rows had keys has only its `prepared` data. `time` is the column that it went by, and
    `folder` has the model itself.
    """

    task: str
    rows: KeyedRows | None
    prepared: Prepared | None
    time: str | None
    folder: Store | None = None
    # Whether the weights that serve have learnt its dev rows too.
    is_refit: bool = False

    @property
    def name(self) -> str:
        """The name of the model's stored rows, or else the fingerprint of its prepared data, or else empty."""
        if self.rows:
            return self.rows.name
        return self.prepared.fingerprint if self.prepared else ""

    def owns(self, damage: DamageError) -> bool:
        """Whether the damaged file is part of this earlier model's rows or prepared data."""
        is_prepared = self.prepared is not None and damage.folder == str(self.prepared.folder)
        return is_prepared or (self.rows is not None and self.rows.owns(damage))


@dataclass(frozen=True)
class Champion:
    """The model in use. Its `tasks` go by the challenger's names."""

    folder: Store
    version: Version
    stored: StoredModel
    tasks: Mapping[str, Ancestor]
    dev_scores_at_promotion: Mapping[str, TaskEvaluation]
    # The model's part in the name of its run, if that is still there.
    identity: Mapping[str, Any] | None

    @classmethod
    def of(cls, registry: Registry, config: Config, number: int | None = None) -> "Champion | None":
        """Read the registry's champion, or the version `number` in its place. Return None if there is none.

        Only its tasks that the config still has are described, under the config's names, with their stored rows and the
        dev scores that they had when this version was the challenger.
        """
        registered = registry.find(number) if number else registry.champion()
        if registered is None:
            return None
        version = registered.version
        decision = registry.promotions[version.number]
        stored = read_description(registered.folder)
        run = RunHistory(registry.home / "runs" / version.result.run)
        tasks = {}
        dev_scores = {}
        for new, old in ancestors_in(stored, config.tasks).items():
            time = version.config["tasks"][old].get("time")
            ancestor = _ancestor(registered.folder, run, old, decision.rows.get(old), time)
            tasks[new] = replace(ancestor, is_refit=stored.is_refit)
            if old in decision.challenger:
                dev_scores[new] = decision.challenger[old]
        identity = run.start.identity["model"] if run.started else None
        return cls(registered.folder, version, stored, tasks, dev_scores, identity)

    def require_comparable(self, config: Config) -> None:
        """Refuse a config whose tasks or factory differ so much that this champion cannot be compared with it."""
        types = self.stored.task_types
        with for_the_champion():
            retyped = [name for name in config.tasks if name in types and name not in self.tasks]
            if retyped:
                name = min(retyped)
                raise InputError(
                    f"tasks.{name}.type is {config.tasks[name].type}, but the champion's is {types[name]}."
                )
            if not self.tasks:
                raise InputError(
                    f"It has the tasks {listed(list(types))}, and the config none of the same name and type."
                )
            factory = self.stored.network.factory
            if factory not in (None, config.model.factory):
                raise InputError(f"It was built by {factory!r}, which model.factory no longer names.")

    def new_rows(self, task: str, rows: int, metrics: Metrics, errors: Metrics, targets: int) -> NewRows:
        """Record the champion's `metrics` on rows that came after its training, beside its own dev scores.

        `errors` are the standard errors of `metrics`, measured on so many `targets`. They are widened to those of the
        difference from the dev scores, which are taken to vary as much.
        """
        on_dev = self.dev_scores_at_promotion.get(task)
        dev_targets = on_dev.rows if on_dev else targets
        widening = math.sqrt(1 + targets / max(dev_targets, 1))
        return NewRows(
            rows=rows,
            metrics=metrics,
            promised=self.version.result.metrics[self.tasks[task].task]["dev"],
            errors={name: widening * error for name, error in errors.items() if math.isfinite(error)},
        )

    def profiles(self) -> dict[str, Profile]:
        """Read the profiles of the champion's training data, under the challenger's names for the tasks."""
        stored = read_profiles(self.folder)
        return {new: stored[old.task] for new, old in self.tasks.items() if old.task in stored}


@contextmanager
def for_the_champion() -> Iterator[None]:
    """Reword an `InputError` within the block, to say that it is the champion which cannot take the data."""
    try:
        yield
    except InputError as error:
        raise InputError(
            f"The champion cannot be scored on this data. {error} "
            "If the change is meant, retrain once with --ignore-champion."
        ) from error


def starting_tasks(config: Config) -> dict[str, Ancestor]:
    """Find, for each task, the task of model.init_from whose rows it may share. Without init_from there is none."""
    parent = parent_model(config)
    if parent is None:
        return {}
    run = _run_of(parent, config)
    names = run.row_names() if run else {}
    folder = Store(str(config.model.init_from))
    return {
        new: _ancestor(folder, run, old, names.get(old), config.tasks[new].time_column)
        for new, old in _task_pairs(parent, config)
    }


def _ancestor(folder: Store, run: RunHistory | None, task: str, rows: str | None, time: str | None) -> Ancestor:
    """Describe a task of the model in `folder`, with the rows and the prepared data that the store still has of it.

    `rows` is the name of its stored rows. A `time` of auto is replaced by the column that was chosen for them.
    """
    if run is None:
        return Ancestor(task, None, None, time, folder)
    keyed = KeyedRows(run.home, rows) if rows else None
    if time == AUTO:
        time = None
        with suppress(DamageError):
            time = keyed.index().time if keyed else None
    prepared = prepared_of(run, task) if run.started else None
    if prepared and not prepared.exists():
        prepared = None
    return Ancestor(task, keyed, prepared, time, folder)


def _task_pairs(parent: StoredModel, config: Config) -> Iterator[tuple[str, str]]:
    """Yield each task's name with that of its task in the parent model.

    A task with no match may have been renamed, and still inherits the shared layers. So it is paired with an unmatched
    task of the parent that has the same kind of inputs, and if possible the same target.
    """
    known = ancestors_in(parent, config.tasks)
    yield from known.items()
    gone = {old: each.settings for old, each in parent.tasks.items() if old not in known.values()}
    for new, task in config.tasks.items():
        alike = [old for old, settings in gone.items() if settings.kind.inputs == task.kind.inputs]
        if alike and new not in known:
            yield new, max(alike, key=lambda old: gone[old].target == task.target)


def _run_of(model: StoredModel, config: Config) -> RunHistory | None:
    """Find the run that made model.init_from, in the store that the folder lies in or else in the config's."""
    folder = Store(str(config.model.init_from))
    url = str(folder.local_path.resolve()) if folder.local_path else folder.url
    home, is_in_a_store = _PLACE_IN_A_STORE.subn("", url)
    homes = [Store(config.store) / model.name]
    if is_in_a_store:
        homes.insert(0, Store(home))
    for each in homes:
        # Whoever may read a model need not be let into the rest of its store.
        with suppress(RequestError):
            if (run := RunHistory(each / "runs" / model.run)).started:
                return run
    return None
