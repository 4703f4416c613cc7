"""A last row of sums is left out with a note, and any other last row stays."""

import numpy as np
import pandas as pd
import pytest
from samples import chunk_hashes, predicted, prepared, settings_for, shapes, untrained, write

from shardfit.storage.values import rows as rows_module

TABLE = shapes(300).drop(columns="label")
SUMS = TABLE.drop(columns="colour").sum().round(1).to_dict()


def prepared_with(path, last=None, table=TABLE):
    frame = pd.concat([table, pd.DataFrame([last])]) if last else table
    return prepared(settings_for(str(write(frame, path)), "price", type="regression", dev_fraction=0))


@pytest.mark.parametrize(
    ("name", "last"),
    [
        ("a.csv", SUMS | {"colour": "Total"}),
        ("a.csv", SUMS),
        ("a.csv", {"price": SUMS["price"]}),
        ("a.csv", SUMS | {"width": "Grand total:"}),
        ("a.xlsx", SUMS | {"colour": "All"}),
        ("a.parquet", SUMS | {"width": TABLE.width.mean()}),
    ],
)
@pytest.mark.parametrize("block", [100, 1000])
def test_a_row_of_sums_is_left_out(tmp_path, monkeypatch, name, last, block):
    monkeypatch.setattr(rows_module, "_MOST_ROWS_PER_BLOCK", block)
    data = prepared_with(tmp_path / name, last)
    assert chunk_hashes(data) == chunk_hashes(prepared_with(tmp_path / "clean.csv"))
    (note,) = data.index().notices
    assert note.endswith("holds the sums of the rows above it, and is left out.")


@pytest.mark.parametrize(
    ("table", "last"),
    [
        (TABLE, {"width": 1e4, "mass": 1e4, "colour": "red", "price": 1e7}),
        (TABLE, {"width": 1, "mass": 1, "colour": "Total", "price": 900}),
        (pd.DataFrame({"x": [1, 2], "price": [2, 4]}), {"x": 3, "price": 6}),
        (pd.DataFrame({"x": np.resize([1, -1], 41), "price": np.resize([1, -1], 41)}), {"x": 1, "price": 1}),
    ],
)
def test_a_row_that_only_looks_like_one_stays(tmp_path, table, last):
    assert prepared_with(tmp_path / "a.csv", last, table).rows("train") == len(table) + 1


@pytest.mark.parametrize("place", [0, 299])
def test_a_named_row_of_sums_that_is_not_last_gets_a_note(tmp_path, place):
    table = pd.concat([TABLE[:place], pd.DataFrame([SUMS | {"colour": "Total"}]), TABLE[place:]])
    (note,) = prepared_with(tmp_path / "a.csv", table=table).index().notices
    assert "'colour' has 'Total' in 1 row" in note


def test_scores_leave_it_out_and_predictions_only_if_a_file_names_it(tmp_path):
    model = untrained(prepared_with(tmp_path / "named.csv", SUMS | {"colour": "Total"}))
    prepared_with(tmp_path / "bare.csv", SUMS)
    frame = pd.read_csv(tmp_path / "named.csv")
    assert model.evaluate(tmp_path / "bare.csv") == model.evaluate(frame) == model.evaluate(TABLE)
    inputs = (tmp_path / "named.csv", tmp_path / "bare.csv", frame)
    assert [len(predicted(model, each)) for each in inputs] == [300, 301, 301]
