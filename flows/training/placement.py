"""Which worker trains which replica. One stays where its state is, and writes that before it moves."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from shardfit.tasks.dask.members import Worker
from shardfit.tasks.engines import Engine
from shardfit.tasks.jobs.shard import ShardJob, ShardResult

# Keeps a pace that was too quick to measure from being a divisor of 0.
_LEAST_SECONDS = 1e-9


class Place(NamedTuple):
    """Where a replica trains in this round."""

    worker: Worker
    # Whether the replica will be wanted there in the next round too.
    stays: bool


def fixed_places(engine: Engine, jobs: Sequence[ShardJob]) -> list[Worker | None]:
    """Pin each replica to a worker if parallel.work_load is set, and else return None for each.

    Uneven shares only help if each lands on the device that it was meant for.
    """
    if jobs[0].spec.config.parallel.work_load is None:
        return [None] * len(jobs)
    workers = engine.workers()
    return [workers[job.replica % len(workers)] for job in jobs]


class ReplicaPlacement:
    """Assigns replicas to workers round after round, with more of them on the quicker workers."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._homes: dict[int, Worker] = {}
        # How many times as long as the quickest each worker takes. It is rounded, so that noise moves no replica.
        self._slowness: dict[Worker, int] = {}

    def place(self, jobs: Sequence[ShardJob]) -> list[Place]:
        """Choose each job's worker. A replica whose state is not stored stays for one more round, to write it.

        Its home is the worker that it trained on last. `stays` is false if the replica is due to move after this round.
        """
        wanted = list(filter(None, fixed_places(self._engine, jobs))) or self._balanced(jobs)
        present = self._engine.workers()
        places = []
        for job, worker in zip(jobs, wanted, strict=True):
            home = self._homes.get(job.replica)
            has_unwritten_state = bool(job.state.replays)
            chosen = home if home and home in present and has_unwritten_state else worker
            self._homes[job.replica] = chosen
            places.append(Place(chosen, stays=chosen == worker))
        return places

    def learn_from(self, shards: Sequence[ShardResult]) -> None:
        """Update each worker's slowness from its seconds per step in the last round."""
        seconds = defaultdict(list)
        for shard in shards:
            steps = sum(shard.report.shard.steps.values())
            seconds[self._homes[shard.replica]].append(shard.report.seconds / steps)
        paces = {worker: max(median(each), _LEAST_SECONDS) for worker, each in seconds.items()}
        self._slowness = {worker: round(pace / min(paces.values())) for worker, pace in paces.items()}

    def _balanced(self, jobs: Sequence[ShardJob]) -> list[Worker]:
        """Choose a worker for each job so that the round ends soonest, moving as few replicas as possible.

        A replica's home is the worker that it trained on last. `room` counts the jobs that each worker is to get.
        """
        homes = Counter(self._homes[job.replica] for job in jobs if job.replica in self._homes)
        workers = self._engine.workers(jobs[0].spec.config.parallel.replicas, homes)
        workers.sort(key=lambda each: -homes[each])
        # Each gets one, or nothing would show that a slow worker is quick again.
        room = Counter(workers[: len(jobs)])
        while room.total() < len(jobs):
            soonest_done = min(workers, key=lambda each: (room[each] + 1) * self._slowness.get(each, 1))
            room[soonest_done] += 1
        staying = {}
        for job in jobs:
            home = self._homes.get(job.replica)
            if home and room[home]:
                staying[job.replica] = home
                room[home] -= 1
        free = room.elements()
        return [staying.get(job.replica) or next(free) for job in jobs]
