"""A row keeps its key from night to night, and a night knows how its rows differ."""

import numpy as np
import pandas as pd
import pytest
from row_nights import RowNights, customers
from samples import write

from shardfit import InputError
from shardfit.data.rows import disk_array
from shardfit.data.rows.marks import RowMark
from shardfit.data.rows.matching import IdTrust, Matching, RowId
from shardfit.data.rows.values import HASHED
from shardfit.kinds.module.files import StoredFile
from shardfit.kinds.module.rows import file_values


def counts(index):
    return index.changes.model_dump()


def changes(unchanged=0, new=0, changed=0, repeated=0, vanished=0, **columns):
    return locals()


def with_ids(frame, first=0):
    return frame.assign(customer_id=[f"C-{each:05}" for each in range(first, first + len(frame))])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("has_id", [True, False], ids=["id", "values"])
@pytest.mark.parametrize("window", [64, 1 << 20])
def test_each_kind_of_change_is_counted_exactly(tmp_path, monkeypatch, seed, has_id, window):
    monkeypatch.setattr(disk_array, "WINDOW", window)
    nights = RowNights(tmp_path)
    every = with_ids(customers(500, seed)) if has_id else customers(500, seed)
    assert nights.read(every[:400]).key_columns == (("customer_id",) if has_id else ())
    before = pd.Series(nights.keys)
    tonight = every[20:].copy()
    tonight.loc[100:149, "tenure"] += 1
    tonight.loc[140:159, "label"] = np.where(tonight.loc[140:159, "label"] == "stays", "leaves", "stays")
    tonight = pd.concat([tonight, tonight.loc[300:309]]).sample(frac=1, random_state=seed)
    assert counts(nights.read(tonight)) == changes(320, 100, 60, 10, 20, tenure=50, label=20)
    keys = pd.Series(nights.keys, index=tonight.index)
    old = keys[keys.index < 400]
    assert (old.to_numpy() == before[old.index].to_numpy()).all() and keys.nunique() == 480
    assert not keys[keys.index >= 400].isin(before).any()


def test_an_id_finds_a_row_whose_values_have_all_but_changed(tmp_path):
    nights = RowNights(tmp_path)
    rows = with_ids(customers(300))
    nights.read(rows)
    before = nights.keys
    later = rows.assign(tenure=rows.tenure + 1, spend=customers(300, 1).spend, visits=rows.visits + 2)
    index = nights.read(later[::-1])
    assert index.key_columns == ("customer_id",) and (nights.keys[::-1] == before).all()
    assert index.changes.columns == {"tenure": 300, "visits": 300, "spend": (later.spend != rows.spend).sum()}


@pytest.mark.parametrize("has_id", [True, False], ids=["id", "values"])
def test_a_column_that_changes_its_type_changes_the_rows_whose_value_differs(tmp_path, has_id):
    nights = RowNights(tmp_path)
    rows = with_ids(customers(300)) if has_id else customers(300)
    nights.read(rows)
    before = nights.keys
    as_words = rows.assign(visits=np.where(rows.visits > 20, "many", "few"))
    assert counts(nights.read(as_words)) == changes(changed=300, visits=300)
    assert counts(nights.read(rows)) == changes(changed=300, visits=300)
    some_words = rows.assign(visits=[f"band {each % 5}" for each in range(40)] + list(rows.visits[40:]))
    assert counts(nights.read(some_words)) == changes(260, changed=40, visits=40)
    assert (nights.keys == before).all()


@pytest.mark.parametrize(
    "values", [["1", "2.5", ""], ["yes", "no"], ["$3", "$4.50"], ["7 kg", "9 kg"], ["1:30", "2:05"]]
)
def test_a_column_that_is_only_read_as_another_type_changes_no_row(tmp_path, values):
    nights = RowNights(tmp_path)
    nights.read(customers(120).assign(level=np.resize(values, 120)))
    assert counts(nights.read(None, "tasks.main.categorical=level")) == changes(120)


def test_an_id_that_comes_back_is_a_new_row(tmp_path):
    nights = RowNights(tmp_path, ignore="house_id")
    rows = customers(305).assign(house_id=[*range(300), *range(5)])
    nights.read(rows[:300])
    index = nights.read(rows)
    assert index.key_columns == ("house_id",) and counts(index) == changes(300, new=5)
    assert len(set(nights.keys)) == 305
    assert counts(nights.read(rows[::-1])) == changes(305)


@pytest.mark.parametrize("date", [False, True], ids=["same values", "an export date"])
@pytest.mark.parametrize("export", ["shuffled", "window", "other rows"])
def test_an_id_that_each_export_numbers_afresh_is_no_key(tmp_path, export, date):
    def exported(frame, night):
        return frame.assign(id=range(len(frame)), **({"exported_on": f"2024-05-0{night}"} if date else {}))

    nights = RowNights(tmp_path)
    rows = customers(600)
    assert nights.read(exported(rows[:300], 1)).key_columns == ("id",)
    before = pd.Series(nights.keys)
    tonight = {"shuffled": rows[:350].sample(frac=1, random_state=0), "window": rows[1:301], "other rows": rows[300:]}
    index = nights.read(exported(tonight[export], 2))
    keys = pd.Series(nights.keys, index=tonight[export].index)
    old = keys[keys.index < 300]
    assert (old.to_numpy() == before[old.index].to_numpy()).all() and index.changes.new == len(keys) - len(old)
    assert index.key_columns == () and "numbered afresh" in index.notices[0]
    assert nights.read(exported(rows, 3)).key_columns == ()


