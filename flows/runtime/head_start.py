"""Preparing the data in a fork of the command, while that imports Prefect and its temporary server boots."""

import os
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context

from shardfit.configs.schema import Config
from shardfit.core.locations import is_local
from shardfit.data.datasets.identity import describe_model
from shardfit.data.datasets.parts import in_parts
from shardfit.data.datasets.prepared import Prepared, locate_prepared
from shardfit.data.datasets.task_files import TaskFiles
from shardfit.flows.runtime.local_server import may_need_a_server
from shardfit.kinds.builtin.prepare import PrepareJob, prepare
from shardfit.tasks.jobs.runner import run_job

_under_way: dict[Prepared, Future[None]] = {}


@contextmanager
def head_start(config: Config, files: Mapping[str, TaskFiles]) -> Iterator[None]:
    """The flow that runs within it finds the work under way, and does whatever is left."""
    if not (job := _job(config, files)):
        yield
        return
    compute, (listening, holding) = config.compute.model_copy(update={"device": "cpu"}), os.pipe()
    forks = ProcessPoolExecutor(1, get_context("fork"), _end_with_the_command, (listening, holding))
    try:
        _under_way[job.prepared] = forks.submit(run_job, prepare, job, compute)
        # Its memory is freed as soon as it is done.
        forks.shutdown(wait=False)
        yield
    finally:
        _under_way.clear()
        os.close(holding)
        os.close(listening)


def is_under_way(prepared: Prepared) -> bool:
    return prepared in _under_way


def was_prepared_early(prepared: Prepared) -> bool:
    """It waits. If the fork was killed, the work is left to the flow. Any other failure is raised."""
    if (job := _under_way.pop(prepared, None)) is None or isinstance(job.exception(), BrokenExecutor):
        return False
    job.result()
    return True


def _job(config: Config, files: Mapping[str, TaskFiles]) -> PrepareJob | None:
    """A running server shows the flow's own tasks. A remote filesystem's thread would not survive the fork."""
    compute, urls = (
        config.compute,
        [url for task in config.tasks.values() for each in task.files().values() for url in each],
    )
    is_here = compute.engine == "dask" and not compute.address and all(map(is_local, [config.store, *urls]))
    is_plain = len(files) == len(config.tasks) == 1 and not config.credentials and may_need_a_server()
    if not (is_here and is_plain and sys.platform == "linux"):
        return None
    (own,) = files.values()
    job = PrepareJob(config, own, locate_prepared(config, own, describe_model(config)))
    # Workers share the parts of a large task.
    is_wanted = not job.prepared.exists() and len(in_parts(own.splits["train"])) < 2
    return job if is_wanted else None


def _end_with_the_command(listening: int, holding: int) -> None:
    def watch() -> None:
        os.read(listening, 1)
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.close(holding)
    threading.Thread(target=watch, daemon=True).start()
