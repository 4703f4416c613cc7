"""The model folder of a task of type torch. It names its class, and holds no code."""

import hashlib

import torch
from torch import Tensor

from shardfit.configs.schema import ModelConfig
from shardfit.core.errors import InputError, MisfitError
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.state import ATTRIBUTES
from shardfit.learning.sync.partitions import load_named, named_tensors, saved_buffers
from shardfit.storage.fs.blocks import pack_tensors
from shardfit.storage.fs.store import Store
from shardfit.storage.models.frozen import read_frozen, restore_frozen
from shardfit.storage.models.model_folder import StoredClass, StoredModel, read_description, read_weights, write_model


def save_own_module(folder: Store, learner: ModuleLearner, origin: StoredClass, name: str, run: str, epoch: int) -> str:
    """Returns the hash of the weights."""
    content = pack_tensors(_trained(learner) | learner.changed_state())
    sha256 = hashlib.sha256(content).hexdigest()
    facts = {"name": name, "run": run, "epoch": epoch, "weights_sha256": sha256}
    write_model(folder, content, StoredModel(**facts, network=ModelConfig(), tasks={}, module=origin))
    return sha256


def load_own_module(folder: Store, stored: StoredModel, learner: ModuleLearner) -> ModuleLearner:
    assert stored.module is not None
    tensors, own, needed = read_weights(folder, stored), named_tensors(learner.module), _trained(learner)
    for name in sorted(name for name in tensors.keys() | needed.keys() if not name.startswith(ATTRIBUTES)):
        if name not in tensors or name not in own or tensors[name].shape != own[name].shape:
            raise MisfitError(
                f"The weights in {folder} do not fit what {stored.module.name} builds now, at {name}. Use the code "
                "that the model was trained with."
            )
    restore_frozen(learner.module, stored.module.frozen, folder)
    learner.load_changed_state(tensors)
    return learner.eval()


@torch.no_grad()
def inherit_weights(learner: ModuleLearner, folder: Store) -> str:
    """Take those of the same name and shape, and say how many. Attributes start afresh, as the optimizer does."""
    if not (origin := (stored := read_description(folder)).module):
        raise InputError(f"model.init_from is {folder}, which is no model of type torch. Name one that is.")
    tensors, own = read_weights(folder, stored), named_tensors(learner.module)
    # What was frozen and still is comes from the module, so that a new base counts.
    if origin.frozen and (thawed := _trained(learner).keys() - tensors.keys()):
        tensors |= {name: each for name, each in read_frozen(origin.frozen, folder).items() if name in thawed}
    fitting = {name: tensors[name] for name in own if name in tensors and tensors[name].shape == own[name].shape}
    if not fitting:
        raise InputError(f"model.init_from is {folder}, but none of its weights fits the module. Remove it.")
    load_named(learner.module, fitting)
    return f"From model.init_from: {len(fitting):,} of the module's {len(own):,} tensors"


def _trained(learner: ModuleLearner) -> dict[str, Tensor]:
    parameters = {name: each.detach() for name, each in learner.module.named_parameters() if each.requires_grad}
    return parameters | saved_buffers(learner.module)
