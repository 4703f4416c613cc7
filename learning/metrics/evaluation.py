"""All that is kept of how a model did on one task's rows."""

import math
from typing import Self

from shardfit.configs.metric_names import SKILL
from shardfit.core.records import Record
from shardfit.learning.metrics.tallies import Errors, Metrics, Tally


class TaskEvaluation(Record):
    """A model's results on one task. `rows` counts tokens for a tagger, and `metrics` includes the skill."""

    rows: int
    metrics: Metrics
    evidence: float
    mistakes: Errors = Errors()
    # Where rows differ in weight, how many of equal weight would say as much.
    weighted_rows: float | None = None
    never_predicted: tuple[int, ...] = ()
    shortfall: str | None = None

    @classmethod
    def of(cls, tally: Tally) -> Self:
        """Work out all that is kept of a task's results, from the sums over its rows."""
        metrics = metrics_with_skill(tally)
        return cls(
            rows=tally.rows,
            metrics=metrics,
            evidence=tally.evidence(),
            mistakes=tally.mistakes(),
            weighted_rows=None if tally.effective_rows == tally.rows else tally.effective_rows,
            never_predicted=tally.never_predicted(),
            shortfall=tally.shortfall(),
        )

    @property
    def effective_rows(self) -> float:
        """The number of rows, or if their weights differ, how many of equal weight would say as much."""
        return self.weighted_rows or self.rows

    @property
    def correlation(self) -> float:
        """The correlation of the predictions with the targets. `evidence` holds it in standard errors."""
        return self.evidence / math.sqrt(max(self.effective_rows - 1, 1))

    def without(self, *names: str) -> Self:
        """Return a copy that lacks these metrics."""
        return self.model_copy(
            update={"metrics": {key: each for key, each in self.metrics.items() if key not in names}}
        )

    def in_brief(self) -> Self:
        """Return a copy without the bulky `mistakes`."""
        return self.model_copy(update={"mistakes": Errors()})


class Evaluation(Record):
    """A model's results on each of its tasks."""

    tasks: dict[str, TaskEvaluation]


def metrics_with_skill(tally: Tally) -> Metrics:
    """Compute a tally's metrics, and add its skill if it has one."""
    metrics = tally.metrics()
    if tally.has_score:
        return metrics | {SKILL: tally.score()}
    return metrics
