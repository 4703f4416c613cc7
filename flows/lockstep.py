"""A round of allreduce: one task on each worker, and all of it again if one is lost."""

import secrets
import time
import uuid
from queue import Empty

from shardfit.configs.errors import LinkError, LostPeerError, ShardfitError
from shardfit.flows.compute import tasks_at_once
from shardfit.flows.progress import Notice, Status, announce
from shardfit.flows.rounds import commit_round
from shardfit.learning.planning import Round
from shardfit.storage.blocks import block_label
from shardfit.storage.mailbox import Mailbox
from shardfit.storage.run import Run
from shardfit.tasks.engines import Engine
from shardfit.tasks.steps import Arrivals, lockstep_step
from shardfit.tasks.work.lockstep import LockstepJob, LockstepResult
from shardfit.tasks.work.setup import Setup


def train_lockstep_round(engine: Engine, setup: Setup, run: Run, round_: Round) -> None:
    started, attempts = time.perf_counter(), setup.config.compute.retries + 1
    for attempt in range(1, attempts + 1):
        try:
            results = _attempt(engine, setup, run, round_)
            break
        except LinkError as error:
            if attempt == attempts:
                raise ShardfitError(
                    f"A worker was lost in each of {attempts} attempts at {round_}. {error} Mend that, or set "
                    "compute.route to store if the network is at fault, and the same command goes on."
                ) from error
            announce(Notice(f"A worker was lost, so {round_} starts again. {error}"))
    route, checkpoint = results[0].route, results[0].checkpoint
    assert checkpoint is not None
    if route not in [last.route for last in run.manifests[-1:]]:
        announce(Status(f"Gradients are combined by way of: {route}"))
    reports = [report for result in results for report in result.reports]
    commit_round(setup, run, round_, checkpoint, reports, started, route=route)


def _attempt(engine: Engine, setup: Setup, run: Run, round_: Round) -> list[LockstepResult]:
    workers = engine.workers(min(len(round_.shards), tasks_at_once()))
    mailbox = Mailbox(setup.blocks, block_label(round_.number, f"mail-{uuid.uuid4().hex[:8]}"))
    secret = secrets.token_bytes()
    arrivals, results, errors = Arrivals(lockstep_step, engine), {}, list[Exception]()
    for rank, worker in enumerate(workers):
        job = LockstepJob(setup, round_, run.checkpoint, mailbox, rank, len(workers), worker.host, secret)
        arrivals.submit(job, worker.strictly())
    while arrivals.pending:
        try:
            job, result = arrivals.wait(setup.config.compute.silence_seconds if errors else None)
            results[job.rank] = result
        except Empty:
            # No link breaks when a peer's machine just vanishes.
            for stuck in arrivals.pending:
                engine.replace(workers[stuck.rank], "still waited for a lost worker")
        except Exception as error:  # noqa: BLE001  Raised below, once the other workers are free.
            errors.append(error)
            mailbox.close()
    if errors:
        # One worker's failure breaks the link of all others, and it is the one to tell of.
        raise min(errors, key=lambda error: (isinstance(error, LinkError), not isinstance(error, LostPeerError)))
    return [results[rank] for rank in sorted(results)]
