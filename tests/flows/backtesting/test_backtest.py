"""Replaying history. The oracles are real retrains on files that pandas cut, and errors that NumPy works out."""

import json
import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from corpus import as_columns, as_frame, requests, text_job
from own_modules import job_for, write_points
from samples import Interrupted, settings_for, shapes, write, write_config

import shardfit
from shardfit.configs.loading import forcing
from shardfit.flows.runtime import compute
from shardfit.flows.runtime.progress import InNight, RoundDone, listening
from shardfit.storage.runs.replay import Replay

pytestmark = pytest.mark.usefixtures("prefect_url")

ONE_SHARD = {"parallel": {"replicas": 1, "shards_per_epoch": 1}}
QUICK = ONE_SHARD | {"training": {"max_epochs": 1, "batch_size": 8, "optimizer": {"lr": 0.02}}}
ROWS_A_DAY = 20


def prices(days, seed=0):
    rows = shapes(days * ROWS_A_DAY, seed).drop(columns="label")
    dates = pd.date_range("2024-01-01", periods=days).repeat(ROWS_A_DAY)
    return rows.assign(day=dates.strftime("%Y-%m-%d"))


def price_job(folder, train, **task):
    return (
        settings_for(str(folder / "unused"), "price", type="regression")
        | QUICK
        | {"tasks": {"main": {"type": "regression", "target": "price", "train": train, **task}}}
    )


def rmse(model, rows):
    return np.sqrt(np.mean((shardfit.load(model).predict(rows)["prediction"] - rows.price) ** 2))


def test_each_night_is_a_real_retrain_and_a_stop_is_a_result(tmp_path, cli, monkeypatch):
    files = {f"{number}.csv": prices(10, number).drop(columns="day") for number in (8, 9, 10, 11)}
    files["10.csv"] = files["10.csv"].drop(columns="mass").rename(columns={"width": "<b>"})
    (tmp_path / "all").mkdir()
    for name, rows in files.items():
        write(rows, tmp_path / "all" / name).chmod(0o600)
    job = price_job(tmp_path, "all/*.csv")
    job["tracking"] = {"mlflow": "sqlite:///mlflow.db", "tensorboard": "board"}
    events = []
    engines = []
    open_engine = compute.open_engine
    with monkeypatch.context() as patch:
        patch.setattr("shardfit.flows.runtime.run_page.emit_event", lambda name, **_: events.append(name))
        patch.setattr(compute, "open_engine", lambda *given, **named: engines.append(1) or open_engine(*given, **named))
        status, output, messages = cli("backtest", write_config(job, tmp_path / "job.yaml"), "--json")
    assert status == 0, messages
    result = json.loads(output)
    first, second, third = result["nights"]
    assert [night["until"] for night in result["nights"]] == ["8.csv", "9.csv", "10.csv"]
    assert "night 3/3  10.csv  stopped" in messages

    home = tmp_path / "store" / "sample"
    assert (events, engines) == ([], [1])
    assert [each.name for each in home.iterdir()] == ["backtests"]
    assert stat.S_IMODE(home.stat().st_mode) == 0o700
    assert not (tmp_path / "mlflow.db").exists() and not (tmp_path / "board").exists()

    (tmp_path / "real").mkdir()
    real = price_job(tmp_path / "real", str(tmp_path / "real" / "*.csv"))
    retrains = []
    for night in (first, second):
        write(files[night["until"]], tmp_path / "real" / night["until"])
        retrains.append(shardfit.retrain(real))
        assert (night["decision"], night["reason"]) == (retrains[-1].decision, retrains[-1].reason)
        assert night["weights_sha256"] == retrains[-1].weights_sha256
        assert night["challenger_weights_sha256"] == retrains[-1].challenger.weights_sha256
        assert night["reported"]["main"] == retrains[-1].metrics["main"]["dev"]

    assert second["on_next_rows"] == {} and "lacks the column" in second["unscored"]["main"]
    assert third["decision"] == "stopped" and "lacks the column" in third["reason"]
    served = [rmse(retrains[0].model, files["9.csv"]), rmse(retrains[1].model, files["11.csv"])]
    never = [served[0], rmse(retrains[0].model, files["11.csv"])]
    always = [served[0], rmse(retrains[1].challenger.model, files["11.csv"])]
    assert never != always
    assert third["on_next_rows"]["main"]["rmse"] == pytest.approx(served[1], rel=1e-4)
    reported = [each.metrics["main"]["dev"]["rmse"] for each in retrains]
    expected = {
        "nights": 2,
        "served": np.mean(served),
        "never_retraining": np.mean(never),
        "every_challenger": np.mean(always),
        "reported_ratio": np.median(np.divide(reported, served)),
    }
    assert result["errors"]["main"].pop("metric") == "rmse"
    assert result["errors"]["main"] == pytest.approx(expected, rel=1e-4)
    page = Path(result["report"]).read_text()
    assert "never retraining" in page.partition("<svg")[2].partition("</svg>")[0]
    assert "&lt;b&gt;" in page and "<b>" not in page


