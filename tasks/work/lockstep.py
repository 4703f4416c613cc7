"""One worker's part in a round of allreduce."""

import time
from dataclasses import dataclass, field, replace

import torch

from shardfit.learning.learner import Learner
from shardfit.learning.lockstep import Lockstep
from shardfit.learning.optimizers import optimizer_state
from shardfit.learning.pace import even_ranges
from shardfit.learning.planning import Round
from shardfit.learning.updates import Updater
from shardfit.storage.blocks import block_label, write_block
from shardfit.storage.mailbox import Mailbox
from shardfit.storage.run_log import Checkpoint
from shardfit.tasks.work.divergence import require_finite
from shardfit.tasks.work.links import Seat, open_link
from shardfit.tasks.work.setup import Setup
from shardfit.tasks.work.shard import Report, report_on


@dataclass(frozen=True)
class LockstepJob:
    """`host` is the address at which the other workers may reach this one, and they share the `secret`."""

    setup: Setup
    round: Round
    checkpoint: Checkpoint
    mailbox: Mailbox
    rank: int
    workers: int
    host: str
    secret: bytes = field(repr=False)

    @property
    def replicas(self) -> range:
        return even_ranges(len(self.round.shards), self.workers)[self.rank]

    def __str__(self) -> str:
        first, last = (self.round.shards[self.replicas[end]].number for end in (0, -1))
        return f"{self.round}, shard {first}" if first == last else f"{self.round}, shards {first}-{last}"


@dataclass(frozen=True)
class LockstepResult:
    """All workers end with the same weights and optimizer state, so only the first has a `checkpoint`."""

    reports: list[Report]
    route: str
    checkpoint: Checkpoint | None


def train_in_lockstep(job: LockstepJob, device: torch.device) -> LockstepResult:
    setup, round_, config = job.setup, job.round, job.setup.config
    start, shards = setup.read_weights(job.checkpoint.weights), [round_.shards[each] for each in job.replicas]
    first = setup.network_with(start, device)
    networks = [first, *(_sharing_parameters(setup.network_with(start, device), first) for _ in shards[1:])]
    updater = Updater(first, config.training, setup.read_state(job.checkpoint.replica_states[0]))
    seat = Seat(job.mailbox, job.rank, job.workers, job.host, job.secret)
    with open_link(seat, config.compute.route, device) as (link, route):
        replicas = [
            setup.replica(network, round_, shard, device, round_.common_steps)
            for network, shard in zip(networks, shards, strict=True)
        ]
        lockstep, started = Lockstep(link, replicas, updater, config.parallel), time.perf_counter()
        lockstep.train(round_)
        weights = lockstep.final_weights(start)
    reports = [report_on(setup, round_, *pair, started) for pair in zip(shards, replicas, strict=True)]
    # The replicas took turns, so each had a share of the time.
    share = reports[0].seconds / len(reports)
    reports = [replace(each, began=each.began + turn * share, seconds=share) for turn, each in enumerate(reports)]
    if job.rank:
        return LockstepResult(reports, route, None)
    require_finite(weights, start, config, str(round_))
    state = write_block(setup.blocks, block_label(round_.number, "optimizer"), optimizer_state(updater.segments))
    blocks = setup.parameter(()).send_weights(weights, round_.number)
    changes = {"weights": blocks, "replica_states": (state,) * config.parallel.replicas}
    return LockstepResult(reports, route, job.checkpoint.model_copy(update=changes))


def _sharing_parameters(network: Learner, first: Learner) -> Learner:
    """Buffers and any other state stay the replica's own, as they would be on a worker of its own."""
    for own, shared in zip(network.parameters(), first.parameters(), strict=True):
        own.data = shared.data
    return network
