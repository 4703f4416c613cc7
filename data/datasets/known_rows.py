"""Which of tonight's rows the champion was trained on, which it held out, and which came after it."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from shardfit.data.datasets.holdout import COPIES_KEPT_TOGETHER, Past
from shardfit.data.datasets.key_index import KeyIndex
from shardfit.data.datasets.prepared import Prepared
from shardfit.data.datasets.row_matching import (
    Hashes,
    Matcher,
    Matrix,
    find_matcher,
    signature,
    signature_columns,
    target_keys,
)
from shardfit.learning.batching.examples import Examples
from shardfit.learning.inputs.number_matrix import as_column
from shardfit.learning.profiles.row_sample import RowSample

Flags = NDArray[np.bool_]

_PROBES = 64
# With fewer distinct rows than this share, two equal rows are more likely two customers than one.
_DISTINCT_SHARE = 0.7


@dataclass(frozen=True)
class Recognised:
    """For each row of a block."""

    past: NDArray[np.int8]
    has_arrived: Flags
    # Whether its inputs or its target are any different from the champion's rows.
    differs: Flags


class KnownRows:
    """The champion's rows are those of its prepared data, and tonight's are encoded as those were to compare them.

    Show it every block in `compare`, then `settle`, and then the same blocks in `recognise`.
    """

    def __init__(self, prepared: Prepared, ignored: Collection[str]) -> None:
        self._prepared, self._schema = prepared, prepared.index().task
        self._names = signature_columns(self._schema)
        self._exact = self._matcher = Matcher(np.array([np.inf if name in ignored else 0.0 for name in self._names]))
        self._whole = KeyIndex(map(self._whole_keys, self._old("train", "dev")))
        self._used = self._whole.scratch(np.int32)
        self.rows = len(self._whole)

    @property
    def rewritten(self) -> list[str]:
        """The columns whose values have changed in the rows that were there before."""
        return [self._names[at] for at in np.flatnonzero(self._matcher.rewritten & ~self._exact.rewritten)]

    def compare(self, examples: Examples) -> Flags:
        """Whether each row differs from the champion's. Each of those accounts for one exact copy."""
        keys = self._whole_keys(examples)
        places, counts = self._whole.places(keys), self._whole.counts(keys)
        earlier = pd.Series(keys).groupby(keys).cumcount().to_numpy()
        differs: Flags = self._used[places] + earlier >= counts
        np.add.at(self._used, places[~differs], 1)
        return differs

    def settle(self, differing: Callable[[], Iterable[Matrix]]) -> None:
        """`differing` gives the signatures of the rows that `compare` found to differ."""
        lost = RowSample(_PROBES)
        for examples in self._old("train", "dev"):
            is_lost = self._used[self._whole.places(self._whole_keys(examples))] == 0
            lost.add(pa.table(as_column(signature(self._schema, examples)[is_lost])))
        if lost.count > 2 and any(map(len, differing())) and any(self._names) and not self._exact.rewritten.all():
            probes = np.asarray(lost.rows.column(0).combine_chunks().flatten()).reshape(len(lost.rows), -1)
            self._matcher = find_matcher(self._exact, probes, lambda: self._signatures("train", "dev"), differing)
        self._trained, self._held = (self._indexes(split) for split in ("train", "dev"))
        self._is_distinct = self._trained[0].distinct() >= _DISTINCT_SHARE * len(self._trained[0])

    def recognise(self, rows: Matrix, differs: Flags, *, by_values: bool) -> Recognised:
        """With `by_values`, tonight's rows are held out by their values, so equal rows go together in any table."""
        keys = self._matcher.keys(rows)
        trained, held = (
            np.max([index.counts(each) for index, each in zip(indexes, keys, strict=True)], axis=0)
            for indexes in (self._trained, self._held)
        )
        is_common = trained >= COPIES_KEPT_TOGETHER
        is_by_chance = is_common | (not self._is_distinct)
        is_trained = (trained > 0) & ~(is_common if by_values else is_by_chance)
        past = np.select([is_trained, (held > 0) & (trained == 0)], [Past.TRAINED, Past.HELD_OUT], Past.NEW)
        has_arrived = (trained + held == 0) | (differs & is_by_chance & (self._matcher is self._exact))
        return Recognised(past.astype(np.int8), has_arrived, differs)

    def copies_among(self, signatures: Iterable[Matrix]) -> Callable[[Matrix], Flags]:
        """A test for whether a row is one of these. Equal rows of a table of a few categories are not one row."""
        index = KeyIndex(self._exact.keys(rows)[0] for rows in signatures)

        def is_copy(rows: Matrix) -> Flags:
            counts = index.counts(self._exact.keys(rows)[0])
            return (counts > 0) & (counts < COPIES_KEPT_TOGETHER) & self._is_distinct

        return is_copy

    def signature(self, examples: Examples) -> Matrix:
        return signature(self._schema, examples)

    def _indexes(self, split: str) -> list[KeyIndex]:
        count = len(self._matcher.keys(np.zeros((1, len(self._names)), np.float32)))
        return [KeyIndex(self._matcher.keys(rows)[grid] for rows in self._signatures(split)) for grid in range(count)]

    def _whole_keys(self, examples: Examples) -> Hashes:
        return self._exact.keys(self.signature(examples))[0] + target_keys(self._schema, examples)

    def _signatures(self, *splits: str) -> Iterator[Matrix]:
        return map(self.signature, self._old(*splits))

    def _old(self, *splits: str) -> Iterator[Examples]:
        return (examples for split in splits for examples in self._prepared.stream(split))
