"""What a column holds over all of the training files, and so how it is to be read."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from shardfit.configs.reading import DateOrder
from shardfit.core.errors import InputError
from shardfit.data.columns.column_counts import MANY_NUMBERS, ColumnCounts
from shardfit.data.columns.id_names import FEWEST_PEOPLE, may_identify_people, names_a_personal_id
from shardfit.data.values.dates import (
    COMPACT_DAYS,
    SET_YEAR_ORDER,
    SHEET_DAYS,
    first_year_for,
    may_start_with_years,
)
from shardfit.data.values.durations import is_exact_unit
from shardfit.data.values.notation import Evidence
from shardfit.data.values.number_forms import TRUTHS, are_truths
from shardfit.data.values.suffixes import is_a_multiplier, unit_of
from shardfit.learning.inputs.levels import FEWEST_ROWS_TO_SPOT_IDS
from shardfit.learning.inputs.readings import NO_ZONE, DateColumn

_ID_NAME = re.compile(r"(?i:(.*[\W_])?(id|index)|row)|.*[a-z](Id|ID)")
_DIGIT = re.compile(r"\d")
_STRAY_SHARE = 0.02
_FEW_WORDS = 3
_MOST_SPELLINGS = 30
_SHORTEST_CODE = 4
# For each that has a unit. With more, a suffix marks the odd one out, as among the house numbers 7, 9 and 9A.
_MOST_BARE_NUMBERS = 2
# Seats and addresses spread over more endings than amounts do over units.
_MAIN_UNIT_SHARE = 1 / 3


@dataclass
class ColumnSummary(ColumnCounts):
    """A column's counts, and what follows from them: its type, and whether it should be an input."""

    @property
    def holds_codes(self) -> bool:
        """Whether its numbers are codes such as 01001: leading zeros are frequent, or fill all values to one width."""
        is_fixed = len(self.widths) == 1 and min(self.widths) >= _SHORTEST_CODE
        return self.padded.rows > 0 and (is_fixed or self.padded.rows > _STRAY_SHARE * self.numbers)

    @property
    def codes(self) -> dict[str, str]:
        """A map from each number to its code with leading zeros, such as 1001 to 01001.

        It is empty unless some rows may have lost their zeros: the file stores numbers as such, or all codes have one
        full width. Otherwise 1 and 01 may be different values. A number with two padded spellings is left out.
        """
        widths = set(map(len, self.padded.counts))
        numbers = Counter(each.lstrip("0") for each in self.padded.counts)
        is_fixed = widths == {max(self.widths, default=0)} and min(widths) >= _SHORTEST_CODE
        if not (self.has_stored or is_fixed):
            return {}
        return {each.lstrip("0") or "0": each for each in self.padded.counts if numbers[each.lstrip("0")] == 1}

    @property
    def holds_numbers(self) -> bool:
        """Whether it holds numbers, plain or with a shared unit such as kg, that are not codes such as 01001.

        Words among plain numbers are tolerated if they are a small share of the rows, or if a few distinct ones, such
        as unknown, stand among many distinct numbers.
        """
        numbers = self.numbers
        words = self.words.rows
        few_markers = len(self.words.counts) <= _FEW_WORDS and len(self.some_numbers) > MANY_NUMBERS
        are_plain = numbers > 0 and (few_markers or words <= _STRAY_SHARE * (numbers + words))
        return (are_plain or bool(self.suffix)) and not self.holds_codes

    @property
    def suffix(self) -> str:
        """The unit in words that the numbers share, such as kg, in its commonest spelling, or "" if there is none.

        Nearly all values must have it, though some numbers may go without, unless it is a multiplier as in 12k. There
        is none in a column that is named like an id, or that has only one distinct word.
        """
        if not self.suffixes.rows or len(self.words.counts) == 1 or _ID_NAME.fullmatch(self.name):
            return ""
        spellings = self.suffixes.commonest(_MOST_SPELLINGS)
        suffix = spellings[0]
        rows = sum(self.suffixes.counts[each] for each in spellings if unit_of(each) == unit_of(suffix))
        has_other_scale = is_a_multiplier(suffix) and not self.some_numbers <= {0}
        if self.numbers > _MOST_BARE_NUMBERS * rows or has_other_scale:
            return ""
        # Among a few values, such as 3G, 4G and LTE, a rare one is no slip.
        if len(self.words.counts) <= MANY_NUMBERS:
            return suffix if rows == self.words.rows else ""
        if self._is_mostly(rows + self.numbers) or self._has_only_markers_besides(rows):
            return suffix
        return ""

    def _has_only_markers_besides(self, rows: int) -> bool:
        """Say whether, apart from so many `rows` with a unit, its words are a few with no digit, such as unknown."""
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
        """Whether nearly all its values are dates, and it does not hold durations.

        Numbers count as dates too if all lie in the range of a spreadsheet's day numbers, or of dates such as 20240131,
        and the written dates beside them are more than a few strays.
        """
        are_days = any(first <= self.lowest and self.highest <= last for first, last in (SHEET_DAYS, COMPACT_DAYS))
        days = self.numbers if are_days and self.dates > _STRAY_SHARE * self.numbers else 0
        return self._is_mostly(self.dates + days) and not self.holds_durations

    @property
    def holds_durations(self) -> bool:
        """Whether it holds durations or times of day, and leaves no doubt about their units.

        It does not if nearly all of them are dates too, as 10.11.12 is. `clocks` counts them by form: "short" as 14:05,
        "long" as 1:02:03, and "past a day" as 59:30.
        """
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
        """The settings by which to read its dates. Raise InputError if their years may be at either end."""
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
        """Whether each row has a whole number of its own, or its words rarely repeat."""
        return self._has_a_number_per_row or self.words.rarely_repeats

    @property
    def holds_amounts(self) -> bool:
        """Whether it holds numbers, dates or durations, under a name that is not an id's."""
        return (self.holds_numbers or self.holds_dates or self.holds_durations) and not _ID_NAME.fullmatch(self.name)

    @property
    def identifies_people(self) -> bool:
        """Whether it holds the ids, names or addresses of many people, however often each repeats."""
        if names_a_personal_id(self.name) and len(self.some_numbers) > MANY_NUMBERS:
            return True
        distinct = len(self.words.counts) + len(self.padded.counts)
        return may_identify_people(self.name) and not self.holds_amounts and distinct >= FEWEST_PEOPLE

    def reason_to_ignore(self) -> str | None:
        """Word why the column should be no input, or return None if it should be one."""
        if self._has_a_number_per_row and (self.holds_codes or _ID_NAME.fullmatch(self.name)):
            return "it is an id, with a number of its own in each row"
        if self.holds_numbers or self.holds_dates or self.holds_durations:
            return None
        if self.words.rarely_repeats and self.words.rows > self.numbers / 4:
            if fault := self._mixed_units_remark:
                return f"it rarely repeats, and {fault}"
            return "its values rarely repeat, as ids do. If they are text, list it under the task's text"
        one_word = self.words.rows == self.rows and len(self.words.counts) == 1
        return "it holds one value throughout" if one_word or self.blanks == self.rows else None

    def doubt(self, first_year: int | None = None) -> str | None:
        """Word what the user should check about a column that is used, if anything."""
        if self.holds_dates:
            first = first_year or first_year_for(self.years)
            short = sorted(first + (year - first) % 100 for year in self.years if year < 100)
            if not short:
                return None
            fix = "If that is wrong, set read.first_year"
            return f"has years of two digits, which are read as {short[0]} to {short[-1]}. {fix}"
        if suffix := self.suffix:
            return f"is read as numbers in {suffix!r}. If they are names, list it under categorical"
        if self.holds_numbers:
            is_consecutive = self._has_a_number_per_row and self.highest - self.lowest + 1 == self.rows
            return "numbers the rows. If it is an id, list it under ignore" if is_consecutive else None
        if self.holds_codes and not self.words.rows:
            return f"is read as categories, since {self.padded.commonest(1)[0]!r} has a leading zero"
        if self.numbers > self.words.rows > 0:
            return (
                f"is mostly numbers, but words such as {self.words.commonest(1)[0][:60]!r} make it categories. "
                "If they mean missing, list them under read.missing"
            )
        if fault := self._mixed_units_remark:
            return f"is read as categories, since {fault}"
        return None

    @property
    def _mixed_units_remark(self) -> str | None:
        """A remark for the user if it has many values, and a good part of them are numbers in one unit. Else None."""
        if not self.suffixes.rows or len(self.words.counts) <= MANY_NUMBERS:
            return None
        (suffix,) = self.suffixes.commonest(1)
        if self.suffixes.counts[suffix] <= _MAIN_UNIT_SHARE * self.words.rows:
            return None
        return f"only some of its values are numbers in {suffix!r}. If all are amounts, write them in one unit"

    @property
    def _has_a_number_per_row(self) -> bool:
        """Whether each row has a whole number of its own."""
        return self.may_count_rows and self.numbers == self.rows >= FEWEST_ROWS_TO_SPOT_IDS

    def _is_mostly(self, count: int) -> bool:
        """Say whether `count` values make up all of the column's filled cells, but for a few strays."""
        others = self.numbers + self.words.rows - count
        return count > 0 and others <= max(_STRAY_SHARE * count, min(_FEW_WORDS, count / MANY_NUMBERS))


def dotted_order(columns: Iterable[ColumnSummary]) -> DateOrder | None:
    """Settle whether the day or the month is first in dates such as 01.02.2024, over all of a task's date columns.

    It is the day, unless the dates plainly show the month first. Return None if they show both orders, or if too few
    show the month first to be sure.
    """
    shown = sum((each.dotted for each in columns if each.holds_dates), Evidence())
    return None if shown.is_mixed else shown.order_against("day_first")
