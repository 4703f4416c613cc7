"""Train one replica on one shard."""

import math
import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from shardfit.core.overlap import meanwhile
from shardfit.learning.batching.planning import Round, Shard
from shardfit.learning.runtime.devices import describe_environment
from shardfit.learning.runtime.generators import seed_generators
from shardfit.learning.sync.partitions import flatten, load_flat, movement
from shardfit.learning.training.replica import Replica, StepRecord
from shardfit.storage.fs.blocks import Block, block_label, digest, write_block
from shardfit.storage.runs.receipts import Receipt, find_receipt, write_receipt
from shardfit.storage.runs.run_log import Checkpoint
from shardfit.tasks.jobs.divergence import diverged
from shardfit.tasks.jobs.run_spec import RunSpec

# A shard gives up once it is this share of its allowance behind, and never before the least seconds.
_MOST_LAG = 0.25
_LEAST_SECONDS = 0.5
_REPORTED = {"loss_sum", "targets", "began", "seconds", "worker", "environment"}


@dataclass(frozen=True)
class ShardJob:
    """With an `allowance` in seconds, the shard is dropped as soon as it clearly cannot keep to that."""

    spec: RunSpec
    round: Round
    shard: Shard
    replica: int
    weights: tuple[Block, ...]
    optimizer_state: Block | None
    private_state: Block | None
    module_state: Block | None = None
    allowance: float | None = None

    def __str__(self) -> str:
        return f"{self.round}, shard {self.shard.number}"

    @property
    def receipt_name(self) -> str:
        """Within a run, the same place and the same starting blocks give the same result."""
        blocks = [block and block.sha256 for block in (*self.weights, self.optimizer_state, self.private_state)]
        blocks += [self.module_state.sha256] if self.module_state else []
        inputs = digest([self.round.epoch, self.round.span, self.shard.number, blocks])
        return f"{block_label(self.round.number, 'receipt', self.replica)}-{inputs}.json"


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
class ShardResult:
    replica: int
    gradients: tuple[Block, ...]
    optimizer_state: Block
    private_state: Block | None
    report: Report
    module_state: Block | None = None


def shard_job(spec: RunSpec, round_: Round, shard: Shard, replica: int, checkpoint: Checkpoint) -> ShardJob:
    states = checkpoint.replica_states[replica], checkpoint.private_states[replica]
    return ShardJob(spec, round_, shard, replica, checkpoint.weights, *states, checkpoint.module_state)


def shard_jobs(spec: RunSpec, round_: Round, checkpoint: Checkpoint) -> list[ShardJob]:
    """A job for each shard that has rows."""
    return [
        shard_job(spec, round_, shard, replica, checkpoint)
        for replica, shard in enumerate(round_.shards)
        if any(shard.rows.values())
    ]


def train_shard(job: ShardJob, device: torch.device) -> ShardResult | None:
    """Returns None if the shard ran late and gave up. A traced shard is always trained, since its steps are wanted."""
    blocks = job.spec.blocks
    if not job.spec.traced and (found := find_receipt(blocks, job.receipt_name)):
        report = Report(job.shard, records=[], **found.model_dump(include=_REPORTED))
        return ShardResult(
            job.replica, found.gradients, found.optimizer_state, found.private_state, report, found.module_state
        )
    if result := _train(job, device):
        facts = {name: getattr(result.report, name) for name in _REPORTED}
        states = {name: getattr(result, name) for name in ("optimizer_state", "private_state", "module_state")}
        write_receipt(blocks, job.receipt_name, Receipt(gradients=result.gradients, **states, **facts))
    return result


def _train(job: ShardJob, device: torch.device) -> ShardResult | None:
    spec, parallel, number = job.spec, job.spec.config.parallel, job.round.number
    parameter = spec.parameter(job.weights)
    fetching, network = parameter.get_weights(), spec.network_on(device, job.module_state)
    state, private = spec.read_state(job.optimizer_state), spec.read_state(job.private_state)
    weights = fetching.result()
    load_flat(network, private.get("weights", weights))
    updater = spec.updater(network, state, job.round)
    if parallel.mode.keeps_own_weights:
        updater.pull_towards(weights, parallel.elastic_pull)
    replica = spec.replica(network, job.round, job.shard, device)
    seed_generators(job.shard.seed, device)
    started = time.perf_counter()
    if not replica.train_alone(updater, job.round.epochs_done, _lateness(started, job.allowance)):
        return None
    report = report_on(spec, job.round, job.shard, replica, started)
    gradient = movement(weights, network, replica.counts(), replica.targets)
    kept: dict[str, Tensor] = {"weights": flatten(network)} if parallel.mode.keeps_own_weights else {}
    if parallel.feeds_errors_back:
        gradient, kept["residual"] = gradient.with_feedback(private.get("residual"), parallel.compression)
    label, state = block_label(number, "optimizer", job.replica), updater.state()
    with meanwhile(lambda: write_block(spec.blocks, label, state)) as written_state:
        gradients = parameter.put_gradients(gradient, job.replica, number)
        private_state = write_block(spec.blocks, block_label(number, "private", job.replica), kept) if kept else None
        module_state = spec.write_changed_state(network, number, job.replica)
    return ShardResult(job.replica, gradients, written_state.result(), private_state, report, module_state)


def report_on(spec: RunSpec, round_: Round, shard: Shard, replica: Replica, started: float) -> Report:
    loss_sum = replica.loss_sum.item()
    if not math.isfinite(loss_sum):
        raise diverged(spec.config, f"{round_}, shard {shard.number}", "the loss is")
    seconds, worker = time.perf_counter() - started, f"{socket.gethostname()}:{os.getpid()}"
    environment = describe_environment(replica.loss_sum.device)
    return Report(
        shard, loss_sum, replica.targets, replica.records, time.time() - seconds, seconds, worker, environment
    )


def _lateness(started: float, allowance: float | None) -> Callable[[float], bool]:
    def is_late(progress: float) -> bool:
        if allowance is None:
            return False
        return time.perf_counter() - started > max(allowance * min(progress + _MOST_LAG, 1), _LEAST_SECONDS)

    return is_late
