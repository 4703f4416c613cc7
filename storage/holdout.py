"""Which training rows are held out when a task has no dev file."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from pandas.util import hash_array

from shardfit.configs.errors import InputError
from shardfit.learning.features import Features
from shardfit.learning.number_matrix import NUMBERS, number_matrix
from shardfit.learning.readings import Readings
from shardfit.learning.records import Record
from shardfit.learning.seeds import derive_seed
from shardfit.learning.task_schema import TaskSettings
from shardfit.storage.layout import Layout
from shardfit.storage.rows import Rows

Hashes = NDArray[np.uint64]

_COPIES_KEPT_TOGETHER = 16
_MOST_COUNTED_ROWS = 100_000
_CELLS_IN_CACHE = 16_000


class HoldoutKey(Record):
    """The columns of a table by whose values rows are held out.

    They follow from what the columns hold, which new data can change. So a challenger keeps its champion's.
    """

    numbers: tuple[str, ...]
    categories: tuple[str, ...]
    readings: Readings = Readings()

    @classmethod
    def of(cls, features: Features) -> Self:
        numbers, categories = ([column.name for column in kind] for kind in (features.numbers, features.categories))
        return cls(numbers=numbers, categories=categories, readings=features.readings)

    @property
    def columns(self) -> list[str]:
        return [*self.readings.sources(self.numbers), *self.categories]

    def values_in(self, rows: Rows, settings: TaskSettings) -> pa.Table:
        with for_the_champion():
            return Layout(settings, self.numbers, self.categories, self.readings).inputs(rows)


@contextmanager
def for_the_champion() -> Iterator[None]:
    """Within it, bad input is input that only the champion cannot take."""
    try:
        yield
    except InputError as error:
        raise InputError(
            f"The champion cannot be scored on this data. {error} "
            "If the change is meant, retrain once with --ignore-champion."
        ) from error


class Holdout:
    """Picks rows by their input values, not by position, format, label or seed.

    So new data never moves an old row across, and duplicates do not leak from one side to the other.
    The exception is a row with many copies, as in a table of a few categories. Holding all of them out
    would hide that case from training, so each later copy is picked on its own.
    """

    def __init__(self, share: float, numbers: Sequence[str]) -> None:
        """`numbers` names the entries of the rows' vectors."""
        self._share, self._salts = share, np.array([_salt(name) for name in numbers], dtype=np.uint64)
        self._copies = pd.Series([], index=pd.Index([], dtype="uint64"), dtype="int64")

    def keys(self, inputs: pa.Table) -> Hashes:
        """A hash of each row. Any thread may call it."""
        if not self._share:
            return np.zeros(len(inputs), dtype=np.uint64)
        keys = _number_keys(number_matrix(inputs), self._salts)
        for name in set(inputs.column_names) - {NUMBERS}:
            keys += _text_keys(name, inputs[name].combine_chunks())
        return keys

    def pick(self, keys: Hashes) -> NDArray[np.bool_]:
        """Call it on each block's keys in order."""
        if not self._share:
            return np.zeros(len(keys), dtype=bool)
        copy = self._count_copies(pd.Series(keys))
        draws: Hashes = hash_array(keys + np.where(copy < _COPIES_KEPT_TOGETHER, 0, copy).astype(np.uint64))
        return draws < np.uint64(self._share * 2**64)

    def _count_copies(self, keys: pd.Series) -> NDArray[np.int64]:
        """How many copies of each row came before it. Only the first distinct rows are counted."""
        distinct = pd.Index(keys.unique())
        fresh = distinct[~distinct.isin(self._copies.index)][: _MOST_COUNTED_ROWS - len(self._copies)]
        before = self._copies.reindex(self._copies.index.append(fresh), fill_value=0)
        self._copies = before + keys.value_counts().reindex(before.index, fill_value=0)
        return np.asarray((keys.map(before) + keys.groupby(keys).cumcount()).fillna(0), dtype=np.int64)


def _salt(name: str) -> np.uint64:
    """A header in another letter case holds out the same rows."""
    return np.uint64(derive_seed(name.casefold()))


def _number_keys(matrix: NDArray[np.float64], salts: Hashes) -> Hashes:
    """A missing value adds nothing, so neither does a column that old rows lack."""
    keys = []
    for part in np.array_split(matrix, matrix.size // _CELLS_IN_CACHE + 1):
        # Adding zero turns -0.0 into 0.0.
        salted = hash_array((part + 0.0).view(np.uint64).ravel()).reshape(part.shape) ^ salts
        keys.append(hash_array(salted.ravel()).reshape(part.shape).sum(axis=1, where=~np.isnan(part)))
    return np.concatenate(keys)


def _text_keys(name: str, column: pa.Array) -> Hashes:
    distinct = column.fill_null("").dictionary_encode()
    keys = hash_array(hash_array(np.asarray(distinct.dictionary)) ^ _salt(name))
    return np.where(np.asarray(column.is_valid()), keys[np.asarray(distinct.indices)], np.uint64(0))
