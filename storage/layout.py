"""Which columns hold numbers and which categories, and rows converted to match."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
import pyarrow as pa

from shardfit.configs.errors import InputError
from shardfit.configs.schema import ReadConfig
from shardfit.learning.spelling import canonical
from shardfit.storage.cells import are_numbers, read_cells
from shardfit.storage.rows import Rows

if TYPE_CHECKING:  # `init` uses this module, and should not wait for PyTorch.
    from shardfit.learning.network import TaskSchema

# Its square, summed over any number of rows, is still finite.
_LARGEST_NUMBER = 1e100


@dataclass(frozen=True)
class Layout:
    """The columns that a task uses, by kind."""

    numbers: Sequence[str]
    categories: Sequence[str]
    target: str
    target_holds_numbers: bool
    read: ReadConfig
    # Among classes such as 0 and 1, NA is a gap and not a third class.
    labels_are_numbers: bool = False

    @classmethod
    def of(cls, schema: "TaskSchema", read: ReadConfig) -> Self:
        numbers = [column.name for column in schema.features.numbers]
        categories = [column.name for column in schema.features.categories]
        target = schema.target
        return cls(numbers, categories, target.name, target.holds_numbers, read, are_numbers(target.labels))

    def inputs(self, rows: Rows) -> pa.Table:
        """Numbers as float64 with NaN for missing, and categories as canonical text."""
        advice = "add it to read.missing, or list the column under the task's categorical or ignore"
        numbers = {name: self._numbers(rows, name, advice) for name in self.numbers}
        categories = {name: canonical(read_cells(rows, name, self.read).text) for name in self.categories}
        return pa.table(numbers | categories)

    def labelled(self, rows: Rows) -> pa.Table:
        """The inputs and the target."""
        if self.target_holds_numbers:
            advice = "or set the task's type to classification if the target is a class"
            target = self._numbers(rows, self.target, advice)
        else:
            target = read_cells(rows, self.target, self.read).text
        return self.inputs(rows).append_column(self.target, target)

    def with_labels(self, rows: Rows, *, drop_others: bool) -> Rows:
        """The rows that have a target. Unless the others may be dropped, the first of them is an error."""
        cells = read_cells(rows, self.target, self.read)
        blank = (
            np.isnan(cells.numbers) & ~cells.is_word
            if self.target_holds_numbers or self.labels_are_numbers
            else cells.is_blank
        )
        if blank.any() and not drop_others:
            raise InputError(
                f"{rows.place(int(blank.argmax()))}: the target {self.target!r} has no value. Fill it in, remove "
                "the row, or train with the task's drop_unlabelled set to true."
            )
        return rows.where(~blank) if blank.any() else rows

    def _numbers(self, rows: Rows, name: str, advice: str) -> pa.Array:
        cells = read_cells(rows, name, self.read)
        unusable = cells.is_word | (np.abs(cells.numbers) > _LARGEST_NUMBER)
        if not unusable.any():
            return pa.array(cells.numbers)
        row = int(unusable.argmax())
        value = cells.text[row].as_py()
        if self.read.decimal == "." and re.fullmatch(r"[+-]?\d+,\d+", value):
            advice = f'set read.decimal to "," if that is a decimal comma, {advice}'
        fault = "not a plain number" if cells.is_word[row] else "infinite or too large"
        raise InputError(
            f"{rows.place(row)}: the column {name!r} needs numbers, but {value[:60]!r} is {fault}. "
            f"Correct the value, {advice}."
        )
