"""How a task's training data is distributed, and how far two such profiles are apart."""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import Field

from shardfit.core.records import Record
from shardfit.learning.inputs.levels import MISSING_CATEGORY, LevelCounts
from shardfit.learning.inputs.number_matrix import with_named_numbers
from shardfit.learning.inputs.spelling import canonical
from shardfit.learning.inputs.text_columns import FREE_TEXT
from shardfit.learning.profiles.row_sample import rows_that_fit
from shardfit.learning.targets.row_weights import WEIGHT

TARGET = " target"
"""The target's name among converted columns. No input has it, since names are trimmed."""
LENGTH = "length in words"
WORDS = "words"

_QUANTILES = 50
_MOST_LEVELS = 100
# A column numbers the rows if this share of them is one above the row before, and it has so many values.
_COUNTING_SHARE = 0.7
_FEWEST_COUNTED_VALUES = 2 * _QUANTILES
# A run of one value is reported if it is less likely than this among shuffled rows.
_CHANCE_OF_A_RUN = 1e-6
# For words and tags, of which a row has several. Those of one sentence hang together.
_REPEATS_WITHIN_SENTENCES = 0.5


class RowOrder(Record):
    """How alike a column's neighbouring rows are, from 0 for shuffled rows to 1.

    It tells a month or a temperature, whose next file may well look new, from a column that is the same in any file.
    """

    # Cohen's kappa of their values, and of whether those are missing.
    repeats: float = 0.0
    gaps: float = 0.0
    # The correlation of their ranks.
    trend: float = 0.0
    counts_rows: bool = False
    # The most rows on end that had one value.
    longest_run: int = 0

    @classmethod
    def of(cls, earlier: pa.ChunkedArray, later: pa.ChunkedArray, rows: int) -> Self:
        """Measure how alike a column's neighbouring rows are.

        `later` is a sample of the column, which has `rows` values in all, and `earlier` has the value before each.
        `repeats` and `gaps` say how far neighbours agree, beyond chance, in their values and in being missing. Numbers
        also get `trend`, the correlation of neighbours' ranks, and `counts_rows`, for a column that rises by one like a
        row number.
        """
        both = pa.concat_arrays([earlier.combine_chunks(), later.combine_chunks()])
        missing = np.asarray(both.is_null(nan_is_null=True)).reshape(2, -1)
        filled = ~missing.any(axis=0)
        if filled.sum() < 2:
            return cls(gaps=_kappa(missing))
        if pa.types.is_string(both.type):
            codes = np.asarray(both.fill_null("").dictionary_encode().indices).reshape(2, -1)
            run = _longest_run(codes[1, filled]) * rows // len(later)
            return cls(repeats=_kappa(codes[:, filled]), gaps=_kappa(missing), longest_run=run)
        values = np.asarray(both).reshape(2, -1)[:, filled]
        ranks = np.searchsorted(np.sort(values, axis=None), values)
        trend = 1.0
        if ranks.any():
            trend = max(1 - np.mean((ranks[1] - ranks[0]) ** 2) / (2 * ranks.var()), 0)
        rises_by_one = np.mean(values[1] - values[0] == 1) > _COUNTING_SHARE
        return cls(
            repeats=_kappa(ranks),
            longest_run=_longest_run(ranks[1]) * rows // len(later),
            gaps=_kappa(missing),
            trend=trend,
            counts_rows=bool(rises_by_one and len(np.unique(ranks)) > _FEWEST_COUNTED_VALUES),
        )


def _longest_run(values: NDArray[np.generic]) -> int:
    """Return the length of the longest run of one value, or 0 if chance could explain it."""
    starts = np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1], [True]]))
    longest = np.diff(starts).argmax()
    length = int(np.diff(starts)[longest])
    share = np.mean(values == values[starts[longest]])
    return length if len(values) * share**length < _CHANCE_OF_A_RUN else 0


