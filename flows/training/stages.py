"""The stages of the train flow around its rounds. Each skips what the store already holds."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean

from shardfit.configs.metric_names import split_metric
from shardfit.core.errors import DamageError
from shardfit.flows.runtime.head_start import is_under_way, was_prepared_early
from shardfit.flows.runtime.progress import EpochDone, Notice, Status, announce
from shardfit.kinds.jobs import PrepareJob, has_rows
from shardfit.kinds.run_spec import RunSpec
from shardfit.learning.metrics.evaluation import Evaluation, TaskEvaluation
from shardfit.learning.metrics.stopping import best_tunings, epoch_score, half_scores, tuned
from shardfit.storage.models.model_folder import holds_whole_model
from shardfit.storage.runs.run import Run
from shardfit.storage.runs.run_log import EpochEnd, SavedModel, Start
from shardfit.storage.runs.run_order import put_last
from shardfit.tasks.engines import Engine
from shardfit.tasks.jobs.evaluate import EvaluateJob, Parts, evaluate_jobs, pool
from shardfit.tasks.jobs.save import SaveJob
from shardfit.tasks.steps import evaluate_step, initialize_step, prepare_step, save_step


def prepare_data(engine: Engine, jobs: Sequence[PrepareJob]) -> None:
    """Run the jobs whose rows or prepared data the store lacks.

    To save time, a forked process may have begun a job while Prefect was starting. This waits for such a job, and runs
    it again only if that process was killed.
    """
    wanted = [job for job in jobs if is_under_way(job) or not _is_ready(job)]
    announce(Status("Preparing the data" if wanted else "Using the data that was prepared earlier"))
    if wanted:
        # Start the workers now, while a job that began early is still at work.
        engine.workers()
    prepare_step.fan_out(engine, [job for job in wanted if not was_prepared_early(job)])


def _is_ready(job: PrepareJob) -> bool:
    """Tell whether the store holds the job's rows and prepared data, undamaged."""
    try:
        return job.data().is_whole() and has_rows(job.source)
    except DamageError as damage:
        announce(Notice(f"{damage.finding} The data is prepared again."))
        return False


def is_done(run: Run) -> bool:
    """Tell whether a run has finished, and its saved model is undamaged."""
    if not run.verdict.finished or run.damage:
        return False
    epoch = run.verdict.best_epoch
    saved = run.saved_model_of(epoch)
    return saved is not None and holds_whole_model(run.model_folder(epoch), saved.weights_sha256)


def begin_run(engine: Engine, spec: RunSpec, run: Run) -> RunSpec:
    """Commit the starting weights if the run has none, and announce that it starts, resumes or has finished.

    Returns the spec with the model's size and constants, which only the starting weights tell.
    """
    pace = spec.pace
    timing_settings = spec.config.depends_on_timing
    if not run.started:
        first = initialize_step(engine, spec)
        run.commit(
            Start(
                identity=run.identity,
                # A limit may change while the run goes on, so max_minutes is not among these.
                depends_on_timing=spec.config.parallel.depends_on_timing,
                size=first.size,
                checkpoint=first.checkpoint,
                constants=first.constants,
            )
        )
        if first.inheritance:
            announce(Status(first.inheritance))
    put_last(run.home, run.name)
    if run.verdict.finished:
        announce(Status(f"Run {run.name} has already finished"))
    elif run.rounds_done:
        announce(Status(f"Resuming run {run.name} after round {run.rounds_done}"))
    else:
        sizes = f"replicas {pace.replicas}, shards per epoch {pace.shards_per_epoch}, batch size {pace.batch_size}"
        line = f"Starting run {run.name}: {sizes}"
        if defaults := spec.describe_defaults():
            line += f". Defaults {defaults}"
        announce(Status(line))
    if not spec.config.compute.deterministic:
        announce(Notice("compute.deterministic is false, so on CUDA another run will give other weights."))
    if timing_settings:
        announce(
            Notice(f"With {' and '.join(timing_settings)}, the weights depend on timing, so another run will differ.")
        )
    return replace(spec, size=run.start.size, constants=run.start.constants)


