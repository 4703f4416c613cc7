"""Which rows are held out: groups, the newest rows, rare classes, and rows that the champion knew."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies as st
from samples import prepared, settings_for, shapes, stacked, write
from sklearn.metrics import root_mean_squared_error

import shardfit
from shardfit import InputError
from shardfit.data.rows.moved_values import Matcher, find_matcher


def held_out(frame, folder, **task):
    data = prepared(settings_for(str(write(frame.drop(columns="price"), folder / "a.csv")), **task))
    return frame.index.isin(stacked(data, "dev", "row").numpy()), data.index()


def customers(count=150, visits=4):
    return shapes(count * visits).assign(customer_id=[f"c{each % count}" for each in range(count * visits)])


@pytest.mark.parametrize("task", [{}, {"ignore": "customer_id"}, {"group": "customer_id"}], ids=str)
def test_a_customers_rows_stay_on_one_side(tmp_path, task):
    frame = customers()
    held, index = held_out(frame, tmp_path, **task)
    assert 20 < held.sum() < 120 and not set(frame.customer_id[held]) & set(frame.customer_id[~held])
    assert "customer_id" not in index.task.features.names and not index.needs_refit


@pytest.mark.parametrize(
    ("column", "count", "task"), [("shop_id", 20, {}), ("customer_id", 150, {"categorical": "customer_id"})]
)
def test_a_few_shops_or_a_listed_category_are_no_groups(tmp_path, column, count, task):
    frame = shapes(600).assign(**{column: np.arange(600) % count})
    held, _ = held_out(frame, tmp_path, **task)
    assert set(frame[column][held]) <= set(frame[column][~held])


@pytest.mark.parametrize(("column", "form"), [("loan_no", "{}"), ("contract", "K-{:05}")])
def test_an_id_is_known_by_its_name_or_its_values(tmp_path, column, form):
    frame = shapes(600).assign(**{column: [form.format(each % 150) for each in range(600)]})
    held, index = held_out(frame, tmp_path)
    assert held.any() and not set(frame[column][held]) & set(frame[column][~held])
    # As an input, the ids that were held out must still be learnt.
    assert column in index.task.features.names and index.needs_refit


def test_one_of_three_groups_is_held_out_and_one_group_is_refused(tmp_path):
    frame = shapes(300).assign(site=["a", "b", "c"] * 100)
    assert held_out(frame, tmp_path, group="site")[0].sum() in (100, 200)
    with pytest.raises(InputError, match="group is 'site', which has one value"):
        held_out(frame.assign(site="a"), tmp_path, group="site")


DAYS = pd.Series(pd.date_range("2020-01-01", periods=50, freq="MS")).repeat(10).sample(frac=1, random_state=0)


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%d.%m.%Y", "%Y-%m", "%Y%m%d"])
@pytest.mark.parametrize("task", [{}, {"ignore": "when"}], ids=["input", "ignored"])
def test_the_newest_rows_are_held_out(tmp_path, form, task):
    frame = shapes(500).assign(when=DAYS.dt.strftime(form).to_numpy())
    held, index = held_out(frame, tmp_path, time="when", **task)
    assert (held == (DAYS >= "2023-10-01")).all() and index.needs_refit


def test_with_a_group_the_newest_customers_are_held_out(tmp_path):
    frame = customers(100).assign(when=np.arange(400))
    held, _ = held_out(frame, tmp_path, time="when", group="customer_id")
    assert set(frame.customer_id[held]) == {f"c{each}" for each in range(90, 100)} and held.sum() == 40


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"time": "colour"}, r"line 2: the task's time is the column 'colour', but '\w+' is no date or number"),
        ({"time": "when"}, "time is 'when', which is the same in all rows"),
        ({"time": "wen"}, "time is 'wen', but the columns .* Did you mean 'when'"),
        ({"group": "label"}, "group is the target"),
        ({"time": "when", "dev": "a.csv"}, "does nothing beside dev"),
    ],
)
def test_a_column_that_cannot_split_the_rows_is_refused(tmp_path, task, message):
    with pytest.raises(InputError, match=message):
        held_out(shapes(100).assign(when="2024-01-01"), tmp_path, **task)


def test_no_class_is_wholly_held_out(tmp_path):
    frame = pd.DataFrame({"plan": np.arange(600) % 60, "price": 0}).eval("label = plan")
    frame = pd.concat([frame, pd.DataFrame({"plan": np.arange(100, 400), "price": 0, "label": 0})], ignore_index=True)
    held, index = held_out(frame, tmp_path)
    assert held.any() and len(index.task.target.labels) == frame.label[~held].nunique() == 60


def test_the_live_model_learns_from_the_newest_rows_and_the_metrics_are_from_before(train, cli, tmp_path):
    frame = shapes(600).drop(columns="label").assign(week=np.arange(600) // 6)
    frame.loc[frame.week >= 90, "colour"] = np.where(np.arange(60) % 2, "gold", "red")
    frame.loc[frame.colour == "gold", "price"] += 200
    job = settings_for(str(write(frame, tmp_path / "a.csv")), "price", type="regression", time="week", ignore="week")
    result, newest = train(job, "training={max_epochs: 8, optimizer: {lr: 0.02}}"), frame[frame.week >= 90]
    before = tmp_path / "store" / "sample" / "runs" / result.run / "models" / f"epoch-{result.best_epoch:04}"
    first, live = (
        root_mean_squared_error(newest.price, shardfit.load(each).predict(newest).prediction)
        for each in (before, result.model)
    )
    assert result.metrics["main"]["dev"]["rmse"] == pytest.approx(first) and live < 0.8 * first
    assert result.rows == {"main": 600} and shardfit.load(result.model).weights_sha256 == result.weights_sha256


def test_init_proposes_a_date_as_the_time(cli, tmp_path):
    write(shapes(500).assign(born="1980-01-01", sold=DAYS.to_numpy()), tmp_path / "a.csv")
    assert "'sold' holds dates" in cli("init", "a.csv", "--target", "price")[1]
    (tmp_path / "a.yaml").write_text((tmp_path / "a.yaml").read_text().replace("# time:", "time:"))
    assert shardfit.load_config(tmp_path / "a.yaml").tasks["price"].time == "sold"


@given(st.integers(0, 1000), st.integers(0, 3), st.sampled_from([None, 2, 5]), st.sampled_from([0, 0.4, 1]))
def test_rows_are_recognised_in_another_export_and_new_ones_are_not(seed, ticking, digits, dropped):
    old, new = np.random.default_rng(seed).normal(size=(2, 300, 10)).astype(np.float32)
    again = (old + (np.arange(10) < ticking) * np.float32(0.1))[round(300 * dropped) :]
    again = again if digits is None else again.round(digits)
    matcher = find_matcher(Matcher(np.zeros(10)), old[::5], lambda: [old], lambda: [again, new])

    def are_known(rows):
        return np.any([np.isin(*keys) for keys in zip(matcher.keys(rows), matcher.keys(old), strict=True)], axis=0)

    assert not are_known(new).any() and are_known(again).sum() >= 0.99 * len(again)
