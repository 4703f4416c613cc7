"""A Dask cluster on loopback, set up for PyTorch, that answers only this process."""

import logging
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from typing import Any, Protocol

import dask
import torch
from dask.system import CPU_COUNT
from distributed import LocalCluster

from shardfit.configs.compute import ComputeConfig
from shardfit.configs.parallel import ParallelConfig
from shardfit.core.environment import restoring_environment
from shardfit.core.errors import InputError
from shardfit.learning.runtime.devices import choose_device
from shardfit.tasks.dask.keys import temporary_keys
from shardfit.tasks.dask.worker_template import ALLOCATOR_SETTINGS, worker_template

_PRE_SPAWN = "distributed.nanny.pre-spawn-environ"
# Each time that Dask wakes to watch itself, it takes a core from a worker.
_QUIET_SETTINGS = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "10s",
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.scheduler.active-memory-manager.start": False,
}
# Dask would give up for good on a worker that takes 15 seconds to restart, as importing PyTorch can.
_PATIENCE = {"distributed.deploy.lost-worker-timeout": "52 weeks"}
# Dask's HTTP servers ask for no key. They would show its log, and pass requests on to other ports.
_NO_PAGES: dict[str, list[str]] = {"distributed.scheduler.http.routes": [], "distributed.worker.http.routes": []}
# NCCL would listen on the machine's network, and for status queries from any user.
_NCCL_ON_LOOPBACK = {"NCCL_SOCKET_IFNAME": "=lo", "NCCL_RAS_ENABLE": "0"}
_FORKING = {"distributed.worker.multiprocessing-method": "forkserver"}


class EngineConfig(Protocol):
    """The part of a config that says which workers are wanted."""

    @property
    def store(self) -> str:
        """Where they write."""

    @property
    def compute(self) -> ComputeConfig: ...

    @property
    def parallel(self) -> ParallelConfig: ...


class _Cluster(LocalCluster):
    """A local cluster that shows each worker one of the GPUs. A worker that is restarted keeps its own."""

    gpus: Sequence[str] = ()

    def new_worker_spec(self) -> dict[Any, Any]:
        """Describe the next worker to Dask, with an environment that shows it one GPU, taking them in turn."""
        ((number, spec),) = super().new_worker_spec().items()
        env = {}
        if self.gpus:
            env = {"CUDA_VISIBLE_DEVICES": self.gpus[number % len(self.gpus)], **_NCCL_ON_LOOPBACK}
        options = {**spec["options"], "env": env}
        return {number: {**spec, "options": options}}


def visible_gpus(config: EngineConfig) -> list[str]:
    """List the ids of the GPUs to train on, as CUDA_VISIBLE_DEVICES spells them."""
    if choose_device(config.compute.device).type != "cuda":
        return []
    count = torch.cuda.device_count()
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible = chosen.split(",")[:count] if chosen else list(map(str, range(count)))
    wanted = config.compute.gpus
    if wanted and max(wanted) >= count:
        raise InputError(f"compute.gpus is {list(wanted)}, but PyTorch finds {count} here. Use from 0 to {count - 1}.")
    if config.compute.device == "auto":
        # Another model of GPU would give other bits.
        wanted = tuple(gpu for gpu in range(count) if torch.cuda.get_device_name(gpu) == torch.cuda.get_device_name(0))
    return [visible[gpu] for gpu in wanted] if wanted else visible


@contextmanager
def local_cluster(config: EngineConfig) -> Iterator[LocalCluster]:
    """Run local workers for the block: compute.workers, or one for each replica as far as the GPUs or cores allow."""
    gpus = visible_gpus(config)
    capacity = len(gpus) or max(CPU_COUNT // config.compute.threads, 1)
    environment = dask.config.get(_PRE_SPAWN) | ALLOCATOR_SETTINGS
    forking = _FORKING if not gpus and worker_template.serves(config.compute) else {}
    with (
        dask.config.set({_PRE_SPAWN: environment, **_QUIET_SETTINGS, **_PATIENCE, **_NO_PAGES, **forking}),
        # Dask passes settings to workers by changing this process's environment, and leaves them there.
        restoring_environment([*environment, "PYTHONHASHSEED"]),
        _without_rerunning_main(),
        _without_dasks_log(),
        # Dask puts this folder first on the import path. Its default is one that another user may have made.
        tempfile.TemporaryDirectory(prefix="shardfit-dask-", ignore_cleanup_errors=True) as scratch,
        _Cluster(
            n_workers=0,
            threads_per_worker=1,
            host="127.0.0.1",
            security=temporary_keys(),
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False, "local_directory": scratch},
            local_directory=scratch,
            # Dask's limit would pause or kill a worker for memory that Dask does not manage.
            memory_limit=0,
            silence_logs=logging.CRITICAL,
            preload=["shardfit.tasks.dask.worker_setup"],
        ) as cluster,
    ):
        cluster.gpus = gpus
        workers = config.compute.workers or min(config.parallel.replicas, capacity)
        cluster.scale(workers)
        # Awaiting the cluster waits for its workers, and raises if one cannot start.
        cluster.sync(_started, cluster)
        yield cluster


async def _started(cluster: LocalCluster) -> None:
    """Wait until the cluster's workers are up. Dask's `sync` needs this as a coroutine function."""
    await cluster


@contextmanager
def _without_dasks_log() -> Iterator[None]:
    """Silence Dask's log for the block. `silence_logs` misses the handler that Prefect puts on the root logger.

    The nannies still keep their own log, which says how a worker ended.
    """
    dask_log = logging.getLogger("distributed")
    nanny_log = logging.getLogger("distributed.nanny")
    with ExitStack() as undo:
        undo.callback(dask_log.setLevel, dask_log.level)
        undo.callback(nanny_log.setLevel, nanny_log.level)
        undo.callback(setattr, nanny_log, "propagate", nanny_log.propagate)
        dask_log.setLevel(logging.CRITICAL)
        nanny_log.setLevel(logging.INFO)
        nanny_log.propagate = False
        yield


@contextmanager
def _without_rerunning_main() -> Iterator[None]:
    """Keep new workers from importing the caller's script, which then needs no `__main__` guard.

    multiprocessing skips the import when the main module's spec is itself named `__main__`.
    """
    main = sys.modules["__main__"]
    spec = getattr(main, "__spec__", None)
    main.__spec__ = ModuleSpec("__main__", None)
    try:
        yield
    finally:
        main.__spec__ = spec
