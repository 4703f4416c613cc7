"""A task's training rows as they are written, each with its time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardfit.configs.task import TaskConfig
from shardfit.core.errors import InputError, NoRowsError, listed
from shardfit.data.columns.column_counts import survey
from shardfit.data.columns.layout import Layout
from shardfit.data.columns.number_inference import with_number_forms
from shardfit.data.columns.type_inference import ColumnSummary, dotted_order
from shardfit.data.datasets.task_files import find_task_files
from shardfit.data.rows.time_order import are_in_order
from shardfit.data.tables.table_file import TableFile
from shardfit.data.values.rows import MIXED, Rows, is_text
from shardfit.flows.backtesting.arrivals import ArrivalOrder
from shardfit.flows.backtesting.options import Span
from shardfit.learning.inputs.number_matrix import number_matrix
from shardfit.learning.inputs.readings import SECONDS_PER_DAY, Readings
from shardfit.learning.networks.task_schema import TaskSettings

Times = NDArray[np.float64]


@dataclass(frozen=True)
class TimedRows:
    """A task's training rows and their times. `blocks` and `times` have an entry for each of the `files`.

    Dates are seconds since 1970. A row with no time has minus infinity, since training takes it for the oldest.
    """

    column: str
    are_dates: bool
    files: Sequence[TableFile]
    blocks: Sequence[Sequence[Rows]]
    times: Sequence[Times]

    @classmethod
    def read(cls, name: str, task: TaskConfig, arrivals: ArrivalOrder, span: Span, *, has_order: bool) -> Self:
        """Read all of a task's training rows, with the time of each.

        `span` is the option that needs the times, for error messages. `has_order` is false for the rows of a query.
        """
        if task.module or task.kind.inputs.is_sentence:
            raise InputError(
                f"{span}, but tasks.{name} has the type {task.type}, whose files have no time column. Leave --every "
                "out for a night for each file, and give any --label-delay as a number of files."
            )
        files = find_task_files(name, task, {"train": arrivals.sources}).splits["train"]
        blocks = [_blocks_of(file) for file in files]
        if not any(blocks):
            raise NoRowsError(f"{files[0]} has no rows of data. Add some.")
        column = task.time_column
        if column is None:
            in_order = [blocks[position] for step in arrivals.steps for position in step]
            column = _only_date_column(name, task, in_order, span, has_order=has_order)
        summary = _summary_of(column, task, blocks)
        if not (summary.holds_dates or summary.holds_numbers):
            raise InputError(
                f"{span}, but tasks.{name}.time is {column!r}, which holds neither dates nor numbers. Write its "
                "values like 2024-01-31, or name another column."
            )
        return cls(column, summary.holds_dates, files, blocks, _times_of(summary, task, blocks))

    @property
    def known_times(self) -> Times:
        """The times of all rows that have one."""
        times = np.concatenate(self.times)
        return times[np.isfinite(times)]

    @property
    def untimed(self) -> int:
        """Count the rows that have no time."""
        return sum(map(len, self.times)) - len(self.known_times)

    def require_unit_of(self, span: Span, task: str) -> None:
        """Refuse a plain number for dates, and a length of time for numbers."""
        if span.has_unit == self.are_dates:
            return
        start = f"{span}, but the time of tasks.{task}, {self.column!r}, holds"
        if self.are_dates:
            raise InputError(f"{start} dates. Add a unit, as in {span.text}d.")
        raise InputError(f"{start} plain numbers. Give a number in the column's own unit, with no letter.")


def _blocks_of(file: TableFile) -> list[Rows]:
    """Read a file, less the columns that only repeat another and that training leaves out too."""
    copies = list(file.header().copies)
    return [rows.holding(rows.table.drop_columns(copies)) for rows in file.blocks() if len(rows)]


def _only_date_column(
    name: str, task: TaskConfig, blocks: Sequence[Sequence[Rows]], span: Span, *, has_order: bool
) -> str:
    """Find the time column of a task that names none: the one column of dates that the rows are in the order of.

    Refuse if there is none, or several. Unless the rows have an order, any column of dates counts.
    """
    tables = [rows.table for file in blocks for rows in file]
    shared = set.intersection(*(set(table.column_names) for table in tables)) - {task.target, task.sole_text}
    candidates = [column for column in sorted(shared) if all(_may_hold_dates(table[column].type) for table in tables)]
    summaries = [_summary_of(column, task, blocks) for column in candidates]
    dates = [summary for summary in summaries if summary.holds_dates]

    def orders_the_rows(column: ColumnSummary) -> bool:
        """Tell whether the rows, file after file, are in the order of this column's dates."""
        files = enumerate(_times_of(column, task, blocks))
        return are_in_order((np.full(len(times), number), times) for number, times in files)

    found = [each.name for each in dates if not has_order or orders_the_rows(each)]
    if len(found) == 1:
        return found[0]
    start = f"{span}, but tasks.{name}.time names no column, and"
    if found:
        raise InputError(f"{start} any of {listed(found)} could be the time. Set it to one of them.")
    if dates:
        names = listed([summary.name for summary in dates])
        raise InputError(f"{start} the rows are not in the order of {names}. Set it to the column to go by.")
    raise InputError(f"{start} no column holds dates. Set it to a column of dates or numbers, or drop {span.option}.")


def _may_hold_dates(kind: pa.DataType) -> bool:
    """Tell whether a column of this Arrow type could hold dates, perhaps written as text."""
    return bool(is_text(kind) or kind == MIXED or pa.types.is_temporal(kind) or pa.types.is_null(kind))


def _summary_of(column: str, task: TaskConfig, blocks: Sequence[Sequence[Rows]]) -> ColumnSummary:
    """Survey one column over all files."""
    summary = ColumnSummary(column)
    for file in blocks:
        for rows in file:
            survey(rows, {column: summary}, task.read)
    return summary


def _times_of(summary: ColumnSummary, task: TaskConfig, blocks: Sequence[Sequence[Rows]]) -> list[Times]:
    """Read the times in the column of `summary` as training does, and return an array for each file.

    Dates become seconds, and a missing time becomes minus infinity.
    """
    settings = TaskSettings.of(task)
    if summary.holds_dates:
        dates = summary.date_column
        layout = Layout(settings, dates.parts[:1], readings=Readings(dates=[dates], dotted=dotted_order([summary])))
    else:
        layout = Layout(settings, [summary.name], readings=with_number_forms(Readings(), [summary], []))
    found = []
    for file in blocks:
        times = np.concatenate([np.empty(0), *(number_matrix(layout.inputs(rows))[:, 0] for rows in file)])
        if summary.holds_dates:
            # They are read as days with a fraction, which would put a full hour on either side of itself.
            times = np.round(times * SECONDS_PER_DAY)
        found.append(np.where(np.isnan(times), -np.inf, times))
    return found
