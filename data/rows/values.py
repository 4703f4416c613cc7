"""A task's rows as they are compared with other rows: a hash for each cell."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pandas.util import hash_array

from shardfit.configs.reading import ReadConfig
from shardfit.core.seeds import derive_seed
from shardfit.data.rows.disk_array import DiskArray
from shardfit.data.values.cells import read_cells
from shardfit.data.values.durations import parse_durations
from shardfit.data.values.number_forms import TRUTHS, parse_numbers
from shardfit.data.values.rows import Rows
from shardfit.data.values.suffixes import without_suffix
from shardfit.learning.inputs.number_matrix import as_column, number_matrix
from shardfit.learning.inputs.spelling import canonical
from shardfit.learning.profiles.profiles import TARGET

Hashes = NDArray[np.uint64]

# It goes before the name of a column that is kept only as a hash. No input starts so, since names are trimmed.
HASHED = " hashed "
# The column of the task's time, as a number. It is minus infinity where the time is missing.
TIME = " time"

_CELLS_IN_CACHE = 16_000


@dataclass(frozen=True)
class RowValues:
    """Rows that can be read many times, and the columns that count in a comparison.

    Each block has the `vector` of numbers as one column. `titles` has the user's name for a column, where it differs.
    """

    rows: int
    blocks: Callable[[], Iterable[pa.Table]]
    columns: Sequence[str]
    vector: Sequence[str] = ()
    titles: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, table: pa.Table, columns: Sequence[str]) -> Self:
        """Wrap a table that is in memory, to be compared by these columns."""
        return cls(len(table), lambda: [table], columns)

    @property
    def numbers(self) -> list[str]:
        """The compared columns that lie in the vector of numbers."""
        vector = set(self.vector)
        return [name for name in self.columns if name in vector]

    @property
    def others(self) -> list[str]:
        """The compared columns that lie outside the vector of numbers."""
        vector = set(self.vector)
        return [name for name in self.columns if name not in vector]

    def only(self, columns: Sequence[str]) -> Self:
        """Return the same rows, compared by these columns alone."""
        return replace(self, columns=columns)

    def with_missing(self, columns: Sequence[str], like: "RowValues") -> Self:
        """Return these rows with further `columns`, all empty, of the types that they have in `like`."""
        numbers = [name for name in like.vector if name in columns]
        others = [name for name in columns if name not in numbers]

        def blocks() -> Iterator[pa.Table]:
            for table in self.blocks():
                matrix = np.hstack([number_matrix(table), np.full((len(table), len(numbers)), np.nan)])
                added = as_column(matrix) | dict.fromkeys(others, pa.nulls(len(table), pa.string()))
                yield pa.table(dict(zip(table.column_names, table.columns, strict=True)) | added)

        vector = [*self.vector, *numbers]
        titles = {**like.titles, **self.titles}
        return replace(self, blocks=blocks, columns=[*self.columns, *columns], vector=vector, titles=titles)

    def retyped_columns(self, other: "RowValues") -> list[str]:
        """List the columns that are numbers in one of the two, and text in the other."""
        retyped = (set(self.numbers) & set(other.others)) | (set(self.others) & set(other.numbers))
        return sorted(retyped)

    def with_floats(self, columns: Sequence[str]) -> Self:
        """Make each of these a column of floats outside the vector, so that the number 3 equals the text "3"."""
        if not columns:
            return self
        places = {name: place for place, name in enumerate(self.vector)}
        vector = [name for name in self.vector if name not in columns]

        def blocks() -> Iterator[pa.Table]:
            for table in self.blocks():
                matrix = number_matrix(table)
                converted = as_column(matrix.take([places[name] for name in vector], axis=1))
                for name in columns:
                    floats = matrix[:, places[name]] if name in places else _as_floats(table[name])
                    converted[name] = pa.array(floats)
                yield pa.table(dict(zip(table.column_names, table.columns, strict=True)) | converted)

        return replace(self, blocks=blocks, vector=vector)

    def has_column(self, name: str) -> bool:
        """Say whether the blocks have a column, whether it is compared or not."""
        return any(name in table.column_names for table in islice(self.blocks(), 1))

    def times(self) -> DiskArray:
        """Read each row's time."""
        return DiskArray.of((table[TIME].to_numpy() for table in self.blocks()), self.rows, np.float64)

    def without_parts(self) -> Self:
        """Keep the first of the columns that share a title, such as a date's days but not its month or hour."""
        first: dict[str, str] = {}
        for name in self.columns:
            first.setdefault(self.titles.get(name, name), name)
        return self.only(list(first.values()))

    def shared_with(self, other: "RowValues") -> list[str]:
        """List the columns that hold the same kind of value in both, with the numbers first."""
        numbers = set(other.numbers)
        others = set(other.others)
        return [name for name in self.numbers if name in numbers] + [name for name in self.others if name in others]

    def number_blocks(self) -> Iterator[tuple[NDArray[np.float64], pa.Table]]:
        """Yield, for each block, the matrix of its `numbers` and the block itself."""
        places = {name: place for place, name in enumerate(self.vector)}
        wanted = [places[name] for name in self.numbers]
        is_whole = wanted == list(range(len(self.vector)))
        for table in self.blocks():
            matrix = number_matrix(table)
            yield (matrix if is_whole else matrix.take(wanted, axis=1)), table

    def cell_hashes(self) -> Iterator[Hashes]:
        """Yield a matrix of hashes for each block: of the `numbers`, and then the `others`. A missing value is 0."""
        salts = np.array([salt_of(name) for name in self.numbers], np.uint64)
        others = self.others
        for matrix, table in self.number_blocks():
            columns = [column_hashes(name, table[name].combine_chunks()) for name in others]
            yield np.column_stack([_number_hashes(matrix, salts), *columns])

    def hashes(self) -> DiskArray:
        """Hash each row. The hash is 0 if all its values are missing."""
        return DiskArray.of((cells.sum(axis=1) for cells in self.cell_hashes()), self.rows, np.uint64)


