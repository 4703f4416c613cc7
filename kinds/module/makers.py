"""Where a run's module comes from: a class that a config names, or an object that a program gives the builder."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar, Self

import torch

from shardfit.configs.schema import Config
from shardfit.core.locations import is_local
from shardfit.data.datasets.identity import describe_model
from shardfit.kinds.module.copies import LocalCopies
from shardfit.kinds.module.data import ItemData
from shardfit.learning.feed_forward.blueprint import Blueprint, ModuleSource, build_module
from shardfit.learning.feed_forward.network import LossSpec, Supervised
from shardfit.learning.modules.built import Built
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.source import ModuleClass
from shardfit.learning.modules.spares import Spares
from shardfit.learning.runtime.edits import edited_in_mid_run, source_hash
from shardfit.learning.runtime.read_files import hash_file
from shardfit.learning.runtime.user_code import hash_sources, last_import
from shardfit.learning.sync.partitions import load_named
from shardfit.serving.reproducing import with_answers
from shardfit.storage.fs.blocks import Block, block_for, pack_tensors, read_block, read_verified
from shardfit.storage.fs.json_records import digest
from shardfit.storage.fs.store import Store
from shardfit.storage.models.frozen import restore_frozen
from shardfit.storage.models.model_folder import StoredClass, Usage, save_module
from shardfit.storage.models.own_module import pack_own_module, save_own_module


@dataclass(frozen=True)
class NamedModule:
    """Makes the module of a class that the config names.

    `code` and `imported` are the hashes of its source, and of the files that this reads, when the run began.
    """

    config: Config
    code: str
    imported: Mapping[str, str]

    can_be_retrained: ClassVar[bool] = True

    @classmethod
    def of(cls, config: Config) -> Self:
        """Import the class, and hash its code as it is now."""
        source = ModuleClass.of(config)
        name = str(source.name)
        folder = source.import_path
        code = source_hash(name, source.key, folder)
        read = filter(Path.is_file, last_import(name).read)
        imported = {os.path.normpath(each).removeprefix(f"{folder}/"): hash_file(each) for each in sorted(read)}
        return cls(config, code, imported)

    def described(self) -> dict[str, Any]:
        """Describe the module's settings and code, for the hash that names a run."""
        return describe_model(self.config)

    def is_importable(self) -> bool:
        """Whether a fresh process can import the class."""
        return self._unedited().is_importable()

    def prepare(self, files: Sequence[Path], previous: Built) -> Built:
        """Call the class's `prepare` on the training files."""
        return self._unedited().prepare(files, previous)

    def build(self, built: Built) -> ModuleLearner:
        """Build the module from what its `prepare` returned.

        If the task streams its files, the learner's `name` is set to a hash of its code, options and prepared values.
        The number of items in each file is cached under that name, so a change to any of those means counting again.
        """
        learner = self._unedited().build(built)
        (task,) = self.config.tasks.values()
        if task.stream_files:
            prepared = block_for("", pack_tensors(built.only_prepared().tensors)).sha256
            learner.name = digest([self.code, dict(self.imported), task.module, task.options, prepared])
        return learner

    def for_a_job(self, build: Callable[[], ModuleLearner], spares: Spares, device: torch.device) -> ModuleLearner:
        """Get a module for one job on a worker: one that an earlier job built, or else a new one.

        It first refuses code that was edited since the run began.
        """
        self._unedited()
        return spares.take(build, device)

    def watching(self, copies: LocalCopies) -> AbstractContextManager[None]:
        """Return a context that refuses code which reads a file whose edits would go unnoticed."""
        return copies.reading_no_others(self.imported)

    def save(self, learner: ModuleLearner, folder: Store, data: ItemData, run: str, epoch: int) -> str:
        """Write a model folder, and return the hash of its weights."""
        ((task, settings),) = self.config.tasks.items()
        record = data.record
        root = self.config.model.import_path
        if record.built:
            folder.write(record.built.name, read_verified(data.folder, record.built))
        weights = pack_own_module(learner)
        origin = StoredClass(
            task=task,
            name=settings.module or "",
            options=settings.options,
            seed=self.config.seed,
            code=hash_sources(self._unedited().source_files()),
            depends={**self.imported, **{each.name: each.sha256 for each in data.depends()}},
            batch_size=data.batch_size,
            frozen=record.frozen,
            traits=record.traits,
            built=record.built,
            patterns=tuple(each.removeprefix(f"{root}/") for each in settings.depends if is_local(each)),
            depends_on_data=not set(data.depends()).isdisjoint(record.files["train"]),
            samples=tuple(each for each in record.samples if is_local(each.name)),
        )
        return save_own_module(folder, weights, with_answers(origin, learner, root), self.config.name, run, epoch)

    def _unedited(self) -> ModuleClass:
        """Return the class, or refuse it if its code or the files that this reads have changed since the run began."""
        source = ModuleClass.of(self.config)
        now = self.of(self.config)
        has_same_files = all(now.imported.get(name) == sha256 for name, sha256 in self.imported.items())
        if now.code != self.code or not has_same_files:
            raise edited_in_mid_run(str(source.name), source.key)
        return source


