"""What the values of a column mean, the same whichever format held them."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardfit.configs.reading import ReadConfig
from shardfit.core.errors import InputError
from shardfit.data.values.durations import written_durations
from shardfit.data.values.notation import DecimalMarks
from shardfit.data.values.number_forms import Flags, Floats, parse_numbers
from shardfit.data.values.rows import MIXED, Rows, text_values
from shardfit.data.values.suffixes import without_suffix
from shardfit.learning.inputs.spelling import composed

Matrix = NDArray[np.float64]

# As Excel writes them in English, German, French, Spanish, Italian, Portuguese, Dutch, the Nordic languages, Polish
# and Russian.
SHEET_ERRORS = frozenset(
    """#DIV/0! #N/A #NAME? #NULL! #NUM! #REF! #VALUE! #SPILL! #CALC! #NV #WERT! #BEZUG! #ZAHL! #ÜBERLAUF! #KALK!
    #VALEUR! #NOM? #NOMBRE! #NUL! #¡DIV/0! #N/D #¿NOMBRE? #¡NULO! #¡NUM! #¡REF! #¡VALOR! #VALORE! #RIF! #NOME? #NULLO!
    #VALOR! #NÚM! #NULO! #N/B #DEEL/0! #WAARDE! #VERW! #NAAM? #GETAL! #LEEG! #SAKNAS! #DIVISION/0! #VÄRDEFEL! #NAMN?
    #REFERENS! #OGILTIGT! #I/T #VÆRDI! #VERDI! #NAVN? #REFERENCE! #PUUTTUU! #JAKO/0! #ARVO! #N/D! #DZIEL/0! #ARG! #ADR!
    #NAZWA? #LICZBA! #Н/Д #ДЕЛ/0! #ЗНАЧ! #ССЫЛКА! #ИМЯ? #ЧИСЛО! #ПУСТО!""".split()  # noqa: RUF001, SIM905
)
# These mean missing only in a column of numbers. Elsewhere they are categories like any other.
_MISSING_WORDS = pa.array(["na", "n/a", "#n/a", "<na>", "nan", "null", "none", "nat", "\\n", "?"])
_NO_TEXT = pa.scalar(None, pa.string())


class Texts:
    """A column of text, of which each distinct value is parsed once.

    `codes` has each row's position among the `distinct` values. Its numbers may end in `suffix`.
    """

    def __init__(self, column: pa.Array, suffix: str = "") -> None:
        """Trim and parse each distinct text once, after taking a unit such as kg, the `suffix`, off the numbers.

        `indices` and `codes` both give each row's position in `distinct`, for Arrow and for NumPy.
        """
        encoded = pc.dictionary_encode(column.fill_null("") if column.null_count else column)
        self.distinct = composed(pc.utf8_trim_whitespace(encoded.dictionary))
        self.indices = encoded.indices
        self.codes = self.indices.to_numpy()
        self.numbers = parse_numbers(without_suffix(self.distinct, suffix) if suffix else self.distinct)

    @cached_property
    def counts(self) -> NDArray[np.int64]:
        """How many rows have each distinct value."""
        return np.bincount(self.codes, minlength=len(self.distinct))

    def read_by(self, marks: DecimalMarks) -> Floats:
        """Return each distinct value's number under these decimal marks, or NaN.

        A value with two readings, such as 1,234, is read as `marks.settled` says for its sign, and is NaN if that says
        nothing. Other values go by the column's mark, or by whichever fits if it has none.
        """
        numbers = self.numbers.by(marks.decimal) if marks.decimal else self.numbers.by_either
        for sign, where in self.numbers.in_doubt.items():
            reading = self.numbers.by(marks.settled[sign]) if sign in marks.settled else np.nan
            numbers = np.where(where, reading, numbers)
        return numbers

    def forget(self, where: Flags) -> None:
        """Treat these distinct values as no numbers, whatever they look like."""
        self.numbers.by_point[where] = np.nan
        self.numbers.by_comma[where] = np.nan
        for each in self.numbers.units.values():
            each[where] = False


