"""The Arrow type that holds all values of a result's column. No single row or block decides it."""

import json
import re
from collections.abc import Sequence
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

import pyarrow as pa

from shardfit.data.values.rows import MIXED

_TYPES = {
    bool: pa.bool_(),
    int: pa.int64(),
    float: pa.float64(),
    str: pa.string(),
    date: pa.date32(),
    datetime: pa.timestamp("us"),
    time: pa.time64("us"),
    timedelta: pa.duration("us"),
}
_AS_THEY_ARE = {type(None), bool, int, float, str, date, timedelta}
_DECIMALS = {38: pa.decimal128, 76: pa.decimal256}
_SPARSEST_SERIAL = 100
_LARGEST_EXACT_FLOAT = 2**53
_LARGEST_INT64 = 2**63 - 1
_ISO_DAY = re.compile(r"\d{4}-\d\d-\d\d|$")


class ColumnType:
    """Finds the type of one column from all its values, and then converts them."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._kinds: set[type] = set()
        self.nulls = 0
        # The most digits of any decimal, before and after its point.
        self._whole_digits = 0
        self._scale = 0
        # The lowest and the highest.
        self._integers: list[int] = []
        self._has_zones = False
        self._has_infinity = False
        # Of the texts: whether any does not start like 2024-01-31, and whether any is not empty.
        self._has_words = False
        self._has_text = False

    def add(self, values: Sequence[Any]) -> Sequence[Any]:
        """Note the types and ranges of a block of values, and return the values in the form that `converted` takes."""
        kinds = set(map(type, values))
        if not kinds <= _AS_THEY_ARE:
            values = list(map(_plain, values))
            kinds = set(map(type, values))
        self._kinds |= kinds - {type(None)}
        own: dict[type, list[Any]] = {
            kind: [each for each in values if type(each) is kind] for kind in kinds & {int, str, datetime, Decimal}
        }
        self.nulls += values.count(None)
        if integers := own.get(int):
            integers += self._integers
            self._integers = [min(integers), max(integers)]
        self._has_zones |= any(each.tzinfo for each in own.get(datetime, ()))
        self._has_words = self._has_words or not all(map(_ISO_DAY.match, own.get(str, ())))
        self._has_text |= any(own.get(str, ()))
        for number in own.get(Decimal, ()):
            self._add_decimal(number)
        return values

    @property
    def holds_integers(self) -> bool:
        return self._kinds == {int}

    def may_be_serial(self, rows: int) -> bool:
        """Tell whether the values may number the rows. A narrower range has repeats, and a far wider one is random."""
        if not self.holds_integers:
            return False
        lowest, highest = self._integers
        return rows <= highest - lowest + 1 <= _SPARSEST_SERIAL * rows

    @property
    def holds_dates(self) -> bool:
        """Whether the values are dates, or texts that all look like dates, as SQLite keeps them."""
        return bool(self._kinds & {date, datetime}) or (self._has_text and not self._has_words)

    @property
    def arrow(self) -> pa.DataType:
        """The Arrow type that holds all values so far.

        Values that no one type holds exactly become text, or MIXED if some are floats. That is text with a flag on the
        cells that were stored as floats.
        """
        if self._kinds == {Decimal}:
            return self._decimal_type()
        if self._has_zones:
            return pa.timestamp("us", "UTC")
        largest = max(map(abs, self._integers), default=0)
        if self._kinds == {int, float} and largest <= _LARGEST_EXACT_FLOAT:
            return pa.float64()
        # The integers of JSON have no bound.
        if len(self._kinds) == 1 and largest <= _LARGEST_INT64:
            return _TYPES[next(iter(self._kinds))]
        return MIXED if float in self._kinds else pa.string()

    def converted(self, values: Sequence[Any]) -> pa.Array:
        """Convert a block of values to the Arrow type that holds all of the column's values."""
        kind = self.arrow
        if kind == MIXED:
            # A stored 1.234 must not be read by the notation of the texts beside it.
            units = pa.array(["" if type(each) is float else None for each in values], pa.string())
            return pa.StructArray.from_arrays([_texts(values), units], fields=list(MIXED))
        if kind == pa.float64() and Decimal in self._kinds:
            values = [None if each is None else float(each) for each in values]
        return _texts(values) if kind == pa.string() else pa.array(values, kind)

    def _decimal_type(self) -> pa.DataType:
        """Choose the narrowest decimal type that holds every value, or else floats."""
        for digits, decimal in _DECIMALS.items():
            if self._whole_digits + self._scale <= digits and not self._has_infinity:
                return decimal(digits, self._scale)
        return pa.float64()

    def _add_decimal(self, number: Decimal) -> None:
        """Update the most digits seen before and after the point, or note that the number is infinite."""
        exponent = number.as_tuple().exponent
        if isinstance(exponent, int):
            self._scale = max(self._scale, -exponent)
            self._whole_digits = max(self._whole_digits, number.adjusted() + 1)
        else:
            self._has_infinity = True


def _plain(value: Any) -> Any:
    """Make text of a value that has no type in a table: arrays and JSON as JSON, bytes as PostgreSQL writes them."""
    match value:
        case datetime():
            return value.astimezone(UTC) if value.tzinfo else value
        case Decimal():
            return None if value.is_nan() else value
        case time(tzinfo=None):
            return value
        case list() | tuple() | dict():
            return json.dumps(value, ensure_ascii=False, default=str)
        case bytes():
            return f"\\x{value.hex()}"
    return value if type(value) in _AS_THEY_ARE else str(value)


def _texts(values: Sequence[Any]) -> pa.Array:
    """Make a column of text from any values, with null for None."""
    return pa.array([None if each is None else str(each) for each in values], pa.string())
