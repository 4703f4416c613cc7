"""What the values of a column mean, the same whichever format held them."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardfit.configs.errors import InputError
from shardfit.configs.reading import ReadConfig
from shardfit.storage.number_forms import Mark, parse_numbers, plain_numbers
from shardfit.storage.rows import Rows

Matrix = NDArray[np.float64]

# These mean missing only in a column of numbers. Elsewhere they are categories like any other.
_MISSING_WORDS = pa.array(["na", "n/a", "#n/a", "<na>", "nan", "null", "none", "nat", "\\n", "?"])
_NO_TEXT = pa.scalar(None, pa.string())


@dataclass(frozen=True)
class Cells:
    """One column of one block. Its values are trimmed text or plain numbers, and null where missing."""

    values: pa.Array
    # NaN where a value is missing or is a word.
    numbers: NDArray[np.float64]
    # Values that are neither a number nor a usual word for missing.
    is_word: NDArray[np.bool_]

    @property
    def is_blank(self) -> NDArray[np.bool_]:
        return np.asarray(self.values.is_null())

    @property
    def words(self) -> pa.Array:
        return self.values.filter(self.is_word) if self.is_word.any() else pa.array([], pa.string())

    @cached_property
    def text(self) -> pa.Array:
        if not pa.types.is_floating(self.values.type):
            return self.values.cast(pa.string())
        # Whole numbers that a gap turned into floats must read as they did before, never as 1e+10.
        whole = (self.numbers == np.floor(self.numbers)) & (np.abs(self.numbers) < 2**63)
        integers = pa.array(np.where(whole, self.numbers, 0).astype(np.int64))
        return pc.if_else(whole, integers.cast(pa.string()), self.values.cast(pa.string()))


def read_cells(rows: Rows, name: str, read: ReadConfig) -> Cells:
    column = rows.table[name].combine_chunks()
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return _from_numbers(column, read)
    if pa.types.is_decimal(column.type):
        return _from_text(column.cast(pa.string()), read, None)
    try:
        return _from_text(column.cast(pa.string()), read, rows.notation.marks.get(name))
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid) as error:
        raise InputError(
            f"{rows.origin}: the column {name!r} holds {column.type}, which is neither a number nor a category. "
            "Split it into plain columns, or list it under the task's ignore."
        ) from error


def typed_numbers(rows: Rows, names: Sequence[str], read: ReadConfig) -> Iterator[tuple[list[int], Matrix]]:
    """The columns that a file stores as numbers, a type at a time: their positions in `names`, and their values."""
    types = dict(zip(rows.table.column_names, rows.table.schema.types, strict=True))
    groups = defaultdict[pa.DataType, list[int]](list)
    for position, name in enumerate(names):
        groups[types[name]].append(position)
    for kind, positions in groups.items():
        if len(rows) and (pa.types.is_integer(kind) or kind in (pa.float32(), pa.float64())):
            (batch,) = rows.table.select([names[each] for each in positions]).combine_chunks().to_batches()
            # Narrow integers are turned from columns to rows before they are widened, which is quicker.
            stored = batch.to_tensor(null_to_nan=any(each.null_count for each in batch.columns), row_major=False)
            matrix = np.ascontiguousarray(stored.to_numpy()).astype(np.float64, copy=False)
            yield positions, np.where(_listed_as_missing(matrix, read), np.nan, matrix) if read.missing else matrix


def are_numbers(words: Sequence[str]) -> bool:
    return not np.isnan(parse_numbers(pa.array(words, pa.string()))).any()


def _from_numbers(column: pa.Array, read: ReadConfig) -> Cells:
    numbers = np.asarray(column.cast(pa.float64(), safe=False))
    missing = np.isnan(numbers) | _listed_as_missing(numbers, read)
    if missing.any():
        column, numbers = pc.if_else(missing, None, column), np.where(missing, np.nan, numbers)
    return Cells(column, numbers, np.zeros(len(column), dtype=bool))


def _from_text(column: pa.Array, read: ReadConfig, mark: Mark | None) -> Cells:
    # Most columns repeat their values, so each distinct one is parsed once.
    encoded = pc.dictionary_encode(column.fill_null(""))
    distinct, codes = _composed(pc.utf8_trim_whitespace(encoded.dictionary)), encoded.indices.to_numpy()
    plain = plain_numbers(distinct, mark)
    numbers = np.asarray(plain.cast(pa.float64()))
    missing = np.asarray(pc.is_in(distinct, pa.array(["", *read.missing]))) | _listed_as_missing(numbers, read)
    is_word = np.isnan(numbers) & ~missing & ~np.asarray(pc.is_in(pc.ascii_lower(distinct), _MISSING_WORDS))
    values = pc.if_else(missing, _NO_TEXT, pc.coalesce(plain, distinct) if mark == "," else distinct).take(codes)
    return Cells(values, np.where(missing, np.nan, numbers)[codes], is_word[codes])


def _composed(text: pa.Array) -> pa.Array:
    """An accent may be saved as a character of its own. Arrow's utf8_normalize does not join it to its letter."""
    foreign = pc.invert(pc.string_is_ascii(text))
    composed = [unicodedata.normalize("NFC", each) for each in text.filter(foreign).to_pylist()]
    return pc.replace_with_mask(text, foreign, pa.array(composed, pa.string())) if composed else text


def _listed_as_missing(numbers: NDArray[np.float64], read: ReadConfig) -> NDArray[np.bool_]:
    """A marker such as -999 is matched by value, so that -999.0 is missing too."""
    if not read.missing:
        return np.zeros(len(numbers), dtype=bool)
    return np.isin(numbers, parse_numbers(pa.array(read.missing)))
