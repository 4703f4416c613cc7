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
from shardfit.tasks.dask.cluster import Workforce, local_cluster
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
_GRUDGE_SECONDS = 20.0
_QUIET_WAIT = 10.0
_LONGEST_WAIT_MINUTES = 60.0
# How much longer than any wait for workers the run's own scheduler stays up without work.
_IDLE_SECONDS = 900.0
_CLOSE_SECONDS = 8.0


class WorkerPool:
    """No job starts until the first workers have been inspected, and an unfit one among them is fatal."""

    def __init__(self, config: Workforce, compute: ComputeConfig, notify: Notify) -> None:
        self._config = config
        self._compute = compute
        self._notify = notify
        self._members: dict[str, Member] = {}
        self._changed = threading.Condition()
        self._news = threading.Event()
        self._failure: Exception | None = None
        self._is_open = False
        self._is_closed = False
        self._said = set[str]()
        self._own: OwnCluster | None = None
        self._device: str | None = None
        # The jobs that have a worker or wait for one, and the most that were wanted at once since the last look.
        self._jobs = 0
        self._demand = 0
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def workers(self, most: int | None, favoured: Collection[Worker]) -> list[Worker]:
        preference = self._preference(favoured)
        with self._changed:
            self._demand = max(self._demand, most or 0)
            usable = self._usable()
            chosen = {member.worker for member in sorted(usable, key=preference)[:most]}
            return [member.worker for member in usable if member.worker in chosen]

    @contextmanager
    def lending(self, wish: Worker | None) -> Iterator[Member]:
        """Wait for a free worker, and keep it for one job."""
        with self._changed:
            self._jobs += 1
            self._demand = max(self._demand, self._jobs)
        member = None
        try:
            member = self._take(wish)
            yield member
        finally:
            with self._changed:
                self._jobs -= 1
                if member:
                    member.is_busy = False
                self._changed.notify_all()

    def _take(self, wish: Worker | None) -> Member:
        preference = self._preference()
        with self._changed:
            while True:
                usable = self._usable()
                wished = [each for each in usable if wish and each.worker.address == wish.address]
                if wish and wish.is_strict and not wished:
                    raise LinkError(f"The worker at {wish.address} is gone.")
                if member := min((each for each in wished or usable if not each.is_busy), key=preference, default=None):
                    break
                self._changed.wait(_WAIT_SLICE)
            member.is_busy = True
            member.favour = time.monotonic()
        return member

    def replace(self, worker: Worker, reason: str) -> None:
        if (member := self._members.get(worker.address)) and not member.fate:
            member.fate = f"{reason}, so it is being replaced"
            member.since = time.monotonic()
            restart_worker(member.client, worker.address)

    def tell_all(self, deed: Callable[[], None]) -> None:
        """It waits only a moment for a worker that does not answer."""
        usable = [each for each in list(self._members.values()) if each.is_usable]
        concurrent.futures.wait([run_on(each.client, each.worker.address, deed) for each in usable], _POLL_SECONDS)

    def forget(self, member: Member, fate: str) -> None:
        with self._changed:
            member.fate = member.fate or fate
            if self._members.get(member.worker.address) is member:
                del self._members[member.worker.address]

    def close(self) -> None:
        self._is_closed = True
        self._news.set()
        # A scheduler that does not answer must not hold up a stop. Local workers are always waited for.
        self._watcher.join(_CLOSE_SECONDS if self._compute.address else None)

    def _preference(self, favoured: Collection[Worker] = ()) -> Callable[[Member], tuple[int, bool, float]]:
        """Workers that no other flow is using come first, then the favoured, then the last used, which are warm."""
        free = [each for each in list(self._members.values()) if each.is_usable and not each.is_busy]
        jobs = jobs_on_workers(free[0].client) if self._compute.address and len(free) > 1 else {}
        others = {each.worker.address: jobs.get(each.worker.address, 0) for each in free}
        return lambda member: (others.get(member.worker.address, 0), member.worker not in favoured, -member.favour)

    def _usable(self) -> list[Member]:
        """At least one, with shorter names first, so that 10 follows 9."""
        started = time.monotonic()
        while True:
            stop_if_cancelled()
            if self._failure or self._is_closed:
                raise self._failure or StoppedError("The run ended before this job began.")
            if self._is_open and (usable := [each for each in self._members.values() if each.is_usable]):
                return sorted(usable, key=lambda each: (len(each.name), each.name))
            self._explain_wait(time.monotonic() - started)
            self._changed.wait(_WAIT_SLICE)

    @property
    def _wait_minutes(self) -> float:
        return self._compute.cluster.wait_minutes if self._compute.cluster else _LONGEST_WAIT_MINUTES

    def _explain_wait(self, seconds: float) -> None:
        """Say why there is no worker, and raise if none will come."""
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
        with local_cluster(self._config) as cluster:
            while not self._is_closed:
                self._follow(cluster.scheduler_address, cluster.security)

    def _follow_own_cluster(self) -> None:
        """For as long as its scheduler answers. After that, another cluster is started."""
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
        """For as long as one connection to the scheduler lasts."""
        try:
            with connected(address, self._compute, keys) as client:
                if self._own:
                    close_when_idle(client, 60 * self._wait_minutes + _IDLE_SECONDS)
                while not self._is_closed:
                    self._news.clear()
                    began = time.monotonic()
                    present = workers_of(client, self._compute.silence_seconds)
                    self._take_in(client, present)
                    if self._own:
                        self._resize(self._own)
                    self._news.wait(_POLL_SECONDS)
                    # Capped, since time in which this process was stopped says nothing of a worker.
                    self._count_silence(min(time.monotonic() - began, 4 * _POLL_SECONDS))
        except (OSError, InputError):
            if not self._is_open:
                raise
            if self._members:
                remedy = "Starting another cluster." if self._own else "Waiting for it to come back."
                self._notify(f"The scheduler does not answer. {remedy}")
            for member in list(self._members.values()):
                self.forget(member, "was cut off with the scheduler")
            self._news.wait(_POLL_SECONDS)

    def _take_in(self, client: Client, present: dict[str, dict[str, Any]]) -> None:
        wanted = self._compute.wanted_resources
        suited = {
            address: facts
            for address, facts in present.items()
            if all(facts["resources"].get(name, 0) >= amount for name, amount in wanted.items())
        }
        if present and not suited:
            offer = ",".join(f"{name}={amount:g}" for name, amount in wanted.items())
            lack = (
                f"None of the cluster's workers offers the resources {offer}. Start some with "
                f"`dask worker --resources {offer}`, or change compute.resources."
            )
            if not self._is_open:
                raise InputError(lack)
            self._say_once(lack)
        for address, member in list(self._members.items()):
            if address not in suited or (member.fate and time.monotonic() - member.since > _GRUDGE_SECONDS):
                self.forget(member, DIED)
        for address, facts in suited.items():
            member = self._members.get(address) or self._greet(client, address, facts)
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
            self._is_open |= all(time.monotonic() - each.since > _INSPECTION_SECONDS for each in awaited)
            self._changed.notify_all()

    def _greet(self, client: Client, address: str, facts: dict[str, Any]) -> Member:
        """Local workers are copies of this process, and need no inspection."""
        inspection = None
        if self._compute.is_remote:
            inspection = submit_job(client, address, inspect_worker, self._config, self._compute, None)
            inspection.add_done_callback(lambda _: self._news.set())
        if facts["nthreads"] > 1:
            self._say_once("A worker trains one shard at a time. Start one for each core, with --nthreads 1.")
        worker = Worker(address, get_address_host(address))
        pid = run_on(client, address, os.getpid)
        name = str(facts["name"])
        nanny = facts["nanny"]
        seen = facts["last_seen"]
        member = Member(client, worker, name, nanny, seen, pid, inspection, not inspection)
        with self._changed:
            self._members[address] = member
        return member

    def _judge(self, member: Member, inspection: "Future[Any]") -> None:
        member.inspection = None
        if inspection.cancelled() or isinstance(inspection.exception(), KilledWorker | StoppedError):
            self.forget(member, "was cut off")
            return
        if error := inspection.exception():
            fix = "" if isinstance(error, ShardfitError) else ". Install the same shardfit as the flow's on it."
            objection: str | None = f"cannot work: {str(error) or repr(error)}{fix}"
        else:
            try:
                findings = inspection.result(_INSPECTION_SECONDS / 10)
            except TimeoutError:
                self.forget(member, DIED)
                return
            objection = objection_to(findings, self._config, self._device)
            if not objection:
                self._device = findings.device
            for hindrance in () if objection else findings.hindrances:
                self._say_once(f"On a worker, {hindrance}")
        if objection and not self._is_open:
            raise InputError(f"compute.address: the worker {member} {objection}")
        # The run's own workers are alike, so waiting for another would not help.
        if objection and self._own and not any(each.is_usable for each in self._members.values()):
            raise ShardfitError(f"compute.cluster: the worker {member} {objection}")
        if objection:
            self._notify(f"The worker {member} gets no work, since it {objection}")
        member.is_fit = not objection

    def _count_silence(self, seconds: float) -> None:
        limit = self._compute.silence_seconds
        for member in list(self._members.values()):
            if member.silent_seconds > (max(limit, _INSPECTION_SECONDS) if member.inspection else limit):
                if not (member.is_busy or member.fate):
                    self._notify(f"The worker {member} is silent, and is replaced.")
                self.replace(member.worker, f"was silent for {limit:g} seconds")
            member.silent_seconds += seconds

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._notify(text)
