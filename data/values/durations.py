"""Lengths of time as people and programs write them. A time of day is the time since midnight."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardfit.data.values.number_forms import Floats, matches
from shardfit.learning.inputs.readings import SECONDS_PER_DAY

SHORT_CLOCK = r"^\d+:\d\d$"

_DAYS_PER_YEAR = 365.25
# By unit, its seconds and the words for it. A single letter must be small, as 3D and 5S are names.
# There is none for years and weeks, beside which m would be months.
_UNITS = {
    "years": (_DAYS_PER_YEAR * SECONDS_PER_DAY, "(?i:years?|yrs?)"),
    "months": (_DAYS_PER_YEAR * SECONDS_PER_DAY / 12, "(?i:months?|mons?|mos?)"),
    "weeks": (7 * SECONDS_PER_DAY, "(?i:weeks?|wks?)"),
    "days": (SECONDS_PER_DAY, "(?i:days?)|d"),
    "hours": (3600, "(?i:hours?|hrs?)|h"),
    "minutes": (60, "(?i:minutes?|mins?)|m"),
    "seconds": (1, "(?i:seconds?|secs?)|s"),
    "milliseconds": (1e-3, "(?i:milliseconds?|msecs?)|ms"),
}
_EXACT_UNIT = "|".join(_UNITS[name][1] for name in ("weeks", "days", "hours", "minutes", "seconds"))
_SECONDS = r"(?:\.\d+)?"
_HALF = r"\p{Zs}?(?P<half>[ap]m)?$"
# Three digits after a sign may be thousands, unless they are the usual fraction of a second.
_COUNT = r"\d{1,9}(?:[.,](?:\d\d?|\d{4,}))?|0[.,]\d+"


def _in_words(unit: str) -> str:
    """Build the pattern for an optional count of one unit, such as 5 min."""
    count = rf"{_COUNT}|\d+\.\d+" if unit == "seconds" else _COUNT
    return rf"(?:(?P<{unit}>{count})[ \xa0]*(?:{_UNITS[unit][1]})\.?,?[ \xa0]*(?:and )?)?"


_FORMS = (
    # 14:05, 2:05:30 PM, 26:00:00, and Python's and pandas' -1 days +23:59:00.
    r"(?i)^(?:(?P<days>-?\d{1,9}) days?,? \+?|(?P<minus>-))?(?P<hours>\d{1,9}):(?P<minutes>[0-5]\d)"
    rf"(?::(?P<seconds>[0-5]\d{_SECONDS}))?{_HALF}",
    # 18.00.00. With two parts it is a number.
    rf"(?i)^(?P<hours>[01]?\d|2[0-3])\.(?P<minutes>[0-5]\d)\.(?P<seconds>[0-5]\d(?:[.,]\d+)?){_HALF}",
    # ISO 8601. With no T, such as P3D, it could be a code.
    r"^(?P<minus>-)?P(?:(?P<days>-?\d{1,9})D)?T(?:(?P<hours>\d{1,9})H)?(?:(?P<minutes>\d{1,9})M)?"
    rf"(?:(?P<seconds>-?\d+{_SECONDS}(?:e[+-]?\d+)?)S)?$",
    # 1 hr 5 min, 2h30m, and 1 year, 2 months and 3 days.
    rf"^(?P<minus>-)?{''.join(map(_in_words, _UNITS))}$",
)
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def parse_durations(text: pa.Array) -> Floats:
    """Return each text's seconds, to the microsecond, or NaN if it is no duration."""
    seconds = np.full(len(text), np.nan)
    unread = matches(text, r"\d")
    for form in _FORMS:
        if not unread.any():
            break
        fits = unread & matches(text, form)
        if fits.any():
            seconds[fits] = _seconds_in_form(text.filter(fits), form)
            unread &= ~fits
    return np.round(seconds, 6)


def _seconds_in_form(text: pa.Array, form: str) -> Floats:
    """Add up the seconds of texts that all match one of `_FORMS`."""
    found = pc.extract_regex(text, form)
    parts = {field.name: pc.struct_field(found, field.name) for field in found.type}
    counts = {name: _as_counts(parts[name]) for name in _UNITS if name in parts}
    if "half" in parts:
        counts["hours"] = hours_of_the_day(counts["hours"], parts["half"])
    seconds = np.asarray(sum(count * _UNITS[name][0] for name, count in counts.items()))
    if "minus" in parts:
        return np.where(pc.equal(parts["minus"], "-"), -seconds, seconds)
    return seconds


def hours_of_the_day(hours: NDArray[Any], halves: pa.Array) -> NDArray[Any]:
    """Convert the hours whose half is AM or PM to the 24-hour clock."""
    lowered = pc.ascii_lower(halves)
    starts = np.where(pc.equal(lowered, "pm"), 12, 0)
    return np.where(pc.equal(lowered, ""), hours, hours % 12 + starts)


def is_exact_unit(word: str) -> bool:
    """Say whether a word can mean only one length of time. A letter may be another unit, and months vary."""
    return len(word) > 1 and bool(re.fullmatch(rf"(?:{_EXACT_UNIT})\.?", word))


def _as_counts(text: pa.Array) -> Floats:
    """Parse counts with either decimal mark. An empty one is 0."""
    return np.asarray(pc.utf8_lpad(pc.replace_substring(text, ",", "."), 1, "0").cast(pa.float64()))


def written_durations(column: pa.Array) -> pa.Array:
    """Write typed durations as ISO 8601 text, which is the same in whatever unit they are stored."""
    counts = column.cast(pa.int64()).cast(pa.float64(), safe=False)
    seconds = pa.array(np.round(np.asarray(counts) / _PER_SECOND[column.type.unit], 6), from_pandas=True)
    return pc.binary_join_element_wise("PT", seconds.cast(pa.string()), "S", "")
