"""Models on tonight's dev rows: as a whole, with intervals, and in each segment of `retrain.segments`."""

import operator
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from shardfit.core.errors import InputError, did_you_mean
from shardfit.data.columns.data_warnings import DataWarnings
from shardfit.data.columns.layout import layout_of
from shardfit.data.datasets.task_files import TaskFiles, require_columns
from shardfit.data.rows.keyed_rows import KeyedRows, with_their_marks
from shardfit.data.rows.marks import RowMark, has
from shardfit.data.rows.spill import bounded_spans, in_blocks
from shardfit.data.values.rows import rows_per_block
from shardfit.kinds.builtin.age_weights import own_weights
from shardfit.kinds.builtin.model_view import ModelInputs
from shardfit.kinds.builtin.typed_rows import TypedRows
from shardfit.kinds.protocol import Challenger, Night
from shardfit.learning.batching.examples import Examples
from shardfit.learning.metrics.differences import Difference
from shardfit.learning.metrics.evaluation import TaskEvaluation
from shardfit.learning.metrics.tallies import Integers, Metrics, Tally
from shardfit.learning.networks.network import Network
from shardfit.learning.networks.task_schema import TaskSettings
from shardfit.learning.targets.row_weights import with_weights
from shardfit.promotion.groups import PlannedTallies, fold_numbers, has_weight
from shardfit.promotion.jackknife import Jackknife, metrics_with_skill
from shardfit.promotion.limits import FEWEST_COMPARED_ROWS, FOLDS, LEAST_LOSS_SCALE
from shardfit.serving.addresses import trusted_address
from shardfit.serving.analysis.segments import Segmenter
from shardfit.storage.runs.night_findings import Breakdown, SegmentScores


@dataclass(frozen=True)
class DevScores:
    """One model's tally for each fold of the rows, and for each fold of each segment, by column and value."""

    folds: Sequence[Tally]
    segments: Mapping[tuple[str, str], Sequence[Tally]]

    def evaluation(self) -> TaskEvaluation:
        """Pool the folds into one evaluation."""
        return TaskEvaluation.of(reduce(operator.add, self.folds)).in_brief()