def rehashed(hashes: NDArray[Any]) -> Hashes:
    """Hash each value to 64 bits. Hashing a hash again gives an independent one."""
    mixed_up: Hashes = hash_array(hashes)
    return mixed_up


def uniform(hashes: Hashes) -> NDArray[np.float64]:
    """Turn hashes into numbers from 0 to 1."""
    return np.asarray(hashes / 2.0**64)


def salt_of(name: str) -> np.uint64:
    """Hash a column's name, whatever its letter case."""
    return np.uint64(derive_seed(name.casefold()))


def column_hashes(name: str, column: pa.Array) -> Hashes:
    """Hash a column of texts, of lists, of numbers or of hashes. A missing value is 0."""
    if column.type == pa.uint64():
        hashes = np.asarray(column)
        return np.where(hashes == 0, hashes, rehashed(hashes ^ salt_of(name)))
    if pa.types.is_floating(column.type):
        return _number_hashes(np.asarray(column)[:, None], np.array([salt_of(name)]))[:, 0]
    text = as_text(column)
    distinct = text.fill_null("").dictionary_encode()
    # Only a label may still be spelt as its file had it.
    words = canonical(distinct.dictionary) if name == TARGET else distinct.dictionary
    hashes = rehashed(rehashed(np.asarray(words)) ^ salt_of(name))
    return np.where(np.asarray(text.is_valid()), hashes[np.asarray(distinct.indices)], np.uint64(0))


def as_text(column: pa.Array) -> pa.Array:
    """Join each list by spaces, and leave texts as they are."""
    if pa.types.is_list(column.type) or pa.types.is_large_list(column.type):
        return pc.binary_join(column.cast(pa.list_(pa.string())), " ")
    return column


def _as_floats(text: pa.ChunkedArray) -> NDArray[np.float64]:
    """Read text as a column of numbers would be read. Any other word is infinite, which no stored number is."""
    rows = Rows(pa.table({"text": text.cast(pa.string())}), "", "row", np.arange(len(text)))
    cells = read_cells(rows, "text", ReadConfig())
    floats = cells.likely_numbers.copy()
    if cells.is_word.any():
        words = cells.words
        truths = np.array([TRUTHS.get(word.lower(), np.inf) for word in words.to_pylist()])
        amounts = parse_numbers(without_suffix(words)).by_either
        durations = parse_durations(words)
        floats[cells.is_word] = np.select([~np.isnan(durations), ~np.isnan(amounts)], [durations, amounts], truths)
    return floats


def _number_hashes(matrix: NDArray[np.float64], salts: Hashes) -> Hashes:
    """Hash each number with its column's salt. A missing one is 0."""
    hashes = np.empty(matrix.shape, np.uint64)
    step = max(_CELLS_IN_CACHE // max(len(salts), 1), 1)
    for start in range(0, len(matrix), step):
        # Adding zero turns -0.0 into 0.0.
        part = np.ascontiguousarray(matrix[start : start + step] + 0.0)
        salted = rehashed(part.view(np.uint64).ravel()).reshape(part.shape) ^ salts
        hashes[start : start + step] = np.where(np.isnan(part), 0, rehashed(salted.ravel()).reshape(part.shape))
    return hashes
