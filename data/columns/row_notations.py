"""The notation of rows that each stand alone, found for a whole block at once."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardfit.configs.reading import DateOrder, ReadConfig
from shardfit.data.values.cells import Texts
from shardfit.data.values.dates import DateTexts
from shardfit.data.values.notation import Evidence, Notation, Shown
from shardfit.data.values.number_forms import Flags
from shardfit.data.values.rows import Rows, text_values
from shardfit.learning.inputs.readings import MARKS

_ORDERS: tuple[DateOrder, ...] = ("day_first", "month_first")
_NOTATIONS = {"marks": MARKS, "orders": _ORDERS, "dotted": _ORDERS}


class _Column(NamedTuple):
    """What each row's value shows of one kind of notation, and the notation that training had there."""

    kind: str
    name: str
    known: str | None
    shown: NDArray[np.int8]


def alike_rows(rows: Rows, names: Sequence[str], read: ReadConfig) -> list[tuple[Notation, Flags]]:
    """Group rows that are to be read independently by their notation, and return each notation with its rows' flags.

    A notation is the decimal mark and date order that a row's own values show. It settles values in doubt, such as
    1.234 or 01/02/2024, and notations with one `verdict` settle them alike. Converting a row takes as long as
    converting a thousand, so this stands in for converting each on its own.
    """
    columns = list(_columns_of_text(rows, names))
    # What a row's numbers show matters only if one of them is in doubt.
    has_doubt = np.any([each.shown == Shown.DOUBT for each in columns if each.kind == "marks"], axis=0)
    for column in columns:
        if column.kind == "marks":
            column.shown[~has_doubt] = Shown.NOTHING
    # To a row's other values, it is all the same which of the columns that training wrote alike shows something.
    tallies = defaultdict[Hashable, NDArray[np.int32]](lambda: np.zeros((len(rows), len(Shown)), np.int32))
    for column in columns:
        tallies[column.kind, column.known][np.arange(len(rows)), column.shown] += 1
    table = np.hstack([np.zeros((len(rows), 1), np.int32), *tallies.values()])
    _, firsts, owners = np.unique(table, axis=0, return_index=True, return_inverse=True)
    notations: dict[Hashable, Notation] = {}
    members = defaultdict[Hashable, list[int]](list)
    for number, row in enumerate(firsts.tolist()):
        notation = _notation_of(row, columns, rows.notation)
        verdict = notation.verdict(read.dates)
        notations.setdefault(verdict, notation)
        members[verdict].append(number)
    return [(notation, np.isin(owners.ravel(), members[verdict])) for verdict, notation in notations.items()]


def _columns_of_text(rows: Rows, names: Sequence[str]) -> Iterator[_Column]:
    """Yield what each row shows of its decimal mark and its order of dates, for each column that holds text.

    A column gives one entry of the kind "marks". A column of dates also gives "orders" and "dotted", for the order of
    day and month in dates such as 31/01/2024 and 31.01.2024.
    """
    readings = rows.notation.knows
    orders = {column.name: column.order for column in readings.dates}
    for name in names:
        if (text := text_values(rows.table[name])) is None:
            continue
        form = readings.form_of(name)
        texts = Texts(text, form.suffix)
        yield _Column("marks", name, form.decimal, Shown.by(*texts.numbers.by_mark.values())[texts.codes])
        if name in orders:
            dates = DateTexts(texts.distinct)
            slashed = Shown.by(*(dates.clock(order, None) for order in _ORDERS))
            dotted = Shown.by(*(dates.clock(None, order) for order in _ORDERS))
            yield _Column("orders", name, orders[name], slashed[texts.codes])
            yield _Column("dotted", name, None, dotted[texts.codes])


def _notation_of(row: int, columns: Sequence[_Column], usual: Notation) -> Notation:
    """Build the notation that one row shows: `usual`, with that row's evidence of decimal marks and date orders."""
    evidence: dict[str, dict[str, Evidence]] = {kind: {} for kind in _NOTATIONS}
    for column in columns:
        shown = int(column.shown[row])
        if shown == Shown.DOUBT:
            evidence[column.kind][column.name] = Evidence(in_doubt=1)
        elif shown != Shown.NOTHING:
            choice = _NOTATIONS[column.kind][shown - Shown.FIRST]
            evidence[column.kind][column.name] = Evidence(Counter([choice]), distinct=1)
    return replace(usual, marks=evidence["marks"], orders=evidence["orders"], dotted=evidence["dotted"], is_by_row=True)
