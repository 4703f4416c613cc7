"""A trained model of type torch, for predicting and scoring. Its class is imported only if its user names it."""

import logging
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn

import pandas as pd
import pyarrow as pa
import torch
from torch import Tensor

from shardfit.configs.schema import Config
from shardfit.core.errors import InputError, NoRowsError, blaming, listed
from shardfit.core.locations import anchored, is_local
from shardfit.learning.metrics.tallies import Metrics
from shardfit.learning.modules.items import PROFILED_ITEMS, Items
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.profile import ItemProfile
from shardfit.learning.modules.source import ModuleClass
from shardfit.learning.runtime.devices import full_float32
from shardfit.learning.runtime.generators import own_generators
from shardfit.serving.scorer import Location, Warn
from shardfit.serving.trained_model import Model, ModelAddress, choose_task, refuse_faults
from shardfit.storage.fs.json_records import digest
from shardfit.storage.fs.sources import Source, below, download, find_sources, hash_source
from shardfit.storage.models.model_folder import StoredClass, StoredModel, read_description
from shardfit.storage.models.own_module import load_own_module

logger = logging.getLogger("shardfit")

Data = Location | Source | Sequence[Location]


@dataclass(frozen=True)
class ModuleAddress(ModelAddress):
    """`factory` is the class, or its name."""

    @staticmethod
    def code_named_in(config: Config, stored: StoredModel) -> str | None:
        return next(iter(config.tasks.values())).module

    def open(self, warn: Warn = logger.warning) -> "ModuleModel":
        stored = read_description(self.folder)
        model = ModuleModel(self, stored, load_own_module(self.folder, stored, self.source(stored).build()), warn)
        for edit in model.edits:
            warn(edit)
        return model

    def fingerprint(self) -> str:
        stored = read_description(self.folder)
        described = stored.model_dump(mode="json", exclude={"run"})
        return digest(
            [described, self.source(stored).code(), self.depends(stored), self.limits.model_dump(mode="json")]
        )

    def source(self, stored: StoredModel) -> ModuleClass:
        origin = origin_of(stored)
        if self.factory is None:
            raise InputError(
                f"{self.folder} was trained with the module {origin.name!r}, and a stored model never imports code by "
                f"itself. If you trust that code, pass --module {origin.name}, or module= in Python."
            )
        return ModuleClass(self.factory, self.import_path, origin.options, origin.seed)

    def depends(self, stored: StoredModel) -> dict[str, str]:
        """The hashes of the files that the model depends on, as far as they can be found from here."""
        found = {}
        for name in origin_of(stored).depends:
            # A stored name is never fetched, and a module that needs a missing file says so itself.
            with suppress(InputError):
                if is_local(name) and (path := Path(self.import_path or "", name)).is_file():
                    found[name] = hash_source(find_sources([str(path.absolute())], "depends", any_file=True)[0])
        return found

    def edits(self, stored: StoredModel) -> list[str]:
        """What is no longer as the model was trained with."""
        origin, source = origin_of(stored), self.source(stored)
        name = source.name if isinstance(source.name, str) else source.name.__name__
        is_same = source.code() == origin.code and name.rpartition(":")[2] == origin.name.rpartition(":")[2]
        files = [name for name, sha256 in self.depends(stored).items() if sha256 != origin.depends[name]]
        return [f"the code of {name}"] * (not is_same) + files


