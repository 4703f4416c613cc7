"""How far a column has moved from its training values, and whether chance could explain that."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardfit.learning.profiles.profiles import Distribution, RowOrder
from shardfit.promotion.limits import COMPARED_QUANTILES, FEWEST_ROWS, NOTABLE_SHARE, RARE_CHANCE, TRENDING

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Fault:
    """What is wrong with one converted column. `text` is a sentence that starts in lower case."""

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
        """The distribution of the column's present values."""
        return Distribution.of(self.values)

    @cached_property
    def numbers(self) -> Floats:
        """The values that are not missing, sorted. Empty for categories, and where training had no numbers."""
        values = self.values.to_numpy() if self.before.quantiles else np.empty(0)
        return np.sort(values[~np.isnan(values)])

    @property
    def commonest_number(self) -> tuple[float, float, float]:
        """The commonest of the `numbers`, its share of them, and about its share in training."""
        value, share_now = commonest_of(self.numbers)
        share_before = float(np.mean(np.array(self.before.quantiles) == value))
        return value, share_now, share_before

    @property
    def order(self) -> RowOrder:
        """How alike the column's neighbouring rows were in training, which tells how far a season may move it.

        If that was not recorded, they count as fully alike. If the values are of the training rows themselves,
        rewritten, no season explains a change, so they count as shuffled, unless they are dates.
        """
        known = self.before.order or RowOrder(repeats=1.0, trend=1.0)
        if self.is_rewritten and not self.is_date:
            return RowOrder(counts_rows=known.counts_rows)
        return known

    @property
    def trends(self) -> bool:
        """Whether the column follows a season or a trend."""
        return max(self.order.trend, self.order.repeats) > TRENDING

    @property
    def extremes(self) -> tuple[float, ...]:
        """The least and the greatest value in training."""
        return self.before.extremes or (self.before.quantiles[0], self.before.quantiles[-1])

    @cached_property
    def shift(self) -> float:
        """The share of rows that would have to change to match training, less what chance gives so few rows."""
        return self.now.shift_from(self.before) - self.noise

    @property
    def noise(self) -> float:
        """The `shift_from` distance to training that sampling so few rows may give by chance alone."""
        return math.sqrt(RARE_CHANCE / 2 / len(self.values)) / 2

    @cached_property
    def factor(self) -> float:
        """The factor by which the values have clearly grown since training."""
        return scale_factor(np.array(self.before.quantiles), self.numbers)

    @property
    def medians(self) -> str:
        """A phrase with the median then and now, without the zeros, which no change of unit moves."""
        before = _median_without_zeros(np.array(self.before.quantiles))
        now = _median_without_zeros(self.numbers)
        return f"a typical value was {before:,.4g} and is now {now:,.4g}"

    def fault(self, text: str) -> Fault:
        """Make a fault whose sentence is the column's title, followed by `text`."""
        return Fault(self.name, f"{self.title} {text}.")


def commonest_of(numbers: Floats) -> tuple[float, float]:
    """Find the commonest of some numbers, and its share of them."""
    values, counts = np.unique(numbers, return_counts=True)
    return float(values[counts.argmax()]), counts.max() / len(numbers)


def _median_without_zeros(values: Floats) -> float:
    """Compute the median of the values that are not 0, or 0 if there are none."""
    if not values.any():
        return 0
    return float(np.median(values[values != 0]))


def scale_factor(before: Floats, now: Floats) -> float:
    """Estimate the factor by which values have grown or shrunk from `before` to `now`, as with a change of unit.

    It is the cautious one of the factors of small, middling and large values, less what chance may give. It is 1 unless
    they all point the same way.
    """
    before = np.abs(before[before != 0])
    now = np.abs(now[now != 0])
    if len(before) < 3 or len(now) < FEWEST_ROWS:
        return 1.0
    factors = np.quantile(now, COMPARED_QUANTILES) / np.quantile(before, COMPARED_QUANTILES)
    # So few rows could be off by this much by chance.
    doubt = math.exp(float(np.log(before).std()) / math.sqrt(len(now)))
    growth = max(float(factors.min()) / doubt, 1.0)
    shrinkage = min(float(factors.max()) * doubt, 1.0)
    # At least one of the two is 1.
    return growth * shrinkage


def is_beyond(factor: float, limit: float) -> bool:
    """Whether a factor is above `limit`, or below its inverse."""
    return not 1 / limit <= factor <= limit


def has_become_common(before: float, now: float, rows: int) -> bool:
    """Whether a value that was rare, by its share `before`, now fills a notable share of so many rows."""
    return before < NOTABLE_SHARE <= now and is_clear_rise(before, now, rows)


def is_clear_rise(before: float, now: float, rows: float) -> bool:
    """Whether a share could hardly rise this far by chance in so many rows, by Chernoff's bound."""
    # Shares of exactly 0 or 1 have no logarithm below.
    before = min(max(before, 1e-3), 1 - 1e-3)
    now = min(now, 1 - 1e-9)
    if now <= before:
        return False
    divergence = now * math.log(now / before) + (1 - now) * math.log((1 - now) / (1 - before))
    return rows * divergence > RARE_CHANCE
