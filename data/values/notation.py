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
# A notation is plain if so many distinct values show it, in such a share of the rows that could.
_FEW_VALUES = 2
_SHARE_WITH_FEW_VALUES = 1 / 3
# Of numbers rounded to three places, only a tenth show their mark.
_MANY_VALUES = 10
_SHARE_WITH_MANY_VALUES = 0.05
_MOST_TYPING_ERRORS = 2


class Shown(IntEnum):
    """What one value shows of two notations: nothing, that only one can read it, or that they read it differently."""

    NOTHING = 0
    FIRST = 1
    SECOND = 2
    DOUBT = 3

    @classmethod
    def by(cls, first: NDArray[np.float64], second: NDArray[np.float64]) -> NDArray[np.int8]:
        """Classify each value by its readings in the two notations, which are NaN where it has none.

        It is FIRST or SECOND if only that notation can read it, DOUBT if they read it differently, and else NOTHING.
        """
        shown = np.full(len(first), cls.NOTHING, np.int8)
        shown[np.isnan(second) & ~np.isnan(first)] = cls.FIRST
        shown[np.isnan(first) & ~np.isnan(second)] = cls.SECOND
        shown[(first < second) | (second < first)] = cls.DOUBT
        return shown


@dataclass
class Evidence:
    """What a column's values show of their notation. `rows` counts those that can be read in only one, by notation."""

    rows: Counter[str] = field(default_factory=Counter)
    distinct: int = 0
    # The rows that have two readings.
    in_doubt: int = 0

    @classmethod
    def of(cls, readings: Mapping[str, NDArray[np.float64]], counts: NDArray[np.int64]) -> Self:
        """Count what a column's values show of two notations, such as day first and month first.

        `readings` has each notation's reading of the distinct values, and `counts` the rows of each value. Counted are
        the rows that only one notation can read, the distinct values among those, and the rows with two readings.
        """
        shown = Shown.by(*readings.values())
        alone = dict(zip(readings, (shown == Shown.FIRST, shown == Shown.SECOND), strict=True))
        rows = Counter({name: int(counts[where].sum()) for name, where in alone.items() if where.any()})
        distinct = sum(int(where.sum()) for where in alone.values())
        in_doubt = int(counts[shown == Shown.DOUBT].sum())
        return cls(rows, distinct, in_doubt)

    def __add__(self, other: "Evidence") -> "Evidence":
        """Add up the evidence of two blocks or columns."""
        return Evidence(self.rows + other.rows, self.distinct + other.distinct, self.in_doubt + other.in_doubt)

    @property
    def choice(self) -> str | None:
        """The notation that most rows show, if any does."""
        return max(self.rows, key=self.rows.__getitem__, default=None)

    @property
    def share(self) -> float:
        """The share of rows that show a notation, among those to which it matters."""
        return self.rows.total() / max(self.rows.total() + self.in_doubt, 1)

    @property
    def is_plain(self) -> bool:
        """Whether too many values show a notation for them to be typing errors."""
        if self.distinct >= _MANY_VALUES:
            return self.share >= _SHARE_WITH_MANY_VALUES
        return self.distinct >= _FEW_VALUES and self.share >= _SHARE_WITH_FEW_VALUES

    @property
    def is_mixed(self) -> bool:
        """Whether both notations are in use, each in more rows than typing errors account for."""
        return len(self.rows) > 1 and min(self.rows.values()) > _MOST_TYPING_ERRORS

    def order_against(self, known: DateOrder | None) -> DateOrder | None:
        """Choose the order of day and month: the one that the values show, or else the `known` one from training.

        Return None if some dates contradict `known`, but too few to overrule it.
        """
        if self.choice in (None, known):
            return known
        if self.is_plain or known is None:
            return cast(DateOrder, self.choice)
        return None


class _NewMark(NamedTuple):
    """A decimal mark that a file shows where the model expects another. It `is_plain` if many values show it."""

    mark: Mark | None
    is_plain: bool


