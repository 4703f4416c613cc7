"""Dates and times as people write them."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from datetime import date, datetime
from functools import lru_cache
from typing import NamedTuple, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardfit.configs.reading import DateOrder
from shardfit.data.values.durations import hours_of_the_day
from shardfit.data.values.notation import Evidence
from shardfit.data.values.number_forms import Floats, matches
from shardfit.learning.inputs.readings import SECONDS_PER_DAY, USUAL_FIRST_YEAR

_SHORT_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_MONTH = rf"{_SHORT_MONTH}[a-z]*\.?"
_DAYS = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?",
    r"\d\d?[-/]\d\d?[-/](?:\d{4}|\d\d)",
    # With a year of two digits, 1.2.10 could be a version.
    r"\d\d?\.\d\d?\.\d{4}|\d\d\.\d\d\.\d\d",
    rf"\d\d?[-/ ]{_MONTH}[-/, ]+(?:\d{{4}}|\d\d)|\d\d{_SHORT_MONTH}\d{{4}}",
    rf"{_MONTH}[- ]\d\d?(?:-|,? )\d{{4}}",
    rf"\d{{4}}-{_SHORT_MONTH}-\d\d?|\d{{4}}年\d\d?月\d\d?日",
)
_TIME = (
    r"(?P<hour>[01]?\d|2[0-3])[:.](?P<minute>[0-5]\d)(?:[:.](?P<second>[0-5]\d)(?:[.,]\d+)?)?\p{Zs}?(?P<half>[ap]m)?"
)
_ZONE = r" ?(?P<zone>z|utc|gmt|(?:utc|gmt)?[+-]\d\d?(?::?\d\d)?)?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_MOMENT = rf"(?i)^{_WEEKDAY}(?P<day>{'|'.join(_DAYS)})(?:(?:t|,? +){_TIME}{_ZONE})?$"
_COMPACT = r"(?i)^(\d{4})(\d\d)(\d\d)[t ](\d\d):?(\d\d)(?::?(\d\d))?"

_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_MONTH_NUMBERS = {word: at for at, name in enumerate(_MONTHS, start=1) for word in (name, name[:3])} | {"sept": 9}
_ORDERS: tuple[DateOrder, ...] = ("day_first", "month_first")
# The format of a day's three numbers, by the order that a model stores.
_DAY_FORMATS: dict[DateOrder, str] = {"year_first": "%Y %m %d", "month_first": "%m %d %Y", "day_first": "%d %m %Y"}
_THREE_PAIRS = re.compile(r"\d\d[-/.]\d\d[-/.]\d\d")
SET_YEAR_ORDER = "Set read.dates to year_first, day_first or month_first, or write years with four digits"
# A spreadsheet's numbers for 1908 to 2119. A year, or a marker such as 0 or 99999, is none of them.
SHEET_DAYS = (3_000, 80_000)
COMPACT_DAYS = (1800_00_00, 2199_12_31)
_SHEET_DAY_OF_1970 = 25_569
# Fixed, so that the same files give the same model in any year.
_PRESENT_YEAR = 2026
# Years of two digits, such as due dates, may centre on a time this far ahead.
_MOST_YEARS_AHEAD = 10
_HALF_A_CENTURY = 50
_SECONDS_PER_HOUR = 3600
_FIRST_YEAR_STEP = 25
_UNITS_PER_SECOND = np.array([[1], [1e3], [1e6], [1e9]])


class _Day(NamedTuple):
    """A day of the calendar. If its year was written with two digits, its century means nothing."""

    day: date
    has_short_year: bool


class DateTexts:
    """Texts that may be dates, each split into its day, time and zone."""

    def __init__(self, text: pa.Array) -> None:
        compact = matches(text, _COMPACT)
        if compact.any():
            spaced = pc.replace_substring_regex(text.filter(compact), _COMPACT, r"\1-\2-\3 \4:\5:\6")
            text = pc.replace_with_mask(text, compact, pc.replace_substring_regex(spaced, r":($|\D)", r"\1"))
        self._parts = pc.extract_regex(text, _MOMENT)
        self.look_like_dates: NDArray[np.bool_] = np.asarray(self._parts.is_valid())
        self._days, self._day_codes = self._distinct("day")

    def clock(self, order: DateOrder | None, dotted: DateOrder | None, first_year: int = USUAL_FIRST_YEAR) -> Floats:
        """Return the seconds since 1970 on the written clock, ignoring any zone. Other texts give NaN.

        `order` is for 01/02/2024, and `dotted` for 01.02.2024. Without its order, either is NaN too.
        """
        hour = hours_of_the_day(self._count("hour"), self._part("half"))
        minute = self._count("minute")
        second = self._count("second")
        days = self._day_numbers(order, dotted, first_year)[self._day_codes]
        return np.asarray(days * SECONDS_PER_DAY + hour * _SECONDS_PER_HOUR + minute * 60 + second, dtype=np.float64)

    @property
    def are_dates(self) -> NDArray[np.bool_]:
        """Whether each has a day of the calendar, in some order."""
        orders = get_args(DateOrder)
        is_a_day = [any(_parse_day(day, order) for order in orders) for day in self._days]
        return np.array(is_a_day)[self._day_codes]

    @property
    def offsets(self) -> Floats:
        """The seconds by which each clock is ahead of UTC, or NaN if it does not say."""
        zones, codes = self._distinct("zone")
        return np.array([_offset(zone) for zone in zones], dtype=np.float64)[codes]

    @property
    def three_pairs(self) -> set[str]:
        """The days such as 24-01-31, whose year could be at either end."""
        return set(filter(_THREE_PAIRS.fullmatch, self._days))

    def evidence(self, counts: NDArray[np.int64], *, dotted: bool = False) -> Evidence:
        """Count the rows that can only have the day first, only the month first, or either.

        `counts` has the rows of each text. With `dotted` it looks at dates such as 01.02.2024, and else at the others.
        """
        if dotted:
            readings = {str(order): self._day_numbers(None, order) for order in _ORDERS}
        else:
            readings = {str(order): self._day_numbers(order, None) for order in _ORDERS}
        return Evidence.of(readings, self._by_day(counts))

    def years(self, counts: NDArray[np.int64], given: DateOrder | None = None) -> Counter[int]:
        """Count the rows of each year, as it is written: 55 or 1955."""
        years = Counter[int]()
        orders = (given, *_ORDERS) if given else _ORDERS
        for text, count in zip(self._days, self._by_day(counts).tolist(), strict=True):
            readings = (_parse_day(text, order) for order in orders)
            parsed = next(filter(None, readings), None)
            if parsed:
                year = parsed.day.year % 100 if parsed.has_short_year else parsed.day.year
                years[year] += count
        return years

    def _by_day(self, counts: NDArray[np.int64]) -> NDArray[np.int64]:
        """Add up the texts' counts for each distinct day."""
        return np.bincount(self._day_codes, counts, len(self._days)).astype(np.int64)

    def _day_numbers(
        self, order: DateOrder | None, dotted: DateOrder | None, first_year: int = USUAL_FIRST_YEAR
    ) -> Floats:
        """Return the days since 1970 for each distinct day, or NaN."""
        return np.array(
            [_day_number(day, dotted if "." in day else order, first_year) for day in self._days], dtype=np.float64
        )

    def _part(self, name: str) -> pa.Array:
        """Return one part of each text, such as its zone. It is empty where the text has none."""
        return pc.struct_field(self._parts, name).fill_null("")

    def _count(self, name: str) -> NDArray[np.int64]:
        """Return the hours, minutes or seconds, with 0 where none are written."""
        return np.asarray(pc.utf8_lpad(self._part(name), 1, "0").cast(pa.int64()))

    def _distinct(self, name: str) -> tuple[list[str], NDArray[np.int32]]:
        """Return a part's distinct values, and each text's position among them."""
        encoded = pc.dictionary_encode(self._part(name))
        return encoded.dictionary.to_pylist(), np.asarray(encoded.indices)


