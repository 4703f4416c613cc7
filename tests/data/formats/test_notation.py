"""Numbers, dates and truth values mean what they were written to mean, or the doubt is named."""

from datetime import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, strategies as st
from onnx_caller import Exported
from samples import from_text, settings_for, write
from saved_forms import TABLE

import shardfit
from shardfit import InputError
from shardfit.data.values import rows as blocks
from shardfit.data.values.dates import DateTexts
from shardfit.learning.inputs.readings import DateColumn


def with_column(values, delimiter=";"):
    rows = [delimiter.join([str(value), "ab"[at % 2]]) for at, value in enumerate(values)]
    return "\n".join([f"x{delimiter}label", *rows])


def features(folder, content, **read):
    return from_text(folder, content, dev_fraction=0, read=read).index().task.features


@pytest.mark.parametrize(
    ("values", "read", "mean"),
    [
        (["1.234", "0.5"], {}, 0.867),
        (["1.234", "0,5"], {}, 617.25),
        (["1,234", "0.5"], {}, 617.25),
        (["1.234", "1.234.000"], {}, 617_617),
        (["1'234", "\N{MINUS SIGN}2"], {}, 616),
        (["1,5E+03", "NA", "2"], {}, 751),
        (["1,234", "2"], {"decimal": ","}, 1.617),
        (["1,234", "2"], {"decimal": "."}, 618),
        (["1.234", "2"], {"decimal": ","}, 618),
    ],
)
def test_a_column_shows_its_decimal_mark(tmp_path, values, read, mean):
    assert features(tmp_path, with_column(values), **read).numbers[0].mean == pytest.approx(mean)


@pytest.mark.parametrize(
    ("values", "read"),
    [(["2", "1,234"], {}), (["2", "1.234"], {}), (["0.5", "0,5"], {}), (["0,5", "0.5"], {"decimal": ","})],
)
def test_a_decimal_mark_in_doubt_is_named(tmp_path, values, read):
    with pytest.raises(InputError, match=r"line 3: the column 'x' .* Set read\.decimal"):
        features(tmp_path, with_column(values), **read)


@pytest.mark.parametrize(
    ("written", "number"),
    [
        *[(each, -3.5) for each in ("(3.5)", "3.5-", "($3.5)", "$ (3.5)", "-$3.5", "$-3.5", "-3,5 €", "(3,5) €")],
        *[(each, 1234.5) for each in ("$1,234.50", "1.234,50\xa0€", "R$ 1.234,5", "CHF 1'234.5", "１２３４．５")],  # noqa: RUF001
        *[(each, -1234.5) for each in ("－１２３４．５", "（１，２３４．５）", "－１２３４５０％")],  # noqa: RUF001
        ("₹1,23,456", 123_456),
        *[(each, 0) for each in (" $ -   ", "-   €")],
        ("12.3%", 0.123),
        ("(7 %)", -0.07),
    ],
)
def test_an_amount_is_a_number(tmp_path, written, number):
    assert features(tmp_path, with_column([written, "#DIV/0!", "0"])).numbers[0].mean == number / 2


@pytest.mark.parametrize(("other", "fault"), [("€3", "is in €"), ("3%", "is in %")])
def test_a_column_has_one_unit(tmp_path, other, fault):
    with pytest.raises(InputError, match=rf"line 4: the column 'x' needs numbers in \$, but '{other}' {fault}"):
        features(tmp_path, with_column(["$1", "$2", other]))


def test_a_bare_number_among_percentages_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"line 3: .* '12' is without that sign"):
        features(tmp_path, with_column(["11%", "12", "13%"]))


@pytest.mark.parametrize(
    ("values", "are_codes"),
    [(["05", *range(100)], False), (["05", *range(10, 99)], False), (["01001", *range(20_000, 20_100)], True)],
)
def test_one_padded_value_makes_codes_only_if_it_fills_a_fixed_width(tmp_path, values, are_codes):
    assert bool(features(tmp_path, with_column(values * 2)).categories) == are_codes


def test_rows_that_belie_the_first_ones_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "_MOST_ROWS_PER_BLOCK", 4)
    with pytest.raises(InputError, match=r"line 2: .*'1.200'.* Set read\.decimal"):
        features(tmp_path, with_column([f"1.{200 + n}" for n in range(80)] + ["2,5"], "|"))
    with pytest.raises(InputError, match=r"line 10: .*'01/13/2024' is in another order"):
        features(tmp_path, with_column(["13/01/2024"] * 8 + ["01/13/2024"]))


