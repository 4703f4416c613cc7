"""Two models on the same labelled rows."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from shardfit.core.errors import InputError
from shardfit.learning.inputs.spelling import canonical
from shardfit.learning.modules.scores import Scores, metrics_if_defined
from shardfit.learning.targets.base import Target
from shardfit.promotion.groups import PlannedTallies, fold_numbers
from shardfit.promotion.jackknife import Jackknife
from shardfit.promotion.limits import FEWEST_COMPARED_ROWS
from shardfit.serving.module_model import ModuleModel, rows_of
from shardfit.serving.scorer import Location
from shardfit.serving.trained_model import Model, choose_task

# These pass over the rows whose label a model lacks.
_OF_KNOWN_LABELS = ("loss", "auc", "average_precision")


@dataclass(frozen=True)
class _ModelScores:
    """One model's metrics and predictions on the rows."""

    rows: int
    jackknife: Jackknife
    # None for a module that has no output named `prediction`.
    predictions: pa.ChunkedArray | None
    target: Target | None = None


def compare_models(
    a: Model, b: Model, data: pd.DataFrame | Location, task: str | None, read: Sequence[str]
) -> dict[str, Any]:
    """Score two models on the same labelled rows, and return how they differ.

    Each metric has its value for `a` and `b`, and the confidence `interval` of b less a. `changed` is the share of the
    `rows` whose prediction differs, and for numbers `mean_change` is by how much.
    """
    task = choose_task(a.tasks, task)
    subjects = [each.subject(task) for each in (a, b)]
    if subjects[0] != subjects[1]:
        raise InputError(f"A is a model of {subjects[0]}, and B of {subjects[1]}. Give two of the same.")
    first = _score(a, data, task, read)
    second = _score(b, data, task, read)
    if first.rows != second.rows:
        raise InputError(
            f"A finds {first.rows:,} rows in the input, and B {second.rows:,}, so they cannot be paired. "
            "Evaluate each on its own."
        )
    intervals = second.jackknife.intervals_above(first.jackknife)
    unlike = _unlike(first.target, second.target)
    found: dict[str, Any] = {}
    for name, value in first.jackknife.metrics.items():
        if name in second.jackknife.metrics and name not in unlike:
            interval = list(intervals[name]) if name in intervals else None
            found[name] = {"a": value, "b": second.jackknife.metrics[name], "interval": interval}
    if left_out := [name for name in unlike if name in first.jackknife.metrics]:
        a.warn(f"The two differ in their labels or quantiles, so {', '.join(left_out)} cannot be compared.")
    return found | {"rows": first.rows} | _changes(first, second)


def _score(model: Model, data: pd.DataFrame | Location, task: str, read: Sequence[str]) -> _ModelScores:
    """Score a model on folds of the rows, for jackknife confidence intervals, and keep its predictions.

    The input is read twice, first to count its rows.
    """
    if isinstance(model, ModuleModel):
        return _score_module(model, data, task, read)
    counter = model.scorer(task, read)
    rows = sum(map(len, counter.labelled_rows(counter.open_labelled(data, lambda _: None))))
    _require_rows(rows)

    scorer = model.scorer(task, read)
    tallies = PlannedTallies(model.network, task, fold_numbers(rows))
    decoder = model.network.layers_of(task).decoder
    predictions = []
    for _, examples, outputs in scorer.scored(scorer.open_labelled(data, model.warn)):
        tallies.add(outputs, examples)
        predictions.append(decoder.predictions(outputs, examples)["prediction"])
    for sentence in scorer.warnings.sentences():
        model.warn(sentence)
    target = model.network.tasks[task].target
    return _ModelScores(rows, Jackknife.of(tallies.in_order()), pa.chunked_array(predictions), target)


def _score_module(model: ModuleModel, data: pd.DataFrame | Location, task: str, read: Sequence[str]) -> _ModelScores:
    """Score a model of type torch: its metrics, those with each fold of items left out, and its predictions.

    The intervals come from a jackknife, which leaves out one fold of the items at a time. A loss may depend on the
    whole batch, so the metrics themselves come from `evaluate`. There are predictions only if the module has a
    `predict` method that gives a `prediction` column.
    """
    metrics = model.evaluate(data, task, read)
    learner = model.learner
    with model.labelled_items(data, task, read) as whole:
        _require_rows(len(whole))
        items = whole.shuffled()
        numbers = fold_numbers(len(items))
        parts = (items.at(np.flatnonzero(numbers == number)) for number in np.unique(numbers))
        folds = [list(part.scored(learner, model.origin.batch_size)) for part in parts]
        tallies = [Scores.gathered(fold) for fold in folds]
        left_out = []
        for place in range(len(folds)):
            outputs = [batch.outputs for fold in folds[:place] + folds[place + 1 :] for batch in fold]
            rest = reduce(operator.add, tallies[:place] + tallies[place + 1 :])
            left_out.append(rest.metrics() | metrics_if_defined(learner, outputs))
    predictions = None
    if learner.method("predict"):
        if isinstance(data, pd.DataFrame):
            table = pa.Table.from_pylist(model.predict_rows(rows_of(data)))
        else:
            table = pa.concat_tables(model.predict_files(data, task, read), promote_options="permissive")
        if "prediction" in table.column_names:
            predictions = table["prediction"]
    return _ModelScores(len(items), Jackknife(metrics, left_out), predictions)


def _require_rows(rows: int) -> None:
    """Refuse too few rows to compare two models on."""
    if rows < FEWEST_COMPARED_ROWS:
        raise InputError(f"The input has too few labelled rows to compare on: {rows}. Give some hundreds.")


def _unlike(first: Target | None, second: Target | None) -> list[str]:
    """List the metrics that cannot be compared between two models with these targets.

    The targets name some, such as precision if their positive classes differ. If the models know different labels, the
    metrics that skip rows with an unknown label are added, since they would cover different rows.
    """
    if first is None or second is None:
        return []
    names = list(first.metrics_unlike(second))
    if first.labels and set(first.keys.to_pylist()) != set(second.keys.to_pylist()):
        names += _OF_KNOWN_LABELS
    return list(dict.fromkeys(names))


def _changes(first: _ModelScores, second: _ModelScores) -> dict[str, float | None]:
    """Give the share of the rows whose prediction differs, and for a number the mean size of the change."""
    if first.predictions is None or second.predictions is None or len(first.predictions) != len(second.predictions):
        return {"changed": None}
    if pa.types.is_floating(first.predictions.type):
        gaps = np.abs(second.predictions.to_numpy() - first.predictions.to_numpy())
        return {"changed": float(np.mean(gaps > 0)), "mean_change": float(gaps.mean())}
    pairs = zip(_comparable(first.predictions), _comparable(second.predictions), strict=True)
    return {"changed": sum(own != other for own, other in pairs) / len(first.predictions)}


def _comparable(predictions: pa.ChunkedArray) -> list[Any]:
    """Spell predictions alike, since one model may give as the number 1 what another gives as the text 1.0."""
    if pa.types.is_nested(predictions.type):
        return [list(map(str, each)) for each in predictions.to_pylist()]
    return list(canonical(predictions.combine_chunks().cast(pa.string())).to_pylist())
