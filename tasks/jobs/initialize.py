"""Make a run's starting weights, and try on them the settings that only the network can check."""

from dataclasses import dataclass, replace

import torch

from shardfit.core.errors import InputError
from shardfit.kinds.run_spec import RunSpec
from shardfit.learning.batching.examples import row_count, take
from shardfit.learning.networks.learner import Learner
from shardfit.learning.sync.partitions import flatten
from shardfit.learning.training.optimizers import assign_parts
from shardfit.storage.fs.blocks import Block
from shardfit.storage.runs.run_log import RunCheckpoint


@dataclass(frozen=True)
class FirstWeights:
    """A run's first checkpoint, with the `size` of its flat weights and the block of its frozen tensors.

    `inheritance` says in words what a warm start took over from an earlier model.
    """

    size: int
    checkpoint: RunCheckpoint
    constants: Block | None
    inheritance: str | None


def initialize(spec: RunSpec, device: torch.device) -> FirstWeights:
    """Make and store the starting weights, on the CPU, so that every device starts from the same ones."""
    parallel = spec.config.parallel
    network = spec.new_network()
    network.load_changed_state({})
    inheritance = spec.start_weights(network)
    weights = flatten(network)
    if parallel.partitions > len(weights):
        raise InputError(
            f"parallel.partitions is {parallel.partitions}, but the model has only {len(weights)} parameters. Lower it."
        )
    # Both calls only check the config, so that a mistake shows before training starts.
    assign_parts(network, spec.config.training)
    _try_custom_losses(network.eval(), spec)
    checkpoint = RunCheckpoint(
        weights=replace(spec, size=len(weights)).parameter(()).init(weights),
        outer_states=(None,) * parallel.partitions,
        replica_states=(None,) * parallel.replicas,
        private_states=(None,) * parallel.replicas,
        module_state=spec.write_changed_state(network, 0, 0),
    )
    return FirstWeights(len(weights), checkpoint, spec.write_constants(network), inheritance)


def _try_custom_losses(network: Learner, spec: RunSpec) -> None:
    """Run each of the user's losses on two rows, and refuse one that gives no differentiable number."""
    for task, objective in spec.objectives().items():
        if objective.loss is None:
            continue
        chunk = spec.load_chunk(task, 0)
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
