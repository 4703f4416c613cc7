"""Rows of sums, as a spreadsheet has under its table or under each part of it. They are no rows of data."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardfit.configs.reading import ReadConfig
from shardfit.core.errors import InputError
from shardfit.data.values.cells import Cells, Matrix, read_cells
from shardfit.data.values.number_forms import Flags, Floats, matches, parse_numbers
from shardfit.data.values.rows import Rows, as_written, counted, is_text, text_values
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
_MOST_COLUMNS = 64
_LARGEST_NUMBER = 1e100
# The last row is compared with so many rows above it, before the whole file is summed.
_NEAR_ROWS = 200
_TIMES_FAR_ABOVE = 3
# A sheet shows rounded figures, and sums the exact ones.
_TOLERANCE = 2e-3
# A few rows may add up to another by chance, but many do not. Nor do whole numbers under ten say much: 1 + 2 is 3.
_FEW_ROWS = 3
_MANY_ROWS = 20
_SMALL_NUMBER = 10
# A name is a category if this share of the rows has it, or if a lower share of its rows adds up.
_CATEGORY_SHARE = 0.2
_CHANCE_SHARE = 0.25
_RARE_SHARE = 0.02


def without_sums(
    blocks: Callable[[], Iterable[Rows]],
    used: Collection[str],
    read: ReadConfig,
    sums: Sums,
    known: Container[str] = (),
) -> Iterator[Rows]:
    """Yield the blocks with their rows of sums, such as a spreadsheet's Total, left out or only marked.

    If `sums` is "any", rows of sums are left out, even a last one with no such word. If it is "named", as for
    predicting, those with such a word are only marked. A word among a model's `known` categories does not count. The
    blocks are read a second time only if a row has such a word, or the last stands out from those just above it.
    """
    if sums == "none":
        yield from blocks()
        return
    found = None
    near = list[Rows]()
    for rows, is_last in _marking_the_last(blocks()):
        if len(rows):
            near = [*near[-1:], rows.between(max(len(rows) - _NEAR_ROWS, 0), len(rows))]
        may_end_in_sums = is_last and sums == "any"
        if found is None and (_named_rows(rows, known) or (may_end_in_sums and _last_row_stands_out(near, used, read))):
            compared = _columns_to_compare(rows, used, known) if sums == "named" else used
            is_only_block = is_last and len(near) == 1
            scan = _scan([rows] if is_only_block else blocks(), compared, read, known)
            found = _find_sums(scan, sums, rows)
        if found is None:
            yield rows
        else:
            marked = found.marked_in(rows)
            yield marked if sums == "named" else marked.where(marked.is_data)


@dataclass(frozen=True)
class _FoundSums:
    """The positions of a file's rows of sums, and notes for the user by position."""

    positions: tuple[int, ...]
    notes: dict[int, str]

    def marked_in(self, rows: Rows) -> Rows:
        """Return a block with the positions of the sums, and with the notes on its own rows."""
        notes = [note for position, note in sorted(self.notes.items()) if position in rows.positions]
        return replace(rows, sums=self.positions, notes=(*rows.notes, *notes))


@dataclass(frozen=True)
class _Scan:
    """A file's named rows, and the tallies of its other rows, which count as data. See `_tallies`."""

    # For each named row: its position, its name, its numbers, and the tally of the data above it.
    positions: NDArray[np.int64]
    names: NDArray[np.str_]
    values: Matrix
    above: Matrix
    rows: int
    total: Matrix
    # Each column's largest size in the data, apart from the last row.
    largest: Floats
    last_position: int
    # Zeros if the last row is named.
    last_values: Floats

    @property
    def is_bare(self) -> Flags:
        """Whether each name is only a word such as Total, unlike North Total or Total Recall."""
        return np.array([bool(re.fullmatch(_WORD, name)) for name in self.names], bool)

    def with_data(self, is_data: Flags) -> Self:
        """Return the scan with the flagged rows, which have a name such as Total, counted as plain data instead."""
        data = np.where(is_data[:, None], self.values, 0)
        tallies = _tallies(data)
        return replace(
            self,
            positions=self.positions[~is_data],
            names=self.names[~is_data],
            values=self.values[~is_data],
            above=(self.above + tallies.cumsum(axis=0))[~is_data],
            total=self.total + tallies.sum(axis=0),
            largest=np.maximum(self.largest, np.abs(data).max(axis=0, initial=0)),
        )


def _scan(blocks: Iterable[Rows], used: Collection[str], read: ReadConfig, known: Container[str]) -> _Scan:
    """Add up a file's columns, and set apart the rows with a name such as Total, to be compared with those sums."""
    positions = list[int]()
    names = list[str]()
    values = list[Matrix]()
    above = list[Matrix]()
    total = np.zeros((2, 1))
    largest = np.zeros(1)
    count = 0
    for rows, is_last in _marking_the_last(filter(len, blocks)):
        named = _named_rows(rows, known)
        places = sorted(named)
        matrix = _numbers(rows, used, read)
        positions += rows.positions[places].tolist()
        names += [named[place] for place in places]
        values.append(matrix[places])
        matrix[places] = 0
        running = total + _tallies(matrix).cumsum(axis=0)
        above.append(running[places])
        total = running[-1]
        sizes = np.abs(matrix[:-1] if is_last else matrix)
        largest = np.maximum(largest, sizes.max(axis=0, initial=0))
        count += len(rows)
    return _Scan(
        positions=np.array(positions, np.int64),
        names=np.array(names, str),
        values=np.concatenate(values),
        above=np.concatenate(above),
        rows=count,
        total=total,
        largest=largest,
        last_position=int(rows.positions[-1]),
        last_values=matrix[-1],
    )


