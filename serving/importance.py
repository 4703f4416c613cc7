"""Permutation importance: how much worse a model scores once a column's values are shuffled among the rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean, pstdev

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from shardfit.configs.metric_names import SKILL, is_lower_better
from shardfit.core.errors import InputError, listed
from shardfit.core.seeds import derive_seed
from shardfit.learning.inputs.table_features import Features
from shardfit.learning.inputs.text_columns import TextTableFeatures, text_names
from shardfit.learning.networks.network import Network
from shardfit.learning.profiles.named_rows import as_inputs
from shardfit.learning.profiles.profiles import TARGET
from shardfit.learning.targets.row_weights import scoring_weights


@dataclass(frozen=True)
class ColumnImportance:
    """The mean loss of score over the shuffles, and its standard deviation."""

    column: str
    importance: float
    deviation: float


@dataclass(frozen=True)
class Explanation:
    """Each column's importance, the highest first. `score` is the metric with no column shuffled."""

    metric: str
    score: float
    rows: int
    columns: tuple[ColumnImportance, ...]


def source_columns(features: Features) -> dict[str, list[str]]:
    """Map each column of a file to the inputs that are made of it, such as a date's parts."""
    parts = {each.name: each.parts for each in features.readings.dates}
    return {
        name: parts.get(name, [name]) for name in (*features.readings.sources(features.names), *text_names(features))
    }


def permutation_importance(network: Network, task: str, rows: pa.Table, metric: str, repeats: int) -> Explanation:
    """Measure how much worse the metric gets when each column is shuffled, `repeats` times.

    `rows` are labelled and converted to the model's types, with each numeric input in a column of its own. All columns
    get the same shuffles, so that they compare fairly.
    """
    scorer = _ShuffleScorer(network, task, rows, metric)
    score = scorer.score(rows)
    sign = -1 if is_lower_better(metric) else 1
    orders = [np.random.default_rng(derive_seed("shuffle", each)).permutation(len(rows)) for each in range(repeats)]
    found = []
    for column, inputs in source_columns(scorer.features).items():
        losses = [sign * (score - scorer.score(each, column)) for each in _shuffled(rows, inputs, orders)]
        found.append(ColumnImportance(column, fmean(losses), pstdev(losses)))
    return Explanation(metric, score, len(rows), tuple(sorted(found, key=lambda each: -each.importance)))


def _shuffled(rows: pa.Table, names: list[str], orders: list[np.ndarray]) -> Iterator[pa.Table]:
    """Yield the rows once for each order, with only these columns put in that order."""
    columns = dict(zip(rows.column_names, rows.columns, strict=True))
    return (pa.table(columns | {name: columns[name].take(order) for name in names}) for order in orders)


class _ShuffleScorer:
    """Scores the same rows again and again, each time with one column changed.

    The outputs of the texts and of the other columns add up, so only the part that changes is worked out again.
    """

    def __init__(self, network: Network, task: str, rows: pa.Table, metric: str) -> None:
        """Encode the rows' targets, texts and other columns once, so that each shuffle only has to be scored."""
        schema = network.tasks[task]
        assert isinstance(schema.features, Features)
        self._network = network.eval()
        self._task = task
        self._metric = metric
        self.features = schema.features
        self._targets = schema.target.for_scoring(rows[TARGET]) | scoring_weights(rows)
        self._others = self._of_others(rows)
        self._texts = self._of_texts(rows)

    def score(self, rows: pa.Table, changed: str | None = None) -> float:
        """Compute the metric on rows in which only the column `changed` differs from the original ones.

        The outputs are the sum of a part from the text columns and a part from the others. Only the part that has
        `changed` is computed again.
        """
        if changed in text_names(self.features):
            outputs = self._others + self._of_texts(rows)
        else:
            outputs = self._of_others(rows) + self._texts
        tally = self._network.tally(self._task, outputs, self._targets)
        if self._metric == SKILL:
            return tally.score()
        metrics = tally.metrics()
        if self._metric not in metrics:
            raise InputError(
                f"The metric is {self._metric!r}, but these rows give {listed([SKILL, *metrics])}. Use one of those."
            )
        return metrics[self._metric]

    def _of_others(self, rows: pa.Table) -> Tensor:
        """Compute what the columns other than texts add to the outputs."""
        features = self.features
        encode = features.encode_others if isinstance(features, TextTableFeatures) else features.encode
        return self._network.infer_without_texts(self._task, encode(as_inputs(rows, features)))

    @torch.no_grad()
    def _of_texts(self, rows: pa.Table) -> Tensor:
        """Compute what the texts add to the outputs."""
        layers = self._network.layers_of(self._task).texts
        if layers is None or not isinstance(self.features, TextTableFeatures):
            return torch.zeros(())
        return layers.infer(self.features.encode_texts(rows), self._network.shared)
