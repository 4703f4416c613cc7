"""Recognising a model's training rows in a later export, in which some columns may have moved on or been rounded."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pandas.util import hash_array

from shardfit.data.rows.values import Hashes, RowValues, as_text, column_hashes
from shardfit.data.values.rows import is_text
from shardfit.learning.inputs.number_matrix import as_column, number_matrix
from shardfit.learning.profiles.row_sample import RowSample

Matrix = NDArray[np.float32]

# In standard deviations. Two values this close are one value, saved with less precision.
_TOLERANCE = 0.02
_LEAST_GRID = 1e-3
_GRID_PER_NOISE = 40
# A value near a grid line may be rounded across it, so rounded columns are matched on several shifted grids.
_GRIDS = 4
# An odd offset, so that round values, such as 0, lie on no grid line.
_GRID_OFFSET = 0.37
# Not the largest gap, which may be to a row that only looks alike.
_NOISE_QUANTILE = 0.8
# What an agreement counts for even in a column where all rows agree.
_LEAST_AGREEMENT_WEIGHT = 0.1
# As shares of the lost rows that are found again.
_LEAST_GAIN = 0.1
_COST_OF_ALL_COLUMNS = 0.25
_MOST_CONFUSED = 0.6
_CELLS_AT_ONCE = 1 << 20
# No number is further from the middle, in standard deviations. A missing one is twice as far.
_FAR = 1e6
# A hash goes into a matrix in pieces that float32 holds exactly. One piece tells a column's categories apart.
_HASH_SHIFTS = (0, 24)
_HASH_PIECE = np.uint64(0xFFFFFF)


class ScaledRows:
    """A converter of rows to matrices in which equal values are equal, and numbers are in standard deviations."""

    def __init__(self, old: RowValues) -> None:
        sample = RowSample()
        for matrix, _ in old.number_blocks():
            sample.add(pa.table(as_column(matrix)))
        self._is_category: dict[str, bool] = {}
        numbers = pd.DataFrame(number_matrix(sample.rows))
        self._middles = numbers.median().fillna(0).to_numpy()
        self._deviations = numbers.std().fillna(0).replace(0, 1).to_numpy()

    def matrices(self, values: RowValues) -> Iterator[Matrix]:
        """Yield a float32 matrix for each block: the standardised numbers, and then hashes of the other columns.

        A missing number gets a value beyond all others. A hash is cut into pieces that float32 holds exactly: one for a
        column that may hold categories, and two for any other.
        """
        for numbers, table in values.number_blocks():
            scaled = ((numbers - self._middles) / self._deviations).clip(-_FAR, _FAR)
            columns = [np.where(np.isnan(scaled), 2 * _FAR, scaled)]
            for name in values.others:
                column = table[name].combine_chunks()
                hashes = column_hashes(name, simplified(column))
                may_be_category = column.type == pa.string() and len(values.columns) > 1
                is_category = self._is_category.setdefault(name, may_be_category)
                shifts = _HASH_SHIFTS[:1] if is_category else _HASH_SHIFTS
                columns += [(hashes >> np.uint64(shift) & _HASH_PIECE)[:, None] for shift in shifts]
            yield np.hstack(columns, dtype=np.float32)


def simplified(column: pa.Array) -> pa.Array:
    """Drop the letter case, punctuation and spacing of a text, which another export may change."""
    text = as_text(column)
    if not is_text(text.type):
        return column
    return pc.replace_substring_regex(pc.utf8_lower(text), r"[\s\pP]+", "")


def with_simplified_texts(values: RowValues, texts: Sequence[str]) -> RowValues:
    """Return the same rows, with the columns `texts` simplified."""

    def blocks() -> Iterator[pa.Table]:
        for table in values.blocks():
            for name in texts:
                table = table.set_column(table.column_names.index(name), name, simplified(table[name].combine_chunks()))
            yield table

    return replace(values, blocks=blocks)


@dataclass(frozen=True)
class Matcher:
    """A way to hash rows so that two exports of one row are equal.

    `grids` has the step to which each column is rounded. It is 0 for exact values, and infinite to leave a column out.
    """

    grids: NDArray[np.float64]

    @property
    def rewritten(self) -> NDArray[np.bool_]:
        """Whether each column is left out when rows are hashed, which an infinite rounding step stands for."""
        return np.isinf(self.grids)

    def keys(self, rows: Matrix) -> list[Hashes]:
        """Hash the rows once for each of several roundings. Two rows are the same if they agree in any of these hashes.

        `grids` has each column's rounding step, which is 0 to keep it exact and infinite to leave it out. Each rounding
        is shifted by part of a step, since two close values may fall on either side of one boundary.
        """
        is_rounded = (self.grids > 0) & ~self.rewritten
        exact = _hashed(rows, self.grids == 0)
        if not is_rounded.any():
            return [exact]
        cells = rows / np.where(is_rounded, self.grids, 1)
        shifts = (np.arange(_GRIDS) + _GRID_OFFSET) / _GRIDS
        return [exact + _hashed(np.floor(cells + shift).astype(np.float32), is_rounded) for shift in shifts]


def find_matcher(
    exact: Matcher, lost: Matrix, old: Callable[[], Iterable[Matrix]], unmatched: Callable[[], Iterable[Matrix]]
) -> Matcher:
    """Find a matcher that recognises old rows whose values have changed, or else return `exact`.

    `lost` is a sample of the `old` rows that the new data has no exact copy of. They may be among the `unmatched`. The
    columns in which each differs from its nearest unmatched row are left out, the most often differing first, as far as
    that finds lost rows again without confusing them with other old rows. The other columns are rounded to a step, the
    grid, well above the noise between the rows that were found.
    """
    compared = np.flatnonzero(~exact.rewritten)
    probes = lost
    lost = lost[:, compared]

    def blocks(source: Callable[[], Iterable[Matrix]]) -> Iterator[Matrix]:
        size = max(_CELLS_AT_ONCE // len(lost), 1)
        return (rows[start : start + size, compared] for rows in source() for start in range(0, len(rows), size))

    gaps = np.abs(lost - _nearest(lost, blocks(unmatched)))
    ranking = np.argsort(-(gaps > _TOLERANCE).sum(axis=0), kind="stable")
    found, candidates = _columns_to_leave_out(lost, blocks(unmatched), ranking, has_self=False)
    confused, others = _columns_to_leave_out(lost, blocks(old), ranking, has_self=True)
    counts = np.arange(len(ranking))[:, None]
    share_found = (found <= counts).mean(axis=1)
    share_confused = (confused <= counts).mean(axis=1)
    cost_of_confusion = 2 * max(candidates / others, 1)
    gains = share_found - cost_of_confusion * share_confused
    # With most columns left out, some rows agree by chance.
    gains -= _COST_OF_ALL_COLUMNS * counts[:, 0] / len(ranking)
    count = int(gains.argmax())
    if gains[count] < _LEAST_GAIN:
        return exact
    is_match = (gaps[:, ranking[count:]] <= _TOLERANCE).all(axis=1)
    matched_gaps = gaps[is_match] if is_match.any() else np.zeros_like(gaps)
    noise = np.quantile(matched_gaps, _NOISE_QUANTILE, axis=0).astype(np.float64)
    # A column in which the sample shows no rounding may have some in rarer values.
    own = np.maximum(_GRID_PER_NOISE * noise, _LEAST_GRID)
    own[ranking[:count]] = np.inf
    grids = exact.grids.copy()
    grids[compared] = own
    # Rows that only look alike give a grid so coarse that it takes new rows for old ones.
    if _share_confused(Matcher(grids), exact, probes, old()) > _MOST_CONFUSED:
        return exact
    return Matcher(grids)


def _share_confused(matcher: Matcher, exact: Matcher, probes: Matrix, old: Iterable[Matrix]) -> float:
    """Measure the share of the `probes`, a sample of old rows, that the matcher takes for a different old row."""
    keys = matcher.keys(probes)
    own = exact.keys(probes)[0]
    is_confused = np.zeros(len(probes), dtype=bool)
    for rows in old:
        others = rows[~np.isin(exact.keys(rows)[0], own)]
        if len(others):
            is_confused |= np.any([np.isin(*pair) for pair in zip(keys, matcher.keys(others), strict=True)], axis=0)
    return float(is_confused.mean())


def _nearest(probes: Matrix, blocks: Iterable[Matrix]) -> Matrix:
    """Find, for each row of `probes`, the row in `blocks` that agrees with it most.

    A rare agreement counts for more.
    """
    chances = [np.mean(np.abs(column[:, None] - column) <= _TOLERANCE) for column in probes.T]
    weights = (_LEAST_AGREEMENT_WEIGHT - np.log(chances)).astype(np.float32)
    nearest = np.full_like(probes, np.inf)
    best = np.full(len(probes), -1.0)
    for rows in blocks:
        scores = np.zeros((len(probes), len(rows)), dtype=np.float32)
        for weight, gaps in zip(weights, _gaps(probes, rows, range(len(weights))), strict=True):
            # Values that are all but equal count twice.
            agreement = (gaps <= _TOLERANCE).astype(np.float32) + (gaps <= _LEAST_GRID)
            scores += weight * agreement
        is_better = scores.max(axis=1) > best
        nearest[is_better] = rows[scores.argmax(axis=1)[is_better]]
        best = np.maximum(best, scores.max(axis=1))
    return nearest


def _columns_to_leave_out(
    probes: Matrix, blocks: Iterable[Matrix], ranking: NDArray[np.intp], *, has_self: bool
) -> tuple[NDArray[np.int32], int]:
    """Count, for each row of `probes`, how many columns must be ignored before some row of `blocks` equals it.

    Columns are ignored in the order of `ranking`. Also return the number of rows in `blocks`. With `has_self`, the
    probes are among those rows, and are not compared with themselves.
    """
    fewest = np.full(len(probes), len(ranking), dtype=np.int32)
    total = 0
    for rows in blocks:
        needed = np.zeros((len(probes), len(rows)), dtype=np.int32)
        is_self = np.full(needed.shape, has_self)
        for count, gaps in enumerate(_gaps(probes, rows, ranking.tolist()), start=1):
            np.putmask(needed, gaps > _TOLERANCE, count)
            is_self &= gaps == 0
        fewest = np.minimum(fewest, np.where(is_self, len(ranking), needed).min(axis=1))
        total += len(rows)
    return fewest, total


def _gaps(probes: Matrix, rows: Matrix, columns: Sequence[int]) -> Iterator[Matrix]:
    """Yield, for each of these columns, the absolute difference between each row of `probes` and each of `rows`."""
    return (np.abs(probes[:, column, None] - np.ascontiguousarray(rows[:, column])) for column in columns)


def _hashed(rows: Matrix, columns: NDArray[np.bool_]) -> Hashes:
    """Hash each row, as the sum of a hash for each of the flagged columns."""
    salts = hash_array(np.flatnonzero(columns))
    keys = []
    for part in np.array_split(rows, rows.size // _CELLS_AT_ONCE + 1):
        # Adding zero turns -0.0 into 0.0.
        bits = np.ascontiguousarray(part[:, columns] + np.float32(0)).view(np.uint32) ^ salts
        keys.append(hash_array(bits.ravel()).reshape(bits.shape).sum(axis=1, dtype=np.uint64))
    return np.concatenate(keys)
