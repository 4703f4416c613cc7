"""Which of a task's columns may be ids: of a group of rows that are held out together, or of a single row."""

import re

from shardfit.configs.task import TaskConfig
from shardfit.data.columns.id_names import may_name_a_group, names_an_id
from shardfit.data.columns.type_inference import ColumnSummary
from shardfit.data.datasets.task_files import TaskFiles

# An id such as L-00123 or 7590-VHVEG, whatever its column is called.
_CODE = re.compile(r"(?=.*\d{3})[\w-]{4,}")
# How many of a column's commonest values must look like that.
_TRIED_CODES = 20


def looks_for_a_group(files: TaskFiles) -> bool:
    """Whether to look for an id by which rows are held out together.

    With `time` there is none, since the model is then meant for later rows of the same customers.
    """
    return files.config.holds_rows_out and not (files.config.group or files.config.time_column)


def possible_group_columns(files: TaskFiles) -> list[str]:
    """List the columns that may tell which rows are held out together: the task's group, or else ids by name."""
    task = files.config
    if not looks_for_a_group(files):
        return [task.group] if task.group else []
    taken = _columns_with_a_role(task)
    return [name for name in files.columns if may_name_a_group(name) and name not in taken]


def possible_key_columns(files: TaskFiles) -> list[str]:
    """List the columns that the task names as its key, or else those whose names say that they hold ids.

    A key identifies a row from one night to the next. An ignored column also counts if its name could be a group's,
    such as order_no. Columns with another role, such as the target, do not.
    """
    task = files.config
    if task.key:
        return list(task.key)
    taken = _columns_with_a_role(task)
    unused = [name for name in task.ignore if may_name_a_group(name)]
    return sorted(name for name in files.columns if (names_an_id(name) or name in unused) and name not in taken)


def _columns_with_a_role(task: TaskConfig) -> set[str | None]:
    """Collect the columns that cannot be ids. One that is listed as categorical is meant to be learnt."""
    return {task.target, task.sole_text, *(task.text_columns or ()), task.row_weight, *task.categorical}


def holds_id_codes(column: ColumnSummary) -> bool:
    """Whether a column's commonest values all look like ids."""
    values = column.words.commonest(_TRIED_CODES)
    return bool(values) and all(_CODE.fullmatch(value) for value in values)
