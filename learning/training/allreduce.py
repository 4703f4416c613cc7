"""Replicas that combine their gradients at every step, which is the maths of one large batch.

A worker steps its share of the replicas in turn. Workers exchange slices of every replica's gradient, and only
then add them, in replica order. So neither their number nor the link between them leaves a trace in the bits.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from shardfit.configs.parallel import ParallelConfig
from shardfit.core.seeds import derive_seed
from shardfit.learning.batching.epoch_sizes import even_ranges
from shardfit.learning.batching.planning import Round, step_order
from shardfit.learning.runtime.generators import seed_generators
from shardfit.learning.sync.compression import BLOCK, decode, encode
from shardfit.learning.sync.gradients import Gradient, after_move, weighted_mean
from shardfit.learning.sync.partitions import flatten, movement, views_of
from shardfit.learning.training.context import TrainingContext
from shardfit.learning.training.link import Link
from shardfit.learning.training.replica import Replica
from shardfit.learning.training.updates import Updater

# A replica counts a sparse gradient as 1 and a dense one as this, so that their sum tells if any was dense.
_DENSE = 1 << 20


class AllReduce:
    """`replicas` are this worker's. Each has an updater, or they share their parameters and the first one's."""

    def __init__(
        self, link: Link, replicas: Sequence[Replica], updaters: Sequence[Updater], config: ParallelConfig
    ) -> None:
        self._link, self._replicas, self._updaters, self._config = link, replicas, updaters, config
        shares, parameters = even_ranges(config.replicas, link.size), replicas[0].parameters
        self._own = shares[link.rank]
        # Where each replica is in what arrives, as (worker, slot). Every worker sends as many slots as the fullest.
        self._places = [(worker, slot) for worker, share in enumerate(shares) for slot in range(len(share))]
        self._size = sum(parameter.numel() for parameter in parameters)
        width = math.ceil(self._size / (link.size * BLOCK)) * BLOCK
        self._gradients = torch.zeros(len(shares[0]), link.size * width, device=parameters[0].device)
        self._views = [views_of(row, parameters) for row in self._gradients]
        self._residuals = torch.zeros_like(self._gradients) if config.feeds_errors_back else None

    def train(self, round_: Round) -> None:
        device = self._gradients.device
        for step, (progress, _) in enumerate(step_order(round_.common_steps)):
            counts = torch.zeros(len(self._gradients), 1 + len(self._views[0]), dtype=torch.int64)
            for slot, number in enumerate(self._own):
                # The replicas of a worker share a generator, so each draws anew from its own position.
                seed_generators(derive_seed(round_.shards[number].seed, step), device)
                counts[slot] = torch.tensor(self._backward(slot))
            self._set_mean_gradient(counts)
            for updater, replica in zip(self._updaters, self._replicas, strict=False):
                # An update that draws, as of noise, must draw the same on every replica.
                if not replica.network.shares_parameters:
                    seed_generators(derive_seed(round_.shards[0].seed, step, "update"), device)
                updater.apply(replica.context, round_.epochs_done(progress))
            for replica in self._replicas[len(self._updaters) :]:
                replica.network.after_step(self._updaters[0].last_step)

    def final_weights(self, start: Tensor) -> Tensor:
        """The flat weights. Each replica has kept its own buffers, which are averaged now."""
        weights, buffers = flatten(self._replicas[0].network), range(self._size, len(start))
        if not buffers:
            return weights
        own = [movement(start, each.network, each.reached, each.targets).cut(buffers) for each in self._replicas]
        padded = own + own[:1] * (len(self._gradients) - len(own))
        sent = {name: torch.stack([getattr(each, name) for each in padded]) for name in ("values", "examples")}
        arrived = self._link.gather(sent)
        mean = weighted_mean(
            Gradient(arrived["values"][place], own[0].lengths, arrived["examples"][place], own[0].is_buffer)
            for place in self._places
        )
        weights[self._size :] = after_move(start[self._size :], mean.values)
        return weights

    def _backward(self, slot: int) -> list[int]:
        """Fill a slot with its replica's gradient. Returns its targets, and then which parameters it reached."""
        replica = self._replicas[slot]
        before = replica.targets
        replica.backward()
        counts = [replica.targets - before]
        for parameter, view in zip(replica.parameters, self._views[slot], strict=True):
            gradient, parameter.grad = parameter.grad, None
            counts.append(0 if gradient is None else 1 if gradient.is_sparse else _DENSE)
            view.zero_() if gradient is None else view.copy_(gradient.to_dense())
        return counts

    def _set_mean_gradient(self, counts: Tensor) -> None:
        link, gradients = self._link, self._gradients
        if self._residuals is not None:
            gradients.add_(self._residuals)
        encoded = encode(gradients, self._config.compression)
        if self._residuals is not None:
            torch.sub(gradients, decode(encoded), out=self._residuals)
        slices = {name: tensor.unflatten(1, (link.size, -1)).transpose(0, 1) for name, tensor in encoded.items()}
        arrived = link.swap(slices | {"counts": counts.expand(link.size, *counts.shape)})
        all_counts = arrived.pop("counts")
        (total, *reached), targets = all_counts.sum((0, 1)).tolist(), all_counts[..., 0].tolist()
        values = decode(arrived)
        # Multiplying and adding apart: fused, they could round differently at the end of a slice.
        mean = TrainingContext.aggregate(
            values[worker, slot].mul_(targets[worker][slot] / (total or 1)) for worker, slot in self._places
        )
        mean = link.gather({"mean": mean})["mean"].flatten()
        for updater in self._updaters:
            updater.segments.set_gradient(mean if updater is self._updaters[-1] else mean.clone())
            for parameter, count in zip(updater.segments.parameters, reached, strict=True):
                if count < _DENSE and parameter.grad is not None:
                    parameter.grad = parameter.grad.to_sparse(1) if count else None
