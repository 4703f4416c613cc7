"""Numbers with a unit in words are numbers, and lengths of time in words or with points are seconds."""

from datetime import timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, strategies as st
from samples import from_text, predicted, untrained

from shardfit import InputError
from shardfit.configs.reading import ReadConfig
from shardfit.data.columns.column_counts import survey
from shardfit.data.columns.type_inference import ColumnSummary
from shardfit.data.formats.frames import FrameTable
from shardfit.data.values.durations import parse_durations

AMOUNTS = np.random.default_rng(0).uniform(40, 4000, 150).round(1)


def prepared_with(folder, values, label=None):
    frame = pd.DataFrame({"x": values, "label": np.arange(len(values)) % 5 if label is None else label})
    return from_text(folder, frame.to_csv(index=False, sep=";"), type="regression", dev_fraction=0)


def features_of(folder, values):
    return prepared_with(folder, values).index().task.features


@pytest.mark.parametrize(
    "form",
    [
        "{} kg",
        "{}CC",
        "{:,} sq. ft.",
        "{} km/h",
        "-{} °C",
        "{} m²",
        "{} m",
        "${}M",
        "{} €/kg",
        '{}"',
        "{} лв",
        "INR {}",
    ],
)
def test_a_unit_that_the_numbers_share_leaves_them_numbers(tmp_path, form):
    (column,) = features_of(tmp_path, [*map(form.format, AMOUNTS), "NA", ""]).numbers
    assert abs(column.mean) == pytest.approx(AMOUNTS.mean())


@pytest.mark.parametrize(
    ("values", "mean"),
    [
        (["1.250 kg", "0,5 kg"], 625.25),
        (["1,200 hours", "0.5 hours"], 600.25),
        (["1 lb", "2 lbs", "3LB", "6"], 3),
        (["1.5e+02 mol/l", "05 mol/l", "01.0 mol/l"], 52),
        (["36 months", "60 months"], 48),
    ],
)
def test_the_notation_and_the_spelling_of_a_unit_may_vary(tmp_path, values, mean):
    assert features_of(tmp_path, values).numbers[0].mean == mean


@pytest.mark.parametrize(
    "values",
    [
        ["1st", "2nd", "3rd"],
        ["7", "9", "11", "9A", "12", "14", "x", "y", "z"],
        ["12k", "300", "15k"],
        ["5 mW", "2 MW"],
        ["007A", "012A"],
        ["3D", "5S"],
        ["6m", "2y"],
        ["4G", "5G"] * 40 + ["LTE"],
    ],
)
def test_lookalikes_stay_categories(tmp_path, values):
    assert set(features_of(tmp_path, values * 2).categories[0].levels) == set(values)


def test_a_rare_other_unit_is_refused_and_a_common_one_is_noted(tmp_path):
    kilos = [f"{each} kg" for each in range(1, 100)]
    with pytest.raises(InputError, match="line 101: the column 'x' needs numbers in kg, but '9 lb' is no number in"):
        prepared_with(tmp_path, [*kilos, "9 lb"])
    (note,) = prepared_with(tmp_path, [*kilos, *["9 lb"] * 20] * 2).index().notices
    assert "is read as categories, since only some of its values are numbers in 'kg'" in note


def test_a_common_word_among_numbers_with_a_unit_is_named_as_among_plain_ones(tmp_path):
    with pytest.raises(InputError, match=r"line 22: .* 'unknown' is no number in that unit.* read\.missing"):
        prepared_with(tmp_path, [*(f"{each} kg" for each in range(20)), *["unknown"] * 9])


def test_a_model_keeps_its_units(tmp_path):
    data = prepared_with(tmp_path, [f"{each} kg" for each in AMOUNTS], [f"{2 * each} km" for each in AMOUNTS])
    assert data.index().task.target.mean == pytest.approx(2 * AMOUNTS.mean())
    assert data.index().notices == (
        "The column 'x' is read as numbers in 'kg'. If they are names, list it under categorical.",
    )
    model = untrained(data)
    (expected,) = predicted(model, pd.DataFrame({"x": [72.5]}))
    for value in ("72.5 kg", "72,5KG", "72.5"):
        assert predicted(model, pd.DataFrame({"x": [value]})) == [expected]
        assert model.predict({"x": value}) == {"prediction": expected}
    with pytest.raises(InputError, match="needs numbers in kg, but '160 lb'"):
        model.predict({"x": "160 lb"})


@pytest.mark.parametrize(
    "values", [["1,5 kg", "2 kg", "3 KG", "1.250 kg"], ["10.11.12", "18.00.00", "2 h", "09.30.00"]]
)
def test_the_summaries_of_parts_merge_into_that_of_the_whole(values):
    def summary_of(part):
        summary = ColumnSummary("x")
        (rows,) = FrameTable(pd.DataFrame({"x": part}), ["x"], ReadConfig()).blocks()
        survey(rows, {"x": summary}, ReadConfig())
        return summary

    merged = summary_of(values[:2])
    merged.merge(summary_of(values[2:]))
    assert merged == summary_of(values)


WORDS = [
    ("weeks", "days", "hours", "minutes", "seconds"),
    ("wk", "d", "h", "m", "s"),
    ("Wks", "Day", "hr.", "Mins", "sec"),
]


@given(
    st.lists(st.integers(0, 500), min_size=5, max_size=5).filter(any),
    st.sampled_from(WORDS),
    st.sampled_from(["", " "]),
    st.sampled_from(["", " ", ", ", " and "]),
)
def test_a_duration_in_words_has_the_seconds_of_a_timedelta(counts, words, space, joint):
    text = joint.join(f"{count}{space}{word}" for count, word in zip(counts, words, strict=True) if count)
    expected = timedelta(**dict(zip(WORDS[0], counts, strict=True))).total_seconds()
    assert parse_durations(pa.array([text])).tolist() == [expected]


@pytest.mark.parametrize(
    ("values", "mean"),
    [
        (["1 hr 5 min", "45 min", "1,5 h"], 4000),
        (["90 min", "30 min"], 3600),
        (["1m2.500s", "500 ms"], 31.5),
        (["1 year 6 months", "6 months"], 365.25 * 86_400),
        (["18.00.00", "6.00.30", "12.10.30"], 43_420),
    ],
)
def test_a_column_of_durations_or_dotted_times_is_in_seconds(tmp_path, values, mean):
    features = features_of(tmp_path, values)
    assert (features.readings.durations, features.numbers[0].mean) == (("x",), mean)


def test_points_may_be_in_both_the_date_and_the_time(tmp_path):
    means = {each.name: each.mean for each in features_of(tmp_path, ["13.03.2024 18.30.00", "15.03.24 6.30"]).numbers}
    assert (means["x (day)"], means["x (hour)"]) == (14, 12.5)


def test_what_may_be_dates_throughout_is_dates(tmp_path):
    assert features_of(tmp_path, ["10.11.12", "13.11.12", "21.12.12"]).readings.dates
