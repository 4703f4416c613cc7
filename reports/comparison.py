"""A challenger's metrics beside the champion's."""

from dataclasses import dataclass

from shardfit.configs.schema import LOWER_IS_BETTER
from shardfit.storage.registry import Decision


@dataclass(frozen=True)
class Comparison:
    task: str
    metric: str
    challenger: float
    champion: float | None

    @property
    def lead(self) -> float:
        """Above 0 where the challenger is better."""
        change = 0.0 if self.champion is None else self.challenger - self.champion
        return -change if self.metric in LOWER_IS_BETTER else change


def compared_metrics(decision: Decision) -> list[Comparison]:
    champion = {task: found.metrics for task, found in decision.champion.items()}
    return [
        Comparison(task, metric, value, champion.get(task, {}).get(metric))
        for task, found in decision.challenger.items()
        for metric, value in found.metrics.items()
    ]
