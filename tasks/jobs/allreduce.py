"""One worker's part in a round of allreduce."""

import time
from dataclasses import dataclass, field, replace

import torch

from shardfit.configs.compute import Route
from shardfit.kinds.run_spec import RunSpec
from shardfit.learning.batching.epoch_sizes import even_ranges
from shardfit.learning.batching.planning import Round
from shardfit.learning.networks.learner import Learner
from shardfit.learning.training.allreduce import AllReduce
from shardfit.storage.fs.blocks import block_for, block_label, pack_tensors
from shardfit.storage.runs.mailbox import Mailbox
from shardfit.storage.runs.run_log import Checkpoint
from shardfit.tasks.jobs import resident
from shardfit.tasks.jobs.divergence import require_finite
from shardfit.tasks.jobs.links import Seat, open_link
from shardfit.tasks.jobs.local_steps import Report, report_on

_STATE = "optimizer"


@dataclass(frozen=True)
class AllReduceJob:
    """`host` is the address at which the other workers may reach this one, and they share the `secret`."""

    spec: RunSpec
    round: Round
    checkpoint: Checkpoint
    mailbox: Mailbox
    rank: int
    workers: int
    host: str
    route: Route
    secret: bytes = field(repr=False)

    @property
    def replicas(self) -> range:
        return even_ranges(len(self.round.shards), self.workers)[self.rank]

    @property
    def has_begun(self) -> bool:
        """Only a job on a shared cluster tells."""
        return self.mailbox.holds(f"began-{self.rank}")

    def __str__(self) -> str:
        first, last = (self.round.shards[self.replicas[end]].number for end in (0, -1))
        return f"{self.round}, shard {first}" if first == last else f"{self.round}, shards {first}-{last}"


@dataclass(frozen=True)
class AllReduceResult:
    """All workers end with the same weights and optimizer state, so only the first has a `checkpoint`."""

    reports: list[Report]
    route: str
    checkpoint: Checkpoint | None


def train_by_allreduce(job: AllReduceJob, device: torch.device) -> AllReduceResult:
    spec, round_, config = job.spec, job.round, job.spec.config
    if config.compute.address:
        job.mailbox.post(f"began-{job.rank}", b"")
    start, shards = spec.read_weights(job.checkpoint.weights), [round_.shards[each] for each in job.replicas]
    first, *others = (spec.network_with(start, device, job.checkpoint.module_state) for _ in shards)
    networks = [first, *(_sharing_parameters(each, first) if first.shares_parameters else each for each in others)]
    stored = job.checkpoint.replica_states[0]
    state = (stored and resident.find(spec.blocks, _STATE, stored.sha256)) or spec.read_state(stored)
    updaters = [spec.updater(each, state, round_) for each in networks[: 1 if first.shares_parameters else None]]
    seat = Seat(job.mailbox, job.rank, job.workers, job.host, job.secret)
    with open_link(seat, job.route, device) as (link, route):
        replicas = [
            spec.replica(network, round_, shard, device, round_.common_steps)
            for network, shard in zip(networks, shards, strict=True)
        ]
        lockstep, started = AllReduce(link, replicas, updaters, config.parallel), time.perf_counter()
        lockstep.train(round_)
        weights = lockstep.final_weights(start)
    reports = [report_on(spec, round_, *pair, started) for pair in zip(shards, replicas, strict=True)]
    # The replicas took turns, so each had a share of the time.
    share = reports[0].seconds / len(reports)
    reports = [replace(each, began=each.began + turn * share, seconds=share) for turn, each in enumerate(reports)]
    # Each worker hashes its own, and so uses it again only if it is the very one that is stored.
    content = pack_tensors(state := updaters[0].state())
    stepped = block_for(block_label(round_.number, "optimizer"), content)
    resident.keep(spec.blocks, _STATE, stepped.sha256, round_.number, state)
    if job.rank:
        return AllReduceResult(reports, route, None)
    require_finite(weights, start, config, str(round_))
    spec.blocks.write(stepped.name, content)
    blocks = spec.parameter(()).send_weights(weights, round_.number)
    changes = {
        "weights": blocks,
        "replica_states": (stepped,) * config.parallel.replicas,
        "module_state": spec.write_changed_state(first, round_.number, 0),
    }
    return AllReduceResult(reports, route, job.checkpoint.model_copy(update=changes))


def _sharing_parameters(network: Learner, first: Learner) -> Learner:
    """Buffers and any other state stay the replica's own, as they would be on a worker of its own."""
    for own, shared in zip(network.parameters(), first.parameters(), strict=True):
        own.data = shared.data
    return network
