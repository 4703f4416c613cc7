"""Built-in tasks as a kind of model."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import pyarrow as pa
import torch

from shardfit.configs.schema import Config
from shardfit.core.errors import DamageError
from shardfit.data.columns.id_names import may_identify_people
from shardfit.data.columns.layout import layout_of
from shardfit.data.datasets.identity import describe_model
from shardfit.data.datasets.prepared import Prepared, TaskData
from shardfit.data.datasets.task_files import (
    FileIds,
    TaskFiles,
    columns_of_some_files,
    file_ids,
    file_memory,
    find_task_files,
    header_memory,
    look_up_sources,
    open_splits,
)
from shardfit.data.rows.keyed_rows import KeyedRows, RowBlocks, with_their_marks
from shardfit.data.rows.keying import EarlierRows, FoundRows
from shardfit.data.rows.marks import RowMark, has
from shardfit.data.rows.reference import KEY, ReferenceRows
from shardfit.kinds.ancestors import Ancestor, Champion
from shardfit.kinds.builtin.comparison import compare_networks
from shardfit.kinds.builtin.dev_scores import check_segment_columns, lone_breakdowns
from shardfit.kinds.builtin.migration import encoded_rows
from shardfit.kinds.builtin.prepare import prepare_task
from shardfit.kinds.builtin.reading import file_order, read_task
from shardfit.kinds.builtin.review import review_tasks
from shardfit.kinds.builtin.spec import NetworkSpec
from shardfit.kinds.builtin.typed_rows import Parsed, TypedRows, is_a_holdout_column, without_holdout_columns
from shardfit.kinds.protocol import Challenger, Night, Refit, Review
from shardfit.kinds.run_spec import RunSpec
from shardfit.learning.inputs.number_matrix import with_named_numbers
from shardfit.learning.networks.task_schema import TaskSettings
from shardfit.promotion.evidence import Comparison
from shardfit.storage.fs.file_hashes import FileCache
from shardfit.storage.fs.json_records import digest
from shardfit.storage.fs.sources import Source
from shardfit.storage.fs.store import Store

_SPLITS = {"train", "dev", "test"}


@dataclass(frozen=True)
class _TaskSources:
    """One task's files by split. All settings that are tried on them share their hashes."""

    splits: Mapping[str, Sequence[Source]]
    memory: FileCache

    @cached_property
    def hashes(self) -> list[str]:
        """The hash of each file's content, split after split."""
        return self.memory.hashes([source for sources in self.splits.values() for source in sources])