@dataclass(frozen=True)
class Cells:
    """One column of one block. Its values are trimmed text or plain numbers, and null where missing."""

    values: pa.Array
    # NaN where a value is missing or is a word, and where it is a number in another notation or in doubt.
    numbers: Floats
    # Values that are neither a number in any notation nor a usual word for missing.
    is_word: Flags
    # Numbers whose notation is not the column's, or is in doubt.
    is_unsure: Flags
    # Those of the values that the file holds as text.
    texts: Texts | None = None
    # Those of the others that a sheet shows as percentages.
    is_percentage: Flags | None = None

    @property
    def is_blank(self) -> Flags:
        """Whether each value is missing."""
        return np.asarray(self.values.is_null())

    @property
    def is_gap(self) -> Flags:
        """Whether each value is blank, or a usual word for a missing number."""
        return np.isnan(self.numbers) & ~self.is_word & ~self.is_unsure

    @property
    def words(self) -> pa.Array:
        """The values that are neither numbers nor missing."""
        return self.values.filter(self.is_word) if self.is_word.any() else pa.array([], pa.string())

    @property
    def likely_numbers(self) -> Floats:
        """The numbers, with a guess for those whose notation is unsure."""
        if self.texts is None or not self.is_unsure.any():
            return self.numbers
        return np.where(self.is_unsure, self.texts.numbers.by_either[self.texts.codes], self.numbers)

    @cached_property
    def text(self) -> pa.Array:
        """All values as text, with null where one is missing."""
        return plain_text(self.values) if pa.types.is_floating(self.values.type) else self.values.cast(pa.string())


def plain_text(floats: pa.Array) -> pa.Array:
    """Write floats as text, and whole ones as integers, since a gap may have turned those into floats."""
    numbers = np.asarray(floats.cast(pa.float64()))
    whole = (numbers == np.floor(numbers)) & (np.abs(numbers) < 2**63)
    integers = pa.array(np.where(whole, numbers, 0).astype(np.int64))
    return pc.if_else(whole, integers.cast(pa.string()), floats.cast(pa.string()))


def read_cells(rows: Rows, name: str, read: ReadConfig, known: Collection[str] = ()) -> Cells:
    """Read one column of a block as numbers, words and missing values.

    A spreadsheet's error is missing, unless it is among a model's `known` values.
    """
    column = rows.table[name].combine_chunks()
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return _from_numbers(column, read)
    blanks = ["", *read.missing, *SHEET_ERRORS.difference(known)]
    if pa.types.is_decimal(column.type):
        return replace(_from_text(column.cast(pa.string()), read, blanks, DecimalMarks.throughout(".")), texts=None)
    marks = marks_for(rows, name, read)
    suffix = rows.notation.knows.form_of(name).suffix
    if column.type == MIXED:
        return _from_mixed(column, read, blanks, marks, suffix)
    try:
        text = written_durations(column) if pa.types.is_duration(column.type) else column.cast(pa.string())
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid) as error:
        raise InputError(
            f"{rows.origin}: the column {name!r} holds {column.type}, which is neither a number nor a category. "
            "Split it into plain columns, or list it under the task's ignore.",
            column=name,
        ) from error
    return _from_text(text, read, blanks, marks, suffix)


def marks_for(rows: Rows, name: str, read: ReadConfig) -> DecimalMarks:
    """Return a column's decimal marks: those of read.decimal, or else those that the file and the model show."""
    return DecimalMarks.throughout(read.decimal) if read.decimal else rows.notation.marks_of(name)


def typed_numbers(
    rows: Rows, names: Sequence[str], read: ReadConfig, *, by_column: bool = False
) -> Iterator[tuple[list[int], Matrix]]:
    """Yield the columns that a file stores as numbers, a type at a time.

    Each item has their positions in `names`, and a matrix that lies in memory row by row, or `by_column`.
    """
    types = dict(zip(rows.table.column_names, rows.table.schema.types, strict=True))
    groups = defaultdict[pa.DataType, list[int]](list)
    for position, name in enumerate(names):
        groups[types[name]].append(position)
    for kind, positions in groups.items():
        is_number = pa.types.is_integer(kind) or kind in (pa.float32(), pa.float64())
        if not (len(rows) and is_number):
            continue
        (batch,) = rows.table.select([names[each] for each in positions]).combine_chunks().to_batches()
        # Narrow integers are turned from columns to rows before they are widened, which is quicker.
        stored = batch.to_tensor(null_to_nan=any(each.null_count for each in batch.columns), row_major=False)
        matrix = np.asarray(stored.to_numpy(), order="F" if by_column else "C").astype(np.float64, copy=False)
        if read.missing:
            matrix = np.where(_is_marker(matrix, read, kind), np.nan, matrix)
        yield positions, matrix


