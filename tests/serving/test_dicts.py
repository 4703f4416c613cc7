"""Dicts are predicted as frames and files are, and each as if it came alone."""

from datetime import date, datetime
from decimal import Decimal
from random import Random

import numpy as np
import pandas as pd
import pytest
from samples import from_text, predicted, prepared, settings_for, untrained, write

from shardfit import InputError
from shardfit.data.columns.layout import Layout

ROUNDING = 5e-7
TABLE = pd.DataFrame(
    {
        "kg": np.arange(60) / 4,
        "paid": ["yes", "no"] * 30,
        "shop": ["5", "north", "true", "01001", "2.5", ""] * 10,
        "sold": pd.date_range("2024-01-01", periods=60).strftime("%d/%m/%Y"),
        "rate": [f"{each}%" for each in range(60)],
        "wait": pd.to_timedelta(np.arange(60), "min").map(str),
        "note": ["5 apples are true", "true pears 5", "some other fruit"] * 20,
        "label": np.arange(60) % 7,
    }
)
FIRST = TABLE.iloc[1].to_dict()
# The values of a tuple mean the same.
VALUES = {
    "kg": [(5, "5", 5.0, " 5 ", np.int8(5), Decimal(5), "$5"), (2.125, "2.125"), (3.4, "3,4"), (None, "NA", np.nan)],
    "paid": [(True, "Yes", 1, 1.0, np.True_), (False, "no", "0"), (None, "", pd.NA)],
    "shop": [(5, "5", 5.0), (True, "TRUE"), (1001, "01001", 1001.0), (2.5, "2.50"), (None, ""), ("new", 2**70)],
    "sold": [
        ("02/01/2024", date(2024, 1, 2), datetime(2024, 1, 2), 45293),
        ("2024-01-31", "31/01/2024"),
        (None, pd.NaT),
    ],
    "rate": [("12%", 0.12, "0.12")],
    "wait": [("0:10:00", pd.Timedelta(minutes=10), np.timedelta64(10, "m"))],
    "note": [(5, 5.0, "5"), (True, "true"), (None, "")],
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = write(TABLE, tmp_path_factory.mktemp("dicts") / "train.csv")
    return untrained(prepared(settings_for(str(path), type="regression", text=["note"], dev_fraction=0)))


def numbers(predictions):
    return pytest.approx([each["prediction"] for each in predictions], rel=ROUNDING)


def test_dicts_get_what_a_frame_and_a_file_get(model, tmp_path):
    dicts, expected = TABLE.to_dict("records"), predicted(model, write(TABLE, tmp_path / "a.csv"))
    assert len(set(expected)) == len(TABLE)
    assert expected == predicted(model, TABLE) == numbers(model.predict(dicts))
    assert expected[:9] == numbers(map(model.predict, dicts[:9]))
    assert model.predict(dicts[0]).keys() == {"prediction"}
    assert model.predict([]) == []


@pytest.mark.parametrize("column", VALUES)
def test_a_value_is_read_the_same_beside_values_of_any_type(model, column):
    alone = {alike: predicted(model, pd.DataFrame([FIRST | {column: alike[0]}]))[0] for alike in VALUES[column]}
    assert len(set(alone.values())) == len(alone)
    dicts = [FIRST | {column: value} for alike in alone for value in alike]
    expected = [prediction for alike, prediction in alone.items() for _ in alike]
    assert expected == numbers(model.predict(dicts))
    assert expected == numbers(map(model.predict, dicts))
    assert expected[::-1] == numbers(model.predict(dicts[::-1]))


def test_many_dicts_in_another_notation_turn_no_other_round(model):
    own = FIRST | {"kg": "2.125", "sold": "02/01/2024"}
    others = [FIRST | {"kg": f"{each},5"} for each in range(12)]
    assert model.predict([*others, own])[-1] == pytest.approx(model.predict(own), rel=ROUNDING)


NOTATIONS = {
    "kg": ["2.125", "2,125", "0,5", "0.5", "1.234,5", "$5", "€6", "7", 2.125],
    "litres": ["3.512 l", "3,512 l", "2,25 l", "2.25", None],
    "euros": ["1.040", "1,040", "12,5", "12.5", 3],
    "rate": ["12%", "12,5%", "0.12"],
    "sold": ["02/01/2024", "31/01/2024", "01/31/2024", "02.01.2024", "01.31.2024", "2024-01-02"],
    "due": ["03/02/2024", "02/13/2024", "13/02/2024", "02.13.2024"],
}


@pytest.fixture(scope="module")
def numeric_model(tmp_path_factory):
    sizes = np.arange(60) * 50 + 0.5
    table = TABLE[["rate", "sold", "label"]].assign(kg=sizes, litres=[f"{each} l" for each in sizes], due=TABLE.sold)
    table["euros"] = [str(each).replace(".", ",") for each in sizes]
    path = write(table, tmp_path_factory.mktemp("notations") / "train.tsv")
    return untrained(prepared(settings_for(str(path), type="regression", dev_fraction=0)))


def test_dicts_in_any_notations_are_converted_together_as_frames_of_one_row_are(numeric_model, monkeypatch):
    random, accepted, expected = Random(0), [], []
    for _ in range(60):
        row = {name: random.choice(values) for name, values in NOTATIONS.items()}
        try:
            expected += predicted(numeric_model, pd.DataFrame([row]))
            accepted.append(row)
        except InputError:
            with pytest.raises(InputError):
                numeric_model.predict(row)
    assert 15 < len(accepted) < 60
    blocks, convert = [], Layout.inputs
    monkeypatch.setattr(
        Layout, "inputs", lambda self, rows, *rest: blocks.append(len(rows)) or convert(self, rows, *rest)
    )
    assert expected * 20 == numbers(numeric_model.predict(accepted * 20))
    assert blocks == [20 * len(accepted)] * 2


def test_keys_match_as_the_names_of_a_header_do(model):
    without = {key: value for key, value in FIRST.items() if key != "kg"}
    dicts = [without | {" KG": 3, "other": [{}]}, without, without | {"kg": 3}, without | {"kg": None}]
    first, second, *rest = model.predict(dicts)
    assert first != second
    assert [each["prediction"] for each in rest] == numbers([first, second])


@pytest.mark.parametrize(
    ("bad", "column"),
    [
        (FIRST | {"kg": "heavy"}, "kg"),
        (FIRST | {"kg": [1]}, "kg"),
        (FIRST | {"kg": "12%"}, "kg"),
        (FIRST | {"kg ": 99}, "kg"),
        (FIRST | {"paid": "maybe"}, "paid"),
        (FIRST | {"sold": "31/31/2024"}, "sold"),
        (FIRST | {"rate": 12}, "rate"),
        (FIRST | {"wait": 0.0069444}, "wait"),
        (FIRST | {"shop": "\ud800"}, "shop"),
        (FIRST | {"note": "a" * 1_000_001}, "note"),
        ({key.replace("shop", "shops"): value for key, value in FIRST.items()}, "shop"),
        ({}, "kg"),
        ("a row", None),
    ],
)
def test_the_error_has_the_first_bad_row_and_its_column(model, bad, column):
    with pytest.raises(InputError, match="row 3") as raised:
        model.predict([FIRST, FIRST | {"kg": "3,4"}, FIRST, bad, FIRST | {"paid": "never"}])
    assert (raised.value.row, raised.value.column) == (3, column)


def test_a_value_that_was_met_before_is_still_noted(model, caplog):
    for _ in range(2):
        model.predict(FIRST | {"shop": "unheard of", "paid": "inf"})
    assert caplog.text.count("'shop' that training never saw") == caplog.text.count("infinite value of 'paid'") == 2


def test_texts(tmp_path):
    model = untrained(from_text(tmp_path, "text,label\n" + "good film,a\nbad film,b\n" * 9, type="text", text="text"))
    dicts = [{"text": "good"}, {"text": 5}, {"text": None}]
    expected = model.predict(pd.DataFrame(dicts)).drop(columns="text").to_dict("records")
    assert model.predict(dicts) == expected


def test_sentences(tmp_path):
    content = "a X\n5 Y\nc X\n\n" * 9
    model = untrained(from_text(tmp_path, content, "train.conll", type="tagging", target=None, dev_fraction=0))
    (expected,) = predicted(model, pd.DataFrame({"tokens": ["a 5 c"]}))
    dicts = [{"tokens": "a 5 c"}, {"tokens": ["a", 5, "c"]}]
    assert model.predict(dicts) == [{"prediction": list(expected)}] * 2
    for bad in ([], None, ["a"] * 10_001):
        with pytest.raises(InputError) as raised:
            model.predict([*dicts, {"tokens": bad}])
        assert (raised.value.row, raised.value.column) == (2, "tokens")
