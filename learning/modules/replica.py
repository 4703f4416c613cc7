"""A replica of a user's module, whose targets are counted only once its step has run."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from shardfit.configs.training import Precision
from shardfit.core.seeds import derive_seed
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.runtime.generators import seed_generators
from shardfit.learning.training.context import TrainingContext
from shardfit.learning.training.replica import Replica

Step = tuple[float, int, Sequence[tuple[Any, int]]]
"""How far through the shard its middle lies, its rows, and for each sub-model a batch and the items in it."""


class ModuleReplica(Replica):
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
        super().__init__(network, context, iter(()), {}, traced=traced, precision=precision)
        self._learner = network
        self._steps = enumerate(steps)
        self._seed = seed

    def _gradient(self) -> tuple[float, int]:
        number, (progress, rows, batches) = next(self._steps)
        # Loading may have drawn from the generators, if it ran in this process.
        seed_generators(derive_seed(self._seed, number), self.loss_sum.device)
        total = torch.zeros_like(self.loss_sum)
        targets = 0
        for batch, items in batches:
            if len(losses := self._losses(batch, items)):
                # A mean that stands for each of its targets is taken as it is.
                loss = losses.sum() if len(batches) > 1 else losses.mean() if losses.stride(0) else losses[0]
                loss.backward()
                total = total + loss.detach()
                targets = targets + len(losses)
        if len(batches) > 1 and targets:
            for gradient in (total, *(each.grad for each in self.parameters if each.grad is not None)):
                gradient.div_(targets)
        self.context.state["loss"] = total
        self.context.state["samples_done"] += rows
        return progress, targets

    def counts(self) -> list[int]:
        """A module may move a parameter by itself, as an AveragedModel does."""
        return [count or -1 for count in self.reached]

    def _losses(self, batch: Any, items: int) -> Tensor:
        with self._precision():
            if self._tallies is None:
                return self._learner.step(batch, items)["loss"].float()
            values, tally = self._learner.step_and_tally(batch, items)
        self._tallies.append(tally)
        return values["loss"].float()
