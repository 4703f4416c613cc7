"""A task's input files, and the checks that their headers allow."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING

from shardfit.configs.schema import Config
from shardfit.configs.task import TaskConfig
from shardfit.core.errors import InputError, did_you_mean, listed
from shardfit.data.formats.readers import open_tables
from shardfit.data.formats.sentence_readers import open_sentences
from shardfit.data.tables.headers import NAMELESS, folded
from shardfit.data.tables.table_file import TableFile
from shardfit.storage.fs.file_hashes import FileCache, version_of
from shardfit.storage.fs.folders import constant_keys, partition_of
from shardfit.storage.fs.json_records import RELEASE, digest
from shardfit.storage.fs.sources import Source, find_sources
from shardfit.storage.fs.store import Store

if TYPE_CHECKING:  # Checking headers should not wait for PyTorch.
    from shardfit.learning.networks.task_schema import TaskSettings

Splits = dict[str, list[TableFile]]
# For each file of each split: its format, its hash, and the columns that its folders add.
FileIds = dict[str, list[list[str]]]


@dataclass(frozen=True)
class TaskFiles:
    """The files of each split that a task has, as they were when they were looked up."""

    name: str
    config: TaskConfig
    splits: Splits
    # Sorted, so that neither the order of the columns in a file nor their letter case leaves a trace.
    inputs: list[str]
    nameless: list[str]
    # Every column of the first training file, if it is a table.
    columns: Sequence[str] = ()

    @property
    def key(self) -> str:
        """The task's key in the config, for messages."""
        return f"tasks.{self.name}"

    def notices(self) -> Iterator[str]:
        """Yield a sentence on each nameless column, and on each file that is given twice."""
        yield from (f"The column {name!r} is ignored: it has no name." for name in self.nameless)
        trained_on = Counter(map(_place_of, self.splits["train"]))
        for place, file in {_place_of(file): file for file in self.splits["train"]}.items():
            if trained_on[place] > 1:
                yield f"{file} is in train {trained_on[place]} times."
        for split in sorted(self.splits.keys() - {"train"}):
            for name in sorted({str(file) for file in self.splits[split] if _place_of(file) in trained_on}):
                yield f"{name} is in both train and {split}, so the {split} scores flatter the model."


def open_files(
    sources: Sequence[Source], task: "TaskConfig | TaskSettings", *, labelled: bool = True, inputs: Sequence[str] = ()
) -> list[TableFile]:
    """Make readers for a task's kind of file. Unless `labelled`, the files may lack the target.

    `inputs` are the columns to read besides those that the task names. A table's rows of totals are left out if it is
    `labelled`. For prediction, those with a word such as Total stay, and are flagged.
    """
    if not task.kind.inputs.is_sentence:
        if labelled:
            named = [task.sole_text, task.target, task.row_weight]
            return open_tables(sources, task.read, wanted=[*inputs, *filter(None, named)], sums="any")
        wanted = [*inputs, task.sole_text] if task.sole_text else inputs
        return open_tables(sources, task.read, optional=task.target, wanted=wanted, sums="named")
    with_heads = task.kind.inputs.has_heads
    return [
        open_sentences(source, task.read, task.target, with_heads=with_heads, labelled=labelled, inputs=inputs)
        for source in sources
    ]


def look_up_sources(name: str, task: TaskConfig) -> dict[str, list[Source]]:
    """Find the files of each split, and open none."""
    assert not task.queries(), "Queries become files in `snapshotted`."
    return {split: find_sources(urls, f"tasks.{name}.{split}") for split, urls in task.files().items()}


def open_splits(sources: Mapping[str, Sequence[Source]], task: TaskConfig) -> Splits:
    """Make a reader for each file of each split."""
    return {split: open_files(each, task, inputs=_named_for(split, task)) for split, each in sources.items()}


def header_memory(config: Config, task: str) -> FileCache:
    """Return the cache of a task's file headers."""
    return file_memory(config, f"headers-{digest(task)}")


def file_memory(config: Config, subject: str) -> FileCache:
    """Return the cache in the store of what was found out about the model's input files, such as their hashes.

    Each `subject` has a file of its own.
    """
    return FileCache(Store(config.store) / config.name / "hashes", f"{subject}.json")


