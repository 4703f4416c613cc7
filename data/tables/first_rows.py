"""What a file's first rows show of its notation. Later rows that differ are refused, not misread."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from shardfit.data.values.cells import Texts
from shardfit.data.values.dates import Moments
from shardfit.data.values.notation import Evidence, Notation
from shardfit.data.values.number_forms import matches, parse_numbers
from shardfit.data.values.rows import Rows, typed_by_hand
from shardfit.data.values.suffixes import without_suffix


def with_notation(blocks: Iterable[Rows], used: Collection[str]) -> Iterator[Rows]:
    """Only the `used` columns have a say, or all if none is named."""
    notation = None
    for rows in blocks:
        if notation is None and len(rows):
            notation = _notation_of(rows.table, used, rows.notation)
        yield replace(rows, notation=notation) if notation else rows


def _notation_of(table: pa.Table, used: Collection[str], usual: Notation) -> Notation:
    marks = {}
    orders = {}
    dotted = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if (used and name not in used) or (text := typed_by_hand(column)) is None:
            continue
        if not matches(text, r"[.,]\d|^\s*(\w+,? )?\d\d?[-/]\d\d?[-/]").any():
            continue
        texts = Texts(text)
        has_words = np.isnan(texts.numbers.by_either).any()
        figures = parse_numbers(without_suffix(texts.distinct)) if has_words else texts.numbers
        numbers = int((~np.isnan(figures.by_either)).sum())
        # A few words are for missing values, and more make it a column of text.
        if len(texts.distinct) - numbers <= max(numbers, 3):
            marks[name] = Evidence.of(figures.by_mark, texts.counts)
        if has_words:
            moments = Moments(texts.distinct)
            orders[name] = moments.evidence(texts.counts)
            dotted[name] = moments.evidence(texts.counts, dotted=True)
    return replace(usual, marks=marks, orders=orders, dotted=dotted)
