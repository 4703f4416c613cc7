"""Windows and half-lives, with no training. The oracle is arithmetic on the frame that was written."""

import numpy as np
import pandas as pd
import pytest
from row_nights import RowNights, customers
from samples import prepared, settings_for, stacked, write

from shardfit import InputError, load_config
from shardfit.core.spans import Length
from shardfit.data.rows import disk_array
from shardfit.data.rows.ages import Timeline
from shardfit.data.rows.disk_array import DiskArray
from shardfit.data.rows.marks import RowMark
from shardfit.data.rows.time_order import order_of_arrival

DAYS = 100
ROWS_A_DAY = 6
USED = RowMark.TRAIN | RowMark.DEV | RowMark.REFERENCE


def dated():
    days = pd.date_range("2024-01-01", periods=DAYS).repeat(ROWS_A_DAY)
    return customers(len(days)).assign(day=days)


@pytest.mark.parametrize("seed", range(3))
def test_an_age_in_rows_counts_the_newer_ones_in_any_number_of_blocks(monkeypatch, seed):
    monkeypatch.setattr(disk_array, "WINDOW", 16)
    moments = np.random.default_rng(seed).integers(30, size=100).astype(float)
    ages = Timeline(DiskArray.holding(moments)).ages(Length.of(1), 100)
    assert list(ages[:]) == [(moments > each).sum() for each in moments]


@pytest.mark.parametrize("window", ["30d", "720h", 180, 175, "30%"])
def test_a_window_keeps_whole_days_and_holds_out_the_newest_of_them(tmp_path, window):
    rows = dated().sample(frac=1, random_state=0)
    nights = RowNights(tmp_path, time="day", window=window)
    index = nights.read(rows)
    age = (rows.day.max() - rows.day).dt.days.to_numpy()
    assert (nights.marked(USED) == (age < 30)).all()
    assert (nights.marked(RowMark.DEV) == (age < 3)).all()
    assert "leaves out the oldest 420 rows" in index.notices[0]


@pytest.mark.parametrize("typo", ["2025-04-09", "2204-04-09"])
def test_a_mistyped_year_ages_no_other_row(tmp_path, typo):
    rows = dated()
    age = (rows.day.max() - rows.day).dt.days.to_numpy()
    rows.loc[len(rows) - 1, "day"] = pd.Timestamp(typo)
    nights = RowNights(tmp_path, time="day", window="30d")
    index = nights.read(rows)
    assert (nights.marked(USED) == (age < 30)).all()
    assert f"ages count from 2024-04-09, though 'day' goes up to {typo} in 1 row" in index.notices[0]


def test_with_no_time_age_is_the_order_of_arrival_whatever_order_the_export_has(tmp_path):
    rows = customers(500)
    nights = RowNights(tmp_path, window=200)
    nights.read(rows[:300])
    assert list(np.flatnonzero(nights.marked(USED))) == list(range(100, 300))
    shuffled = rows.sample(frac=1, random_state=0)
    nights.read(shuffled)
    assert sorted(shuffled.index[nights.marked(USED)]) == list(range(300, 500))


def test_files_arrive_by_the_numbers_in_their_names(tmp_path):
    nights = RowNights(tmp_path, window=100)
    write(customers(100, seed=1), nights.data / "10.csv")
    nights.read(customers(150), name="9.csv")
    # Training reads 10.csv first.
    assert list(np.flatnonzero(nights.marked(USED))) == list(range(100))
    assert order_of_arrival(["jan.csv", "feb.csv", "mar.csv"]) == ()