def file_ids(splits: Splits, hashes: Iterable[str]) -> FileIds:
    """Describe each file by its format, its hash and the KEY=VALUE folders in its path, for each split.

    A key with one value in all training files is no column, and is left out unless it is wanted. `hashes` has one for
    each file, in the order of `splits`.
    """
    remaining = iter(hashes)
    constant = constant_keys(file.source.path for file in splits["train"])

    def described(file: TableFile) -> list[str]:
        columns = [
            f"{key}={value}"
            for key, value in partition_of(file.source.path).items()
            if key not in constant or key in file.wanted
        ]
        return [file.format, next(remaining), *columns]

    return {split: list(map(described, files)) for split, files in splits.items()}


def find_task_files(
    name: str, task: TaskConfig, sources: Mapping[str, Sequence[Source]] | None = None, memory: FileCache | None = None
) -> TaskFiles:
    """Look the files up if no `sources` are given, and check that each has the target and every input column.

    The header of a file that `memory` knows is not read again.
    """
    key = f"tasks.{name}"
    splits = _opened_alike(sources or look_up_sources(name, task), task)
    headers = _distinct_headers(splits, memory)
    if task.kind.inputs.is_sentence:
        return TaskFiles(name, task, splits, [], [])
    for split in splits:
        for columns, file in headers[split].items():
            _require_named_columns(key, task, split, file, columns)
    first_columns = next(iter(headers["train"]))
    if task.sole_text is not None:
        return TaskFiles(name, task, splits, [task.sole_text], [], first_columns)
    seen = list(dict.fromkeys(column for columns in headers["train"] for column in columns))
    inputs, nameless = _choose_inputs(key, task, seen)
    for split in splits:
        for columns, file in headers[split].items():
            require_columns(str(file), columns, inputs, f"Add it to the file, or list it under {key}.ignore")
    return TaskFiles(name, task, splits, inputs, nameless, first_columns)


def columns_of_some_files(task: TaskConfig, sources: Mapping[str, Sequence[Source]], memory: FileCache) -> list[str]:
    """List the columns that only some of a table's training files have, but for those that the task's settings name."""
    if not task.kind.inputs.is_table:
        return []
    headers = [set(columns) for columns in _distinct_headers(_opened_alike(sources, task), memory)["train"]]
    named = {*task.named_columns.values(), *task.key, *task.ignore, *task.categorical, *(task.text_columns or ())}
    partial = set.union(*headers) - set.intersection(*headers) - named
    return sorted(column for column in partial if not column.startswith(NAMELESS))


def _opened_alike(sources: Mapping[str, Sequence[Source]], task: TaskConfig) -> Splits:
    """Make a reader for each file of each split. Those of a table spell their columns in the same way."""
    splits = open_splits(sources, task)
    if not task.kind.inputs.is_table:
        return splits
    wanted = _spelling_of_columns(splits["train"], task)
    return {
        split: [replace(file, wanted=wanted, ignored=task.ignore) for file in files] for split, files in splits.items()
    }


def _spelling_of_columns(train: Sequence[TableFile], task: TaskConfig) -> tuple[str, ...]:
    """List the training files' columns, spelt as the task or else the first file has them.

    Other files may differ in letter case. The keys of folders such as region=north count as columns, if they vary.
    """
    first = train[0]
    named = [*first.wanted, *task.categorical, *task.ignore, *(task.text_columns or ())]
    paths = [file.source.path for file in train]
    keys = {key for path in paths for key in partition_of(path)}.difference(constant_keys(paths))
    if keys:
        present = replace(first, wanted=tuple(named)).columns()
        spelt = set(map(folded, [*named, *present]))
        named += sorted(key for key in keys if folded(key) not in spelt)
    header = replace(first, wanted=tuple(named)).header()
    return tuple(name for name in header.names if name not in header.copies and not name.startswith(NAMELESS))


def _distinct_headers(splits: Splits, memory: FileCache | None) -> dict[str, dict[tuple[str, ...], TableFile]]:
    """Map each split's distinct headers to the first file that has each, so that each is checked once."""
    found = iter(_headers([file for files in splits.values() for file in files], memory))
    headers: dict[str, dict[tuple[str, ...], TableFile]] = {split: {} for split in splits}
    for split, files in splits.items():
        for file in files:
            headers[split].setdefault(next(found), file)
    return headers


