"""A task of type torch as a kind of model. The builder's module is one too."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import torch

from shardfit.configs.schema import Config
from shardfit.core.errors import DamageError
from shardfit.data.datasets.identity import describe_model
from shardfit.data.datasets.prepared import TaskData
from shardfit.data.rows.keyed_rows import KeyedRows, RowBlocks
from shardfit.data.rows.keying import EarlierRows, FoundRows
from shardfit.kinds.ancestors import Ancestor, Champion
from shardfit.kinds.module.alignment import FoundItems
from shardfit.kinds.module.comparison import compare_modules
from shardfit.kinds.module.data import ItemData
from shardfit.kinds.module.files import DEPENDS, ItemFiles
from shardfit.kinds.module.holdout import are_few, newest_files
from shardfit.kinds.module.makers import ModuleMaker, NamedModule
from shardfit.kinds.module.prepare import ModuleJob, hash_items, prepare_items
from shardfit.kinds.module.reference import keep_reference_files
from shardfit.kinds.module.review import review_items
from shardfit.kinds.module.rows import ItemRows, files_as_rows, items_as_rows, rows_of_old_data, with_previous
from shardfit.kinds.module.scoring import Scorer
from shardfit.kinds.module.spec import ItemSpec
from shardfit.kinds.protocol import Challenger, Night, Refit, Review
from shardfit.kinds.run_spec import RunSpec
from shardfit.learning.modules.built import Built
from shardfit.learning.trials.contract import check_metrics
from shardfit.promotion.evidence import Comparison
from shardfit.storage.fs.json_records import digest
from shardfit.storage.fs.sources import Source
from shardfit.storage.fs.store import Store
from shardfit.storage.models.model_folder import read_description
from shardfit.storage.models.own_module import read_built


@dataclass(frozen=True)
class ModuleKind:
    """The `Kind` of a user's module. The protocol says what each method does.

    A `given` module replaces the config's. If `traced`, each step is recorded for callbacks.
    """

    config: Config
    files: ItemFiles
    given: ModuleMaker | None = None
    traced: bool = False

    baseline: ClassVar[str] = "untrained weights"
    unit: ClassVar[str] = "items"

    @classmethod
    def find(cls, config: Config) -> Self:
        """Look up the task's files, and open none."""
        return cls(config, ItemFiles.find(config))

    def under(self, config: Config) -> Self:
        """Return the same files under other settings."""
        return replace(self, config=config)

    @cached_property
    def maker(self) -> ModuleMaker:
        """What builds the module: the one that a program gave, or else the class that the config names."""
        return self.given or NamedModule.of(self.config)

    def sources(self) -> list[Source]:
        """List the files of all splits, without those under `depends`."""
        return [source for split, each in self.files.sources.items() if split != DEPENDS for source in each.values()]

    def training_files(self) -> dict[str, str]:
        """Give the hash of each training file, by its name."""
        return {each.name: each.sha256 for each in self.files.hashed["train"]}

    def without(self, names: Collection[str]) -> Self:
        """Return a copy without these training files."""
        kept = {name: source for name, source in self.files.sources["train"].items() if name not in names}
        return replace(self, files=replace(self.files, sources={**self.files.sources, "train": kept}))

    def check_files(self) -> None:
        """Check nothing, since only the module can read its files."""

    def partial_columns(self, champion: Champion) -> dict[str, list[str]]:
        """List nothing, since only the module can read its files."""
        return {}

    def describe_data(self) -> object:
        """List each split's files with their hashes, as a JSON value that changes whenever the data does."""
        return self.files.described("train", "dev", "test")

    def describe_model(self) -> dict[str, Any]:
        """Return a JSON value that changes with the model's settings, its code, or the files that it depends on."""
        return describe_model(self.config) | self.files.described(DEPENDS)

    def describe_rows(self, task: str) -> dict[str, Any]:
        """Return a JSON value of all that decides the task's items and which are held out. Its hash names them."""
        settings = self.config.tasks[task]
        keys = {"module", "options", "dev_fraction"}
        keys.update(key for key in ("holdout", "stream_files") if key in settings.changed_keys())
        return {
            "files": self.files.described("train", "dev", "test", DEPENDS),
            "task": settings.model_dump(mode="json", include=keys),
            "code": [self._model["code"], self._model.get("files")],
            "seed": self.config.seed,
        }

    def find_rows(self, task: str, champion: Ancestor | None) -> FoundRows:
        """Find the task's rows, which are the units that are held out and compared between nights.

        A row is an item if the files are few or the champion's rows are items, and otherwise a whole file.
        """
        config = self.config
        settings = config.tasks[task]
        splits = self.files.hashed
        blocks = RowBlocks.of(Store(config.store) / config.name)
        job = self._job(task, self._previous(champion))
        correction = None
        are_items = _are_items(champion) if champion else None
        if settings.holdout == "newest":
            correction = newest_files(splits["train"], settings.dev_fraction, f"tasks.{task}")
            are_items = False
        elif are_items is None:
            are_items = are_few(splits["train"]) and (settings.holds_rows_out or self.maker.can_be_retrained)
        if are_items:
            copies = job.fetched(digest(self.describe_rows(task)))
            if hashed := hash_items(job, copies):
                items, learner = hashed
                rows = items_as_rows(splits, items, config.seed, settings.dev_fraction, blocks)
                rows = with_previous(rows, job.previous, blocks)
                return FoundItems(**vars(rows), job=job, local_files=copies, learner=learner, hashes=items.hashes)
        sizes = {name: each.size for name, each in self.files.by_name.items()}
        return with_previous(files_as_rows(splits, sizes, config.seed, correction), job.previous, blocks)

    def earlier_rows(self, task: str, ancestor: Ancestor, found: FoundRows) -> EarlierRows | None:
        """Open an earlier model's rows for pairing with those `found` tonight, or return None if they cannot be."""
        if ancestor.rows:
            stored = ItemRows.of(ancestor.rows)
            earlier = EarlierRows.of(ancestor.rows, stored.values())
            files = stored.files
        elif ancestor.prepared:
            data = ItemData(ancestor.prepared.folder, ancestor.prepared.fingerprint)
            earlier = rows_of_old_data(data)
            files = list(data.record.files["train"])
        else:
            return None
        tonight = {file.sha256 for each in self.files.hashed.values() for file in each}
        # Files cannot be set beside items, unless it is plain that they have nothing in common.
        has_common_files = not tonight.isdisjoint(file.sha256 for file in files)
        if not earlier.values.shared_with(found.values) and has_common_files:
            return None
        if isinstance(found, FoundItems):
            return found.added_to(earlier, ancestor)
        return earlier

    def locate(self, task: str, split: str | None) -> ItemData:
        """Locate the prepared data by a hash of all that decides it, whether or not it exists yet.

        `split` is a hash of what earlier nights decided about the rows.
        """
        config = self.config
        training = config.training
        # Preparing tries these on the module.
        tried = [
            training.model_dump(mode="json", include={"optimizer", "parts", "schedule"}),
            config.parallel.average_optimizer_state,
        ]
        fingerprint = digest(self.describe_rows(task) | {"past": split, "tried": tried})
        batch_size = training.batch_size or max((training.total_batch_size or 1) // config.parallel.replicas, 1)
        return ItemData(Store(config.store) / config.name / "prepared" / fingerprint, fingerprint, batch_size)

    def prepare(self, task: str, rows: KeyedRows, data: TaskData, device: torch.device) -> None:
        """Try the module on the task's items, and store in `data` which items each split has."""
        found = ItemRows.of(rows)
        prepare_items(self._job(task, found.previous()), found, data, device)

    def notices(self, task: str) -> list[str]:
        """List nothing, since only the module can read its files."""
        return []

    def identify_model(self, data: Mapping[str, TaskData]) -> dict[str, Any]:
        """Describe the module for the hash that names a run, with whether it sets its own learning rate."""
        return self._model | {"has_rate": _only_task(data).record.has_rate}

    def spec(self, data: Mapping[str, TaskData], blocks: Store, refit: Refit | None) -> RunSpec:
        """Check the config's metrics against the module's, and make the spec that tells workers how to train it."""
        check_metrics(self.config, _only_task(data).record.metrics)
        return ItemSpec(self.config, data, blocks, traced=self.traced, maker=self.maker)

    def review(self, night: Night, device: torch.device) -> Review:
        """Check tonight's items against the champion's. The data is prepared first, since the checks need that."""
        ((task, rows),) = night.rows.items()
        data = self.locate(task, rows.index().past)
        if not data.is_whole():
            self.prepare(task, rows, data, device)
        return review_items(night, Scorer(self.config, self.maker, data, device))

    def compare(self, night: Night, review: Review, challenger: Challenger, device: torch.device) -> Comparison:
        """Score the challenger and any champion for the gate."""
        score = Scorer(self.config, self.maker, _only_task(challenger.data), device)
        return compare_modules(night, review, challenger.picked, score)

    def keep_reference_rows(self, task: str, rows: KeyedRows) -> None:
        """Store the files of the rows that no run trains on, to compare later challengers with this one."""
        keep_reference_files(rows, self.files)

    @cached_property
    def _model(self) -> dict[str, Any]:
        """The module's settings and the hashes of its code, as JSON values."""
        return self.maker.described()

    def _job(self, task: str, previous: Built) -> ModuleJob:
        """Bundle what preparing the task needs. `previous` is what an earlier model's `prepare` returned."""
        return ModuleJob(self.config, task, self.maker, self.files.hashed, previous)

    def _previous(self, champion: Ancestor | None) -> Built:
        """Read what the module's `prepare` returned for the champion, or else for model.init_from.

        Tonight's `prepare` gets it as `previous`, to keep the numbering of words, ids and labels. It is empty without
        either model.
        """
        folder = None
        if champion:
            folder = champion.folder
        elif self.config.model.init_from:
            folder = Store(self.config.model.init_from)
        if folder is None:
            return Built()
        return read_built(folder, read_description(folder)).only_prepared()


def _only_task(data: Mapping[str, TaskData]) -> ItemData:
    """Return the prepared data of the only task, since a config of type torch has just one."""
    (found,) = data.values()
    assert isinstance(found, ItemData)
    return found


def _are_items(champion: Ancestor) -> bool | None:
    """Whether the champion's data was tracked as single items (True) or as whole files (False).

    Its challengers must do the same. A champion without stored rows tells by whether its prepared data has item hashes.
    Return None if both are lost, or what is read is damaged.
    """
    with suppress(DamageError):
        if champion.rows:
            return ItemRows.of(champion.rows).are_items
        if champion.prepared:
            return bool(ItemData(champion.prepared.folder, champion.prepared.fingerprint).record.keys)
    return None
