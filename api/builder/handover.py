"""Turning the builder's module and data into a task of type torch."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from shardfit.builder.choices import TASK, Choices
from shardfit.configs.schema import Config
from shardfit.core.errors import InputError
from shardfit.core.seeds import derive_seed
from shardfit.data.datasets.array_data import FILE_BYTES, StoredArrays, store_arrays
from shardfit.data.datasets.arrays import Arrays
from shardfit.flows.runtime.checks import check_places
from shardfit.kinds.module.makers import GivenModule
from shardfit.learning.batching.examples import row_count, take
from shardfit.learning.feed_forward.blueprint import Blueprint, ModuleSource, build_module
from shardfit.learning.feed_forward.code_hash import CodeHash
from shardfit.learning.feed_forward.trial import choose_loss_spec
from shardfit.learning.modules.items import key_of
from shardfit.learning.runtime.generators import own_generators
from shardfit.learning.sync.partitions import load_named
from shardfit.learning.trials.behaviour import GLOBAL_GENERATORS
from shardfit.storage.fs.store import Store
from shardfit.storage.models.frozen import keep_block
from shardfit.storage.models.model_folder import Usage

_TRIAL_ROWS = 4
_COMPARED_ROWS = 32
# Twice a file's nominal size, to leave a margin.
_CACHE_BYTES_PER_FILE = 2 * FILE_BYTES


def hand_over(
    config: Config,
    choices: Choices,
    blueprint: Blueprint[ModuleSource],
    weights: Mapping[str, Tensor],
    data: Mapping[str, Arrays],
) -> tuple[Config, GivenModule]:
    """Turn the builder's module and arrays into a task of type torch, and return the train flow's config and module.

    It writes the data and weights to the store, and chooses the loss and metrics by trying the module on a few rows,
    with neither Prefect nor a worker. A Dataset that draws random numbers counts as augmented, and is pickled for the
    workers to run. Any other must give the same rows when it is read again.
    """
    check_places(config, has_files=False)
    folder = Store(config.store) / config.name / "arrays"
    metrics = choices.monitored_metrics(config)
    module = build_module(blueprint, config.seed)
    load_named(module, weights)
    # A Dataset with random transforms must give the same rows after a restart, or the run would not resume.
    with own_generators(derive_seed(config.seed, "transforms")):
        stored = _store_splits(folder, data)
        rows = stored["train"].last
        is_augmented = stored["train"].draws
        if data["train"].dataset is not None and not is_augmented:
            _require_same_rows(data["train"])
        # With fewer rows than that, some are repeated.
        sample = take(rows, torch.arange(_TRIAL_ROWS) % row_count(rows))
        ranges = {data[split].setting: each.range for split, each in stored.items()}
        chosen = choose_loss_spec(module, sample, ranges, choices.loss, metrics)
        loss_spec = Blueprint.of(chosen, "The loss or a metric")
    augmented = None
    dataset = None
    if is_augmented:
        # The workers run such a Dataset themselves, so its code is part of the run.
        augmented = Blueprint.of(data["train"], "A Dataset with random transforms")
        dataset = data["train"].dataset
    given = GivenModule(
        module=blueprint,
        weights=(folder, keep_block(folder, "weights", weights)),
        loss_spec=loss_spec,
        augmented=augmented,
        usage=Usage(columns=data["train"].columns or None, has_own_loss=choices.loss is not None),
        first_epoch=int(choices.begin_epoch),
        code=CodeHash(module, choices.loss, metrics, dataset).hexdigest(),
        seed=config.seed,
    )
    return _with_files(config, folder, stored), given


def _store_splits(folder: Store, data: Mapping[str, Arrays]) -> dict[str, StoredArrays]:
    """Store each split's arrays, and refuse a split whose shapes are not those of the training data."""
    stored = {}
    for split, arrays in data.items():
        arrays.columns = data["train"].columns
        stored[split] = store_arrays(folder, split, arrays)
        shapes = _row_shapes(stored[split])
        train_shapes = _row_shapes(stored["train"])
        if shapes != train_shapes:
            raise InputError(
                f"{arrays.setting} has inputs and targets of the shapes {shapes}, but the training data's are "
                f"{train_shapes}. Make them alike."
            )
    return stored


def _row_shapes(stored: StoredArrays) -> list[tuple[int, ...]]:
    """List the shape of one row, for each of the stored inputs and targets."""
    return [tuple(tensor.shape[1:]) for tensor in stored.last.values()]


def _require_same_rows(arrays: Arrays) -> None:
    """Refuse a Dataset that draws from a generator of its own.

    Its rows are stored, so the same draws would be replayed in each epoch.
    """
    rows = range(0, len(arrays), math.ceil(len(arrays) / _COMPARED_ROWS))
    # Each row is read twice.
    if any(key_of(arrays[row]) != key_of(arrays[row]) for row in rows):
        raise InputError(
            f"{arrays.setting} has a Dataset whose rows differ each time, but not by the seed. {GLOBAL_GENERATORS}."
        )


def _with_files(config: Config, folder: Store, stored: Mapping[str, StoredArrays]) -> Config:
    """Return the config with its task pointed at the stored arrays, and a cache that is large enough for them.

    Only an augmented Dataset (one that `draws` random numbers) needs loader processes. Without one, compute.loaders
    becomes 0, and a value that the user set is refused.
    """
    compute = config.compute
    is_augmented = stored["train"].draws
    if "loaders" in compute.changed_keys() and not is_augmented:
        raise InputError("set_config: compute.loaders does nothing unless a Dataset draws random numbers. Remove it.")
    # A worker needs all the rows of a remote store on its disk.
    file_count = sum(len(each.urls) for each in stored.values())
    cache_gb = max(compute.cache_gb, file_count * _CACHE_BYTES_PER_FILE / 1e9)
    files = {split: each.urls for split, each in stored.items()}
    loaders = compute.loaders if is_augmented else 0
    changes = {
        "tasks": {TASK: config.tasks[TASK].model_copy(update={"module": None, **files})},
        # Files are named from here, so a run is the same in any store.
        "model": config.model.model_copy(update={"import_path": folder.url}),
        "compute": compute.model_copy(update={"loaders": loaders, "cache_gb": cache_gb}),
    }
    return config.model_copy(update=changes)
