"""What a file's first rows show of its notation. Later rows that differ are refused, not misread."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from shardfit.data.values.cells import Texts
from shardfit.data.values.dates import DateTexts
from shardfit.data.values.notation import Evidence, Notation
from shardfit.data.values.number_forms import matches, parse_numbers
from shardfit.data.values.rows import Rows, text_values
from shardfit.data.values.suffixes import without_suffix

_MAY_SHOW_A_NOTATION = r"[.,]\d|^\s*(\w+,? )?\d\d?[-/]\d\d?[-/]"
_FEW_WORDS = 3


def with_notation(blocks: Iterable[Rows], used: Collection[str]) -> Iterator[Rows]:
    """Give all blocks the notation (decimal marks and order of dates) that the first block shows.

    Only the `used` columns are looked at, or all if none is named.
    """
    notation = None
    for rows in blocks:
        if notation is None and len(rows):
            notation = _notation_of(rows.table, used, rows.notation)
        yield replace(rows, notation=notation) if notation else rows


def _notation_of(table: pa.Table, used: Collection[str], usual: Notation) -> Notation:
    """Add to a notation what each column shows of its decimal mark and of its order of day and month.

    The order in dates with dots, such as 01.02.2024, is also counted apart. If `used` names any columns, only those
    count.
    """
    marks = {}
    orders = {}
    dotted = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if used and name not in used:
            continue
        text = text_values(column)
        if text is None or not matches(text, _MAY_SHOW_A_NOTATION).any():
            continue
        texts = Texts(text)
        has_words = np.isnan(texts.numbers.by_either).any()
        figures = parse_numbers(without_suffix(texts.distinct)) if has_words else texts.numbers
        numbers = int((~np.isnan(figures.by_either)).sum())
        # A few words are for missing values, and more make it a column of text.
        if len(texts.distinct) - numbers <= max(numbers, _FEW_WORDS):
            marks[name] = Evidence.of(figures.by_mark, texts.counts)
        if has_words:
            dates = DateTexts(texts.distinct)
            orders[name] = dates.evidence(texts.counts)
            dotted[name] = dates.evidence(texts.counts, dotted=True)
    return replace(usual, marks=marks, orders=orders, dotted=dotted)
