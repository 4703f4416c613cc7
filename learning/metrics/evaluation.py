"""All that is kept of how a model did on one task's rows."""

import math
from typing import Self

from shardfit.configs.metric_names import SKILL
from shardfit.core.records import Record
from shardfit.learning.metrics.tallies import Errors, Metrics, Tally


class TaskEvaluation(Record):
    """For a task that labels tokens, `rows` counts tokens. `metrics` includes the skill."""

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
        metrics = tally.metrics() | ({SKILL: tally.score()} if tally.has_score else {})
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
        return self.weighted_rows or self.rows

    @property
    def correlation(self) -> float:
        """Of the predictions with the targets."""
        return self.evidence / math.sqrt(max(self.effective_rows - 1, 1))

    def without(self, *names: str) -> Self:
        return self.model_copy(
            update={"metrics": {key: each for key, each in self.metrics.items() if key not in names}}
        )

    def in_brief(self) -> Self:
        return self.model_copy(update={"mistakes": Errors()})


class Evaluation(Record):
    tasks: dict[str, TaskEvaluation]
