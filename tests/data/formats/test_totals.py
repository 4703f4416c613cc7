"""Rows of sums are left out with a note, and any other row stays."""

import numpy as np
import pandas as pd
import pytest
from samples import chunk_hashes, predicted, prepared, settings_for, shapes, untrained, write

from shardfit import InputError
from shardfit.data.values import rows as rows_module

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
    assert note.endswith("holds the sums of other rows, and is left out.")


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


def with_sums(table, name="Total"):
    return pd.concat([table, pd.DataFrame([table.drop(columns="colour").sum().round(1).to_dict() | {"colour": name}])])


TOTAL = with_sums(TABLE)[-1:]
PLACES = {
    "on top": [TOTAL, TABLE],
    "within": [TABLE[:150], TOTAL, TABLE[150:]],
    "above one row": [TABLE[:299], TOTAL, TABLE[299:]],
    "joined files": [with_sums(TABLE[:100]), with_sums(TABLE[100:103]), with_sums(TABLE[103:])],
    "each part's head": [with_sums(TABLE[:90])[-1:], TABLE[:90], with_sums(TABLE[90:])[-1:], TABLE[90:]],
    "subtotals": [*(with_sums(TABLE[at : at + 23], f"Shop {at} Total") for at in range(0, 300, 23)), TOTAL],
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("name", "block"), [("a.csv", 100), ("a.parquet", 1000)])
def test_named_sums_are_left_out_wherever_they_stand(tmp_path, monkeypatch, place, name, block):
    monkeypatch.setattr(rows_module, "_MOST_ROWS_PER_BLOCK", block)
    data = prepared_with(tmp_path / name, table=pd.concat(PLACES[place]))
    assert chunk_hashes(data) == chunk_hashes(prepared_with(tmp_path / "clean.csv"))
    (note,) = data.index().notices
    assert "is left out" in note


def test_sums_above_a_footnote_are_left_out(tmp_path):
    table = pd.concat([TABLE, TOTAL, pd.DataFrame({"colour": ["Source: survey"]})])
    job = settings_for(str(write(table, tmp_path / "a.xlsx")), "price", type="regression", drop_unlabelled=True)
    assert prepared(job, "tasks.main.dev_fraction=0").rows("train") == len(TABLE)


@pytest.mark.parametrize("share", [0.01, 0.1, 0.5])
def test_a_category_named_total_stays_though_small_numbers_add_up_by_chance(tmp_path, share):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.integers(0, 4, (2000, 2)), columns=["x", "price"])
    table["cover"] = np.where(random.random(2000) < share, "Total", "Part")
    assert prepared_with(tmp_path / "a.csv", table=table).rows("train") == len(table)


def test_a_huge_total_that_adds_nothing_up_is_refused(tmp_path):
    with pytest.raises(InputError, match="line 202 has 'Total' and a number far above all others"):
        prepared_with(tmp_path / "a.csv", table=pd.concat([TABLE[:200], TOTAL, TABLE[200:220]]))


def test_scores_leave_it_out_and_it_gets_no_prediction_if_a_file_names_it(tmp_path):
    model = untrained(prepared_with(tmp_path / "named.csv", SUMS | {"colour": "Total"}))
    prepared_with(tmp_path / "bare.csv", SUMS)
    frame = pd.read_csv(tmp_path / "named.csv")
    assert model.evaluate(tmp_path / "bare.csv") == model.evaluate(frame) == model.evaluate(TABLE)
    inputs = (tmp_path / "named.csv", tmp_path / "bare.csv", frame)
    named, bare, of_frame = (predicted(model, each) for each in inputs)
    assert named == [*bare[:300], None]
    assert len(bare) == len(of_frame) == 301 and None not in bare + of_frame


