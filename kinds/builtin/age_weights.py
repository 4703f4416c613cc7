"""The weights by which the gate counts held-out rows as training counts their neighbours in time."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from shardfit.core.spans import Length
from shardfit.data.rows.ages import Timeline, weights_of
from shardfit.data.rows.disk_array import DiskArray, concatenated, is_among, selected
from shardfit.data.rows.keyed_rows import KeyedRows
from shardfit.data.rows.reference import KEY
from shardfit.kinds.builtin.typed_rows import TypedRows
from shardfit.learning.targets.row_weights import with_weights

# Lighter rows are left out. They would fill most folds, and the standard error would rest on one or two.
LEAST_WEIGHT = 0.01


def own_weights(rows: KeyedRows) -> DiskArray | None:
    """Compute each row's training weight from its age, or return None if the task has no half-life."""
    half_lives = rows.half_lives()
    return None if half_lives is None else weights_of(half_lives)


@dataclass(frozen=True)
class OldWeights:
    """The weights that tonight's half-life gives an earlier model's rows, by their age among themselves.

    So a row counts the same whatever tonight's export has made of it.
    """

    keys: DiskArray
    weights: DiskArray | None

    @classmethod
    def of(cls, earlier: KeyedRows, tonight: KeyedRows) -> "OldWeights":
        """Weigh an earlier model's rows by their age, with the half-life of tonight's rows.

        Their ages go by the same time column if both have it, and else by the order in which they arrived. The rows of
        dev files count as new. If tonight has no half-life, the result has no weights.
        """
        index = earlier.index()
        now = tonight.index()
        if not now.half_lives:
            return cls(earlier.keys(), None)
        typed = TypedRows.of(earlier)
        length = Length.of(now.half_life)
        if index.aged_by == now.aged_by and index.aged_by:
            timeline = Timeline(typed.times(index.aged_by))
        else:
            timeline = Timeline.by_arrival(earlier.nights(), typed.order())
            if now.aged_by is not None:
                length = _in_rows(tonight)
        ages = timeline.half_lives(length, index.training_file_rows - index.counts.forgotten)
        of_dev_files = DiskArray(index.rows - index.training_file_rows, np.float32)
        return cls(earlier.keys(), weights_of(concatenated(ages, of_dev_files)))

    def applied_to(self, reference: pa.Table) -> pa.Table:
        """Give an earlier model's held-out `reference` rows their age weights, and drop those that are too light."""
        if self.weights is None:
            return reference
        own = reference[KEY].to_numpy()
        is_wanted = is_among(self.keys, DiskArray.holding(own))
        wanted_weights = pd.Series(selected(self.weights, is_wanted)[:])
        by_key = wanted_weights.groupby(selected(self.keys, is_wanted)[:]).max()
        weights = by_key.reindex(own, fill_value=0.0).to_numpy()
        return with_weights(reference, weights).filter(weights >= LEAST_WEIGHT)


def _in_rows(rows: KeyedRows) -> Length:
    """Express the half-life as a number of rows: those that are younger than one half-life.

    That suits an earlier model whose rows lack tonight's time column.
    """
    half_lives = rows.half_lives()
    assert half_lives is not None
    return Length.of(sum(int((block < 1).sum()) for block in half_lives.blocks()))
