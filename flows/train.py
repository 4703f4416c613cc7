"""The train flow: plan, fan out, reduce, commit."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from shardfit.configs.schema import Config
from shardfit.flows.runtime.compute import engine_for
from shardfit.flows.runtime.credentials import store_credentials
from shardfit.flows.runtime.hosting import hosted_flow
from shardfit.flows.runtime.progress import Notice, Status, announce
from shardfit.flows.runtime.reporting import store_report
from shardfit.flows.runtime.run_page import RunPage
from shardfit.flows.runtime.snapshots import snapshotted
from shardfit.flows.training.epochs import train_epochs
from shardfit.flows.training.recipe import Recipe, recipe_of, settings_of
from shardfit.flows.training.recovery import run_with_repairs, writing
from shardfit.flows.training.stages import begin_run, is_done
from shardfit.flows.training.summary import summarize, with_refit
from shardfit.kinds.run_spec import RunSpec
from shardfit.reports.trackers import Trackers
from shardfit.storage.models.model_folder import BEFORE_REFIT, copy_model, holds_whole_model
from shardfit.storage.runs.results import TrainResult
from shardfit.storage.runs.run import Run
from shardfit.storage.runs.run_history import REPORT
from shardfit.tasks.engines import Engine


@hosted_flow
def train(config: str | Path | dict[str, Any] | Config, overrides: Sequence[str] = ()) -> TrainResult:
    """Train the model that a config describes, or go on from where its run stopped.

    Args:
        config: The path of a config file, or its settings.
        overrides: Settings to change, each as KEY=VALUE, such as training.max_epochs=5.

    Returns:
        The model's folder, its dev and test metrics, and the path of its report.

    Example:
        >>> result = shardfit.train("income.yaml", ["training.max_epochs=5"])
        >>> print(result.metrics["income"]["dev"])
        >>> model = shardfit.load(result.model)
    """
    settings = settings_of(config, overrides)
    page = RunPage(settings.name, artifacts=settings.tracking.artifacts)
    with store_credentials(settings), snapshotted(settings, "train") as data:
        settings = data.config
        recipe = recipe_of(settings)
        trackers = Trackers(settings)
        with engine_for(settings) as engine:
            spec, run = recipe.open(engine)
            return train_and_report(engine, recipe, spec, run, page, trackers)


def train_and_report(
    engine: Engine, recipe: Recipe, spec: RunSpec, run: Run, page: RunPage, trackers: Trackers
) -> TrainResult:
    """Finish a run, marked so that retrain never removes it, and write its report unless that is up to date."""
    run.keep()
    had_model = is_done(run)
    result = train_to_the_end(engine, recipe, spec, run, page, trackers)
    has_current_report = had_model and run.folder.exists(REPORT)
    if result.report and not has_current_report:
        store_report(engine, recipe.config, run, result.best_epoch)
    return result


def train_to_the_end(
    engine: Engine, recipe: Recipe, spec: RunSpec, run: Run, page: RunPage, trackers: Trackers
) -> TrainResult:
    """Finish a run and any refit of it, and publish the metrics to Prefect and the trackers."""
    page.name(f"run {run.name}")
    with page.showing_progress():
        result = _finish(engine, recipe, spec, run, trackers.log_epochs)
        if refit := recipe.refit(run, spec.data):
            announce(Status(f"Refitting on the dev rows too, up to epoch {result.best_epoch}"))
            refit_spec, refit_run = refit.open(engine)
            refitted = _finish(engine, refit, refit_spec, refit_run, on_epoch=lambda run: None)
            # The refitted model keeps a copy of the one that has not trained on the dev rows.
            before_refit = run.sibling(refitted.run).model_folder(result.best_epoch) / BEFORE_REFIT
            if not holds_whole_model(before_refit, result.weights_sha256):
                copy_model(run.model_folder(result.best_epoch), before_refit)
            result = with_refit(result, refitted)
    page.show_metrics(result)
    for failure in trackers.finish(run, result):
        announce(Notice(failure))
    return result


def _finish(engine: Engine, recipe: Recipe, spec: RunSpec, run: Run, on_epoch: Callable[[Run], None]) -> TrainResult:
    """Complete one run, and return its result."""
    complete_run(engine, recipe, spec, run, on_epoch)
    return summarize(spec, run)


def complete_run(engine: Engine, recipe: Recipe, spec: RunSpec, run: Run, on_epoch: Callable[[Run], None]) -> None:
    """Train what is left of a run. One that is done is only read, and needs no lease."""
    if is_done(run):
        begin_run(engine, spec, run)
    else:
        with writing(run, spec.config.compute):
            work = partial(train_epochs, engine, spec, run, on_epoch)
            run_with_repairs(work, spec, run, partial(recipe.restore, engine))
    run.note_rows(recipe.row_names(spec.data))
