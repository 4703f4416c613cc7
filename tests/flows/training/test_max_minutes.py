"""No test here waits for a clock: a limit is below any epoch's time, or an epoch's time is set."""

import pandas as pd
import pytest
from samples import Project, interrupted_after_round, log_entries, said, settings_for, shapes, shapes_job, write

from shardfit.configs.training import TrainingConfig
from shardfit.learning.metrics.stopping import Verdict, judge

NO_TIME = "training.max_minutes=1e-9"


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        ([20, 20, 20, 20], Verdict(3, 2, finished=True, is_out_of_time=True)),
        ([90, 1, 1, 1], Verdict(1, 1, finished=True, is_out_of_time=True)),
        ([5, 5, 35, 5], Verdict(4, 4, finished=False)),
    ],
)
def test_a_run_stops_when_another_epoch_would_not_fit(seconds, expected):
    assert judge([0.1, 0.5, 0.4, 0.9], TrainingConfig(max_minutes=1), seconds) == expected


def test_it_saves_the_best_epoch_stays_finished_and_goes_on_if_raised(train, tmp_path):
    job = shapes_job(tmp_path, rows=100)
    short = train(job, NO_TIME)
    assert (short.epochs, short.depends_on_timing) == (1, ("max_minutes",)) and "Raise that to go on" in said(train)
    assert train(job, NO_TIME) == short and "has already finished" in said(train)
    assert train(job, "training.max_epochs=1").weights_sha256 == short.weights_sha256
    longer = train(job, "training.max_minutes=60")
    assert (longer.run, longer.epochs, len(log_entries(job["store"], "round"))) == (short.run, 2, 2)
    assert train(job) == longer.model_copy(update={"depends_on_timing": ()})


def test_a_resumed_run_counts_the_time_that_it_had_used(train, tmp_path, monkeypatch):
    monkeypatch.setattr("shardfit.flows.training.stages._time_counted", lambda *_: 60.0)
    job = shapes_job(tmp_path, rows=100) | {"training": {"max_epochs": 50, "patience": 50}}
    with interrupted_after_round(3):
        train(job, "training.max_minutes=60")
    assert train(job, "training.max_minutes=4.5").epochs == 4


def test_a_refit_is_not_cut_short_and_has_time_set_aside(train, tmp_path):
    table = shapes(120).drop(columns="price").assign(day=pd.date_range("2024-01-01", periods=120))
    job = settings_for(str(write(table, tmp_path / "train.csv")), time="day")
    whole = train(job)
    rounds, epochs = (log_entries(job["store"], kind) for kind in ("round", "epoch"))
    counted = [
        epoch["seconds"] >= 2 * round_["seconds"] for round_, epoch in zip(rounds, epochs, strict=True) if epoch["dev"]
    ]
    assert whole.best_epoch == 2 and counted == [True, True]
    # The first run's epochs now count for nothing, so only the refit could pass the limit.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "shardfit.flows.training.stages._time_counted",
            lambda spec, seconds: 60.0 * (spec.config.training.monitor == "last"),
        )
        assert train(job, "training.max_minutes=1", f"store={tmp_path / 'b'}").weights_sha256 == whole.weights_sha256


def test_retrain_skips_the_same_limit_and_any_tune_section(prefect_url, tmp_path):
    project = Project(tmp_path)
    project.add_rows(300)
    assert project.retrain(NO_TIME, "training.optimizer.lr=0.03").epochs == 1
    assert project.retrain(NO_TIME, "training.optimizer.lr=0.03", "tune.trials=3").decision == "skipped"
