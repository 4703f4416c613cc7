"""Make a run's starting weights, and try on them the settings that only the network can check."""

from dataclasses import dataclass, replace

import torch

from shardfit.configs.errors import InputError
from shardfit.learning.examples import row_count, take
from shardfit.learning.learner import Learner
from shardfit.learning.optimizers import assign_parts
from shardfit.learning.partitions import constant_tensors, flatten
from shardfit.storage.blocks import Block, block_label, write_block
from shardfit.storage.run_log import Checkpoint
from shardfit.tasks.work.setup import Setup


@dataclass(frozen=True)
class FirstWeights:
    size: int
    checkpoint: Checkpoint
    constants: Block | None
    inheritance: str | None


def initialize(setup: Setup, device: torch.device) -> FirstWeights:
    """They are made on the CPU, so every device starts from the same ones."""
    parallel, network = setup.config.parallel, setup.new_network()
    inheritance = setup.start_weights(network)
    weights, constants = flatten(network), constant_tensors(network)
    if parallel.partitions > len(weights):
        raise InputError(
            f"parallel.partitions is {parallel.partitions}, but the model has only {len(weights)} parameters. Lower it."
        )
    assign_parts(network, setup.config.training)
    _try_custom_losses(network.eval(), setup)
    checkpoint = Checkpoint(
        weights=replace(setup, size=len(weights)).parameter(()).init(weights),
        outer_states=(None,) * parallel.partitions,
        replica_states=(None,) * parallel.replicas,
        private_states=(None,) * parallel.replicas,
    )
    block = write_block(setup.blocks, block_label(0, "constants"), constants) if constants else None
    return FirstWeights(len(weights), checkpoint, block, inheritance)


def _try_custom_losses(network: Learner, setup: Setup) -> None:
    for task, objective in setup.objectives().items():
        if objective.loss is None:
            continue
        chunk = setup.data[task].load("train", 0)
        examples = take(chunk, torch.arange(min(row_count(chunk), 2)))
        wanted = (
            f"tasks.{task}.loss must take outputs and targets, and return their mean loss as one differentiable number"
        )
        try:
            loss = network.loss(task, network(task, examples), examples, objective.loss)
        except Exception as error:  # The user's code may raise anything.
            raise InputError(f"{wanted}, but it failed with {error!r}.") from error
        if not (isinstance(loss, torch.Tensor) and loss.ndim == 0 and loss.requires_grad):
            raise InputError(f"{wanted}, but it returned {loss!r}.")
