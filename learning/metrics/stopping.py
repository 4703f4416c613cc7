"""Which epoch is best, and when to stop."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from shardfit.configs.schema import LOWER_IS_BETTER, SKILL, Config
from shardfit.configs.training import LAST_EPOCH, TrainingConfig
from shardfit.core.errors import InputError, listed
from shardfit.learning.metrics.optimism import HalfScores
from shardfit.learning.metrics.tallies import Tally


@dataclass(frozen=True)
class Verdict:
    """Epochs count from 1; before the first, both numbers are 0."""

    epochs: int
    best_epoch: int
    finished: bool


def epoch_score(tallies: Mapping[str, Tally], config: Config) -> float | None:
    """The mean, by task weight, of the tasks' scores or of the monitored metric. Higher is better."""
    score = _score(tallies, config)
    if score is None and config.training.monitor not in (None, LAST_EPOCH):
        raise InputError(
            f"training.monitor is {config.training.monitor!r}, but the dev rows give no such metric. They give "
            f"{listed([f'{task}.{name}' for task in tallies for name in tallies[task].metrics()]) or 'none'}."
        )
    return score


def half_scores(tallies: Mapping[str, Tally], config: Config) -> HalfScores:
    metrics = {task: tally.metrics() | {SKILL: tally.score()} for task, tally in tallies.items()}
    return HalfScores(score=_score(tallies, config), metrics=metrics)


def _score(tallies: Mapping[str, Tally], config: Config) -> float | None:
    if config.training.monitor == LAST_EPOCH:
        return None
    if config.training.monitor is None:
        scores = {task: tally.score() for task, tally in tallies.items()}
    else:
        chosen, _, metric = config.training.monitor.rpartition(".")
        found = {task: tally.metrics() for task, tally in tallies.items() if chosen in ("", task)}
        sign = -1 if metric in LOWER_IS_BETTER else 1
        scores = {task: sign * metrics[metric] for task, metrics in found.items() if metric in metrics}
    return fmean(scores.values(), [config.tasks[task].weight for task in scores]) if scores else None


def judge(scores: Sequence[float | None], training: TrainingConfig) -> Verdict:
    """Replay the stopping rule over each epoch's dev score, up to the epoch at which it stops.

    An epoch with no score counts as the best so far.
    """
    best_epoch, best_score = 0, None
    for epoch, score in enumerate(scores, start=1):
        if score is None or best_score is None or score > best_score:
            best_epoch, best_score = epoch, score
        if epoch >= training.max_epochs or epoch - best_epoch >= training.patience:
            return Verdict(epoch, best_epoch, finished=True)
    return Verdict(len(scores), best_epoch, finished=False)
