"""Preparing the data in a fork of the command, while that imports Prefect and its temporary server boots."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context

from shardfit.configs.schema import Config
from shardfit.configs.task_types import BUILTIN
from shardfit.core.locations import is_local
from shardfit.data.rows.keyed_rows import KeyedRows
from shardfit.data.sql.delta import with_delta_queries
from shardfit.flows.runtime.checks import find_kind
from shardfit.flows.runtime.local_server import may_need_a_server
from shardfit.kinds.jobs import PrepareJob, prepare, rows_for_training
from shardfit.tasks.jobs.runner import run_job

_under_way: dict[KeyedRows, Future[None]] = {}


@contextmanager
def head_start(config: Config) -> Iterator[None]:
    """The flow that runs within it finds the work under way, and does whatever is left."""
    if not (job := _job(config)):
        yield
        return
    compute = config.compute.model_copy(update={"device": "cpu"})
    (listening, holding) = os.pipe()
    forks = ProcessPoolExecutor(1, get_context("fork"), _end_with_the_command, (listening, holding))
    try:
        _under_way[job.source.rows] = forks.submit(run_job, prepare, job, compute)
        # Its memory is freed as soon as it is done.
        forks.shutdown(wait=False)
        yield
    finally:
        _under_way.clear()
        os.close(holding)
        os.close(listening)


def is_under_way(job: PrepareJob) -> bool:
    return job.source.rows in _under_way


def was_prepared_early(job: PrepareJob) -> bool:
    """It waits. If the fork was killed, the work is left to the flow. Any other failure is raised."""
    if (early := _under_way.pop(job.source.rows, None)) is None or isinstance(early.exception(), BrokenExecutor):
        return False
    early.result()
    return True


def _job(config: Config) -> PrepareJob | None:
    """A running server shows the flow's own tasks. A remote filesystem's thread would not survive the fork."""
    compute = config.compute
    urls = [url for task in config.tasks.values() for each in task.files().values() for url in each]
    is_here = compute.engine == "dask" and not compute.is_remote and all(map(is_local, [config.store, *urls]))
    # Users' code is not run in a fork.
    is_plain = len(config.tasks) == 1 and config.model_kind == BUILTIN and not (config.credentials or config.queries())
    is_plain = is_plain and may_need_a_server()
    if not (is_here and is_plain and sys.platform == "linux") or with_delta_queries(config).queries():
        return None
    kind = find_kind(config)
    ((task, source),) = rows_for_training(kind).items()
    job = PrepareJob(kind, task, source)
    return None if job.data().exists() else job


def _end_with_the_command(listening: int, holding: int) -> None:
    def watch() -> None:
        os.read(listening, 1)
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.close(holding)
    threading.Thread(target=watch, daemon=True).start()
