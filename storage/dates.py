"""Dates and times as people write them."""

from contextlib import suppress
from datetime import date, datetime
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardfit.configs.reading import DateOrder
from shardfit.learning.readings import SECONDS_PER_DAY

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAYS = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?",
    r"\d\d?[-/]\d\d?[-/](?:\d{4}|\d\d)",
    # With a year of two digits, 1.2.10 could be a version.
    r"\d\d?\.\d\d?\.\d{4}|\d\d\.\d\d\.\d\d",
    rf"\d\d?[- ]{_MONTH}[-, ]+(?:\d{{4}}|\d\d)",
    rf"{_MONTH} \d\d?,? \d{{4}}",
)
_TIME = r"(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d)(?:[.,]\d+)?)?\p{Zs}?(?P<half>[ap]m)?"
_ZONE = r" ?(?:z|utc|gmt|[+-]\d\d(?::?\d\d)?)?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_MOMENT = rf"(?i)^{_WEEKDAY}(?P<day>{'|'.join(_DAYS)})(?:(?:t|,? +){_TIME}{_ZONE})?$"

_CLEAR: tuple[str, ...] = ("%Y-%m-%d", "%Y.%m.%d", "%d.%m.%Y", "%d.%m.%y")
_CLEAR += tuple(form.replace("%b", month) for form in ("%d-%b-%Y", "%d-%b-%y", "%b-%d-%Y") for month in ("%b", "%B"))
_ORDERED: dict[DateOrder, tuple[str, ...]] = {
    "day_first": ("%d-%m-%Y", "%d-%m-%y"),
    "month_first": ("%m-%d-%Y", "%m-%d-%y"),
}


def look_like_dates(text: pa.Array) -> NDArray[np.bool_]:
    return np.asarray(pc.match_substring_regex(text, _MOMENT).fill_null(False))


def parse_dates(text: pa.Array, order: DateOrder | None) -> NDArray[np.float64]:
    """Seconds since 1970 on the clock that is written, or NaN. With no order, 01/02/2024 is NaN too."""
    parts = pc.extract_regex(text, _MOMENT)
    days = pc.dictionary_encode(pc.struct_field(parts, "day").fill_null(""))
    numbers = np.array([_day_number(day, order) for day in days.dictionary.to_pylist()])[np.asarray(days.indices)]
    hour, minute, second = (
        np.asarray(pc.utf8_lpad(pc.struct_field(parts, name).fill_null(""), 1, "0").cast(pa.int64()))
        for name in ("hour", "minute", "second")
    )
    half = np.asarray(pc.ascii_lower(pc.struct_field(parts, "half").fill_null("")))
    hour = np.where(half == "", hour, hour % 12 + 12 * (half == "pm"))
    return np.asarray(numbers * SECONDS_PER_DAY + hour * 3600 + minute * 60 + second, dtype=np.float64)


def orders_shown(text: pa.Array) -> set[DateOrder]:
    """The orders under which alone some value is a date."""
    days = pc.struct_field(pc.extract_regex(text, _MOMENT), "day").drop_null().unique().to_pylist()
    fitting = ([order for order in _ORDERED if not np.isnan(_day_number(day, order))] for day in days)
    return {orders[0] for orders in fitting if len(orders) == 1}


@lru_cache(maxsize=1 << 17)
def _day_number(text: str, order: DateOrder | None) -> float:
    if order is None:
        readings = {number for each in _ORDERED if not np.isnan(number := _day_number(text, each))}
        return readings.pop() if len(readings) == 1 else np.nan
    words = text.lower().replace("/", " ").replace(",", " ").replace("-", " ").split()
    dashed = "-".join("sep" if word.rstrip(".") == "sept" else word.rstrip(".") for word in words)
    for form in (*_CLEAR, *_ORDERED[order]):
        with suppress(ValueError):
            return (datetime.strptime(dashed, form).date() - date(1970, 1, 1)).days
    return np.nan
