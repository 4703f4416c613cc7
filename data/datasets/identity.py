"""What a model is made from besides its data: settings, code, and the weights that it starts from."""

from collections.abc import Mapping
from typing import Any

import torch

from shardfit.configs.schema import Config, ModelConfig
from shardfit.configs.task import TaskConfig
from shardfit.configs.task_types import Inputs
from shardfit.configs.training import UpdateConfig
from shardfit.core.errors import InputError
from shardfit.data.datasets.task_files import file_memory
from shardfit.data.formats.word_vectors import VectorFile, find_vectors
from shardfit.learning.inputs.pretrained import PretrainedEncoder, revision_of
from shardfit.learning.inputs.recurrent import RecurrentEncoder
from shardfit.learning.networks.network import Factory, Network
from shardfit.learning.networks.task_schema import TaskSchema
from shardfit.learning.networks.warm_start import transfer_weights
from shardfit.learning.runtime.edits import describe_code
from shardfit.storage.fs.store import Store
from shardfit.storage.models.model_folder import StoredModel, before_refit, load_network, read_description

_TABLE_SHAPE = ("members", "hidden", "activation", "numeric", "bins", "embedding_size")
_FREE_ENCODER_KEYS = {"freeze", "window", "lr_scale", "vectors", "vector_words"}


def describe_model(config: Config) -> dict[str, Any]:
    """Return the model's settings, with each name or path replaced by a hash of what it leads to.

    That covers the user's code, a pretrained encoder, word vectors and model.init_from. Looking these up also checks
    them before any training, and an init_from of another type or shape is refused.
    """
    model = config.model
    encoder = model.encoder
    described = model.model_dump(mode="json", exclude={"import_path"}, exclude_defaults=True)
    described |= describe_code(config)
    if encoder.pretrained:
        described["encoder"]["pretrained"] = revision_of(encoder.pretrained)
    if encoder.vectors:
        (described["encoder"]["vectors"],) = file_memory(config, "vectors").hashes([find_vectors(encoder.vectors)])
    if parent := parent_model(config):
        if parent.kind.model != config.model_kind:
            raise InputError(
                f"model.init_from is a model of type {parent.type}, so its weights would not fit. Remove it."
            )
        if misfit := shape_misfit(config, parent):
            raise InputError(
                f"{misfit} in model.init_from, so its weights would not fit. Set the same value, or remove "
                "model.init_from."
            )
        described["init_from"] = parent.weights_sha256
    return described


def load_starting_weights(network: Network, config: Config, factory: Factory | None) -> str | None:
    """Load any pretrained weights into the network, and then any of model.init_from.

    Return a sentence for the user on what came from model.init_from, or None if that is not set.
    """
    encoder = network.shared.encoder
    settings = config.model.encoder
    if isinstance(encoder, PretrainedEncoder) and settings.pretrained:
        encoder.fetch_weights(settings.pretrained)
    if isinstance(encoder, RecurrentEncoder) and settings.vectors:
        table = encoder.word_vectors
        rows = {word: row for row, word in enumerate(table.keys)}
        for word, vector in VectorFile.at(settings.vectors).vectors(rows):
            table.weight[rows[word]] = torch.from_numpy(vector)
    parent = parent_model(config)
    if parent is None:
        return None
    old = load_network(_parent_folder(config), parent, factory)
    return f"From the earlier model: {transfer_weights(old, network, ancestors_in(parent, config.tasks))}"


def parent_model(config: Config) -> StoredModel | None:
    """Read the description of model.init_from, if that is set."""
    return read_description(_parent_folder(config)) if config.model.init_from else None


def _parent_folder(config: Config) -> Store:
    """Find the folder of model.init_from's weights.

    A refit trains a model again on its dev rows too. An incremental update starts from the served weights, after any
    refit. Any other run starts from those before it, which never saw the dev rows.
    """
    folder = Store(str(config.model.init_from))
    return folder if isinstance(config.training, UpdateConfig) else before_refit(folder)


def ancestors_in(parent: StoredModel, tasks: Mapping[str, TaskConfig]) -> dict[str, str]:
    """Map each task's name to that of the parent model's task with the same name and type, if it has one.

    If both models have only one task, the names may differ.
    """
    types = parent.task_types
    are_lone = len(tasks) == 1 and len(types) == 1
    old_names = list(types) if are_lone else list(tasks)
    pairs = zip(tasks, old_names, strict=True)
    return {new: old for new, old in pairs if types.get(old) == tasks[new].type}


def inherited_schema(config: Config, task: str) -> TaskSchema | None:
    """Return the schema of the task in model.init_from that this one starts from, if any."""
    parent = parent_model(config)
    if parent is None:
        return None
    ancestor = ancestors_in(parent, config.tasks).get(task)
    return parent.tasks[ancestor] if ancestor else None


def shape_misfit(config: Config, parent: StoredModel) -> str | None:
    """Name the first setting that keeps the parent's weights from being used, as the start of a sentence."""
    new = _shape(config.model, [task.kind.inputs for task in config.tasks.values()])
    old = _shape(parent.network, [task.settings.kind.inputs for task in parent.tasks.values()])
    differing = sorted(key for key in new.keys() & old.keys() if new[key] != old[key])
    # The kind of network comes first, since other defaults follow from it.
    differing.sort(key=lambda key: key != "members")
    return next((f"model.{key} is {new[key]!r}, but it is {old[key]!r}" for key in differing), None)


def _shape(model: ModelConfig, inputs: list[Inputs]) -> dict[str, Any]:
    """Pick the settings that must stay the same for a model's weights to be reused, given its kinds of inputs."""
    settings = model.model_dump(mode="json")
    used = {key for each in inputs for key in each.model_keys}
    keys = ["factory"]
    if "hidden" in used:
        keys += _TABLE_SHAPE
    if "head_hidden" in used:
        keys.append("head_hidden")
    shape = {key: settings[key] for key in keys}
    if model.encoder.pretrained or any("encoder" in each.model_keys and not each.is_table for each in inputs):
        encoder = settings["encoder"]
        shape |= {f"encoder.{key}": encoder[key] for key in encoder.keys() - _FREE_ENCODER_KEYS}
    return shape
