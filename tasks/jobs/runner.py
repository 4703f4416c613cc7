"""Running a job, on a worker or inline."""

import errno
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from shardfit.configs.compute import ComputeConfig
from shardfit.core.cancellation import stop_if_cancelled
from shardfit.core.errors import DeviceError, InputError, ShardfitError
from shardfit.learning.runtime.devices import computing, failure_of
from shardfit.storage.fs.chunk_cache import caching_chunks

Job = TypeVar("Job")
Result = TypeVar("Result")
Work = Callable[[Job, torch.device], Result]
Effort = Callable[[Result], float]

# Threads share PyTorch's generator, so they take turns.
_turn = threading.Lock()


def run_job(work: Work[Job, Result], job: Job, compute: ComputeConfig) -> Result:
    """Run one job at a time, with PyTorch set up for it."""
    with (
        _turn,
        computing(compute) as device,
        caching_chunks(compute),
        _naming_shortages(job),
        _naming_gpu_failures(device),
    ):
        stop_if_cancelled()
        return work(job, device)


@contextmanager
def _naming_gpu_failures(device: torch.device) -> Iterator[None]:
    """Name a failure of the GPU. It shows late, in whichever call comes next, so the device itself is asked."""
    try:
        yield
    except Exception as error:
        if failure := failure_of(device):
            raise DeviceError(
                f"The GPU on {socket.gethostname()} failed, with {failure!r}. If that is an assert, a label or an id "
                "is probably out of range: set compute.device to cpu to see which."
            ) from error
        raise


@contextmanager
def _naming_shortages(job: object) -> Iterator[None]:
    """Turn a lack of disk, of memory or of a deterministic kernel into an error that says what to do."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise ShardfitError(
            f"The disk of {error.filename or tempfile.gettempdir()} on {socket.gethostname()} is full, at {job}. Free "
            "some space or set TMPDIR, and the same command goes on."
        ) from error
    except (MemoryError, RuntimeError) as error:
        # PyTorch has no error class for a lack of memory on a CPU, nor for a missing kernel.
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise ShardfitError(
                f"A worker on {socket.gethostname()} ran out of memory at {job}. Give it more, or run fewer workers "
                "there, and the same command goes on. Raising parallel.sub_models needs less, but starts a new run."
            ) from error
        operation, lacks_kernel, _ = str(error).partition(" does not have a deterministic implementation")
        if lacks_kernel:
            raise InputError(
                f"The model needs {operation}, which does not repeat bit for bit on this device. Use another layer, "
                "or set compute.deterministic to false and do without the same weights."
            ) from error
        raise
