"""A delivered model: weights.safetensors, and model.json with all else that prediction needs."""

import hashlib

import torch
from pydantic import TypeAdapter

from shardfit.configs.errors import InputError
from shardfit.configs.schema import ModelConfig, ReadConfig
from shardfit.learning.network import Network, TaskSchema
from shardfit.learning.records import Record
from shardfit.storage.blocks import Block, pack_record, pack_tensors, read_block, read_record
from shardfit.storage.store import Store

_DESCRIPTION = "model.json"
_WEIGHTS = "weights.safetensors"


class ModelDescription(Record):
    name: str
    run: str
    epoch: int
    network: ModelConfig
    tasks: dict[str, TaskSchema]
    reading: dict[str, ReadConfig]
    drops_unlabelled: dict[str, bool]


class StoredModel(ModelDescription):
    weights_sha256: str


def holds_model(folder: Store) -> bool:
    return folder.exists(_DESCRIPTION) and folder.exists(_WEIGHTS)


def save_model(folder: Store, description: ModelDescription, network: Network) -> str:
    """Write the folder, the description last, and return the hash of the weights."""
    content = pack_tensors({name: tensor.cpu() for name, tensor in network.state_dict().items()})
    stored = StoredModel(**dict(description), weights_sha256=hashlib.sha256(content).hexdigest())
    folder.write(_WEIGHTS, content)
    folder.write(_DESCRIPTION, pack_record(stored))
    return stored.weights_sha256


def load_model(folder: Store) -> tuple[StoredModel, Network]:
    if not holds_model(folder):
        raise InputError(
            f"{folder} is not a model folder: it lacks {_DESCRIPTION} or {_WEIGHTS}. "
            "Give the path that `shardfit train` prints at its end."
        )
    stored = read_record(folder, _DESCRIPTION, TypeAdapter(StoredModel))
    # Building the layers draws random numbers, which the caller's generator should not feel.
    with torch.random.fork_rng(devices=[]):
        network = Network(stored.tasks, stored.network)
    network.load_state_dict(read_block(folder, Block(name=_WEIGHTS, sha256=stored.weights_sha256)))
    return stored, network.eval()
