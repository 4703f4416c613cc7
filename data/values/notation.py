"""How to read a value that has two readings, such as 1.234 or 01/02/2024.

The model says how, unless the file plainly uses another notation. Where neither settles it, the value is refused.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple, Self, cast

import numpy as np
from numpy.typing import NDArray

from shardfit.configs.reading import DateOrder
from shardfit.learning.inputs.readings import MARKS, DateColumn, Mark, NumberForm, Readings

_USUAL_MARKS: dict[str | None, Mark] = {";": ",", ",": "."}
_NO_READINGS = Readings()


class Shown(IntEnum):
    """What one value shows of two notations."""

    NOTHING = 0
    FIRST = 1
    SECOND = 2
    DOUBT = 3

    @classmethod
    def by(cls, first: NDArray[np.float64], second: NDArray[np.float64]) -> NDArray[np.int8]:
        """Tell it for each value, from its reading in either notation."""
        shown = np.full(len(first), cls.NOTHING, np.int8)
        shown[np.isnan(second) & ~np.isnan(first)] = cls.FIRST
        shown[np.isnan(first) & ~np.isnan(second)] = cls.SECOND
        shown[(first < second) | (second < first)] = cls.DOUBT
        return shown


@dataclass
class Evidence:
    """What a column's values show. `rows` counts, by notation, those that have a reading in that one alone."""

    rows: Counter[str] = field(default_factory=Counter)
    distinct: int = 0
    # The rows that have two readings.
    in_doubt: int = 0

    @classmethod
    def of(cls, readings: Mapping[str, NDArray[np.float64]], counts: NDArray[np.int64]) -> Self:
        """From each notation's reading of the distinct values, and how often each value occurs."""
        shown = Shown.by(*readings.values())
        alone = dict(zip(readings, (shown == Shown.FIRST, shown == Shown.SECOND), strict=True))
        rows = Counter({name: int(counts[where].sum()) for name, where in alone.items() if where.any()})
        return cls(rows, sum(int(where.sum()) for where in alone.values()), int(counts[shown == Shown.DOUBT].sum()))

    def __add__(self, other: "Evidence") -> "Evidence":
        return Evidence(self.rows + other.rows, self.distinct + other.distinct, self.in_doubt + other.in_doubt)

    @property
    def choice(self) -> str | None:
        return max(self.rows, key=self.rows.__getitem__, default=None)

    @property
    def share(self) -> float:
        return self.rows.total() / max(self.rows.total() + self.in_doubt, 1)

    @property
    def is_plain(self) -> bool:
        """Whether it is more than a few slips. Of numbers rounded to three places, only a tenth show their mark."""
        return (self.distinct >= 2 and self.share >= 1 / 3) or (self.distinct >= 10 and self.share >= 0.05)

    @property
    def is_mixed(self) -> bool:
        """Files may differ in their notation, but one or two values that do are slips."""
        return len(self.rows) > 1 and min(self.rows.values()) > 2

    def order_against(self, known: DateOrder | None) -> DateOrder | None:
        """With no order, only the dates that have one reading are read."""
        if self.choice in (None, known):
            return known
        return cast(DateOrder, self.choice) if self.is_plain or known is None else None


class Marks(NamedTuple):
    """A column's decimal mark, and the mark by which to read 1.234 and 1,234, for each sign that is settled.

    With no decimal mark, each number that has one reading shows its own.
    """

    decimal: Mark | None
    settled: Mapping[Mark, Mark]

    @classmethod
    def throughout(cls, mark: Mark) -> Self:
        return cls(mark, dict.fromkeys(MARKS, mark))


