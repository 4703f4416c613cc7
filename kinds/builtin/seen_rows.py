"""How many of a run's dev rows the model that it starts from has trained on."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from pandas.util import hash_array

from shardfit.data.datasets.key_index import Hashes, KeyIndex
from shardfit.data.datasets.prepared import Prepared
from shardfit.data.datasets.row_matching import Matcher, Matrix, signature
from shardfit.kinds.module.data import ItemData
from shardfit.learning.profiles.named_rows import encode_inputs

MOST_SEEN = 0.05
_STANDARD_ERRORS = 3
# Beyond this share, copies come from oversampling or a join, and fresh rows would not have them.
_MOST_NATURAL_COPIES = 0.25
_MOST_CHANGED_COLUMNS = 15
# Columns go together, so a row with a changed value is rarer than a real one.
_CHANCE_PER_NEAR_MISS = 4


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
    """The keys of the dev rows and of some training rows."""

    dev: Hashes
    trained: KeyIndex
    near_misses: float = 0.0

    @property
    def found(self) -> np.ndarray:
        return self.trained.counts(self.dev) > 0


def seen_share(job: SeenJob, device: torch.device) -> float:
    """It leaves out rows that this run trains on too. It is 0 if so many rows may be equal by chance."""
    if isinstance(job.data, ItemData) and isinstance(job.earlier, ItemData):
        among: Callable[[Any], _Lookup] = partial(_items_among, job.data)
    elif rows := job.data.dev_sample():
        among = partial(_rows_among, rows)
    else:
        return 0.0
    # On an ordinary night none is found, and the run's own training rows need not be read.
    if not (then := among(job.earlier)).found.any():
        return 0.0
    now = among(job.data)
    # Rows of unknown words or categories all look alike to the starting model, so they count as one.
    count = len(np.unique(now.dev))
    share = min(len(np.unique(then.dev[then.found & ~now.found])) / count, 1.0)
    # A fresh row has a copy among the training rows about as often as one of those has.
    copies = sum(int((sizes > 1).sum()) for sizes in then.trained.sizes()) / len(then.trained)
    chance = min(max(_CHANCE_PER_NEAR_MISS * then.near_misses, min(copies, _MOST_NATURAL_COPIES)), 1.0)
    noise = _STANDARD_ERRORS * math.sqrt(chance * (1 - chance) / count)
    return share if share > MOST_SEEN + chance + noise else 0.0


def _rows_among(rows: pa.Table, data: Prepared) -> _Lookup:
    schema = data.index().task
    dev = signature(schema, encode_inputs(schema, rows))
    trained = KeyIndex(_keys(signature(schema, each)) for each in data.stream("train"))
    return _Lookup(_keys(dev), trained, _near_misses(dev, trained))


def _near_misses(rows: Matrix, trained: KeyIndex) -> float:
    """The share of rows that are found with one value changed. Only coarse columns give any, and copies give none."""
    random, shares = np.random.default_rng(0), []
    for column in random.permutation(np.flatnonzero((rows != rows[0]).any(axis=0)))[:_MOST_CHANGED_COLUMNS]:
        changed = rows.copy()
        changed[:, column] = np.roll(rows[:, column], 1)
        shares.append((trained.counts(_keys(changed[changed[:, column] != rows[:, column]])) > 0).mean())
    return float(np.median(shares or [0.0]))


def _keys(rows: Matrix) -> Hashes:
    return Matcher(np.zeros(rows.shape[1])).keys(rows)[0]


def _items_among(own: ItemData, data: ItemData) -> _Lookup:
    """Single items are compared if both have keys for them, and otherwise whole files."""
    (keys, held), dev = data.keys(), own.dev_keys()
    if len(keys) and len(dev):
        return _Lookup(dev.view(np.uint64), KeyIndex([keys[~held].view(np.uint64)]))
    files, trained = own.record.files["dev"], data.record.files["train"]
    return _Lookup(_hashed(each.sha256 for each in files), KeyIndex([_hashed(each.sha256 for each in trained)]))


def _hashed(texts: Iterable[str]) -> Hashes:
    keys: Hashes = hash_array(np.array(list(texts), dtype=object))
    return keys
