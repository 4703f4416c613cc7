"""One step's exchange between the workers of allreduce: gradients go to their owners, and new values come back.

Every replica's gradient arrives first, and only then are they added, in replica order. So neither the number of
workers nor the link between them leaves a trace in the bits.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from shardfit.configs.parallel import ParallelConfig
from shardfit.learning.sync.partitions import laid_out_like
from shardfit.learning.sync.sparse_rows import TableRows, weighted_sum
from shardfit.learning.training.early_buckets import EarlyBuckets
from shardfit.learning.training.flat_gradients import Bucket, FlatGradients
from shardfit.learning.training.team import Team


class Reach(IntEnum):
    """The kind of a gradient. The largest over all replicas is the kind that one large batch would have given."""

    NONE = 0
    SPARSE = 1
    DENSE = 2

    @classmethod
    def of(cls, gradient: Tensor | None) -> "Reach":
        """Tell whether a gradient is missing, sparse or dense."""
        if gradient is None:
            return cls.NONE
        return cls.SPARSE if gradient.is_sparse else cls.DENSE


class _Header(NamedTuple):
    """What a replica tells all others of its step."""

    targets: int
    must_send_again: bool
    # For each parameter, its `Reach`.
    reaches: Sequence[int]
    # For each table, the rows that its gradient has.
    row_counts: Sequence[int]

    def packed(self) -> list[int]:
        """Flatten the header into integers, so that it can be sent as a tensor."""
        return [self.targets, int(self.must_send_again), *self.reaches, *self.row_counts]

    @classmethod
    def unpack(cls, packed: Sequence[int], parameters: int) -> "_Header":
        """Undo `packed`, for a network with this number of `parameters`."""
        targets, must_send_again, *rest = packed
        return cls(targets, bool(must_send_again), rest[:parameters], rest[parameters:])


class Means(NamedTuple):
    """A step's gradients, weighted by the replicas' targets. Each is known by its parameter's position."""

    # Of every parameter that some replica reached.
    reaches: dict[int, Reach]
    # Of every table among those, the rows that were reached.
    numbers: dict[int, Tensor]
    # Of those that this worker's replicas own. A table has only its rows.
    values: dict[int, Tensor]

    def gradient(self, position: int, parameter: Tensor, values: Tensor) -> Tensor:
        """Turn a parameter's mean `values` into a dense or sparse gradient, as one large batch would have given it.

        If the parameter at `position` is a sparse embedding table, `values` has only the rows listed in `numbers`. The
        result is dense if any replica's gradient was.
        """
        if position in self.numbers:
            values = TableRows(self.numbers[position], values).as_gradient(parameter)
        if self.reaches[position] is Reach.DENSE:
            return laid_out_like(parameter, values.to_dense())
        return values if values.is_sparse else values.to_sparse(1)