@dataclass(frozen=True)
class Notation:
    """What the first rows of a file show, by column, and what a model `knows` from its training files."""

    marks: Mapping[str, Evidence] = field(default_factory=dict)
    orders: Mapping[str, Evidence] = field(default_factory=dict)
    dotted: Mapping[str, Evidence] = field(default_factory=dict)
    delimiter: str | None = None
    is_sheet: bool = False
    knows: Readings = _NO_READINGS
    # Whether the evidence is that of a single row, and is to serve for any row with the same `verdict`.
    is_by_row: bool = False

    def for_model(self, readings: Readings, categories: Collection[str]) -> Self:
        """Categories are no numbers, so they say nothing about how those are written."""
        marks = {name: each for name, each in self.marks.items() if name not in categories}
        return replace(self, marks=marks, knows=readings)

    def marks_shown(self, name: str) -> Evidence | None:
        """Give what a column's other values say of one that has two readings. A row alone has no others."""
        return None if self.is_by_row else self.marks.get(name)

    def verdict(self, given: DateOrder | None) -> Hashable:
        """Give all that the reading of a row alone depends on. `given` is the order in read.dates."""
        return self._departure, self._sole_mark, tuple(map(self.order_of, self.knows.dates)), self.dotted_order(given)

    def order_of(self, column: DateColumn) -> DateOrder | None:
        shown = Evidence() if self.is_by_row else self.orders.get(column.name, Evidence())
        if shown.choice is None:
            # First days of months show no order, so the file's other dates speak for them if theirs is new.
            others = ((self.orders.get(each.name, Evidence()), each.order) for each in self.knows.dates)
            shown = sum((each for each, known in others if each.choice != known and each.rows), Evidence())
            if len(shown.rows) > 1 or (column.order is None and not shown.is_plain):
                return None
        return shown.order_against(column.order)

    def dotted_order(self, given: DateOrder | None) -> DateOrder | None:
        """For dates such as 01.02.2024. `given` is the one in read.dates."""
        shown = sum((self.dotted.get(each.name, Evidence()) for each in self.knows.dates), Evidence())
        if given:
            # A setting that is meant for 01/02/2024 leaves a file of 31.01.2024 as it is.
            return "day_first" if given == "month_first" and list(shown.rows) == ["day_first"] else given
        return shown.order_against(self.knows.dotted or "day_first") if shown.choice else self.knows.dotted

    def marks_of(self, name: str) -> Marks:
        known = self.knows.form_of(name)
        shown = self.marks_shown(name)
        if shown and (own := cast(Mark | None, shown.choice)):
            if known.decimal in (None, own) or shown.is_plain:
                return Marks.throughout(own)
            return Marks(own, {own: own} if own == self._usual and own not in known.met else {})
        settled = {sign: mark for sign in MARKS if (mark := self._settle(sign, known))}
        if self.is_by_row:
            return Marks(None, settled)
        return Marks(self._departure[0] or ("," if known.decimal == "," else "."), settled)

    def _settle(self, sign: Mark, known: NumberForm) -> Mark | None:
        """The mark for a column that shows none itself, if three digits follow this sign."""
        (other, is_plain) = self._departure
        usual = self._usual
        if known.decimal == "unsure":
            return "." if sign == usual == "." and other != "," else None
        if sign in known.met:
            # If training had three decimals too, a separator that goes with the other mark is a reason for doubt.
            is_doubted = (is_plain and other != known.decimal) or (
                len(known.met) == 2 and sign == usual != known.decimal
            )
            return None if is_doubted else known.decimal
        if is_plain or (known.decimal is None and other and self.delimiter not in (None, ",")):
            return other
        if usual and usual == known.decimal and (sign == usual or not known.met):
            return usual
        # As a program writes it.
        if sign == "." and (usual == "." or "," not in (usual, known.decimal)):
            return "."
        return other or self._sole_mark

    @cached_property
    def _sole_mark(self) -> Mark | None:
        """The mark that the columns plainly show, if none shows the other."""
        shown = sum(self.marks.values(), Evidence())
        return cast(Mark, shown.choice) if len(shown.rows) == 1 and shown.is_plain else None

    @property
    def _usual(self) -> Mark | None:
        return _USUAL_MARKS.get(self.delimiter)

    @cached_property
    def _departure(self) -> tuple[Mark | None, bool]:
        """The one mark that columns show where the model expects another, and whether that is more than a slip."""
        news = [
            each for name, each in self.marks.items() if each.choice not in (None, self.knows.form_of(name).decimal)
        ]
        if len(marks := {each.choice for each in news}) != 1:
            return None, False
        return cast(Mark, marks.pop()), any(each.is_plain for each in [*news, sum(news, Evidence())])
