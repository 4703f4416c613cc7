"""A trained model of type torch, for predicting and scoring. Its class is imported only if its user names it."""

import glob
import logging
import math
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn

import pandas as pd
import pyarrow as pa
import torch
from torch import nn

from shardfit.configs.schema import Config
from shardfit.core.errors import InputError, MisfitError, NoRowsError, listed
from shardfit.core.locations import anchored, is_local
from shardfit.learning.modules.items import PROFILED_ITEMS, Items
from shardfit.learning.modules.labelled_rows import labelled_items_of
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.predicting import Columns, predicted
from shardfit.learning.modules.profile import ItemProfile
from shardfit.learning.modules.source import ModuleClass
from shardfit.learning.runtime.devices import full_float32
from shardfit.learning.runtime.generators import own_generators, seed_generators
from shardfit.learning.runtime.user_code import hash_sources
from shardfit.promotion.item_checks import faults_of_items
from shardfit.serving.analysis.segments import column_names, module_segments
from shardfit.serving.reproducing import check_answers
from shardfit.serving.scorer import Location, Warn
from shardfit.serving.trained_model import Model, ModelAddress, choose_task, names_beside, refuse_faults
from shardfit.storage.fs.json_records import digest
from shardfit.storage.fs.sources import Source, download, find_sources, hash_source, safe_relative_path
from shardfit.storage.models.migrations import source_hash_of_format_2
from shardfit.storage.models.model_folder import StoredClass, StoredModel, read_description
from shardfit.storage.models.own_module import load_own_module, read_built

logger = logging.getLogger("shardfit")

Data = Location | Source | Sequence[Location]

_SOURCE_COLUMNS = ("file", "item")
_UNKNOWN_LABELS = (
    "The input may have a label or an id that this version does not know. Leave those items out, or retrain with them."
)


@dataclass(frozen=True)
class ModuleAddress(ModelAddress):
    """The address of a model of type torch. `factory` is the class, or its name."""

    @staticmethod
    def code_named_in(config: Config, stored: StoredModel) -> str | None:
        """Return the name of the module's class that the config gives for its one task."""
        return next(iter(config.tasks.values())).module

    def open(self, warn: Warn = logger.warning) -> "ModuleModel":
        """Load the model, and refuse it if today's code and files do not reproduce its predictions.

        The check repeats predictions that were recorded when it was saved. If they match, changed code or files only
        cause warnings. New files that match `depends` count as changes if no sample of the training data could be read
        for the check.
        """
        stored = read_description(self.folder)
        origin = origin_of(stored)
        built = read_built(self.folder, stored)
        learner = self.source(stored).build(built)
        built.restore(learner.module)
        load_own_module(self.folder, stored, learner)
        edits = self.edits(stored)
        try:
            has_read_a_sample = check_answers(origin, learner, self.import_path)
        except InputError as error:
            changes = [*edits, *self._further_files(origin)]
            cause = f"{listed(changes, 3)} changed" if changes else "a library, or something that it reads, changed"
            raise MisfitError(
                f"{self.folder} cannot be reproduced. {error} Since it was trained, {cause}. Put that back, or "
                "retrain. Whatever the module learns from data belongs in prepare(files, previous)."
            ) from error
        if not has_read_a_sample:
            edits += self._further_files(origin)
        model = ModuleModel(self, stored, learner, edits, warn)
        for edit in model.edits:
            warn(edit)
        return model

    def is_built_like(self, module: nn.Module) -> bool:
        """Whether the stored model was built with this module's attributes, and with no result of `prepare`."""
        built = read_built(self.folder, read_description(self.folder))
        return built.prepared is None and not built.differences(module)

    def fingerprint(self) -> str:
        """Hash all that predictions depend on: the stored model, its code and files as they are now, and the limits."""
        stored = read_description(self.folder)
        described = stored.model_dump(mode="json", exclude={"run"})
        code = hash_sources(self.source(stored).source_files())
        return digest([described, code, self.depends(stored), self.limits.model_dump(mode="json")])

    def source(self, stored: StoredModel) -> ModuleClass:
        """Return the class that the user named, with the options and seed that it was trained with."""
        origin = origin_of(stored)
        if self.factory is None:
            raise InputError(
                f"{self.folder} was trained with the module {origin.name!r}, and a stored model never imports code by "
                f"itself. If you trust that code, pass --module {origin.name}, or module= in Python."
            )
        return ModuleClass(self.factory, self.import_path, origin.options, origin.seed)

    def depends(self, stored: StoredModel) -> dict[str, str]:
        """Hash the files in the task's `depends` setting, as far as they can be found from here."""
        found = {}
        for name in origin_of(stored).depends:
            # A stored name is never fetched, and a module that needs a missing file says so itself.
            with suppress(InputError):
                path = Path(self.import_path or "", name)
                if is_local(name) and path.is_file():
                    found[name] = hash_source(find_sources([str(path.absolute())], "depends", any_file=True)[0])
        return found

    def edits(self, stored: StoredModel) -> list[str]:
        """List the code and files that have changed since the model was trained.

        The code counts as changed if the class has another name, or its source another hash. Models stored in format 2
        hashed the source in another way, so that hash passes too.
        """
        origin = origin_of(stored)
        source = self.source(stored)
        files = source.source_files()
        name = source.name if isinstance(source.name, str) else source.name.__name__
        has_its_source = origin.code in (hash_sources(files), source_hash_of_format_2(files.values()))
        edits = [file for file, sha256 in self.depends(stored).items() if sha256 != origin.depends[file]]
        if not has_its_source or name.rpartition(":")[2] != origin.name.rpartition(":")[2]:
            edits.insert(0, f"the code of {name}")
        return edits

    def _further_files(self, origin: StoredClass) -> list[str]:
        """List the files that match the task's `depends` patterns now, but were not there when it was trained."""
        root = self.import_path or "."
        patterns = [*origin.patterns, *(f"{pattern}/**" for pattern in origin.patterns)]
        names = {name for each in patterns for name in glob.iglob(each, root_dir=root, recursive=True)}  # noqa: PTH207
        return sorted(name for name in names - origin.depends.keys() if Path(root, name).is_file())