def are_numbers(words: Sequence[str]) -> bool:
    """Say whether every word is a number in some notation."""
    return not np.isnan(parse_numbers(pa.array(words, pa.string())).by_either).any()


def _from_numbers(column: pa.Array, read: ReadConfig) -> Cells:
    """Read a column that its file stores as numbers."""
    numbers = np.asarray(column.cast(pa.float64(), safe=False))
    missing = np.isnan(numbers) | _is_marker(numbers, read, column.type)
    if missing.any():
        column = pc.if_else(missing, None, column)
        numbers = np.where(missing, np.nan, numbers)
    nowhere = np.zeros(len(column), dtype=bool)
    return Cells(column, numbers, is_word=nowhere, is_unsure=nowhere)


def _from_text(column: pa.Array, read: ReadConfig, blanks: list[str], marks: DecimalMarks, suffix: str = "") -> Cells:
    """Read a column of text, in which `blanks` are missing and numbers may end in `suffix`.

    Each distinct value is parsed once. A word is neither a number nor a usual word for missing. A number is unsure, and
    NaN, if some decimal mark reads it but the column's `marks` do not.
    """
    texts = Texts(column, suffix)
    distinct = texts.distinct
    codes = texts.codes
    numbers = texts.read_by(marks)
    either = texts.numbers.by_either
    missing = np.asarray(pc.is_in(distinct, pa.array(blanks, pa.string())))
    missing = missing | _is_marker(np.where(np.isnan(numbers), either, numbers), read)
    is_word = np.isnan(either) & ~missing
    if is_word.any():
        is_word[is_word] = pc.invert(pc.is_in(pc.ascii_lower(distinct.filter(is_word)), _MISSING_WORDS))
    is_unsure = np.isnan(numbers) & ~np.isnan(either) & ~missing
    texts.forget(missing)
    if missing.any():
        distinct = pc.if_else(missing, _NO_TEXT, distinct)
    values = distinct.take(texts.indices)
    return Cells(values, np.where(missing, np.nan, numbers)[codes], is_word[codes], is_unsure[codes], texts)


def _from_mixed(column: pa.StructArray, read: ReadConfig, blanks: list[str], marks: DecimalMarks, suffix: str) -> Cells:
    """Read a column that has both text and stored numbers, as a sheet may.

    The decimal `marks` apply only to the text.
    """
    text, units = column.flatten()
    is_stored = np.asarray(units.is_valid())
    typed = _from_text(text_values(column), read, blanks, marks, suffix)
    stored = _from_text(pc.if_else(is_stored, text, _NO_TEXT), read, blanks, DecimalMarks.throughout("."))
    return replace(
        typed,
        values=pc.coalesce(stored.values, typed.values),
        numbers=np.where(is_stored, stored.numbers, typed.numbers),
        is_percentage=np.asarray(pc.equal(units, "%").fill_null(False)),
    )


def _is_marker(numbers: Floats, read: ReadConfig, kind: pa.DataType | None = None) -> Flags:
    """Flag the numbers that read.missing lists.

    They match by value, so -999 stands for -999.0 too, and -999.9 also as float32 rounds it.
    """
    if not read.missing:
        return np.zeros(numbers.shape, dtype=bool)
    markers = parse_numbers(pa.array(read.missing)).by_either
    narrow = markers
    if kind != pa.float32():
        # Beside wider numbers, 99999999 must not stand for 100000000.
        narrow = markers[(markers != np.floor(markers)) | (np.abs(markers) > 2**63)]
    with np.errstate(over="ignore"):
        return np.isin(numbers, [*markers, *narrow.astype(np.float32)])
