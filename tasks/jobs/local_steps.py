"""A replica's steps on one shard, from the global weights and its own state to its gradient and its next state."""

import math
import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from shardfit.kinds.run_spec import RunSpec
from shardfit.learning.batching.planning import Round, Shard
from shardfit.learning.networks.learner import Learner
from shardfit.learning.runtime.devices import describe_environment
from shardfit.learning.runtime.generators import seed_generators
from shardfit.learning.sync.gradients import Gradient
from shardfit.learning.sync.partitions import flatten, load_flat, movement
from shardfit.learning.training.replica import Replica, StepRecord
from shardfit.tasks.jobs.divergence import diverged
from shardfit.tasks.jobs.resident import Tensors

# A shard gives up once it is this share of its allowance behind, and never before the least seconds.
_MOST_LAG = 0.25
_LEAST_SECONDS = 0.5


class ReplicaState(NamedTuple):
    """What a replica keeps between rounds. `private` has its weights with elastic, or what compression left out."""

    optimizer: Tensors
    private: Tensors


@dataclass(frozen=True)
class Report:
    """What training on a shard came to. Its steps `began` at a Unix time, and took `seconds` on `worker`."""

    shard: Shard
    loss_sum: float
    targets: int
    records: list[StepRecord]
    began: float
    seconds: float
    worker: str
    environment: str


@dataclass(frozen=True)
class Trained:
    """The outcome of a shard: how far the weights moved, the replica's next state, and the report."""

    gradient: Gradient
    state: ReplicaState
    report: Report


def step_through(
    spec: RunSpec,
    round_: Round,
    shard: Shard,
    network: Learner,
    weights: Tensor,
    state: ReplicaState,
    device: torch.device,
    allowance: float | None = None,
) -> Trained | None:
    """Train a replica on a shard, from the global flat `weights` and its own `state`, without changing either.

    Return how far it moved from the weights, and its next state. Return None if it cannot keep to its `allowance` in
    seconds. With elastic averaging, it starts from its own weights in the state, and is pulled towards the global ones.
    With compression, the state holds a residual: the part of earlier moves that was not sent yet.
    """
    parallel = spec.config.parallel
    start = state.private.get("weights", weights)
    residual = state.private.get("residual")
    if parallel.is_sparse and residual is not None:
        # From the global weights alone, it would learn again what it has not sent yet, and then send that twice.
        start = weights - functional.pad(residual, (0, len(weights) - len(residual)))
        residual = None
    load_flat(network, start)
    updater = spec.updater(network, state.optimizer, round_)
    if parallel.mode.keeps_own_weights:
        updater.pull_towards(weights, parallel.elastic_pull)
    replica = spec.replica(network, round_, shard, device)
    seed_generators(shard.seed, device)
    started = time.perf_counter()
    if not replica.train_alone(updater, round_.epochs_done, _lateness(started, allowance)):
        return None
    report = report_on(spec, round_, shard, replica, started)
    gradient = movement(weights, network, replica.counts(), replica.targets)
    private = {"weights": flatten(network)} if parallel.mode.keeps_own_weights else {}
    if parallel.feeds_errors_back:
        gradient, private["residual"] = gradient.with_feedback(residual, parallel.compression, parallel.topk_share)
    return Trained(gradient, ReplicaState(updater.state(), private), report)


def report_on(spec: RunSpec, round_: Round, shard: Shard, replica: Replica, started: float) -> Report:
    """Report on steps that began at the time `started` of perf_counter. Raise if the loss is not finite."""
    loss_sum = replica.loss_sum.item()
    if not math.isfinite(loss_sum):
        raise diverged(spec.config, f"{round_}, shard {shard.number}", "the loss is")
    seconds = time.perf_counter() - started
    worker = f"{socket.gethostname()}:{os.getpid()}"
    environment = describe_environment(replica.loss_sum.device)
    return Report(
        shard, loss_sum, replica.targets, replica.records, time.time() - seconds, seconds, worker, environment
    )


def _lateness(started: float, allowance: float | None) -> Callable[[float], bool]:
    """Make a function that tells, from the share of the shard that is done, whether to give up."""

    def is_late(progress: float) -> bool:
        """Tell whether the time used is clearly more than the allowance grants for this share of the shard."""
        if allowance is None:
            return False
        allowed = allowance * min(progress + _MOST_LAG, 1)
        return time.perf_counter() - started > max(allowed, _LEAST_SECONDS)

    return is_late
