"""Rows of sums, as a spreadsheet has under its table or under each part of it. They are no rows of data."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from dataclasses import replace
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardfit.configs.reading import ReadConfig
from shardfit.core.errors import InputError
from shardfit.data.values.cells import Cells, Matrix, read_cells
from shardfit.data.values.number_forms import Flags, Floats, matches, parse_numbers
from shardfit.data.values.rows import Rows, as_written, counted, is_text, typed_by_hand
from shardfit.data.values.suffixes import without_suffix

Sums = Literal["any", "named", "none"]
"""Which rows of sums to find. A named one has a word such as Total, and any other must be the last.

With "any" they are left out. With "named", which is for predicting, they stay, and are listed in `Rows.sums`.
"""

_WORD = (
    r"(?i:(grand |overall |sub-?)?(totals?|sum)|total (général|general|geral)|(zwischen)?summe|gesamt(summe|ergebnis)?"
    r"|totale|totaal|somme|suma|итого|合计|合計|总计)\s*:?"
)
# A spreadsheet names its subtotals as in North Total.
_NAME = rf"^\s*({_WORD}|.{{1,30}} Total|(Subt|T)otal .{{1,30}})\s*$"
_NEAR_ROWS = 200
_MOST_COLUMNS = 64
# A sheet shows rounded figures, and sums the exact ones.
_TOLERANCE = 2e-3
# By how many columns add up, the rows that it takes to rule chance out.
_FEWEST_ROWS = {1: 20, 2: 3}
_CATEGORY_SHARE = 0.2
_RARE_SHARE = 0.02
_CHANCE_SHARE = 0.25
_FAR = 3
_SMALL = 10


def without_sums(
    blocks: Callable[[], Iterable[Rows]],
    used: Collection[str],
    read: ReadConfig,
    sums: Sums,
    known: Container[str] = (),
) -> Iterator[Rows]:
    """The blocks are read a second time only if a row is named, or the last stands out from those just above it.

    A word that a model has `known` as a category names no sum.
    """
    if sums == "none":
        yield from blocks()
        return
    found = None
    near = list[Rows]()
    for rows, is_last in _marking_the_last(blocks()):
        near = [*near[-1:], rows.between(max(len(rows) - _NEAR_ROWS, 0), len(rows))] if len(rows) else near
        if found is None and (_names(rows, known) or (is_last and sums == "any" and _stands_out(near, used, read))):
            compared = _columns_to_compare(rows, used, known) if sums == "named" else used
            found = _Suspects([rows] if is_last and len(near) == 1 else blocks(), compared, read, sums, known)
        if found is None:
            yield rows
        else:
            marked = found.marked_in(rows)
            yield marked if sums == "named" else marked.where(marked.is_data)


class _Suspects:
    """The rows that are named and the last one, each compared with the sums of the rows around it."""

    def __init__(
        self, blocks: Iterable[Rows], used: Collection[str], read: ReadConfig, sums: Sums, known: Container[str]
    ) -> None:
        positions = list[int]()
        words = list[str]()
        values = list[Matrix]()
        above = list[Matrix]()
        # For each column, the sum of the other rows and how many of them are filled.
        total = np.zeros((2, 1))
        largest = np.zeros(1)
        count = 0
        for rows, is_last in _marking_the_last(filter(len, blocks)):
            names = ({len(rows) - 1: ""} if is_last else {}) | _names(rows, known)
            matrix = _numbers(rows, used, read)
            places = sorted(names)
            positions += rows.positions[places].tolist()
            words += [names[at] for at in places]
            values.append(matrix[places])
            matrix[places] = 0
            running = total + np.stack([matrix, matrix != 0], axis=1).cumsum(axis=0)
            above.append(running[places])
            total = running[-1]
            largest = np.maximum(largest, np.abs(matrix).max(axis=0))
            count = count + len(rows)
        own = np.concatenate(values)
        is_named = np.array(words) != ""
        is_sum = _are_sums(own, np.concatenate(above), largest, words) & (is_named | (sums == "any")) & (count > 2)
        self._sums = tuple(np.array(positions)[is_sum].tolist())
        self._notes = dict[int, str]()
        if self._sums:
            first, *others = self._sums
            fate = "gets no prediction" if sums == "named" else "is left out"
            also = f" That goes for {counted(len(others), f'more {rows.unit}')}." if others else ""
            self._notes[first] = f"The {rows.unit} {first} holds the sums of other rows, and {fate}.{also}"
        kept = [at for at in np.flatnonzero(~is_sum).tolist() if re.fullmatch(_WORD, words[at])]
        for at in kept if len(kept) <= max(_RARE_SHARE * count, 1) else ():
            if sums == "any" and ((np.abs(own[at]) > _FAR * largest) & (total[1] >= _FEWEST_ROWS[1])).any():
                raise InputError(
                    f"{rows.origin}, {rows.unit} {positions[at]} has {words[at]!r} and a number far above all others, "
                    f"but it is no sum of them. Remove the {rows.unit}, or change that word if it is data."
                )
            note = f"The {rows.unit} {positions[at]} has {words[at]!r} but no sum of other rows, so it counts as data."
            self._notes |= {positions[at]: note} if at == kept[0] else {}

    def marked_in(self, rows: Rows) -> Rows:
        notes = [note for position, note in sorted(self._notes.items()) if position in rows.positions]
        return replace(rows, sums=self._sums, notes=(*rows.notes, *notes))


def _are_sums(values: Matrix, above: Matrix, largest: Matrix, words: list[str]) -> Flags:
    """Suspects that turn out to be data, such as Total Loss, count in the sums of the others on a second look."""
    is_named = np.array(words) != ""
    is_word = np.array([bool(re.fullmatch(_WORD, each)) for each in words])
    is_sum = _add_up(values, above, largest, is_named, is_word)
    same = np.unique(words, return_inverse=True)[1]
    # Of many rows that share a word, a few add up by chance.
    counts = np.bincount(same)[same]
    hits = np.bincount(same, is_sum)[same]
    is_category = (counts > 2) & (hits < _CHANCE_SHARE * counts)
    is_data = is_category | ~(is_sum | is_word)
    is_sum = is_sum & ~is_category
    is_named[-1] = is_named[-1] and not is_category[-1]
    is_data[-1] = False
    if is_data.any():
        data = values * is_data[:, None]
        left = ~is_data
        above = above + np.stack([data, data != 0], axis=1).cumsum(axis=0)
        largest = np.maximum(largest, np.abs(data).max(axis=0))
        is_sum[left] |= _add_up(values[left], above[left], largest, is_named[left], is_word[left])
    return is_sum


def _add_up(values: Matrix, above: Matrix, largest: Matrix, is_named: Flags, is_word: Flags) -> Flags:
    """A suspect may sum all rows above it, all rows of the file, or those as far as the suspect before or after it."""
    # To the named rows, a last one with no name is data like any other.
    whole = above[-1:] + np.stack([values[-1], values[-1] != 0]) * ~is_named[-1]
    ends = np.concatenate([0 * whole, above[:-1], whole, whole])
    spans = np.stack([above, np.broadcast_to(whole, above.shape), above - ends[:-2], ends[2:] - above])
    spans[:, -1] = spans[:, -1] if is_named[-1] else above[-1]
    # For each suspect and column, the most rows that add up to it.
    is_equal = np.isclose(spans[:, :, 0], values, rtol=_TOLERANCE, atol=0) & (values != 0)
    summands = (spans[:, :, 1] * is_equal).max(axis=0)
    telling = summands * (np.abs(values) > largest)
    long_columns = (telling >= _FEWEST_ROWS[1]).sum(axis=1)
    mostly = 2 * (summands > 1).sum(axis=1) >= np.count_nonzero(values, axis=1).clip(min=1)
    is_clear = ((summands > 1) & ((np.abs(values) >= _SMALL) | (values % 1 != 0))).any(axis=1)
    if (mostly & is_named).sum() < _FEWEST_ROWS[2]:
        # In one column, 1 and 2 often stand above a 3. And a title such as Total Recall says less than the word alone.
        mostly &= is_clear | ((summands > 1).sum(axis=1) > 1)
        mostly &= is_word | (summands > 2).any(axis=1) | ((summands > 1) | (values == 0)).all(axis=1)
    is_enough = np.any([(telling >= rows).sum(axis=1) >= columns for columns, rows in _FEWEST_ROWS.items()], axis=0)
    is_sure = np.where(is_named, mostly | (long_columns > 0), is_enough & (mostly | (long_columns > 1)))
    is_sure[-1] |= is_named[-1] and is_word[-1] and is_clear[-1]
    # If most named rows add up, so does the sum of a single row.
    if 2 * is_sure[is_named].sum() >= is_named.sum():
        return np.asarray(is_sure | (is_named & summands.any(axis=1)))
    return np.asarray(is_sure & (~is_named | (long_columns > 0)))


def _marking_the_last(blocks: Iterable[Rows]) -> Iterator[tuple[Rows, bool]]:
    """Each block, and whether it is the last that has rows."""
    waiting: list[Rows] = []
    for rows in blocks:
        if len(rows):
            yield from ((each, False) for each in waiting)
            waiting = []
        waiting.append(rows)
    yield from ((each, len(each) > 0) for each in waiting)


def _names(rows: Rows, known: Container[str]) -> dict[int, str]:
    """The rows that have a word such as Total, with that word. One that many rows have is a category."""
    found: dict[int, str] = {}
    for text in map(typed_by_hand, rows.table.columns[:_MOST_COLUMNS]):
        # Looking at the bytes spares a column of numbers the search.
        if text and np.frombuffer(text.buffers()[2] or b"", np.uint8).max(initial=0) >= ord("A"):
            distinct = text.unique()
            if len(words := distinct.filter(matches(distinct, _NAME))):
                places = np.flatnonzero(pc.is_in(text, words))
                found |= zip(places.tolist(), map(str.strip, text.take(places).to_pylist()), strict=True)
    found = {at: word for at, word in found.items() if word not in known}
    counts = Counter(found.values())
    return {at: word for at, word in found.items() if counts[word] <= max(_CATEGORY_SHARE * len(rows), 2)}


def _columns_to_compare(rows: Rows, inputs: Collection[str], known: Container[str]) -> Collection[str]:
    """Give the inputs, or all columns if a named row leaves its inputs empty, as one that sums only the target does."""
    names = _names(rows, known)
    columns = [as_written(rows.table[name]).take(list(names)) for name in rows.table.column_names if name in inputs]
    for word, *values in zip(names.values(), *(column.to_pylist() for column in columns), strict=True):
        texts = {"" if value is None else str(value).strip() for value in values}
        if texts - {word} == {""}:
            return list(rows.table.column_names)
    return inputs


def _stands_out(near: list[Rows], used: Collection[str], read: ReadConfig) -> bool:
    sizes = np.abs(np.concatenate([_numbers(rows, used, read) for rows in near]))
    return bool((sizes[-1] > sizes[:-1].max(axis=0, initial=0) * (1 if len(sizes) < _NEAR_ROWS else _FAR)).any())


def _numbers(rows: Rows, used: Collection[str], read: ReadConfig) -> Matrix:
    """Zero stands for all that is no finite number."""
    names = [name for name in rows.table.column_names if name in used][-_MOST_COLUMNS:]
    matrix = np.zeros((len(rows), len(names)))
    for at, name in enumerate(names):
        kind = as_written(rows.table[name]).type
        is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
        if is_number or is_text(kind):
            matrix[:, at] = _amounts(read_cells(rows, name, read))
    return np.where(np.abs(matrix) < 1e100, matrix, 0)


def _amounts(cells: Cells) -> Floats:
    """Give the numbers, and those before a unit in words too, since the column's unit is not settled yet."""
    amounts = cells.likely_numbers.copy()
    if cells.is_word.any():
        amounts[cells.is_word] = parse_numbers(without_suffix(cells.words)).by_either
    return amounts