def _find_sums(scan: _Scan, sums: Sums, block: Rows) -> _FoundSums:
    """Decide which of a file's rows hold the sums of others, and write notes on them for the user.

    A name whose rows seldom add up is a category. A row with a bare name, such as Total alone, that is no sum counts as
    data and gets a note if such rows are rare. If `sums` is "any", it is refused if its numbers are huge, and a last
    row with no name may be a sum too. `block` only gives the file's name and unit, for messages.
    """
    is_sum = _are_sums(scan)
    is_category = _seldom_add_up(scan.names, is_sum)
    is_sum &= ~is_category
    # Rows that turn out to be data, such as Total Loss, count in the sums of the others.
    is_data = is_category | ~(is_sum | scan.is_bare)
    rest = scan.with_data(is_data)
    is_sum[~is_data] |= _are_sums(rest)
    positions = scan.positions[is_sum].tolist()
    if sums == "any" and _ends_in_sums(rest):
        positions.append(scan.last_position)
    notes = {}
    if positions:
        first, *others = positions
        fate = "gets no prediction" if sums == "named" else "is left out"
        notes[first] = f"The {block.unit} {first} holds the sums of other rows, and {fate}."
        if others:
            notes[first] += f" That goes for {counted(len(others), f'more {block.unit}')}."
    kept = np.flatnonzero(scan.is_bare & ~is_sum).tolist()
    if kept and len(kept) <= max(_RARE_SHARE * scan.rows, 1):
        if sums == "any":
            _refuse_huge_rows(scan, kept, block)
        first = int(scan.positions[kept[0]])
        name = str(scan.names[kept[0]])
        notes[first] = f"The {block.unit} {first} has {name!r} but no sum of other rows, so it counts as data."
    return _FoundSums(tuple(positions), notes)


def _are_sums(scan: _Scan) -> Flags:
    """Flag which of the rows with a name such as Total do hold sums.

    A row may sum all rows above it, the whole file, or the part just above or below it. Unless half of these rows add
    up, it takes a sum of many rows to rule out chance. Towards that half, small whole numbers are no evidence, and a
    bare name, such as Total alone, needs fewer summed rows than one like North Total.
    """
    edges = np.concatenate([[np.zeros_like(scan.total)], scan.above, [scan.total]])
    parts = np.diff(edges, axis=0)
    spans = [scan.above, scan.total, parts[:-1], parts[1:]]
    summed = np.max([_rows_summed(scan.values, span) for span in spans], axis=0)
    fewest_rows = np.where(scan.is_bare, 2, _FEW_ROWS)[:, None]
    is_telling = (np.abs(scan.values) >= _SMALL_NUMBER) | (scan.values % 1 != 0)
    is_sum = ((summed >= fewest_rows) & is_telling).any(axis=1)
    # Several subtotals bear each other out, however small their parts are.
    is_subtotal = _mostly_sums(scan.values, summed)
    if is_subtotal.sum() >= _FEW_ROWS:
        is_sum |= is_subtotal
    if 2 * is_sum.sum() >= len(is_sum):
        # The names stand for sums, so a part may even have a single row.
        return np.asarray(summed.any(axis=1))
    return np.asarray(((summed >= _MANY_ROWS) & (np.abs(scan.values) > scan.largest)).any(axis=1))


def _ends_in_sums(scan: _Scan) -> bool:
    """Say whether the last row holds the sums of the data, though it has no name such as Total.

    Only a number that is larger in size than all others in its column counts as a match. Two columns must match the sum
    of a few rows or more. One is enough if it sums many rows, and at least half of the row's numbers are sums.
    """
    values = scan.last_values
    summed = _rows_summed(values, scan.total - _tallies(values))
    above_all = summed[np.abs(values) > scan.largest]
    if (above_all >= _FEW_ROWS).sum() >= 2:
        return True
    return bool((above_all >= _MANY_ROWS).any() and _mostly_sums(values, summed))


def _seldom_add_up(names: NDArray[np.str_], is_sum: Flags) -> Flags:
    """Flag the rows whose name, such as Total Loss, is a category: several rows have it, and few of them are sums."""
    groups = np.unique(names, return_inverse=True)[1]
    counts = np.bincount(groups)[groups]
    hits = np.bincount(groups, is_sum)[groups]
    return np.asarray((counts >= _FEW_ROWS) & (hits < _CHANCE_SHARE * counts))


