"""A replica of a user's module, whose targets are counted only once its step has run."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from shardfit.configs.training import Precision
from shardfit.core.seeds import derive_seed
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.runtime.generators import seed_generators
from shardfit.learning.sync.partitions import IF_MOVED
from shardfit.learning.training.context import TrainingContext
from shardfit.learning.training.replica import Replica

Step = tuple[float, int, Sequence[tuple[Any, int]]]
"""A step's progress through the shard, its rows, and for each sub-model a batch and the number of items in it."""


class ModuleReplica(Replica):
    """A replica whose loss comes from a module's `step`."""

    def __init__(
        self,
        network: ModuleLearner,
        context: TrainingContext,
        steps: Iterator[Step],
        seed: int,
        *,
        traced: bool,
        precision: Precision,
    ) -> None:
        """Set up a replica that trains on `steps`. The random seed of each is derived from `seed` and its number.

        The base class gets no batches and no loss functions, since `steps` and the module's `step` take their place.
        """
        super().__init__(network, context, iter(()), {}, traced=traced, precision=precision)
        self._learner = network
        self._steps = enumerate(steps)
        self._seed = seed

    def _gradient(self) -> tuple[float, int]:
        """Run the next step's batches forward and backward, and return its progress and its number of targets.

        A step may be split into several batches. Their losses are then summed, and the gradients divided by all targets
        at the end, which gives the mean over the whole step. Progress is the share of the shard that is done.
        """
        number, (progress, rows, batches) = next(self._steps)
        # Loading may have drawn from the generators, if it ran in this process.
        seed_generators(derive_seed(self._seed, number), self.loss_sum.device)
        total = torch.zeros_like(self.loss_sum)
        targets = 0
        for batch, items in batches:
            losses = self._losses(batch, items)
            if not len(losses):
                continue
            loss = losses.sum() if len(batches) > 1 else _mean_of(losses)
            loss.backward()
            total = total + loss.detach()
            targets += len(losses)
        if len(batches) > 1 and targets:
            for gradient in (total, *(each.grad for each in self.parameters if each.grad is not None)):
                gradient.div_(targets)
        self.context.state["loss"] = total
        self.context.state["samples_done"] += rows
        return progress, targets

    def counts(self) -> list[int]:
        """Count, for each parameter, the targets that gave it a gradient.

        One that got none counts only if it has moved, since a module may move it by itself, as AveragedModel does.
        """
        return [count or IF_MOVED for count in self.reached]

    def _losses(self, batch: Any, items: int) -> Tensor:
        """Run the module's step on a batch and return each target's loss. If steps are traced, also keep its tally."""
        with self._precision():
            if self._tallies is None:
                return self._learner.step(batch, items)["loss"].float()
            values, tally = self._learner.step_and_tally(batch, items)
        self._tallies.append(tally)
        return values["loss"].float()


def _mean_of(losses: Tensor) -> Tensor:
    """Average the losses. A mean that was only repeated for each target is taken as it is."""
    is_repeated = losses.stride(0) == 0
    return losses[0] if is_repeated else losses.mean()