def on_clock_of(zone: str, instants: Floats) -> Floats:
    """Convert seconds since 1970 in UTC to those on the zone's clock."""
    aware = pa.array(instants.astype(np.int64), pa.timestamp("s", zone))
    return np.asarray(pc.local_timestamp(aware).cast(pa.int64()), dtype=np.float64)


def zone_named(offset: float) -> str:
    """Name the zone that is `offset` seconds ahead of UTC, as in +05:30."""
    if not offset:
        return "UTC"
    hours, minutes = divmod(int(abs(offset)) // 60, 60)
    sign = "-" if offset < 0 else "+"
    return f"{sign}{hours:02}:{minutes:02}"


def numbered_days(numbers: Floats) -> Floats:
    """Convert a spreadsheet's day numbers, and those such as 20240131, to seconds since 1970. Others give NaN."""
    is_day = (numbers >= SHEET_DAYS[0]) & (numbers <= SHEET_DAYS[1])
    seconds = np.round((np.where(is_day, numbers, np.nan) - _SHEET_DAY_OF_1970) * SECONDS_PER_DAY)
    compact = (numbers >= COMPACT_DAYS[0]) & (numbers <= COMPACT_DAYS[1]) & (numbers == np.floor(numbers))
    if compact.any():
        days = [f"{each:08.0f}T0000" for each in numbers[compact].tolist()]
        seconds[compact] = DateTexts(pa.array(days)).clock(None, None)
    return np.asarray(seconds)


def counted_from_1970(numbers: Floats, earliest: float, latest: float) -> Floats:
    """Convert Unix times in seconds, or in any finer unit down to nanoseconds, to seconds.

    A number gives NaN unless just one unit puts it between `earliest` and `latest`. So does one that also reads as a
    day and an hour.
    """
    readings = np.floor(numbers / _UNITS_PER_SECOND)
    fits = (readings >= earliest) & (readings <= latest)
    # 2024013114 may be a day and an hour.
    may_end_in_an_hour = (numbers > 1e9) & (np.nan_to_num(numbers) % 100 < 24)
    days = np.where(may_end_in_an_hour, np.floor(numbers / 100), np.nan)
    is_clear = (fits.sum(axis=0) == 1) & np.isnan(numbered_days(days))
    return np.where(is_clear, readings.sum(axis=0, where=fits), np.nan)


def end_with_years(days: Collection[str]) -> bool:
    """Say whether dates such as 31-01-24 vary more in front than at the end, as they do if the year is last."""
    return len({day[:2] for day in days}) > len({day[-2:] for day in days})


def may_start_with_years(days: Collection[str]) -> bool:
    """Say whether dates such as 24-01-31 are all valid with the year first, and no less likely that way.

    Years vary less than days, so the year may be first if the first pair of digits has fewer distinct values than the
    last. It may also if all dates have hyphens, and none would lie beyond next year.
    """
    if not days or not all(_parse_day(day, "year_first") for day in days):
        return False
    firsts = {int(day[:2]) for day in days}
    lasts = {int(day[-2:]) for day in days}
    if len(firsts) < len(lasts):
        return True
    start_with_past_years = max(firsts) <= _PRESENT_YEAR % 100 + 1
    return start_with_past_years and all("-" in day for day in days)


def first_year_for(years: Mapping[int, int]) -> int:
    """Choose the hundred years in which a column's two-digit years fall, and return the first.

    `years` counts the rows of each year as it is written. The hundred years are centred on the column's years. Short
    years are placed near the median of the full ones, or near the present if there are none.
    """
    full = sorted(year for year in years if year >= 100)
    short = sorted(year for year in years if year < 100)
    if not (full or short):
        return USUAL_FIRST_YEAR
    if not full:
        first, last = _span_of_short_years(short, _PRESENT_YEAR + _MOST_YEARS_AHEAD)
    else:
        rows = np.cumsum([years[year] for year in full])
        median = full[np.searchsorted(rows, rows[-1] / 2)]
        if short:
            first, last = _span_of_short_years(short, median + _HALF_A_CENTURY)
        else:
            first, last = _span_of_full_years(full, median)
    # Rounded, so that a little more data leaves it where it is.
    middle = round((first + last) / (2 * _FIRST_YEAR_STEP)) * _FIRST_YEAR_STEP
    return min(max(middle - _HALF_A_CENTURY, last - 99), first)


def _span_of_short_years(years: list[int], latest_middle: int) -> tuple[int, int]:
    """Place sorted two-digit years as close together as they can lie, and as late as `latest_middle` allows."""
    previous = years[-1:] + years[:-1]
    gaps = {year: (year - before - 1) % 100 for before, year in zip(previous, years, strict=True)}
    # They start after the widest gap. Of equal ones, take the year that comes next after the present.
    first = max(gaps, key=lambda year: (gaps[year], -((year - _PRESENT_YEAR - 1) % 100)))
    length = 99 - gaps[first]
    centuries = (latest_middle - first - length // 2) // 100
    first += 100 * centuries
    return first, first + length


def _span_of_full_years(years: list[int], median: int) -> tuple[int, int]:
    """Return the first and last of sorted years. If they exceed a century, only those near the median count."""
    if years[-1] - years[0] >= 100:
        years = [year for year in years if abs(year - median) < _HALF_A_CENTURY]
    return years[0], years[-1]


def _offset(zone: str) -> float:
    """Return the seconds by which a zone such as Z, +0530 or GMT-5 is ahead of UTC, or NaN for an empty one."""
    if not zone:
        return np.nan
    digits = re.sub(r"\D", "", zone)
    if len(digits) <= len("HH"):
        digits = digits.zfill(2) + "00"
    seconds = int(digits[:-2]) * _SECONDS_PER_HOUR + int(digits[-2:]) * 60
    return -seconds if "-" in zone else seconds


@lru_cache(maxsize=1 << 17)
def _day_number(text: str, order: DateOrder | None, first_year: int) -> float:
    """Return the days since 1970, or NaN. With no order that applies, the text must have just one reading."""
    if order is None or (order == "year_first" and not _THREE_PAIRS.fullmatch(text)):
        numbers = [_day_number(text, each, first_year) for each in _ORDERS]
        readings = {number for number in numbers if not np.isnan(number)}
        return readings.pop() if len(readings) == 1 else np.nan
    parsed = _parse_day(text, order)
    if parsed is None:
        return np.nan
    day = parsed.day
    if parsed.has_short_year:
        try:
            day = day.replace(year=first_year + (day.year - first_year) % 100)
        except ValueError:
            # That year has no 29 February.
            return np.nan
    return (day - date(1970, 1, 1)).days


@lru_cache(maxsize=1 << 17)
def _parse_day(text: str, order: DateOrder) -> _Day | None:
    """Parse a day in the given order, unless its text shows another. Return None if the calendar has no such day."""
    words = re.findall(r"\d+|[^\W\d年月日]+", text.lower())
    if not words:
        return None
    if (len(words[0]) == 4 and words[0].isdecimal()) or (order == "year_first" and _THREE_PAIRS.fullmatch(text)):
        order = "year_first"
    elif words[0].isalpha() or (order == "month_first" and words[1].isdecimal()):
        order = "month_first"
    else:
        order = "day_first"
    year = words[0] if order == "year_first" else words[-1]
    has_short_year = len(year) == 2
    day_format = _DAY_FORMATS[order].replace("%Y", "%y") if has_short_year else _DAY_FORMATS[order]
    # strptime's own names for months follow the locale.
    numbers = " ".join(str(_MONTH_NUMBERS.get(word, word)) for word in words)
    try:
        return _Day(datetime.strptime(numbers, day_format).date(), has_short_year)
    except ValueError:
        return None
