"""What a column holds over all of the training files, and so how it is to be read."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardfit.configs.reading import DateOrder, ReadConfig
from shardfit.core.errors import InputError
from shardfit.data.columns.id_names import FEWEST_PEOPLE, may_identify_people, names_a_personal_id
from shardfit.data.values.cells import Cells, Texts, read_cells, typed_numbers
from shardfit.data.values.dates import (
    COMPACT_DAYS,
    SET_YEAR_ORDER,
    SHEET_DAYS,
    DateTexts,
    first_year_for,
    may_start_with_years,
    zone_named,
)
from shardfit.data.values.durations import SHORT_CLOCK, is_exact_unit, parse_durations
from shardfit.data.values.notation import Evidence
from shardfit.data.values.number_forms import TRUTHS, ParsedNumbers, are_truths, matches, parse_numbers
from shardfit.data.values.rows import Rows
from shardfit.data.values.suffixes import is_a_multiplier, split_suffixes, unit_of
from shardfit.learning.inputs.levels import FEWEST_ROWS_TO_SPOT_IDS, LevelCounts
from shardfit.learning.inputs.readings import MARKS, NO_ZONE, SECONDS_PER_DAY, DateColumn, Mark

_ID_NAME = re.compile(r"(?i:(.*[\W_])?(id|index)|row)|.*[a-z](Id|ID)")
_DIGIT = re.compile(r"\d")
_STRAY_SHARE = 0.02
_FEW_WORDS = 3
_MOST_SPELLINGS = 30
_MANY_NUMBERS = 10
_SHORTEST_CODE = 4
# For each that has a unit. With more, a suffix marks the odd one out, as among the house numbers 7, 9 and 9A.
_MOST_BARE_NUMBERS = 2
# Seats and addresses spread over more endings than amounts do over units.
_MAIN_UNIT_SHARE = 1 / 3
_CLOCKS = {"short": SHORT_CLOCK, "past a day": r"^(2[5-9]|[3-5]\d):\d\d$", "long": r"^\d+:\d\d:([1-5]\d|0[1-9])"}
_SUMMED = (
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
_JOINED = ("some_numbers", "met", "groupings", "delimiters", "widths", "three_pairs", "has_stored")


@dataclass
class ColumnSummary:
    """Counts of what a column's values look like, from which its type follows."""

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
    met: set[Mark] = field(default_factory=set)
    # The signs that can only have grouped thousands, as the point in 1.234,5.
    groupings: set[Mark] = field(default_factory=set)
    delimiters: set[str | None] = field(default_factory=set)
    units: Counter[str] = field(default_factory=Counter)
    highest_percentage: float = 0
    widths: set[int] = field(default_factory=set)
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
        """Count a block's cells. `zone` is that of the column's type, if any, and `order` the one in read.dates."""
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

    def merge(self, later: "ColumnSummary") -> None:
        """Take in the summary of the rows that follow."""
        for count in _SUMMED:
            setattr(self, count, getattr(self, count) + getattr(later, count))
        for found in _JOINED:
            setattr(self, found, getattr(self, found) | getattr(later, found))
        self.words.add_counts(later.words.counts, later.words.rows)
        self.padded.add_counts(later.padded.counts, later.padded.rows)
        self.suffixes.add_counts(later.suffixes.counts, later.suffixes.rows)
        self.highest_percentage = max(self.highest_percentage, later.highest_percentage)
        self.may_count_rows &= later.may_count_rows
        self.lowest = min(self.lowest, later.lowest)
        self.highest = max(self.highest, later.highest)

    @property
    def holds_codes(self) -> bool:
        """Whether leading zeros are more than a slip: they are frequent, or they fill all values to one width."""
        is_fixed = len(self.widths) == 1 and min(self.widths) >= _SHORTEST_CODE
        return self.padded.rows > 0 and (is_fixed or self.padded.rows > _STRAY_SHARE * self.numbers)

    @property
    def codes(self) -> dict[str, str]:
        """The code 01001 under the number 1001, if some rows may have lost zeros. In text, 1 and 01 may differ."""
        widths = set(map(len, self.padded.counts))
        numbers = Counter(each.lstrip("0") for each in self.padded.counts)
        is_fixed = widths == {max(self.widths, default=0)} and min(widths) >= _SHORTEST_CODE
        if not (self.has_stored or is_fixed):
            return {}
        return {each.lstrip("0") or "0": each for each in self.padded.counts if numbers[each.lstrip("0")] == 1}

    @property
    def holds_numbers(self) -> bool:
        """Whether it holds numbers. A few stray words are then reported, and do not make categories of it all."""
        numbers = self.numbers
        words = self.words.rows
        few_markers = len(self.words.counts) <= _FEW_WORDS and len(self.some_numbers) > _MANY_NUMBERS
        are_plain = numbers > 0 and (few_markers or words <= _STRAY_SHARE * (numbers + words))
        return (are_plain or bool(self.suffix)) and not self.holds_codes

    @property
    def suffix(self) -> str:
        """The unit in words that the numbers share, in its commonest spelling. Some numbers may go without it."""
        if not self.suffixes.rows or len(self.words.counts) == 1 or _ID_NAME.fullmatch(self.name):
            return ""
        spellings = self.suffixes.commonest(_MOST_SPELLINGS)
        suffix = spellings[0]
        rows = sum(self.suffixes.counts[each] for each in spellings if unit_of(each) == unit_of(suffix))
        has_other_scale = is_a_multiplier(suffix) and not self.some_numbers <= {0}
        if self.numbers > _MOST_BARE_NUMBERS * rows or has_other_scale:
            return ""
        # Among a few values, such as 3G, 4G and LTE, a rare one is no slip.
        if len(self.words.counts) <= _MANY_NUMBERS:
            return suffix if rows == self.words.rows else ""
        return suffix if self._is_mostly(rows + self.numbers) or self._has_only_markers_besides(rows) else ""

    def _has_only_markers_besides(self, rows: int) -> bool:
        """Say whether all words but this many are a few with no digit, such as unknown."""
        markers = self.words_without_digits
        return len(markers) <= _FEW_WORDS and rows + markers.total() == self.words.rows

    @property
    def words_without_digits(self) -> Counter[str]:
        return Counter({word: count for word, count in self.words.counts.items() if not _DIGIT.search(word)})

    @property
    def holds_only_numbers(self) -> bool:
        return not self.words.rows and self.holds_numbers

    @property
    def holds_dates(self) -> bool:
        """Whether it holds dates, of which some may be a spreadsheet's day numbers, or such as 20240131."""
        are_days = any(first <= self.lowest and self.highest <= last for first, last in (SHEET_DAYS, COMPACT_DAYS))
        days = self.numbers if are_days and self.dates > _STRAY_SHARE * self.numbers else 0
        return self._is_mostly(self.dates + days) and not self.holds_durations

    @property
    def holds_durations(self) -> bool:
        """Whether it holds durations or times of day, and leaves no doubt about their units."""
        clocks = self.clocks
        if clocks["date"] >= (1 - _STRAY_SHARE) * self.durations:
            return False
        # If all have the one unit, 5 m may be metres, and 1,200 hours needs its column's notation.
        if (suffix := self.suffix) and not (is_exact_unit(suffix) and self.durations >= self.suffixes.rows):
            return False
        # Beside 1:02:03, those such as 59:30 may be minutes and seconds, if they are most or are no time of day.
        is_doubtful = clocks["long"] and (clocks["short"] > clocks["long"] or clocks["past a day"])
        # A sheet may store them as numbers of days. Any other number is then refused, with its row.
        may_be_days = self.durations > _STRAY_SHARE * self.numbers and not self.holds_codes
        numbers = self.numbers if may_be_days else 0
        return self._is_mostly(self.durations + numbers) and not is_doubtful

    @property
    def date_column(self) -> DateColumn:
        """How to read its dates. It raises InputError if their years may be at either end."""
        if may_start_with_years(self.three_pairs):
            raise InputError(
                f"The column {self.name!r} has dates such as {max(self.three_pairs)!r}, whose year may be at either "
                f"end. {SET_YEAR_ORDER}."
            )
        return DateColumn(
            name=self.name,
            order=None if self.orders.is_mixed else self.orders.order_against(None),
            met_three_pairs=bool(self.three_pairs),
            first_year=first_year_for(self.years),
            zone=max(sorted(self.zones), key=self.zones.__getitem__, default=NO_ZONE),
        )

    @property
    def truth_words(self) -> tuple[str, str] | None:
        """The commonest spellings of false and of true, if the column holds both and nothing else."""
        if self.units or len(self.words.counts) > _MOST_SPELLINGS or not self.some_numbers <= {0, 1}:
            return None
        words = [*self.words.commonest(), *(f"{number:.0f}" for number in self.some_numbers)]
        if self.padded.rows or not are_truths(words):
            return None
        false, true = (next(word for word in words if TRUTHS[word.lower()] == truth) for truth in (0, 1))
        return false, true

    @property
    def holds_missing_words(self) -> bool:
        """Whether any value is a word for a missing number, such as NA."""
        return self.rows > self.blanks + self.numbers + self.words.rows

    @property
    def may_be_an_id(self) -> bool:
        return self._counts_rows or self.words.rarely_repeats

    @property
    def holds_amounts(self) -> bool:
        """Whether it holds numbers, dates or durations, under a name that is not an id's."""
        return (self.holds_numbers or self.holds_dates or self.holds_durations) and not _ID_NAME.fullmatch(self.name)

    @property
    def identifies_people(self) -> bool:
        """Whether it holds the ids, names or addresses of many people, however often each repeats."""
        if names_a_personal_id(self.name) and len(self.some_numbers) > _MANY_NUMBERS:
            return True
        distinct = len(self.words.counts) + len(self.padded.counts)
        return may_identify_people(self.name) and not self.holds_amounts and distinct >= FEWEST_PEOPLE

    def reason_to_ignore(self) -> str | None:
        """Word why the column should be no input, or return None if it should be one."""
        if self._counts_rows and (self.holds_codes or _ID_NAME.fullmatch(self.name)):
            return "it is an id, with a number of its own in each row"
        if self.holds_numbers or self.holds_dates or self.holds_durations:
            return None
        if self.words.rarely_repeats and self.words.rows > self.numbers / 4:
            if fault := self._unit_fault:
                return f"it rarely repeats, and {fault}"
            return "its values rarely repeat, as ids do. If they are text, list it under the task's text"
        one_word = self.words.rows == self.rows and len(self.words.counts) == 1
        return "it holds one value throughout" if one_word or self.blanks == self.rows else None

    def doubt(self, first_year: int | None = None) -> str | None:
        """Word what the user should check about a column that is used, if anything."""
        if self.holds_dates:
            first = first_year or first_year_for(self.years)
            short = sorted(first + (year - first) % 100 for year in self.years if year < 100)
            fix = "If that is wrong, set read.first_year"
            return f"has years of two digits, which are read as {short[0]} to {short[-1]}. {fix}" if short else None
        if suffix := self.suffix:
            return f"is read as numbers in {suffix!r}. If they are names, list it under categorical"
        if self.holds_numbers:
            is_consecutive = self._counts_rows and self.highest - self.lowest + 1 == self.rows
            return "numbers the rows. If it is an id, list it under ignore" if is_consecutive else None
        if self.holds_codes and not self.words.rows:
            return f"is read as categories, since {self.padded.commonest(1)[0]!r} has a leading zero"
        if self.numbers > self.words.rows > 0:
            return (
                f"is mostly numbers, but words such as {self.words.commonest(1)[0][:60]!r} make it categories. "
                "If they mean missing, list them under read.missing"
            )
        if fault := self._unit_fault:
            return f"is read as categories, since {fault}"
        return None

    @property
    def _unit_fault(self) -> str | None:
        """What to say of many values, of which a good part are numbers in one unit."""
        if not self.suffixes.rows or len(self.words.counts) <= _MANY_NUMBERS:
            return None
        (suffix,) = self.suffixes.commonest(1)
        if self.suffixes.counts[suffix] <= _MAIN_UNIT_SHARE * self.words.rows:
            return None
        return f"only some of its values are numbers in {suffix!r}. If all are amounts, write them in one unit"

    @property
    def _counts_rows(self) -> bool:
        """Whether each row has a whole number of its own."""
        return self.may_count_rows and self.numbers == self.rows >= FEWEST_ROWS_TO_SPOT_IDS

    def _is_mostly(self, count: int) -> bool:
        """Say whether so many values are all that it has, but for a few strays."""
        others = self.numbers + self.words.rows - count
        return count > 0 and others <= max(_STRAY_SHARE * count, min(_FEW_WORDS, count / _MANY_NUMBERS))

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
        """Count the decimal marks, thousands signs and currencies of distinct texts."""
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
        self.highest_percentage = float(np.fmax.reduce(np.abs(fractions), initial=self.highest_percentage))

    def _add_times(
        self, distinct: pa.Array, counts: NDArray[np.int64], zone: str | None, order: DateOrder | None
    ) -> None:
        """Count the distinct words that are durations or dates, with the dates' orders, years and zones."""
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
        self.numbers += len(numbers)
        if self.may_count_rows or len(self.some_numbers) <= _MANY_NUMBERS:
            distinct = np.unique(numbers)
            self.some_numbers.update(distinct[: _MANY_NUMBERS + 1].tolist())
            self.may_count_rows &= len(distinct) == len(numbers) and bool((distinct == np.floor(distinct)).all())
        self.lowest = min(self.lowest, numbers.min())
        self.highest = max(self.highest, numbers.max())


def dotted_order(columns: Iterable[ColumnSummary]) -> DateOrder | None:
    """Settle the order of dates such as 01.02.2024. They start with the day, unless a task's plainly do not."""
    shown = sum((each.dotted for each in columns if each.holds_dates), Evidence())
    return None if shown.is_mixed else shown.order_against("day_first")


def survey(rows: Rows, columns: Mapping[str, ColumnSummary], read: ReadConfig) -> None:
    """Add a block to each column's summary."""
    names = list(columns)
    others = dict(columns)
    for positions, matrix in typed_numbers(rows, names, read, by_column=True):
        for position, values, blanks in zip(positions, matrix.T, np.isnan(matrix).sum(axis=0).tolist(), strict=True):
            others.pop(names[position]).add_typed(values, blanks)
    for name, summary in others.items():
        summary.add(read_cells(rows, name, read), getattr(rows.table[name].type, "tz", None), read.dates)
        summary.delimiters.add(rows.notation.delimiter)
