"""Which workers are there, fit and free. A thread follows them as they join, leave and fall silent."""

import concurrent.futures
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager
from typing import Any

from distributed import Client, Future, KilledWorker, Security
from distributed.comm.addressing import get_address_host

from shardfit.configs.compute import ComputeConfig
from shardfit.core.cancellation import stop_if_cancelled
from shardfit.core.errors import InputError, LinkError, ShardfitError, StoppedError
from shardfit.core.locations import redacted
from shardfit.tasks.dask.cluster import EngineConfig, local_cluster
from shardfit.tasks.dask.cluster_keeper import Delay
from shardfit.tasks.dask.dask_internals import close_when_idle, jobs_on_workers, restart_worker, workers_of
from shardfit.tasks.dask.inspection import inspect_worker, objection_to
from shardfit.tasks.dask.job import submit_job
from shardfit.tasks.dask.members import DIED, Member, Worker
from shardfit.tasks.dask.own_cluster import OwnCluster
from shardfit.tasks.dask.scheduler import connected, run_on

Notify = Callable[[str], None]

_POLL_SECONDS = 0.5
_WAIT_SLICE = 0.25
# A new worker's first job imports PyTorch, during which it may not answer.
_INSPECTION_SECONDS = 60.0
# After this long, an address that was given up belongs to a new worker.
_ADDRESS_REUSE_SECONDS = 20.0
_QUIET_WAIT = 10.0
_LONGEST_WAIT_MINUTES = 60.0
# How much longer than any wait for workers the run's own scheduler stays up without work.
_IDLE_SECONDS = 900.0
_CLOSE_SECONDS = 8.0
# Time in which this process was stopped says nothing of a worker, so one poll counts for no more silence than this.
_MOST_SILENCE_PER_POLL = 4 * _POLL_SECONDS
_FETCH_FINDINGS_SECONDS = 6.0