@dataclass(frozen=True)
class BuiltinKind:
    """The `Kind` of tables, texts and sentences. The protocol says what each method does."""

    config: Config
    _sources: Mapping[str, _TaskSources]

    baseline: ClassVar[str] = "a constant prediction"
    unit: ClassVar[str] = "rows"

    @classmethod
    def find(cls, config: Config) -> Self:
        """Look up the files of each task, and open none."""
        sources = {
            name: _TaskSources(look_up_sources(name, task), file_memory(config, f"files-{digest(name)}"))
            for name, task in config.tasks.items()
        }
        return cls(config, sources)

    def under(self, config: Config) -> Self:
        """Return the same files under other settings."""
        return replace(self, config=config)

    def sources(self) -> list[Source]:
        """List the files of all tasks and splits."""
        found: list[Source] = []
        for task in self._sources.values():
            for sources in task.splits.values():
                found += sources
        return found

    def training_files(self) -> dict[str, str]:
        """Give the hash of each training file, by its name."""
        found = {}
        for task in self._sources.values():
            sources = [(split, source) for split, each in task.splits.items() for source in each]
            for (split, source), sha256 in zip(sources, task.hashes, strict=True):
                if split == "train":
                    found[str(source)] = sha256
        return found

    def without(self, names: Collection[str]) -> Self:
        """Return a copy without these training files. A task that would have none left keeps them all."""
        sources = {}
        for name, task in self._sources.items():
            kept = [source for source in task.splits["train"] if str(source) not in names]
            sources[name] = replace(task, splits={**task.splits, "train": kept or task.splits["train"]})
        return replace(self, _sources=sources)

    @cached_property
    def files(self) -> dict[str, TaskFiles]:
        """Each task's files, with the columns that their headers name."""
        return {
            name: find_task_files(name, task, self._sources[name].splits, header_memory(self.config, name))
            for name, task in self.config.tasks.items()
        }

    def check_files(self) -> None:
        """Refuse a column of `retrain.segments` that the files lack."""
        check_segment_columns(self.files.values(), self.config.retrain.segments)

    def partial_columns(self, champion: Champion) -> dict[str, list[str]]:
        """List, by task, the columns that are new to the champion and that only some training files have."""
        found = {}
        for name, old in champion.tasks.items():
            task = self.config.tasks[name]
            partial = columns_of_some_files(task, self._sources[name].splits, header_memory(self.config, name))
            if not partial:
                continue
            known = layout_of(champion.stored.tasks[old.task], TaskSettings.of(task)).input_columns
            if new := [column for column in partial if column not in known]:
                found[name] = new
        return found

    def describe_data(self) -> object:
        """Identify each task's files by their content, as a JSON value that changes whenever the data does."""
        return {
            name: file_ids(open_splits(self._sources[name].splits, task), self._sources[name].hashes)
            for name, task in self.config.tasks.items()
        }

    def describe_model(self) -> dict[str, Any]:
        """Return a JSON value that changes with the model's settings or code."""
        return self._model

    def describe_rows(self, task: str) -> object:
        """Return a JSON value of all that decides how a task's rows are read and split. Its hash names them."""
        pretrained = bool(self.config.model.encoder.pretrained)
        # Reading checks the text columns against these settings.
        checked = [pretrained, bool(self.config.model.factory), len(self.config.tasks)]
        order = file_order(self.files[task])
        return [self._ids[task], self._settings(task), self._model.get("init_from"), task, checked, order]

    def find_rows(self, task: str, champion: Ancestor | None) -> FoundRows:
        """Read a task's rows. The columns that the champion ignored as ids stay ignored."""
        champions_ids: Sequence[str] = ()
        if champion and champion.rows:
            with suppress(DamageError):
                champions_ids = TypedRows.of(champion.rows).parsed.ids
        return read_task(self.config, self.files[task], self._ids[task], champions_ids)

    def earlier_rows(self, task: str, ancestor: Ancestor, found: FoundRows) -> EarlierRows | None:
        """Open an earlier model's rows for pairing with those `found` tonight, or return None if they are gone.

        An input that the files still have, but that is no longer read, is compared as missing values. A model of an
        older format has only prepared data, so tonight's rows are then encoded in the same way.
        """
        if ancestor.rows:
            old = TypedRows.of(ancestor.rows).values()
            # People's ids are ignored once there are many of them, which changes no row.
            people = filter(may_identify_people, Parsed.model_validate(found.source.described).ids)
            offered = set(self.files[task].inputs).difference(people)
            present = set(found.values.columns)
            absent = [name for name in old.columns if name not in present and not is_a_holdout_column(name)]
            # A column that has lost its values is no input any more, but its rows have changed all the same.
            lost = [name for name in absent if old.titles.get(name, name) in offered]
            tonight = found.values.with_missing(lost, old) if lost else None
            return replace(EarlierRows.of(ancestor.rows, old), tonight=tonight)
        if not ancestor.prepared or not ancestor.prepared.is_whole():
            return None
        home = Store(self.config.store) / self.config.name
        typed = TypedRows(RowBlocks.of(home), Parsed.model_validate(found.source.described))
        return encoded_rows(ancestor.prepared, self.files[task], typed, ancestor.time)

    def locate(self, task: str, split: str | None) -> Prepared:
        """Name the prepared data by a hash of its files' contents and its settings.

        `split` is a hash of what earlier nights decided about the rows. Settings that a later release added count only
        if they are in use, so that older data is still found.
        """
        config = self.config
        model = self._model
        is_table = config.tasks[task].kind.inputs.is_table
        model_keys = ("numeric", "bins") if is_table else ("encoder",)
        parent = model.get("init_from")
        described: dict[str, object] = {
            "files": self._ids[task],
            "task": self._settings(task),
            "model": {key: model.get(key) for key in model_keys},
            "parent": [parent, task, len(config.tasks)] if parent else parent,
            "seed": config.seed,
        }
        if model.get("members"):
            described["finer_bins"] = True
            if len(config.tasks) > 1:
                described["with_other_tasks"] = True
        if is_table and config.model.encoder.pretrained:
            described["encoder"] = model["encoder"]
        if config.implies_a_threshold(task):
            described["goal"] = "f1"
        if split:
            described["split"] = split
        fingerprint = digest(described)
        return Prepared(Store(config.store) / config.name / "prepared" / fingerprint, fingerprint)

    def prepare(self, task: str, rows: KeyedRows, data: TaskData, device: torch.device) -> None:
        """Encode a task's rows for training, and write them to the folder of `data`."""
        prepare_task(self.config, self.files[task], rows, Prepared.of(data))

    def notices(self, task: str) -> list[str]:
        """List what the user should know about a task's files."""
        return list(self.files[task].notices())

    def identify_model(self, data: Mapping[str, TaskData]) -> dict[str, Any]:
        """Return the model's settings and code, which are its part in the name of a run."""
        return self._model

    def spec(self, data: Mapping[str, TaskData], blocks: Store, refit: Refit | None) -> RunSpec:
        """Make the spec that tells workers how to train on this data. A refit keeps what was tuned on dev rows."""
        tunings = refit.tunings if refit else {}
        return NetworkSpec(self.config, data, blocks, code=self._model["code"], is_refit=bool(refit), tunings=tunings)

    def review(self, night: Night, device: torch.device) -> Review:
        """Check tonight's data against the champion's, before any training."""
        return review_tasks(night, self.files, device)

    def compare(self, night: Night, review: Review, challenger: Challenger, device: torch.device) -> Comparison:
        """Score the challenger and any champion for the gate, as a whole and by segment."""
        comparison = compare_networks(night, self.files, review, challenger, device)
        comparison.breakdowns |= lone_breakdowns(night, self.files, challenger, comparison.breakdowns, device)
        return comparison

    def keep_reference_rows(self, task: str, rows: KeyedRows) -> None:
        """Store the rows that no run trains on, with their keys, to compare later challengers with this one."""
        typed = TypedRows.of(rows)
        lineage = rows.lineage()
        found = []
        for start, table, marks in with_their_marks(typed.tables("train"), lineage.marks):
            keys = pa.array(lineage.keys[start : start + len(table)])
            keyed = without_holdout_columns(table).append_column(KEY, keys)
            found.append(keyed.filter(has(marks, RowMark.REFERENCE)))
        ReferenceRows(rows).write(with_named_numbers(pa.concat_tables(found), typed.parsed.columns.numbers))

    @cached_property
    def _model(self) -> dict[str, Any]:
        """The model's settings and the hashes of its code, as JSON values."""
        return describe_model(self.config)

    @cached_property
    def _ids(self) -> dict[str, FileIds]:
        """By task, what identifies each of its files, such as the hash of its content."""
        return {name: file_ids(files.splits, self._sources[name].hashes) for name, files in self.files.items()}

    def _settings(self, task: str) -> dict[str, Any]:
        """Return the task's settings that shape its data, as far as they differ from the defaults."""
        unused = {*_SPLITS, "weight", "loss"}
        return self.config.tasks[task].model_dump(mode="json", exclude=unused, exclude_defaults=True)
