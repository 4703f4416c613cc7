"""Make a run's starting weights: drawn, and then overlaid with any pretrained or inherited ones."""

from dataclasses import dataclass

import torch

from shardfit.configs.errors import InputError
from shardfit.configs.schema import Config
from shardfit.learning.examples import row_count, take
from shardfit.learning.network import Network
from shardfit.learning.partitions import constant_tensors, flatten, split_weights
from shardfit.learning.pretrained import PretrainedEncoder
from shardfit.learning.recurrent import RecurrentEncoder
from shardfit.learning.warm_start import transfer_weights
from shardfit.storage.blocks import Block, write_block
from shardfit.storage.ingredients import ancestors_in, parent_model
from shardfit.storage.model_folder import load_network
from shardfit.storage.run import block_label
from shardfit.storage.run_log import Checkpoint
from shardfit.storage.store import Store
from shardfit.storage.word_vectors import VectorFile
from shardfit.tasks.work.setup import Setup


@dataclass(frozen=True)
class FirstWeights:
    checkpoint: Checkpoint
    constants: Block | None
    inheritance: str | None


def initialize(setup: Setup, device: torch.device) -> FirstWeights:
    """They are made on the CPU, so every device starts from the same ones."""
    parallel, network = setup.config.parallel, setup.new_network()
    _load_pretrained(network, setup.config)
    inheritance = _inherit(network, setup)
    weights, constants = flatten(network), constant_tensors(network)
    if parallel.partitions > len(weights):
        raise InputError(
            f"parallel.partitions is {parallel.partitions}, but the model has only {len(weights)} parameters. Lower it."
        )
    checkpoint = Checkpoint(
        weights=tuple(
            write_block(setup.blocks, block_label(0, "weights", partition), {"weights": values})
            for partition, values in enumerate(split_weights(weights, parallel.partitions))
        ),
        outer_states=(None,) * parallel.partitions,
        replica_states=(None,) * parallel.replicas,
    )
    _try_custom_losses(network.eval(), setup)
    return FirstWeights(
        checkpoint,
        write_block(setup.blocks, block_label(0, "constants"), constants) if constants else None,
        inheritance,
    )


def _load_pretrained(network: Network, config: Config) -> None:
    encoder, settings = network.shared.encoder, config.model.encoder
    if isinstance(encoder, PretrainedEncoder) and settings.pretrained:
        encoder.fetch_weights(settings.pretrained)
    if isinstance(encoder, RecurrentEncoder) and settings.vectors:
        table = encoder.word_vectors
        rows = {word: row for row, word in enumerate(table.keys)}
        for word, vector in VectorFile.at(settings.vectors).vectors(rows):
            table.weight[rows[word]] = torch.from_numpy(vector)


def _inherit(network: Network, setup: Setup) -> str | None:
    parent, location = parent_model(setup.config), setup.config.model.init_from
    if parent is None or location is None:
        return None
    old = load_network(Store(location), parent, setup.factory())
    return f"From model.init_from: {transfer_weights(old, network, ancestors_in(parent, setup.config.tasks))}"


def _try_custom_losses(network: Network, setup: Setup) -> None:
    for task, objective in setup.objectives().items():
        if objective.loss is None:
            continue
        chunk = setup.data[task].load("train", 0)
        wanted = (
            f"tasks.{task}.loss must take outputs and targets, and return their mean loss as one differentiable number"
        )
        try:
            loss = network.loss(task, take(chunk, torch.arange(min(row_count(chunk), 2))), objective.loss)
        except Exception as error:  # The user's code may raise anything.
            raise InputError(f"{wanted}, but it failed with {error!r}.") from error
        if not (isinstance(loss, torch.Tensor) and loss.ndim == 0 and loss.requires_grad):
            raise InputError(f"{wanted}, but it returned {loss!r}.")
