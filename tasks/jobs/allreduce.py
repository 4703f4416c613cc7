"""One worker's part in a round of allreduce."""

import time
from dataclasses import dataclass, field, replace

import torch

from shardfit.configs.compute import Route
from shardfit.kinds.run_spec import RunSpec
from shardfit.learning.batching.epoch_sizes import even_ranges
from shardfit.learning.batching.planning import Round
from shardfit.learning.networks.learner import Learner
from shardfit.learning.sync.sparse_rows import sparse_tables
from shardfit.learning.training.allreduce import AllReduce
from shardfit.learning.training.team import Team
from shardfit.storage.runs.mailbox import Mailbox
from shardfit.storage.runs.run_log import RunCheckpoint
from shardfit.tasks.jobs.checkpoints import CheckpointKeeper, Stored
from shardfit.tasks.jobs.links import Seat, open_link
from shardfit.tasks.jobs.local_steps import Report, report_on


@dataclass(frozen=True)
class AllReduceJob:
    """One worker's part in a round of allreduce. It is number `rank` of `workers`.

    The others may reach it at `host`, and prove who they are by the shared `secret`. With `may_patch`, it may store
    only the changed rows of embedding tables in place of a whole checkpoint.
    """

    spec: RunSpec
    round: Round
    checkpoint: RunCheckpoint
    mailbox: Mailbox
    rank: int
    workers: int
    host: str
    route: Route
    secret: bytes = field(repr=False)
    may_patch: bool = False

    @property
    def replicas(self) -> range:
        """The numbers of the replicas that this worker steps."""
        return even_ranges(len(self.round.shards), self.workers)[self.rank]

    @property
    def has_begun(self) -> bool:
        """Whether a worker has posted that it has taken the job on.

        Only a job on a shared cluster (compute.address) posts that message, so elsewhere this stays False.
        """
        return self.mailbox.holds(f"began-{self.rank}")

    def __str__(self) -> str:
        first, last = (self.round.shards[self.replicas[end]].number for end in (0, -1))
        return f"{self.round}, shard {first}" if first == last else f"{self.round}, shards {first}-{last}"


@dataclass(frozen=True)
class AllReduceResult:
    """A report for each of a worker's replicas, the name of the link that it used, and the blocks that it wrote."""

    reports: list[Report]
    route: str
    stored: Stored


def train_by_allreduce(job: AllReduceJob, device: torch.device) -> AllReduceResult:
    """Step this worker's replicas through the round, and store their part of the checkpoint.

    The workers average their gradients at each step, over a link between them. The result has a report for each
    replica, the kind of link that was used, and the stored blocks.
    """
    spec = job.spec
    round_ = job.round
    parallel = spec.config.parallel
    # On a shared cluster, the flow waits for this message before it submits the next worker's job.
    if spec.config.compute.address:
        job.mailbox.post(f"began-{job.rank}", b"")
    shards = [round_.shards[each] for each in job.replicas]
    keeper = CheckpointKeeper(spec, round_, job.checkpoint)
    networks = _networks(job, keeper, device)
    updaters = [keeper.updater(replica, network) for replica, network in zip(job.replicas, networks, strict=True)]
    seat = Seat(job.mailbox, job.rank, job.workers, job.host, job.secret)
    with open_link(seat, job.route, device) as (link, route):
        replicas = [
            spec.replica(network, round_, shard, device, round_.common_steps)
            for network, shard in zip(networks, shards, strict=True)
        ]
        team = Team(link, parallel.replicas, replicas[0].parameters, sparse_tables(networks[0]))
        lockstep = AllReduce(team, replicas, updaters, parallel)
        started = time.perf_counter()
        lockstep.train(round_)
        buffers = lockstep.mean_buffers(keeper.first_buffers)
    reports = [
        report_on(spec, round_, shard, replica, started) for shard, replica in zip(shards, replicas, strict=True)
    ]
    # The replicas took turns, so each had a share of the time.
    share = reports[0].seconds / len(reports)
    reports = [replace(each, began=each.began + turn * share, seconds=share) for turn, each in enumerate(reports)]
    stepped_rows = {table: is_stepped.nonzero()[:, 0].cpu() for table, is_stepped in lockstep.stepped_rows.items()}
    # Its gradients take as much memory as the weights, and writing those needs room.
    del lockstep
    stored = keeper.write(
        networks[0], dict(zip(job.replicas, updaters, strict=True)), buffers, stepped_rows, may_patch=job.may_patch
    )
    return AllReduceResult(reports, route, stored)


def _networks(job: AllReduceJob, keeper: CheckpointKeeper, device: torch.device) -> list[Learner]:
    """Make a network with the starting weights for each of this worker's replicas."""
    first, *others = (job.spec.network_on(device, job.checkpoint.module_state) for _ in job.replicas)
    if first.shares_parameters:
        others = [_sharing_parameters(each, first) for each in others]
    keeper.load_weights([first, *others])
    return [first, *others]


def _sharing_parameters(network: Learner, first: Learner) -> Learner:
    """Make a network use the first one's parameters. Its buffers stay its own, as on a worker of its own."""
    for own, shared in zip(network.parameters(), first.parameters(), strict=True):
        own.data = shared.data
    return network