def _choose_inputs(key: str, task: TaskConfig, seen: Sequence[str]) -> tuple[list[str], list[str]]:
    """Pick the inputs among the training files' columns. Also return those that are left out for lack of a name.

    Inputs are all `seen` columns but the target, the row weight and the ignored ones. The group and a nameless column
    count only if they are listed as categorical. A listed column that no file has is refused.
    """
    lists = {"ignore": task.ignore, "categorical": task.categorical, "text": task.text_columns or ()}
    for setting, names in lists.items():
        for column in names:
            if column not in seen:
                raise _no_such_column(f"{key}.{setting} lists", column, f"{key}.train", seen)
    unused = {task.target, task.row_weight, *task.ignore}
    if task.group not in task.categorical:
        unused.add(task.group)
    offered = sorted(set(seen) - unused, key=lambda column: (column.casefold(), column))
    nameless = [column for column in offered if column.startswith(NAMELESS) and column not in task.categorical]
    inputs = [column for column in offered if column not in nameless]
    if not inputs:
        raise InputError(f"{key}.train has no column to learn from besides the target. Add one, or ignore fewer.")
    return inputs, nameless


def require_columns(origin: str, columns: Sequence[str], wanted: Sequence[str], fix: str) -> None:
    """Raise InputError if a wanted column is absent. The message ends in `fix`."""
    present = set(columns)
    if absent := [column for column in wanted if column not in present]:
        spare = sorted(present - set(wanted))
        hint = did_you_mean(absent[0], spare) or f" It has {listed(list(columns), 5)}."
        raise InputError(f"{origin} lacks the column {listed(absent, 5)}.{hint} {fix}.", column=absent[0])


def _require_named_columns(key: str, task: TaskConfig, split: str, file: TableFile, columns: Sequence[str]) -> None:
    """Check that a file has the columns that the task's settings name, as far as its split needs them.

    Only training files need the group and time columns, and test files need no `task.key` columns. `key` is the task's
    place in the config, for the error.
    """
    for setting, column in task.named_columns.items():
        if column not in columns and (split == "train" or column not in task.holdout_columns("train")):
            raise _no_such_column(f"{key}.{setting} is", column, str(file), columns)
    for column in task.key:
        if column not in columns and split != "test":
            raise _no_such_column(f"{key}.key lists", column, str(file), columns)


def _place_of(file: TableFile) -> tuple[str, str]:
    """Return a file's path and version stamp, which identify it whichever glob led to it."""
    return file.source.path, file.source.stamp


def _named_for(split: str, task: TaskConfig) -> list[str]:
    """List the columns beside the inputs and the target that a split's files must have."""
    columns = task.holdout_columns(split)
    return columns if split == "test" else [*columns, *task.key]


def _headers(files: Sequence[TableFile], memory: FileCache | None) -> list[tuple[str, ...]]:
    """List each file's columns, without those that only repeat another.

    `memory` keeps them for each file, after a hash of the reading settings, so that an unchanged file is not opened
    again.
    """
    known = memory.recall() if memory else {}
    read = files[0].read.model_dump(mode="json")

    @cache
    def hash_of_settings(wanted: tuple[str, ...]) -> str:
        return digest([RELEASE, read, wanted, getattr(files[0], "target", None)])

    noted = []
    for file in files:
        prefix = f"{hash_of_settings(file.wanted)} "
        note = known.get(version_of(file.source), "")
        if not note.startswith(prefix):
            header = file.header()
            note = prefix + json.dumps([name for name in header.names if name not in header.copies])
        noted.append(note)
    if memory:
        memory.replace([file.source for file in files], noted, known)
    columns = {note: tuple(json.loads(note.partition(" ")[2])) for note in set(noted)}
    return [columns[note] for note in noted]


def _no_such_column(setting: str, column: str, origin: str, columns: Sequence[str]) -> InputError:
    """Build the error for a setting that names a column which the data lacks."""
    fix = did_you_mean(column, columns) or (
        " Name one of them. If they are no header, set read.columns, read.skip_lines or read.delimiter."
    )
    return InputError(f"{setting} {column!r}, but the columns of {origin} are {listed(columns)}.{fix}")
