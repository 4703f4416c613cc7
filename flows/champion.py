"""The model in use, as a challenger meets it: what can be compared, held out and inherited."""

from collections.abc import Mapping

from shardfit.configs.errors import InputError, listed
from shardfit.configs.schema import Config
from shardfit.flows.progress import Notice, Status, announce
from shardfit.flows.references import vouched_for
from shardfit.learning.features import Features
from shardfit.learning.findings import TaskFindings
from shardfit.learning.profiles import Profile
from shardfit.storage.holdout import HoldoutKey, for_the_champion
from shardfit.storage.ingredients import ancestors_in, shape_misfit
from shardfit.storage.model_folder import read_description
from shardfit.storage.prepared import Prepared
from shardfit.storage.registry import Registered
from shardfit.storage.task_files import TaskFiles, require_columns
from shardfit.storage.versions import read_profiles
from shardfit.tasks.engines import Engine
from shardfit.tasks.steps import champion_step
from shardfit.tasks.work.champion import ChampionJob


class Champion:
    """Its tasks go by the challenger's names. It refuses a challenger that it cannot be compared with."""

    def __init__(self, registered: Registered, config: Config, files: Mapping[str, TaskFiles]) -> None:
        self._folder, self._version, self._config, self._files = registered.folder, registered.version, config, files
        self._stored = read_description(self._folder)
        self._tasks = ancestors_in(self._stored, config.tasks)
        keys = self._version.holdout_keys
        self.holdout_keys = {new: keys[old] for new, old in self._tasks.items() if old in keys}
        with for_the_champion():
            self._check_tasks()
            self._check_columns()
        self._say_what_changed()

    def as_starting_point(self) -> Config | None:
        """The config with the champion's weights to start from, if it asks for that and they fit."""
        config = self._config
        if not config.retrain.warm_start:
            return None
        ignored = (
            f"the column {column!r} is now ignored, but is an input"
            for task in self._tasks
            for column in self._columns_of(task)
            if column not in self._files[task].inputs
        )
        if misfit := shape_misfit(config, self._stored) or next(ignored, None):
            announce(Notice(f"Training starts from scratch: {misfit} in the champion."))
            return None
        announce(Status(f"Training starts from the weights of version {self._version.number}"))
        return config.model_copy(update={"model": config.model.model_copy(update={"init_from": self._folder.url})})

    def score(self, engine: Engine, data: Mapping[str, Prepared]) -> dict[str, TaskFindings]:
        gains = {task: self._labels_gained(task, data[task]) for task in self._tasks}
        announce(Status(f"Scoring the champion, version {self._version.number}, on the held-out rows"))
        address = vouched_for(self._folder, self._config)
        jobs = [ChampionJob(address, old, self._files[new], data[new]) for new, old in self._tasks.items()]
        findings = zip(self._tasks, champion_step.fan_out(engine, jobs), strict=True)
        # These two pass over rows whose label a model lacks, so they would not be on the same rows.
        return {task: found.without("loss", "auc") if gains[task] else found for task, found in findings}

    def profiles(self) -> dict[str, Profile]:
        stored = read_profiles(self._folder)
        return {new: stored[old] for new, old in self._tasks.items() if old in stored}

    def _labels_gained(self, task: str, prepared: Prepared) -> list[str]:
        """The champion misses every row of such a label, so a mere change of spelling would beat it."""
        known = self._stored.tasks[self._tasks[task]].target.labels
        gained = sorted(set(prepared.index().task.target.labels) - set(known))
        spellings = {_bare(label): label for label in known}
        with for_the_champion():
            for label in gained:
                if twin := spellings.get(_bare(label)):
                    raise InputError(f"tasks.{task}.train has the label {label!r}, which it spells {twin!r}. Use that.")
        if gained:
            announce(Notice(f"{task}: the champion lacks the label {listed(gained)}, and misses every such row."))
        return gained

    def _columns_of(self, task: str) -> list[str]:
        features = self._stored.tasks[self._tasks[task]].features
        return HoldoutKey.of(features).columns if isinstance(features, Features) else []

    def _check_tasks(self) -> None:
        old, new = self._stored.tasks, self._config.tasks
        for name in sorted(old.keys() & new.keys() - self._tasks.keys()):
            raise InputError(f"tasks.{name}.type is {new[name].type}, but the champion's is {old[name].settings.type}.")
        if not self._tasks:
            raise InputError(f"It has the tasks {listed(list(old))}, and the config none of the same name and type.")
        if self._stored.network.factory not in (None, self._config.model.factory):
            raise InputError(f"It was built by {self._stored.network.factory!r}, which model.factory no longer names.")

    def _check_columns(self) -> None:
        for task in self._tasks:
            splits, key = self._files[task].splits, self.holdout_keys.get(task)
            wanted = [*self._columns_of(task), *(key.columns if key and "dev" not in splits else [])]
            for file in splits.get("dev", splits["train"]) if wanted else ():
                require_columns(str(file), file.columns(), list(dict.fromkeys(wanted)), "Add it to the file")

    def _say_what_changed(self) -> None:
        for name in sorted(self._stored.tasks.keys() - self._tasks.values()):
            announce(Notice(f"The champion has the task {name!r}, which the challenger will lack."))
        for new, old in self._tasks.items():
            task, before = self._config.tasks[new], self._version.config["tasks"][old]
            if not task.dev and (before["dev"] or task.dev_fraction > before["dev_fraction"]):
                announce(
                    Notice(
                        f"{new}: rows are now held out that the champion was trained on, which flatters it. If it "
                        "wins for that reason, retrain once with --ignore-champion."
                    )
                )


def _bare(label: str) -> str:
    return label.casefold().rstrip(".").replace(" ", "_")
