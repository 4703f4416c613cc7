"""An epoch of async: each shard starts from the newest weights, and is committed as it arrives."""

import time
from collections import deque
from dataclasses import dataclass, replace

from shardfit.flows.training.rounds import finished_round, rows_in
from shardfit.kinds.run_spec import RunSpec
from shardfit.learning.sync.outer_step import OuterStep
from shardfit.storage.runs.run import Run
from shardfit.tasks.dask.members import Worker
from shardfit.tasks.engines import Engine
from shardfit.tasks.jobs.reduce import checkpoint_after, reduce_jobs
from shardfit.tasks.jobs.shard import ShardJob, ShardResult, shard_job
from shardfit.tasks.steps import Arrivals, reduce_step, train_step


@dataclass(frozen=True)
class _Flight:
    job: ShardJob
    worker: Worker
    started: float


class AsyncEpochs:
    """Every commit is a round. A job is numbered as the round that it would be, were it the next to arrive."""

    def __init__(self, engine: Engine, spec: RunSpec, run: Run) -> None:
        self._engine = engine
        self._setup = spec
        self._run = run
        # How long each worker's last shard took.
        self._seconds: dict[Worker, float] = {}
        self._flights: dict[int, _Flight] = {}

    def __call__(self, epoch: int) -> None:
        spec = self._setup
        run = self._run
        done = {number for manifest in run.manifests_of(epoch) for number in manifest.shards}
        waiting = deque(
            (round_, shard)
            for round_ in spec.plan(epoch).rounds()
            for shard in round_.shards
            if shard.number not in done and rows_in([shard])
        )
        arrivals = Arrivals(train_step, self._engine)
        last_commit = time.perf_counter()
        while waiting or self._flights:
            while waiting and (worker := self._next_worker(len(waiting))):
                round_, shard = waiting.popleft()
                replica = self._next_replica(shard.number)
                job = shard_job(spec, replace(round_, number=run.rounds_done + 1), shard, replica, run.checkpoint)
                self._flights[replica] = _Flight(job, worker, time.perf_counter())
                arrivals.submit(job, worker)
            job, result = arrivals.wait()
            assert result is not None
            self._apply(self._flights.pop(job.replica), result, last_commit)
            last_commit = time.perf_counter()

    def _apply(self, flight: _Flight, result: ShardResult, since: float) -> None:
        spec = self._setup
        run = self._run
        job = flight.job
        before = self._run.checkpoint
        self._seconds[flight.worker] = time.perf_counter() - flight.started
        round_ = replace(job.round, number=run.rounds_done + 1)
        outer_step = OuterStep(spec.config.parallel, staleness=round_.number - job.round.number)
        jobs = reduce_jobs(spec, round_, before, [result], outer_step)
        if outer_step.staleness:
            jobs = [replace(each, stale=job.checkpoint.weights[each.partition]) for each in jobs]
        # That worker is free now, and the others may be busy for a long time.
        partitions = reduce_step.fan_out(self._engine, jobs, [flight.worker] * len(jobs))
        checkpoint = checkpoint_after(before, [result], partitions)
        finished_round(round_, checkpoint, [result.report], since, staleness=outer_step.staleness).commit(spec, run)

    def _next_replica(self, shard: int) -> int:
        """The shard's own replica if it is free, so that all optimizer states stay fresh."""
        count = self._setup.config.parallel.replicas
        turns = ((shard - 1 + later) % count for later in range(count))
        return next(replica for replica in turns if replica not in self._flights)

    def _next_worker(self, waiting: int) -> Worker | None:
        """The quickest free worker, if another shard may start and that would end the epoch sooner."""
        parallel = self._setup.config.parallel
        flights = self._flights.values()
        oldest = min((flight.job.round.number for flight in flights), default=self._run.rounds_done + 1)
        # At worst, the oldest shard arrives after all the others and this one.
        worst = self._run.rounds_done + 1 - oldest + len(flights)
        if len(flights) == parallel.replicas or worst > parallel.staleness:
            return None
        busy = {flight.worker for flight in flights}
        free = [worker for worker in self._engine.workers() if worker not in busy]
        worker = min(free, key=lambda each: self._seconds.get(each, 0.0), default=None)
        others = sum(1 / self._seconds[each] for each in busy if each in self._seconds)
        if worker in self._seconds and self._seconds[worker] * others > waiting + len(flights):
            return None
        return worker
