"""A saved model: weights.safetensors, and a description with all else that prediction needs."""

import hashlib

import torch
from pydantic import Field, JsonValue, TypeAdapter
from torch import nn

from shardfit.configs.own_module import TORCH
from shardfit.configs.schema import ModelConfig
from shardfit.configs.task_types import TASK_TYPES, TaskType
from shardfit.core.errors import DamageError, InputError, MisfitError
from shardfit.core.records import Record
from shardfit.learning.modules.predicting import Answers, Sample
from shardfit.learning.modules.state import ModuleState, Place
from shardfit.learning.modules.traits import Traits
from shardfit.learning.modules.unsaved import restore_unsaved, unsaved_tensors
from shardfit.learning.networks.head_marks import Marks, head_marks
from shardfit.learning.networks.network import Factory, Network
from shardfit.learning.profiles.profiles import Profile
from shardfit.learning.sync.partitions import load_named, named_tensors
from shardfit.storage.fs.blocks import Block, is_intact, pack_tensors, read_block, read_verified, write_block
from shardfit.storage.fs.json_records import pack_record, read_record
from shardfit.storage.fs.store import Store
from shardfit.storage.models.dev_values import ScoredWeights, read_dev_values, write_dev_values
from shardfit.storage.models.frozen import Frozen
from shardfit.storage.models.migrations import StoredSchema, profile_from_features

_DESCRIPTION = "model.json"
_MODULE_DESCRIPTION = "module.json"
_WEIGHTS = "weights.safetensors"
_PROFILES = "profiles.json"
BEFORE_REFIT = "before-refit"


class StoredClass(Record):
    """How to build the module of a task of type torch again. `code` and `depends` hold hashes."""

    task: str
    name: str
    options: dict[str, JsonValue]
    seed: int
    code: str
    depends: dict[str, str]
    batch_size: int
    frozen: Frozen | None
    traits: Traits
    built: Block | None = None
    # The local globs under depends, which may come to match further files.
    patterns: tuple[str, ...] = ()
    # Whether it depends on its own training files.
    depends_on_data: bool = False
    # What it predicted for each of the samples, by their names, and for a made-up batch.
    samples: tuple[Sample, ...] = ()
    answers: dict[str, Answers] = Field(default_factory=dict)
    made_up_answers: Answers = Field(default_factory=dict)


class StoredModel(Record):
    """The content of model.json. It has either built-in `tasks` or a `module`.

    `head_marks` tell whether a factory still builds the same layers. If `is_refit`, the model has trained on the rows
    that were held out to judge it.
    """

    name: str
    run: str
    epoch: int
    weights_sha256: str
    network: ModelConfig
    tasks: dict[str, StoredSchema]
    module: StoredClass | None = None
    head_marks: Marks = Field(default_factory=dict)
    is_refit: bool = False

    @property
    def task_types(self) -> dict[str, str]:
        """The type of each task, by name."""
        if self.module:
            return {self.module.task: TORCH}
        return {name: task.settings.type for name, task in self.tasks.items()}

    @property
    def type(self) -> str:
        """The type of its first task."""
        return next(iter(self.task_types.values()))

    @property
    def kind(self) -> TaskType:
        return TASK_TYPES[self.type]


class Profiles(Record):
    """The content of profiles.json: the profile of each task's training rows."""

    tasks: dict[str, Profile]


class Usage(Record):
    """How the builder trained a module: the input `columns` of a table, and the attributes that training `changed`."""

    columns: tuple[str, ...] | None = None
    has_own_loss: bool = False
    changed: tuple[Place, ...] = ()


class StoredModule(Record):
    """The content of module.json, which the builder saves. `unsaved` holds any tensors outside the state dict."""

    epoch: int
    weights_sha256: str
    unsaved: Block | None
    attributes: Block | None = None
    usage: Usage


