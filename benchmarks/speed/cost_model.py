"""The seconds that a round of `average` takes beyond its training steps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.optimize import nnls

from shardfit.core.overlap import MOST_REQUESTS, requests_at_once

# s3fs asks for a file's size before it reads the file.
TRIPS_PER_READ = 2


@dataclass(frozen=True)
class Link:
    """A store's latency in seconds, and bytes per second for one worker and for all together."""

    latency: float = 0.0
    each: float = math.inf
    together: float = math.inf

    def seconds_for(self, size: float, workers: int) -> float:
        return size / min(self.each, self.together / workers)


@dataclass(frozen=True)
class Shape:
    """A round whose replicas stay on their workers. Optimizer state is written during the steps, and adds no time."""

    weight_bytes: float
    replicas: int
    partitions: int
    workers: int

    @property
    def tasks(self) -> int:
        return self.replicas + self.partitions

    @property
    def requests_in_turn(self) -> int:
        """Those of the busiest worker, which reads the weights once."""
        shard = self.partitions + 2
        reduce = TRIPS_PER_READ * self.replicas + 1
        weights = TRIPS_PER_READ * self.partitions
        return weights + self._turns(self.replicas) * shard + self._turns(self.partitions) * reduce

    @property
    def bytes_in_turn(self) -> tuple[float, float]:
        """Those of the busiest worker, in shards and in reduce tasks."""
        reduce = (self.replicas + 1) * self.weight_bytes / self.partitions
        return (1 + self._turns(self.replicas)) * self.weight_bytes, self._turns(self.partitions) * reduce

    def seconds_waiting(self, link: Link) -> float:
        at_once = requests_at_once(self.weight_bytes / self.partitions)
        waves = math.ceil(self.partitions / at_once)
        shards = TRIPS_PER_READ * waves + self._turns(self.replicas) * (waves + 2)
        reduces = self._turns(self.partitions) * (TRIPS_PER_READ * math.ceil(self.replicas / at_once) + 1)
        up, down = map(
            link.seconds_for, self.bytes_in_turn, (min(self.workers, n) for n in (self.replicas, self.partitions))
        )
        return shards * link.latency + up + reduces * link.latency + down

    @property
    def commit_trips(self) -> int:
        """They are made during the next round's steps, so a round cannot be shorter."""
        return 2 + math.ceil(self._deletions / MOST_REQUESTS)

    @property
    def _deletions(self) -> int:
        return self.replicas * (self.partitions + 1) + self.partitions

    def _turns(self, jobs: int) -> int:
        return math.ceil(jobs / self.workers)


@dataclass(frozen=True)
class Costs:
    """The seconds of CPU that do not depend on the link."""

    task: float
    request: float
    byte: float

    @classmethod
    def fitted(cls, shapes: Sequence[Shape], overheads: Sequence[float]) -> Self:
        """To the least relative error."""
        counts = np.array([_counts(shape) for shape in shapes]) / np.array(overheads)[:, None]
        scales = counts.max(axis=0)
        return cls(*nnls(counts / scales, np.ones(len(shapes)))[0] / scales)

    def overhead(self, shape: Shape, link: Link) -> float:
        return float(np.dot(_counts(shape), (self.task, self.request, self.byte))) + shape.seconds_waiting(link)


def _counts(shape: Shape) -> tuple[float, float, float]:
    return shape.tasks, shape.requests_in_turn, sum(shape.bytes_in_turn)
