"""Which columns hold numbers and which categories, and rows converted to match."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardfit.configs.errors import InputError
from shardfit.configs.schema import ReadConfig
from shardfit.learning.spelling import canonical
from shardfit.storage.cells import Cells, read_cells
from shardfit.storage.rows import Rows

if TYPE_CHECKING:  # `init` uses this module, and should not wait for PyTorch.
    from shardfit.learning.network import TaskSchema

# Amounts as people format them: 1,5 or 1,234.50 or $3 or 12%.
_AMOUNT = r"^[+-]?[$€£]? ?(\d{1,3}([,.' ]\d{3})+|\d+)([.,]\d+)? ?[%$€£]?$"
_STRAY_SHARE = 0.02
_FEW_WORDS = 3
_MANY_NUMBERS = 10
# Its square, summed over any number of rows, is still finite.
_LARGEST_NUMBER = 1e100


@dataclass
class Census:
    """What one column holds, over all of the training files."""

    numbers: int = 0
    amounts: int = 0
    words: int = 0
    padded_example: str | None = None
    some_numbers: set[float] = field(default_factory=set)
    some_words: set[str] = field(default_factory=set)

    def add(self, cells: Cells) -> None:
        numbers = cells.numbers[~np.isnan(cells.numbers)]
        self.numbers += len(numbers)
        if len(self.some_numbers) <= _MANY_NUMBERS:
            self.some_numbers.update(np.unique(numbers)[: _MANY_NUMBERS + 1].tolist())
        if len(words := cells.words):
            plain = words.filter(pc.invert(pc.match_substring_regex(words, _AMOUNT)))
            self.amounts += len(words) - len(plain)
            self.words += len(plain)
            if len(self.some_words) <= _FEW_WORDS:
                self.some_words.update(pc.unique(plain)[: _FEW_WORDS + 1].to_pylist())
        if self.padded_example is None and len(numbers) and pa.types.is_string(cells.values.type):
            zero_first = cells.values.filter(pc.starts_with(cells.values, "0")).unique()
            padded = zero_first.filter(pc.match_substring_regex(zero_first, r"^0\d+$"))
            self.padded_example = padded[0].as_py() if len(padded) else None

    @property
    def looks_numeric(self) -> bool:
        """True even with a few stray words, which are then reported instead of making categories of it all."""
        numeric = self.numbers + self.amounts
        few_markers = len(self.some_words) <= _FEW_WORDS and len(self.some_numbers) > _MANY_NUMBERS
        return numeric > 0 and (few_markers or self.words <= _STRAY_SHARE * (numeric + self.words))

    @property
    def holds_numbers(self) -> bool:
        return self.looks_numeric and self.padded_example is None


@dataclass(frozen=True)
class Layout:
    """The columns that a task uses, by kind."""

    numbers: Sequence[str]
    categories: Sequence[str]
    target: str
    target_holds_numbers: bool
    read: ReadConfig

    @classmethod
    def of(cls, schema: "TaskSchema", read: ReadConfig) -> Self:
        numbers = [column.name for column in schema.features.numbers]
        categories = [column.name for column in schema.features.categories]
        return cls(numbers, categories, schema.target.name, schema.target.holds_numbers, read)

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
        blank = np.isnan(cells.numbers) & ~cells.is_word if self.target_holds_numbers else cells.is_blank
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
