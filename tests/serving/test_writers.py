"""Every output format reads back as it was written, and no cell of a CSV file is a formula."""

import csv
import io
import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given, strategies as st

from shardfit.serving.writers import TableWriter

letters = st.characters(codec="utf-8", exclude_characters="\0\ufeff") | st.sampled_from("\r\n\t,\"' =+-@1\x85\u2028")
cells = st.text(letters, max_size=5)
tables = st.lists(cells.filter(bool), min_size=1, max_size=3, unique=True).flatmap(
    lambda names: st.lists(st.fixed_dictionaries(dict.fromkeys(names, cells)), min_size=1, max_size=5)
)


def written(rows, format_, *, verbatim):
    file, table = io.BytesIO(), pa.Table.from_pylist(rows)
    TableWriter(verbatim=verbatim).to_stream([table[:1], table[1:]], file, format_)
    return io.BytesIO(file.getvalue())


def as_text(file):
    return io.TextIOWrapper(file, encoding="utf-8", newline="")


READERS = {
    "csv": lambda file: list(csv.DictReader(as_text(file))),
    "tsv": lambda file: list(csv.DictReader(as_text(file), delimiter="\t")),
    "jsonl": lambda file: list(map(json.loads, file)),
    "parquet": lambda file: pq.read_table(file).to_pylist(),
}


@pytest.mark.parametrize("format_", READERS)
@given(rows=tables)
@example(rows=[{"a\r": "see below\r=1+2"}, {"a\r": "\r"}, {"a\r": "b\r\n"}, {"a\r": ""}])
def test_every_format_reads_back_as_it_was_written(format_, rows):
    assert READERS[format_](written(rows, format_, verbatim=True)) == rows


@given(rows=tables)
@example(rows=[{"=a": each} for each in ("a\r=1+2", "\r=1+2", "\xa0=1", "-\n1+2", "\v@a")])
def test_the_guard_leaves_no_formula_and_only_adds_an_apostrophe(rows):
    found = pd.read_csv(
        written(rows, "csv", verbatim=False), header=None, dtype=str, na_filter=False, skip_blank_lines=False
    )
    given_cells = [*rows[0], *(row[name] for row in rows for name in rows[0])]
    for before, after in zip(given_cells, found.to_numpy().ravel(), strict=True):
        assert after in (before, f"'{before}")
        start = after.strip()
        is_number = not start[1:].strip("0123456789.,eE+-")
        assert not start.startswith("=") and (is_number or not start.startswith(("+", "-", "@")))
