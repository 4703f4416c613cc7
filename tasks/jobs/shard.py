"""Train one replica on one shard."""

from dataclasses import dataclass
from enum import Enum, auto

import torch

from shardfit.core.overlap import meanwhile
from shardfit.kinds.run_spec import RunSpec
from shardfit.learning.batching.planning import Round, Shard
from shardfit.storage.fs.blocks import Block, block_label
from shardfit.storage.fs.json_records import digest
from shardfit.storage.runs.receipts import ShardReceipt, find_receipt, write_receipt
from shardfit.storage.runs.run_log import PastRound, RunCheckpoint, StateAddress
from shardfit.tasks.jobs.local_steps import Report, step_through
from shardfit.tasks.jobs.replica_state import StateKeeper
from shardfit.tasks.jobs.weights import global_weights

_REPORTED = {"loss_sum", "targets", "began", "seconds", "worker", "environment"}


class Saving(Enum):
    """Which of its states a shard writes to the store."""

    NEITHER = auto()
    # The one that it starts from, while it trains.
    FIRST = auto()
    LAST = auto()


@dataclass(frozen=True)
class ShardJob:
    """One replica's shard. Of the `checkpoint`, it has only what all replicas share.

    With an `allowance` in seconds, the shard is dropped as soon as it clearly cannot keep to that.
    """

    spec: RunSpec
    round: Round
    shard: Shard
    replica: int
    checkpoint: RunCheckpoint
    state: StateAddress
    saving: Saving = Saving.LAST
    allowance: float | None = None

    def __str__(self) -> str:
        return f"{self.round}, shard {self.shard.number}"

    @property
    def receipt_name(self) -> str:
        """The name of the file that records this job as done.

        It holds a hash of the job's inputs, since within a run the same shard and starting blocks give the same result.
        """
        blocks = [block.sha256 if block else None for block in (*self.checkpoint.weights, self.checkpoint.module_state)]
        inputs = digest([self.round.epoch, self.round.span, self.shard.number, blocks, self.state.model_dump()])
        return f"{block_label(self.round.number, 'receipt', self.replica)}-{inputs}.json"


@dataclass(frozen=True)
class ShardResult:
    """What a shard left in the store: a gradient block for each partition, and the replica's next state."""

    replica: int
    gradients: tuple[Block, ...]
    state: StateAddress
    report: Report
    module_state: Block | None = None


def shard_job(spec: RunSpec, round_: Round, shard: Shard, replica: int, checkpoint: RunCheckpoint) -> ShardJob:
    """Make the job for one replica's shard. The other replicas' states are left out, which keeps the job small."""
    shared = checkpoint.model_copy(update={"replica_states": (), "private_states": (), "replays": ()})
    return ShardJob(spec, round_, shard, replica, shared, checkpoint.state_of(replica))


def shard_jobs(spec: RunSpec, round_: Round, checkpoint: RunCheckpoint) -> list[ShardJob]:
    """Plan a job for each shard that has rows."""
    return [
        shard_job(spec, round_, shard, replica, checkpoint)
        for replica, shard in enumerate(round_.shards)
        if any(shard.rows.values())
    ]


def train_shard(job: ShardJob, device: torch.device) -> ShardResult | None:
    """Train the shard, unless a receipt shows that it is done. Return None if it ran late and gave up."""
    blocks = job.spec.blocks
    # Callbacks want the steps of a traced shard, which no receipt has.
    receipt = None if job.spec.traced else find_receipt(blocks, job.receipt_name, ShardReceipt)
    if receipt:
        report = Report(job.shard, records=[], **receipt.model_dump(include=_REPORTED))
        return ShardResult(job.replica, receipt.gradients, receipt.state, report, receipt.module_state)
    result = _train(job, device)
    if result:
        facts = {name: getattr(result.report, name) for name in _REPORTED}
        receipt = ShardReceipt(
            gradients=result.gradients, state=result.state, module_state=result.module_state, **facts
        )
        write_receipt(blocks, job.receipt_name, receipt)
    return result


def _train(job: ShardJob, device: torch.device) -> ShardResult | None:
    """Train the shard and store its gradient. Return None if it ran late and gave up.

    The replica's next state stays in this worker's memory. It is stored too with `Saving.LAST`, if there is no room, or
    if this worker did not have the state before it. `Saving.FIRST` instead stores the state that it starts from, while
    it trains. A state that is not stored is recorded as the last stored one and the rounds to train again.
    """
    spec = job.spec
    number = job.round.number
    keeper = StateKeeper(job.spec, job.round.number, job.replica)
    first_state = keeper.on_this_worker(job.state)
    saving = job.saving
    if first_state is None:
        first_state = keeper.recover(job.state, device)
        # A replica that has moved may move again, and should not be replayed each time.
        saving = Saving.LAST
    with meanwhile(lambda: global_weights(spec, job.checkpoint)) as weights:
        network = spec.network_on(device, job.checkpoint.module_state)
    with meanwhile(lambda: keeper.write_for(job.state, first_state) if saving is Saving.FIRST else job.state) as stored:
        trained = step_through(
            spec, job.round, job.shard, network, weights.result(), first_state, device, job.allowance
        )
        if trained is None:
            return None
        gradients = spec.parameter(()).put_gradients(trained.gradient, job.replica, number)
        module_state = spec.write_changed_state(network, number, job.replica)
    state = stored.result().after(_past_round(job, gradients))
    if saving is Saving.LAST or not keeper.keep(state, trained.state):
        state = keeper.write(trained.state)
        keeper.keep(state, trained.state)
    return ShardResult(job.replica, gradients, state, trained.report, module_state)


def _past_round(job: ShardJob, gradients: tuple[Block, ...]) -> PastRound:
    """Record what it takes to train this shard again, so that the replica's state can be rebuilt if it is lost.

    `index` is the round's place in its epoch. The mark is a hash of the gradient, by which a worker can tell that the
    state in its memory came from this very training.
    """
    return PastRound(
        round=job.round.number,
        epoch=job.round.epoch,
        index=(job.shard.number - 1) // job.spec.config.parallel.replicas,
        span=job.round.span,
        weights=job.checkpoint.weights,
        module_state=job.checkpoint.module_state,
        marks={job.replica: digest([block.sha256 for block in gradients])},
    )