def holds_model(folder: Store) -> bool:
    """Say whether the folder has weights and a description, from a config or from the builder."""
    return folder.exists(_WEIGHTS) and (folder.exists(_DESCRIPTION) or folder.exists(_MODULE_DESCRIPTION))


def holds_whole_model(folder: Store, weights_sha256: str) -> bool:
    """Say whether the folder has these weights, and a description that is not damaged."""
    described = _MODULE_DESCRIPTION if folder.exists(_MODULE_DESCRIPTION) else _DESCRIPTION
    try:
        read_record(folder, described, TypeAdapter(dict))
    except (DamageError, FileNotFoundError):
        return False
    return is_intact(folder, Block(name=_WEIGHTS, sha256=weights_sha256))


def holds_network(folder: Store) -> bool:
    """Say whether the folder has a model that was trained from a config."""
    return folder.exists(_WEIGHTS) and folder.exists(_DESCRIPTION)


def save_model(folder: Store, network: Network, *, name: str, run: str, epoch: int, is_refit: bool) -> str:
    """Write the folder, the description last, and return the hash of the weights."""
    content = pack_tensors(named_tensors(network))
    # The model needs none of the files that it started from, and their URLs may hold credentials.
    settings = network.config.model_dump(
        exclude={"import_path": True, "init_from": True, "encoder": {"vectors", "vector_words"}}
    )
    stored = StoredModel(
        name=name,
        run=run,
        epoch=epoch,
        weights_sha256=hashlib.sha256(content).hexdigest(),
        network=ModelConfig.model_validate(settings),
        tasks=network.tasks,
        head_marks=head_marks(network) if network.config.factory else {},
        is_refit=is_refit,
    )
    write_model(folder, content, stored)
    return stored.weights_sha256


def write_model(folder: Store, weights: bytes, stored: StoredModel) -> None:
    """Write the weights, and then the description, which marks the folder as complete."""
    folder.write(_WEIGHTS, weights)
    folder.write(_DESCRIPTION, pack_record(stored))


def read_description(folder: Store) -> StoredModel:
    """Read model.json, or raise InputError if the folder has no model that was trained from a config."""
    if folder.exists(_MODULE_DESCRIPTION):
        raise InputError(f"{folder} holds the weights of a module. Open it with FeedForward.load(folder, module).")
    if not holds_model(folder):
        raise InputError(
            f"{folder} is not a model folder: it lacks {_DESCRIPTION} or {_WEIGHTS}. "
            "Give the path that `shardfit train` prints at its end."
        )
    return read_record(folder, _DESCRIPTION, TypeAdapter(StoredModel))


def verified_weights(folder: Store, stored: StoredModel) -> bytes:
    """Read the weights' file, after checking its hash."""
    return read_verified(folder, Block(name=_WEIGHTS, sha256=stored.weights_sha256))


def copy_model(source: Store, target: Store) -> None:
    """Copy a model's weights and description, and the extra files of a user's own module.

    Those extras are the record of how the module was first built, and its values on the dev rows.
    """
    stored = read_description(source)
    if stored.module and (built := stored.module.built):
        target.write(built.name, read_verified(source, built))
    write_model(target, verified_weights(source, stored), stored)
    for weights in ScoredWeights:
        keys, batches = read_dev_values(source, weights)
        if batches:
            write_dev_values(target, weights, keys, batches)


def before_refit(folder: Store) -> Store:
    """Return the folder of the model that has not trained on the dev rows. Without a refit, that is `folder`."""
    if not read_description(folder).is_refit:
        return folder
    if not holds_model(folder / BEFORE_REFIT):
        raise InputError(
            f"{folder} was refitted on its dev rows, and lacks the folder {BEFORE_REFIT}/ with the model that has not "
            "seen them. Copy the whole model folder, with its subfolder."
        )
    return folder / BEFORE_REFIT


def read_weights(folder: Store, stored: StoredModel) -> dict[str, torch.Tensor]:
    """Read the weights as tensors by name, after checking their hash."""
    return read_block(folder, Block(name=_WEIGHTS, sha256=stored.weights_sha256))


