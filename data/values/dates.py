"""Dates and times as people write them."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import date
from functools import lru_cache
from typing import get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardfit.configs.reading import DateOrder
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
_THREE_PAIRS = re.compile(r"\d\d[-/.]\d\d[-/.]\d\d")
SET_YEAR_ORDER = "Set read.dates to year_first, day_first or month_first, or write years with four digits"
# A spreadsheet's numbers for 1908 to 2119. A year, or a marker such as 0 or 99999, is none of them.
SHEET_DAYS = (3_000, 80_000)
COMPACT_DAYS = (1800_00_00, 2199_12_31)
_SHEET_DAY_OF_1970 = 25_569
# Fixed, so that the same files give the same model in any year.
_PRESENT = 2026


class Moments:
    """Texts that may be dates, in their parts."""

    def __init__(self, text: pa.Array) -> None:
        if (compact := matches(text, _COMPACT)).any():
            spaced = pc.replace_substring_regex(text.filter(compact), _COMPACT, r"\1-\2-\3 \4:\5:\6")
            text = pc.replace_with_mask(text, compact, pc.replace_substring_regex(spaced, r":($|\D)", r"\1"))
        self._parts = pc.extract_regex(text, _MOMENT)
        self.look_like_dates: NDArray[np.bool_] = np.asarray(self._parts.is_valid())
        self._days, self._day_codes = self._distinct("day")

    def clock(self, order: DateOrder | None, dotted: DateOrder | None, first_year: int = USUAL_FIRST_YEAR) -> Floats:
        """Seconds since 1970 on the clock that is written, or NaN.

        `order` is for 01/02/2024, and `dotted` for 01.02.2024. Without its order, either is NaN too.
        """
        hour, minute, second = (
            np.asarray(pc.utf8_lpad(self._part(name), 1, "0").cast(pa.int64())) for name in ("hour", "minute", "second")
        )
        half = pc.ascii_lower(self._part("half"))
        hour = np.where(pc.equal(half, ""), hour, hour % 12 + 12 * np.asarray(pc.equal(half, "pm")))
        days = self._day_numbers(order, dotted, first_year)[self._day_codes]
        return np.asarray(days * SECONDS_PER_DAY + hour * 3600 + minute * 60 + second, dtype=np.float64)

    @property
    def are_dates(self) -> NDArray[np.bool_]:
        """Whether each has a day of the calendar, in some order."""
        orders = get_args(DateOrder)
        return np.array([any(_parse_day(day, order) for order in orders) for day in self._days])[self._day_codes]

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
        """Of the days with points, or of the others."""
        readings = {str(each): self._day_numbers(*((None, each) if dotted else (each, None))) for each in _ORDERS}
        return Evidence.of(readings, self._by_day(counts))

    def years(self, counts: NDArray[np.int64], given: DateOrder | None = None) -> Counter[int]:
        """How many rows have each year, as it is written: 55 or 1955."""
        years = Counter[int]()
        orders = (given, *_ORDERS) if given else _ORDERS
        for text, count in zip(self._days, self._by_day(counts).tolist(), strict=True):
            if day := next(filter(None, (_parse_day(text, order) for order in orders)), None):
                years[day[0].year % 100 if day[1] else day[0].year] += count
        return years

    def _by_day(self, counts: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.bincount(self._day_codes, counts, len(self._days)).astype(np.int64)

    def _day_numbers(
        self, order: DateOrder | None, dotted: DateOrder | None, first_year: int = USUAL_FIRST_YEAR
    ) -> Floats:
        return np.array(
            [_day_number(day, dotted if "." in day else order, first_year) for day in self._days], dtype=np.float64
        )

    def _part(self, name: str) -> pa.Array:
        return pc.struct_field(self._parts, name).fill_null("")

    def _distinct(self, name: str) -> tuple[list[str], NDArray[np.int32]]:
        encoded = pc.dictionary_encode(self._part(name))
        return encoded.dictionary.to_pylist(), np.asarray(encoded.indices)


def on_clock_of(zone: str, instants: Floats) -> Floats:
    """From seconds since 1970 in UTC to those on that zone's clock."""
    aware = pa.array(instants.astype(np.int64), pa.timestamp("s", zone))
    return np.asarray(pc.local_timestamp(aware).cast(pa.int64()), dtype=np.float64)


