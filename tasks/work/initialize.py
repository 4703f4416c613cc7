"""Draw a run's starting weights."""

import torch

from shardfit.configs.errors import InputError
from shardfit.learning.partitions import flatten, split_weights
from shardfit.learning.seeds import derive_seed
from shardfit.storage.blocks import write_block
from shardfit.storage.run import block_label
from shardfit.storage.run_log import Checkpoint
from shardfit.tasks.work.setup import Setup


def initialize(setup: Setup, device: torch.device) -> Checkpoint:
    """They are drawn on the CPU, so every device starts from the same ones."""
    parallel = setup.config.parallel
    torch.manual_seed(derive_seed(setup.config.seed, "weights"))
    weights = flatten(setup.new_network())
    if parallel.partitions > len(weights):
        raise InputError(
            f"parallel.partitions is {parallel.partitions}, but the model has only {len(weights)} parameters. Lower it."
        )
    return Checkpoint(
        weights=tuple(
            write_block(setup.blocks, block_label(0, "weights", partition), {"weights": values})
            for partition, values in enumerate(split_weights(weights, parallel.partitions))
        ),
        outer_states=(None,) * parallel.partitions,
        replica_states=(None,) * parallel.replicas,
    )