def write_profiles(folder: Store, profiles: dict[str, Profile]) -> None:
    """Store the profile of each task's training rows, against which later data is checked."""
    folder.write(_PROFILES, pack_record(Profiles(tasks=profiles)))


def read_profiles(folder: Store) -> dict[str, Profile]:
    """Read each task's profile. The result is empty if the folder has none."""
    return read_record(folder, _PROFILES, TypeAdapter(Profiles)).tasks if folder.exists(_PROFILES) else {}


def profiles_of(folder: Store, stored: StoredModel) -> dict[str, Profile]:
    """Read each task's profile, or else estimate it from the model's features."""
    estimated = ((name, profile_from_features(task)) for name, task in stored.tasks.items())
    return read_profiles(folder) or {name: profile for name, profile in estimated if profile}


def load_network(folder: Store, stored: StoredModel, factory: Factory | None) -> Network:
    """Build the network and load its weights. The caller supplies any factory, so nothing stored is imported."""
    # Building the layers draws random numbers, which the caller's generator should not feel.
    with torch.random.fork_rng(devices=[]):
        network = Network(stored.tasks, stored.network, factory)
    _load_weights(folder, stored.weights_sha256, network, "the version of the factory, or of transformers,")
    return network.eval()


def save_module(folder: Store, module: nn.Module, epoch: int, usage: Usage) -> str:
    """Save a module that `FeedForward` trained, with its weights under their own names, and return their hash.

    Tensors that its state dict lacks, and the attributes that training changed, are stored in blocks beside them.
    """
    if folder.exists(_DESCRIPTION):
        raise InputError(f"{folder} holds a model that was trained from a config. Save to another folder.")
    content = pack_tensors({name: tensor.cpu() for name, tensor in named_tensors(module).items()})
    unsaved = {name: tensor.to("cpu", copy=True) for name, tensor in unsaved_tensors(module).items()}
    block = write_block(folder, "unsaved", unsaved) if unsaved else None
    attributes = None
    if usage.changed:
        attributes = write_block(folder, "attributes", ModuleState(module).attributes(usage.changed))
    sha256 = hashlib.sha256(content).hexdigest()
    stored = StoredModule(epoch=epoch, weights_sha256=sha256, unsaved=block, attributes=attributes, usage=usage)
    folder.write(_WEIGHTS, content)
    folder.write(_MODULE_DESCRIPTION, pack_record(stored))
    return stored.weights_sha256


def load_module(folder: Store, module: nn.Module) -> StoredModule:
    """Fill a module with what `save_module` stored: weights, tensors outside its state dict, and attributes."""
    if not (folder.exists(_MODULE_DESCRIPTION) and holds_model(folder)):
        raise InputError(
            f"{folder} lacks {_MODULE_DESCRIPTION} or {_WEIGHTS}. Give a folder that FeedForward saved, and its epoch "
            "if it was saved with one. A model that was trained from a config opens with shardfit.load."
        )
    stored = read_record(folder, _MODULE_DESCRIPTION, TypeAdapter(StoredModule))
    _load_weights(folder, stored.weights_sha256, module, "the module")
    restore_unsaved(module, read_block(folder, stored.unsaved) if stored.unsaved else {})
    if stored.attributes:
        ModuleState(module).load(read_block(folder, stored.attributes))
    return stored


def _load_weights(folder: Store, sha256: str, network: nn.Module, maker: str) -> None:
    """Load weights into a network whose names and shapes must match. `maker` is what an error blames."""
    tensors = read_block(folder, Block(name=_WEIGHTS, sha256=sha256))
    own = named_tensors(network)
    for name in sorted(tensors.keys() | own.keys()):
        if name not in tensors or name not in own or tensors[name].shape != own[name].shape:
            raise MisfitError(
                f"The weights in {folder} do not fit the network that was built for them, at {name}. Use "
                f"{maker} that the model was trained with."
            )
    load_named(network, tensors)
