"""Training, retraining and scoring from a database."""

import json
import logging
import re
import shutil
import signal
import stat
import sys
from datetime import timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from databases import Database, sqlite_at
from prefect.blocks.system import Secret
from prefect_api import search
from ruamel.yaml import YAML
from samples import Project, interrupted_after_round, log_entries, said, settings_for, shapes, write_config
from servers import Processes, eventually, kill_all_of

import shardfit
from shardfit import DivergedError, InputError, load_config
from shardfit.cli.serve import _check_store_and_data
from shardfit.core.errors import LeaseError, StoppedError, WorkerLostError
from shardfit.data.sql import snapshots
from shardfit.data.sql.snapshots import Snapshots
from shardfit.flows.retraining.ledger import Ledger


def month(number, rows=200):
    """Sales follow the season's temperature and the price. Customers come back."""
    random = np.random.default_rng(number)
    frame = pd.DataFrame(
        {
            "day": [f"{2023 + (number - 1) // 12}-{(number - 1) % 12 + 1:02}-{1 + at % 28:02}" for at in range(rows)],
            "season": (number - 1) % 12 + 1,
            "temp": (12 - 9 * np.cos(number / 2) + random.normal(0, 2, rows)).round(1),
            "price": random.uniform(5, 15, rows).round(2),
            "buyer": random.integers(0, 300, rows),
        }
    )
    return frame.assign(sales=(200 + 4 * frame.temp - 10 * frame.price + random.normal(0, 3, rows)).round(1))


class Shop(Project):
    """Its query gives the rows in another order each time."""

    def __init__(self, folder, database=None):
        super().__init__(folder)
        self.database = database or sqlite_at(folder / "shop.db")
        settings = json.loads(Path(self.config).read_text())
        query = {
            "sql": "SELECT * FROM sales ORDER BY random()",
            "url": database.url if database else "sqlite:///shop.db",
        }
        settings["tasks"]["main"] = {"type": "regression", "target": "sales", "train": query, "group": "buyer"}
        write_config(settings, Path(self.config))

    def sell(self, *months):
        self.database.append("sales", pd.concat(map(month, months)))

    def stored(self, pattern):
        return sorted((self.store / "sample").glob(pattern))


@pytest.fixture(scope="module")
def original(prefect_url, tmp_path_factory):
    shop = Shop(tmp_path_factory.mktemp("shop"))
    shop.sell(*range(1, 18))
    assert shop.retrain().decision == "promoted"
    return shop


@pytest.fixture
def shop(original, tmp_path):
    """Its champion was trained on 17 months."""
    shutil.copytree(original.folder, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("hashes"))
    return Shop(tmp_path)


def test_a_night_skips_the_same_rows_and_judges_new_ones_on_their_own(shop):
    assert shop.retrain().decision == "skipped"
    (first,) = shop.stored("snapshots/*.parquet")
    shop.sell(18)
    shop.database.execute("UPDATE sales SET sales = sales * 100 WHERE day >= '2024-06-25'")
    with pytest.raises(InputError, match=r"in its 200 new rows: the target 'sales' lay between"):
        shop.retrain()
    shop.database.execute("UPDATE sales SET sales = sales / 100 WHERE day >= '2024-06-25'")
    # The new month has one season and high temperatures, which only rows in the order of time excuse.
    result = shop.retrain("retrain.margin=-1")
    assert result.champion_on_new_rows["main"]["rows"] == 200 and "3,600 rows" in said(shop)
    assert "Going on" not in said(shop) and "not compared" not in said(shop)
    decision = shop.registry.decisions[-1]
    assert (
        decision.champion["main"].rows
        == decision.challenger["main"].rows
        > shop.registry.decisions[0].challenger["main"].rows
    )
    assert not first.exists() and not shop.stored("snapshots/pins/*")
    assert len(shop.stored("snapshots/*.parquet")) == 1 and len(shop.stored("hashes/*")) == 2


def test_the_newest_rows_are_held_out_and_a_stopped_run_keeps_its_rows(prefect_url, tmp_path):
    (whole := Shop(tmp_path / "whole")).sell(1, 2, 3)
    (shop := Shop(tmp_path / "stopped")).sell(3, 1, 2)
    by_time = ["tasks.main.group=null", "tasks.main.time=day"]
    expected = whole.retrain(*by_time)
    assert expected.refit_run
    with interrupted_after_round(1):
        shop.retrain(*by_time)
    shop.sell(4)
    assert shop.retrain(*by_time).weights_sha256 == expected.weights_sha256
    assert "Going on with the rows that were read on" in said(shop) and "Resuming run" in said(shop)
    # But for the reference rows.
    assert 0.9 * 800 < shop.retrain(*by_time, accept_data=True).challenger.rows["main"] < 800


