"""Row weights, from their column to the loss and the tallies.

Training weights are scaled to a mean of 1 over all training rows, not within a batch. A mean over rows of weight times
loss, pooled by row counts as in any reduce, is then exactly the weighted mean over all of them.
"""

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from shardfit.learning.batching.examples import Examples
from shardfit.learning.metrics.tallies import Floats
from shardfit.learning.runtime.devices import moved

WEIGHT = " weight"
"""The weights' name among converted columns. No input has it, since names are trimmed."""

# In place of 0, so that a part of the rows that all weigh nothing still has metrics.
_LEAST_SCORED_WEIGHT = 1e-60


def total_weight(rows: pa.Table) -> float:
    """Sum the rows' weights, which are 1 if they have none."""
    return float(rows[WEIGHT].to_numpy().sum()) if WEIGHT in rows.column_names else len(rows)


def with_weights(rows: pa.Table, factors: Floats) -> pa.Table:
    """Multiply the rows' weights, which are 1 if they have none."""
    if WEIGHT not in rows.column_names:
        return rows.append_column(WEIGHT, pa.array(factors))
    return rows.set_column(rows.column_names.index(WEIGHT), WEIGHT, pa.array(rows[WEIGHT].to_numpy() * factors))


def rows_that_count(rows: pa.Table) -> pa.Table:
    """Drop the rows whose weight is 0."""
    return rows.filter(rows[WEIGHT].to_numpy() > 0) if WEIGHT in rows.column_names else rows


def scoring_weights(rows: pa.Table) -> Examples:
    """Encode the rows' weights as they are, if they have any."""
    return {"weight": torch.tensor(rows[WEIGHT].to_numpy())} if WEIGHT in rows.column_names else {}


def training_weights(rows: pa.Table, mean: float) -> Examples:
    """Encode the rows' weights, divided by their `mean` over all training rows."""
    return {name: (weights / mean).float() for name, weights in scoring_weights(rows).items()}


def weighted_mean(losses: Tensor, examples: Examples) -> Tensor:
    """Average the rows' losses, each times its weight."""
    if "weight" in examples:
        losses = losses * moved(examples["weight"], losses.device)
    return losses.mean()


def weights_of(examples: Examples) -> Floats:
    """Return the rows' weights for a tally: ones if they have none, and never quite 0."""
    if "weight" not in examples:
        return np.ones(len(examples["target"]))
    return examples["weight"].double().clamp_min(_LEAST_SCORED_WEIGHT).numpy()
