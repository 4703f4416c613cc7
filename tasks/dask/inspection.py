"""Checking a worker of a cluster before it gets any work."""

import ctypes
import hashlib
import os
import platform
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path

import dask
import numpy as np
import torch

from shardfit.configs.schema import Config
from shardfit.learning.runtime.edits import source_hashes
from shardfit.storage.fs.store import PROBE, Store
from shardfit.tasks.dask.cluster import EngineConfig
from shardfit.tasks.dask.dask_internals import stop_profiling_and_pausing
from shardfit.tasks.dask.worker_template import ALLOCATOR_SETTINGS

_THIS_PROCESS = uuid.uuid4().hex
_WORKERS_CODE = ("core", "configs", "learning", "storage", "data", "promotion", "serving", "kinds", "tasks.jobs")
_TRIM = "MALLOC_TRIM_THRESHOLD_"
# glibc's numbers for the allocator's settings.
_MALLOPT = {_TRIM: -1, "MALLOC_MMAP_THRESHOLD_": -3}


@dataclass(frozen=True)
class Inspection:
    """What a worker reports of itself.

    Attributes:
        process: An id of its process, which tells a worker that is only a thread of the flow.
        versions: The versions of its libraries, and the hashes of its code.
        probe: The name of a file that it wrote to the store.
        device: The type of device that it would train on.
        slowdowns: A sentence for each of its settings that slows training.
    """

    process: str
    versions: dict[str, str]
    probe: str
    device: str
    slowdowns: tuple[str, ...]


def inspect_worker(config: EngineConfig, device: torch.device) -> Inspection:
    """Describe the worker that this runs on. It leaves a file in the store, which the flow must find there.

    A worker of the run's own cluster is tuned for speed here. On a shared cluster, slow settings are only reported.
    """
    probe = f"{PROBE}{uuid.uuid4().hex}"
    _shared_folder(config).write(probe, b"probe", durable=False)
    _shared_folder(config).read(probe)
    slowdowns: tuple[str, ...] = ()
    if config.compute.cluster:
        _set_up_worker()
    else:
        slowdowns = tuple(_slowdowns(config, device))
    return Inspection(_THIS_PROCESS, _versions(config), probe, device.type, slowdowns)


def objection_to(findings: Inspection, config: EngineConfig, device: str | None) -> str | None:
    """Say why an inspected worker cannot be used and what to do, as the end of a sentence, or return None if it can.

    `device` is that of the earlier workers. The file that the worker left in the store is deleted.
    """
    is_shared = _shared_folder(config).exists(findings.probe)
    _shared_folder(config).delete([findings.probe])
    if findings.process == _THIS_PROCESS:
        return "is a thread of this process. Start workers as processes, or set compute.engine to inline."
    for name, own in _versions(config).items():
        theirs = findings.versions.get(name)
        if theirs != own:
            return f"has {name} {theirs}, but the flow has {own}. Install the same on both, and restart the worker."
    if device and findings.device != device:
        return f"trains on {findings.device}, and the others on {device}. Set compute.device, or ask for like machines."
    if not is_shared:
        return f"has a {Store(config.store)} of its own. Use a bucket or a disk that the flow and all workers share."
    return None


def _set_up_worker() -> None:
    """Tune a running worker's allocator and Dask settings, since not every cluster class can pass variables on."""
    if platform.libc_ver()[0] == "glibc":
        for name, number in _MALLOPT.items():
            ctypes.CDLL(None).mallopt(number, int(ALLOCATOR_SETTINGS[name]))
    stop_profiling_and_pausing()


def _shared_folder(config: EngineConfig) -> Store:
    """Return the folder that the flow and all workers must share."""
    return Store(config.store) / config.name if isinstance(config, Config) else Store(config.store)


def _versions(config: EngineConfig) -> dict[str, str]:
    """Return this process's versions of all that must be the same on the flow and on its workers."""
    versions = {
        "Python": ".".join(platform.python_version_tuple()[:2]),
        # The flow may have the CPU build of a GPU worker's release.
        "torch": torch.__version__.partition("+")[0],
        "numpy": np.__version__,
        "shardfit's code": _code_hash(),
    }
    if isinstance(config, Config):
        for key, source_hash in source_hashes(config).items():
            versions[f"{key}'s code"] = source_hash
    return versions


@cache
def _code_hash() -> str:
    """Hash the source that workers run. A version number would miss two checkouts of one release."""
    folders = (Path(import_module(f"shardfit.{name}").__path__[0]) for name in _WORKERS_CODE)
    source = b"".join(path.read_bytes() for folder in folders for path in sorted(folder.rglob("*.py")))
    return hashlib.sha256(source).hexdigest()[:12]


def _slowdowns(config: EngineConfig, device: torch.device) -> Iterator[str]:
    """Yield a sentence for each of this worker's settings that slows training, with its fix."""
    if config.compute.device == "auto" and device.type == "cpu" and torch.cuda.is_available():
        yield "a GPU stays idle, since auto takes a cluster's CPUs. Set compute.device to cuda to train on GPUs alone."
    trim = os.environ.get(_TRIM, "")
    if trim.isdecimal() and int(trim) < int(ALLOCATOR_SETTINGS[_TRIM]):
        wanted = " and ".join(f"{name}={value}" for name, value in ALLOCATOR_SETTINGS.items())
        yield f"{_TRIM} is {trim}, which can halve PyTorch's speed on a CPU. Start workers with {wanted}."
    if dask.config.get("distributed.worker.profile.enabled"):
        yield "Dask's profiler slows training. Start workers with DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED=False."
