"""A row's prediction depends on that row and the model alone."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, given, settings, strategies as st
from samples import from_text, predicted, prepared, settings_for, untrained, write
from saved_forms import workbook

from shardfit import InputError
from shardfit.data.columns.layout import layout_of
from shardfit.data.formats.frames import FrameTable
from shardfit.learning.inputs.number_matrix import NUMBERS
from shardfit.learning.inputs.readings import Readings
from shardfit.learning.inputs.table_features import CategoryColumn

ROWS = 60
# A matrix kernel rounds a row by its place.
ROUNDING = 5e-7


def spelt(number, decimal, thousands, places):
    return f"{number:,.{places}f}".translate(str.maketrans({",": thousands, ".": decimal}))


def drawn_table(seed, marks, money, date_form):
    """The same rows as plain values and as a person writes them."""
    random, (decimal, thousands) = np.random.default_rng(seed), marks
    plain = pd.DataFrame(
        {
            "kg": random.uniform(0.2, 3, ROWS).round(3),
            "count": random.integers(500, 9000, ROWS),
            "owed": random.normal(0, 2000, ROWS).round(2),
            "rate": random.integers(1, 999, ROWS) / 1000,
            "born": pd.Timestamp("1945-01-01") + pd.to_timedelta(random.integers(0, 20_000, ROWS), "D"),
            "wait": pd.to_timedelta(random.integers(1, 200_000, ROWS), "s"),
            "zones": random.choice(["1,2", "2,3", "1,2,3", "all"], ROWS),
            "post": random.choice([1001, 2002, 30003], ROWS),
        }
    )
    written = plain.assign(
        kg=[spelt(each, decimal, "", 3) for each in plain.kg],
        count=[spelt(each, decimal, thousands, 0) for each in plain["count"]],
        owed=[money[int(each < 0)].format(spelt(abs(each), decimal, thousands, 2)) for each in plain.owed],
        rate=[spelt(100 * each, decimal, "", 1) + "%" for each in plain.rate],
        born=plain.born.dt.strftime(date_form),
        wait=plain.wait.map(str),
        post=plain.post.map("{:05}".format),
    )
    return plain, written


@settings(max_examples=10, phases=[Phase.generate])
@given(
    st.integers(0, 1000),
    st.sampled_from([((",", "."), ";"), ((",", "."), "\t"), ((",", " "), ","), ((".", ","), ","), ((".", "'"), ";")]),
    st.sampled_from([("{}", "-{}"), ("${}", "(${})"), ("{} €", "{}- €")]),
    st.sampled_from(["%d/%m/%y", "%m/%d/%Y", "%Y%m%dT%H%M%S", "%d-%b-%y"]),
    st.lists(st.integers(0, ROWS - 1), min_size=2, max_size=6),
    st.sampled_from(["3,4", "0.5", "10/31/2024", "1.234,5"]),
)
def test_a_row_is_predicted_the_same_alone_among_others_and_in_any_format(seed, dialect, money, form, subset, extra):
    (marks, separator), labels = dialect, np.arange(ROWS) % 7
    plain, written = drawn_table(seed, marks, money, form)
    with tempfile.TemporaryDirectory() as scratch:
        folder, content = Path(scratch), written.assign(label=labels).to_csv(index=False, sep=separator)
        data = from_text(folder, content, type="regression", dev_fraction=0)
        means = {column.name: column.mean for column in data.index().task.features.numbers}
        assert [means[name] for name in ("kg", "count", "owed", "rate", "wait", "born (days)")] == pytest.approx(
            [
                *plain[["kg", "count", "owed", "rate"]].mean(),
                plain.wait.dt.total_seconds().mean(),
                (plain.born - pd.Timestamp(0)).dt.days.mean(),
            ]
        )
        model = untrained(data)
        expected = np.array(predicted(model, plain))
        assert len(set(expected)) == ROWS
        for rows in (subset, subset[:1]):
            texts, values = (each.iloc[rows].assign(extra=extra) for each in (written, plain))
            texts.to_csv(folder / "own.csv", index=False, sep=separator)
            files = [write(texts, folder / f"texts.{each}") for each in ("parquet", "xlsx", "jsonl")]
            files += [write(values, folder / f"values.{each}") for each in ("parquet", "xlsx")]
            values.to_json(folder / "values.jsonl", orient="records", lines=True, date_format="iso")
            for each in (texts, values, folder / "own.csv", folder / "values.jsonl", *files):
                assert predicted(model, each) == pytest.approx(expected[rows], rel=ROUNDING), each
        for other in (written.to_csv(index=False, sep=separator), plain.to_csv(index=False)):
            (folder / "whole.csv").write_text(other)
            assert predicted(model, folder / "whole.csv") == expected.tolist()


def model_of(folder, values, separator=",", **task):
    frame = pd.DataFrame({"x": values, "label": np.arange(len(values)) % 5})
    return untrained(from_text(folder, frame.to_csv(index=False, sep=separator), type="regression", **task))


def on(model, values):
    return predicted(model, pd.DataFrame({"x": values}))


def test_files_of_one_task_share_a_notation(tmp_path):
    (tmp_path / "1.tsv").write_text("x\tlabel\n" + "a\t8.250\nb\t7.000\n" * 50 + "a\t5.000,5\n")
    (tmp_path / "2.tsv").write_text("x\tlabel\nb\t6.500\n")
    target = prepared(settings_for(str(tmp_path / "*.tsv"), type="regression", dev_fraction=0)).index().task.target
    assert target.mean == pytest.approx(np.mean([8250, 7000] * 50 + [5000.5, 6500]))


@pytest.mark.parametrize(
    ("training", "doubtful", "stray", "key"),
    [
        (["2.125", "0.5"], "2.125", "3,4", "decimal"),
        (["2.5", "0.5"], "2.125", "3,4", "decimal"),
        (["25/01/2024", "03/02/2024"], "02/11/2024", "10/31/2024", "dates"),
    ],
)
def test_one_stray_value_turns_no_other_round(tmp_path, training, doubtful, stray, key):
    with pytest.raises(InputError, match=rf"position 0: .*'{doubtful}'.* Set read\.{key}"):
        on(model_of(tmp_path, training * 9), [doubtful] * 20 + [stray])


def test_a_sign_that_grouped_thousands_in_training_does_so_alone(tmp_path):
    model = model_of(tmp_path, ["1,234.56", "12.5"] * 9)
    assert on(model, ["2,500"]) == on(model, [2500])


def test_a_lone_value_is_refused_if_its_separator_goes_with_the_other_mark(tmp_path):
    model = model_of(tmp_path, ["1.234,567", "2,125", "0,5"] * 9, ";")
    (tmp_path / "new.csv").write_text("x,note\n2.125,a\n")
    with pytest.raises(InputError, match=r"line 2: .*'2.125'.* Set read\.decimal"):
        predicted(model, tmp_path / "new.csv")


@pytest.mark.parametrize("third", ["21:02", "1:10:07"])
def test_minutes_and_seconds_are_not_taken_for_hours_and_minutes(tmp_path, third):
    assert not model_of(tmp_path, ["59:30", "1:02:03", third] * 9).network.tasks["main"].features.numbers


def test_a_stray_value_changes_no_other_column(tmp_path):
    model = untrained(from_text(tmp_path, "x,y,label\n1.5,1,1\n3.5,5,2\n", type="regression", dev_fraction=0))
    (tmp_path / "new.tsv").write_text("x\ty\n2.125\t3,4\n")
    assert predicted(model, tmp_path / "new.tsv") == predicted(model, pd.DataFrame({"x": [2.125], "y": [3.4]}))


@pytest.mark.parametrize(
    ("content", "x"),
    [
        ('x,y,z\n"3,512","0,5","2,25"\n', 3.512),
        ("x\ty\tz\n1.040\t0,5\t2,25\n", 1040),
        ("x;y;z\n3.512;0.5;2.25\n", 3.512),
    ],
)
def test_a_lone_row_shows_its_decimal_mark_across_its_columns(tmp_path, content, x):
    model = untrained(
        from_text(tmp_path, "x,y,z,label\n1.5,0.1,1.5,1\n900,0.9,3,2\n", type="regression", dev_fraction=0)
    )
    (tmp_path / "new.csv").write_text(content)
    assert predicted(model, tmp_path / "new.csv") == predicted(model, pd.DataFrame({"x": [x], "y": [0.5], "z": [2.25]}))


@pytest.mark.parametrize(
    ("training", "doubtful", "sound"), [([800, 1100], "1.040", "1,040"), ([2.5, 4], "3,512", "3.512")]
)
def test_a_guessed_mark_is_refused_if_only_the_other_fits_the_training_range(tmp_path, training, doubtful, sound):
    model, path = model_of(tmp_path, training * 9), tmp_path / "new.csv"
    path.write_text(f'x,note\n"{doubtful}",a\n')
    with pytest.raises(InputError, match=rf"line 2: .*'{doubtful}'.* Set read\.decimal"):
        predicted(model, path)
    assert predicted(model, path, read=["decimal=,"]) == on(model, [float(sound.replace(",", ""))])


def test_a_file_that_plainly_has_another_order_of_dates_is_read_by_it(tmp_path):
    days = pd.date_range("2024-01-01", periods=40)
    model = model_of(tmp_path, days.strftime("%d/%m/%Y"))
    assert on(model, days.strftime("%m/%d/%Y")) == on(model, days)


def test_dates_that_show_no_order_follow_the_other_dates_of_their_file(tmp_path):
    days = pd.date_range("2024-02-01", periods=40)
    plain = pd.DataFrame({"sold": days, "due": days + pd.Timedelta(days=13), "label": np.arange(40) % 5})
    content = plain.to_csv(index=False, date_format="%d/%m/%Y")
    model = untrained(from_text(tmp_path, content, type="regression"))
    plain[2:9].to_csv(tmp_path / "week.csv", index=False, date_format="%m/%d/%Y")
    assert predicted(model, tmp_path / "week.csv") == predicted(model, plain[2:9])
    plain[2:3].to_csv(tmp_path / "one.csv", index=False, date_format="%m/%d/%Y")
    with pytest.raises(InputError, match=r"'02/03/2024'.* Set read\.dates"):
        predicted(model, tmp_path / "one.csv")


def test_a_stored_number_has_no_notation_among_text_that_has(tmp_path):
    model = model_of(tmp_path, ["1.234,5", "8.250", "0,5"] * 9, ";")
    (tmp_path / "a.xlsx").write_bytes(workbook(("A", [["x"], [2.125], ["8.250"], [None], ["#DIV/0!"], ["0,5"]])))
    expected = on(model, [2.125, 8250, np.nan, np.nan, 0.5])
    assert predicted(model, tmp_path / "a.xlsx") == on(model, [2.125, "8.250", None, "#REF!", "0,5"]) == expected
    assert predicted(model, tmp_path / "a.xlsx", "x") == ["2.125", "8.250", "", "#DIV/0!", "0,5"]


def test_a_percentage_is_refused_by_a_model_that_learnt_bare_numbers(tmp_path):
    model = model_of(tmp_path, range(10, 40))
    assert on(model, ["$12"]) == on(model, [12])
    with pytest.raises(InputError, match="'12%' is in %"):
        on(model, ["12%"])


def test_a_model_that_learnt_percentages_takes_fractions_and_refuses_bare_points(tmp_path):
    model = model_of(tmp_path, [f"{each}%" for each in range(10, 40)])
    assert on(model, ["12%", "250%"])[0] == on(model, [0.12, 1])[0]
    with pytest.raises(InputError, match=r"position 1: .* '12' is without that sign"):
        on(model, [0.12, 12])


@pytest.mark.parametrize("name", ["1.csv", "1.xlsx"])
def test_a_file_of_bare_points_is_refused_beside_percentages_of_any_size(tmp_path, name):
    points = np.arange(-20, 150)
    if name == "1.csv":
        write(pd.DataFrame({"x": [f"{each}%" for each in points], "label": points % 2}), tmp_path / name)
    else:
        with pd.ExcelWriter(tmp_path / name, engine="openpyxl") as book:
            pd.DataFrame({"x": points / 100, "label": points % 2}).to_excel(book, index=False)
            for cell in book.sheets["Sheet1"]["A"]:
                cell.number_format = "0%"
    job = settings_for(str(tmp_path / "[12].*"))
    write(pd.DataFrame({"x": [0.05, 1.6], "label": [0, 1]}), tmp_path / "2.parquet")
    assert prepared(job).index().task.features.numbers[0].mean < 1
    write(pd.DataFrame({"x": [5, 89], "label": [0, 1]}), tmp_path / "2.parquet")
    with pytest.raises(InputError, match=r"2\.parquet, row 1: .* '5' is without that sign"):
        prepared(job)


def test_a_model_of_small_percentages_refuses_small_bare_points(tmp_path):
    model = model_of(tmp_path, [f"{each / 10}%" for each in range(1, 30)])
    assert on(model, [0.012]) == on(model, ["1.2%"])
    with pytest.raises(InputError, match=r"'1\.2' is without that sign"):
        on(model, [1.2])


@pytest.mark.parametrize("form", ["%y-%m-%d", "%y/%m/%d", "%y.%m.%d"])
def test_a_short_year_in_front_is_not_taken_for_the_day(tmp_path, form):
    days = pd.date_range("2024-01-01", periods=90)
    with pytest.raises(InputError, match=r"'x' has dates such as '24.03.30', .* Set read\.dates to year_first"):
        model_of(tmp_path, days.strftime(form))
    told, plain = model_of(tmp_path, days.strftime(form), read={"dates": "year_first"}), model_of(tmp_path, days)
    assert on(told, days.strftime(form)) == on(told, days) == on(plain, days)
    with pytest.raises(InputError, match=r"'24.01.31' is nearer to those of training if its year is first"):
        on(plain, [days[30].strftime(form)])


@pytest.mark.parametrize("form", ["%d-%m-%y", "%m/%d/%y", "%d.%m.%y"])
def test_a_short_year_at_the_end_needs_no_setting(tmp_path, form):
    days = pd.date_range("2024-01-01", periods=90)
    model, plain = model_of(tmp_path, days.strftime(form)), model_of(tmp_path, days)
    assert on(model, days.strftime(form)) == on(model, days) == on(plain, days.strftime(form))


@pytest.mark.parametrize(
    ("form", "doubtful"), [("%d/%m/%Y", "24-01-31"), ("%d/%m/%Y", "24-01-25"), ("%d-%m-%y", "24-01-31")]
)
def test_a_day_first_model_doubts_a_year_in_front_and_reads_the_next_year(tmp_path, form, doubtful):
    model, later = (
        model_of(tmp_path, pd.date_range("2024", periods=90).strftime(form)),
        pd.date_range("2025", periods=60),
    )
    with pytest.raises(InputError, match=f"'{doubtful}' is nearer to those of training if its year is first"):
        on(model, [doubtful])
    assert on(model, later.strftime("%d-%m-%y")) == on(model, later)
    assert on(model, ["24/01/25"]) == on(model, ["2025-01-24"])


def test_dates_with_points_start_with_the_day_unless_they_show_otherwise(tmp_path):
    days = pd.date_range("2024-01-01", periods=60)
    dotted, slashed = (model_of(tmp_path, days.strftime(form)) for form in ("%m.%d.%Y", "%m/%d/%Y"))
    for model in (dotted, slashed):
        for form in ("%m.%d.%Y", "%d.%m.%Y"):
            assert on(model, days.strftime(form)) == on(dotted, days)
        assert on(model, ["01.13.2024"]) == on(model, ["2024-01-13"])
    assert on(dotted, ["01.02.2024"]) == on(dotted, ["2024-01-02"])
    assert on(slashed, ["01.02.2024"]) == on(dotted, ["2024-02-01"])
    with pytest.raises(InputError, match=r"position 0: .*'01.02.2024'.* Set read\.dates"):
        on(slashed, ["01.02.2024"] * 9 + ["01.13.2024"])
    with pytest.raises(InputError, match=r"line 2: .*'01.02.2024'.* Set read\.dates"):
        model_of(tmp_path, ["01.02.2024", "01.03.2024"] * 9 + ["01.13.2024"])


def test_a_column_of_dates_with_points_that_shows_no_order_follows_the_others(tmp_path):
    days = pd.date_range("2024-01-01", periods=60)
    plain = pd.DataFrame({"sold": days, "month": days.to_period("M").to_timestamp(), "label": range(60)})
    dotted, usual = (
        from_text(tmp_path, plain.to_csv(index=False, date_format=form), type="regression").index().task.features
        for form in ("%m.%d.%Y", None)
    )
    assert dotted.numbers == usual.numbers


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
@pytest.mark.parametrize("zone", [None, "America/New_York"])
def test_counts_from_1970_are_dates_in_a_column_of_dates(tmp_path, unit, zone):
    times = pd.date_range("2024-01-01", periods=40, freq="31h", tz=zone)
    model, counts = model_of(tmp_path, times), times.as_unit(unit).asi8
    assert on(model, counts) == on(model, counts.astype(str)) == on(model, times)


@pytest.mark.parametrize(("year", "count"), [(1968, 40_000_000), (2024, 123_456_789), (2033, 2_024_013_114)])
def test_a_count_is_refused_if_training_settles_no_unit(tmp_path, year, count):
    with pytest.raises(InputError, match=f"'{count}' is in no unit"):
        on(model_of(tmp_path, pd.date_range(str(year), periods=40, freq="20D")), [count])


def test_durations_may_be_text_in_one_file_and_a_sheets_days_in_another(tmp_path):
    frame = pd.DataFrame({"x": pd.to_timedelta(np.arange(1, 61) * 7, "min"), "label": np.arange(60) % 2})
    write(frame[:30], tmp_path / "1.csv")
    write(frame[30:], tmp_path / "2.xlsx")
    job = settings_for(str(tmp_path / "[123].*"), dev_fraction=0)
    assert prepared(job).index().task.features.numbers[0].mean == pytest.approx(frame.x.mean().total_seconds())
    write(frame.assign(x=range(60)), tmp_path / "3.csv")
    with pytest.raises(InputError, match=r"3\.csv, line 2: the column 'x' needs times or durations"):
        prepared(job)


def test_minutes_and_seconds_are_refused_by_a_model_of_three_parts(tmp_path):
    model = model_of(tmp_path, ["0:59:30", "1:02:03", "0:48:10"] * 9)
    assert on(model, ["1:02"]) == on(model, ["1:02:00"])
    with pytest.raises(InputError, match=r"'59:30' is far longer .* '21:02' in position 1"):
        on(model, ["59:30", "21:02"])
    model = model_of(tmp_path, ["08:59:30", "09:02:03"] * 9)
    assert on(model, ["23:00"]) == on(model, ["23:00:00"])


def test_a_long_row_does_not_shift_a_file_with_neither_header_nor_target(tmp_path):
    (tmp_path / "new.csv").write_text("1,a\n2,5,b\n")
    with pytest.raises(InputError, match="line 2 has 3 fields"):
        predicted(model_of(tmp_path, range(20)), tmp_path / "new.csv", read=["columns=[label, x, note]"])


def test_an_empty_row_of_a_sheet_is_noted(tmp_path, caplog):
    write(pd.DataFrame({"x": [1, None, 3], "note": ["a", None, "b"]}), tmp_path / "new.xlsx")
    assert len(predicted(model_of(tmp_path, range(20)), tmp_path / "new.xlsx")) == 2
    assert "1 row held no value at all" in caplog.text


def test_a_model_with_no_stored_notation_reads_as_its_training_did(tmp_path):
    """Models of format 1 have none."""
    path = write(pd.DataFrame({"x": ["1.10", "1.1", "a"] * 9, "n": range(27), "label": range(27)}), tmp_path / "a.csv")
    schema = prepared(settings_for(str(path), type="regression", dev_fraction=0)).index().task
    levels = [CategoryColumn(name="x", levels=["1.1", "1.10", "2.5", "#N/A"])]
    features = schema.features.model_copy(update={"readings": Readings(), "categories": levels})
    layout = layout_of(schema.model_copy(update={"features": features}), schema.settings)
    frame = pd.DataFrame({"x": ["1.10", "1.1", "2,5", "#N/A"], "n": pd.to_timedelta([1, 2, 3, 4], "s").as_unit("ms")})
    (rows,) = FrameTable(frame, ["x", "n"], schema.settings.read).blocks()
    assert layout.inputs(rows).to_pydict() == {
        NUMBERS: [[1000], [2000], [3000], [4000]],
        "x": ["1.10", "1.1", "2.5", "#N/A"],
    }


def test_a_marker_matches_in_float32(tmp_path):
    model = model_of(tmp_path, np.arange(30) / 2, read={"missing": ["-999.9", "99999999"]})
    narrow = np.array([-999.9, 99_999_999], np.float32)
    assert on(model, narrow) == on(model, [float(narrow[0]), 99_999_999]) == on(model, [np.nan] * 2)
    assert on(model, [100_000_000]) != on(model, [np.nan])


@pytest.mark.parametrize(
    ("written", "numbers"),
    [
        (["1.50", "2.00"], [1.5, 2]),
        (["+1", "-1"], [1, -1]),
        ([f"{each:.18e}" for each in (0.1, 0)], [0.1, 0]),
        (["3,17", "2,5"], [3.17, 2.5]),
        (["01001", "02002"], [1001, 2002]),
    ],
)
def test_equal_numbers_are_one_class_or_category_and_keep_their_spelling(tmp_path, written, numbers):
    texts, values = (pd.DataFrame({"x": each * 9, "label": each * 9}) for each in (written, numbers))
    data = from_text(tmp_path, texts.to_csv(index=False, sep=";"), categorical="x", dev_fraction=0)
    model = untrained(data)
    assert set(data.index().task.target.labels) == set(written)
    assert set(predicted(model, values)) <= set(written)
    assert model.evaluate(values) == model.evaluate(texts)


def test_classes_that_are_numbers_in_two_notations_are_joined(tmp_path):
    (tmp_path / "1.csv").write_text("x;label\n1;1,5\n2;2,0\n")
    (tmp_path / "2.csv").write_text("x,label\n3,1.5\n4,2\n")
    assert prepared(settings_for(str(tmp_path / "?.csv"), dev_fraction=0)).index().task.target.labels == ("1.5", "2")


@pytest.mark.parametrize("name", ["2.parquet", "2.xlsx", "2.csv"])
def test_codes_keep_their_zeros_beside_a_file_that_lost_them(tmp_path, name):
    texts, values = (
        pd.DataFrame({"x": each, "label": each}) for each in (["01001", "30003", "999"], [1001, 30003, 999])
    )
    files = [str(write(values, tmp_path / name)), str(write(texts, tmp_path / "1.csv"))]
    data = prepared(settings_for(files, dev_fraction=0))
    task = data.index().task
    assert task.features.categories[0].levels == task.target.labels == ("01001", "30003", "999")
    assert untrained(data).evaluate(texts) == untrained(data).evaluate(values)


def test_short_codes_in_text_differ_by_their_zeros(tmp_path):
    features = model_of(tmp_path, ["1", "01", "02"] * 9, dev_fraction=0).network.tasks["main"].features
    assert features.categories[0].levels == ("01", "02", "1")


@pytest.mark.parametrize("error", ["#NV", "#WERT!", "#¡VALOR!", "#N/B"])
def test_a_spreadsheets_error_is_missing_in_any_language(tmp_path, error):
    model = model_of(tmp_path, [*range(30), error])
    assert on(model, [error, "2"]) == on(model, [None, 2])


def test_a_number_that_could_be_two_codes_is_neither(tmp_path, caplog):
    on(model_of(tmp_path, ["007", "07", "012"] * 9, dev_fraction=0), [7, 12])
    assert "1 row had a value of 'x' that training never saw" in caplog.text


def test_lists_of_classes_are_refused(tmp_path):
    with pytest.raises(InputError, match="'3,17', '1,3,17' each list several classes"):
        from_text(tmp_path, "x\tlabel\n1\t3\n2\t17\n3\t1\n4\t3,17\n5\t1,3,17\n", dev_fraction=0)


INSTANTS = pd.date_range("2024-03-01", periods=40, freq="31h", tz="America/New_York")


@pytest.mark.parametrize("name", ["a.parquet", "a.csv"])
def test_equal_instants_are_equal_in_any_zone(tmp_path, name):
    path = write(pd.DataFrame({"x": INSTANTS, "label": np.arange(40) % 5}), tmp_path / name)
    model = untrained(prepared(settings_for(str(path), type="regression")))
    india = INSTANTS.tz_convert("Asia/Kolkata")
    for other in (INSTANTS.tz_convert("UTC").as_unit("s"), india, india.astype(str), india.strftime("%Y%m%dT%H%M%z")):
        assert on(model, other) == on(model, INSTANTS)
    assert on(model, INSTANTS[-9:].tz_localize(None)) == on(model, INSTANTS[-9:])


def test_a_zone_needs_a_setting_if_training_named_none(tmp_path):
    local = INSTANTS.tz_localize(None)
    with pytest.raises(InputError, match=r"is in a time zone.* Set read\.timezone"):
        on(model_of(tmp_path, local), INSTANTS)
    model = model_of(tmp_path, local, read={"timezone": "America/New_York"})
    assert on(model, INSTANTS.tz_convert("UTC")) == on(model, local)


@pytest.mark.parametrize(("first", "last"), [(1945, 1999), (1930, 2010), (1927, 2026), (2020, 2035), (1995, 2005)])
def test_years_of_two_digits_fall_into_their_century(tmp_path, first, last):
    days = pd.date_range(f"{first}-01-20", f"{last}-12-31", freq="200D")
    for training in (days, days.strftime("%d/%m/%y")):
        model = model_of(tmp_path, training)
        assert on(model, days.strftime("%d/%m/%y")) == on(model, days)


def test_day_numbers_are_dates_in_a_column_of_dates(tmp_path):
    model = model_of(tmp_path, pd.date_range("2024-01-01", periods=40, freq="25h"))
    expected = on(model, ["2024-01-13", "2024-01-13 18:00"])
    assert on(model, [45304, 45304.75]) == on(model, ["20240113", "20240113T180000"]) == expected


def test_durations_and_times_of_day_are_seconds(tmp_path):
    waits = pd.to_timedelta([50_700, 600, 43_200, 1.5], "s")
    model = model_of(tmp_path, [*waits, pd.Timedelta(days=2), pd.Timedelta(-60, "s")], dev_fraction=0)
    assert model.network.tasks["main"].features.numbers[0].mean == pytest.approx((94_501.5 + 172_800 - 60) / 6)
    clocks = ["2:05 PM", "00:10", "12:00 pm", "12:00:01.5 AM"]
    for other in (waits.as_unit("ms"), clocks, [each.isoformat() for each in waits], (pd.Timestamp(0) + waits).time):
        assert on(model, other) == on(model, waits.as_unit("ns"))
    with pytest.raises(InputError, match="needs times or durations, but '600' is neither"):
        on(model, [600])


def test_sparse_interval_period_and_index_columns_read_as_their_saved_text(tmp_path):
    ages = np.arange(1, 41)
    frame = pd.DataFrame({"band": pd.cut(ages, [0, 18, 40]), "flag": ages % 2, "label": ages % 7})
    frame["month"] = pd.PeriodIndex(["2024-01", "2024-02"] * 20, freq="M")
    model = untrained(prepared(settings_for(str(write(frame, tmp_path / "a.csv")), type="regression")))
    intervals = frame.assign(band=pd.arrays.IntervalArray(frame.band))
    forms = [frame.astype({"flag": pd.SparseDtype(int, 0)}), frame.set_index(["band", "flag"]), intervals]
    for each in (frame, *forms, write(intervals, tmp_path / "a.parquet")):
        assert predicted(model, each) == predicted(model, tmp_path / "a.csv")


@pytest.mark.parametrize("content", ["x\n1\n\n3\n\n", 'x\n"1"\n\n3\n \n'])
def test_a_blank_line_in_a_file_of_one_column_is_a_row(tmp_path, content):
    model = model_of(tmp_path, range(30))
    (tmp_path / "a.csv").write_text(content)
    (tmp_path / "b.csv").write_text(content[1:])
    assert predicted(model, tmp_path / "a.csv") == on(model, [1, None, 3, None])
    assert predicted(model, tmp_path / "b.csv", read=["columns=[x]"]) == on(model, [None, 1, None, 3, None])
