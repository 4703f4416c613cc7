"""The train flow: plan, fan out, reduce, commit."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from shardfit.configs.schema import Config
from shardfit.configs.sync_modes import Dispatch
from shardfit.flows.runtime.compute import engine_for
from shardfit.flows.runtime.credentials import store_credentials
from shardfit.flows.runtime.hosting import hosted_flow
from shardfit.flows.runtime.progress import Notice, Status, announce
from shardfit.flows.runtime.reporting import store_report
from shardfit.flows.runtime.run_page import RunPage
from shardfit.flows.runtime.snapshots import snapshotted
from shardfit.flows.training.allreduce import train_allreduce_round
from shardfit.flows.training.asynchronous import AsyncEpochs
from shardfit.flows.training.recipes import Recipe, recipe_of, settings_of
from shardfit.flows.training.recovery import despite_damage, writing
from shardfit.flows.training.rounds import commit_round, rounds_left, rows_in
from shardfit.flows.training.stages import begin_run, end_epoch, is_done, save_best
from shardfit.flows.training.stragglers import train_punctual_shards
from shardfit.flows.training.summary import summarize, with_refit
from shardfit.learning.batching.planning import Round
from shardfit.learning.sync.outer_step import OuterStep
from shardfit.reports.trackers import Trackers
from shardfit.storage.runs.results import TrainResult
from shardfit.storage.runs.run import Run
from shardfit.storage.runs.run_history import REPORT
from shardfit.tasks.engines import Engine
from shardfit.tasks.jobs.reduce import StatesJob, checkpoint_after, reduce_jobs
from shardfit.tasks.jobs.run_spec import RunSpec
from shardfit.tasks.jobs.shard import shard_jobs
from shardfit.tasks.steps import reduce_step, states_step, train_step


@hosted_flow
def train(config: str | Path | dict[str, Any] | Config, overrides: Sequence[str] = ()) -> TrainResult:
    """Train the model that a config describes, or go on from where its run stopped.

    Args:
        config: The path of a config file, or its settings.
        overrides: Settings to change, each as KEY=VALUE, such as training.max_epochs=5.
    """
    settings = settings_of(config, overrides)
    page = RunPage(settings.name, artifacts=settings.tracking.artifacts)
    with store_credentials(settings), snapshotted(settings, "train") as data:
        settings = data.config
        recipe, trackers = recipe_of(settings), Trackers(settings)
        with engine_for(settings) as engine:
            spec, run = recipe.open(engine)
            run.keep()
            had_model = is_done(run)
            result = train_to_the_end(engine, recipe, spec, run, page, trackers)
        if result.report and not (had_model and run.folder.exists(REPORT)):
            store_report(settings, run, result.best_epoch)
    return result


def train_to_the_end(
    engine: Engine, recipe: Recipe, spec: RunSpec, run: Run, page: RunPage, trackers: Trackers
) -> TrainResult:
    page.name(f"run {run.name}")
    with page.showing_progress():
        result = _finish(engine, recipe, spec, run, trackers.log_epochs)
        if refit := recipe.refit(run):
            announce(Status(f"Refitting on all rows, up to epoch {result.best_epoch}"))
            result = with_refit(result, _finish(engine, refit, *refit.open(engine), lambda run: None))
    page.show_metrics(result)
    for failure in trackers.finish(run, result):
        announce(Notice(failure))
    return result


def _finish(engine: Engine, recipe: Recipe, spec: RunSpec, run: Run, on_epoch: Callable[[Run], None]) -> TrainResult:
    """A run that is done is only read, and needs no lease."""
    if is_done(run):
        begin_run(engine, spec, run)
    else:
        with writing(run, spec.config.compute):
            work = partial(train_epochs, engine, spec, run, on_epoch)
            despite_damage(work, spec, run, partial(recipe.restore, engine))
    return summarize(spec, run)


def train_epochs(engine: Engine, spec: RunSpec, run: Run, on_epoch: Callable[[Run], None]) -> None:
    spec = begin_run(engine, spec, run)
    train_epoch = _epoch_trainer(engine, spec, run)
    while not run.verdict.finished:
        epoch = run.verdict.epochs + 1
        # After a resume, the epoch's clock goes on from its committed rounds.
        started = time.perf_counter() - sum(manifest.seconds for manifest in run.manifests_of(epoch))
        train_epoch(epoch)
        end_epoch(engine, spec, run, epoch, started)
        on_epoch(run)
    save_best(engine, spec, run)


def train_round(engine: Engine, spec: RunSpec, run: Run, round_: Round) -> None:
    started, before, parallel = time.perf_counter(), run.checkpoint, spec.config.parallel
    jobs = shard_jobs(spec, round_, before)
    if parallel.drop_stragglers:
        shards = train_punctual_shards(engine, run, jobs)
    else:
        shards = list(filter(None, train_step.fan_out(engine, jobs, engine.places([job.replica for job in jobs]))))
    outer_step = OuterStep(parallel, is_first=not run.rounds_done)
    partitions = reduce_step.fan_out(engine, reduce_jobs(spec, round_, before, shards, outer_step))
    checkpoint, reports = checkpoint_after(before, shards, partitions), [shard.report for shard in shards]
    if parallel.average_optimizer_state:
        states = tuple((shard.optimizer_state, shard.report.targets) for shard in shards)
        mean = states_step(engine, StatesJob(spec, round_, states))
        checkpoint = checkpoint.model_copy(update={"replica_states": (mean,) * parallel.replicas})
    dropped = rows_in(round_.shards) - rows_in(report.shard for report in reports)
    commit_round(spec, run, round_, checkpoint, reports, started, dropped=dropped)


def _epoch_trainer(engine: Engine, spec: RunSpec, run: Run) -> Callable[[int], None]:
    dispatch = spec.config.parallel.mode.dispatch
    if dispatch is Dispatch.ON_ARRIVAL:
        return AsyncEpochs(engine, spec, run)

    def train_rounds(epoch: int) -> None:
        for round_ in rounds_left(spec, run, epoch):
            (train_allreduce_round if dispatch is Dispatch.EACH_STEP else train_round)(engine, spec, run, round_)

    return train_rounds
