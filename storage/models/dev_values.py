"""The values that a model of type torch had on its dev items. They stand in for it once its class has changed."""

from collections.abc import Sequence
from contextlib import suppress
from enum import StrEnum

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import TypeAdapter

from shardfit.core.errors import DamageError
from shardfit.core.records import Record
from shardfit.learning.modules.values import Values
from shardfit.storage.fs.blocks import Block, read_block, write_block
from shardfit.storage.fs.json_records import pack_record, read_record
from shardfit.storage.fs.store import Store


class ScoredWeights(StrEnum):
    """The weights that a module had for its stored values. Each kind has files of its own name."""

    TRAINED = "dev"
    # Weights that give fixed outputs, and so show only how the loss is defined.
    FIXED = "fixed"


class _DevValuesIndex(Record):
    block: Block
    metrics: tuple[str, ...]


def write_dev_values(folder: Store, weights: ScoredWeights, keys: NDArray[np.int64], batches: Sequence[Values]) -> None:
    """Store a module's loss and metric values on the dev items, for a night on which it can no longer be run.

    `batches` has each batch's values by metric, and `keys` identifies each item of those batches.
    """
    tensors = {"keys": torch.from_numpy(keys)}
    metrics = sorted({name for each in batches for name in each})
    for name in metrics:
        parts = [each.get(name, torch.zeros(0)) for each in batches]
        tensors[f"values/{name}"] = torch.cat(parts)
        tensors[f"counts/{name}"] = torch.tensor([len(part) for part in parts])
    block = write_block(folder, weights.value, tensors)
    folder.write(f"{weights}.json", pack_record(_DevValuesIndex(block=block, metrics=metrics)))


def read_dev_values(folder: Store, weights: ScoredWeights) -> tuple[NDArray[np.int64], list[Values]]:
    """Read the items' keys and each batch's values. Both are empty if they are missing or damaged."""
    with suppress(FileNotFoundError, DamageError):
        index = read_record(folder, f"{weights}.json", TypeAdapter(_DevValuesIndex))
        stored = read_block(folder, index.block)
        by_metric = [stored[f"values/{name}"].split(stored[f"counts/{name}"].tolist()) for name in index.metrics]
        batches = [dict(zip(index.metrics, values, strict=True)) for values in zip(*by_metric, strict=True)]
        return stored["keys"].numpy(), batches
    return np.zeros(0, np.int64), []
