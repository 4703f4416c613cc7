"""The model folder of a task of type torch. It names its class, and holds no code."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from shardfit.configs.schema import ModelConfig
from shardfit.core.errors import InputError, MisfitError
from shardfit.learning.modules.built import Built, resized
from shardfit.learning.modules.learner import ModuleLearner, lazy_tensors
from shardfit.learning.modules.state import ATTRIBUTES
from shardfit.learning.sync.partitions import load_named, named_tensors
from shardfit.storage.fs.blocks import pack_tensors, read_block
from shardfit.storage.fs.store import Store
from shardfit.storage.models.frozen import read_frozen, restore_frozen
from shardfit.storage.models.model_folder import StoredClass, StoredModel, read_description, read_weights, write_model


def pack_own_module(learner: ModuleLearner) -> bytes:
    """Serialize a user's module: its trained tensors, and the buffers and attributes that training changed.

    It must just have been loaded from a checkpoint, whose attributes are stored as they were there.
    """
    changed = {name: each for name, each in learner.changed_state().items() if not name.startswith(ATTRIBUTES)}
    return pack_tensors(learner.trained_tensors() | changed | learner.stored_attributes)


def save_own_module(folder: Store, weights: bytes, origin: StoredClass, name: str, run: str, epoch: int) -> str:
    """Write the model folder of a user's module, and return the hash of the weights. `origin` says how to build it."""
    sha256 = hashlib.sha256(weights).hexdigest()
    stored = StoredModel(
        name=name, run=run, epoch=epoch, weights_sha256=sha256, network=ModelConfig(), tasks={}, module=origin
    )
    write_model(folder, weights, stored)
    return sha256


def read_built(folder: Store, stored: StoredModel) -> Built:
    """Read what was recorded as the module was first built, such as its `prepare` result. It is empty if not kept."""
    block = stored.module.built if stored.module else None
    return Built(read_block(folder, block)) if block else Built()


def load_own_module(folder: Store, stored: StoredModel, learner: ModuleLearner) -> ModuleLearner:
    """Load the stored weights into a freshly built module, or raise MisfitError if they do not fit."""
    assert stored.module is not None
    tensors = read_weights(folder, stored)
    misfits = list(lazy_tensors(learner.module)) or _misfits(tensors, learner)
    if misfits:
        raise MisfitError(
            f"The weights in {folder} do not fit what {stored.module.name} builds now, at {misfits[0]}. Use the code "
            "that the model was trained with."
        )
    restore_frozen(learner.module, stored.module.frozen, folder)
    learner.load_changed_state(tensors)
    learner.moves_attributes = stored.module.traits.moves_attributes
    return learner.eval()


@torch.no_grad()
def inherit_weights(learner: ModuleLearner, folder: Store, options: Mapping[str, Any]) -> str:
    """Load an earlier model's weights that match by name and shape, and return a sentence on how many.

    If the module's `options` are the same, a tensor can only have grown with the data, as an embedding of new ids does,
    so its old rows are loaded too. Tensors that are still frozen, buffers that training never changed, and plain
    attributes stay as the module has just built them.
    """
    stored = read_description(folder)
    origin = stored.module
    if not origin:
        raise InputError(f"model.init_from is {folder}, which is no model of type torch. Name one that is.")
    tensors = read_weights(folder, stored)
    own = named_tensors(learner.module)
    # Of the frozen tensors, only those that are now trained are loaded, so that a new pretrained base takes effect.
    if origin.frozen and (thawed := learner.trained_tensors().keys() - tensors.keys()):
        tensors |= {name: each for name, each in read_frozen(origin.frozen, folder).items() if name in thawed}
    # A buffer that training never changed may hold a scaling that was just computed from the new data.
    names = (own.keys() & tensors.keys()) - read_built(folder, stored).unchanged_buffers(tensors)
    fitting = {name: tensors[name] for name in names if tensors[name].shape == own[name].shape}
    grown = {}
    if origin.options == options:
        grown = {name: resized(tensors[name], own[name]) for name in names if _has_grown(tensors[name], own[name])}
    if not (fitting or grown):
        raise InputError(f"model.init_from is {folder}, but none of its weights fits the module. Remove it.")
    load_named(learner.module, fitting | grown)
    sentence = f"From the earlier model: {len(fitting) + len(grown):,} of the module's {len(own):,} tensors"
    return f"{sentence}, of which {len(grown):,} grew and kept their old rows" if grown else sentence


def _misfits(tensors: Mapping[str, Tensor], learner: ModuleLearner) -> list[str]:
    """Name the tensors in which the stored `tensors` do not fit the module.

    These are stored tensors that the module lacks, trained ones of the module that were not stored, and those whose
    shapes differ. Stored attributes are not compared.
    """
    own = named_tensors(learner.module)
    names = sorted(name for name in {**tensors, **learner.trained_tensors()} if not name.startswith(ATTRIBUTES))
    return [name for name in names if name not in tensors or name not in own or tensors[name].shape != own[name].shape]


def _has_grown(old: Tensor, new: Tensor) -> bool:
    """Say whether `new` is larger than `old` in some dimension, and smaller in none."""
    if old.ndim != new.ndim or old.shape == new.shape:
        return False
    return all(then <= now for then, now in zip(old.shape, new.shape, strict=True))