def test_periods_and_late_labels_match_an_export_that_grows(tmp_path):
    rows = prices(40)
    job = price_job(tmp_path, str(write(rows, tmp_path / "all.csv")), time="day")
    # No challenger can win, so the newest one and the model in use differ.
    job["retrain"] = {"margin": 5}
    nights = shardfit.backtest(job, every="1w", nights=2, label_delay="3d").nights
    assert [(night.until, night.decision) for night in nights] == [
        ("2024-01-29", "promoted"),
        ("2024-02-05", "rejected"),
    ]
    real = price_job(tmp_path / "real", str(tmp_path / "export.csv"), time="day") | {"retrain": {"margin": 5}}
    for night, labelled, end in zip(nights, ["2024-01-26", "2024-02-02"], ["2024-02-05", "2024-02-12"], strict=True):
        write(rows[rows.day < labelled], tmp_path / "export.csv")
        retrained = shardfit.retrain(real)
        assert retrained.challenger.refit_run
        assert night.weights_sha256 == retrained.weights_sha256
        assert night.challenger_weights_sha256 == retrained.challenger.weights_sha256
        later = rows[(rows.day >= night.until) & (rows.day < end)]
        assert night.on_next_rows["main"]["rmse"] == pytest.approx(rmse(retrained.model, later), rel=1e-4)
        newest = rmse(retrained.challenger.model, later)
        assert night.challenger_on_next_rows["main"]["rmse"] == pytest.approx(newest, rel=1e-4)


def test_a_night_that_stops_after_training_keeps_its_challenger(tmp_path, monkeypatch):
    challengers = []

    def stop_a_loser(config):
        result = shardfit.retrain.fn(config)
        challengers.append(result.challenger.weights_sha256)
        if result.decision != "promoted":
            raise shardfit.InputError("The gate stops it.")
        return result

    monkeypatch.setattr("shardfit.flows.backtesting.night._retrain", stop_a_loser)
    job = price_job(tmp_path, str(write(prices(30), tmp_path / "all.csv"))) | {"retrain": {"margin": 5, "keep": 1}}
    nights = shardfit.backtest(job, every="10d").nights
    assert [night.decision for night in nights] == ["promoted", "stopped"]
    assert [night.challenger_weights_sha256 for night in nights] == challengers
    assert nights[1].weights_sha256 == challengers[0] != challengers[1]
    with pytest.raises(shardfit.InputError, match="--every is '9w', so no night has both"):
        shardfit.backtest(job, every="9w")


def test_a_query_resumes_on_its_snapshot_with_the_same_nights(tmp_path, monkeypatch):
    def execute(statement):
        with closing(sqlite3.connect(tmp_path / "shop.db")) as database:
            database.executescript(statement)

    with closing(sqlite3.connect(tmp_path / "shop.db")) as database:
        prices(30).to_sql("sales", database, index=False)
    query = {"sql": "SELECT * FROM sales", "url": f"sqlite:///{tmp_path}/shop.db"}
    clean = shardfit.backtest(price_job(tmp_path / "clean", query), every="10d")
    assert [night.until for night in clean.nights] == ["2024-01-11", "2024-01-21"]

    job = price_job(tmp_path, query)

    def interrupt_a_round(event):
        if isinstance(event, InNight) and isinstance(event.event, RoundDone):
            raise Interrupted

    with listening(interrupt_a_round), pytest.raises(Interrupted):
        shardfit.backtest(job, every="10d")
    commit = Replay.commit

    def die_before_the_second(replay, end):
        if end.night.number == 2:
            raise KeyboardInterrupt
        commit(replay, end)

    # The registry has its decision by then, so a second retrain would be skipped.
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Replay, "commit", die_before_the_second)
        shardfit.backtest(job, every="10d")
    execute("DELETE FROM sales WHERE day > '2024-01-15'")
    assert shardfit.backtest(job, every="10d").nights == clean.nights