def begin_scoring(engine: Engine, spec: RunSpec, run: Run, epoch: int, seconds: float) -> Callable[[], None]:
    """Start scoring the dev rows for an epoch whose rounds are committed and took `seconds`.

    Call what it returns to wait for the scores and commit them.
    """
    jobs = evaluate_jobs(spec, epoch, run.checkpoint_of(epoch), "dev")
    return partial(_end_epoch, spec, run, epoch, seconds, jobs, evaluate_step.start(engine, jobs))


def _end_epoch(
    spec: RunSpec, run: Run, epoch: int, seconds: float, jobs: list[EvaluateJob], results: Callable[[], list[Parts]]
) -> None:
    """Wait for the dev results, tune any thresholds on them, and commit and announce the epoch."""
    started = time.perf_counter() - seconds
    round_ends = run.round_ends_of(epoch)
    rows = [sum(round_end.examples.values()) for round_end in round_ends]
    parts = results()
    tallies = pool(jobs, parts)
    halves = [pool(jobs, parts, half) for half in (False, True)]
    tunings = best_tunings(tallies)
    tallies = tuned(tallies, tunings)
    end = EpochEnd(
        epoch=epoch,
        loss=fmean([round_end.loss for round_end in round_ends], rows),
        rows_per_second=sum(rows) / seconds,
        score=epoch_score(tallies, spec.config),
        task_scores={task: tally.score() for task, tally in tallies.items() if tally.has_score},
        dev={task: tally.metrics() for task, tally in tallies.items()},
        halves=half_scores(halves, tunings, spec.config),
        tunings=tunings,
        seconds=_time_counted(spec, time.perf_counter() - started),
    )
    run.end_epoch(end, Evaluation(tasks={task: TaskEvaluation.of(tally) for task, tally in tallies.items()}))
    seconds_left = _seconds_left(spec, run, epoch, time.perf_counter() - started)
    is_best = run.verdict.best_epoch == epoch
    training = spec.config.training
    monitored = split_metric(training.monitor, spec.config.tasks)[1] if training.monitor else None
    announce(EpochDone(end, training.max_epochs, is_best, seconds_left, run.checkpoint_of(epoch), monitored))


def _seconds_left(spec: RunSpec, run: Run, epoch: int, epoch_seconds: float) -> float:
    """Estimate the most time that training can still take, if each epoch is as long as this one."""
    if run.verdict.finished:
        return 0
    training = spec.config.training
    seconds = (training.max_epochs - epoch) * epoch_seconds
    if not training.max_minutes:
        return seconds
    spent = sum(each.seconds for each in run.epochs)
    return min(seconds, max(60 * training.max_minutes - spent, 0))


def _time_counted(spec: RunSpec, seconds: float) -> float:
    """Return the seconds that an epoch counts towards max_minutes: double, if a refit may train it again."""
    is_refitted = any(data.needs_refit for data in spec.data.values())
    return 2 * seconds if is_refitted else seconds


def save_best(engine: Engine, spec: RunSpec, run: Run) -> None:
    """Write the best epoch's model folder and score it on the test rows, unless that is done."""
    if is_done(run):
        return
    epoch = run.verdict.best_epoch
    if run.saved_model_of(epoch):
        announce(Notice(f"{run.model_folder(epoch)} is damaged, so it is written again."))
    spec = replace(spec, tunings={**spec.tunings, **run.epochs[epoch - 1].tunings})
    job = SaveJob(spec, run.name, epoch, run.checkpoint_of(epoch), run.model_folder(epoch))
    weights_sha256 = save_step(engine, job)
    jobs = evaluate_jobs(spec, epoch, job.checkpoint, "test")
    tallies = pool(jobs, evaluate_step.fan_out(engine, jobs))
    test = {task: tally.metrics() for task, tally in tallies.items()}
    run.commit(SavedModel(epoch=epoch, weights_sha256=weights_sha256, test=test))
