"""The local steps that a replica takes on one shard."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import optim

from shardfit.learning.batches import Batch
from shardfit.learning.network import Network
from shardfit.learning.partitions import trainable


@dataclass(frozen=True)
class Steps:
    """Totals over a shard's steps."""

    loss_sum: float
    # For each segment, the examples whose gradient reached it.
    reached: list[int]


def take_steps(
    network: Network,
    optimizer: optim.Optimizer,
    batches: Iterable[Batch],
    task_weights: Mapping[str, float],
    rate_at: Callable[[float], float],
) -> Steps:
    """One step per batch. Nothing here waits for the device until the last step is queued."""
    network.train()
    parameters = trainable(network)
    reached = [0] * len(parameters)
    loss_sum = torch.zeros((), device=parameters[0].device)
    for batch in batches:
        for group in optimizer.param_groups:
            group["lr"] = rate_at(batch.progress)
        loss = network.loss(batch.task, batch.examples) * task_weights[batch.task]
        loss.backward()
        optimizer.step()
        loss_sum.add_(loss.detach(), alpha=batch.rows)
        for position, parameter in enumerate(parameters):
            if parameter.grad is not None:
                reached[position] += batch.rows
                parameter.grad = None
    return Steps(loss_sum.item(), reached)