class ModuleModel(Model):
    """A trained model of type torch, which takes files, and also rows if it has a method `item`.

    `module` is the trained `torch.nn.Module`.
    """

    def __init__(
        self, address: ModuleAddress, stored: StoredModel, learner: ModuleLearner, edits: Sequence[str], warn: Warn
    ) -> None:
        """Wrap a loaded module, with a warning for each of the `edits` to its code or files since it was trained."""
        self._address = address
        self._stored = stored
        self.learner = learner
        # Makes the items, on the CPU wherever the module predicts.
        self._host = learner
        self.warn = warn
        self.module = learner.module
        self.origin = origin_of(stored)
        self.edits = [
            f"The model was not trained with {edit} as it is now, so its outputs may be wrong. Retrain, or put it back."
            for edit in edits
        ]
        self.faults = list(self.edits)

    @property
    def tasks(self) -> list[str]:
        return [self.origin.task]

    def to(self, device: torch.device) -> "ModuleModel":
        """Predict on that device from now on, and return this model.

        Off the CPU, each embedding gets a check of its ids, since one that is out of range would ruin CUDA for the
        whole process.
        """
        self._host = self.learner.on(device).on_the_host()
        if device.type != "cpu":
            for layer in self.module.modules():
                if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
                    layer.register_forward_pre_hook(_refuse_unknown_ids)
        return self

    def predict(self, frame: Any, task: str | None = None, *, reasons: int = 0) -> Any:
        """Predict for files, a frame, a dict or a list of dicts.

        Files give a row for each item, with its `file` and its `item` number there. A frame gives a copy with the
        output columns, and dicts give only those.
        """
        self.check_reasons(reasons, task)
        if isinstance(frame, Mapping):
            return self.predict_rows([frame])[0]
        if isinstance(frame, list) and all(isinstance(each, Mapping) for each in frame):
            return self.predict_rows(frame)
        if not isinstance(frame, pd.DataFrame):
            return pa.concat_tables(self.predict_files(frame, task), promote_options="permissive").to_pandas()
        added = pd.DataFrame(self.predict_rows(rows_of(frame)), frame.index)
        names = names_beside(list(frame.columns), list(added.columns), self.warn)
        return pd.concat([frame.set_axis(names, axis="columns"), added], axis="columns")

    def predict_rows(self, rows: Sequence[Any]) -> list[dict[str, Any]]:
        """Predict for dicts, a batch at a time. An `InputError` has the `row` at fault."""
        predictions = []
        with own_generators(), full_float32():
            for start in range(0, len(rows), self.origin.batch_size):
                numbers = range(start, min(start + self.origin.batch_size, len(rows)))
                columns = self._predicted_rows(rows, numbers)
                predictions += [{name: each[place] for name, each in columns.items()} for place in range(len(numbers))]
        return predictions

    def predict_files(
        self, data: Data, task: str | None = None, read: Sequence[str] = (), *, reasons: int = 0
    ) -> Iterator[pa.Table]:
        """Stream the predictions for the items of some files, a batch at a time, each with its file and number."""
        self.check_reasons(reasons, task)
        rows = self._items(self._sources(data, task, read))
        has_rows = False
        while True:
            with own_generators(seed=0), full_float32():
                taken = list(islice(rows, self.origin.batch_size))
                if not taken:
                    break
                files, numbers, items = zip(*taken, strict=True)
                outputs = predicted(self.learner, self._host, items)
            has_rows = True
            file, item = names_beside(list(_SOURCE_COLUMNS), list(outputs), lambda _: None)
            yield pa.table({file: files, item: numbers, **outputs})
        if not has_rows:
            raise NoRowsError("The module's dataset finds no item in the input. Give other files.")

    def require_sound_input(self, data: Data, task: str | None = None, read: Sequence[str] = ()) -> None:
        """Read all items without predicting, and refuse them if a data check fails or the module has been edited."""
        with own_generators():
            for _ in self._items(self._sources(data, task, read), warns=False):
                pass
        refuse_faults(self.faults)

    def evaluate(
        self,
        data: Data | pd.DataFrame,
        task: str | None = None,
        read: Sequence[str] = (),
        *,
        by: str | Sequence[str] | None = None,
    ) -> dict[str, Any]:
        """Return the module's metrics on labelled files or a frame. `by` adds `segments`, for each value of a key."""
        with self.labelled_items(data, task, read) as items:
            with _naming_unknown_labels():
                tally = items.shuffled().score(self.learner, self.origin.batch_size)
            segments = module_segments(self.learner, items, self.origin.batch_size, column_names(by))
        if "loss" not in tally.metrics():
            raise InputError(f"The input has no target that counts, or its loss is not finite. {_UNKNOWN_LABELS}")
        return {**tally.metrics(), "segments": segments} if by else tally.metrics()

    @contextmanager
    def labelled_items(self, data: Data | pd.DataFrame, task: str | None, read: Sequence[str]) -> Iterator[Items]:
        """Make items for scoring: of files with the module's dataset, and of a frame with its `item`."""
        with ExitStack() as stack, own_generators(), full_float32():
            if isinstance(data, pd.DataFrame) and not read:
                choose_task(self.tasks, task)
                yield labelled_items_of(self._host, rows_of(data), self.origin.traits.profile)
                return
            paths = [_local(source, stack) for source in self._sources(data, task, read)]
            self.origin.traits.require_folders(paths, "the input")
            with _naming_unknown_labels():
                dataset = self.learner.dataset(paths, train=False)
            yield Items(dataset, paths)

    def explain(self, *arguments: Any, **options: Any) -> NoReturn:
        """Refuse, since a module has no columns that shardfit could shuffle."""
        raise InputError("explain shuffles the columns of a table, but the task's type is torch.")

    def tag_files(self, *arguments: Any, **options: Any) -> NoReturn:
        """Refuse, since only a built-in tagger labels the tokens of sentences."""
        raise InputError("tag_files labels the tokens of sentences, but the task's type is torch. Use predict_files.")

    def labels_tokens(self, task: str | None = None) -> bool:
        return False

    def check_columns(self, source: Source, task: str | None = None, read: Sequence[str] = ()) -> None:
        """Check only the task and the reading settings, since the module alone knows what its files must hold."""
        self._sources(source, task, read)

    def _predicted_rows(self, rows: Sequence[Any], numbers: range) -> Columns:
        """Predict for one batch of rows. If that fails, try each alone, to name the one at fault."""
        seed_generators(0, self.learner.device)
        try:
            if not all(isinstance(rows[number], Mapping) for number in numbers):
                raise InputError("It is no JSON object. Write it as {COLUMN: VALUE}.")
            return predicted(self.learner, self._host, [self._host.item(rows[number]) for number in numbers])
        except InputError as error:
            # Without an `item` method no row can be read, so none is at fault.
            if not self.learner.method("item"):
                raise
            if len(numbers) == 1:
                raise InputError(f"Row {numbers[0]}: {error}", row=numbers[0]) from error
            for number in numbers:
                self._predicted_rows(rows, range(number, number + 1))
            raise

    def _sources(self, data: Data, task: str | None, read: Sequence[str]) -> list[Source]:
        """Find the input files."""
        choose_task(self.tasks, task)
        if read or isinstance(data, pd.DataFrame):
            raise InputError("A model of type torch reads files with its own dataset. Give only their paths or URLs.")
        if isinstance(data, Source):
            return [data]
        locations = [data] if isinstance(data, str | os.PathLike) else data
        return find_sources([anchored(each, Path()) for each in locations], "input", any_file=True)

    def _items(self, sources: Sequence[Source], *, warns: bool = True) -> Iterator[tuple[str, int, Any]]:
        """Yield (file, number in the file, item) for each item, and at the end run the data checks on a sample.

        The dataset gets one file at a time, which is how each item's file is known. The sample is spread evenly over
        files and items. Failed checks are kept in `faults`, and with `warns` they and any empty files are warned of.
        """
        sample: list[Any] = []
        empty: list[str] = []
        file_stride = math.ceil(len(sources) / PROFILED_ITEMS)
        sampled_per_file = max(PROFILED_ITEMS // len(sources), 1)
        for place, source in enumerate(sources):
            with ExitStack() as stack:
                path = _local(source, stack)
                items = Items(self._host.dataset([path], train=False), [path])
                if len(items) == 0:
                    empty.append(str(source))
                item_stride = math.ceil(len(items) / sampled_per_file)
                for number in range(len(items)):
                    (item,) = items.load([number], number)
                    if place % file_stride == 0 and number % item_stride == 0:
                        sample.append(item)
                    yield str(source), number, item
        trained = self.origin.traits.profile
        faults = faults_of_items(trained, ItemProfile.of(sample), self._address.limits, labelled=False)
        origin = str(sources[0]) if len(sources) == 1 else f"{len(sources):,} input files"
        found = [f"{origin}: {fault}" for fault in faults]
        self.faults = [*self.edits, *found]
        if not warns:
            return
        for sentence in found:
            self.warn(sentence)
        if empty:
            self.warn(f"The dataset finds no item in {listed(empty, 3)}.")


def origin_of(stored: StoredModel) -> StoredClass:
    """Return what a model of type torch has stored about its class."""
    assert stored.module is not None
    return stored.module


def rows_of(frame: pd.DataFrame) -> list[dict[Any, Any]]:
    """Turn a frame into dicts, with None for a missing value."""
    rows: list[dict[Any, Any]] = frame.astype(object).where(frame.notna(), None).to_dict("records")
    return rows


@contextmanager
def _naming_unknown_labels() -> Iterator[None]:
    """Reword a failed look-up in the user's module, to say that the input may have a label that it does not know.

    The usual advice is to fix the code, but this code has already trained.
    """
    try:
        yield
    except InputError as error:
        if not isinstance(error.__cause__, LookupError | ValueError):
            raise
        fault, _, _ = str(error).rpartition(". ")
        raise InputError(f"{fault}. {_UNKNOWN_LABELS}") from error


def _local(source: Source, stack: ExitStack) -> Path:
    """Return a local path for a file. A download lasts until the stack closes."""
    if is_local(source.location):
        return Path(source.path)
    path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="shardfit-")), safe_relative_path(source.path))
    download(source, path)
    return path


def _refuse_unknown_ids(table: Any, arguments: tuple[Any, ...]) -> None:
    """Check an embedding's ids on the CPU.

    On CUDA, an id that is out of range would ruin the process, and with it every later prediction.
    """
    if not arguments:
        return
    ids = arguments[0].cpu()
    if ((ids < 0) | (ids >= len(table.weight))).any():
        raise IndexError("index out of range")
