"""Lengths of time as people and programs write them. A time of day is the time since midnight."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardfit.data.values.number_forms import Floats, matches
from shardfit.learning.inputs.readings import SECONDS_PER_DAY

SHORT_CLOCK = r"^\d+:\d\d$"

_SECONDS = r"(?:\.\d+)?"
_FORMS = (
    # 14:05, 2:05:30 PM, 26:00:00, and Python's and pandas' -1 days +23:59:00.
    r"(?i)^(?:(?P<days>-?\d{1,9}) days?,? \+?|(?P<minus>-))?(?P<hours>\d{1,9}):(?P<minutes>[0-5]\d)"
    rf"(?::(?P<seconds>[0-5]\d{_SECONDS}))?\p{{Zs}}?(?P<half>[ap]m)?$",
    r"(?i)^(?P<days>-?\d{1,9}) days?$",
    # ISO 8601. With no T, such as P3D, it could be a code.
    r"^(?P<minus>-)?P(?:(?P<days>-?\d{1,9})D)?T(?:(?P<hours>\d{1,9})H)?(?:(?P<minutes>\d{1,9})M)?"
    rf"(?:(?P<seconds>-?\d+{_SECONDS}(?:e[+-]?\d+)?)S)?$",
)
_UNITS = {"days": SECONDS_PER_DAY, "hours": 3600, "minutes": 60, "seconds": 1}
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def parse_durations(text: pa.Array) -> Floats:
    """Seconds, to the microsecond, or NaN."""
    seconds = np.full(len(text), np.nan)
    if not (has_digits := matches(text, r"\d(:| day|[HMS]$)")).any():
        return seconds
    for form in _FORMS:
        if (fits := has_digits & matches(text, form)).any():
            found = pc.extract_regex(text.filter(fits), form)
            parts = {field.name: pc.struct_field(found, field.name) for field in found.type}
            counts = {
                name: np.asarray(pc.utf8_lpad(parts[name], 1, "0").cast(pa.float64()))
                for name in _UNITS
                if name in parts
            }
            if "half" in parts:
                half = np.asarray(pc.ascii_lower(parts["half"]))
                counts["hours"] = np.where(half == "", counts["hours"], counts["hours"] % 12 + 12 * (half == "pm"))
            sign = np.where(pc.equal(parts["minus"], "-"), -1, 1) if "minus" in parts else 1
            seconds[fits] = sign * sum(count * _UNITS[name] for name, count in counts.items())
    return np.round(seconds, 6)


def written_durations(column: pa.Array) -> pa.Array:
    """The same text for equal durations, in whatever unit they are stored."""
    counts = column.cast(pa.int64()).cast(pa.float64(), safe=False)
    seconds = pa.array(np.round(np.asarray(counts) / _PER_SECOND[column.type.unit], 6), from_pandas=True)
    return pc.binary_join_element_wise("PT", seconds.cast(pa.string()), "S", "")
