"""A challenger's metrics beside the champion's."""

from dataclasses import dataclass

from shardfit.configs.metric_names import Directions, has_direction, is_lower_better
from shardfit.storage.registry.entries import Decision


@dataclass(frozen=True)
class MetricPair:
    task: str
    metric: str
    challenger: float
    champion: float | None
    directions: Directions | None = None

    @property
    def lead(self) -> float:
        """Above 0 where the challenger is better. Some metrics, such as coverage, are neither."""
        if self.champion is None or not has_direction(self.metric, self.directions):
            return 0.0
        change = self.challenger - self.champion
        return -change if is_lower_better(self.metric, self.directions) else change


def compared_metrics(decision: Decision, directions: Directions | None = None) -> list[MetricPair]:
    champion = {task: found.metrics for task, found in decision.champion.items()}
    return [
        MetricPair(task, metric, value, champion.get(task, {}).get(metric), directions)
        for task, found in decision.challenger.items()
        for metric, value in found.metrics.items()
    ]


@dataclass(frozen=True)
class Promise:
    """A metric of the champion's: on its dev rows, and as it was `found` on the rows that came later."""

    task: str
    rows: int
    metric: str
    promised: float
    found: float


def new_row_metrics(decision: Decision) -> list[Promise]:
    return [
        Promise(task, later.rows, metric, promised, later.metrics[metric])
        for task, later in decision.champion_on_new_rows.items()
        for metric, promised in later.promised.items()
        if metric in later.metrics
    ]