class Exchange:
    """Sends gradients to their owners, and values back. `last_parameters` are of the worker's last replica."""

    def __init__(self, team: Team, last_parameters: Sequence[Tensor], config: ParallelConfig) -> None:
        """Make the buffers in which gradients are sent and received.

        Uncompressed ones on a CPU are sent while the backward pass still runs, if the link can send in the background.
        That pass is the one of this worker's last replica, whose parameters are `last_parameters`.
        """
        self._team = team
        self._link = team.link
        sends_early = self._link.sends_in_background and last_parameters[0].is_cpu and config.compression == "none"
        self._flat = FlatGradients(team, config, in_buckets=sends_early)
        self._early = EarlyBuckets(self._link, self._flat, last_parameters, len(team.own) - 1)
        # By replica.
        self._headers: dict[int, _Header] = {}
        self._rows: dict[int, list[TableRows]] = {}

    def sending_early(self) -> AbstractContextManager[None]:
        """Return a context in which gradients are sent while the backward pass still runs, where that is possible."""
        return self._early.watching()

    def take(self, replica: int, parameters: Sequence[Tensor], targets: int) -> None:
        """Move a replica's gradients from its parameters into the buffers that are sent, and note a header for them.

        Those that the backward pass has already put there are skipped, unless they have changed since. The header tells
        the other workers the step's targets, whether each gradient is missing, sparse or dense, each embedding table's
        number of rows, and whether what was sent early must be sent again.
        """
        team = self._team
        is_last = replica == team.own[-1]
        must_send_again = is_last and self._early.took_too_early()
        for position in team.dense:
            is_there = is_last and self._early.has_taken(position) and not must_send_again
            if not is_there:
                self._flat.put(replica - team.own.start, position, parameters[position].grad)
        self._rows[replica] = [TableRows.of(parameters[table]) for table in team.tables]
        reaches = [Reach.of(parameter.grad) for parameter in parameters]
        row_counts = [len(rows.numbers) for rows in self._rows[replica]]
        self._headers[replica] = _Header(targets, must_send_again, reaches, row_counts)
        for parameter in parameters:
            parameter.grad = None

    def means(self) -> Means:
        """Send each gradient to the replica that owns its parameter, and average it there, weighted by targets.

        If any gradient changed after it was sent during the backward pass, all are sent again, and none is sent early
        from then on. The result says which parameters got a gradient (`reaches`) and which rows of each embedding table
        did (`numbers`). It has the mean `values` only for what this worker owns.
        """
        team = self._team
        self._flat.compress()
        headers = self._send(self._early.unsent())
        self._early.wait()
        if any(header.must_send_again for header in headers):
            self._early.stop()
            self._send(self._flat.buckets)
        total = sum(header.targets for header in headers) or 1
        weights = [header.targets / total for header in headers]
        kinds = map(max, zip(*(header.reaches for header in headers), strict=True))
        reaches = {position: Reach(kind) for position, kind in enumerate(kinds) if kind}
        values = {position: mean for position, mean in self._flat.means(weights).items() if position in reaches}

        numbers = {}
        for table, parts in self._exchange_tables(headers).items():
            if table not in reaches:
                continue
            if team.owners[table] in team.own:
                numbers[table], values[table] = weighted_sum(parts, weights)
            else:
                numbers[table] = torch.cat([part.numbers for part in parts]).unique()
        return Means(reaches, numbers, values)

    def share(self, own: Mapping[int, Tensor], row_counts: Mapping[int, int]) -> dict[int, Tensor]:
        """Send the `own` values to all other workers, and return them with theirs, by the position of the parameter.

        An embedding table is sent only if it is in `row_counts`, with that many rows. Other parameters always have a
        value, which means nothing if its owner gave none.
        """
        team = self._team
        values = dict(own)
        if not self._link.peers:
            return values
        outgoing = {peer: list(tensors) for peer, tensors in self._flat.values_out.items()}
        incoming = {peer: list(tensors) for peer, tensors in self._flat.values_in.items()}
        for position in team.dense:
            if position in own:
                self._flat.value_of(position).copy_(own[position])
            else:
                values[position] = self._flat.value_of(position)
        for table, count in row_counts.items():
            if table in own:
                for tensors in outgoing.values():
                    tensors.append(own[table])
            else:
                values[table] = self._empty_rows(table, count)
                incoming[team.worker_of(team.owners[table])].append(values[table])
        self._link.exchange(outgoing, incoming)
        return values

    def _send(self, buckets: Sequence[Bucket]) -> list[_Header]:
        """Exchange these buckets of gradients with all peers, and return each replica's summary of its step."""
        team = self._team
        if not self._link.peers:
            return [self._headers[replica] for replica in team.own]
        own = torch.tensor([self._headers[replica].packed() for replica in team.own])
        arrived = {peer: own.new_empty(len(team.shares[peer]), own.shape[1]) for peer in self._link.peers}
        outgoing: dict[int, list[Tensor]] = {peer: [] for peer in arrived}
        incoming: dict[int, list[Tensor]] = {peer: [] for peer in arrived}
        for peer in arrived:
            for bucket in buckets:
                outgoing[peer] += bucket.outgoing[peer]
                incoming[peer] += bucket.incoming[peer]
            outgoing[peer].append(own)
            incoming[peer].append(arrived[peer])
        self._link.exchange(outgoing, incoming)
        for peer, rows in arrived.items():
            for replica, packed in zip(team.shares[peer], rows.tolist(), strict=True):
                self._headers[replica] = _Header.unpack(packed, len(team.parameters))
        return [self._headers[replica] for replica in range(team.replicas)]

    def _exchange_tables(self, headers: Sequence[_Header]) -> dict[int, list[TableRows]]:
        """Exchange the sparse gradients of the embedding tables, and return each replica's rows by table.

        All workers get the row numbers. Only the table's home, the worker that steps it, gets the values.
        """
        team = self._team
        if not team.tables:
            return {}
        outgoing: dict[int, list[Tensor]] = {peer: [] for peer in self._link.peers}
        incoming: dict[int, list[Tensor]] = {peer: [] for peer in self._link.peers}
        found: dict[int, list[TableRows]] = {table: [] for table in team.tables}
        for index, table in enumerate(team.tables):
            home = team.worker_of(team.owners[table])
            for replica, header in enumerate(headers):
                if replica in team.own:
                    rows = self._rows[replica][index]
                    for tensors in outgoing.values():
                        tensors.append(rows.numbers)
                    if home != self._link.rank:
                        outgoing[home].append(rows.values)
                else:
                    count = header.row_counts[index]
                    numbers = team.parameters[table].new_empty(count, dtype=torch.int64)
                    rows = TableRows(numbers, self._empty_rows(table, count if home == self._link.rank else 0))
                    incoming[team.worker_of(replica)].append(rows.numbers)
                    if home == self._link.rank:
                        incoming[team.worker_of(replica)].append(rows.values)
                found[table].append(rows)
        self._link.exchange(outgoing, incoming)
        return found

    def _empty_rows(self, table: int, rows: int) -> Tensor:
        """Make an empty tensor in which to receive that many rows of the embedding table at position `table`."""
        parameter = self._team.parameters[table]
        return parameter.new_empty(rows, *parameter.shape[1:])
