"""The process that owns the cluster of `compute.cluster`, and replaces the workers that it loses.

It is apart from the flow so that it can still cancel every job after the flow was killed.
"""

import asyncio
import ipaddress
import logging
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import dask
from distributed import Security, SpecCluster, Status
from distributed.comm.addressing import get_address_host

from shardfit.configs.compute import ComputeConfig
from shardfit.core.errors import InputError, blaming
from shardfit.tasks.dask.cluster_options import is_slurm, options_for, without_options
from shardfit.tasks.dask.slurm import slurm_jobs

# A site's scheduler serves many users, so it is not asked more often.
_POLL_SECONDS = 3.0
_MOST_FAILED_STARTS = 3
_LOG_LINES = 3
_NO_PAGES: dict[str, list[str]] = {"distributed.scheduler.http.routes": []}


@dataclass(frozen=True)
class Started:
    """The address and the TLS keys of a cluster whose scheduler is up."""

    address: str
    keys: Security | None


@dataclass(frozen=True)
class SizeRequest:
    """How many workers the flow wants, and the names of idle ones that it has let go."""

    workers: int
    let_go: Collection[str] = ()


@dataclass(frozen=True)
class Delay:
    """Why a worker has not come, in the words of the site's scheduler. It is empty if none is awaited."""

    reason: str = ""
    is_hopeless: bool = False


class _Keeper:
    """Keeps a cluster at its size, and gives up after several workers in a row have failed to start."""

    def __init__(self, cluster: Any, *, is_slurm: bool) -> None:
        self._cluster = cluster
        self._is_slurm = is_slurm
        self._have_joined: set[str] = set()
        self._failed_starts = 0
        self._last_failure = ""

    def resize(self, request: SizeRequest) -> Delay:
        """Bring the cluster to the size that was requested, and say what holds that up.

        Only a SpecCluster, such as a job queue's, can let named workers go and tell of failed starts. Failed jobs are
        dropped so that the next call submits others. After too many failed starts, the delay is marked as hopeless.
        """
        cluster = self._cluster
        if not isinstance(cluster, SpecCluster):
            cluster.scale(request.workers)
            return Delay()
        # A cluster over SSH has one worker for each host.
        if not cluster.new_spec:
            return Delay()
        self._drop([name for name in cluster.worker_spec if str(name) in request.let_go])
        self._note_joined_workers()
        delay = self._ask_slurm() if self._is_slurm else Delay()
        if self._failed_starts >= _MOST_FAILED_STARTS:
            return Delay(self._last_failure, is_hopeless=True)
        cluster.scale(request.workers)
        try:
            cluster.sync(_submitted, cluster)
        except (OSError, RuntimeError) as error:
            self._note_failed_start(" ".join(str(error).split()))
            for job in cluster.workers.values():
                # Closing the cluster asserts that each job has got somewhere.
                if job.status == Status.created:
                    job.status = Status.failed
            self._drop([name for name, job in cluster.workers.items() if job.status == Status.failed])
            return Delay(self._last_failure)
        return delay

    def _note_joined_workers(self) -> None:
        """Record the workers that have joined. A new one resets the count of failed starts."""
        names = {str(facts["name"]) for facts in list(self._cluster.scheduler_info["workers"].values())}
        if names - self._have_joined:
            self._failed_starts = 0
        self._have_joined |= names

    def _ask_slurm(self) -> Delay:
        """Ask SLURM for the workers' jobs, and return why a worker has not come yet.

        Jobs that have ended are dropped, so that others are submitted. One that ended without its worker joining counts
        as a failed start.
        """
        submitted = {job.job_id: name for name, job in dict(self._cluster.workers).items() if job.job_id}
        try:
            jobs = slurm_jobs(submitted)
        except (OSError, subprocess.SubprocessError) as error:
            return Delay(f"SLURM does not answer: {error}")
        for job in jobs.values():
            if not job.has_ended:
                continue
            name = submitted[job.number]
            # A job with several workers numbers their names.
            has_joined = any(name in (each, each.rpartition("-")[0]) for each in self._have_joined)
            if not has_joined:
                self._note_failed_start(f"{job} {_end_of_log(self._cluster.workers.get(name))}".strip())
            self._drop([name])
        for job in jobs.values():
            if job.state == "PENDING":
                return Delay(str(job), job.will_never_start)
        return Delay(self._last_failure if self._failed_starts else "")

    def _note_failed_start(self, reason: str) -> None:
        """Count a worker that failed to start, and remember why."""
        self._failed_starts += 1
        self._last_failure = reason

    def _drop(self, names: list[Any]) -> None:
        """Remove these workers from the cluster, which cancels their jobs."""
        if names:
            self._cluster.sync(self._cluster.scale_down, names)


