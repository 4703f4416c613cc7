"""The stages of the train flow around its rounds. Each skips what the store already holds."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean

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
    wanted = [job for job in jobs if is_under_way(job) or not _is_ready(job)]
    announce(Status("Preparing the data" if wanted else "Using the data that was prepared earlier"))
    if wanted:
        # Start the workers now, while a job that began early is still at work.
        engine.workers()
    prepare_step.fan_out(engine, [job for job in wanted if not was_prepared_early(job)])


def _is_ready(job: PrepareJob) -> bool:
    try:
        return job.data().is_whole() and has_rows(job.source)
    except DamageError as damage:
        announce(Notice(f"{damage.finding} The data is prepared again."))
        return False


def is_done(run: Run) -> bool:
    """Whether it has finished, and its model is whole."""
    epoch = run.verdict.best_epoch
    saved = run.verdict.finished and not run.damage and run.saved_model_of(epoch)
    return bool(saved and holds_whole_model(run.model_folder(epoch), saved.weights_sha256))


def begin_run(engine: Engine, spec: RunSpec, run: Run) -> RunSpec:
    """Commit the starting weights if the run has none, and complete the spec from them."""
    pace = spec.pace
    untimely = spec.config.depends_on_timing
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
    if untimely:
        announce(Notice(f"With {' and '.join(untimely)}, the weights depend on timing, so another run will differ."))
    return replace(spec, size=run.start.size, constants=run.start.constants)


def begin_scoring(engine: Engine, spec: RunSpec, run: Run, epoch: int, seconds: float) -> Callable[[], None]:
    """Of an epoch whose rounds are committed and took `seconds`. Call what it returns to commit the dev scores."""
    jobs = evaluate_jobs(spec, epoch, run.checkpoint_of(epoch), "dev")
    return partial(_end_epoch, spec, run, epoch, seconds, jobs, evaluate_step.start(engine, jobs))


def _end_epoch(
    spec: RunSpec, run: Run, epoch: int, seconds: float, jobs: list[EvaluateJob], results: Callable[[], list[Parts]]
) -> None:
    started = time.perf_counter() - seconds
    manifests = run.manifests_of(epoch)
    rows = [sum(manifest.examples.values()) for manifest in manifests]
    scored = (jobs, results())
    tallies = pool(*scored)
    halves = [pool(*scored, half) for half in (False, True)]
    tallies = tuned(tallies, tunings := best_tunings(tallies))
    end = EpochEnd(
        epoch=epoch,
        loss=fmean([manifest.loss for manifest in manifests], rows),
        rows_per_second=sum(rows) / seconds,
        score=epoch_score(tallies, spec.config),
        task_scores={task: tally.score() for task, tally in tallies.items() if tally.has_score},
        dev={task: tally.metrics() for task, tally in tallies.items()},
        halves=half_scores(halves, tunings, spec.config),
        tunings=tunings,
        seconds=_time_counted(spec, time.perf_counter() - started),
    )
    run.end_epoch(end, Evaluation(tasks={task: TaskEvaluation.of(tally) for task, tally in tallies.items()}))
    verdict = run.verdict
    max_epochs = spec.config.training.max_epochs
    seconds_left = 0 if verdict.finished else (max_epochs - epoch) * (time.perf_counter() - started)
    if minutes := spec.config.training.max_minutes:
        seconds_left = min(seconds_left, max(60 * minutes - sum(each.seconds for each in run.epochs), 0))
    announce(EpochDone(end, max_epochs, verdict.best_epoch == epoch, seconds_left, run.checkpoint_of(epoch)))


def _time_counted(spec: RunSpec, seconds: float) -> float:
    """A refit may train the epoch again, and must fit within max_minutes too."""
    is_refitted = any(data.needs_refit for data in spec.data.values())
    return 2 * seconds if is_refitted else seconds


def save_best(engine: Engine, spec: RunSpec, run: Run) -> None:
    epoch = run.verdict.best_epoch
    if not is_done(run):
        if run.saved_model_of(epoch):
            announce(Notice(f"{run.model_folder(epoch)} is damaged, so it is written again."))
        spec = replace(spec, tunings={**spec.tunings, **run.epochs[epoch - 1].tunings})
        job = SaveJob(spec, run.name, epoch, run.checkpoint_of(epoch), run.model_folder(epoch))
        weights_sha256 = save_step(engine, job)
        jobs = evaluate_jobs(spec, epoch, job.checkpoint, "test")
        test = {task: tally.metrics() for task, tally in pool(jobs, evaluate_step.fan_out(engine, jobs)).items()}
        run.commit(SavedModel(epoch=epoch, weights_sha256=weights_sha256, test=test))
