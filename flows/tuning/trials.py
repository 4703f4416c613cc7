"""Training one trial as far as it deserves, and freeing the disk of those that lost."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial

from shardfit.configs.compute import ComputeConfig
from shardfit.configs.metric_names import SKILL
from shardfit.core.errors import DivergedError, LeaseError
from shardfit.data.datasets.prepared import TaskData
from shardfit.flows.training.epochs import train_epochs
from shardfit.flows.training.recipe import Recipe
from shardfit.flows.training.recovery import owning, run_with_repairs
from shardfit.flows.tuning.space import Values
from shardfit.kinds.run_spec import RunSpec
from shardfit.storage.fs.store import Store
from shardfit.storage.runs.results import Trial, TrialState
from shardfit.storage.runs.run import Run
from shardfit.storage.runs.run_history import RunHistory, is_kept, runs_in
from shardfit.tasks.engines import Engine

ShouldPrune = Callable[[tuple[float, ...]], bool]


class _Settled(Exception):
    """Ends training before a model is saved and tested, which only the best trial needs."""


def train_trial(
    engine: Engine, recipe: Recipe, spec: RunSpec, run: Run, should_prune: ShouldPrune
) -> tuple[TrialState, int]:
    """Train a trial until it is complete, pruned or diverged, and return that state and its number of epochs.

    A run that is already far enough is only read.
    """

    def stop_if_settled(run: Run) -> None:
        """End training after an epoch at which the trial is complete or pruned."""
        if _outcome(run, should_prune):
            raise _Settled

    if not _outcome(run, should_prune):
        with owning(run, spec.config.compute), suppress(_Settled, DivergedError):
            work = partial(train_epochs, engine, spec, run, stop_if_settled, may_be_stopped=True)
            run_with_repairs(work, spec, run, partial(recipe.restore, engine))
    return _outcome(run, should_prune) or ("diverged", run.verdict.epochs)


def _outcome(run: Run, should_prune: ShouldPrune) -> tuple[TrialState, int] | None:
    """Return the state and the epochs of a trial that needs no more training, and else None.

    It replays the epochs, so it is the same for a run that `train` or another search has taken further.
    """
    verdict = run.verdict
    scores = scores_of(run, verdict.epochs)
    # A run that has finished is complete at its last epoch, and not pruned there.
    last_prunable = verdict.epochs - 1 if verdict.finished else verdict.epochs
    for epoch in range(1, last_prunable + 1):
        if should_prune(scores[:epoch]):
            return "pruned", epoch
    return ("complete", verdict.epochs) if verdict.finished else None


def scores_of(run: Run, epochs: int) -> tuple[float, ...]:
    """Return the dev scores of a run's first epochs."""
    return tuple(end.score for end in run.epochs[:epochs] if end.score is not None)


def changes_of(trial: Trial) -> Values:
    """Return the values that a trial sets on top of the config."""
    return {} if trial.is_config else trial.settings


def standard_error(spec: RunSpec, skill: float) -> float:
    """Estimate the standard error of the dev skill, as if the model's errors were normal.

    It is 0 for another metric, whose spread is not known.
    """
    if spec.config.model_kind.has_custom_metrics or spec.config.training.monitor not in (None, SKILL):
        return 0.0
    return (1 - skill) * math.sqrt(2 / sum(each.rows("dev") for each in spec.data.values()))


def best_of(trials: Iterable[Trial]) -> Trial | None:
    """Return the complete trial with the highest score, or the first of several that tie.

    The trial of the config's own settings has a margin added, so that another must beat it by more than luck.
    """
    complete = (each for each in trials if each.state == "complete")
    return max(complete, key=lambda each: max(each.scores) + each.margin, default=None)


def discard_losers(home: Store, trials: Iterable[Trial], best: Trial | None, compute: ComputeConfig) -> None:
    """Delete the checkpoints of all trials but the best.

    Their logs stay. So does all of a run that `train` or `retrain` has a use for.
    """
    losers = {trial.run for trial in trials}
    if best:
        losers.discard(best.run)
    for name in losers:
        folder = home / "runs" / name
        if not (folder / "blocks").names() or is_kept(folder):
            continue
        run = RunHistory(folder)
        if run.saved_models:
            continue
        with suppress(LeaseError), run.lease.held(compute.silence_seconds):
            # Another process may have used the run before the lease was ours.
            if not (is_kept(folder) or run.saved_models):
                run.discard()


def delete_unused_data(home: Store, made: Mapping[str, TaskData]) -> None:
    """Delete the prepared data that was `made` for trials, unless a run that is not discarded uses it.

    `made` has the data by its fingerprint.
    """
    unused = made.keys() & set((home / "prepared").folders())
    if not unused:
        return
    for run in runs_in(home):
        if not run.is_discarded:
            unused -= set(run.prepared.values())
    for fingerprint in unused:
        made[fingerprint].delete()