def test_stray_words_are_reported_with_their_rows(tmp_path):
    values = [{20: "see note", 50: "tbd", 90: "tbd"}.get(line, line / 2) for line in range(2, 200)]
    with pytest.raises(InputError, match=r"line 20: .*'see note'.* 'tbd' in line 50, 'tbd' in line 90.*read.missing"):
        features(tmp_path, with_column(values))
    assert len(features(tmp_path, with_column(values), missing=["tbd", "see note"]).numbers) == 1


def test_an_infinite_target_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"line 3: the column 'label' .*'inf' is infinite"):
        from_text(tmp_path, "x,label\n1,2\n2,inf\n", type="regression")


FORMATS = ["%Y-%m-%d %H:%M:%S", "%Y/%m/%dT%H:%M:%S.%f+02:00", "%d.%m.%Y %H:%M:%S", "%a, %d %b %Y %I:%M:%S %p GMT"]


@given(st.datetimes(datetime(1000, 1, 1)), st.sampled_from(FORMATS))
def test_a_dates_parts_are_those_of_the_calendar(moment, form):
    parts = DateColumn(name="x").split(DateTexts(pa.array([moment.strftime(form)])).clock(None, "day_first"))
    hour = moment.hour + moment.minute / 60 + moment.second / 3600
    days = (moment - datetime(1970, 1, 1)).days + hour / 24
    expected = [days, moment.month, moment.day, moment.weekday(), hour]
    assert np.concatenate(list(parts.values())).tolist() == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("day", ["31JAN2024", "31/Jan/2024", "Jan-31-2024", "2024-Jan-31", "2024年1月31日", "20240131"])
def test_a_day_is_the_same_in_the_forms_that_programs_write(tmp_path, day):
    assert features(tmp_path, with_column([day, "2024-02-02"])).numbers[0].mean == 19_754


def test_dates_that_read_both_ways_need_a_setting(tmp_path):
    content = with_column(["01/01/2024", "01/03/2024"])
    with pytest.raises(InputError, match=r"line 3: .*'01/03/2024'.* Set read\.dates"):
        features(tmp_path, content)
    assert features(tmp_path, content, dates="day_first").numbers[1].mean == 2
    assert features(tmp_path, content, dates="month_first").numbers[1].mean == 1


@pytest.mark.parametrize("value", ["2024-02-30", "soon", "2024"])
def test_what_is_no_date_is_reported_with_its_row(tmp_path, value):
    with pytest.raises(InputError, match=f"line 62: the column 'x' needs dates, but '{value}' is no date"):
        features(tmp_path, with_column([*pd.date_range("2024", periods=60).date, value, "NA", ""]))


@pytest.mark.parametrize("values", [["N", "F"], ["M", "F"], ["yes", "no", "maybe"], ["1.2.10", "1.3.11"], ["NO", "SE"]])
def test_lookalikes_stay_categories(tmp_path, values):
    assert set(features(tmp_path, with_column(values * 4)).categories[0].levels) == set(values)


def test_a_model_learns_weekends_and_remembers_the_order_of_its_dates(tmp_path, train):
    days = pd.date_range("2019-01-01", periods=2_000)
    frame = pd.DataFrame(
        {"x": days.strftime("%d/%m/%Y"), "label": np.where(days.day_of_week > 4, "weekend", "weekday")}
    )
    settings = settings_for(str(write(frame, tmp_path / "a.csv")))
    model = shardfit.load(train(settings, "training.max_epochs=4", "training.optimizer.lr=0.02").model)
    # A Saturday and a Monday, which with the month first are a Tuesday and a Saturday.
    assert model.predict(pd.DataFrame({"x": ["01/05/2021", "03/04/2023"]})).prediction.tolist() == [
        "weekend",
        "weekday",
    ]
    assert model.evaluate(frame.assign(x=days))["accuracy"] > 0.99


def test_an_export_describes_its_dates_durations_and_booleans(tmp_path, train):
    table = TABLE.assign(seen=TABLE.sold.dt.tz_localize("Asia/Tokyo"), wait=pd.to_timedelta(TABLE.width, "h"))
    model = shardfit.load(train(settings_for(str(write(table, tmp_path / "a.csv")))).model)
    shardfit.export_onnx(model, tmp_path / "a.onnx")
    expected = model.predict(table)[["probability_no", "probability_yes"]]
    in_utc = table.assign(seen=table.seen.dt.tz_convert("UTC"))
    np.testing.assert_allclose(Exported(tmp_path / "a.onnx").on_table(in_utc), expected, atol=1e-4)
    with pytest.raises(InputError, match="position 0: the column 'paid' needs true or false, but 'later' is neither"):
        model.predict(table.assign(paid="later"))