async def _submitted(cluster: SpecCluster) -> None:
    """Wait until each worker's job is submitted, and raise if one was refused."""
    await cluster
    await asyncio.gather(*cluster.workers.values())


def _end_of_log(job: Any) -> str:
    """Quote the last lines of a job's error log, if it has one."""
    if job is None or job.log_directory is None:
        return ""
    logs = Path(job.log_directory).glob(f"*-{job.job_id}.*err")
    lines = [line for log in logs for line in log.read_text(errors="replace").splitlines() if line.strip()]
    return f"Its log ends: {' '.join(lines[-_LOG_LINES:])}" if lines else ""


def _start(factory: Callable[..., Any], compute: ComputeConfig, folder: Path) -> Any:
    """Make the cluster, with any failure blamed on compute.cluster."""
    assert compute.cluster is not None
    fault = f"compute.cluster: {compute.cluster.class_name} did not start"
    with blaming(fault, "Check compute.cluster.options against that class's manual"):
        return factory(**options_for(factory, compute, folder))


def _require_privacy(address: str, compute: ComputeConfig) -> None:
    """Refuse a scheduler that other machines can reach without TLS, unless the user chose its security.

    Whoever reaches a scheduler can run code on its workers.
    """
    assert compute.cluster is not None
    if address.startswith(("tls://", "wss://")) or "security" in compute.cluster.options:
        return
    host = get_address_host(address)
    if host == "localhost" or (host[:1].isdigit() and ipaddress.ip_address(host).is_loopback):
        return
    raise InputError(
        f"compute.cluster: {compute.cluster.class_name} listens at {address} without TLS, so anyone who reaches it "
        "could run code on the workers. In a network that you trust, set compute.cluster.options.security to null."
    )


def _run_cluster(flow: Connection, compute: ComputeConfig, shared: Path, request: SizeRequest) -> None:
    """Start the cluster, and keep it at the size that the flow asks for over `flow`, until that connection closes.

    The flow is sent the scheduler's address, and then each new reason for a delay. The workers read their keys from a
    folder in `shared`.
    """
    assert compute.cluster is not None
    with blaming(f"compute.cluster.class is {compute.cluster.class_name!r}, which cannot be imported", "Install it"):
        factory = resolve_name(compute.cluster.class_name)
    shared.mkdir(0o700, parents=True, exist_ok=True)
    with (
        dask.config.set(_NO_PAGES),
        tempfile.TemporaryDirectory(prefix="cluster-", dir=shared, ignore_cleanup_errors=True) as folder,
        _start(factory, compute, Path(folder)) as cluster,
    ):
        _require_privacy(cluster.scheduler_address, compute)
        flow.send(Started(cluster.scheduler_address, getattr(cluster, "security", None)))
        keeper = _Keeper(cluster, is_slurm=is_slurm(factory))
        reported = Delay()
        while True:
            delay = keeper.resize(request)
            if delay != reported:
                flow.send(Delay(without_options(delay.reason, compute.cluster.options), delay.is_hopeless))
                reported = delay
            request = flow.recv() if flow.poll(_POLL_SECONDS) else SizeRequest(request.workers)


def main() -> None:
    """Take the settings from the flow, and run its cluster. The argument is the descriptor of a connection to it."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Dask would log a traceback for each worker that is lost, which the flow tells of in a line.
    logging.disable(logging.ERROR)
    flow = Connection(int(sys.argv[1]))
    try:
        sys.path[:] = flow.recv()
        compute, shared, request = flow.recv()
        try:
            _run_cluster(flow, compute, shared, request)
        except InputError as error:
            flow.send(InputError(without_options(str(error), compute.cluster.options)))
    except (EOFError, ConnectionError, KeyboardInterrupt):
        logging.getLogger(__name__).info("The run has ended, and its cluster is closed.")
