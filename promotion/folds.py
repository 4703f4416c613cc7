"""Scoring a built-in model on runs of neighbouring rows, so that two models can be compared with a standard error."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Self

import numpy as np
import pyarrow as pa

from shardfit.learning.metrics.differences import Difference
from shardfit.learning.metrics.evaluation import TaskEvaluation
from shardfit.learning.metrics.tallies import Tally
from shardfit.learning.networks.network import Network
from shardfit.learning.profiles.named_rows import tally_named_rows
from shardfit.promotion.limits import FOLDS


@dataclass(frozen=True)
class FoldScores:
    """A model's tally on each run of neighbouring rows."""

    rows: int
    tallies: Sequence[Tally]

    @classmethod
    def of(cls, network: Network, task: str, rows: pa.Table) -> Self:
        """Score the network on each run of neighbouring rows.

        The rows have a column for each of its numeric inputs, and a column that they lack counts as missing.
        """
        if not len(rows):
            return cls(0, [])
        parts = np.array_split(np.arange(len(rows)), min(FOLDS, len(rows)))
        return cls(len(rows), [tally_named_rows(network, task, rows[part[0] : part[-1] + 1]) for part in parts])

    def __add__(self, other: Self) -> Self:
        """Join the scores of two sets of rows."""
        return type(self)(self.rows + other.rows, [*self.tallies, *other.tallies])

    def evaluation(self) -> TaskEvaluation:
        """Evaluate the model on all the rows together, without the details that only a report needs."""
        return TaskEvaluation.of(reduce(operator.add, self.tallies)).in_brief()

    def against(self, other: Self) -> Difference:
        """Compare this model's error with that of another on the same rows."""
        ours = [tally.error() for tally in self.tallies]
        theirs = [tally.error() for tally in other.tallies]
        return Difference.of(self.rows, ours, theirs)

    def mean_error(self) -> float:
        """Compute the model's weighted mean error over all the rows."""
        errors, weights = np.array([tally.error() for tally in self.tallies]).sum(axis=0)
        return float(errors / (weights or 1))