class DecimalMarks(NamedTuple):
    """A column's decimal mark, and the mark by which to read 1.234 and 1,234, for each sign that is settled.

    With no decimal mark, each number that has one reading shows its own.
    """

    decimal: Mark | None
    settled: Mapping[Mark, Mark]

    @classmethod
    def throughout(cls, mark: Mark) -> Self:
        """Read every number by this decimal mark."""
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
        """Add the notations that a model learnt, and drop the evidence of `categories`, which hold no numbers."""
        marks = {name: each for name, each in self.marks.items() if name not in categories}
        return replace(self, marks=marks, knows=readings)

    def marks_shown(self, name: str) -> Evidence | None:
        """Return what a column's values show of its decimal mark, or None if each row is read on its own."""
        return None if self.is_by_row else self.marks.get(name)

    def verdict(self, given: DateOrder | None) -> Hashable:
        """Return a key that is equal for rows which are read in the same way.

        It holds any decimal mark that differs from the model's, the one mark that the file shows, the order of day and
        month in each date column, and that of dates with dots. `given` is the order in read.dates.
        """
        orders = tuple(self.order_of(column) for column in self.knows.dates)
        return self._new_mark, self._sole_mark, orders, self.dotted_order(given)

    def order_of(self, column: DateColumn) -> DateOrder | None:
        """Return the order of day and month for a column's dates such as 01/02/2024, or None if it is in doubt.

        Dates such as 31/01/2024 show an order, which overrules that of training if it is plain: too frequent for typing
        errors. If this column shows none, the file's other date columns count, where they differ from training and
        agree with each other. With no evidence, the order of training stands.
        """
        shown = Evidence() if self.is_by_row else self.orders.get(column.name, Evidence())
        if shown.choice is None:
            # First days of months show no order, so the file's other dates speak for them if theirs is new.
            shown = Evidence()
            for other in self.knows.dates:
                evidence = self.orders.get(other.name, Evidence())
                if evidence.rows and evidence.choice != other.order:
                    shown += evidence
            if len(shown.rows) > 1 or (column.order is None and not shown.is_plain):
                return None
        return shown.order_against(column.order)

    def dotted_order(self, given: DateOrder | None) -> DateOrder | None:
        """Return the order for dates such as 01.02.2024. `given` is the one in read.dates.

        Without it, the file's dates with dots decide, or training does if they show no order. The result is None if
        neither tells, or if too few dates contradict the expected order to overrule it.
        """
        shown = sum((self.dotted.get(each.name, Evidence()) for each in self.knows.dates), Evidence())
        if given:
            # A setting that is meant for 01/02/2024 leaves a file of 31.01.2024 as it is.
            return "day_first" if given == "month_first" and list(shown.rows) == ["day_first"] else given
        if not shown.choice:
            return self.knows.dotted
        return shown.order_against(self.knows.dotted or "day_first")

    def marks_of(self, name: str) -> DecimalMarks:
        """Choose the decimal marks by which to read a column's numbers.

        The result has the column's mark, and for each sign, point or comma, the mark by which to read an ambiguous
        value such as 1.234. The column's own values decide if they agree with training, or are too many for typing
        errors. Otherwise training, the file's other columns and its separator do.
        """
        known = self.knows.form_of(name)
        shown = self.marks_shown(name)
        if shown and shown.choice:
            own = cast(Mark, shown.choice)
            if known.decimal in (None, own) or shown.is_plain:
                return DecimalMarks.throughout(own)
            # A few values contradict the model. They settle their own sign only if the separator backs them up.
            if own == self._separators_mark and own not in known.met:
                return DecimalMarks(own, {own: own})
            return DecimalMarks(own, {})
        settled = {sign: mark for sign in MARKS if (mark := self._settle(sign, known))}
        if self.is_by_row:
            return DecimalMarks(None, settled)
        if self._new_mark.mark:
            return DecimalMarks(self._new_mark.mark, settled)
        return DecimalMarks("," if known.decimal == "," else ".", settled)

    def _settle(self, sign: Mark, known: NumberForm) -> Mark | None:
        """Choose the decimal mark for values such as 1.234 with this `sign`, in a column that shows no mark itself.

        `other` is a mark that the file's other columns show against training, and `is_plain` if too often for typing
        errors. `usual` goes with the file's separator. `known.met` has the signs that training saw in such values.
        Return None if these leave it open or contradict each other.
        """
        other, is_plain = self._new_mark
        usual = self._separators_mark
        if known.decimal == "unsure":
            return "." if sign == usual == "." and other != "," else None
        if sign in known.met:
            if is_plain and other != known.decimal:
                return None
            # If training had three decimals too, a separator that goes with the other mark is a reason for doubt.
            if len(known.met) == len(MARKS) and sign == usual and usual != known.decimal:
                return None
            return known.decimal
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
        """The decimal mark that the file's columns plainly show, or None if they show none or both."""
        shown = sum(self.marks.values(), Evidence())
        return cast(Mark, shown.choice) if len(shown.rows) == 1 and shown.is_plain else None

    @property
    def _separators_mark(self) -> Mark | None:
        """The decimal mark that goes with the file's separator."""
        return _USUAL_MARKS.get(self.delimiter)

    @cached_property
    def _new_mark(self) -> _NewMark:
        """The decimal mark that the file's columns show where the model expects another, if they agree on one."""
        differing = [
            each for name, each in self.marks.items() if each.choice not in (None, self.knows.form_of(name).decimal)
        ]
        marks = {each.choice for each in differing}
        if len(marks) != 1:
            return _NewMark(None, is_plain=False)
        is_plain = any(each.is_plain for each in differing) or sum(differing, Evidence()).is_plain
        return _NewMark(cast(Mark, marks.pop()), is_plain)
