from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from samples import prepared, write
from sklearn import metrics as oracle
from table_jobs import exported, quick_job

import shardfit
from shardfit.learning.metrics.numbers import NumberTally
from shardfit.learning.metrics.quantiles import QuantileTally, Ranges

COLUMNS = ["prediction", "quantile_0.1", "quantile_0.9"]


def deliveries(rows, seed=0):
    """The further away, the less sure the time."""
    random = np.random.default_rng(seed)
    distance = random.uniform(1, 10, rows).round(3)
    hours = (5 * distance + distance * random.exponential(size=rows)).round(3)
    return pd.DataFrame({"distance": distance, "hours": hours, "w": random.integers(1, 4, rows)})


def test_the_shifts_are_the_conformal_quantiles_of_the_residuals():
    targets, ones = np.random.default_rng(0).normal(size=99), np.ones(99)
    plain, ranges = NumberTally.of(0 * ones, targets, 0), Ranges((0.1, 0.9), (0, 0), (-9, 9))
    tally = QuantileTally(**vars(plain), ranges=ranges, parts=((np.zeros((99, 2)), targets, ones),))
    assert tally.best_tuning() == pytest.approx(np.quantile(targets, [0.1, 0.9], method="weibull"))


def test_a_range_holds_its_share_through_retrain_and_onnx(prefect_url, tmp_path):
    later, task = deliveries(2000, seed=1), {"type": "regression", "row_weight": "w", "dev_fraction": 0.4}
    job = quick_job(deliveries(2000), tmp_path / "a.csv", "hours", test=str(write(later, tmp_path / "b.csv")), **task)
    shardfit.retrain(job, ["training.max_epochs=1", "training.optimizer.lr=0.002"])
    settings = [
        "tasks.main.quantiles=[0.9, 0.1]",
        "retrain={warm_start: true, metric: pinball}",
        "tracking.report=true",
    ]
    result = shardfit.retrain(job, settings)
    # The champion has no pinball loss to compare.
    assert result.decision == "promoted" and "its skill is" in result.reason
    model = shardfit.load(job)
    found = model.predict(later)
    low, high, by = found["quantile_0.1"], found["quantile_0.9"], {"sample_weight": later.w}
    pinball = [oracle.mean_pinball_loss(later.hours, found[f"quantile_{q}"], alpha=q, **by) for q in (0.1, 0.9)]
    coverage = np.average(later.hours.between(low, high), weights=later.w)
    for metrics in (result.metrics["main"]["test"], model.evaluate(later)):
        assert (metrics["pinball"], metrics["coverage"]) == pytest.approx((np.mean(pinball), coverage))
    assert coverage == pytest.approx(0.8, abs=0.04) and (low <= high).all()
    assert (high - low)[later.distance > 8].mean() > 1.5 * (high - low)[later.distance < 3].mean()
    graph = exported(model, tmp_path)
    assert graph.output["columns"] == COLUMNS
    np.testing.assert_allclose(graph.on_table(later), found[COLUMNS], rtol=1e-4)
    assert 'class="quantiles"' in Path(result.report).read_text()


def test_a_range_holds_later_rows_where_the_spread_has_grown(prefect_url, tmp_path):
    """No input tells of the change, so only dev rows that are the newest can show it."""
    rows, coverage = deliveries(4000).assign(day=np.arange(4000) // 10), {}
    rows["hours"] += np.where(rows.day < 210, 0, np.random.default_rng(1).normal(0, 12, len(rows))).round(3)
    known, later = rows[rows.day < 250], rows[rows.day >= 250]
    for time in ("day", None):
        task = {"type": "regression", "quantiles": [0.1, 0.9], "ignore": ["w", "day"], "time": time}
        result = shardfit.train(quick_job(known, tmp_path / f"{time}.csv", "hours", **task))
        found = shardfit.load(result.model).predict(later).set_axis(later.index)
        coverage[time] = later.hours.between(found["quantile_0.1"], found["quantile_0.9"]).mean()
    assert coverage["day"] == pytest.approx(0.8, abs=0.05) and coverage[None] < 0.6


@pytest.mark.parametrize(
    ("rows", "given", "held"), [(800, 0.1, 200), (2500, 0.1, 400), (9000, 0.1, 900), (800, 0.2, 160)]
)
def test_a_small_table_holds_out_more_rows_to_calibrate_on(tmp_path, rows, given, held):
    task = {"type": "regression", "quantiles": [0.1, 0.9], "dev_fraction": given}
    data = prepared(quick_job(deliveries(rows), tmp_path / "a.csv", "hours", **task))
    assert data.rows("dev") == pytest.approx(held, abs=2.5 * held**0.5)


def test_few_dev_rows_get_a_note(tmp_path):
    job = quick_job(deliveries(400), tmp_path / "a.csv", "hours", type="regression", quantiles=[0.1, 0.9])
    assert "hold 80% of the targets may be off by 8 points" in " ".join(prepared(job).index().notices)


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"quantiles": [10, 90]}, "Give different numbers between 0 and 1"),
        ({"quantiles": [0.5, 0.5]}, "Give different numbers"),
        ({"type": "classification"}, "does nothing while type is 'classification'"),
        ({"dev_fraction": 0}, "calibrated on the dev rows"),
        ({"loss": "torch.nn.functional:l1_loss"}, "would leave the quantiles untrained"),
        ({"quantiles": [0.5, 0.99]}, "has 0.99, which takes 99 dev rows to calibrate"),
    ],
)
def test_bad_quantiles_are_refused(tmp_path, task, message):
    task = {"type": "regression", "quantiles": [0.1, 0.9]} | task
    with pytest.raises(shardfit.InputError, match=message):
        prepared(quick_job(deliveries(200), tmp_path / "a.csv", "hours", **task))
