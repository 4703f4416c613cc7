"""What a model knows of how its columns are written: as numbers, truth values, dates or durations."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from shardfit.configs.reading import DateOrder
from shardfit.core.records import Record

Mark = Literal[".", ","]

MARKS: tuple[Mark, Mark] = (".", ",")
NO_ZONE = "none"
USUAL_FIRST_YEAR = 1969
SECONDS_PER_DAY = 86_400
# A bare number may be twice the highest percentage or twice 100%, but never over ten times the highest.
_LEEWAY = 2
_LEEWAY_OF_SMALL_PERCENTAGES = 10
# 1970-01-01 was a Thursday.
_FIRST_WEEKDAY = 3
DATE_PARTS = {
    "days": "the days since 1970-01-01, with the time of day as a fraction",
    "month": "1 to 12",
    "day": "the day of the month, from 1",
    "weekday": "0 for Monday to 6 for Sunday",
    "hour": "the hours since midnight, with a fraction",
}


class NumberForm(Record):
    """How the training files wrote a column's numbers. `decimal` is unsure if they left it open or disagreed."""

    name: str
    decimal: Mark | Literal["unsure"] | None
    # The signs that came before a last group of three digits, as in 1.234 or 1,234.
    met: tuple[Mark, ...] = ()
    # A currency, or a percent sign.
    unit: str = ""
    # A unit in words, such as kg, that followed the numbers.
    suffix: str = ""
    # The largest size among its percentages, as a fraction.
    highest_percentage: float | None = None

    @property
    def largest_fraction(self) -> float:
        """The largest number without a % sign that is accepted in a column of percentages.

        A larger one is likely a slip, as 12 for 12%. The limit is a multiple of the highest percentage in training, or
        a fixed one if that was 0. A column without percentages has no limit.
        """
        highest = self.highest_percentage
        if highest is None:
            return np.inf
        if highest == 0:
            return _LEEWAY
        return min(_LEEWAY_OF_SMALL_PERCENTAGES * highest, _LEEWAY * max(highest, 1))


@lru_cache(maxsize=1024)
def _plain_form(name: str, decimal: Mark | None) -> NumberForm:
    """Make the default number format of a column: no unit, and `decimal` as its decimal point or comma."""
    return NumberForm(name=name, decimal=decimal)


class DateColumn(Record):
    """A column of dates, which becomes a column of numbers for each part. The fields are what training showed."""

    name: str
    order: DateOrder | None = None
    # A year of two digits is the first from this one on that ends in them.
    first_year: int = USUAL_FIRST_YEAR
    # On whose clock the parts are read, or NO_ZONE if training named none. Unset, it is any clock that is written.
    zone: str | None = None
    # Whether it had dates of three pairs of digits, such as 31-01-24, whose year could be at either end.
    met_three_pairs: bool = False

    @property
    def had_short_years_last(self) -> bool:
        """Whether training read dates such as 31-01-24 with the year last, so that new ones likely have it there.

        That is so if it met dates of three pairs of digits, and had an `order` of day and month to read them by.
        """
        return self.order is not None and self.met_three_pairs

    @property
    def parts(self) -> list[str]:
        """The names of the columns of numbers that it becomes."""
        return [f"{self.name} ({part})" for part in DATE_PARTS]

    @property
    def parts_of_the_period(self) -> list[str]:
        """The parts by which a model can tell one period of the history from the others."""
        return [f"{self.name} (days)", f"{self.name} (month)"]

    @property
    def day_of_month(self) -> str:
        """The name of the column of numbers that holds the day of the month."""
        return f"{self.name} (day)"

    def split(self, seconds: NDArray[np.float64]) -> dict[str, NDArray[np.float64]]:
        """Turn seconds since 1970 into a column for each of the `parts`."""
        whole, within = np.divmod(np.nan_to_num(seconds).astype(np.int64), SECONDS_PER_DAY)
        days = whole.astype("datetime64[D]")
        months = days.astype("datetime64[M]")
        values = (
            seconds / SECONDS_PER_DAY,
            months.astype(np.int64) % 12 + 1,
            (days - months).astype(np.int64) + 1,
            (whole + _FIRST_WEEKDAY) % 7,
            within / 3600,
        )
        return {name: np.where(np.isnan(seconds), np.nan, each) for name, each in zip(self.parts, values, strict=True)}


class Readings(Record):
    """How a table's columns are read.

    `booleans` are 0 for false and 1 for true. `durations` are in seconds, and a time of day counts from midnight.
    """

    booleans: tuple[str, ...] = ()
    dates: tuple[DateColumn, ...] = ()
    # The order of dates such as 01.02.2024. Unset, training left it open.
    dotted: DateOrder | None = "day_first"
    durations: tuple[str, ...] = ()
    # The decimal mark of the columns that have no entry in `forms`. Unset, each file must show it.
    decimal: Mark | None = None
    forms: tuple[NumberForm, ...] = ()

    def form_of(self, name: str) -> NumberForm:
        """Return how the numbers of the column `name` are written."""
        return self.forms_by_name.get(name) or _plain_form(name, self.decimal)

    @cached_property
    def forms_by_name(self) -> dict[str, NumberForm]:
        return {form.name: form for form in self.forms}

    def sources(self, numbers: Sequence[str]) -> list[str]:
        """Name the columns of a file from which these columns of numbers are made."""
        dates = {part: column.name for column in self.dates for part in column.parts}
        return list(dict.fromkeys(dates.get(name, name) for name in numbers))
