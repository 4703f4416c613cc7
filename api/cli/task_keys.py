"""The keys of a task that `shardfit init` works out from its file."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from shardfit.configs.task import TaskConfig
from shardfit.data.columns.column_counts import survey
from shardfit.data.columns.data_warnings import DataWarnings
from shardfit.data.columns.type_inference import ColumnSummary
from shardfit.data.datasets.task_files import find_task_files
from shardfit.data.values.cells import read_cells
from shardfit.data.values.rows import as_written

_MOST_NUMBERED_CLASSES = 20
# More words than these among a column's numbers are no way of saying that one is missing.
_MOST_MARKERS = 3
_BIRTH = re.compile(r"(?i)birth|born|\bdob\b")


@dataclass(frozen=True)
class FileSurvey:
    """What all rows of a task's training files hold. `inputs` are in the order of the first file."""

    task: TaskConfig
    target: ColumnSummary
    inputs: list[ColumnSummary]
    # The columns of lists or structs.
    nested: list[str]
    # Whether the target's numbers have fractions or many values.
    has_amounts: bool

    @classmethod
    def of(cls, name: str, task: TaskConfig) -> Self:
        """Summarize the target and each input column over all rows of the task's training files.

        Columns of lists or structs are set aside as `nested`. The target `has_amounts` if its numbers have fractions,
        or are too many to be numbered classes.
        """
        files = find_task_files(name, task)
        target = ColumnSummary(str(task.target))
        inputs = {column: ColumnSummary(column) for column in files.columns if column in files.inputs}
        nested: list[str] = []
        values = np.empty(0)
        for rows in DataWarnings().rows(files.splits["train"]):
            nested += [column for column in inputs if pa.types.is_nested(as_written(rows.table[column]).type)]
            inputs = {column: summary for column, summary in inputs.items() if column not in nested}
            survey(rows, inputs | {target.name: target}, task.read)
            if len(values) <= _MOST_NUMBERED_CLASSES:
                numbers = read_cells(rows, target.name, task.read).likely_numbers
                values = np.union1d(values, numbers[~np.isnan(numbers)])
        has_amounts = len(values) > _MOST_NUMBERED_CLASSES or bool((values != np.floor(values)).any())
        return cls(task, target, list(inputs.values()), nested, has_amounts)

    @property
    def task_type(self) -> str:
        """The task's type: regression if the target holds amounts, and else classification.

        Plain numbers are amounts if they have fractions or many distinct values. Durations, and numbers with a unit
        such as 12 kg, are counted as words, and are amounts only if they have many distinct values.
        """
        target = self.target
        if target.suffix or target.holds_durations:
            is_amount = len(target.words.counts) > _MOST_NUMBERED_CLASSES
        else:
            is_amount = target.holds_numbers and self.has_amounts
        return "regression" if is_amount else "classification"

    @property
    def date_columns(self) -> list[str]:
        """The columns of dates that vary, without dates of birth."""
        dates = [each for each in self.inputs if each.holds_dates and not _BIRTH.search(each.name)]
        # A column varies if it has more than one distinct value.
        return [each.name for each in dates if len(each.words.counts) + len(each.some_numbers) > 1]

    def needed_keys(self) -> dict[str, Any]:
        """Return the task's keys without which training would refuse the file, where the file leaves no doubt.

        They are read.missing for words such as tbd among numbers, drop_unlabelled for rows with no target, and ignore
        for columns of lists or structs.
        """
        keys: dict[str, Any] = {}
        target = self.target
        is_regression = self.task_type == "regression"
        markers = _missing_markers([*self.inputs, target] if is_regression else self.inputs)
        if not is_regression:
            # A class must not turn into a missing label.
            markers -= target.words.counts.keys()
        if markers:
            keys["read.missing"] = [*self.task.read.missing, *sorted(markers)]
        has_missing_words = target.holds_missing_words or bool(markers & target.words.counts.keys())
        # Among named classes, a word such as None may be a class of its own.
        is_numeric = is_regression or target.holds_only_numbers
        if target.blanks or (has_missing_words and is_numeric):
            keys["drop_unlabelled"] = True
        if self.nested:
            keys["ignore"] = self.nested
        return keys


def _missing_markers(columns: Iterable[ColumnSummary]) -> set[str]:
    """Find the words that mark a missing value in columns of numbers, dates or durations, such as tbd or a dash.

    They have no digit, and a column has only a few different ones.
    """
    markers: set[str] = set()
    for column in columns:
        if (column.holds_numbers or column.holds_dates or column.holds_durations) and not column.truth_words:
            words = set(column.words_without_digits)
            if len(words) <= _MOST_MARKERS:
                markers |= words
    return markers
