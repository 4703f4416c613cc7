"""Which epoch is best, and when to stop."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median

from shardfit.configs.metric_names import is_lower_better, split_metric
from shardfit.configs.schema import Config
from shardfit.configs.training import LAST_EPOCH, TrainingConfig
from shardfit.core.errors import InputError, listed
from shardfit.learning.metrics.evaluation import metrics_with_skill
from shardfit.learning.metrics.optimism import HalfScores
from shardfit.learning.metrics.tallies import Metrics, Tally, Tuning

# An epoch that lost a worker says little about the next, so its length is the median of so many.
_TIMED_EPOCHS = 5


@dataclass(frozen=True)
class Verdict:
    """Where the stopping rule stands. Epochs count from 1; before the first, both numbers are 0."""

    epochs: int
    best_epoch: int
    finished: bool
    is_out_of_time: bool = False


def check_monitor(config: Config, metric_names: Mapping[str, Sequence[str]]) -> None:
    """Refuse a metric that the tasks will not give, before training is spent on them."""
    offered = [f"{task}.{name}" for task, names in metric_names.items() for name in names]
    monitor = config.training.monitor
    if monitor not in (None, LAST_EPOCH, *offered, *(each.rpartition(".")[2] for each in offered)):
        raise InputError(
            f"training.monitor is {monitor!r}, but the dev rows give no such metric. They give {listed(offered)}."
        )


def epoch_score(tallies: Mapping[str, Tally], config: Config) -> float | None:
    """Average the tasks' scores, or the monitored metric, by task weight. Higher is better."""
    score = _score(tallies, config)
    is_users_choice = config.training.monitor not in (None, LAST_EPOCH, config.model_kind.default_metric)
    if score is None and is_users_choice:
        raise InputError(
            f"training.monitor is {config.training.monitor!r}, but the dev rows give no such metric. They give "
            f"{listed([f'{task}.{name}' for task in tallies for name in tallies[task].metrics()]) or 'none'}."
        )
    return score


def best_tunings(tallies: Mapping[str, Tally]) -> dict[str, Tuning]:
    """Choose the thresholds or shifts of each task that has any."""
    return {task: tuning for task, tally in tallies.items() if (tuning := tally.best_tuning())}


def tuned(tallies: Mapping[str, Tally], tunings: Mapping[str, Tuning]) -> dict[str, Tally]:
    """Return each task's tally as it would be with the thresholds or quantile shifts in its tuning."""
    return {task: tally.under(tunings.get(task, ())) for task, tally in tallies.items()}


def half_scores(
    halves: Sequence[Mapping[str, Tally]], tunings: Mapping[str, Tuning], config: Config
) -> tuple[HalfScores, ...]:
    """Score each half of the dev rows, to estimate later how much choosing on dev flatters the metrics.

    A tuning is a task's thresholds or shifts. A half's `score` uses those that it would pick itself, its `metrics` the
    `tunings` that were picked on all rows, and `crossed` those of the other half.
    """
    own = [best_tunings(half) for half in halves]
    return tuple(
        HalfScores(
            score=_score(tuned(half, picked), config),
            metrics=_with_skill(tuned(half, tunings)),
            crossed=_with_skill({task: half[task].under(others[task]) for task in half if task in others}),
        )
        for half, picked, others in zip(halves, own, reversed(own), strict=True)
        if half
    )


def _with_skill(tallies: Mapping[str, Tally]) -> dict[str, Metrics]:
    """Compute each task's metrics, its skill score among them."""
    return {task: metrics_with_skill(tally) for task, tally in tallies.items()}


def _score(tallies: Mapping[str, Tally], config: Config) -> float | None:
    """Average the tasks' skill, or the monitored metric, by task weight and so that higher is better.

    Return None if the last epoch is kept anyway, or if no task has the monitored metric.
    """
    if config.training.monitor == LAST_EPOCH:
        return None
    if config.training.monitor is None:
        scores = {task: tally.score() for task, tally in tallies.items()}
    else:
        chosen, metric = split_metric(config.training.monitor, config.tasks)
        found = {task: tally.metrics() for task, tally in tallies.items() if chosen in ("", task)}
        sign = -1 if is_lower_better(metric, config.training.directions) else 1
        scores = {task: sign * metrics[metric] for task, metrics in found.items() if metric in metrics}
    if not scores:
        return None
    return fmean(scores.values(), [config.tasks[task].weight for task in scores])


def judge(scores: Sequence[float | None], training: TrainingConfig, seconds: Sequence[float] = ()) -> Verdict:
    """Replay the stopping rule over each epoch's dev score, up to the epoch at which it stops.

    An epoch with no score counts as the best so far. `max_minutes` applies only if each epoch's `seconds` are given.
    """
    best_epoch = 0
    best_score = None
    for epoch, score in enumerate(scores, start=1):
        if score is None or best_score is None or score > best_score:
            best_epoch = epoch
            best_score = score
        if epoch >= training.max_epochs or epoch - best_epoch >= training.patience:
            return Verdict(epoch, best_epoch, finished=True)
        if _is_out_of_time(seconds[:epoch], training.max_minutes):
            return Verdict(epoch, best_epoch, finished=True, is_out_of_time=True)
    return Verdict(len(scores), best_epoch, finished=False)


def _is_out_of_time(seconds: Sequence[float], max_minutes: float | None) -> bool:
    """Whether another epoch, after those that took these `seconds`, would pass the time limit."""
    if not seconds or not max_minutes:
        return False
    return sum(seconds) + median(seconds[-_TIMED_EPOCHS:]) > 60 * max_minutes
