"""The local steps that a replica takes on one shard."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import optim

from shardfit.learning.batches import Batch
from shardfit.learning.network import Loss, Network, target_of
from shardfit.learning.partitions import trainable


@dataclass(frozen=True)
class Objective:
    """A task's weight, and the user's loss if it has one."""

    weight: float
    loss: Loss | None


@dataclass(frozen=True)
class Steps:
    """Totals over a shard's steps. A target is a row, or a token where each token has a label."""

    loss_sum: float
    targets: int
    # For each trainable parameter, the targets whose gradient reached it.
    reached: list[int]


def take_steps(
    network: Network,
    optimizer: optim.Optimizer,
    batches: Iterable[Batch],
    objectives: Mapping[str, Objective],
    rate_at: Callable[[float], float],
) -> Steps:
    """One step per batch. Nothing here waits for the device until the last step is queued."""
    network.train()
    parameters = trainable(network)
    reached, total = [0] * len(parameters), 0
    loss_sum = torch.zeros((), device=parameters[0].device)
    for batch in batches:
        for group in optimizer.param_groups:
            group["lr"] = rate_at(batch.progress) * group["rate_scale"]
        objective, targets = objectives[batch.task], len(target_of(batch.examples))
        loss = network.loss(batch.task, batch.examples, objective.loss) * objective.weight
        loss.backward()
        optimizer.step()
        loss_sum.add_(loss.detach(), alpha=targets)
        total += targets
        for position, parameter in enumerate(parameters):
            if parameter.grad is not None:
                reached[position] += targets
                parameter.grad = None
    return Steps(loss_sum.item(), total, reached)