@dataclass(frozen=True)
class GivenModule:
    """Makes copies of the module that a program gave the builder. Its methods are those of `NamedModule`.

    It travels with each job, and so does a Dataset that is `augmented`. `first_epoch` is the user's count.
    """

    module: Blueprint[ModuleSource]
    weights: tuple[Store, Block]
    loss_spec: Blueprint[LossSpec]
    augmented: Blueprint[Any] | None
    usage: Usage
    first_epoch: int
    code: str
    seed: int

    can_be_retrained: ClassVar[bool] = False

    def described(self) -> dict[str, Any]:
        """Describe the module by its code, first weights, columns and first epoch, for the hash that names a run."""
        _, weights = self.weights
        return {"code": [self.code, weights.sha256, self.usage.columns, self.first_epoch]}

    def is_importable(self) -> bool:
        """Always false: the module is an object of the user's program, which a fresh process cannot import."""
        return False

    def prepare(self, files: Sequence[Path], previous: Built) -> Built:
        """Prepare nothing, since the program has already built its module."""
        return Built()

    def build(self, built: Built) -> ModuleLearner:
        """Make a copy of the program's module with its first weights, and pair it with its loss."""
        module = build_module(self.module, self.seed)
        load_named(module, _read_weights(*self.weights))
        return Supervised(module, self.loss_spec.build(), self.augmented)

    def for_a_job(self, build: Callable[[], ModuleLearner], spares: Spares, device: torch.device) -> ModuleLearner:
        """Build a new copy and keep no spares, since unpickling is cheap and a callback may keep the module."""
        return build().on(device)

    def watching(self, copies: LocalCopies) -> AbstractContextManager[None]:
        """Return a context that checks no reads. What the module took from any file is in its weights and rows."""
        return nullcontext()

    def usage_of(self, learner: ModuleLearner) -> Usage:
        """Return the record of how the module was trained, which is saved with it.

        It has the input columns and whether the loss is custom, and gains the attributes that training has changed.
        """
        return self.usage.model_copy(update={"changed": tuple(learner.state.changed_attributes())})

    def save(self, learner: ModuleLearner, folder: Store, data: ItemData, run: str, epoch: int) -> str:
        """Write the module to a model folder, under the user's count of epochs, and return the hash of its weights."""
        return save_module(folder, learner.module, self.first_epoch + epoch, self.usage_of(learner))


ModuleMaker = NamedModule | GivenModule


def untrained(maker: ModuleMaker, config: Config, data: ItemData, copies: LocalCopies) -> ModuleLearner:
    """Build the module as it was before training, with its frozen tensors.

    The files that it depends on are fetched first, since its `__init__` may read them. It then gets the shapes and
    attributes of its first build, so that all workers have the same module.
    """
    copies.paths(data.depends())
    learner = maker.build(data.built())
    data.built().restore(learner.module)
    learner.moves_attributes = data.record.traits.moves_attributes
    restore_frozen(learner.module, data.record.frozen, Store(config.store) / config.name)
    return learner


_read_weights = lru_cache(maxsize=1)(read_block)