class DevRows:
    """Scores models on the rows that have a mark: all dev rows, or those that neither model has trained on."""

    def __init__(self, rows: KeyedRows, files: TaskFiles, mark: RowMark, segments: Sequence[str]) -> None:
        """Find the split that holds the dev rows, cut the marked ones into folds, and read their `segments`."""
        self._rows = rows
        self._files = files
        self._mark = mark
        self._typed = TypedRows.of(rows)
        self._split = self._typed.keyed_splits[-1]
        # The position of that split's first row among the marks.
        self._start = self._typed.count("train") if self._split == "dev" else 0
        counts = rows.index().counts
        self._folds = fold_numbers(counts.fair if mark is RowMark.FAIR else counts.dev)
        self._segments = self._read_segments(segment_columns(files, segments))

    def score(self, network: Network, task: str) -> DevScores:
        """Tally a network's predictions on these rows, as a whole and in each segment of `retrain.segments`.

        The tallies are kept by fold, a run of neighbouring rows, for standard errors.
        """
        whole = PlannedTallies(network, task, self._folds)
        groups = {each: PlannedTallies(network, task, _with_folds(numbers)) for each, numbers in self._segments.items()}
        for table in self._tables(network, task):
            for outputs, examples in inferred(network, task, table):
                whole.add(outputs, examples)
                for tallies in groups.values():
                    tallies.add(outputs, examples)
        segments: dict[tuple[str, str], list[Tally]] = {}
        for segmenter, tallies in groups.items():
            values = list(segmenter.values)
            for number, tally in sorted(tallies.tallies.items()):
                segments.setdefault((segmenter.column, values[number // FOLDS]), []).append(tally)
        return DevScores(whole.in_order(), segments)

    def breakdown(self, ours: DevScores, theirs: DevScores | None = None) -> Breakdown:
        """Tabulate the challenger's scores (`ours`) by segment, beside the champion's (`theirs`) if there are any.

        With a champion and enough rows, it also has an interval for the difference in each metric.
        """
        segments = []
        for segmenter, numbers in self._segments.items():
            for value, rows in zip(segmenter.values, np.bincount(numbers).tolist(), strict=True):
                key = (segmenter.column, value)
                segment = SegmentScores(
                    column=segmenter.column,
                    value=value,
                    rows=rows,
                    challenger=_pooled_metrics(ours.segments[key]),
                    champion=_pooled_metrics(theirs.segments[key]) if theirs else {},
                    difference=_difference(rows, ours, theirs, key) if theirs else None,
                )
                segments.append(segment)
        if theirs is None or len(self._folds) < FEWEST_COMPARED_ROWS:
            return Breakdown(segments=segments)
        return Breakdown(
            segments=segments, intervals=Jackknife.of(ours.folds).intervals_above(Jackknife.of(theirs.folds))
        )

    def _tables(self, network: Network, task: str) -> Iterator[pa.Table]:
        """Yield the dev rows to score in blocks, as this network reads them, and weighted by age where that applies.

        `self._mark` picks them: all dev rows, or only those that neither the champion nor the challenger trained on.
        """
        inputs = ModelInputs(network.tasks[task], self._files)
        blocks = with_their_marks(inputs.tables(self._typed, self._split), self._rows.marks(), self._start)
        if self._rows.index().weighs_dev_rows and (weights := own_weights(self._rows)):
            blocks = ((at, with_weights(table, weights[at : at + len(table)]), marks) for at, table, marks in blocks)
        wanted = (table.filter(has(marks, self._mark)) for _, table, marks in blocks)
        return in_blocks(wanted, rows_per_block(len(inputs.layout.numbers)), inputs.layout.converted_texts)

    def _read_segments(self, columns: Sequence[str]) -> dict[Segmenter, Integers]:
        """Give each of these dev rows the number of its segment, which is its value, in each of the `columns`.

        The files are read again, since the stored rows have only the model's inputs.
        """
        if not columns:
            return {}
        found: dict[Segmenter, list[Integers]] = {Segmenter(column): [] for column in columns}
        layout = self._typed.parsed.columns.layout(TaskSettings.of(self._files.config))
        marks = self._rows.marks()
        start = self._start
        for file in self._files.splits[self._split]:
            for rows in map(layout.with_labels, filter(len, file.blocks())):
                wanted = rows.where(has(marks[start : start + len(rows)], self._mark))
                start += len(rows)
                for segmenter, numbers in found.items():
                    numbers.append(segmenter.of_rows(wanted, layout.settings.read))
            file.source.check_unchanged()
        return {segmenter: np.concatenate(numbers) for segmenter, numbers in found.items()}


def lone_breakdowns(
    night: Night, files: Mapping[str, TaskFiles], challenger: Challenger, done: Collection[str], device: torch.device
) -> dict[str, Breakdown]:
    """Score the challenger alone in each segment, for the tasks that are not `done`, as they have no champion."""
    config = night.kind.config
    breakdowns = {}
    for task, rows in night.rows.items():
        if task not in done and segment_columns(files[task], config.retrain.segments):
            network = trusted_address(challenger.picked, config).open().network.to(device)
            dev = DevRows(rows, files[task], RowMark.DEV, config.retrain.segments)
            breakdowns[task] = dev.breakdown(dev.score(network, task))
    return breakdowns


def inferred(network: Network, task: str, converted: pa.Table) -> Iterator[tuple[Tensor, Examples]]:
    """Run the network on labelled rows in blocks that fit in memory, and yield its outputs with the encoded rows."""
    schema = network.tasks[task]
    texts = layout_of(schema, schema.settings).converted_texts
    for start, stop in bounded_spans(converted, rows_per_block(schema.target.outputs), texts):
        examples = DataWarnings().encode_for_scoring(schema, converted[start:stop])
        yield network.infer(task, examples), examples


def segment_columns(files: TaskFiles, segments: Iterable[str]) -> list[str]:
    """List those columns of `retrain.segments` that a task's files have, each once."""
    return [column for column in dict.fromkeys(segments) if column in files.columns]


def check_segment_columns(tasks: Iterable[TaskFiles], segments: Sequence[str]) -> None:
    """Refuse a column of `retrain.segments` that no task has, or that only some of a task's files have."""
    if not segments:
        return
    known = set()
    for files in tasks:
        known |= set(files.columns)
        for file in files.splits.get("dev") or files.splits["train"]:
            wanted = segment_columns(files, segments)
            require_columns(str(file), file.columns(), wanted, "Add it, or remove it from retrain.segments")
    for column in segments:
        if column not in known:
            raise InputError(
                f"retrain.segments lists {column!r}, which is no column of a training table."
                f"{did_you_mean(column, known)} Name one, or remove it."
            )


def _with_folds(segments: Integers) -> Integers:
    """Turn each row's segment number into segment * FOLDS + fold, where a fold is a run of the segment's rows."""
    groups = segments * FOLDS
    for number in np.unique(segments):
        places = np.flatnonzero(segments == number)
        groups[places] += fold_numbers(len(places))
    return groups


def _pooled_metrics(folds: Sequence[Tally]) -> Metrics:
    """Add up the tallies of all folds, and compute their metrics."""
    return metrics_with_skill(reduce(operator.add, folds))


def _difference(rows: int, ours: DevScores, theirs: DevScores, key: tuple[str, str]) -> Difference | None:
    """Compare the challenger's error (`ours`) with the champion's in one segment, or return None for too few rows.

    `key` is the segment's column and value.
    """
    if rows < FEWEST_COMPARED_ROWS or not any(map(has_weight, ours.segments[key])):
        return None
    own = [tally.error() for tally in ours.segments[key]]
    others = [tally.error() for tally in theirs.segments[key]]
    errors, weights = np.sum([tally.error() for tally in theirs.folds], axis=0)
    # Where the champion is all but perfect, any noise is a large share of its error.
    return Difference.of(rows, own, others, LEAST_LOSS_SCALE * errors / weights)
