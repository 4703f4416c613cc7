"""Tallies for groups of rows, such as segments and folds."""

from collections import Counter

import numpy as np
import torch
from torch import Tensor

from shardfit.learning.batching.examples import Examples, entries_of, row_count, take
from shardfit.learning.metrics.tallies import Integers, Tally
from shardfit.learning.networks.network import Network
from shardfit.promotion.limits import FOLDS


class GroupTallies:
    """Adds up one model's tallies, block by block, for each number of a group."""

    def __init__(self, network: Network, task: str) -> None:
        self._network = network
        self._task = task
        self.tallies: dict[int, Tally] = {}
        # A tally of sentences counts their tokens instead.
        self.rows = Counter[int]()

    def add_groups(self, outputs: Tensor, examples: Examples, groups: Integers) -> None:
        """Add a block of rows, each to the tally of its number in `groups`."""
        order = np.argsort(groups, kind="stable")
        numbers, starts = np.unique(groups[order], return_index=True)
        for number, places in zip(numbers.tolist(), np.split(order, starts[1:]), strict=False):
            rows = torch.from_numpy(places)
            entries = entries_of(examples["tokens.lengths"], rows) if "tokens.target" in examples else rows
            tally = self._network.tally(self._task, outputs[entries], take(examples, rows))
            if number in self.tallies:
                tally = self.tallies[number] + tally
            self.tallies[number] = tally
            self.rows[number] += len(rows)

    def in_order(self) -> list[Tally]:
        """List the groups' tallies, by rising group number."""
        return [self.tallies[number] for number in sorted(self.tallies)]


class PlannedTallies(GroupTallies):
    """Tallies by group, where the `groups` of all rows are known from the start."""

    def __init__(self, network: Network, task: str, groups: Integers) -> None:
        super().__init__(network, task)
        self._groups = groups

    def add(self, outputs: Tensor, examples: Examples) -> None:
        """Tally the next block of rows, each in the group that was planned for its position."""
        start = self.rows.total()
        self.add_groups(outputs, examples, self._groups[start : start + row_count(examples)])


def fold_numbers(rows: int) -> Integers:
    """Cut so many rows into runs of neighbours, and give each row the number of its run."""
    return np.arange(rows) * min(FOLDS, rows) // max(rows, 1)


def has_weight(tally: Tally) -> bool:
    """Tell whether a tally has metrics. Rows whose weights are all 0 have none."""
    _, weight = tally.error()
    return weight > 0