class WorkerPool:
    """The workers of a Dask cluster, which it lends to one job each at a time.

    No job starts until the first workers have been inspected, and an unfit one among them is fatal.
    """

    def __init__(self, config: EngineConfig, compute: ComputeConfig, notify: Notify) -> None:
        """Start the thread that opens the cluster and follows its workers. `notify` is told of trouble with them."""
        self._config = config
        self._compute = compute
        self._notify = notify
        self._members: dict[str, Member] = {}
        self._changed = threading.Condition()
        self._wake = threading.Event()
        self._failure: Exception | None = None
        # It opens for jobs once the first workers have been inspected.
        self._is_open = False
        self._is_closed = False
        self._said: set[str] = set()
        self._own: OwnCluster | None = None
        self._device: str | None = None
        # The jobs that have a worker or wait for one, and the most that were wanted at once since the last look.
        self._jobs = 0
        self._demand = 0
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def workers(self, most: int | None, favoured: Collection[Worker]) -> list[Worker]:
        """Wait for usable workers, and return all or the `most` that are preferred, in the order of their names.

        Those that no other flow uses are preferred, and then the `favoured`, which the caller has used before. `most`
        also counts as demand, by which a cluster that this run started is sized.
        """
        preference = self._preference(favoured)
        with self._changed:
            self._demand = max(self._demand, most or 0)
            usable = self._wait_for_usable()
            chosen = {member.worker for member in sorted(usable, key=preference)[:most]}
            return [member.worker for member in usable if member.worker in chosen]

    @contextmanager
    def lending(self, wanted: Worker | None) -> Iterator[Member]:
        """Wait for a free worker, the `wanted` one if that is still there, and reserve it during the block."""
        with self._changed:
            self._jobs += 1
            self._demand = max(self._demand, self._jobs)
        member = None
        try:
            member = self._take(wanted)
            yield member
        finally:
            with self._changed:
                self._jobs -= 1
                if member:
                    member.is_busy = False
                self._changed.notify_all()

    def _take(self, wanted: Worker | None) -> Member:
        """Wait until the wanted worker is free, or any if none is wanted or it is gone, and mark it as busy.

        If the wanted one `is_strict` and is gone, raise LinkError instead.
        """
        preference = self._preference()
        with self._changed:
            while True:
                usable = self._wait_for_usable()
                matching = [each for each in usable if wanted and each.worker.address == wanted.address]
                if wanted and wanted.is_strict and not matching:
                    raise LinkError(f"The worker at {wanted.address} is gone.")
                free = [each for each in matching or usable if not each.is_busy]
                if free:
                    break
                self._changed.wait(_WAIT_SLICE)
            member = min(free, key=preference)
            member.is_busy = True
            member.last_used = time.monotonic()
        return member

    def replace(self, worker: Worker, reason: str) -> None:
        """Give a worker up for this reason, and have it restarted by its nanny, the Dask process that started it."""
        member = self._members.get(worker.address)
        if member and not member.fate:
            member.fate = f"{reason}, so it is being replaced"
            member.since = time.monotonic()
            restart_worker(member.client, worker.address)

    def tell_all(self, function: Callable[[], None]) -> None:
        """Call a function on each usable worker. It waits only a moment for one that does not answer."""
        usable = [each for each in list(self._members.values()) if each.is_usable]
        concurrent.futures.wait([run_on(each.client, each.worker.address, function) for each in usable], _POLL_SECONDS)

    def forget(self, member: Member, fate: str) -> None:
        """Take a worker out of the pool. `fate` says how it was lost, unless that is known already."""
        with self._changed:
            member.fate = member.fate or fate
            if self._members.get(member.worker.address) is member:
                del self._members[member.worker.address]

    def close(self) -> None:
        """Stop following the workers, and wait while any cluster that this run started is closed."""
        self._is_closed = True
        self._wake.set()
        # A scheduler that does not answer must not hold up a stop. Local workers are always waited for.
        self._watcher.join(_CLOSE_SECONDS if self._compute.address else None)

    def _preference(self, favoured: Collection[Worker] = ()) -> Callable[[Member], tuple[int, bool, float]]:
        """Return a sort key for workers: first those that no other flow uses, then the favoured, then the last used."""
        free = [each for each in list(self._members.values()) if each.is_usable and not each.is_busy]
        jobs = jobs_on_workers(free[0].client) if self._compute.address and len(free) > 1 else {}
        others = {each.worker.address: jobs.get(each.worker.address, 0) for each in free}
        return lambda member: (others.get(member.worker.address, 0), member.worker not in favoured, -member.last_used)

    def _wait_for_usable(self) -> list[Member]:
        """Wait for at least one usable worker, and return all, with shorter names first so that 10 follows 9.

        The caller holds `_changed`.
        """
        started = time.monotonic()
        while True:
            stop_if_cancelled()
            if self._failure:
                raise self._failure
            if self._is_closed:
                raise StoppedError("The run ended before this job began.")
            usable = [each for each in self._members.values() if each.is_usable]
            if self._is_open and usable:
                return sorted(usable, key=lambda each: (len(each.name), each.name))
            self._explain_wait(time.monotonic() - started)
            self._changed.wait(_WAIT_SLICE)

    @property
    def _wait_minutes(self) -> float:
        """How long the run may be without any worker before it fails."""
        return self._compute.cluster.wait_minutes if self._compute.cluster else _LONGEST_WAIT_MINUTES

    def _explain_wait(self, seconds: float) -> None:
        """Tell the user why there is no worker after so many `seconds`, and raise if none will come or time is up."""
        delay = self._own.delay if self._own else Delay()
        is_one_coming = any(each.inspection for each in self._members.values())
        if delay.is_hopeless and not is_one_coming:
            fix = "Change compute.cluster.options"
            if self._compute.device == "cuda":
                fix += ", or compute.device, which asks for a GPU"
            raise InputError(f"compute.cluster: no worker can start. {redacted(delay.reason).rstrip('.')}. {fix}.")
        if seconds > 60 * self._wait_minutes:
            fix = "Raise compute.cluster.wait_minutes" if self._own else "Start some"
            sentences = [f"No worker has come in {self._wait_minutes:g} minutes.", redacted(delay.reason)]
            raise ShardfitError(" ".join(filter(None, [*sentences, f"{fix}, and the same command goes on."])))
        if seconds > _QUIET_WAIT and self._compute.is_remote and not is_one_coming:
            self._say_once(f"Waiting for a worker to join the cluster. {redacted(delay.reason)}".strip())

    def _watch(self) -> None:
        """Follow the cluster on the watcher's thread until the pool is closed, connecting again as needed."""
        try:
            while not self._is_closed:
                if self._compute.address:
                    self._follow(self._compute.address, None)
                elif self._compute.cluster:
                    self._follow_own_cluster()
                else:
                    self._follow_local_cluster()
        except Exception as error:  # noqa: BLE001  Raised in each thread that wants a worker.
            self._failure = error
        for member in list(self._members.values()):
            self.forget(member, "was cut off")

    def _follow_local_cluster(self) -> None:
        """Start workers on this machine, and keep track of them until the pool is closed."""
        with local_cluster(self._config) as cluster:
            while not self._is_closed:
                self._follow(cluster.scheduler_address, cluster.security)

    def _follow_own_cluster(self) -> None:
        """Start the cluster of compute.cluster, and follow it for as long as its scheduler answers."""
        most = self._compute.workers or self._config.parallel.replicas
        with closing(OwnCluster(self._compute, most)) as self._own:
            if started := self._own.started(lambda: self._is_closed):
                self._follow(started.address, started.keys)

    def _resize(self, own: OwnCluster) -> None:
        """Ask for the workers that are in demand, and let idle ones go that are not."""
        with self._changed:
            size, spare = own.plan(self._members.values(), max(self._demand, self._jobs))
            self._demand = 0
            for member in spare:
                member.fate = "was let go"
                member.since = time.monotonic()
        own.resize(size, [each.name for each in spare])

    def _follow(self, address: str, keys: Security | None) -> None:
        """Keep the members in step with the scheduler's workers, for as long as one connection to it lasts.

        A failure is raised if the pool has not yet opened for jobs. After that, all members count as lost and this
        returns, so that the caller connects again.
        """
        try:
            with connected(address, self._compute, keys) as client:
                # The run's own cluster then ends by itself if the run can no longer close it.
                if self._own:
                    close_when_idle(client, 60 * self._wait_minutes + _IDLE_SECONDS)
                while not self._is_closed:
                    self._wake.clear()
                    began = time.monotonic()
                    present = workers_of(client, self._compute.silence_seconds)
                    self._update_members(client, present)
                    if self._own:
                        self._resize(self._own)
                    self._wake.wait(_POLL_SECONDS)
                    self._count_silence(min(time.monotonic() - began, _MOST_SILENCE_PER_POLL))
        except (OSError, InputError):
            if not self._is_open:
                raise
            if self._members:
                remedy = "Starting another cluster." if self._own else "Waiting for it to come back."
                self._notify(f"The scheduler does not answer. {remedy}")
            for member in list(self._members.values()):
                self.forget(member, "was cut off with the scheduler")
            self._wake.wait(_POLL_SECONDS)

    def _update_members(self, client: Client, present: dict[str, dict[str, Any]]) -> None:
        """Drop the workers that have left, add new ones, note heartbeats, and open the pool once it is ready.

        A member's `fate` is set once it is given up. If its address is still listed long after that, it is added again
        as a new worker. The pool opens for jobs once no inspection of a new worker is awaited.
        """
        suited = self._with_wanted_resources(present)
        for address, member in list(self._members.items()):
            was_given_up_long_ago = member.fate and time.monotonic() - member.since > _ADDRESS_REUSE_SECONDS
            if address not in suited or was_given_up_long_ago:
                self.forget(member, DIED)
        for address, facts in suited.items():
            member = self._members.get(address) or self._add_member(client, address, facts)
            member.is_taking_work = facts["status"] == "running"
            # One that Dask has paused for its memory never starts the job that it was handed.
            is_stuck = facts["status"] == "paused" and not facts["metrics"].get("task_counts", {}).get("executing")
            if facts["last_seen"] != member.heartbeat and not is_stuck:
                member.heartbeat = facts["last_seen"]
                member.silent_seconds = 0.0
            if member.inspection and member.inspection.done():
                self._judge(member, member.inspection)
        awaited = [each for each in self._members.values() if each.inspection and not each.fate]
        with self._changed:
            # Inspections that are overdue do not hold the others up.
            if all(time.monotonic() - each.since > _INSPECTION_SECONDS for each in awaited):
                self._is_open = True
            self._changed.notify_all()

    def _with_wanted_resources(self, present: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        """Keep the workers that offer compute.resources. If none does, refuse a run that has not begun, or warn."""
        wanted = self._compute.wanted_resources
        suited = {}
        for address, facts in present.items():
            if all(facts["resources"].get(name, 0) >= amount for name, amount in wanted.items()):
                suited[address] = facts
        if present and not suited:
            offer = ",".join(f"{name}={amount:g}" for name, amount in wanted.items())
            lack = (
                f"None of the cluster's workers offers the resources {offer}. Start some with "
                f"`dask worker --resources {offer}`, or change compute.resources."
            )
            if not self._is_open:
                raise InputError(lack)
            self._say_once(lack)
        return suited

    def _add_member(self, client: Client, address: str, facts: dict[str, Any]) -> Member:
        """Add a new worker, and start its inspection. Local workers are copies of this process, and need none."""
        inspection = None
        if self._compute.is_remote:
            inspection = submit_job(client, address, inspect_worker, self._config, self._compute, None)
            inspection.add_done_callback(lambda _: self._wake.set())
        if facts["nthreads"] > 1:
            self._say_once("A worker trains one shard at a time. Start one for each core, with --nthreads 1.")
        member = Member(
            client=client,
            worker=Worker(address, get_address_host(address)),
            name=str(facts["name"]),
            nanny=facts["nanny"],
            first_seen=facts["last_seen"],
            pid=run_on(client, address, os.getpid),
            inspection=inspection,
            is_fit=inspection is None,
        )
        with self._changed:
            self._members[address] = member
        return member

    def _judge(self, member: Member, inspection: "Future[Any]") -> None:
        """Decide from its finished inspection whether a worker may have jobs."""
        member.inspection = None
        if inspection.cancelled() or isinstance(inspection.exception(), KilledWorker | StoppedError):
            self.forget(member, "was cut off")
            return
        if error := inspection.exception():
            fix = "" if isinstance(error, ShardfitError) else ". Install the same shardfit as the flow's on it."
            objection: str | None = f"cannot work: {str(error) or repr(error)}{fix}"
        else:
            try:
                findings = inspection.result(_FETCH_FINDINGS_SECONDS)
            except TimeoutError:
                self.forget(member, DIED)
                return
            objection = objection_to(findings, self._config, self._device)
            if not objection:
                self._device = findings.device
                for slowdown in findings.slowdowns:
                    self._say_once(f"On a worker, {slowdown}")
        if objection:
            self._turn_away(member, objection)
        member.is_fit = not objection

    def _turn_away(self, member: Member, objection: str) -> None:
        """Tell the user that a worker failed its inspection.

        Raise instead while the pool's first inspections are still under way (not `_is_open`), or if the run started its
        own cluster and has no usable worker.
        """
        if not self._is_open:
            raise InputError(f"compute.address: the worker {member} {objection}")
        # The run's own workers are alike, so waiting for another would not help.
        if self._own and not any(each.is_usable for each in self._members.values()):
            raise ShardfitError(f"compute.cluster: the worker {member} {objection}")
        self._notify(f"The worker {member} gets no work, since it {objection}")

    def _count_silence(self, seconds: float) -> None:
        """Replace the workers that have been silent for too long, and add `seconds` to each one's silence."""
        limit = self._compute.silence_seconds
        for member in list(self._members.values()):
            allowed = max(limit, _INSPECTION_SECONDS) if member.inspection else limit
            if member.silent_seconds > allowed:
                if not (member.is_busy or member.fate):
                    self._notify(f"The worker {member} is silent, and is replaced.")
                self.replace(member.worker, f"was silent for {limit:g} seconds")
            member.silent_seconds += seconds

    def _say_once(self, text: str) -> None:
        """Tell the user this text, unless it has been said before."""
        if text not in self._said:
            self._said.add(text)
            self._notify(text)
