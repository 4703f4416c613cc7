"""One step's exchange of gradients between the workers of allreduce.

Every replica's gradient arrives whole or in slices, and only then are they added, in replica order. So neither the
number of workers nor the link between them leaves a trace in the bits.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from shardfit.configs.parallel import ParallelConfig
from shardfit.learning.batching.epoch_sizes import even_ranges
from shardfit.learning.sync.compression import BLOCK, decode, encode
from shardfit.learning.sync.partitions import laid_out_like, views_of
from shardfit.learning.sync.sparse_rows import Rows, sparse_tables, weighted_sum
from shardfit.learning.training.context import TrainingContext
from shardfit.learning.training.link import Link
from shardfit.learning.training.replica import Replica

# How a replica reached a parameter. The largest over all replicas says which kind of gradient their mean is.
_UNREACHED = 0
_SPARSE = 1
_DENSE = 2


class Exchange:
    """Each of this worker's replicas has a slot. Every worker sends as many slots as the fullest has."""

    def __init__(self, link: Link, replica: Replica, config: ParallelConfig) -> None:
        shares = even_ranges(config.replicas, link.size)
        self.slots = len(shares[0])
        # Where each replica is in what arrives, as (worker, slot).
        self.places = [(worker, slot) for worker, share in enumerate(shares) for slot in range(len(share))]
        self._link = link
        self._compression = config.compression
        self._parameters = replica.parameters

        tables = sparse_tables(replica.network)
        self._tables = [position for position, each in enumerate(self._parameters) if each in tables]
        self._others = [position for position, each in enumerate(self._parameters) if each not in tables]
        size = sum(self._parameters[position].numel() for position in self._others)
        width = max(math.ceil(size / (link.size * BLOCK)), 1) * BLOCK
        self._flat = torch.zeros(self.slots, link.size * width, device=self._parameters[0].device)
        self._views = [self._views_of(row) for row in self._flat]
        self._residuals = torch.zeros_like(self._flat) if config.feeds_errors_back else None
        self._rows = [{each: Rows.none_of(self._parameters[each]) for each in self._tables} for _ in range(self.slots)]
        # For each slot: its targets, how it reached each parameter, and its number of rows of each table.
        self._counts = [[0] * (1 + len(self._parameters) + len(self._tables)) for _ in range(self.slots)]

    def take(self, slot: int, parameters: Sequence[Tensor], targets: int) -> None:
        """Move a replica's gradients out of its parameters and into its slot."""
        reached = []
        for position, parameter in enumerate(parameters):
            gradient = parameter.grad
            parameter.grad = None
            reached.append(_UNREACHED if gradient is None else _SPARSE if gradient.is_sparse else _DENSE)
            if position in self._rows[slot]:
                self._rows[slot][position] = Rows.none_of(parameter) if gradient is None else Rows.of(gradient)
            elif gradient is None:
                self._views[slot][position].zero_()
            else:
                self._views[slot][position].copy_(gradient.to_dense())
        self._counts[slot] = [targets, *reached, *(len(rows.numbers) for rows in self._rows[slot].values())]

    def means(self) -> list[Tensor | None]:
        """For each parameter, all replicas' gradients weighted by their targets. It is None if none reached it."""
        counts = torch.tensor(self._counts)
        arrived = self._link.swap(self._slices() | {"counts": counts.expand(self._link.size, *counts.shape)})
        all_counts = arrived.pop("counts").tolist()
        by_replica = [all_counts[worker][slot] for worker, slot in self.places]
        total = sum(each[0] for each in by_replica) or 1
        weights = [each[0] / total for each in by_replica]
        most = [max(column) for column in zip(*by_replica, strict=True)]
        reached = most[1 : 1 + len(self._parameters)]

        values = decode(arrived)
        # Multiplying and adding apart: fused, they could round differently at the end of a slice.
        weighted = (values[place].mul_(weight) for place, weight in zip(self.places, weights, strict=True))
        sent = {"mean": TrainingContext.aggregate(weighted)}
        columns = {table: number for number, table in enumerate(self._tables, 1 + len(self._parameters))}
        for table, column in columns.items():
            sent |= self._padded_rows(table, most[column])
        gathered = self._link.gather(sent)

        means = self._views_of(gathered["mean"].flatten())
        for table, column in columns.items():
            parts = [
                Rows(
                    gathered[f"numbers {table}"][place][: each[column]],
                    gathered[f"rows {table}"][place][: each[column]],
                )
                for place, each in zip(self.places, by_replica, strict=True)
            ]
            means[table] = weighted_sum(parts, weights).as_gradient(self._parameters[table])
        return [_as_reached(each, means[position], reached[position]) for position, each in enumerate(self._parameters)]

    def _views_of(self, flat: Tensor) -> dict[int, Tensor]:
        """The parts of a flat vector, by the position of their parameter. It has none for the tables."""
        views = views_of(flat, [self._parameters[position] for position in self._others])
        return dict(zip(self._others, views, strict=True))

    def _slices(self) -> dict[str, Tensor]:
        """The flat gradients, compressed and cut into a slice for each worker."""
        if self._residuals is not None:
            self._flat.add_(self._residuals)
        encoded = encode(self._flat, self._compression)
        if self._residuals is not None:
            torch.sub(self._flat, decode(encoded), out=self._residuals)
        return {name: tensor.unflatten(1, (self._link.size, -1)).transpose(0, 1) for name, tensor in encoded.items()}

    def _padded_rows(self, table: int, most: int) -> dict[str, Tensor]:
        """Each slot's rows of a table, in tensors of the same shapes on every worker."""
        parameter = self._parameters[table]
        # Not every link can carry an empty tensor.
        length = max(most, 1)
        numbers = parameter.new_zeros(self.slots, length, dtype=torch.int64)
        values = parameter.new_zeros(self.slots, length, *parameter.shape[1:])
        for slot, own in enumerate(self._rows):
            count = len(own[table].numbers)
            numbers[slot, :count] = own[table].numbers
            values[slot, :count] = own[table].values
        return {f"numbers {table}": numbers, f"rows {table}": values}


def _as_reached(parameter: Tensor, mean: Tensor, reached: int) -> Tensor | None:
    """The mean as the kind of gradient that one large batch would have given."""
    if reached == _UNREACHED:
        return None
    if reached == _DENSE:
        return laid_out_like(parameter, mean.to_dense())
    return mean if mean.is_sparse else mean.to_sparse(1)
