"""Scoring a model on rows that have a named column for each input, and may have been converted for another model."""

import numpy as np
import pandas as pd
import pyarrow as pa

from shardfit.learning.batching.examples import Examples
from shardfit.learning.inputs.number_matrix import as_column
from shardfit.learning.inputs.spelling import spelt_as
from shardfit.learning.inputs.table_features import Features
from shardfit.learning.inputs.text_columns import FREE_TEXT, text_names
from shardfit.learning.metrics.evaluation import TaskEvaluation
from shardfit.learning.metrics.tallies import Tally
from shardfit.learning.networks.network import Network
from shardfit.learning.networks.task_schema import TaskSchema
from shardfit.learning.profiles.profiles import TARGET
from shardfit.learning.targets.row_weights import scoring_weights


def score_rows(network: Network, task: str, rows: pa.Table) -> TaskEvaluation:
    """Evaluate one task of a network on the rows."""
    return TaskEvaluation.of(tally_named_rows(network, task, rows))


def tally_named_rows(network: Network, task: str, rows: pa.Table) -> Tally:
    """Tally the network's predictions for the rows. A column that they lack counts as missing."""
    schema = network.tasks[task]
    examples = encode_inputs(schema, rows) | schema.target.for_scoring(rows[TARGET]) | scoring_weights(rows)
    return network.tally(task, network.infer(task, examples), examples)


def encode_inputs(schema: TaskSchema, rows: pa.Table) -> Examples:
    """Encode the rows' inputs for a task."""
    if isinstance(schema.features, Features):
        rows = as_inputs(rows, schema.features)
    return schema.features.encode(rows)


def as_inputs(rows: pa.Table, features: Features) -> pa.Table:
    """Pick the columns that `features` reads, and cast each to the type that it has there."""
    present = dict(zip(rows.column_names, rows.columns, strict=True))
    numbers = np.full((len(rows), len(features.numbers)), np.nan)
    for position, column in enumerate(features.numbers):
        if column.name in present:
            numbers[:, position] = _as_numbers(present[column.name])
    categories = {
        each.name: _as_categories(present.get(each.name), len(rows), each.levels) for each in features.categories
    }
    texts = {
        name: present.get(name, pa.nulls(len(rows))).cast(FREE_TEXT).fill_null("") for name in text_names(features)
    }
    return pa.table(as_column(numbers) | categories | texts)


def _as_numbers(values: pa.ChunkedArray) -> np.ndarray:
    """Cast a column to floats, with NaN for any value that is no number."""
    return np.asarray(pd.to_numeric(values.to_numpy(), errors="coerce"), dtype=np.float64)


def _as_categories(values: pa.ChunkedArray | None, count: int, levels: tuple[str, ...]) -> pa.Array:
    """Spell values as the `levels` do. With no values, return `count` missing ones."""
    if values is None:
        return pa.nulls(count, pa.string())
    return spelt_as(pa.array(values.to_numpy(), from_pandas=True).cast(pa.string()), pa.array(levels, pa.string()))
