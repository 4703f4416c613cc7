"""How much a model's dev scores are flattered by having its best epoch picked on those very rows.

The dev rows are scored in two halves. The epoch that one half picks is scored on the other, which had no say in it,
and the shortfall from the saved epoch is the estimate. So the gate needs no rows of its own. Thresholds are picked
and tried in the same way.
"""

from collections.abc import Mapping, Sequence
from statistics import fmean

from pydantic import Field

from shardfit.configs.metric_names import Directions, is_lower_better
from shardfit.core.records import Record
from shardfit.learning.metrics.evaluation import TaskEvaluation
from shardfit.learning.metrics.tallies import Metrics

Optimism = dict[str, Metrics]
"""For each task and metric, by how much the score is too good. It is never negative."""


class HalfScores(Record):
    """How an epoch did on one half of the dev rows. `score` is what the best epoch is picked by."""

    score: float | None
    metrics: dict[str, Metrics]
    # For tasks that are tuned on dev: the metrics under the tuning that the other half picks.
    crossed: dict[str, Metrics] = Field(default_factory=dict)


def optimism_of(
    epochs: Sequence[Sequence[HalfScores]], best_epoch: int, directions: Directions | None = None
) -> Optimism:
    """Estimate by how much each dev metric is too good, since the best epoch was picked on the same rows.

    `epochs` has each epoch's scores on two halves of the dev rows. On each half, the saved epoch is compared with the
    epoch, and any thresholds (`crossed`), that the other half would have picked. The estimate is the mean gap, and at
    least 0. It is empty unless every epoch has a score on both halves.
    """
    if not all(len(halves) == 2 and None not in (halves[0].score, halves[1].score) for halves in epochs):
        return {}
    saved = epochs[best_epoch - 1]
    # For each half, its scores at the epoch that the other half picks.
    unbiased = [max(epochs, key=lambda halves: halves[1 - half].score or 0.0)[half] for half in (0, 1)]
    found: Optimism = {}
    for task, metrics in saved[0].metrics.items():
        pairs = [
            (own.metrics.get(task, {}), (other.metrics | other.crossed).get(task, {}))
            for own, other in zip(saved, unbiased, strict=True)
        ]
        found[task] = {}
        for name in metrics:
            if all(name in own and name in other for own, other in pairs):
                gap = fmean(own[name] - other[name] for own, other in pairs)
                found[task][name] = max(_sign(name, directions) * gap, 0.0)
    return found


def less_optimism(
    found: TaskEvaluation, own: Metrics, rivals: Mapping[str, float], directions: Directions | None = None
) -> TaskEvaluation:
    """Worsen a model's metrics by as much as its `own` optimism exceeds its rival's, so that they compare fairly.

    Optimism is how much a dev metric gained from the best epoch being picked on the same rows.
    """
    excess = {name: max(amount - rivals.get(name, 0.0), 0.0) for name, amount in own.items()}
    metrics = {name: value - _sign(name, directions) * excess.get(name, 0.0) for name, value in found.metrics.items()}
    return found.model_copy(update={"metrics": metrics})


def _sign(metric: str, directions: Directions | None) -> int:
    """Return 1 if a higher value of the metric is better, and -1 if a lower one is."""
    return -1 if is_lower_better(metric, directions) else 1
