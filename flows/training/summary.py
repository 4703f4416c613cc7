"""Telling the user how a round, and then the whole run, went."""

from collections import Counter
from collections.abc import Sequence
from statistics import median

from shardfit.flows.runtime.progress import Notice, RoundDone, Status, announce
from shardfit.kinds.run_spec import RunSpec
from shardfit.learning.batching.planning import Round
from shardfit.promotion.remarks import missed_goals, unpredicted_labels
from shardfit.storage.runs.results import TrainResult
from shardfit.storage.runs.run import Run
from shardfit.storage.runs.run_history import REPORT
from shardfit.tasks.jobs.local_steps import Report


def announce_round(spec: RunSpec, run: Run, round_: Round, reports: Sequence[Report]) -> None:
    """Announce the round that was just committed, with a note if it ran in an environment that is new to the run."""
    *earlier, round_end = run.round_ends
    seen = {environment for each in earlier for environment in each.environments}
    fresh = set(round_end.environments) - seen
    if fresh and len(seen | fresh) > 1:
        announce(
            Notice(
                f"This run has now trained under several set-ups ({'; '.join(sorted(seen | fresh))}). "
                "Its weights may differ in their last bits from those of a run under one."
            )
        )
    rate = sum(round_end.examples.values()) / round_end.seconds
    records = tuple(report.records for report in reports)
    max_epochs = spec.config.training.max_epochs
    announce(RoundDone(round_.epoch, round_.epochs_done(1), max_epochs, round_end.loss, rate, records))


def summarize(spec: RunSpec, run: Run) -> TrainResult:
    """Make the result of a finished run, and announce what the user should know about it."""
    verdict = run.verdict
    epochs = run.epochs[: verdict.epochs]
    saved = run.saved_model_of(verdict.best_epoch)
    assert saved is not None
    best = epochs[verdict.best_epoch - 1]
    for task, score in best.task_scores.items():
        if score <= 0:
            announce(
                Notice(
                    f"{task}: on dev, the model is no better than a constant prediction. Check that the columns "
                    "say something about the target, or try a lower training.optimizer.lr or more epochs."
                )
            )
    if verdict.is_out_of_time:
        limit = f"training.max_minutes is {spec.config.training.max_minutes:g}"
        announce(Notice(f"Training stopped after epoch {verdict.epochs}, since {limit}. Raise that to go on."))
    _announce_findings(spec, run, best.epoch)
    round_ends = [round_end for round_end in run.round_ends if round_end.epoch <= verdict.epochs]
    dropped = sum((Counter(round_end.dropped) for round_end in round_ends), Counter[str]())
    for task, rows in dropped.items():
        planned = rows + sum(round_end.examples.get(task, 0) for round_end in round_ends)
        announce(Notice(f"{task}: {rows:,} of the {planned:,} rows of all epochs were dropped with late shards."))
    return TrainResult(
        run=run.name,
        model=str(run.model_folder(best.epoch)),
        epochs=verdict.epochs,
        best_epoch=best.epoch,
        weights_sha256=saved.weights_sha256,
        rows={task: prepared.rows("train") for task, prepared in spec.data.items()},
        dropped_rows={task: dropped[task] for task in spec.data},
        depends_on_timing=spec.config.depends_on_timing,
        rows_per_second=median(epoch.rows_per_second for epoch in epochs),
        metrics={task: {"dev": best.dev.get(task, {}), "test": saved.test.get(task, {})} for task in spec.data},
        report=str(run.folder / REPORT) if spec.config.tracking.report else None,
    )


def _announce_findings(spec: RunSpec, run: Run, epoch: int) -> None:
    """Announce the labels that are never predicted, the goals that were missed, and a chosen threshold."""
    findings = run.evaluation_of(epoch)
    tunings = run.epochs[epoch - 1].tunings
    # A module of the user's own has neither, and no schema.
    named = [task for task, found in findings.items() if found.never_predicted or task in tunings]
    targets = {task: spec.schemas[task].tuned(tunings.get(task, ())).target for task in named}
    for sentence in (*unpredicted_labels(findings, targets), *missed_goals(findings)):
        announce(Notice(sentence))
    for task, target in targets.items():
        thresholds = target.thresholds()
        if len(thresholds) == 1:
            ((label, threshold),) = thresholds.items()
            announce(Status(f"{task}: {label!r} is predicted from a probability of {threshold:.3g} up"))


def with_refit(first: TrainResult, refit: TrainResult) -> TrainResult:
    """Combine a run's result with that of its refit, which trained again with the dev rows included.

    The model is the refit's. The dev scores are the first run's, since the refit has seen those rows.
    """
    metrics = {task: refit.metrics[task] | {"dev": splits["dev"]} for task, splits in first.metrics.items()}
    own = refit.model_dump(include={"model", "weights_sha256", "rows", "dropped_rows"})
    return first.model_copy(update=own | {"metrics": metrics, "refit_run": refit.run})
