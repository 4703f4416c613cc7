"""Score a champion, or its challenger, on the rows that they are compared on."""

import math
import operator
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from shardfit.core.errors import InputError, MisfitError, ShardfitError
from shardfit.data.columns.data_warnings import DataWarnings
from shardfit.data.columns.layout import Layout, layout_of
from shardfit.data.datasets.prepared import Prepared
from shardfit.data.datasets.spill import bounded_spans
from shardfit.data.datasets.task_files import TaskFiles
from shardfit.data.values.rows import Rows, rows_per_block
from shardfit.learning.inputs.table_features import Features
from shardfit.learning.metrics.evaluation import TaskEvaluation
from shardfit.learning.metrics.tallies import Tally
from shardfit.learning.networks.network import Network
from shardfit.learning.networks.task_schema import TaskSchema, TaskSettings
from shardfit.learning.profiles.named_rows import score_rows
from shardfit.learning.profiles.profiles import Profile, text_aspects
from shardfit.serving.trained_model import ModelAddress

_ORDINARY_CHANGE = 1.5


@contextmanager
def for_the_champion() -> Iterator[None]:
    """Within it, bad input is input that the champion cannot take."""
    try:
        yield
    except InputError as error:
        raise InputError(
            f"The champion cannot be scored on this data. {error} "
            "If the change is meant, retrain once with --ignore-champion."
        ) from error


@dataclass(frozen=True)
class Reader:
    """Converts tonight's rows in a model's own way. A column that the config now ignores is missing for it."""

    schema: TaskSchema
    files: TaskFiles

    @property
    def layout(self) -> Layout:
        return layout_of(self.schema, TaskSettings.of(self.files.config))

    @property
    def ignored_columns(self) -> list[str]:
        task = self.files.config
        unused = {*task.ignore, task.group} - set(self.files.inputs)
        return [name for name in self.layout.input_columns if name in unused]

    @property
    def retired_columns(self) -> list[str]:
        """Its inputs that a challenger must not inherit."""
        task, layout = self.files.config, self.layout
        named = layout.texts if task.text_columns is None else task.text_columns
        texts = [name for name in layout.texts if name in task.categorical or name not in named]
        return [*self.ignored_columns, *texts, *(name for name in layout.input_columns if name == task.row_weight)]

    @property
    def ignored_inputs(self) -> set[str]:
        """The same, with a date's parts and what is profiled of a text."""
        if not isinstance(features := self.schema.features, Features):
            return set()
        ignored = {name for each in self.ignored_columns for name in (each, *text_aspects(each))}
        return ignored | {part for each in features.readings.dates if each.name in ignored for part in each.parts}

    def convert(self, rows: Rows) -> pa.Table:
        table = rows.table
        for name in self.ignored_columns:
            table = table.drop_columns([name] if name in table.column_names else [])
            table = table.append_column(name, pa.nulls(len(rows), pa.string()))
        with for_the_champion():
            return self.layout.labelled(replace(rows, table=table))


@dataclass(frozen=True)
class RebuildJob:
    """`losses` has each task's dev loss when the model was trained, and `earlier` the prepared data of that."""

    model: ModelAddress
    earlier: Mapping[str, Prepared]
    losses: Mapping[str, float]

    def __str__(self) -> str:
        return "the champion, with the new code"


def is_as_it_was(job: RebuildJob, device: torch.device) -> bool:
    """Whether a factory that was edited since still builds the same model."""
    try:
        network = job.model.open().network.to(device)
    except MisfitError:
        return False

    def loss_of(task: str) -> float:
        chunks = job.earlier[task].stream("dev")
        tallies = (network.tally(task, network.infer(task, examples), examples) for examples in chunks)
        return reduce(operator.add, tallies).metrics()["loss"]

    return all(math.isclose(loss_of(task), job.losses[task], rel_tol=1e-3, abs_tol=1e-6) for task in job.earlier)


def tally_rows(network: Network, task: str, converted: pa.Table) -> Tally:
    schema = network.tasks[task]
    spans = bounded_spans(
        converted, rows_per_block(schema.target.outputs), layout_of(schema, schema.settings).converted_texts
    )
    blocks = (DataWarnings().encode_for_scoring(schema, converted[start:stop]) for start, stop in spans)
    return reduce(operator.add, (network.tally(task, network.infer(task, each), each) for each in blocks))


@dataclass(frozen=True)
class CompareJob:
    """`task` is the model's name for the task that `files` and `prepared` belong to."""

    model: ModelAddress
    task: str
    files: TaskFiles
    prepared: Prepared

    def __str__(self) -> str:
        return f"{self.files.name}, for the gate"


def score_fair_rows(job: CompareJob, device: torch.device) -> TaskEvaluation:
    """On the challenger's dev rows that the champion never trained on."""
    network = job.model.open().network.to(device)
    reader = Reader(network.tasks[job.task], job.files)
    tallies = (tally_rows(network, job.task, reader.convert(rows)) for rows in _fair_rows(job) if len(rows))
    return TaskEvaluation.of(reduce(operator.add, tallies)).in_brief()


def _fair_rows(job: CompareJob) -> Iterator[Rows]:
    schema, warnings = job.prepared.index().task, DataWarnings()
    files = job.files.splits.get("dev", job.files.splits["train"])
    places, waiting, start = job.prepared.fair_rows(), np.empty(0, np.int64), 0
    for rows in warnings.with_labels(warnings.rows(files), layout_of(schema, schema.settings)):
        while not (len(waiting) and waiting[-1] >= start + len(rows)) and (more := next(places, None)) is not None:
            waiting = np.concatenate([waiting, more])
        yield rows.where(np.isin(np.arange(len(rows)) + start, waiting))
        start += len(rows)
        waiting = waiting[waiting >= start]
    for file in files:
        file.source.check_unchanged()
    if len(waiting):
        raise ShardfitError(
            f"{job.files.key} has fewer rows than were prepared. Delete {job.prepared.folder} and run again."
        )


@dataclass(frozen=True)
class RecallJob:
    """`earlier` is the champion's prepared data, and the profiles are of its training rows and of tonight's."""

    model: ModelAddress
    task: str
    earlier: Prepared
    before: Profile
    now: Profile

    def __str__(self) -> str:
        return f"{self.task}, on the champion's dev rows"


def score_earlier_rows(job: RecallJob, device: torch.device) -> TaskEvaluation | None:
    """On the rows that the champion was judged on, at tonight's level where prices and the like have moved a little."""
    if (rows := job.earlier.dev_sample()) is None:
        return None
    before, now = job.before.columns, job.now.columns
    for position, name in enumerate(rows.column_names):
        if name in before and name in now and before[name].quantiles and now[name].quantiles:
            old, new = (float(np.median(np.abs(each[name].quantiles))) for each in (before, now))
            is_whole = not (np.array([before[name].quantiles, now[name].quantiles]) % 1).any() and old < 50
            if old / _ORDINARY_CHANGE < new < old * _ORDINARY_CHANGE and not is_whole and not name.endswith(")"):
                rows = rows.set_column(position, name, pc.multiply(rows[name], new / old))
    return score_rows(job.model.open().network.to(device), job.task, rows).in_brief()
