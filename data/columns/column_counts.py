"""Counting what the values of a column look like, a block at a time. type_inference.py judges the counts."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardfit.configs.reading import DateOrder, ReadConfig
from shardfit.data.values.cells import Cells, Texts, read_cells, typed_numbers
from shardfit.data.values.dates import (
    DateTexts,
    zone_named,
)
from shardfit.data.values.durations import SHORT_CLOCK, parse_durations
from shardfit.data.values.notation import Evidence
from shardfit.data.values.number_forms import ParsedNumbers, matches, parse_numbers
from shardfit.data.values.rows import Rows
from shardfit.data.values.suffixes import split_suffixes
from shardfit.learning.inputs.levels import LevelCounts
from shardfit.learning.inputs.readings import MARKS, SECONDS_PER_DAY, Mark

# A column with more distinct values than this has many. Beyond it, its numbers need not be collected.
MANY_NUMBERS = 10
_CLOCKS = {"short": SHORT_CLOCK, "past a day": r"^(2[5-9]|[3-5]\d):\d\d$", "long": r"^\d+:\d\d:([1-5]\d|0[1-9])"}
_SUMMED_FIELDS = (
    "rows",
    "blanks",
    "numbers",
    "dates",
    "durations",
    "clocks",
    "marks",
    "units",
    "orders",
    "dotted",
    "years",
    "zones",
)
_JOINED_FIELDS = ("some_numbers", "met", "groupings", "delimiters", "widths", "three_pairs", "has_stored")


@dataclass
class ColumnCounts:
    """Counts of what a column's values look like. A word is any value that is neither a number nor missing."""

    name: str
    rows: int = 0
    blanks: int = 0
    numbers: int = 0
    words: LevelCounts = field(default_factory=LevelCounts)
    some_numbers: set[float] = field(default_factory=set)
    # Whether the numbers are whole, with no repeat within a block, and their range.
    may_count_rows: bool = True
    lowest: float = np.inf
    highest: float = -np.inf
    # Of the numbers that are written as text.
    marks: Evidence = field(default_factory=Evidence)
    # The signs in numbers that have two readings, as the point in 1.234.
    met: set[Mark] = field(default_factory=set)
    # The signs that can only have grouped thousands, as the point in 1.234,5.
    groupings: set[Mark] = field(default_factory=set)
    delimiters: set[str | None] = field(default_factory=set)
    units: Counter[str] = field(default_factory=Counter)
    highest_percentage: float = 0
    widths: set[int] = field(default_factory=set)
    # The numbers with a leading zero, as they are written.
    padded: LevelCounts = field(default_factory=LevelCounts)
    # Whether any number is stored as such, and so can have no leading zero.
    has_stored: bool = False
    # Of the words. Those that are a number with a suffix count in the notation above.
    suffixes: LevelCounts = field(default_factory=LevelCounts)
    durations: int = 0
    # How many durations have each form of `_CLOCKS`, and how many are also a "date", as 10.11.12 is.
    clocks: Counter[str] = field(default_factory=Counter)
    dates: int = 0
    orders: Evidence = field(default_factory=Evidence)
    dotted: Evidence = field(default_factory=Evidence)
    years: Counter[int] = field(default_factory=Counter)
    zones: Counter[str] = field(default_factory=Counter)
    # Those such as 24-01-31, unless their order is given.
    three_pairs: set[str] = field(default_factory=set)
    # Whether stand-ins have taken the place of its values. See `masked`, in masking.py.
    is_masked: bool = False

    def add(self, cells: Cells, zone: str | None = None, order: DateOrder | None = None) -> None:
        """Count a block's cells as blanks, numbers and words, and note how they are written.

        A word is any other text, and those with a digit are also tried as dates, durations and numbers with a unit.
        `zone` is the time zone of the column's type, if any, and `order` is read.dates.
        """
        numbers = cells.likely_numbers
        self.rows += len(numbers)
        self.blanks += cells.values.null_count
        if cells.is_percentage is not None and cells.is_percentage.any():
            self.units["%"] += int(cells.is_percentage.sum())
            self._add_percentages(numbers[cells.is_percentage])
        numbers = numbers[~np.isnan(numbers)]
        if len(numbers):
            self._add_numbers(numbers)
            self.has_stored |= cells.texts is None or cells.is_percentage is not None
            if cells.texts:
                self._add_notation(cells.texts)
        words = cells.words
        if len(words):
            self.words.add(words)
            distinct, counts = words.value_counts().flatten()
            has_digits = matches(distinct, r"^.{0,24}\d")
            if has_digits.any():
                distinct = distinct.filter(has_digits)
                counts = np.asarray(counts)[has_digits]
                self._add_times(distinct, counts, zone, order)
                self._add_suffixes(distinct, counts)

    def add_typed(self, values: NDArray[np.float64], blanks: int) -> None:
        """Count a block that its file stores as numbers, with NaN for each of the `blanks`."""
        self.rows += len(values)
        self.blanks += blanks
        if blanks < len(values):
            self._add_numbers(values[~np.isnan(values)] if blanks else values)
            self.has_stored = True

    def merge(self, later: "ColumnCounts") -> None:
        """Add the counts of the same column in later rows."""
        for name in _SUMMED_FIELDS:
            setattr(self, name, getattr(self, name) + getattr(later, name))
        for name in _JOINED_FIELDS:
            setattr(self, name, getattr(self, name) | getattr(later, name))
        self.words.add_counts(later.words.counts, later.words.rows)
        self.padded.add_counts(later.padded.counts, later.padded.rows)
        self.suffixes.add_counts(later.suffixes.counts, later.suffixes.rows)
        self.highest_percentage = max(self.highest_percentage, later.highest_percentage)
        self.may_count_rows &= later.may_count_rows
        self.lowest = min(self.lowest, later.lowest)
        self.highest = max(self.highest, later.highest)

    def _add_notation(self, texts: Texts) -> None:
        """Count the marks, widths and leading zeros of numbers that are written as text."""
        self._add_marks(texts.distinct, texts.numbers, texts.counts)
        is_number = ~np.isnan(texts.numbers.by_either)
        written = texts.distinct.filter(is_number)
        widths = np.asarray(pc.binary_length(written))
        self.widths.update(np.flatnonzero(np.bincount(widths)).tolist())
        padded = np.asarray(pc.and_(pc.starts_with(written, "0"), pc.ascii_is_decimal(written))) & (widths > 1)
        if padded.any():
            rows = texts.counts[is_number][padded].tolist()
            self.padded.add_counts(dict(zip(written.filter(padded).to_pylist(), rows, strict=True)), sum(rows))

    def _add_suffixes(self, words: pa.Array, counts: NDArray[np.int64]) -> None:
        """Count the distinct words that are a number with a unit, such as 72 kg."""
        figures, suffixes = split_suffixes(words)
        has_suffix = np.asarray(figures.is_valid())
        if not has_suffix.any():
            return
        figures = figures.drop_null()
        suffixes = suffixes.drop_null()
        counts = counts[has_suffix]
        numbers = parse_numbers(figures)
        is_number = ~np.isnan(numbers.by_either)
        self._add_marks(figures, numbers, counts)
        self.suffixes.add(suffixes.take(np.flatnonzero(is_number).repeat(counts[is_number])))

    def _add_marks(self, text: pa.Array, numbers: ParsedNumbers, counts: NDArray[np.int64]) -> None:
        """Count the decimal marks, currencies and percent signs of distinct texts, each of which fills `counts` rows.

        `met` collects the signs that could be a decimal mark or group thousands, as in 1.234. `groupings` collects
        those that can only group thousands, as the point in 1.234,5.
        """
        self.marks += Evidence.of(numbers.by_mark, counts)
        self.met |= numbers.in_doubt.keys()
        self.units += Counter({unit: int(counts[where].sum()) for unit, where in numbers.units.items()})
        if "%" in numbers.units:
            self._add_percentages(numbers.by_either[numbers.units["%"]])
        is_number = ~np.isnan(numbers.by_either)
        written = text.filter(is_number)
        for sign in set(MARKS) - self.groupings:
            is_no_decimal_mark = np.isnan(numbers.by(sign))[is_number]
            if pc.match_substring(written, sign).filter(is_no_decimal_mark).true_count:
                self.groupings.add(sign)

    def _add_percentages(self, fractions: NDArray[np.float64]) -> None:
        """Update the highest percentage seen, from values given as fractions."""
        self.highest_percentage = float(np.fmax.reduce(np.abs(fractions), initial=self.highest_percentage))

    def _add_times(
        self, distinct: pa.Array, counts: NDArray[np.int64], zone: str | None, order: DateOrder | None
    ) -> None:
        """Count the distinct words that are durations or dates, with the dates' orders, years and zones.

        `clocks` counts the durations by form, such as 59:30 or 1:02:03, and under "date" those that are dates too.
        `orders` is the evidence on whether day or month comes first, and `dotted` the same for dates with dots.
        `three_pairs` keeps dates such as 24-01-31, whose year may be at either end.
        """
        texts = DateTexts(distinct)
        is_duration = ~np.isnan(parse_durations(distinct))
        self.durations += int(counts[is_duration].sum())
        is_both = is_duration & texts.look_like_dates
        if is_both.any():
            # Zeros throughout stand for a missing date as often as for midnight.
            is_date = texts.are_dates | matches(distinct, r"^[0.]+$")
            self.clocks["date"] += int(counts[is_both & is_date].sum())
        if self.durations:
            self.clocks += Counter({name: int(counts[matches(distinct, form)].sum()) for name, form in _CLOCKS.items()})
        if dates := int(counts[texts.look_like_dates].sum()):
            self.dates += dates
            self.orders += texts.evidence(counts)
            self.dotted += texts.evidence(counts, dotted=True)
            self.years += texts.years(counts, order)
            if not order:
                self.three_pairs |= texts.three_pairs
            offsets = texts.offsets
            for offset in np.unique(offsets[np.abs(offsets) < SECONDS_PER_DAY]).tolist():
                self.zones[zone or zone_named(offset)] += int(counts[offsets == offset].sum())

    def _add_numbers(self, numbers: NDArray[np.float64]) -> None:
        """Count numbers, and update their range, a few distinct ones, and whether they may number the rows."""
        self.numbers += len(numbers)
        if self.may_count_rows or len(self.some_numbers) <= MANY_NUMBERS:
            distinct = np.unique(numbers)
            self.some_numbers.update(distinct[: MANY_NUMBERS + 1].tolist())
            self.may_count_rows &= len(distinct) == len(numbers) and bool((distinct == np.floor(distinct)).all())
        self.lowest = min(self.lowest, numbers.min())
        self.highest = max(self.highest, numbers.max())


def survey(rows: Rows, columns: Mapping[str, ColumnCounts], read: ReadConfig) -> None:
    """Count a block's values into each column's counts. Columns that are stored as numbers take a quicker way."""
    names = list(columns)
    others = dict(columns)
    for positions, matrix in typed_numbers(rows, names, read, by_column=True):
        for position, values, blanks in zip(positions, matrix.T, np.isnan(matrix).sum(axis=0).tolist(), strict=True):
            others.pop(names[position]).add_typed(values, blanks)
    for name, summary in others.items():
        summary.add(read_cells(rows, name, read), getattr(rows.table[name].type, "tz", None), read.dates)
        summary.delimiters.add(rows.notation.delimiter)
