"""How a task's training data is distributed, and how far two such profiles are apart."""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from shardfit.learning.levels import MISSING_CATEGORY, LevelCounts
from shardfit.learning.number_matrix import with_named_numbers
from shardfit.learning.records import Record
from shardfit.learning.spelling import canonical

_QUANTILES = 50
_MOST_LEVELS = 100
_MOST_ROWS = 20_000
_MOST_CELLS = 2_000_000


class Distribution(Record):
    """Of one column. Numbers have `quantiles`, and categories the `shares` of their commonest values."""

    missing: float
    quantiles: tuple[float, ...] = ()
    shares: dict[str, float] = Field(default_factory=dict)

    @classmethod
    def of(cls, column: pa.ChunkedArray) -> Self:
        if pa.types.is_string(column.type):
            levels = LevelCounts()
            levels.add(canonical(column.combine_chunks()))
            missing = levels.counts.pop(MISSING_CATEGORY, 0) / len(column)
            shares = {level: levels.counts[level] / len(column) for level in levels.commonest(_MOST_LEVELS)}
            return cls(missing=missing, shares=shares)
        values = column.to_numpy()
        present = np.sort(values[~np.isnan(values)])
        middles = ((np.arange(_QUANTILES) + 0.5) / _QUANTILES * len(present)).astype(int)
        return cls(missing=1 - len(present) / len(values), quantiles=present[middles].tolist() if len(present) else ())

    def shift_from(self, other: Self) -> float:
        """The least share of rows that would have to change to turn one into the other.

        It is the Kolmogorov-Smirnov distance for numbers, and the total variation distance for categories.
        """
        if self.shares or other.shares:
            moves = [self.shares.get(level, 0) - other.shares.get(level, 0) for level in self.shares | other.shares]
            moves.append(self.missing - other.missing)
            # What is left over belongs to the values that were too rare to be listed.
            return (math.fsum(map(abs, moves)) + abs(math.fsum(moves))) / 2
        points = np.array([-np.inf, *self.quantiles, *other.quantiles])
        own, others = (
            each.missing + (1 - each.missing) * np.searchsorted(each.quantiles, points, "right") / _QUANTILES
            for each in (self, other)
        )
        return float(np.abs(own - others).max())


class Profile(Record):
    rows: int
    target: Distribution
    inputs: dict[str, Distribution]


class Profiler:
    """Feed it the training rows in blocks. It keeps a random sample of a bounded size."""

    def __init__(self, rows: int, numbers: Sequence[str], seed: int) -> None:
        self._rows, self._numbers, self._random = rows, numbers, np.random.default_rng(seed)
        self._sample: list[pa.Table] = []

    def add(self, block: pa.Table) -> None:
        columns = block.num_columns + max(len(self._numbers) - 1, 0)
        share = min(_MOST_ROWS, _MOST_CELLS // columns) / self._rows
        self._sample.append(block.filter(self._random.random(len(block)) < share))

    def profile(self, target: str, *, is_text: bool) -> Profile:
        """Of texts and sentences, it describes the words and the lengths."""
        sample = with_named_numbers(pa.concat_tables(self._sample), self._numbers)
        labels, inputs = sample[target], sample.drop_columns(target)
        columns = dict(zip(inputs.column_names, inputs.columns, strict=True))
        if is_text:
            words = columns["tokens"] if "tokens" in columns else pc.utf8_split_whitespace(columns["text"])
            columns = {"length in words": pc.list_value_length(words), "words": pc.utf8_lower(pc.list_flatten(words))}
        return Profile(
            rows=self._rows,
            target=Distribution.of(pc.list_flatten(labels) if pa.types.is_list(labels.type) else labels),
            inputs={name: Distribution.of(column) for name, column in columns.items() if len(column)},
        )
