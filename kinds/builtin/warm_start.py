"""What keeps a built-in challenger from starting with the champion's weights."""

from collections.abc import Iterator, Mapping

from shardfit.configs.schema import Config
from shardfit.configs.task import CALIBRATING_ROWS
from shardfit.data.datasets.identity import shape_misfit
from shardfit.data.rows.keyed_rows import KeyedRows
from shardfit.data.values.rows import counted
from shardfit.kinds.builtin.model_view import ModelInputs
from shardfit.kinds.builtin.typed_rows import TypedRows
from shardfit.kinds.protocol import Night, Review


def obstacle_to_a_warm_start(night: Night, inputs: Mapping[str, ModelInputs], review: Review) -> str | None:
    """Give the first reason why training cannot start from the champion's weights, or None if it can.

    `inputs` has the columns that the champion takes in each of its tasks, and `review` the results of the data checks.
    """
    assert night.champion is not None
    config = night.kind.config
    if misfit := shape_misfit(config, night.champion.stored):
        return f"{misfit} in the champion"
    if not review.can_run_champion:
        return "the factory has changed"
    for task, rows in night.rows.items():
        if task in inputs and (obstacle := next(_obstacles_in_a_task(inputs[task], rows, config), None)):
            return obstacle
    if any(each.is_harmful for each in review.findings):
        return "the data has changed too much for the champion's scaling"
    return None


def _obstacles_in_a_task(inputs: ModelInputs, rows: KeyedRows, config: Config) -> Iterator[str]:
    """Yield each reason why one task's challenger cannot start from the champion."""
    counts = rows.index().counts
    has_too_few = config.retrain.incremental and counts.update_dev < min(counts.dev, CALIBRATING_ROWS)
    if has_too_few and inputs.schema.target.is_tuned_on_dev:
        yield f"an update would set thresholds or quantiles on only {counted(counts.update_dev)}"
    for column in inputs.retired_columns:
        yield f"the column {column!r} is now ignored, but is an input in the champion"
    typed = TypedRows.of(rows)
    for column in inputs.further_columns(typed):
        yield f"the champion does not take the column {column!r}"
    for column in inputs.recoded_columns(typed):
        yield f"the column {column!r} holds numbers, where the champion takes words"
