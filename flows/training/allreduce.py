"""A round of allreduce: one task on each worker, and all of it again if one is lost."""

import secrets
import time
import uuid
from collections.abc import Callable, Sequence
from queue import Empty

from shardfit.configs.compute import Route
from shardfit.core.cancellation import stop_if_cancelled
from shardfit.core.errors import LinkError, LostPeerError, NcclStartError, ShardfitError
from shardfit.flows.runtime.compute import tasks_at_once
from shardfit.flows.runtime.progress import Notice, Status, announce
from shardfit.flows.training.rounds import FinishedRound, finished_round, rows_in
from shardfit.kinds.run_spec import RunSpec
from shardfit.learning.batching.planning import Round
from shardfit.storage.fs.blocks import block_label
from shardfit.storage.runs.mailbox import Mailbox
from shardfit.storage.runs.run import Run
from shardfit.storage.runs.run_log import RunCheckpoint
from shardfit.tasks.dask.members import Worker
from shardfit.tasks.engines import Engine
from shardfit.tasks.jobs.allreduce import AllReduceJob, AllReduceResult
from shardfit.tasks.jobs.checkpoints import checkpoint_with
from shardfit.tasks.steps import PendingJobs, allreduce_step

_POLL_SECONDS = 0.005


class AllReduceRounds:
    """Trains a run's rounds. If NCCL fails to start, gloo takes its place for the rest of them."""

    def __init__(self, engine: Engine, spec: RunSpec, run: Run) -> None:
        """Start with the configured route by which workers exchange gradients. It becomes gloo if NCCL fails."""
        self._engine = engine
        self._spec = spec
        self._run = run
        self._route = spec.config.compute.route

    def __call__(self, round_: Round, before: RunCheckpoint, meanwhile: Callable[[], None]) -> FinishedRound:
        """Train one round from the checkpoint `before`. `meanwhile` is called once the workers are busy."""
        started = time.perf_counter()
        results = self._train_with_retries(round_, before, meanwhile)
        route = results[0].route
        checkpoint = checkpoint_with(before, [result.stored for result in results])
        round_ends = self._run.round_ends
        if not round_ends or round_ends[-1].route != route:
            announce(Status(f"Gradients are combined by way of: {route}"))
        reports = [report for result in results for report in result.reports]
        return finished_round(round_, checkpoint, reports, started, route=route)

    def _train_with_retries(
        self, round_: Round, before: RunCheckpoint, meanwhile: Callable[[], None]
    ) -> list[AllReduceResult]:
        """Attempt the round until it succeeds, or until it has lost a worker more often than compute.retries allows.

        If NCCL does not start, this and all later rounds use gloo, and that attempt does not count.
        """
        lost_attempts = 0
        while True:
            try:
                return _attempt(self._engine, self._spec, round_, before, self._route, meanwhile)
            except NcclStartError as error:
                self._route = "gloo"
                announce(Notice(f"NCCL did not start, so gradients go by gloo, which is slower. {error}"))
            except LinkError as error:
                lost_attempts += 1
                if lost_attempts > self._spec.config.compute.retries:
                    raise ShardfitError(
                        f"A worker was lost in each of {lost_attempts} attempts at {round_}. {error} Fix that, or set "
                        "compute.route to store if the network is at fault, and the same command goes on."
                    ) from error
                announce(Notice(f"A worker was lost, so {round_} starts again. {error}"))


def _attempt(
    engine: Engine, spec: RunSpec, round_: Round, before: RunCheckpoint, route: Route, meanwhile: Callable[[], None]
) -> list[AllReduceResult]:
    """Run the round once, with a job on each worker, and return the results in the order of their ranks.

    The workers meet through the mailbox, a place in the store. `meanwhile` is called once the jobs are sent. With
    `may_patch`, a checkpoint may store only the changed rows of embedding tables, so an epoch's last round never has
    it.
    """
    workers = engine.workers(min(len(round_.shards), tasks_at_once()))
    mailbox = Mailbox(spec.blocks, block_label(round_.number, f"mail-{uuid.uuid4().hex[:8]}"))
    secret = secrets.token_bytes()
    may_patch = _has_later_round(spec, round_)
    running = PendingJobs(allreduce_step, engine)
    # Every flow takes a shared cluster's workers one by one, in the same order. So no two can each hold a worker that
    # the other waits for.
    for rank, worker in sorted(enumerate(workers), key=lambda pair: pair[1].address):
        job = AllReduceJob(spec, round_, before, mailbox, rank, len(workers), worker.host, route, secret, may_patch)
        running.submit(job, worker.strictly())
        while spec.config.compute.address and not (job.has_begun or running.has_finished_job):
            stop_if_cancelled()
            time.sleep(_POLL_SECONDS)
        if running.has_finished_job:
            break
    meanwhile()
    return _collect(engine, running, workers, mailbox, spec.config.compute.silence_seconds)


def _collect(
    engine: Engine,
    running: PendingJobs[AllReduceJob, AllReduceResult],
    workers: Sequence[Worker],
    mailbox: Mailbox,
    silence_seconds: float,
) -> list[AllReduceResult]:
    """Wait for all jobs of an attempt. If any failed, raise the error that caused the others.

    A failure closes the mailbox, so that the other jobs stop waiting for their peers. Workers that then stay silent for
    `silence_seconds` are replaced.
    """
    results = {}
    errors: list[Exception] = []
    while running.pending:
        try:
            job, result = running.wait(silence_seconds if errors else None)
            results[job.rank] = result
        except Empty:
            # No link breaks when a peer's machine just vanishes.
            for stuck in running.pending:
                engine.replace(workers[stuck.rank], "still waited for a lost worker")
        except Exception as error:  # noqa: BLE001  Raised below, once the other workers are free.
            errors.append(error)
            mailbox.close()
    if errors:
        # One worker's failure breaks the link of all others, and it is the one to tell of.
        raise min(errors, key=_causes_first)
    return [results[rank] for rank in sorted(results)]


def _has_later_round(spec: RunSpec, round_: Round) -> bool:
    """Tell whether another round of the epoch is sure to come. That is not known where round lengths are tuned."""
    if spec.config.parallel.sync_fraction == "auto":
        return False
    return any(each.number > round_.number and rows_in(each.shards) for each in spec.plan(round_.epoch).rounds())


def _causes_first(error: Exception) -> tuple[bool, bool]:
    """Rank an error for sorting: a job's own, then what broke the link, then the broken links that followed."""
    return isinstance(error, LinkError), not isinstance(error, LostPeerError | NcclStartError)
