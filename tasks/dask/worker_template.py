"""A process that imports PyTorch once, while the flow starts, and is then forked for each local worker."""

import multiprocessing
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
# Dask, pytest and PyTorch set these as they go.
_OF_NO_EFFECT = {"__DASK_PARENT_PID", "PYTEST_CURRENT_TEST", "TORCHINDUCTOR_CACHE_DIR"}


class _Template:
    """The forkserver that local workers are forked from.

    A process can have only one, which keeps the environment that it was started in.
    """

    _is_offered = False
    _started_in: object = None

    @contextmanager
    def offered(self, compute: ComputeConfig) -> Iterator[None]:
        """Start the template now, and have the run within the block use it.

        The template is the forkserver that local workers are forked from, with PyTorch already imported. Nothing
        changes for settings or systems that cannot use it.
        """
        self._is_offered = self._is_ready(compute)
        try:
            yield
        finally:
            self._is_offered = False

    def serves(self, compute: ComputeConfig) -> bool:
        """Tell whether workers can be forked from the template, and start it if so.

        The template is a forkserver with PyTorch already imported, and a process can have only one. So a program whose
        own start method is forkserver is left alone, unless `offered` has already started the template.
        """
        method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
        return self._is_offered or (method != "forkserver" and self._is_ready(compute))

    def _is_ready(self, compute: ComputeConfig) -> bool:
        """Start the template if none runs, and tell whether it was started by this process in this environment.

        The template is multiprocessing's fork server, from which local workers are forked with their imports done.
        Return False at once for settings or systems that cannot use it.
        """
        # Only on Linux is it safe to fork after such imports, and CUDA does not survive a fork.
        if compute.engine != "dask" or compute.is_remote or compute.device == "cuda" or sys.platform != "linux":
            return False
        environment = {name: value for name, value in os.environ.items() if name not in _OF_NO_EFFECT}
        now = (os.getpid(), environment)
        if forkserver._forkserver._forkserver_pid is None:  # type: ignore[attr-defined]
            self._start()
            self._started_in = now
        return self._started_in == now

    @staticmethod
    def _start() -> None:
        """Start the forkserver, with PyTorch preloaded and the environment that Dask would give a worker."""
        forkserver.set_forkserver_preload(["shardfit.tasks.dask.template_setup"])
        unset = {name: value for name, value in _DASKS_DEFAULTS.items() if name not in os.environ}
        # The safe path keeps a file in the user's folder from standing in for a library.
        with environment_with(unset | ALLOCATOR_SETTINGS | {"PYTHONSAFEPATH": "1"}):
            forkserver.ensure_running()


worker_template = _Template()