class ModuleModel(Model):
    """`module` is the trained `torch.nn.Module`. Where a built-in model takes rows, this takes files."""

    def __init__(self, address: ModuleAddress, stored: StoredModel, learner: ModuleLearner, warn: Warn) -> None:
        self._address, self._stored, self.learner, self.warn = address, stored, learner, warn
        self.module, self.origin = learner.module, origin_of(stored)
        self.edits = [
            f"The model was not trained with {edit} as it is now, so its outputs may be wrong. Retrain, or put it back."
            for edit in address.edits(stored)
        ]
        self.faults = list(self.edits)

    @property
    def tasks(self) -> list[str]:
        return [self.origin.task]

    def predict(self, frame: Data, task: str | None = None) -> pd.DataFrame:  # type: ignore[override]
        """Of a file, a glob or a list of them: a row for each item, with its `file` and its `item` number there."""
        return pa.concat_tables(self.predict_files(frame, task), promote_options="permissive").to_pandas()

    def predict_files(self, data: Data, task: str | None = None, read: Sequence[str] = ()) -> Iterator[pa.Table]:
        rows, has_rows = self._items(self._sources(data, task, read)), False
        while True:
            with own_generators(seed=0), full_float32(), torch.no_grad():
                if not (taken := list(islice(rows, self.origin.batch_size))):
                    break
                files, numbers, items = zip(*taken, strict=True)
                # A collate of the user's may sort its items, which would part the rows from their files.
                batches = [[each] for each in items] if self.learner.method("collate") else [list(items)]
                parts = [
                    _columns(self.learner.eval().predict(self.learner.collate(each)), len(each)) for each in batches
                ]
                outputs = {name: pa.array([row for part in parts for row in part[name]]) for name in parts[0]}
            has_rows = True
            yield pa.table({"file": files, "item": numbers, **outputs})
        if not has_rows:
            raise NoRowsError("The module's dataset finds no item in the input. Give other files.")

    def require_sound_input(self, data: Data, task: str | None = None, read: Sequence[str] = ()) -> None:
        with own_generators():
            for _ in self._items(self._sources(data, task, read), warns=False):
                pass
        refuse_faults(self.faults)

    def evaluate(self, data: Data, task: str | None = None, read: Sequence[str] = ()) -> Metrics:
        with ExitStack() as stack, own_generators(), full_float32():
            paths = [_local(source, stack) for source in self._sources(data, task, read)]
            self.origin.traits.require_folders(paths, "the input")
            tally = Items(self.learner.dataset(paths, train=False), paths).score(self.learner, self.origin.batch_size)
        if "loss" not in tally.metrics():
            raise InputError("The input has no target, or its loss is not finite. Check the files.")
        return tally.metrics()

    def explain(self, *arguments: Any, **options: Any) -> NoReturn:
        raise InputError("explain shuffles the columns of a table, but the task's type is torch.")

    def labels_tokens(self, task: str | None = None) -> bool:
        return False

    def check_columns(self, source: Source, task: str | None = None, read: Sequence[str] = ()) -> None:
        self._sources(source, task, read)

    def _sources(self, data: Data, task: str | None, read: Sequence[str]) -> list[Source]:
        choose_task(self.tasks, task)
        if read or isinstance(data, pd.DataFrame):
            raise InputError("A model of type torch reads files with its own dataset. Give only their paths or URLs.")
        if isinstance(data, Source):
            return [data]
        locations = [data] if isinstance(data, str | os.PathLike) else data
        return find_sources([anchored(each, Path()) for each in locations], "input", any_file=True)

    def _items(self, sources: Sequence[Source], *, warns: bool = True) -> Iterator[tuple[str, int, Any]]:
        """The dataset gets one file at a time, which is how each item's file is known."""
        sample, empty, stride = list[Any](), list[str](), -(-len(sources) // PROFILED_ITEMS)
        for place, source in enumerate(sources):
            with ExitStack() as stack:
                path = _local(source, stack)
                items = Items(self.learner.dataset([path], train=False), [path])
                empty += [str(source)] * (not len(items))
                gap = -(-len(items) // max(PROFILED_ITEMS // len(sources), 1))
                for number in range(len(items)):
                    (item,) = items.load([number], number)
                    sample += [item] * (place % stride == 0 and number % gap == 0)
                    yield str(source), number, item
        faults = self.origin.traits.profile.faults(ItemProfile.of(sample), self._address.limits, labelled=False)
        origin = str(sources[0]) if len(sources) == 1 else f"{len(sources):,} input files"
        found = [f"{origin}: {fault}" for fault in faults]
        self.faults = [*self.edits, *found]
        for sentence in (*found, *[f"The dataset finds no item in {listed(empty, 3)}."] * bool(empty)) if warns else ():
            self.warn(sentence)


def origin_of(stored: StoredModel) -> StoredClass:
    assert stored.module is not None
    return stored.module


def _local(source: Source, stack: ExitStack) -> Path:
    if is_local(source.location):
        return Path(source.path)
    path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="shardfit-")), below(source.path))
    download(source, path)
    return path


def _columns(outputs: Any, rows: int) -> dict[str, list[Any]]:
    wanted = "Return a dict with a tensor or a list for each column, and a row for each item"
    if not isinstance(outputs, Mapping) or {"file", "item"} & outputs.keys():
        raise InputError(f"The module's predict returned a {type(outputs).__name__}. {wanted}, not named file or item.")
    with blaming("The module's predict returned something that is no column", wanted):
        columns = {
            str(name): pa.array(each.tolist() if isinstance(each, Tensor) else list(each)).to_pylist()
            for name, each in outputs.items()
        }
    for name in (name for name, column in columns.items() if len(column) != rows):
        raise InputError(
            f"The module's predict returned {len(columns[name])} rows as {name!r} for {rows} items. {wanted}."
        )
    return columns
