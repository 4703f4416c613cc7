"""What was learnt about a table's input columns, and how that turns rows into tensors."""

from array import array
from collections.abc import Sequence
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from shardfit.core.records import Record
from shardfit.learning.batching.examples import Examples
from shardfit.learning.inputs.levels import MISSING_CATEGORY
from shardfit.learning.inputs.number_matrix import number_matrix
from shardfit.learning.inputs.readings import Readings
from shardfit.learning.inputs.vocabulary import UNKNOWN, Vocabulary

# Keeps a wild value from overflowing float32 in a column that has no limits. Training rows stay far inside it.
MOST_DEVIATIONS = 1e6


class NumberColumn(Record):
    """A column of numbers."""

    name: str
    mean: float
    # Zero for a column that never varied, whose input then stays zero.
    deviation: float
    flags_missing: bool = False
    edges: tuple[float, ...] = ()
    bin_means: tuple[float, ...] = ()
    # A value beyond these is read as the nearer one, so that one wild value cannot throw a prediction far.
    limits: tuple[float, float] | None = None
    # Of a date, these take the place of the limits, so that a model never extrapolates along it.
    span: tuple[float, float] | None = None

    def ranks(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """Count the bins below each value, with fractions. A missing value stands in the middle.

        Unlike the scaled value, this keeps its precision in float32 beside an extreme outlier.
        """
        edges, ranks, middle = self._scale
        return np.where(np.isnan(values), middle, np.interp(values, edges, ranks))

    @cached_property
    def _scale(self) -> tuple[Sequence[float], Sequence[float], float]:
        """The edges of the bins, the rank of each edge, and the mean rank."""
        # NumPy reads these without a copy and, unlike its own arrays, they leave records comparable.
        return array("d", self.edges), array("d", range(len(self.edges))), sum(self.bin_means)


class CategoryColumn(Record):
    """A column of categories. Missing is the level "", if training saw it."""

    name: str
    levels: tuple[str, ...]

    @cached_property
    def _lookup(self) -> Vocabulary:
        return Vocabulary(self.levels)

    def codes(self, values: pa.ChunkedArray) -> NDArray[np.int32]:
        """Look up each value's id, which is `UNKNOWN` for one that training did not see."""
        return self._lookup.ids(values.fill_null(MISSING_CATEGORY) if values.null_count else values)


class Features(Record):
    """A table's input columns."""

    kind: Literal["table"] = "table"
    scaled: bool = True
    numbers: tuple[NumberColumn, ...]
    categories: tuple[CategoryColumn, ...]
    readings: Readings = Readings()

    @property
    def names(self) -> list[str]:
        """The names of the number columns, and then those of the categories."""
        return [column.name for column in self.numbers] + [column.name for column in self.categories]

    @cached_property
    def limits(self) -> NDArray[np.float64]:
        """The range that each number is clipped to, as a row of lowest values and a row of highest."""
        return np.array([column.limits or (-np.inf, np.inf) for column in self.numbers]).reshape(-1, 2).T

    @cached_property
    def bounds(self) -> NDArray[np.float64]:
        """The range that each number is clipped to, as a row of lowest values and a row of highest.

        Unlike in `limits`, a date has its `span`: its range in training without the newest rows, so that the model
        never extrapolates in time.
        """
        found = [column.span or column.limits or (-np.inf, np.inf) for column in self.numbers]
        return np.array(found).reshape(-1, 2).T

    def encode(self, table: pa.Table) -> Examples:
        """Encode rows as scaled numbers with their missing flags, ranks of binned numbers, and category codes."""
        raw = number_matrix(table)
        missing = np.isnan(raw)
        flags = missing[:, np.array([column.flags_missing for column in self.numbers], dtype=bool)]
        codes = np.empty((table.num_rows, len(self.categories)), dtype=np.int32)
        for position, column in enumerate(self.categories):
            codes[:, position] = column.codes(table[column.name])
        numbers = np.concatenate([self._scaled_numbers(raw, missing), flags], axis=1, dtype=np.float32)
        binned = [(column, values) for column, values in zip(self.numbers, raw.T, strict=True) if column.edges]
        ranks = np.empty((table.num_rows, len(binned)), dtype=np.float32)
        for position, (number, values) in enumerate(binned):
            ranks[:, position] = number.ranks(values)
        return {
            "numbers": torch.from_numpy(np.ascontiguousarray(numbers)),
            "ranks": torch.from_numpy(ranks),
            "categories": torch.from_numpy(codes),
        }

    def count_unknown(self, examples: Examples) -> dict[str, int]:
        """Count the values that training did not see, for each column that has any."""
        counts = (examples["categories"].numpy() == UNKNOWN).sum(axis=0).tolist()
        return {column.name: count for column, count in zip(self.categories, counts, strict=True) if count}

    def _scaled_numbers(self, raw: NDArray[np.float64], missing: NDArray[np.bool_]) -> NDArray[np.float64]:
        """Clip the numbers to their bounds, fill gaps with the mean, and standardize them if `scaled` is set."""
        means = np.array([column.mean for column in self.numbers])
        scaled: NDArray[np.float64] = np.minimum(np.maximum(raw, self.bounds[0]), self.bounds[1])
        if not self.scaled:
            return np.where(missing, means, scaled)
        scaled -= means
        scaled /= np.array([column.deviation or np.inf for column in self.numbers])
        scaled[missing] = 0
        return scaled.clip(-MOST_DEVIATIONS, MOST_DEVIATIONS, out=scaled)
