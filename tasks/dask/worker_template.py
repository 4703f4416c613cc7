"""A process that imports PyTorch once, while the flow starts, and is then forked for each local worker."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import forkserver

from shardfit.configs.compute import ComputeConfig
from shardfit.core.environment import environment_with

ALLOCATOR_SETTINGS = {"MALLOC_TRIM_THRESHOLD_": str(1 << 30), "MALLOC_MMAP_THRESHOLD_": str(32 << 20)}
"""Dask's own setting hands freed memory back to the system at once, which nearly halves PyTorch's speed."""

# What Dask gives the workers that it spawns.
_DASKS_DEFAULTS = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONHASHSEED": "6640",
}


class _Template:
    """A process can have only one, which keeps the environment that it was started in. So it serves a single run."""

    is_offered = _was_started = False

    @contextmanager
    def offered(self, compute: ComputeConfig) -> Iterator[None]:
        # Only on Linux is it safe to fork after such imports, and CUDA does not survive a fork.
        has_use = compute.engine == "dask" and not compute.address and compute.device != "cuda"
        if has_use and sys.platform == "linux" and not self._was_started:
            self._start()
            self.is_offered = self._was_started = True
        try:
            yield
        finally:
            self.is_offered = False

    @staticmethod
    def _start() -> None:
        forkserver.set_forkserver_preload(["shardfit.tasks.dask.template_setup"])
        unset = {name: value for name, value in _DASKS_DEFAULTS.items() if name not in os.environ}
        # The safe path keeps a file in the user's folder from standing in for a library.
        with environment_with(unset | ALLOCATOR_SETTINGS | {"PYTHONSAFEPATH": "1"}):
            forkserver.ensure_running()


worker_template = _Template()