def test_a_kill_after_the_decision_does_not_hide_new_rows(shop, monkeypatch):
    with pytest.raises(KeyboardInterrupt), Snapshots(load_config(shop.config), "retrain").held():
        raise KeyboardInterrupt
    shop.sell(18)
    monkeypatch.setattr(Ledger, "claim", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        shop.retrain()
    assert re.search("Going on with the rows.*3,600 rows", said(shop), re.DOTALL)


@pytest.mark.thorough
def test_train_resumes_on_its_rows_after_sigkill(train, postgres, tmp_path):
    (shop := Shop(tmp_path, postgres)).sell(1, 2, 3)
    long = ["training.max_epochs=60", "training.patience=60"]
    expected = train(shop.config, *long, f"store={tmp_path}/other")
    with Processes(tmp_path) as processes:
        command = [sys.executable, "-m", "shardfit", "train", shop.config, *(f"--set={each}" for each in long)]
        process = processes.start("train", *command)
        assert eventually(lambda: log_entries(shop.store, "round"), 300, 0.01), processes.log_of("train")
        kill_all_of(process)
    assert process.returncode == -signal.SIGKILL and not log_entries(shop.store, "model")
    shop.sell(4)
    assert train(shop.config, *long, "compute={workers: 2, device: cpu}").weights_sha256 == expected.weights_sha256
    assert train(shop.config).run != expected.run and "800 rows" in said(train)


def rows_given(shop, *overrides, ending, flow="train"):
    """The table then grows by a row."""
    with pytest.raises(ending), Snapshots(load_config(shop.config, overrides), flow).held() as config:
        rows = len(pd.read_parquet(config.tasks["main"].train[0]))
        shop.database.append("sales", month(1, rows=1))
        raise ending("The flow ends.")
    return rows


@pytest.fixture
def small(tmp_path):
    (shop := Shop(tmp_path)).database.append("sales", month(1, rows=1))
    return shop


@pytest.mark.parametrize(
    ("ending", "rows"),
    [
        (KeyboardInterrupt, [1, 1, 1]),
        (StoppedError, [1, 1, 1]),
        (WorkerLostError, [1, 1, 3]),
        (InputError, [1, 2, 3]),
        (DivergedError, [1, 2, 3]),
        (LeaseError, [1, 2, 3]),
    ],
)
def test_only_a_run_that_can_go_on_keeps_its_rows(small, ending, rows):
    assert [rows_given(small, ending=ending) for _ in rows] == rows


def test_a_pin_holds_for_one_flow_and_its_settings_until_it_lapses_or_is_damaged(small, monkeypatch):
    assert rows_given(small, ending=KeyboardInterrupt) == 1
    assert rows_given(small, "seed=1", ending=InputError) == 2
    assert rows_given(small, flow="retrain", ending=InputError) == 3
    assert rows_given(small, ending=LeaseError) == 1
    assert rows_given(small, "training.max_epochs=9", "compute.threads=1", ending=KeyboardInterrupt) == 1
    for path in small.stored("snapshots/*.parquet"):
        path.write_bytes(path.read_bytes()[:-1])
    assert rows_given(small, ending=KeyboardInterrupt) == 6
    monkeypatch.setattr(snapshots, "LONGEST_PIN", timedelta(0))
    assert rows_given(small, ending=InputError) == 7
    assert len(small.stored("snapshots/*.parquet")) == 1 and not small.stored("snapshots/pins/*")


def test_the_rows_are_private_even_in_a_store_that_was_open(small):
    small.sell(1)
    (home := small.store / "sample").mkdir(0o755, parents=True)
    assert shardfit.TaskManager(small.config).tasks[0].rows["train"] > 150
    modes = [
        stat.S_IMODE(path.stat().st_mode) for path in (home, home / "snapshots", *small.stored("snapshots/*.parquet"))
    ]
    assert modes == [0o700, 0o700, 0o600]


def test_dev_and_test_may_be_queries_beside_files_with_a_store_on_s3(train, bucket, tmp_path):
    (database := sqlite_at(tmp_path / "a.db")).append("t", shapes(100, seed=1))
    shapes(200).to_csv(tmp_path / "train.csv", index=False)
    splits = {"dev": database.query("SELECT * FROM t LIMIT 60"), "test": database.query("SELECT * FROM t")}
    result = train(settings_for(str(tmp_path / "train.csv"), **splits), f"store={bucket}")
    assert "200 train, 60 dev, 100 test rows" in said(train)
    assert shardfit.load(result.model).evaluate(shapes(100, seed=1)) == pytest.approx(result.metrics["main"]["test"])


def test_serve_tries_the_query_but_keeps_no_rows(small, capsys):
    _check_store_and_data(load_config(small.config))
    assert "would fail" not in capsys.readouterr().err
    _check_store_and_data(load_config(small.config, ["tasks.main.train.sql=SELECT * FROM sails"]))
    assert "no such table: sails" in " ".join(capsys.readouterr().err.split()) and not small.stored("snapshots")


def test_a_deployment_scores_the_query_and_holds_no_password(cli):
    query = {
        "sql": "SELECT *\nFROM t WHERE a LIKE 'x: %'",
        "url": "postgresql://me:hunter2@127.0.0.1/db?password=hunter2",
    }
    settings = settings_for("unused.csv")
    settings["tasks"]["main"]["train"] = query
    assert cli("init", write_config(settings, Path("a.yaml")), "--prefect")[0] == 0
    data = YAML(typ="safe").load(Path("prefect.yaml"))["deployments"][-1]["parameters"]["data"]
    assert data == query | {"url": "postgresql+psycopg://me@127.0.0.1/db"}


def test_a_query_is_scored_in_its_order(shop, cli):
    sql = "SELECT * FROM sales WHERE day LIKE '%-02-%' ORDER BY price DESC, rowid"
    frame = pd.DataFrame(shop.database.execute(sql), columns=month(1).columns)
    model, given = shardfit.load(shop.config), [shop.config, "sqlite:///shop.db", "--sql", sql]
    assert cli("predict", *given, "-o", "one.csv")[0] == cli("predict", *given, "--into", "scored")[0] == 0
    for found in (pd.read_csv("one.csv"), pd.read_parquet("scored")):
        pd.testing.assert_frame_equal(found, model.predict(frame))
    assert json.loads(cli("evaluate", *given, "--json")[1])["metrics"] == pytest.approx(model.evaluate(frame))
    assert shardfit.predict(shop.config, shop.database.query(sql), "scored").reused == 1
    shop.database.execute("DELETE FROM sales")
    result = shardfit.predict(shop.config, shop.database.query(sql), "scored")
    assert (result.reused, result.outputs) == (0, {"query": None}) and not list(Path("scored").rglob("*.parquet"))
    status, _, message = cli("predict", *given[:2])
    assert status == 2 and "Add the query" in message


def test_the_password_is_written_nowhere(prefect_url, recorded_tasks, postgres, tmp_path, caplog, capfd, monkeypatch):
    caplog.set_level(logging.INFO)
    monkeypatch.delenv("PGPASSWORD")
    (shop := Shop(tmp_path, postgres)).sell(1)
    password, errors = postgres.password, []
    Secret(value={"PGPASSWORD": password}).save("warehouse")
    shown, inline = "tracking={report: true, artifacts: true}", postgres.url.replace("@", f":{password}@")
    for url, message in {
        postgres.url: "cannot connect .* no password supplied.*PGPASSWORD",
        inline.replace("@", "x@"): "password authentication failed",
        inline.replace(":" + password, f":x@{password}"): "password authentication failed",
        f"{postgres.url}?password=x&{password}": "is no valid URL",
    }.items():
        with pytest.raises(InputError, match=message) as caught:
            shop.retrain(shown, f"tasks.main.train.url={url}")
        errors.append(caught.getrepr(style="native"))
    results = [
        shop.retrain(shown, f"tasks.main.train.url={inline}"),
        shop.retrain(shown, "credentials=warehouse"),
        shardfit.train(load_config(shop.config, [f"tasks.main.train.url={postgres.url}?password={password}"])),
        shardfit.predict(shop.config, Database(inline).query("SELECT * FROM sales"), tmp_path / "store" / "scored"),
    ]
    assert [each.decision for each in results[:2]] == ["promoted", "skipped"]

    runs = search(prefect_url, "flow_runs", sort="START_TIME_DESC", limit=8)
    ours = {"any_": [run["id"] for run in runs]}
    assert eventually(lambda: "Files to score" in json.dumps(search(prefect_url, "logs", logs={"flow_run_id": ours})))
    recorded = [search(prefect_url, kind, flow_runs={"id": ours}) for kind in ("artifacts", "task_runs")]
    logs = [caplog.text, capfd.readouterr(), search(prefect_url, "logs", logs={"flow_run_id": ours})]
    stored = [path.read_bytes() for path in shop.store.rglob("*") if path.is_file()]
    assert shop.stored("runs/*/report.html") and recorded[0] and "postgresql://***@127.0.0.1" in str(runs)
    assert password not in "\n".join(map(str, [*errors, *results, *runs, *recorded, *logs, *stored]))
