"""Replicas that combine their gradients at every step, which is the maths of one large batch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardfit.configs.parallel import ParallelConfig
from shardfit.core.seeds import derive_seed
from shardfit.learning.batching.epoch_sizes import even_ranges
from shardfit.learning.batching.planning import Round, step_order
from shardfit.learning.runtime.generators import seed_generators
from shardfit.learning.sync.gradients import Gradient, after_move, weighted_mean
from shardfit.learning.sync.partitions import flatten, movement
from shardfit.learning.training.exchange import Exchange
from shardfit.learning.training.link import Link
from shardfit.learning.training.replica import Replica
from shardfit.learning.training.updates import Updater


class AllReduce:
    """Steps this worker's `replicas` in turn. Each has an updater, or they share parameters and the first one's."""

    def __init__(
        self, link: Link, replicas: Sequence[Replica], updaters: Sequence[Updater], config: ParallelConfig
    ) -> None:
        self._link = link
        self._replicas = replicas
        self._updaters = updaters
        self._own = even_ranges(config.replicas, link.size)[link.rank]
        self._size = sum(parameter.numel() for parameter in replicas[0].parameters)
        self._exchange = Exchange(link, replicas[0], config)

    def train(self, round_: Round) -> None:
        device = self._replicas[0].loss_sum.device
        for step, (progress, _) in enumerate(step_order(round_.common_steps)):
            for slot, (number, replica) in enumerate(zip(self._own, self._replicas, strict=True)):
                # The replicas of a worker share a generator, so each draws anew from its own position.
                seed_generators(derive_seed(round_.shards[number].seed, step), device)
                before = replica.targets
                replica.backward()
                self._exchange.take(slot, replica.parameters, replica.targets - before)
            self._set_gradients(self._exchange.means())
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
        padded = own + own[:1] * (self._exchange.slots - len(own))
        sent = {name: torch.stack([getattr(each, name) for each in padded]) for name in ("values", "examples")}
        arrived = self._link.gather(sent)
        mean = weighted_mean(
            Gradient(arrived["values"][place], own[0].lengths, arrived["examples"][place], own[0].is_buffer)
            for place in self._exchange.places
        )
        weights[self._size :] = after_move(start[self._size :], mean.values)
        return weights

    def _set_gradients(self, means: Sequence[Tensor | None]) -> None:
        """An updater may change its gradients in place, so all but the last get copies."""
        for updater in self._updaters:
            needs_copies = updater is not self._updaters[-1]
            for parameter, mean in zip(updater.segments.parameters, means, strict=True):
                parameter.grad = mean.clone() if needs_copies and mean is not None else mean