@pytest.mark.parametrize("parts", [PLACES["on top"], PLACES["each part's head"], [TABLE, TOTAL]])
def test_predictions_line_up_with_a_file_that_has_sums(tmp_path, monkeypatch, parts):
    model, table = untrained(prepared_with(tmp_path / "clean.csv")), pd.concat(parts, ignore_index=True)
    # A last block then holds nothing but the sums.
    monkeypatch.setattr(rows_module, "_MOST_ROWS_PER_BLOCK", 100)
    path, is_sum = write(table, tmp_path / "new.csv"), table.colour.str.endswith("Total")
    expected = model.predict(table[~is_sum]).prediction.reindex(table.index)
    assert predicted(model, path, "colour") == table.colour.tolist()
    np.testing.assert_allclose(np.array(predicted(model, path), float), expected, rtol=1e-6)


def test_large_rows_of_one_category_stay_though_a_few_add_up(tmp_path):
    paid, kinds = np.full(1000, 500), np.full(1000, "Minor", dtype=object)
    paid[30::31], kinds[30::31] = 20_000 + np.arange(32), "Total Loss"
    paid[92] = 30 * 500
    assert prepared_with(tmp_path / "a.csv", table=pd.DataFrame({"kind": kinds, "price": paid})).rows("train") == 1000


@pytest.mark.parametrize("word", ["Total", None])
def test_rows_with_such_a_name_count_in_the_sums(tmp_path, word):
    table = TABLE.assign(colour=TABLE.colour.mask(TABLE.index.isin([5, 90, 200]), "Total Wine"))
    assert prepared_with(tmp_path / "a.csv", SUMS | {"colour": word}, table).rows("train") == len(table)


@pytest.mark.parametrize(
    "rows",
    [
        {"colour": ["red", "red", "Total"], "x": [20, 25, 45], "y": [1, 1, 2], "z": [1, 1, 2]},
        {"colour": ["red", "red", "Sum"], "x": [20, 25, 31], "y": [1, 2, 3], "z": [0, 0, 0]},
        {"colour": ["red", "red", "Total Recall"], "x": [20, 25, 45], "y": [1, 2, 3], "z": [7, 8, 9]},
    ],
    ids=["a known category", "small counts", "a title"],
)
def test_a_row_is_predicted_though_its_neighbours_add_up_to_it(tmp_path, rows):
    table = pd.DataFrame(np.random.default_rng(0).integers(50, size=(60, 4)), columns=["x", "y", "z", "price"])
    model = untrained(prepared_with(tmp_path / "a.csv", table=table.assign(colour=["red", "Total"] * 30)))
    assert None not in predicted(model, write(pd.DataFrame(rows), tmp_path / "new.csv"))


def test_subtotals_of_small_counts_are_left_out(tmp_path):
    parts = [[("a", 1), ("b", 1 + at % 3), (f"Shop {at} Total", 2 + at % 3)] for at in range(12)]
    table = pd.DataFrame([row for part in parts for row in part], columns=["item", "price"])
    assert prepared_with(tmp_path / "a.csv", table=table).rows("train") == 24


@pytest.mark.parametrize("name", ["new.csv", "new.parquet"])
@pytest.mark.parametrize("column", ["price", "paid"])
def test_a_total_of_a_column_that_is_no_input_gets_no_prediction(tmp_path, name, column):
    model, table = untrained(prepared_with(tmp_path / "clean.csv")), TABLE.rename(columns={"price": column})
    total = pd.DataFrame([{"colour": "Total", column: SUMS["price"]}])
    found = predicted(model, write(pd.concat([table, total]), tmp_path / name))
    assert [each is None for each in found] == [False] * len(TABLE) + [True]


def test_a_row_with_inputs_is_predicted_whatever_the_other_columns_add_up_to(tmp_path):
    model = untrained(prepared_with(tmp_path / "clean.csv"))
    last = pd.DataFrame([{"colour": "Total", "width": 1, "mass": 1, "price": SUMS["price"]}])
    assert None not in predicted(model, write(pd.concat([TABLE, last]), tmp_path / "new.csv"))


@pytest.mark.parametrize("word", ["Total", None])
def test_a_sum_of_numbers_with_a_unit_is_left_out(tmp_path, word):
    table = TABLE.assign(mass=[f"{50 + at} kg" for at in range(len(TABLE))])
    last = {"colour": word, "mass": f"{sum(range(50, 50 + len(TABLE)))} kg"}
    assert prepared_with(tmp_path / "a.csv", last, table).rows("train") == len(TABLE)
