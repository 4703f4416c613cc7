"""Learn scaling, bins and vocabularies from a stream of training rows, in bounded memory."""

from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardfit.configs.schema import ModelConfig
from shardfit.learning.inputs.levels import LevelCounts
from shardfit.learning.inputs.number_matrix import number_matrix
from shardfit.learning.inputs.table_features import CategoryColumn, Features, NumberColumn

Floats = NDArray[np.float64]

_DEFAULT_BINS = 32
_DEFAULT_BINS_IN_ALL = 512
# An ensemble looks its bins up, so more of them cost it little.
_ENSEMBLE_BINS = 128
_ENSEMBLE_BINS_IN_ALL = 4096
_ENSEMBLE_SAMPLE_ROWS = 50_000
_SAMPLE_CELLS = 2_000_000
_FEWEST_SAMPLE_ROWS = 2_000
_INPUT_MARGIN = 1.0
# Capping the counts lowers their sum, and so the cap. This many passes settle it.
_CAPPING_PASSES = 16
# The newest rows. A model reads them and all later ones as one date, so a spike at the very end does not last. A column
# that was constant before them has too few values to take its scale or its bins from.
_NEWEST_SHARE = 0.05


class Moments:
    """The running mean and standard deviation of each column, skipping NaN."""

    def __init__(self, columns: int) -> None:
        self.rows = 0
        self.counts = np.zeros(columns)
        self.means = np.zeros(columns)
        self._squares = np.zeros(columns)
        self._lowest = np.full(columns, np.inf)
        self._highest = np.full(columns, -np.inf)

    def add(self, matrix: Floats) -> None:
        """Merge in a block of rows, by Chan's parallel update of the variance."""
        missing = np.isnan(matrix)
        if missing.any():
            counts = len(matrix) - missing.sum(axis=0)
            sums = np.nansum(matrix, axis=0)
        else:
            counts = len(matrix)
            sums = np.sum(matrix, axis=0)
        means = sums / np.maximum(counts, 1)
        distances = matrix - means
        distances[missing] = 0
        share = counts / np.maximum(self.counts + counts, 1)
        shift = means - self.means
        self._squares += np.square(distances, out=distances).sum(axis=0) + shift**2 * self.counts * share
        self.means += shift * share
        self.counts += counts
        self.rows += len(matrix)
        self._lowest = np.fmin(self._lowest, np.fmin.reduce(matrix, axis=0, initial=np.inf))
        self._highest = np.fmax(self._highest, np.fmax.reduce(matrix, axis=0, initial=-np.inf))

    @property
    def deviations(self) -> Floats:
        """Each column's standard deviation, which is exactly 0 if it is constant."""
        # Rounding leaves a constant column such as 0.1 with a tiny deviation, which would blow it up.
        varies = self._highest > self._lowest
        return np.where(varies, np.sqrt(self._squares / np.maximum(self.counts, 1)), 0)

    def vary_with(self, matrix: Floats) -> NDArray[np.bool_]:
        """Whether each column would have several values, if these rows were added."""
        lowest = np.fmin(self._lowest, np.fmin.reduce(matrix, axis=0, initial=np.inf))
        highest = np.fmax(self._highest, np.fmax.reduce(matrix, axis=0, initial=-np.inf))
        return np.asarray(highest > lowest)

    def limits(self, column: int, margin: float, inherited: Sequence[float] = ()) -> tuple[float, float]:
        """Return a column's range, widened on each side by `margin` times its width and to the `inherited` limits."""
        low, high = (self._lowest[column], self._highest[column]) if self.counts[column] else (0.0, 0.0)
        room = margin * (high - low)
        return min([low - room, *inherited]), max([high + room, *inherited])


