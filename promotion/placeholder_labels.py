"""Finding a class label that stands for a missing one, as `unknown` or a form's default does.

A model learns to predict such a label everywhere. The first night with it may do too little harm to show, and after
that night the reference rows have it too.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardfit.learning.metrics.ranking import Ranking
from shardfit.promotion.column_changes import has_become_common
from shardfit.promotion.limits import CLEAR_EVIDENCE, FEWEST_ROWS, KEPT_CORRELATION


class LabelledRows(NamedTuple):
    """Some rows' class numbers, and a function that gives the challenger's probability of a class for each row."""

    labels: NDArray[np.int64]
    probabilities: Callable[[int], NDArray[np.float32]]

    def share(self, label: int) -> float:
        """Give the share of the rows that have this label."""
        return float(np.mean(self.labels == label))

    def separation(self, label: int) -> tuple[float, float] | None:
        """Measure how well the rows with this label are told from the others, or return None if either are too few.

        That is the Gini coefficient, 2 AUC - 1. It comes with its standard error for a model that knows nothing.
        """
        has_it = self.labels == label
        count = int(has_it.sum())
        others = len(has_it) - count
        if min(count, others) < FEWEST_ROWS:
            return None
        ranking = Ranking.of(self.probabilities(label).astype(np.float64), has_it, np.ones(len(has_it)))
        return 2 * ranking.auc() - 1, math.sqrt((len(has_it) + 1) / (3 * count * others))


def placeholder_label(old: LabelledRows, new: LabelledRows, name_of: Callable[[int], str]) -> str | None:
    """Describe a label that was rare in the `old` rows and is common in the `new` ones, whatever their inputs.

    Return None if there is none. A real new class, or one that has grown, can be told from the others by its inputs.
    """
    rows = min(len(old.labels), len(new.labels))
    if not rows:
        return None
    # A negative number is a label that the challenger lacks.
    for label in np.unique(new.labels[new.labels >= 0]).tolist():
        before = old.share(label)
        now = new.share(label)
        if has_become_common(before, now, rows) and _follows_no_input(label, old, new):
            return (
                f"the label {name_of(label)} was in {before:.0%} of the rows, and is in {now:.0%} of the new ones, "
                "whatever their inputs. If it stands for a missing label, leave those rows out."
            )
    return None


def _follows_no_input(label: int, old: LabelledRows, new: LabelledRows) -> bool:
    """Whether the new rows with this label are told from the others far less well than the old ones, or not at all."""
    usual = 1.0
    if on_old_rows := old.separation(label):
        usual, error = on_old_rows
        if usual < CLEAR_EVIDENCE * error:
            # A weak model is no evidence against the data.
            return False
    on_new_rows = new.separation(label)
    return on_new_rows is not None and on_new_rows[0] < KEPT_CORRELATION * usual
