"""How many of a run's dev rows the model that it starts from has trained on."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
from pandas.util import hash_array

from shardfit.learning.batching.examples import Examples
from shardfit.learning.promotion.named_rows import encode_inputs
from shardfit.learning.promotion.row_matching import Matcher, signature
from shardfit.storage.datasets.key_index import Hashes, KeyIndex
from shardfit.storage.datasets.prepared import Prepared
from shardfit.storage.items.data import ItemData

_STANDARD_ERRORS = 3


@dataclass(frozen=True)
class SeenJob:
    """`earlier` is the prepared data of the starting model."""

    task: str
    data: Prepared
    earlier: Prepared

    def __str__(self) -> str:
        return f"{self.task}, against the starting model's rows"


@dataclass(frozen=True)
class _Lookup:
    """The keys of the dev rows, and those of some training rows."""

    dev: Hashes
    trained: KeyIndex

    @property
    def found(self) -> np.ndarray:
        return self.trained.counts(self.dev) > 0


def seen_share(job: SeenJob, device: torch.device) -> float:
    """It leaves out rows that this run trains on too, and as many as would be equal by chance."""
    if isinstance(job.data, ItemData) and isinstance(job.earlier, ItemData):
        then, now = (_items_among(job.data, each) for each in (job.earlier, job.data))
    elif rows := job.data.dev_sample():
        then, now = (_rows_among(rows, each) for each in (job.earlier, job.data))
    else:
        return 0.0
    # Rows of unknown words or categories all look alike to the starting model, so they count as one.
    share = len(np.unique(then.dev[then.found & ~now.found])) / len(then.dev)
    # A fresh row has a copy among the training rows about as often as one of those has.
    chance = sum(int((sizes > 1).sum()) for sizes in then.trained.sizes()) / len(then.trained)
    is_beyond_chance = share > chance + _STANDARD_ERRORS * math.sqrt(chance * (1 - chance) / len(then.dev))
    return share - chance if is_beyond_chance else 0.0


def _rows_among(rows: pa.Table, data: Prepared) -> _Lookup:
    schema = data.index().task

    def keys(examples: Examples) -> Hashes:
        matrix = signature(schema, examples)
        return Matcher(np.zeros(matrix.shape[1])).keys(matrix)[0]

    return _Lookup(keys(encode_inputs(schema, rows)), KeyIndex(map(keys, data.stream("train"))))


def _items_among(own: ItemData, data: ItemData) -> _Lookup:
    """Single items are compared if they are held out and both have keys, and otherwise whole files."""
    (keys, held), (their_keys, they_held) = own.keys(), data.keys()
    if own.record.holds_items_out and len(their_keys):
        return _Lookup(keys[held].view(np.uint64), KeyIndex([their_keys[~they_held].view(np.uint64)]))
    dev, trained = own.record.files["dev"], data.record.files["train"]
    return _Lookup(_hashed(each.sha256 for each in dev), KeyIndex([_hashed(each.sha256 for each in trained)]))


def _hashed(texts: Iterable[str]) -> Hashes:
    keys: Hashes = hash_array(np.array(list(texts), dtype=object))
    return keys
