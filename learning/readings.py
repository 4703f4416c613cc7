"""The columns that a model takes as numbers, though a file may hold words or dates in them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shardfit.configs.reading import DateOrder
from shardfit.learning.records import Record

SECONDS_PER_DAY = 86_400
DATE_PARTS = {
    "days": "the days since 1970-01-01, with the time of day as a fraction",
    "month": "1 to 12",
    "day": "the day of the month, from 1",
    "weekday": "0 for Monday to 6 for Sunday",
    "hour": "the hours since midnight, with a fraction",
}


class DateColumn(Record):
    """A column of dates, which becomes a column of numbers for each part. `order` is what training's files showed."""

    name: str
    order: DateOrder | None = None

    @property
    def parts(self) -> list[str]:
        return [f"{self.name} ({part})" for part in DATE_PARTS]

    def split(self, seconds: NDArray[np.float64]) -> dict[str, NDArray[np.float64]]:
        whole, within = np.divmod(np.nan_to_num(seconds).astype(np.int64), SECONDS_PER_DAY)
        days = whole.astype("datetime64[D]")
        months = days.astype("datetime64[M]")
        values = (
            seconds / SECONDS_PER_DAY,
            months.astype(np.int64) % 12 + 1,
            (days - months).astype(np.int64) + 1,
            (whole + 3) % 7,
            within / 3600,
        )
        return {name: np.where(np.isnan(seconds), np.nan, each) for name, each in zip(self.parts, values, strict=True)}


class Readings(Record):
    """`booleans` are 0 for false and 1 for true."""

    booleans: tuple[str, ...] = ()
    dates: tuple[DateColumn, ...] = ()

    def sources(self, numbers: Sequence[str]) -> list[str]:
        """The columns of a file from which these columns of numbers are made."""
        dates = {part: column.name for column in self.dates for part in column.parts}
        return list(dict.fromkeys(dates.get(name, name) for name in numbers))
