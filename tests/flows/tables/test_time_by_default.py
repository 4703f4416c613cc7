"""A date that the rows follow is the task's time, and no model extrapolates along it."""

import numpy as np
import pandas as pd
import pytest
from samples import said
from table_jobs import quick_job

import shardfit

ROWS = 600


def sales():
    random = np.random.default_rng(0)
    price = random.uniform(5, 15, ROWS).round(2)
    label = np.where(price + np.arange(ROWS) / 100 > 13, "yes", "no")
    return pd.DataFrame({"day": pd.date_range("2023-01-01", periods=ROWS), "price": price, "label": label})


@pytest.mark.parametrize(
    ("change", "task", "goes_by_time"),
    [
        (lambda rows: rows, {}, True),
        (lambda rows: rows[::-1], {}, True),
        (lambda rows: rows, {"time": None}, False),
        (lambda rows: rows.sample(frac=1, random_state=0), {}, False),
        (lambda rows: rows.assign(day=pd.date_range("2024-01-01", periods=ROWS, freq="s")), {}, False),
    ],
    ids=["rising", "falling", "turned off", "shuffled", "the time of an export"],
)
def test_only_a_date_in_order_is_the_time(train, tmp_path, change, task, goes_by_time):
    result = train(quick_job(change(sales()), tmp_path / "a.csv", epochs=1, **task))
    assert ("The rows follow 'day'" in said(train)) == bool(result.refit_run) == goes_by_time


def test_all_later_years_get_the_same_prediction(train, tmp_path):
    model = shardfit.load(train(quick_job(sales(), tmp_path / "a.csv", epochs=2)).model)
    # These are all Sundays.
    found = model.predict(pd.DataFrame({"day": ["2024-09-01", "2030-09-01", "2041-09-01"], "price": 7.0}))
    assert found.probability_yes.nunique() == 1


def test_a_column_that_has_only_just_woken_is_scaled_by_its_range(train, tmp_path):
    rows = sales().drop(columns="day").assign(flow=np.r_[np.zeros(ROWS - 12), np.linspace(1, 4, 12)])
    model = shardfit.load(train(quick_job(rows, tmp_path / "a.csv", epochs=1, dev_fraction=0)).model)
    (flow,) = (each for each in model.network.tasks["main"].features.numbers if each.name == "flow")
    assert (flow.deviation, flow.edges) == (4, ())
