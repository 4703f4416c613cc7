"""What a column holds over all of the training files, and so how it is to be read."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardfit.configs.reading import DateOrder, ReadConfig
from shardfit.learning.levels import FEWEST_ROWS_TO_SPOT_IDS, LevelCounts
from shardfit.storage.cells import Cells, read_cells, typed_numbers
from shardfit.storage.dates import look_like_dates, orders_shown
from shardfit.storage.number_forms import TRUTHS, are_truths
from shardfit.storage.rows import Rows

# Amounts as people format them: 1,5 or 1,234.50 or $3 or 12%, and a ledger's negative ones, (3) or 3-.
_UNSIGNED = r"[$€£]? ?(\p{Nd}{1,3}([,.'\p{Zs}]\p{Nd}{3})+|\p{Nd}+)([.,\x{FF0E}]\p{Nd}+)?\p{Zs}?[%$€£]?"
_AMOUNT = rf"^([+-]?{_UNSIGNED}|[$€£]? ?\({_UNSIGNED}\)|{_UNSIGNED}-)$"
_ID_NAME = re.compile(r"(?i:(.*[\W_])?(id|index)|row)|.*[a-z](Id|ID)")
_STRAY_SHARE = 0.02
_FEW_WORDS = 3
_MOST_SPELLINGS = 30
_MANY_NUMBERS = 10


@dataclass
class Census:
    name: str
    rows: int = 0
    blanks: int = 0
    numbers: int = 0
    amounts: int = 0
    dates: int = 0
    date_orders: set[DateOrder] = field(default_factory=set)
    words: LevelCounts = field(default_factory=LevelCounts)
    some_numbers: set[float] = field(default_factory=set)
    padded_example: str | None = None
    # Whether the numbers are whole, with no repeat within a block, and their range.
    may_count_rows: bool = True
    lowest: float = np.inf
    highest: float = -np.inf

    def add(self, cells: Cells) -> None:
        numbers = cells.numbers[~np.isnan(cells.numbers)]
        self.rows += len(cells.numbers)
        self.blanks += cells.values.null_count
        if len(numbers):
            self._add_numbers(numbers)
        if len(words := cells.words):
            plain = words.filter(pc.invert(pc.match_substring_regex(words, _AMOUNT)))
            self.amounts += len(words) - len(plain)
            self.words.add(plain)
            self._add_dates(words)
        if self.padded_example is None and len(numbers) and pa.types.is_string(cells.values.type):
            digits = cells.values.filter(pc.and_(pc.starts_with(cells.values, "0"), pc.ascii_is_decimal(cells.values)))
            padded = digits.filter(pc.not_equal(digits, "0"))
            self.padded_example = padded[0].as_py() if len(padded) else None

    def add_typed(self, values: NDArray[np.float64], blanks: int) -> None:
        """For a column that its file stores as numbers, with NaN for each of the `blanks`."""
        self.rows += len(values)
        self.blanks += blanks
        if blanks < len(values):
            self._add_numbers(values[~np.isnan(values)] if blanks else values)

    def merge(self, later: "Census") -> None:
        """Take in the census of the rows that follow."""
        for count in ("rows", "blanks", "numbers", "amounts", "dates"):
            setattr(self, count, getattr(self, count) + getattr(later, count))
        self.date_orders |= later.date_orders
        self.words.add_counts(later.words.counts, later.words.rows)
        self.some_numbers |= later.some_numbers
        self.padded_example = self.padded_example or later.padded_example
        self.may_count_rows &= later.may_count_rows
        self.lowest, self.highest = min(self.lowest, later.lowest), max(self.highest, later.highest)

    @property
    def holds_numbers(self) -> bool:
        """True even with a few stray words, which are then reported instead of making categories of it all."""
        numeric, words = self.numbers + self.amounts, self.words.rows
        few_markers = len(self.words.counts) <= _FEW_WORDS and len(self.some_numbers) > _MANY_NUMBERS
        return numeric > 0 and not self.padded_example and (few_markers or words <= _STRAY_SHARE * (numeric + words))

    @property
    def holds_only_numbers(self) -> bool:
        return self.holds_numbers and not self.amounts + self.words.rows

    @property
    def holds_dates(self) -> bool:
        others = self.numbers + self.amounts + self.words.rows - self.dates
        return self.dates > 0 and others <= max(_STRAY_SHARE * self.dates, min(_FEW_WORDS, self.dates / _MANY_NUMBERS))

    @property
    def date_order(self) -> DateOrder | None:
        return min(self.date_orders) if len(self.date_orders) == 1 else None

    @property
    def truth_words(self) -> tuple[str, str] | None:
        """The commonest spellings of false and of true, if the column holds both and nothing else."""
        if self.amounts or len(self.words.counts) > _MOST_SPELLINGS or not self.some_numbers <= {0, 1}:
            return None
        words = [*self.words.commonest(), *(f"{number:.0f}" for number in self.some_numbers)]
        if self.padded_example or not are_truths(words):
            return None
        false, true = (next(word for word in words if TRUTHS[word.lower()] == truth) for truth in (0, 1))
        return false, true

    @property
    def holds_missing_words(self) -> bool:
        return self.rows > self.blanks + self.numbers + self.amounts + self.words.rows

    def reason_to_set_aside(self) -> str | None:
        if self._counts_rows and (self.padded_example or _ID_NAME.fullmatch(self.name)):
            return "it is an id, with a number of its own in each row"
        if self.holds_numbers or self.holds_dates:
            return None
        if self.words.rarely_repeats and self.words.rows > self.numbers / 4:
            return "its values rarely repeat, as in ids or free text"
        one_word = self.words.rows == self.rows and len(self.words.counts) == 1
        return "it holds one value throughout" if one_word or self.blanks == self.rows else None

    def doubt(self) -> str | None:
        """What the user should check about a column that is used."""
        if self.holds_numbers:
            is_consecutive = self._counts_rows and self.highest - self.lowest + 1 == self.rows
            return "numbers the rows. If it is an id, list it under ignore" if is_consecutive else None
        if self.padded_example and not self.words.rows:
            return f"is read as categories, since {self.padded_example!r} has a leading zero"
        if self.numbers > self.words.rows > 0:
            return (
                f"is mostly numbers, but words such as {self.words.commonest(1)[0][:60]!r} make it categories. "
                "If they mean missing, list them under read.missing"
            )
        return None

    @property
    def _counts_rows(self) -> bool:
        return self.may_count_rows and self.numbers == self.rows >= FEWEST_ROWS_TO_SPOT_IDS

    def _add_dates(self, words: pa.Array) -> None:
        distinct = words.unique()
        if len(dates := distinct.filter(look_like_dates(distinct))):
            self.dates += pc.sum(pc.is_in(words, dates)).as_py()
            self.date_orders |= orders_shown(dates)

    def _add_numbers(self, numbers: NDArray[np.float64]) -> None:
        self.numbers += len(numbers)
        if self.may_count_rows or len(self.some_numbers) <= _MANY_NUMBERS:
            distinct = np.unique(numbers)
            self.some_numbers.update(distinct[: _MANY_NUMBERS + 1].tolist())
            self.may_count_rows &= len(distinct) == len(numbers) and bool((distinct == np.floor(distinct)).all())
            self.lowest, self.highest = min(self.lowest, distinct[0]), max(self.highest, distinct[-1])


def survey(rows: Rows, columns: Mapping[str, Census], read: ReadConfig) -> None:
    """Add a block to each column's census."""
    names, others = list(columns), dict(columns)
    for positions, matrix in typed_numbers(rows, names, read):
        for position, values, blanks in zip(positions, matrix.T, np.isnan(matrix).sum(axis=0).tolist(), strict=True):
            others.pop(names[position]).add_typed(values, blanks)
    for name, census in others.items():
        census.add(read_cells(rows, name, read))
