"""An epoch of async: each shard starts from the newest weights, and is committed as it arrives."""

import time
from collections import deque
from dataclasses import dataclass, replace

from shardfit.flows.training.rounds import finished_round, rows_in
from shardfit.kinds.run_spec import RunSpec
from shardfit.learning.batching.planning import Round, Shard
from shardfit.learning.sync.outer_step import OuterStep
from shardfit.storage.runs.run import Run
from shardfit.tasks.dask.members import Worker
from shardfit.tasks.engines import Engine
from shardfit.tasks.jobs.reduce import checkpoint_after, reduce_jobs
from shardfit.tasks.jobs.shard import ShardJob, ShardResult, shard_job
from shardfit.tasks.steps import PendingJobs, reduce_step, train_step


@dataclass(frozen=True)
class _RunningShard:
    """A shard in training, with its worker and the time when it was sent there."""

    job: ShardJob
    worker: Worker
    started: float


class AsyncEpochs:
    """Trains a run's epochs under sync async, in which each shard's commit is a round.

    A job is numbered as the round that it would be, were it the next to arrive.
    """

    def __init__(self, engine: Engine, spec: RunSpec, run: Run) -> None:
        self._engine = engine
        self._spec = spec
        self._run = run
        # How long each worker's last shard took.
        self._seconds: dict[Worker, float] = {}
        self._running: dict[int, _RunningShard] = {}

    def __call__(self, epoch: int) -> None:
        """Train and commit the shards of the epoch that the log does not have yet."""
        spec = self._spec
        run = self._run
        done = {number for round_end in run.round_ends_of(epoch) for number in round_end.shards}
        waiting: deque[tuple[Round, Shard]] = deque()
        for round_ in spec.plan(epoch).rounds():
            for shard in round_.shards:
                if shard.number not in done and rows_in([shard]):
                    waiting.append((round_, shard))
        jobs = PendingJobs(train_step, self._engine)
        last_commit = time.perf_counter()
        while waiting or self._running:
            while waiting and (worker := self._next_worker(len(waiting))):
                round_, shard = waiting.popleft()
                replica = self._next_replica(shard.number)
                job = shard_job(spec, replace(round_, number=run.rounds_done + 1), shard, replica, run.checkpoint)
                self._running[replica] = _RunningShard(job, worker, time.perf_counter())
                jobs.submit(job, worker)
            job, result = jobs.wait()
            assert result is not None
            self._apply(self._running.pop(job.replica), result, last_commit)
            last_commit = time.perf_counter()

    def _apply(self, running_shard: _RunningShard, result: ShardResult, since: float) -> None:
        """Apply a finished shard to the newest weights, and commit that as a round which began at the time `since`.

        Its staleness is the number of rounds committed since it started. If there are any, the jobs that apply it also
        get the older weights that it started from, to carry its change of the buffers over to the newest.
        """
        spec = self._spec
        run = self._run
        job = running_shard.job
        before = self._run.checkpoint
        self._seconds[running_shard.worker] = time.perf_counter() - running_shard.started
        round_ = replace(job.round, number=run.rounds_done + 1)
        outer_step = OuterStep(spec.config.parallel, staleness=round_.number - job.round.number)
        jobs = reduce_jobs(spec, round_, before, [result], outer_step)
        if outer_step.staleness:
            jobs = [replace(each, stale=job.checkpoint.weights[each.partition]) for each in jobs]
        # That worker is free now, and the others may be busy for a long time.
        partitions = reduce_step.fan_out(self._engine, jobs, [running_shard.worker] * len(jobs))
        checkpoint = checkpoint_after(before, [result], partitions)
        finished_round(round_, checkpoint, [result.report], since, staleness=outer_step.staleness).commit(spec, run)

    def _next_replica(self, shard: int) -> int:
        """Choose a free replica for the shard with this number: its own if that is free, or else the next in turn.

        Shards belong to the replicas in rotation, so that all optimizer states stay fresh.
        """
        count = self._spec.config.parallel.replicas
        turns = ((shard - 1 + later) % count for later in range(count))
        return next(replica for replica in turns if replica not in self._running)

    def _next_worker(self, waiting: int) -> Worker | None:
        """Choose the quickest free worker for the next of the `waiting` shards, or None if no shard should start now.

        None starts if all replicas are busy, if a running shard could then arrive more rounds late than
        parallel.staleness allows, or if the free worker is too slow to help.
        """
        parallel = self._spec.config.parallel
        running_shards = self._running.values()
        next_round = self._run.rounds_done + 1
        oldest = min((each.job.round.number for each in running_shards), default=next_round)
        # At worst, the oldest shard arrives after all the others and this one.
        worst_staleness = next_round - oldest + len(running_shards)
        if len(running_shards) == parallel.replicas or worst_staleness > parallel.staleness:
            return None
        busy = {each.worker for each in running_shards}
        free = [worker for worker in self._engine.workers() if worker not in busy]
        worker = min(free, key=lambda each: self._seconds.get(each, 0.0), default=None)
        # A slow worker gets nothing if the busy ones would finish all that is left before it finished one shard.
        shards_per_second = sum(1 / self._seconds[each] for each in busy if each in self._seconds)
        shards_left = waiting + len(running_shards)
        if worker in self._seconds and self._seconds[worker] * shards_per_second > shards_left:
            return None
        return worker
