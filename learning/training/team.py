"""Which worker has which replicas of allreduce, and which replica owns which parameter.

A parameter's owner adds up its gradients and steps it. Owners are replicas and not workers, so neither the weights
nor the stored state depend on the number of workers.
"""

from collections.abc import Collection, Sequence

from torch import Tensor

from shardfit.learning.batching.epoch_sizes import even_ranges
from shardfit.learning.training.link import Link


class Team:
    """The replicas of each worker, and the owner of each parameter.

    A parameter is known by its position among the trainable ones. The `tables` have sparse gradients.
    """

    def __init__(self, link: Link, replicas: int, parameters: Sequence[Tensor], tables: Collection[Tensor]) -> None:
        """Share the replicas out among the link's workers, and give each parameter an owner that steps it."""
        self.link = link
        self.replicas = replicas
        # The replicas of each worker, and of this one.
        self.shares = even_ranges(replicas, link.size)
        self.own = self.shares[link.rank]
        self.parameters = parameters
        self.tables = [position for position, each in enumerate(parameters) if each in tables]
        self.dense = [position for position, each in enumerate(parameters) if each not in tables]
        # The cost of a table's step does not follow its size, so the tables are shared out apart from the rest.
        self.owners = self._assign_owners(self.dense) | self._assign_owners(self.tables)
        self._workers = [worker for worker, share in enumerate(self.shares) for _ in share]

    def worker_of(self, replica: int) -> int:
        return self._workers[replica]

    def gather(self, rows: Tensor) -> Tensor:
        """Send the other workers a row for each of this worker's replicas, and return the rows of all replicas."""
        every = rows.new_empty(self.replicas, *rows.shape[1:])
        every[self.own.start : self.own.stop] = rows
        incoming = {peer: [every[self.shares[peer].start : self.shares[peer].stop]] for peer in self.link.peers}
        self.link.exchange({peer: [rows] for peer in self.link.peers}, incoming)
        return every

    def _assign_owners(self, positions: Sequence[int]) -> dict[int, int]:
        """Give each of these parameters, the largest first, to the replica that has the least so far."""
        # A worker has consecutive replicas, so ties go to replicas that lie far apart: 0, 4, 2, 6 and so on of eight.
        loads = dict.fromkeys(sorted(range(self.replicas), key=_reversed_bits), 0)
        owners = {}
        for position in sorted(positions, key=lambda each: -self.parameters[each].numel()):
            owner = min(loads, key=loads.__getitem__)
            owners[position] = owner
            loads[owner] += self.parameters[position].numel()
        return owners


def _reversed_bits(number: int) -> str:
    """Write a number's bits backwards. As a sort key, this puts neighbouring numbers far apart."""
    return f"{number:032b}"[::-1]