@pytest.mark.thorough
def test_texts_and_sentences_go_by_file_also_in_a_sandbox(tmp_path):
    job = text_job(tmp_path, "intent", "entities", count=1) | ONE_SHARD
    job["training"] |= {"max_epochs": 3, "batch_size": 4, "optimizer": {"lr": 0.03}}
    for number in range(2):
        sentences = requests(160, seed=number)
        as_frame(sentences).to_csv(tmp_path / f"day-{number}.csv", index=False)
        (tmp_path / f"day-{number}.conll").write_text(as_columns(sentences))
    suffixes = {"intent": "csv", "entities": "conll"}

    def on_files(name):
        return [f"tasks.{task}.train={tmp_path}/{name}.{suffix}" for task, suffix in suffixes.items()]

    with forcing([f"store={tmp_path}/sandbox"]):
        (night,) = shardfit.backtest(job, on_files("day-*")).nights
    assert not (tmp_path / "sandbox" / "requests" / "registry").exists()
    real = shardfit.retrain(job, on_files("day-0"))
    assert night.decision == "promoted", night.reason
    assert night.weights_sha256 == real.weights_sha256
    model = shardfit.load(real.model)
    for task, suffix in suffixes.items():
        assert night.on_next_rows[task] == pytest.approx(model.evaluate(tmp_path / f"day-1.{suffix}", task))


def test_a_module_gets_the_files_of_all_classes_together(tmp_path):
    job = job_for(tmp_path, "own_modules:Points", write_points(tmp_path, range(2), rows=40)) | QUICK
    job["compute"]["loaders"] = 0
    (night,) = shardfit.backtest(job).nights
    real = shardfit.retrain(job, [f"tasks.main.train={tmp_path}/*/0.npy"])
    assert night.weights_sha256 == real.weights_sha256
    assert night.on_next_rows["main"] == pytest.approx(shardfit.load(job).evaluate(tmp_path / "*/1.npy"))
    with pytest.raises(shardfit.InputError, match=r"--every is '1d', but tasks\.main has the type torch"):
        shardfit.backtest(job, every="1d")


def test_a_slip_in_the_config_is_an_error_and_no_night(tmp_path):
    for name in "ab":
        write(prices(2), tmp_path / f"{name}.csv")
    with pytest.raises(shardfit.InputError, match="Did you mean 'mass'"):
        shardfit.backtest(price_job(tmp_path, str(tmp_path / "*.csv"), ignore=["masss"]))


def test_policies_are_scored_on_the_same_rows_beside_their_cost(tmp_path, cli):
    rows = prices(40)
    job = price_job(tmp_path, str(write(rows, tmp_path / "all.csv")))
    job |= {"tracking": {"report": True}, "retrain": {"margin": -1}}
    command = ["backtest", write_config(job, tmp_path / "job.yaml"), "--nights=3"]
    command += ["--vary=every=5d,10d", "--vary=tasks.main.window=null,20d"]
    status, output, messages = cli(*command, "--json")
    assert status == 0, messages
    result = shardfit.BacktestResult.model_validate_json(output)
    often, often_windowed, seldom, _ = result.policies
    assert seldom.settings == {"every": "10d", "tasks.main.window": "null"}
    assert [night.decision for night in seldom.nights] == ["promoted", "idle", "promoted"]
    assert (often.retrains, seldom.retrains) == (2, 1)
    assert seldom.trained_rows < often.trained_rows > often_windowed.trained_rows > 0

    # The idle night scores the first model on the second night's next rows.
    first = Path(seldom.folder) / "models" / "first"
    assert seldom.nights[1].on_next_rows["main"]["rmse"] == pytest.approx(rmse(first, rows[600:700]), rel=1e-4)
    served = np.mean([night.on_next_rows["main"]["rmse"] for night in seldom.nights])
    assert seldom.errors["main"].served == pytest.approx(served)
    assert "every=10d, tasks.main.window=20d" in Path(result.report).read_text()
    assert "rows trained" in cli(*command)[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vary": ["seed=1"]}, "two or more different values"),
        ({"vary": ["seed=1,2", "seed=3,4"]}, "names seed twice"),
        ({"vary": ["tasks.main.train=a.csv,b.csv"]}, "all policies must share"),
        ({"vary": ["model.hiden=[8,8],[4]"]}, "Did you mean model.hidden"),
        ({"vary": ["every=7d,10d"], "every": "7d"}, "is '10d'. Give multiples of 7d"),
        ({"vary": ["every=7d,2"]}, "write them all alike"),
        ({"vary": ["tasks.main.window=20d,6m"], "every": "10d"}, "6 months as 180d"),
    ],
)
def test_a_bad_policy_is_refused_before_any_training(tmp_path, options, message):
    with pytest.raises(shardfit.InputError, match=message):
        shardfit.backtest(price_job(tmp_path, str(write(prices(40), tmp_path / "all.csv"))), **options)
    assert not list(tmp_path.rglob("runs"))
