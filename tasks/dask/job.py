"""A job as a Dask task, which keeps its own deadline and gives up once nobody waits for it."""

import faulthandler
import pickle
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import cloudpickle
import torch
from distributed import Client, Future

from shardfit.configs.compute import ComputeConfig
from shardfit.core.cancellation import cancellable
from shardfit.tasks.dask.dask_internals import cancellation_check
from shardfit.tasks.jobs.runner import Job, Result, Work, run_job

_STANDARD_ERROR = 2


def submit_job(
    client: Client, address: str, work: Work[Job, Result], job: Job, compute: ComputeConfig, deadline: float | None
) -> "Future[Any]":
    """Submit a job to the worker at `address`.

    It travels as bytes under a lambda, so the scheduler needs neither shardfit nor PyTorch, and sees no settings.
    """
    return client.submit(
        lambda pickled: pickle.loads(pickled)(),
        cloudpickle.dumps(partial(_run_on_worker, work, job, compute, deadline)),
        key=f"{work.__name__}-{uuid.uuid4().hex}",
        workers=[address],
        resources=compute.wanted_resources or None,
    )


def _run_on_worker(work: Work[Job, Result], job: Job, compute: ComputeConfig, deadline: float | None) -> Result:
    """Run the job under its deadline, and let it stop once the flow has released its task."""

    def timed(job: Job, device: torch.device) -> Result:
        """Do the work, and end this process if it passes the deadline."""
        with _ending_this_process_after(deadline):
            return work(job, device)

    with cancellable(cancellation_check()):
        return run_job(timed, job, compute)


@contextmanager
def _ending_this_process_after(seconds: float | None) -> Iterator[None]:
    """End this process if the block takes longer than `seconds`, and log where it hung.

    faulthandler's timer needs no GIL, so it also ends native code.
    """
    if seconds:
        faulthandler.dump_traceback_later(seconds, exit=True, file=_STANDARD_ERROR)
    try:
        yield
    finally:
        if seconds:
            faulthandler.cancel_dump_traceback_later()