def test_a_named_key_is_believed(tmp_path):
    nights = RowNights(tmp_path, key=["shop", "week"])
    grid = {"shop": np.arange(300) % 10, "week": np.arange(300) // 10}
    nights.read(customers(300).assign(**grid))
    before = nights.keys
    index = nights.read(customers(300, 1).assign(**grid))
    assert index.key_columns == ("shop", "week") and index.changes.changed == 300 and (nights.keys == before).all()


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("tenur", r"tasks\.main\.key lists 'tenur', but the columns .* Did you mean 'tenure'"),
        ("label", "key lists the target"),
    ],
)
def test_a_wrong_key_is_refused(tmp_path, key, message):
    with pytest.raises(InputError, match=message):
        RowNights(tmp_path, key=key).read(customers(50))


def test_the_format_and_the_files_leave_no_trace(tmp_path):
    nights = RowNights(tmp_path)
    rows = customers(300)
    nights.read(rows)
    (nights.data / "all.csv").unlink()
    write(rows[200:], nights.data / "a.jsonl")
    assert counts(nights.read(rows[:200], name="b.parquet")) == changes(300)


def test_a_text_is_known_in_another_spelling(tmp_path):
    nights = RowNights(tmp_path, type="text", text="message")
    rows = pd.DataFrame(
        {"message": [f"Where is order {each}, please?" for each in range(60)], "label": ["a", "b"] * 30}
    )
    nights.read(rows)
    plain = rows.assign(message=rows.message.str.lower().str.replace(",", ""))
    assert counts(nights.read(plain[::-1])) == changes(changed=60, message=60)


def test_rows_that_are_drawn_afresh_are_new(tmp_path):
    nights = RowNights(tmp_path)
    nights.read(customers(400))
    assert counts(nights.read(customers(400, 1))) == changes(new=400, vanished=400)
    assert not nights.marked(RowMark.SEEN).any()


def hourly(first_day, seed):
    """Four weeks, whose hours and weekdays are those of any other four."""
    when = pd.date_range(first_day, periods=28 * 24, freq="h")
    return customers(len(when), seed).assign(when=when.strftime("%Y-%m-%d %H:%M"))


@pytest.mark.parametrize("task", [{}, {"time": "when"}], ids=str)
@pytest.mark.parametrize("kept", [[], [hourly("2012-02-01", 1), hourly("2012-03-01", 2)]], ids=["replaced", "sliding"])
def test_a_new_month_is_not_taken_for_the_one_that_was_dropped(tmp_path, task, kept):
    nights = RowNights(tmp_path, **task)
    nights.read(pd.concat([hourly("2012-01-01", 0), *kept]))
    index = nights.read(pd.concat([*kept, hourly("2012-04-01", 3)]))
    assert counts(index) == changes(672 * len(kept), new=672, vanished=672)


@pytest.mark.parametrize("has_id", [True, False], ids=["id", "values"])
def test_a_row_of_another_time_is_another_row_unless_all_times_were_rewritten(tmp_path, has_id):
    nights = RowNights(tmp_path, time="day")
    rows = (with_ids(customers(400)) if has_id else customers(400)).assign(day=np.arange(400) // 100)
    nights.read(rows)
    rows.loc[:99, "day"] = 4
    assert counts(nights.read(rows)) == changes(300, new=100, vanished=100)
    assert counts(nights.read(rows.assign(day=rows.day + 1))) == changes(changed=400, day=400)


def test_a_night_of_repeated_rows_does_not_cost_the_id(tmp_path):
    nights = RowNights(tmp_path)
    rows = with_ids(customers(400))
    nights.read(rows)
    assert nights.read(pd.concat([rows, rows[:60]])).group == "customer_id"
    index = nights.read(rows)
    assert index.key_columns == ("customer_id",) and counts(index) == changes(400, vanished=60)


def test_a_named_key_in_another_spelling_gets_a_note_and_other_rows_do_not(tmp_path):
    nights = RowNights(tmp_path, key="customer_id")
    rows = with_ids(customers(300))
    nights.read(rows)
    (note,) = nights.read(rows.assign(customer_id=rows.customer_id.str.lower(), tenure=rows.tenure + 1)).notices
    assert "300 rows are new that have the values of rows which vanished" in note
    assert not nights.read(with_ids(customers(300, 1), 300)).notices


def test_a_copy_of_a_text_in_another_spelling_repeats_it(tmp_path):
    nights = RowNights(tmp_path, type="text", text="message")
    rows = pd.DataFrame({"message": [f"Where is order {each}?" for each in range(60)], "label": ["a", "b"] * 30})
    nights.read(rows)
    index = nights.read(pd.concat([rows.assign(message=rows.message.str.upper())[:20], rows]))
    assert counts(index) == changes(60, repeated=20) and (nights.keys[:20] == nights.keys[20:40]).all()


def test_renumbered_files_are_found_even_if_they_have_copies():
    def listing(contents):
        return file_values([StoredFile(name=name, sha256=content) for name, content in contents.items()])

    old = listing({"0": "a", "1": "b", "2": "c", "copy": "b"})
    new = listing({"0": "b", "1": "c", "copy": "b"})
    matching = Matching(old, new, RowId([f"{HASHED}file"], IdTrust.UNLESS_MOVED), are_timed=False)
    assert matching.pairs.partners[:].tolist() == [1, 2, 3]
