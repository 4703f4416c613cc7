"""Embedding tables that several tasks share, though each task numbers its own words."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from shardfit.learning.runtime.devices import moved

UNKNOWN = 0
_FEW_VALUES = 64
_ENTRIES_PER_VALUE = 20


class Vocabulary:
    """Maps strings to ids.

    Arrow hashes the whole vocabulary for each look-up, so a few values are looked up in a dict instead.
    """

    def __init__(self, entries: Sequence[str]) -> None:
        self._entries = entries

    @cached_property
    def _array(self) -> pa.Array:
        return pa.array(self._entries, pa.string())

    @cached_property
    def _ids(self) -> dict[str | None, int]:
        """The id of each entry. One that occurs twice has its first id, as it has in Arrow."""
        numbered = list(enumerate(self._entries, start=1))
        return {entry: number for number, entry in reversed(numbered)}

    def ids(self, values: pa.Array | pa.ChunkedArray) -> NDArray[np.int32]:
        """Look up each value's position, counted from 1, since 0 stands for all that the vocabulary lacks.

        Arrow hashes the whole vocabulary on each call, which pays only for many values. A few go through a cached dict.
        """
        if len(values) > max(len(self._entries) // _ENTRIES_PER_VALUE, _FEW_VALUES):
            return np.asarray(pc.index_in(values, self._array).fill_null(UNKNOWN - 1), dtype=np.int32) + 1
        return np.array([self._ids.get(each, UNKNOWN) for each in values.to_pylist()], np.int32)


class SharedEmbedding(nn.Module):
    """One row for each entry of any task's vocabulary. Tasks are prepared apart, and meet only here."""

    def __init__(self, vocabularies: Mapping[str, Sequence[str]], size: int, deviation: float = 1.0) -> None:
        super().__init__()
        self.keys: list[str | None] = [None, *sorted(set().union(*vocabularies.values()))]
        rows = {key: row for row, key in enumerate(self.keys)}
        self._rows = torch.tensor([rows[key] for each in vocabularies.values() for key in (None, *each)])
        firsts = accumulate((len(each) + 1 for each in vocabularies.values()), initial=0)
        self._firsts = dict(zip(vocabularies, firsts, strict=False))
        self.weight = nn.Parameter(torch.randn(len(self.keys), size) * deviation)

    def rows(self, task: str, ids: Tensor) -> Tensor:
        """Map a task's own ids to rows of the shared table.

        `_rows` has the mappings of all tasks end to end, and `_firsts` the position at which each task's begins.
        """
        return moved(self._rows[ids + self._firsts[task]], self.weight.device)

    def forward(self, task: str, ids: Tensor) -> Tensor:
        return nn.functional.embedding(self.rows(task, ids), self.weight)

    def row_keys(self) -> dict[str, tuple[Sequence[object], ...]]:
        """Name the entry that each row of the table stands for, so that a warm start can match the rows."""
        return {"weight": (self.keys,)}