def zone_named(offset: float) -> str:
    hours, minutes = divmod(int(abs(offset)) // 60, 60)
    return f"{'-' if offset < 0 else '+'}{hours:02}:{minutes:02}" if offset else "UTC"


def numbered_days(numbers: Floats) -> Floats:
    """Seconds since 1970 for a spreadsheet's day numbers and for those such as 20240131, and NaN for any other."""
    is_day = (numbers >= SHEET_DAYS[0]) & (numbers <= SHEET_DAYS[1])
    seconds = np.round((np.where(is_day, numbers, np.nan) - _SHEET_DAY_OF_1970) * SECONDS_PER_DAY)
    if (compact := (numbers >= COMPACT_DAYS[0]) & (numbers <= COMPACT_DAYS[1]) & (numbers == np.floor(numbers))).any():
        days = [f"{each:08.0f}T0000" for each in numbers[compact].tolist()]
        seconds[compact] = Moments(pa.array(days)).clock(None, None)
    return np.asarray(seconds)


def counted_from_1970(numbers: Floats, earliest: float, latest: float) -> Floats:
    """Seconds, for each count of seconds or of a finer unit that lies between these in just one unit. Else NaN."""
    readings = np.floor(numbers / np.array([[1], [1e3], [1e6], [1e9]]))
    fits = (readings >= earliest) & (readings <= latest)
    # 2024013114 may be a day and an hour.
    hours = np.where((numbers > 1e9) & (np.nan_to_num(numbers) % 100 < 24), np.floor(numbers / 100), np.nan)
    is_clear = (fits.sum(axis=0) == 1) & np.isnan(numbered_days(hours))
    return np.where(is_clear, readings.sum(axis=0, where=fits), np.nan)


def end_with_years(days: Collection[str]) -> bool:
    """Whether `three_pairs` vary more in front, as days do."""
    return len({day[:2] for day in days}) > len({day[-2:] for day in days})


def may_start_with_years(days: Collection[str]) -> bool:
    """Whether a column's `three_pairs` all read with the year first, and look no less like dates that way."""
    if not days or not all(_parse_day(day, "year_first") for day in days):
        return False
    firsts = {int(day[:2]) for day in days}
    lasts = {int(day[-2:]) for day in days}
    return len(firsts) < len(lasts) or (max(firsts) <= _PRESENT % 100 + 1 and all("-" in day for day in days))


def first_year_for(years: Mapping[int, int]) -> int:
    """The start of the hundred years in which a year of two digits falls, from the rows of each year in a column."""
    full = sorted(year for year in years if year >= 100)
    rows = np.cumsum([years[year] for year in full])
    middle = full[np.searchsorted(rows, rows[-1] / 2)] if full else 0
    if short := sorted(year for year in years if year < 100):
        # They lie as close together as they can, so they start after the widest gap.
        gaps = {year: (year - before - 1) % 100 for before, year in zip(short[-1:] + short, short, strict=False)}
        first = max(gaps, key=lambda year: (gaps[year], -((year - _PRESENT - 1) % 100)))
        length = 99 - gaps[first]
        # The latest century that leaves their middle near that of the full years, or not far in the future.
        first += ((middle + 50 if full else _PRESENT + 10) - first - length // 2) // 100 * 100
        last = first + length
    elif near := [year for year in full if abs(year - middle) < 50 or full[-1] - full[0] < 100]:
        first = near[0]
        last = near[-1]
    else:
        return USUAL_FIRST_YEAR
    # Rounded, so that a little more data leaves it where it is.
    return min(max(round((first + last) / 50) * 25 - 50, last - 99), first)


def _offset(zone: str) -> float:
    if not (signed := zone.lower().lstrip("zutcgm").replace(":", "")):
        return 0 if zone else np.nan
    hours, minutes = (signed[1:], "0") if len(signed) <= 3 else (signed[1:-2], signed[-2:])
    return (int(hours) * 3600 + int(minutes) * 60) * (-1 if signed[0] == "-" else 1)


@lru_cache(maxsize=1 << 17)
def _day_number(text: str, order: DateOrder | None, first_year: int) -> float:
    if order is None or (order == "year_first" and not _THREE_PAIRS.fullmatch(text)):
        readings = {number for each in _ORDERS if not np.isnan(number := _day_number(text, each, first_year))}
        return readings.pop() if len(readings) == 1 else np.nan
    if parsed := _parse_day(text, order):
        day, is_short = parsed
        with suppress(ValueError):
            year = first_year + (day.year - first_year) % 100 if is_short else day.year
            return (day.replace(year=year) - date(1970, 1, 1)).days
    return np.nan


@lru_cache(maxsize=1 << 17)
def _parse_day(text: str, order: DateOrder) -> tuple[date, bool] | None:
    """The day, and whether its year has two digits."""
    if not (words := re.findall(r"\d+|[^\W\d年月日]+", text.lower())):
        return None
    if (len(words[0]) == 4 and words[0].isdecimal()) or (order == "year_first" and _THREE_PAIRS.fullmatch(text)):
        year, month, day = words
    elif words[0].isalpha() or (order == "month_first" and words[1].isdecimal()):
        month, day, year = words
    else:
        day, month, year = words
    with suppress(ValueError):
        is_short = len(year) == 2
        return date(int(year) + 2000 * is_short, int(_MONTH_NUMBERS.get(month, month)), int(day)), is_short
    return None
