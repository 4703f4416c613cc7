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
    """Start preparing the data in a fork, where that is safe.

    The flow that runs within the block finds the work under way, and does whatever is left.
    """
    job = _early_job(config)
    if job is None:
        yield
        return
    compute = config.compute.model_copy(update={"device": "cpu"})
    read_end, write_end = os.pipe()
    forks = ProcessPoolExecutor(
        max_workers=1, mp_context=get_context("fork"), initializer=_end_with_the_command, initargs=(read_end, write_end)
    )
    try:
        _under_way[job.source.rows] = forks.submit(run_job, prepare, job, compute)
        # Its memory is freed as soon as it is done.
        forks.shutdown(wait=False)
        yield
    finally:
        _under_way.clear()
        os.close(write_end)
        os.close(read_end)


def is_under_way(job: PrepareJob) -> bool:
    """Tell whether the fork that `head_start` began has taken this job of preparing data."""
    return job.source.rows in _under_way


def was_prepared_early(job: PrepareJob) -> bool:
    """Wait for the fork of `head_start` if it has this job, and tell whether it did the job.

    If the fork was killed, the work is left to the flow. Any other failure is raised.
    """
    early = _under_way.pop(job.source.rows, None)
    if early is None or isinstance(early.exception(), BrokenExecutor):
        return False
    early.result()
    return True


def _early_job(config: Config) -> PrepareJob | None:
    """Return the job to run in a fork, unless that is unsafe or the data is prepared already."""
    if not _may_fork(config):
        return None
    kind = find_kind(config)
    ((task, source),) = rows_for_training(kind).items()
    job = PrepareJob(kind, task, source)
    return None if job.data().exists() else job


def _may_fork(config: Config) -> bool:
    """Tell whether the config has one built-in task on local files, for local workers and a temporary server."""
    # A running server should show the preparation as one of the flow's tasks.
    if sys.platform != "linux" or not may_need_a_server():
        return False
    if config.compute.engine != "dask" or config.compute.is_remote:
        return False
    # Users' code is not run in a fork.
    if len(config.tasks) != 1 or config.model_kind != BUILTIN:
        return False
    # A remote filesystem's thread would not survive the fork.
    if config.credentials or not all(map(is_local, [config.store, *config.file_locations()])):
        return False
    return not (config.queries() or with_delta_queries(config).queries())


def _end_with_the_command(read_end: int, write_end: int) -> None:
    """Make this fork exit when the command closes its end of the pipe, however the command ends."""

    def watch() -> None:
        """Wait until the pipe closes, and exit."""
        os.read(read_end, 1)
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.close(write_end)
    threading.Thread(target=watch, daemon=True).start()