class FeatureFitter:
    """Learns a table's `Features` from its training rows.

    Given blocks of a fixed size, the result depends on the rows alone. `times` are the columns that hold dates.
    """

    def __init__(
        self,
        numbers: Sequence[str],
        categories: Sequence[str],
        model: ModelConfig,
        *,
        rows: int,
        seed: int,
        times: Collection[str] = (),
        unbinned: Collection[str] = (),
    ) -> None:
        """Choose how many bins each number gets, and what share of the table's `rows` is sampled to find their edges.

        Both shrink as the table widens, to bound the memory. `times` and `unbinned` name some of the `numbers`.
        """
        self._numbers = list(numbers)
        self._times = times
        self._unbinned = unbinned
        self._moments = Moments(len(numbers))
        self._older_rows = round(rows * (1 - _NEWEST_SHARE))
        self._varied_early = np.zeros(len(numbers), bool)
        self._levels = {name: LevelCounts() for name in categories}
        self._binned = model.numeric == "bins"
        self._scaled = model.numeric != "raw"
        width = max(len(numbers), 1)
        bins = min(_DEFAULT_BINS, _DEFAULT_BINS_IN_ALL // width)
        sampled = _SAMPLE_CELLS / width
        if model.members and bins > 1:
            bins = min(_ENSEMBLE_BINS, _ENSEMBLE_BINS_IN_ALL // width)
            sampled = min(sampled, _ENSEMBLE_SAMPLE_ROWS)
        if not self._binned:
            self._bins = 0
        else:
            self._bins = model.bins or bins
        self._sample_share = max(sampled, _FEWEST_SAMPLE_ROWS) / rows
        self._sample = [np.empty((0, len(numbers)))]
        self._random = np.random.default_rng(seed)

    def add(self, table: pa.Table) -> None:
        """Update the moments, the sample and the category counts with a block of rows.

        It also notes which numbers vary before the newest rows, since only those get bins.
        """
        matrix = number_matrix(table)
        if not self._varied_early.all() and self._moments.rows < self._older_rows:
            self._varied_early = self._moments.vary_with(matrix[: self._older_rows - self._moments.rows])
        self._moments.add(matrix)
        if self._bins > 1 or self._times:
            self._sample.append(matrix[self._random.random(len(matrix)) < self._sample_share])
        for name, levels in self._levels.items():
            levels.add(table[name])

    def features(self) -> Features:
        """Build the features from the rows added so far."""
        sample = np.concatenate(self._sample)
        return Features(
            scaled=self._scaled,
            numbers=tuple(self._number_column(position, sample[:, position]) for position in range(len(self._numbers))),
            categories=tuple(
                CategoryColumn(name=name, levels=tuple(sorted(levels.commonest())))
                for name, levels in self._levels.items()
            ),
        )

    def grown(self, inherited: Features) -> Features:
        """Extend an earlier model's features with the new values of its categories and the new range of its numbers."""
        sample = np.concatenate(self._sample)
        numbers = tuple(
            self._grown_number(position, old, sample[:, position]) for position, old in enumerate(inherited.numbers)
        )
        categories = tuple(
            CategoryColumn(name=old.name, levels=tuple(sorted({*old.levels, *self._levels[old.name].commonest()})))
            for old in inherited.categories
        )
        return Features(scaled=inherited.scaled, numbers=numbers, categories=categories)

    def _grown_number(self, position: int, old: NumberColumn, sample: Floats) -> NumberColumn:
        """Update a number column of an earlier model: widen its range, and scale it anew if it has begun to vary."""
        update: dict[str, object] = {"limits": self._moments.limits(position, _INPUT_MARGIN, old.limits or ())}
        if span := self._span(position, sample):
            ends = (*span, *(old.span or ()))
            update["span"] = min(ends), max(ends)
        deviation = self._deviations[position]
        if deviation and not old.deviation:
            # The old scaling would keep its input at zero for good.
            update |= {"mean": float(self._moments.means[position]), "deviation": float(deviation)}
        return NumberColumn.model_validate(dict(old) | update)

    @cached_property
    def _deviations(self) -> Floats:
        """Each column's standard deviation, or its range if it varies only in the newest rows.

        Such a column has too few distinct values for its standard deviation to be a safe scale.
        """
        ranges = np.array([np.ptp(self._moments.limits(position, 0)) for position in range(len(self._numbers))])
        return np.where(self._varied_early, self._moments.deviations, ranges)

    def _span(self, position: int, sample: Floats) -> tuple[float, float] | None:
        """Return a date column's range without its newest rows, or None for any other column.

        Dates are clipped to it, so that a spike at the very end of the data is not carried into the future. The upper
        end is a quantile of the `sample`, and there is no range if that has no values.
        """
        if self._numbers[position] not in self._times or np.isnan(sample).all():
            return None
        newest = np.nanquantile(sample, 1 - _NEWEST_SHARE, method="higher")
        return self._moments.limits(position, 0)[0], float(newest)

    def _number_column(self, position: int, sample: Floats) -> NumberColumn:
        """Fit one number's scaling, limits and bins, from its moments and a sample of its values.

        A time, a column in `unbinned`, and one that varies only in the newest rows get no bins.
        """
        mean = self._moments.means[position]
        filled = self._moments.counts[position]
        values = sample[~np.isnan(sample)]
        span = self._span(position, sample)
        # With bins, a model would learn each period by heart, and take the last one for all time to come.
        has_bins = self._varied_early[position] and not span and self._numbers[position] not in self._unbinned
        edges = quantile_edges(values, self._bins if has_bins else 0)
        return NumberColumn(
            name=self._numbers[position],
            mean=mean,
            deviation=self._deviations[position],
            flags_missing=bool(self._binned and 0 < filled < self._moments.rows),
            edges=tuple(edges.tolist()),
            bin_means=tuple(_bin_means(values, edges).tolist()),
            limits=self._moments.limits(position, _INPUT_MARGIN),
            span=span,
        )


def _bin_means(values: Floats, edges: Floats) -> Floats:
    """Compute the mean of each bin's input, which is 0 below the bin, rises across it, and is 1 above it."""
    if not len(edges):
        return edges
    bins = np.searchsorted(edges[1:-1], values, "right")
    within = np.bincount(bins, (values - edges[bins]) / np.diff(edges)[bins])
    cumulative_counts = np.bincount(bins).cumsum()
    return np.asarray((within + len(values) - cumulative_counts) / len(values), dtype=np.float64)


def quantile_edges(values: Floats, bins: int) -> Floats:
    """Find the edges of up to `bins` bins with about equal shares of the values, or none if one bin would do.

    One value counts for a single bin at most. Otherwise a column that is nine tenths zeros would
    spend its bins on the zeros and leave its tail in one piece.
    """
    levels, counts = np.unique(values, return_counts=True)
    if bins < 2 or len(levels) < 3:
        return np.empty(0)
    weights = counts.astype(np.float64)
    for _ in range(_CAPPING_PASSES):
        weights = np.minimum(counts, max(weights.sum() / bins, 1))
    inner = np.searchsorted(np.cumsum(weights), np.linspace(0, weights.sum(), bins + 1)[1:-1])
    return np.unique(levels[[0, *inner, -1]])
