"""The dense gradients of allreduce, in a flat vector for each replica. Each owner's parameters lie together."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardfit.configs.parallel import ParallelConfig
from shardfit.learning.sync.compression import BLOCK, decode, encode
from shardfit.learning.sync.partitions import views_of
from shardfit.learning.training.context import TrainingContext
from shardfit.learning.training.link import Messages
from shardfit.learning.training.team import Team

_MOST_BUCKETS = 8
_LEAST_BUCKET_BYTES = 1 << 19


class Bucket(NamedTuple):
    """Parameters whose gradients are sent together, with what goes to each peer and what comes from it."""

    positions: list[int]
    outgoing: Messages
    incoming: Messages


class FlatGradients:
    """A flat vector, or slot, for each of this worker's replicas. With `in_buckets`, it can be sent in parts."""

    def __init__(self, team: Team, config: ParallelConfig, *, in_buckets: bool) -> None:
        """Lay the dense parameters out by owner, and prepare the views that each step sends and receives into.

        A parameter's owner is the replica that averages its gradients, and each owner has one range of the flat vector.
        `buckets` are the messages that carry gradients to their owners: several with `in_buckets`, or else one.
        `values_out` and `values_in` carry the owners' results back.
        """
        self._team = team
        self._compression = config.compression
        # The backward pass reaches the last parameters first.
        order = team.dense[::-1]
        self._owned = [[each for each in order if team.owners[each] == owner] for owner in range(team.replicas)]
        self._starts: dict[int, int] = {}
        self._ranges: list[range] = []
        end = 0
        for positions in self._owned:
            start = end
            for position in positions:
                self._starts[position] = end
                end += team.parameters[position].numel()
            # No block of the compression has two owners.
            end += -end % BLOCK
            self._ranges.append(range(start, end))
        self._flat = team.parameters[0].new_zeros(len(team.own), max(end, BLOCK), requires_grad=False)
        self._views = [{each: self._view(row, each) for each in order} for row in self._flat]
        self._residuals = torch.zeros_like(self._flat) if config.feeds_errors_back else None
        self._encoded = encode(self._flat, self._compression)

        # For each replica, its encoded gradients in this worker's range.
        self._range = self._range_of(team.link.rank)
        own = [self._cut(self._encoded_slot(slot), self._range) for slot in range(len(team.own))]
        self._sources = [
            own[replica - team.own.start] if replica in team.own else _zeros_like(own[0])
            for replica in range(team.replicas)
        ]
        if in_buckets:
            self.buckets = [self._partial_bucket(each) for each in self._in_buckets(order)]
        else:
            self.buckets = [self._single_bucket(order)]
        self.values_out = {peer: [self._owned_values(team.link.rank)] for peer in team.link.peers}
        self.values_in = {peer: [self._owned_values(peer)] for peer in team.link.peers}

    def put(self, slot: int, position: int, gradient: Tensor | None) -> None:
        """Copy a parameter's gradient, or zeros if it has none, into the flat vector of the replica in `slot`."""
        if gradient is None:
            self._views[slot][position].zero_()
        else:
            self._views[slot][position].copy_(gradient.to_dense())

    def compress(self) -> None:
        """Compress each replica's flat gradient for sending. With error feedback, carry over what that leaves out."""
        if self._compression == "none":
            return
        if self._residuals is not None:
            self._flat.add_(self._residuals)
        for name, tensor in encode(self._flat, self._compression).items():
            self._encoded[name].copy_(tensor)
        if self._residuals is not None:
            torch.sub(self._flat, decode(self._encoded), out=self._residuals)

    def means(self, weights: Sequence[float]) -> dict[int, Tensor]:
        """Add up the gradients that have arrived, in replica order, for the parameters that are owned here."""
        if not self._range:
            return {}
        # Multiplying and adding apart: fused, they could round differently at the end of a range.
        weighted = (decode(source).mul_(weight) for source, weight in zip(self._sources, weights, strict=True))
        total = TrainingContext.aggregate(weighted)
        means: dict[int, Tensor] = {}
        for owner in self._team.own:
            positions = self._owned[owner]
            parameters = [self._team.parameters[each] for each in positions]
            views = views_of(total[self._ranges[owner].start - self._range.start :], parameters)
            means.update(zip(positions, views, strict=True))
        return means

    def value_of(self, position: int) -> Tensor:
        """Return the view through which a parameter's new value is sent or received.

        It lies in the first replica's flat gradient, which is free once the means are taken.
        """
        return self._views[0][position]

    def _view(self, row: Tensor, position: int) -> Tensor:
        """View the part of a flat vector that belongs to the parameter at `position`, in that parameter's shape."""
        return views_of(row[self._starts[position] :], [self._team.parameters[position]])[0]

    def _range_of(self, worker: int) -> range:
        """Find the range of the flat vector that a worker's replicas own."""
        share = self._team.shares[worker]
        return range(self._ranges[share[0]].start, self._ranges[share[-1]].stop)

    def _owned_values(self, worker: int) -> Tensor:
        """View the part of the first flat vector through which a worker sends the new values of what it owns."""
        part = self._range_of(worker)
        return self._flat[0, part.start : part.stop]

    def _encoded_slot(self, slot: int) -> dict[str, Tensor]:
        """Return the compressed gradient of one of this worker's replicas, such as its codes and scales."""
        return {name: tensor[slot] for name, tensor in self._encoded.items()}

    def _cut(self, encoded: Mapping[str, Tensor], part: range, offset: int = 0) -> dict[str, Tensor]:
        """Cut the range `part` of the flat vector out of a compressed gradient that starts at `offset`.

        An entry of a compressed tensor may stand for several values, as a scale does for a whole block.
        """
        cut = {}
        for name, tensor in encoded.items():
            values_each = self._flat.shape[1] // self._encoded[name].shape[1]
            cut[name] = tensor[(part.start - offset) // values_each : (part.stop - offset) // values_each]
        return cut

    def _in_buckets(self, order: Sequence[int]) -> list[list[int]]:
        """Cut the parameters, in this order, into a few buckets of similar size."""
        least = max(self._flat[0].nbytes // _MOST_BUCKETS, _LEAST_BUCKET_BYTES)
        buckets: list[list[int]] = [[]]
        size = 0
        for position in order:
            if size >= least:
                buckets.append([])
                size = 0
            buckets[-1].append(position)
            size += self._team.parameters[position].nbytes
        return buckets

    def _single_bucket(self, positions: list[int]) -> Bucket:
        """Make one bucket that sends each worker the whole range of gradients that it owns."""
        return self._with_messages(positions, lambda worker: [self._range_of(worker)])

    def _partial_bucket(self, positions: list[int]) -> Bucket:
        """Make a bucket that sends the gradients of only these parameters, each to the worker that owns it."""

        def parts_for(worker: int) -> Iterable[range]:
            """Yield, for each of a worker's replicas, the range of the flat vector that it owns in this bucket."""
            for owner in self._team.shares[worker]:
                if owned := [each for each in positions if self._team.owners[each] == owner]:
                    stop = self._starts[owned[-1]] + self._team.parameters[owned[-1]].numel()
                    yield range(self._starts[owned[0]], stop)

        return self._with_messages(positions, parts_for)

    def _with_messages(self, positions: list[int], parts_for: Callable[[int], Iterable[range]]) -> Bucket:
        """Make a bucket, with the views that go to each peer and those that receive from it.

        `parts_for` gives the ranges of the flat vector that a worker is to get from every replica.
        """
        team = self._team
        outgoing: dict[int, list[Tensor]] = {peer: [] for peer in team.link.peers}
        incoming: dict[int, list[Tensor]] = {peer: [] for peer in team.link.peers}
        for peer in team.link.peers:
            for slot in range(len(team.own)):
                for part in parts_for(peer):
                    outgoing[peer] += self._cut(self._encoded_slot(slot), part).values()
            for replica in team.shares[peer]:
                for part in parts_for(team.link.rank):
                    incoming[peer] += self._cut(self._sources[replica], part, self._range.start).values()
        return Bucket(positions, outgoing, incoming)


def _zeros_like(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Make zeroed tensors in which to receive a peer's gradients.

    They cannot be left empty: the padding after an owner's parameters is summed too, and no message fills it.
    """
    return {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}
