"""What is held at once follows bytes, and not rows."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from samples import chunk_hashes, from_text, prepared, settings_for, stacked, untrained, write

from shardfit import InputError
from shardfit.configs.reading import ReadConfig
from shardfit.data.formats import parquet_tables
from shardfit.data.formats.readers import open_tables
from shardfit.data.rows import spill
from shardfit.data.tables import table_file
from shardfit.storage.fs.sources import find_sources

LONG = pd.DataFrame({"x": range(300), "terms": ["short"] * 100 + ["terms " * 500] * 200})
WRITERS = {
    "repeated.parquet": lambda path: pq.write_table(pa.table(LONG), path, store_schema=False),
    "plain.parquet": lambda path: pq.write_table(pa.table(LONG), path, use_dictionary=False),
    "a.xlsx": lambda path: write(LONG, path),
    "a.jsonl": lambda path: write(LONG, path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_long_values_make_short_blocks(tmp_path, monkeypatch, name):
    for reader in (parquet_tables, table_file):
        monkeypatch.setattr(reader, "BYTES_PER_BLOCK", 30_000)
    WRITERS[name](tmp_path / name)
    (file,) = open_tables(find_sources([str(tmp_path / name)], "train"), ReadConfig(), wanted=["x"])
    blocks = list(file.blocks())
    assert max(rows.table["terms"].nbytes for rows in blocks) < 60_000
    assert [text.strip() for rows in blocks for text in rows.table["terms"].to_pylist()] == list(LONG.terms.str.strip())
    assert set(np.diff(np.concatenate([rows.positions for rows in blocks]))) == {1}


def test_small_row_groups_make_one_block(tmp_path):
    pq.write_table(pa.table(LONG), tmp_path / "a.parquet", row_group_size=7)
    (file,) = open_tables(find_sources([str(tmp_path / "a.parquet")], "train"), ReadConfig())
    assert [rows.table["x"].to_pylist() for rows in file.blocks()] == [list(range(300))]


def test_many_classes_make_short_blocks(tmp_path):
    frame = pd.DataFrame({"x": np.arange(4000) % 97, "label": [f"k{n % 2000}" for n in range(4000)]})
    path = str(write(frame, tmp_path / "a.csv"))
    data = prepared(settings_for(path, dev=path))
    assert [chunk.rows for chunk in data.chunks("dev")] == [1000] * 4
    assert [len(table) for table in untrained(data).predict_files(path)] == [1000] * 4


def test_long_texts_make_short_blocks_wherever_files_end(tmp_path, monkeypatch):
    monkeypatch.setattr(spill, "_TEXT_BYTES_PER_BLOCK", 1000)
    frame = pd.DataFrame({"text": [f"w{n} " + "word " * 60 for n in range(20)], "label": ["a", "b"] * 10})
    for name, rows in {"whole.csv": frame, "part1.csv": frame[:7], "part2.csv": frame[7:]}.items():
        write(rows, tmp_path / name)
    whole, parts = (
        prepared(settings_for(str(tmp_path / name), type="text", text="text", dev=str(tmp_path / name)))
        for name in ("whole.csv", "part*")
    )
    assert chunk_hashes(whole) == chunk_hashes(parts)
    assert sorted(stacked(whole, "train", "row").tolist()) == list(range(20))
    lengths = [len(table) for table in untrained(whole).predict_files(tmp_path / "whole.csv")]
    assert lengths == [chunk.rows for chunk in whole.chunks("dev")] == [3] * 6 + [2]


def test_a_text_past_the_limit_is_refused(tmp_path):
    with pytest.raises(InputError, match="line 3: the text is longer than the limit of 1,000,000 characters"):
        from_text(tmp_path, f"text,label\nhi,a\n{'word ' * 1_000_000},b\n", type="text", text="text")
