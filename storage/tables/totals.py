"""A last row of sums, as a spreadsheet has under its table. It is no row of data."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from typing import Literal

import numpy as np
import pyarrow as pa

from shardfit.configs.reading import ReadConfig
from shardfit.storage.values.cells import Matrix, read_cells
from shardfit.storage.values.number_forms import Floats, matches
from shardfit.storage.values.rows import Rows, typed_by_hand

Sums = Literal["any", "named", "none"]
"""Which last rows of sums to leave out. A named one has a word such as Total."""

SUM_NAME = (
    r"(?i)^\s*((grand |overall |sub-?)?(totals?|sum)|total (général|general|geral)|summe|gesamt(summe|ergebnis)?"
    r"|totale|totaal|somme|suma|итого|合计|合計|总计)\s*:?\s*$"
)
_NEAR_ROWS = 200
_MOST_COLUMNS = 64
# A sheet shows rounded figures, and sums the exact ones.
_TOLERANCE = 2e-3
# By how many columns add up, the rows that it takes to rule chance out.
_FEWEST_ROWS = {1: 20, 2: 3}


def without_sums(
    blocks: Callable[[], Iterable[Rows]], used: Collection[str], read: ReadConfig, sums: Sums
) -> Iterator[Rows]:
    """The blocks are read a second time only if the last row stands out from those just above it."""
    waiting: list[Rows] = []
    near, count = list[Rows](), 0
    for rows in blocks():
        if len(rows):
            yield from waiting
            waiting, count = [], count + len(rows)
            near = [*near[-1:], rows.between(max(len(rows) - _NEAR_ROWS, 0), len(rows))]
        waiting.append(rows)
    if count > 2 and sums != "none":
        last, word = waiting[0], _name_of_last(near)
        names = _filled_with_numbers(near[-1], used, read) if word or sums == "any" else []
        place = f"The {last.unit} {last.positions[-1]}"
        if names and _is_total(near if count == sum(map(len, near)) else blocks, near, names, read, named=bool(word)):
            note = f"{place} holds the sums of the rows above it, and is left out."
            waiting[0] = replace(last.between(0, len(last) - 1), notes=(*last.notes, note))
        elif word:
            note = f"{place} has {word!r} but no sum of the rows above it, so it counts as data."
            waiting[0] = replace(last, notes=(*last.notes, note))
    yield from waiting


def _name_of_last(near: list[Rows]) -> str | None:
    """A word such as Total that the rows above it lack."""
    for name in near[-1].table.column_names[:_MOST_COLUMNS]:
        last = typed_by_hand(near[-1].table[name][-1:])
        if last is not None and matches(last, SUM_NAME)[0]:
            texts = (typed_by_hand(rows.table[name]) for rows in near)
            if sum(matches(text, SUM_NAME).sum() for text in texts if text is not None) == 1:
                return str(last[0].as_py()).strip()
    return None


def _filled_with_numbers(rows: Rows, used: Collection[str], read: ReadConfig) -> list[str]:
    last = rows.between(len(rows) - 1, len(rows))
    names = [name for name in rows.table.column_names if name in used][-_MOST_COLUMNS:]
    plain = [name for name in names if _may_hold_numbers(last.table[name])]
    return [name for name in plain if np.abs(read_cells(last, name, read).likely_numbers[0]) > 0]


def _may_hold_numbers(column: pa.ChunkedArray) -> bool:
    is_number = (
        pa.types.is_integer(column.type) or pa.types.is_floating(column.type) or pa.types.is_decimal(column.type)
    )
    return is_number or typed_by_hand(column) is not None


def _is_total(
    whole: list[Rows] | Callable[[], Iterable[Rows]],
    near: list[Rows],
    names: list[str],
    read: ReadConfig,
    *,
    named: bool,
) -> bool:
    values = np.concatenate([_numbers(rows, names, read) for rows in near])
    last, largest = values[-1], np.abs(values[:-1]).max(axis=0, initial=0)
    stands_out = np.abs(last) > largest * (1 if isinstance(whole, list) else 3)
    if not (named or stands_out.any()):
        return False
    total, filled = -last, np.full(len(names), -1)
    for matrix in [values] if isinstance(whole, list) else (_numbers(rows, names, read) for rows in whole()):
        total, filled = total + matrix.sum(axis=0), filled + np.count_nonzero(matrix, axis=0)
    adds_up = np.isclose(total, last, rtol=_TOLERANCE, atol=0) & (filled > 1)
    if named:
        return bool(adds_up.any())
    telling = adds_up & stands_out
    is_enough = any((telling & (filled >= rows)).sum() >= columns for columns, rows in _FEWEST_ROWS.items())
    return is_enough and bool(2 * adds_up.sum() >= len(names) or (telling & (filled >= _FEWEST_ROWS[1])).sum() > 1)


def _numbers(rows: Rows, names: list[str], read: ReadConfig) -> Matrix:
    columns: list[Floats] = [read_cells(rows, name, read).likely_numbers for name in names]
    return np.nan_to_num(np.column_stack(columns), posinf=0, neginf=0)
