"""How far a column has moved from its training values, and whether chance could explain that."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardfit.learning.profiles.profiles import (
    Distribution,
    RowOrder,
)
from shardfit.promotion.limits import COMPARED_QUANTILES, FEWEST_ROWS, RARE_CHANCE, TRENDING

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Fault:
    """`column` is its name among converted columns, and `text` a sentence that starts in lower case."""

    column: str
    text: str


@dataclass(frozen=True)
class Column:
    """A column in training, and its `values` now. If it is `rewritten`, they are of the very same rows."""

    name: str
    title: str
    before: Distribution
    values: pa.ChunkedArray
    is_date: bool = False
    is_rewritten: bool = False
    # Of a text, whether these are its LENGTH or its WORDS.
    aspect: str | None = None

    @cached_property
    def now(self) -> Distribution:
        return Distribution.of(self.values)

    @cached_property
    def numbers(self) -> Floats:
        """Those that are there, sorted. It is empty for categories, and where training had none."""
        values = self.values.to_numpy() if self.before.quantiles else np.empty(0)
        return np.sort(values[~np.isnan(values)])

    @property
    def order(self) -> RowOrder:
        known = self.before.order or RowOrder(repeats=1.0, trend=1.0)
        return RowOrder(counts_rows=known.counts_rows) if self.is_rewritten and not self.is_date else known

    @property
    def trends(self) -> bool:
        return max(self.order.trend, self.order.repeats) > TRENDING

    @property
    def extremes(self) -> tuple[float, ...]:
        return self.before.extremes or (self.before.quantiles[0], self.before.quantiles[-1])

    @cached_property
    def shift(self) -> float:
        """The distance from training, less what chance gives so few rows."""
        return self.now.shift_from(self.before) - self.noise

    @property
    def noise(self) -> float:
        return math.sqrt(RARE_CHANCE / 2 / len(self.values)) / 2

    @cached_property
    def factor(self) -> float:
        return scale_factor(np.array(self.before.quantiles), self.numbers)

    @property
    def medians(self) -> str:
        """Without the zeros, which no change of unit moves."""
        before, now = (each[each != 0] for each in (np.array(self.before.quantiles), self.numbers))
        before, now = (np.median(each) if len(each) else 0 for each in (before, now))
        return f"a typical value was {before:,.4g} and is now {now:,.4g}"

    def fault(self, text: str) -> Fault:
        return Fault(self.name, f"{self.title} {text}.")


def scale_factor(before: Floats, now: Floats) -> float:
    """The least factor by which small, middling and large values have all grown or shrunk. It is 1 if they differ."""
    before = np.abs(before[before != 0])
    now = np.abs(now[now != 0])
    if len(before) < 3 or len(now) < FEWEST_ROWS:
        return 1.0
    factors = np.quantile(now, COMPARED_QUANTILES) / np.quantile(before, COMPARED_QUANTILES)
    # So few rows could be off by this much by chance.
    doubt = math.exp(float(np.log(before).std()) / math.sqrt(len(now)))
    return max(float(factors.min()) / doubt, 1.0) * min(float(factors.max()) * doubt, 1.0)


def is_beyond(factor: float, limit: float) -> bool:
    return not 1 / limit <= factor <= limit


def is_clear_rise(before: float, now: float, rows: float) -> bool:
    """Whether a share could hardly rise this far by chance in so many rows, by Chernoff's bound."""
    before = min(max(before, 1e-3), 1 - 1e-3)
    now = min(now, 1 - 1e-9)
    if now <= before:
        return False
    return rows * (now * math.log(now / before) + (1 - now) * math.log((1 - now) / (1 - before))) > RARE_CHANCE
