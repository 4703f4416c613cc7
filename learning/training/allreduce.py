"""Replicas that combine their gradients at every step, which is the maths of one large batch.

Each replica steps only the parameters that it owns, and keeps only their optimizer state, as in ZeRO's first stage.
It then sends the new weights to the others. If an optimizer may look across parameters, the owners send the mean
gradients instead, and every replica steps all parameters.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from shardfit.configs.parallel import ParallelConfig
from shardfit.core.seeds import derive_seed
from shardfit.learning.batching.planning import Round, step_order
from shardfit.learning.runtime.generators import seed_generators
from shardfit.learning.sync.gradients import after_move, weighted_mean
from shardfit.learning.sync.partitions import buffers_moved
from shardfit.learning.training.exchange import Exchange, Means, Reach
from shardfit.learning.training.replica import Replica
from shardfit.learning.training.team import Team
from shardfit.learning.training.updates import Updater


class AllReduce:
    """Steps this worker's `replicas` in turn, each with its updater."""

    def __init__(
        self, team: Team, replicas: Sequence[Replica], updaters: Sequence[Updater], config: ParallelConfig
    ) -> None:
        """Set up the exchange. If the optimizer allows, each replica keeps the state of only its own parameters."""
        self._team = team
        self._replicas = dict(zip(team.own, replicas, strict=True))
        self._updaters = dict(zip(team.own, updaters, strict=True))
        self._exchange = Exchange(team, replicas[-1].parameters, config)
        self._device = replicas[0].loss_sum.device
        # For each copy of the weights on this worker, the replicas that have it.
        self._copies: list[Sequence[int]] = [[number] for number in team.own]
        if replicas[0].network.shares_parameters:
            self._copies = [team.own]
        self._clips_norm = updaters[0].clips_norm
        self.is_partitioned = updaters[0].can_be_partitioned()
        # For each table whose optimizer has changed only the rows of its gradients, which rows those were.
        self.stepped_rows = {
            table: torch.zeros(len(team.parameters[table]), dtype=torch.bool, device=self._device)
            for table in team.tables
            if self.is_partitioned and updaters[0].steps_only_reached_rows(table)
        }
        if self.is_partitioned:
            for number, updater in self._updaters.items():
                updater.keep_only([position for position, owner in team.owners.items() if owner == number])

    def train(self, round_: Round) -> None:
        """Take every step of the round: compute each replica's gradient, average them, and update the weights."""
        update = self._step_partitions if self.is_partitioned else self._step_all
        with self._exchange.sending_early():
            for step, (progress, _) in enumerate(step_order(round_.common_steps)):
                for number, replica in self._replicas.items():
                    # The replicas of a worker share a generator, so each draws anew from its own position.
                    seed_generators(derive_seed(round_.shards[number].seed, step), self._device)
                    before = replica.targets
                    replica.backward()
                    self._exchange.take(number, replica.parameters, replica.targets - before)
                # An update that draws, as of noise, must draw the same on every replica.
                seed = derive_seed(round_.shards[0].seed, step, "update")
                update(self._exchange.means(), round_.epochs_done(progress), seed)

    def mean_buffers(self, start: Tensor) -> Tensor:
        """Average the buffers, of which each replica has kept its own. `start` has their first values, flat."""
        if not len(start):
            return start
        own = [buffers_moved(start, each.network, each.targets) for each in self._replicas.values()]
        values = self._team.gather(torch.stack([each.values for each in own]))
        examples = self._team.gather(torch.stack([each.examples for each in own]))
        moves = (replace(own[0], values=move, examples=count) for move, count in zip(values, examples, strict=True))
        return after_move(start, weighted_mean(moves).values)

    def _step_partitions(self, means: Means, epochs_done: float, seed: int) -> None:
        """Step each parameter on its owner, and send the new weights to the other replicas."""
        for position, values in means.values.items():
            parameter = self._owned(position)
            parameter.grad = means.gradient(position, parameter, values)
        gradients = {number: updater.clipped_values() for number, updater in self._updaters.items()}
        norm = self._total_norm(means, list(gradients.values())) if self._clips_norm and means.reaches else None
        for number, updater in self._updaters.items():
            updater.step(self._replicas[number].context, epochs_done, gradients[number], norm)
        self._share_weights(means)
        for updater in self._updaters.values():
            seed_generators(seed, self._device)
            updater.finish()

    def _total_norm(self, means: Means, gradients: Sequence[dict[int, Tensor]]) -> Tensor:
        """Compute the norm of the step's whole gradient, for clipping, from the parts that all workers own.

        `gradients` has, for each of this worker's replicas, those that it owns by the position of their parameter.
        """
        own = torch.zeros(len(gradients), len(self._team.parameters), device=self._device)
        for slot, by_position in enumerate(gradients):
            for position, gradient in by_position.items():
                own[slot, position] = torch.linalg.vector_norm(gradient)
        # Only its owner has a norm for a parameter, so the sum is exact.
        norms = self._team.gather(own).sum(dim=0)
        total: Tensor = torch.linalg.vector_norm(norms[list(means.reaches)])
        return total

    @torch.no_grad()
    def _share_weights(self, means: Means) -> None:
        """Copy each updated parameter from the replica that stepped it to all the others.

        Of an embedding table whose optimizer changes only the rows that had a gradient, only those rows are sent. They
        are also marked in `stepped_rows`, for the checkpoint.
        """
        rows = {}
        for table, numbers in means.numbers.items():
            if means.reaches[table] is Reach.DENSE:
                self.stepped_rows.pop(table, None)
            if table in self.stepped_rows:
                self.stepped_rows[table].index_fill_(0, numbers, True)
                rows[table] = numbers
        own = {position: self._owned(position) for position in means.values}
        for table in rows.keys() & own.keys():
            own[table] = own[table].index_select(0, rows[table])
        counts = {table: len(rows.get(table, self._team.parameters[table])) for table in means.numbers}
        weights = self._exchange.share(own, counts)

        for holders in self._copies:
            parameters = self._replicas[holders[0]].parameters
            for position in means.reaches:
                if self._team.owners[position] in holders:
                    continue
                if position in rows:
                    parameters[position].index_copy_(0, rows[position], weights[position])
                else:
                    parameters[position].copy_(weights[position])

    def _step_all(self, means: Means, epochs_done: float, seed: int) -> None:
        """Send the mean gradients to every replica, and step all parameters on each."""
        values = self._exchange.share(means.values, {table: len(rows) for table, rows in means.numbers.items()})
        for number, replica in self._replicas.items():
            for position in means.reaches:
                parameter = replica.parameters[position]
                # An optimizer may change a gradient in place, or keep it.
                parameter.grad = means.gradient(position, parameter, values[position].clone())
            seed_generators(seed, self._device)
            self._updaters[number].apply(replica.context, epochs_done)

    def _owned(self, position: int) -> Tensor:
        """Return the parameter at this position, from the replica that steps it. That must be one of this worker's."""
        return self._replicas[self._team.owners[position]].parameters[position]