def _refuse_huge_rows(scan: _Scan, named_rows: list[int], block: Rows) -> None:
    """Refuse a row named like Total that is no sum, but has a number far above those of a well filled column."""
    _, filled = scan.total
    for row in named_rows:
        if ((np.abs(scan.values[row]) > _TIMES_FAR_ABOVE * scan.largest) & (filled >= _MANY_ROWS)).any():
            raise InputError(
                f"{block.origin}, {block.unit} {scan.positions[row]} has {str(scan.names[row])!r} and a number far "
                f"above all others, but it is no sum of them. Remove the {block.unit}, or change that word if it is "
                "data."
            )


def _tallies(values: Matrix) -> Matrix:
    """Stack each row's numbers on flags for those that are filled. Adding rows then gives both sums and counts."""
    return np.stack([values, values != 0], axis=-2)


def _rows_summed(values: Matrix, tallies: Matrix) -> Matrix:
    """Compare each value with a sum in `tallies`: return how many rows that sum has if they are equal, and else 0."""
    sums = tallies[..., 0, :]
    counts = tallies[..., 1, :]
    is_equal = np.isclose(sums, values, rtol=_TOLERANCE, atol=0) & (values != 0)
    return np.where(is_equal, counts, 0)


def _mostly_sums(values: Matrix, summed: Matrix) -> Flags:
    """Flag the rows in which at least half of the numbers are sums of several rows. `summed` is from `_rows_summed`."""
    numbers = np.maximum(np.count_nonzero(values, axis=-1), 1)
    return np.asarray(2 * (summed > 1).sum(axis=-1) >= numbers)


def _marking_the_last(blocks: Iterable[Rows]) -> Iterator[tuple[Rows, bool]]:
    """Yield each block, and whether it is the last that has rows."""
    waiting: list[Rows] = []
    for rows in blocks:
        if len(rows):
            yield from ((each, False) for each in waiting)
            waiting = []
        waiting.append(rows)
    yield from ((each, len(each) > 0) for each in waiting)


def _named_rows(rows: Rows, known: Container[str]) -> dict[int, str]:
    """Find the rows that have a name such as Total, by index. A name that many rows have is a category."""
    found: dict[int, str] = {}
    for text in map(text_values, rows.table.columns[:_MOST_COLUMNS]):
        if not (text and _has_letters(text)):
            continue
        distinct = text.unique()
        names = distinct.filter(matches(distinct, _NAME))
        if len(names):
            places = np.flatnonzero(pc.is_in(text, names))
            found |= zip(places.tolist(), map(str.strip, text.take(places).to_pylist()), strict=True)
    counts = Counter(found.values())
    most = max(_CATEGORY_SHARE * len(rows), 2)
    return {at: name for at, name in found.items() if name not in known and counts[name] <= most}


def _has_letters(text: pa.Array) -> bool:
    """Say from its bytes whether a column may have letters, which spares a column of numbers the search."""
    content = np.frombuffer(text.buffers()[2] or b"", np.uint8)
    return bool(content.max(initial=0) >= ord("A"))


def _columns_to_compare(rows: Rows, inputs: Collection[str], known: Container[str]) -> Collection[str]:
    """List the columns in which to look for sums: the model's inputs, or else all columns.

    All are needed if a row with a name such as Total has empty inputs, as one that sums only the target has.
    """
    names = _named_rows(rows, known)
    columns = [as_written(rows.table[name]).take(list(names)) for name in rows.table.column_names if name in inputs]
    for word, *values in zip(names.values(), *(column.to_pylist() for column in columns), strict=True):
        texts = {"" if value is None else str(value).strip() for value in values}
        if texts - {word} == {""}:
            return list(rows.table.column_names)
    return inputs


def _last_row_stands_out(near: list[Rows], used: Collection[str], read: ReadConfig) -> bool:
    """Say whether the last of these rows has a number so large that the row may hold sums.

    It must exceed all others in its column in size, and by a factor if there are _NEAR_ROWS rows or more.
    """
    sizes = np.abs(np.concatenate([_numbers(rows, used, read) for rows in near]))
    largest = sizes[:-1].max(axis=0, initial=0)
    if len(sizes) >= _NEAR_ROWS:
        largest *= _TIMES_FAR_ABOVE
    return bool((sizes[-1] > largest).any())


def _numbers(rows: Rows, used: Collection[str], read: ReadConfig) -> Matrix:
    """Return the used columns as a matrix, with 0 for all that is no finite number."""
    names = [name for name in rows.table.column_names if name in used][-_MOST_COLUMNS:]
    matrix = np.zeros((len(rows), len(names)))
    for at, name in enumerate(names):
        kind = as_written(rows.table[name]).type
        is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
        if is_number or is_text(kind):
            matrix[:, at] = _amounts(read_cells(rows, name, read))
    return np.where(np.abs(matrix) < _LARGEST_NUMBER, matrix, 0)


def _amounts(cells: Cells) -> Floats:
    """Return a column's numbers, including those before a unit in words, since its unit is not settled yet."""
    amounts = cells.likely_numbers.copy()
    if cells.is_word.any():
        amounts[cells.is_word] = parse_numbers(without_suffix(cells.words)).by_either
    return amounts
