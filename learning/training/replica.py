"""A replica on one shard: its gradients step by step, and what it counts on the way."""

import operator
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from shardfit.configs.training import Precision
from shardfit.core.cancellation import stop_if_cancelled
from shardfit.learning.batching.batches import Batch
from shardfit.learning.metrics.tallies import Tally
from shardfit.learning.networks.learner import Learner, Loss
from shardfit.learning.sync.partitions import trainable
from shardfit.learning.training.context import TrainingContext
from shardfit.learning.training.updates import Updater


@dataclass(frozen=True)
class Objective:
    """A task's weight, and the user's loss if it has one."""

    weight: float
    loss: Loss | None


@dataclass(frozen=True)
class StepRecord:
    """A step, for callbacks. `seconds` runs from the step before it."""

    tally: Tally
    seconds: float


class Replica:
    """Computes a network's gradients on one shard, and counts the losses and targets.

    A target is a row, or a token where each token has a label. Unless `traced`, nothing waits for the device.
    """

    def __init__(
        self,
        network: Learner,
        context: TrainingContext,
        batches: Iterator[Batch],
        objectives: Mapping[str, Objective],
        *,
        traced: bool = False,
        precision: Precision = "float32",
    ) -> None:
        """Put the network in training mode, and start the counts at zero. If `traced`, each step is recorded."""
        self.network = network.train()
        self.context = context
        self.parameters = trainable(network)
        self._batches = batches
        self._objectives = objectives
        self._is_mixed = precision == "bf16"
        self.targets = 0
        # For each trainable parameter, the targets whose gradient reached it.
        self.reached = [0] * len(self.parameters)
        self.loss_sum = torch.zeros((), device=self.parameters[0].device)
        self.records: list[StepRecord] = []
        self._tallies: list[Tally] | None = [] if traced else None
        self._clock = time.perf_counter()

    def backward(self) -> float:
        """Leave the next batch's gradient in the parameters, count its loss, and return the share of the shard done."""
        stop_if_cancelled()
        progress, targets = self._gradient()
        if targets:
            self.loss_sum.add_(self.context.state["loss"], alpha=targets)
            self.targets += targets
        for position, parameter in enumerate(self.parameters):
            if parameter.grad is not None:
                self.reached[position] += targets
        if self._tallies:
            before = self._clock
            self._clock = time.perf_counter()
            self.records.append(StepRecord(reduce(operator.add, self._tallies), self._clock - before))
            self._tallies.clear()
        return progress

    def train_alone(
        self, updater: Updater, epochs_done: Callable[[float], float], is_late: Callable[[float], bool]
    ) -> bool:
        """Train through the shard without syncing with other replicas, and return whether it was finished.

        Both functions take the share of the shard that is done. `epochs_done` gives the position in the learning rate
        schedule, and `is_late` tells after each step whether to give up.
        """
        while not self.context.has_completed_all_samples():
            progress = self.backward()
            updater.apply(self.context, epochs_done(progress))
            if is_late(progress):
                return self.context.has_completed_all_samples()
        return True

    def counts(self) -> list[int]:
        """Count, for each parameter, the targets that gave it a gradient."""
        return self.reached

    def _gradient(self) -> tuple[float, int]:
        """Run the next batch forward and backward, and return the step's progress and its number of targets."""
        parts = self.context.fetch_batch(self._batches)
        results = self.context.train(parts, self._loss)
        progress = parts[0].progress if parts else 1.0
        return progress, sum(each.targets for each in results)

    def _precision(self) -> AbstractContextManager[object]:
        """Return a context that computes in bfloat16 under mixed precision, and otherwise changes nothing."""
        return torch.autocast(self.loss_sum.device.type, torch.bfloat16) if self._is_mixed else nullcontext()

    def _outputs(self, part: Batch) -> Tensor:
        """Run the network on part of a batch. Under mixed precision, the outputs go back to float32 for the loss."""
        with self._precision():
            outputs: Tensor = self.network(part.task, part.examples)
        return outputs.float() if self._is_mixed else outputs

    def _loss(self, part: Batch) -> Tensor:
        """Compute the loss on part of a batch, times its task's weight. If callbacks trace the steps, tally it too."""
        objective = self._objectives[part.task]
        outputs = self._outputs(part)
        if self._tallies is not None:
            on_host = {name: tensor.cpu() for name, tensor in part.examples.items()}
            self._tallies.append(self.network.tally(part.task, outputs.detach().cpu(), on_host))
        loss = self.network.loss(part.task, outputs, part.examples, objective.loss)
        return loss if objective.weight == 1 else loss * objective.weight
