"""A table that has columns of free text: what was learnt about them, and how that turns them into tensors.

Among converted columns, the type `FREE_TEXT` tells these from categories.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from pandas.util import hash_array

from shardfit.core.records import Record
from shardfit.learning.batching.examples import Examples
from shardfit.learning.inputs.levels import LevelCounts
from shardfit.learning.inputs.pretrained import SubwordFeatures
from shardfit.learning.inputs.table_features import Features
from shardfit.learning.inputs.text_features import ngrams_of, ragged
from shardfit.learning.inputs.vocabulary import UNKNOWN, Vocabulary

FREE_TEXT = pa.large_string()
# A text's hash, in pieces that float32 holds exactly.
KEY_SHIFTS = (0, 24)
_KEY_MASK = 0xFFFFFF

_MOST_NGRAMS = 50_000


class TextColumn(Record):
    """A column of free text, with its vocabulary. `ngrams` is empty if a pretrained encoder reads the column."""

    name: str
    ngrams: tuple[str, ...] = ()

    @cached_property
    def _lookup(self) -> Vocabulary:
        return Vocabulary(self.ngrams)

    def ids(self, texts: pa.ChunkedArray) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the row and the id of each distinct known n-gram of each text."""
        ngrams, lengths = ragged(ngrams_of(texts))
        rows, ids = _distinct(lengths.numpy(), self._lookup.ids(ngrams))
        return rows[ids != UNKNOWN], ids[ids != UNKNOWN]


class TextTableFeatures(Features):
    """The input columns of a table that has free text. `subwords` is set if a pretrained encoder reads the texts."""

    kind: Literal["table with texts"] = "table with texts"  # type: ignore[assignment]
    texts: tuple[TextColumn, ...]
    subwords: SubwordFeatures | None = None

    def encode(self, table: pa.Table) -> Examples:
        return self.encode_others(table) | self.encode_texts(table)

    def encode_others(self, table: pa.Table) -> Examples:
        """Encode the numbers and categories."""
        return super().encode(table)

    def encode_texts(self, table: pa.Table) -> Examples:
        """Encode the text columns. `text_keys` holds their hashes, by which a later retrain knows the rows."""
        hashes = np.column_stack([hash_array(np.asarray(table[column.name])) for column in self.texts])
        shifted = hashes[:, :, None] >> np.array(KEY_SHIFTS, np.uint64)
        pieces = shifted & np.uint64(_KEY_MASK)
        keys = {"text_keys": torch.from_numpy(pieces.astype(np.int32)).flatten(1)}
        if self.subwords:
            return keys | self.subwords.encode(self._joined(table))
        return keys | self._ngrams(table)

    def _ngrams(self, table: pa.Table) -> Examples:
        """Encode the n-gram ids of all text columns end to end, row by row and within a row column by column.

        `ngram_counts` has how many each row has in each column.
        """
        found = [column.ids(table[column.name]) for column in self.texts]
        width = len(self.texts)
        cells = np.concatenate([rows * width + position for position, (rows, _) in enumerate(found)])
        ids = np.concatenate([ids for _, ids in found])[cells.argsort(kind="stable")]
        counts = torch.from_numpy(np.bincount(cells, minlength=len(table) * width).reshape(-1, width))
        return {"ngram_counts": counts, "tokens.lengths": counts.sum(dim=1), "tokens.ngrams": torch.tensor(ids).int()}

    def _joined(self, table: pa.Table) -> pa.Table:
        """Join each row's texts into one, a line for each column. Several columns are each led by their name."""
        lines = []
        for column in self.texts:
            prefix = f"{column.name}: " if len(self.texts) > 1 else ""
            lines.append([prefix + text for text in table[column.name].to_pylist()])
        texts = ["\n".join(row) for row in zip(*lines, strict=True)]
        return pa.table({"text": pa.array(texts, pa.string())})


class NgramFitter:
    """Counts in how many texts each n-gram is. One that is in a single text could only be learnt by heart."""

    def __init__(self, names: Sequence[str]) -> None:
        self._counts = {name: LevelCounts(_MOST_NGRAMS) for name in names}

    def add(self, table: pa.Table) -> None:
        """Count, for each text column in a block of rows, in how many texts each n-gram occurs."""
        for name, levels in self._counts.items():
            ngrams, lengths = ragged(ngrams_of(table[name]))
            encoded = pc.dictionary_encode(ngrams)
            _, ids = _distinct(lengths.numpy(), encoded.indices.to_numpy())
            counts = np.bincount(ids)
            levels.add_counts(dict(zip(encoded.dictionary.to_pylist(), counts.tolist(), strict=True)), len(table))

    def columns(self, kept: Sequence[TextColumn] = ()) -> tuple[TextColumn, ...]:
        """Build each column's vocabulary: the n-grams that several texts have, and all those of the `kept` columns."""
        known = {column.name: column.ngrams for column in kept}
        columns = []
        for name, levels in self._counts.items():
            repeated = [each for each in levels.commonest() if levels.counts[each] > 1]
            columns.append(TextColumn(name=name, ngrams=list(dict.fromkeys([*known.get(name, ()), *repeated]))))
        return tuple(columns)


def text_names(features: object) -> list[str]:
    """Name the text columns of a table. Any other features have none."""
    return [column.name for column in features.texts] if isinstance(features, TextTableFeatures) else []


def _distinct(lengths: NDArray[np.int64], ids: NDArray[np.int32]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Drop the repeats of an id within a row, and return the row and the id of what is left."""
    rows = np.arange(len(lengths)).repeat(lengths)
    # Packing each pair into one integer makes np.unique far quicker.
    pairs = np.unique(rows << 32 | ids)
    return pairs >> 32, pairs & 0xFFFFFFFF