@pytest.mark.parametrize("half_life", ["20d", 120, "20%"])
def test_training_weights_halve_with_each_half_life_and_multiply_the_rows_own(tmp_path, half_life):
    rows = dated().assign(worth=np.tile([1.0, 3.0], DAYS * ROWS_A_DAY // 2))
    data = prepared(settings_for(str(write(rows, tmp_path / "a.csv")), half_life=half_life, row_weight="worth"))
    trained = rows[: data.rows("train")]
    expected = (trained.worth * 0.5 ** ((rows.day.max() - trained.day).dt.days / 20)).to_numpy()
    order = stacked(data, "train", "row").numpy()
    assert stacked(data, "train", "weight").numpy() == pytest.approx(expected[order] / expected.mean(), rel=1e-3)
    assert set(stacked(data, "dev", "weight").tolist()) == {1, 3}


def test_dev_rows_of_all_periods_are_weighted_too(tmp_path):
    data = prepared(settings_for(str(write(customers(600), tmp_path / "a.csv")), half_life=100))
    expected = 0.5 ** ((599 - stacked(data, "dev", "row").numpy()) / 100)
    assert stacked(data, "dev", "weight").numpy() == pytest.approx(expected, rel=1e-3)


def test_a_loss_that_takes_no_weights_gets_rows_by_chance(tmp_path):
    (tmp_path / "aged_loss.py").write_text("def loss(outputs, targets):\n    return outputs.mean()\n")
    nights = RowNights(tmp_path, half_life=1000, loss="aged_loss:loss")
    nights.read(customers(3000), f"model.import_path={tmp_path}")
    shares = nights.marked(USED).reshape(3, -1).mean(axis=1)
    assert shares == pytest.approx(np.array([0.125, 0.25, 0.5]) / np.log(2), abs=0.04)


@pytest.mark.parametrize("key", ["window", "half_life"])
@pytest.mark.parametrize("value", ["soon", "6 months", 0, -5, "0d", 1.5, True, ["30d"]])
def test_a_bad_length_is_refused_with_the_config(key, value):
    with pytest.raises(InputError, match=rf"tasks\.main\.{key} is .*Give a time such as"):
        load_config(settings_for("a.csv", **{key: value}))


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"window": "150%"}, "window is '150%'.*at most 100%"),
        ({"window": "30d", "time": None}, "window is '30d', but the task has no time"),
        ({"window": "30d", "ignore": ["day"]}, "window is '30d', but the rows follow no column of dates"),
        ({"half_life": "30d", "time": "tenure"}, "half_life is '30d', but 'tenure' holds no dates"),
        ({"window": "6m"}, "leaves only the newest 6 rows, whose 'day' is 2024-04-09.*6 months as 180d"),
        ({"half_life": "6m"}, "less than the time between any two values of 'day'"),
    ],
)
def test_a_length_that_does_not_suit_the_rows_is_refused(tmp_path, task, message):
    with pytest.raises(InputError, match=message):
        RowNights(tmp_path, **task).read(dated())


def hourly(count):
    return customers(count).assign(day=pd.date_range("2024-01-01", periods=count, freq="h"))


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"half_life": "1h"}, "half_life is '1h', so the 500 rows count for only 3, and a model needs 20"),
        ({"half_life": 2}, "half_life is 2, so the 500 rows count for only 6,"),
        ({"window": "5h"}, "window is '5h', so the 500 rows count for only 5,"),
        ({"window": 19}, "window is 19, so the 500 rows count for only 19,"),
        ({"window": 22, "half_life": 8}, "half_life is 8, so the 22 rows count for only 17,"),
        ({"half_life": "3h", "loss": "aged_loss:loss"}, "half_life is '3h', so the 500 rows count for only"),
    ],
)
def test_a_length_that_leaves_a_handful_of_rows_is_refused(tmp_path, task, message):
    (tmp_path / "aged_loss.py").write_text("def loss(outputs, targets):\n    return outputs.mean()\n")
    with pytest.raises(InputError, match=message):
        RowNights(tmp_path, time="day", **task).read(hourly(500), f"model.import_path={tmp_path}")


@pytest.mark.parametrize(
    ("count", "task"),
    [(500, {"half_life": "7h"}), (500, {"window": 20}), (20, {"half_life": "30d"}), (12, {"window": "30d"})],
)
def test_a_length_is_not_blamed_for_enough_rows_or_for_a_short_table(tmp_path, count, task):
    assert RowNights(tmp_path, time="day", **task).read(hourly(count)).rows == count