def _kappa(pairs: NDArray[np.generic]) -> float:
    """Compute Cohen's kappa between the two rows of `pairs`, with 0 for no more agreement than by chance."""
    _, counts = np.unique(pairs, return_counts=True)
    if len(counts) < 2:
        return 0.0
    shares = counts / pairs.size
    disagreement = np.mean(pairs[0] != pairs[1])
    disagreement_by_chance = 1 - shares @ shares
    return max(1 - float(disagreement / disagreement_by_chance), 0)


class Distribution(Record):
    """How one column's values are distributed.

    Numbers have `quantiles` and `extremes`, and categories have the `shares` of their commonest values.
    """

    missing: float
    quantiles: tuple[float, ...] = ()
    extremes: tuple[float, ...] = ()
    shares: dict[str, float] = Field(default_factory=dict)
    order: RowOrder | None = None

    @classmethod
    def of(cls, column: pa.ChunkedArray, order: RowOrder | None = None) -> Self:
        """Summarise a column: the shares of its commonest values if it is text, or else its quantiles and extremes."""
        if pa.types.is_string(column.type):
            levels = LevelCounts()
            levels.add(canonical(column.combine_chunks()))
            missing = levels.counts.pop(MISSING_CATEGORY, 0) / len(column)
            shares = {level: levels.counts[level] / len(column) for level in levels.commonest(_MOST_LEVELS)}
            return cls(missing=missing, shares=shares, order=order)
        values = column.to_numpy()
        present = np.sort(values[~np.isnan(values)])
        if not len(present):
            return cls(missing=1, order=order)
        middles = ((np.arange(_QUANTILES) + 0.5) / _QUANTILES * len(present)).astype(int)
        quantiles = present[middles].tolist()
        extremes = present[[0, -1]].tolist()
        return cls(missing=1 - len(present) / len(values), quantiles=quantiles, extremes=extremes, order=order)

    @property
    def median(self) -> float:
        return self.quantiles[len(self.quantiles) // 2]

    def shift_from(self, other: Self) -> float:
        """Compute the least share of rows that would have to change to turn one into the other.

        It is the Kolmogorov-Smirnov distance for numbers, and the total variation distance for categories.
        """
        if self.shares or other.shares:
            moves = [self.shares.get(level, 0) - other.shares.get(level, 0) for level in self.shares | other.shares]
            moves.append(self.missing - other.missing)
            # What is left over belongs to the values that were too rare to be listed.
            return (math.fsum(map(abs, moves)) + abs(math.fsum(moves))) / 2
        points = np.array([-np.inf, *self.quantiles, *other.quantiles])
        return float(np.abs(self._share_up_to(points) - other._share_up_to(points)).max())

    def _share_up_to(self, points: NDArray[np.float64]) -> NDArray[np.float64]:
        """Compute the share of rows at or below each point. Missing values count as the lowest."""
        return self.missing + (1 - self.missing) * np.searchsorted(self.quantiles, points, "right") / _QUANTILES


class Profile(Record):
    """The distributions of a task's columns. `unlabelled` counts the rows that were dropped for want of a target."""

    rows: int
    target: Distribution
    inputs: dict[str, Distribution]
    unlabelled: int = 0

    @property
    def columns(self) -> dict[str, Distribution]:
        """The distribution of the target and of each input, by name."""
        return {TARGET: self.target, **self.inputs}

    def in_the_order_of(self, other: "Profile") -> Self:
        """Return a copy in which each column's `order`, how alike neighbouring rows are, is taken from `other`."""
        orders = {name: each.order for name, each in other.columns.items()}
        columns = {name: each.model_copy(update={"order": orders.get(name)}) for name, each in self.columns.items()}
        return self.model_copy(update={"target": columns.pop(TARGET), "inputs": columns})


def described_columns(rows: pa.Table, *, is_text: bool) -> dict[str, pa.ChunkedArray]:
    """Return the columns that a profile describes. A text or a sentence becomes its length and its words."""
    columns = dict(zip(rows.column_names, rows.columns, strict=True))
    if is_text:
        if "tokens" in columns:
            lengths, words = _lengths_and_words(columns["tokens"])
        else:
            lengths, words = _split_texts(columns["text"])
        tags = {name: columns[name] for name in (TARGET, WEIGHT, "pos", "entities") if name in columns}
        columns = {LENGTH: lengths, WORDS: words} | tags
    text_columns = [name for name, each in columns.items() if each.type == FREE_TEXT]
    for name in text_columns:
        texts = columns.pop(name).cast(pa.string())
        columns.update(zip(text_aspects(name), _split_texts(texts), strict=True))
    flat = {name: _members(each) if pa.types.is_list(each.type) else each for name, each in columns.items()}
    return {name: column for name, column in flat.items() if len(column)}


def text_aspects(column: str) -> dict[str, str]:
    """Map the names under which a table's text column is profiled to what each stands for."""
    return {f"{column} ({aspect})": aspect for aspect in (LENGTH, WORDS)}


def _lengths_and_words(words: pa.ChunkedArray) -> tuple[pa.ChunkedArray, pa.ChunkedArray]:
    """Return the length of each list of words, and all the words in lower case."""
    return pc.list_value_length(words).cast(pa.float64()), pc.utf8_lower(pc.list_flatten(words))


def _split_texts(texts: pa.ChunkedArray) -> tuple[pa.ChunkedArray, pa.ChunkedArray]:
    """Split texts at spaces, and return their lengths and words. An empty text has a missing length."""
    lengths, words = _lengths_and_words(pc.utf8_split_whitespace(texts))
    return pc.if_else(pc.equal(texts, ""), np.nan, lengths), words


def _members(lists: pa.ChunkedArray) -> pa.ChunkedArray:
    """Flatten a column of lists. An empty list gives one missing value."""
    is_empty = pc.equal(pc.list_value_length(lists), 0)
    return pc.list_flatten(pc.if_else(is_empty, pa.scalar([MISSING_CATEGORY], lists.type), lists))


class Profiler:
    """Builds a `Profile` from blocks of rows. It keeps a random sample of a bounded size, and each one's neighbour."""

    def __init__(self, rows: int, numbers: Sequence[str], seed: int, *, is_text: bool) -> None:
        """Start with an empty sample.

        `rows` is how many will be added in all, which sets the chance of sampling each. `numbers` names the entries of
        each row's vector of numbers.
        """
        self._rows = rows
        self._numbers = numbers
        self._random = np.random.default_rng(seed)
        self._is_text = is_text
        self._sample: list[pa.Table] = []
        self._earlier: list[pa.Table] = []

    def add(self, block: pa.Table) -> None:
        """Sample rows from a block at random, and keep the row before each too, to measure how alike neighbours are."""
        picked = np.flatnonzero(self._random.random(len(block)) < rows_that_fit(block) / self._rows)
        self._sample.append(block.take(picked))
        self._earlier.append(block.take(np.abs(picked - 1).clip(max=len(block) - 1)))

    @property
    def has_rows(self) -> bool:
        """Whether any row has been sampled."""
        return any(map(len, self._sample))

    def profile(self, unlabelled: int = 0) -> Profile:
        """Describe the distribution of the target and of each input, from a sample of the rows added so far.

        Each sampled row is paired with the row before it, to measure how alike neighbours are. A column of words or
        tags has several values a row and cannot be paired, so it gets a fixed likeness. `unlabelled` counts the rows
        that had no target.
        """
        sample = self._columns_of(self._sample)
        earlier = self._columns_of(self._earlier)
        sampled_rows = sum(map(len, self._sample))
        inputs = {}
        for name, column in sample.items():
            if len(column) == len(earlier[name]) == sampled_rows:
                order = RowOrder.of(earlier[name], column, self._rows)
            else:
                order = RowOrder(repeats=_REPEATS_WITHIN_SENTENCES)
            inputs[name] = Distribution.of(column, order)
        return Profile(rows=self._rows, target=inputs.pop(TARGET), inputs=inputs, unlabelled=unlabelled)

    def _columns_of(self, blocks: list[pa.Table]) -> dict[str, pa.ChunkedArray]:
        """Join sampled blocks of rows, and return the columns that a profile describes, by name."""
        rows = with_named_numbers(pa.concat_tables(blocks), self._numbers)
        return described_columns(rows, is_text=self._is_text)
