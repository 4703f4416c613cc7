"""The state of a model as a whole: the version in use, how it does, and every night so far."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Self

from shardfit.configs.metric_names import SKILL, split_metric
from shardfit.configs.schema import Config
from shardfit.learning.metrics.tallies import Metrics, headline_of
from shardfit.promotion.decay import has_decayed, is_stale
from shardfit.storage.registry.entries import Decision, Undecided
from shardfit.storage.registry.registry import Registry

Night = Decision | Undecided


@dataclass(frozen=True)
class LatestScores:
    """The scores of a version on the newest rows that any has served, beside those on its dev rows."""

    task: str
    version: int
    rows: int
    # Each metric's name, its value on these rows, and that on the dev rows.
    metrics: Sequence[tuple[str, float, float | None]]
    has_decayed: bool


@dataclass(frozen=True)
class State:
    """What a report opens with: the version in use, its age, its scores and the nights."""

    nights: Sequence[Night]
    # The decision that promoted the version in use.
    promotion: Decision | None
    days: int
    is_stale: bool
    is_rolled_back: bool
    is_current: bool
    waiting: Decision | None
    # Each task, with the gate's metric and its value when that version was promoted.
    held_out: Sequence[tuple[str, str, float]]
    latest: Sequence[LatestScores]

    @property
    def trouble(self) -> Night | None:
        """The last night, if it stopped or failed."""
        if self.nights and self.nights[-1].outcome in ("stopped", "failed"):
            return self.nights[-1]
        return None

    @classmethod
    def of(cls, config: Config, registry: Registry, last: Decision | None = None) -> Self:
        """Describe the model as it is now, or as it was after the night `last`.

        A night is one scheduled retrain. After `last`, the version in use is the one that it promoted, or else the
        champion that it was compared `against`. A decision that waits for approval is shown only if no later night has
        run.
        """
        nights = registry.nights_with_a_killed_one()
        is_current = last is None or last == nights[-1]
        number = registry.champion_number
        now = datetime.now(UTC)
        if last:
            nights = nights[: nights.index(last) + 1]
            number = last.version or last.against
            now = last.at
        promotion = registry.promotions[number] if number else None
        decisions = [night for night in nights if isinstance(night, Decision)]
        newest = max((each.version for each in decisions if each.version), default=0)
        return cls(
            nights=nights,
            promotion=promotion,
            days=(now - promotion.at).days if promotion else 0,
            is_stale=bool(promotion and is_stale(promotion, config.retrain, now)),
            is_rolled_back=number is not None and newest > number,
            is_current=is_current,
            waiting=registry.waiting() if is_current else None,
            held_out=_scores_at_promotion(config, promotion) if promotion else [],
            latest=_latest_scores(config, registry, decisions, promotion) if promotion else [],
        )


def gate_metric(config: Config, task: str, measured: Metrics) -> str:
    """Name the metric that the gate judges a task by.

    That is retrain.metric, unless it names another task as its `owner` or was not measured. Then it is the skill, or
    failing that the loss.
    """
    owner, metric = split_metric(config.retrain.metric or SKILL, config.tasks)
    if owner in ("", task) and metric in measured:
        return metric
    return SKILL if SKILL in measured else "loss"


def champion_dev_scores(registry: Registry, decision: Decision, task: str) -> Metrics:
    """Give the dev scores of the champion that a decision was made against.

    The decision has most of them as `promised`: the scores that the champion was promoted with. The skill comes from
    the record of that champion's own promotion.
    """
    promotion = registry.promotions.get(decision.against or 0)
    found = promotion.challenger[task].metrics if promotion and task in promotion.challenger else {}
    return found | decision.champion_on_new_rows[task].promised


def _scores_at_promotion(config: Config, promotion: Decision) -> list[tuple[str, str, float]]:
    """List each task with the gate's metric, and the promoted model's dev score in it."""
    scores = []
    for task, found in promotion.challenger.items():
        metric = gate_metric(config, task, found.metrics)
        scores.append((task, metric, found.metrics[metric]))
    return scores


def _latest_scores(
    config: Config, registry: Registry, decisions: Sequence[Decision], promotion: Decision
) -> list[LatestScores]:
    """Find the scores of the version in use on the newest rows.

    `promotion` is the decision that made it the champion. If it has met no new rows yet, the scores are those of the
    version that it replaced. Each task gets the gate's metric, and its AUC or else its main metric.
    """
    own = [each for each in decisions if each.against == promotion.version and each.champion_on_new_rows]
    decision = own[-1] if own else promotion
    scores = []
    for task, found in decision.champion_on_new_rows.items():
        on_dev = champion_dev_scores(registry, decision, task)
        usual = "auc" if "auc" in found.metrics else headline_of(found.metrics)
        names = dict.fromkeys([gate_metric(config, task, found.metrics), usual])
        metrics = [(name, found.metrics[name], on_dev.get(name)) for name in names if name and name in found.metrics]
        scores.append(LatestScores(task, decision.against or 0, found.rows, metrics, has_decayed(found)))
    return scores
