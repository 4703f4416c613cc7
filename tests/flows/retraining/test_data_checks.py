"""Broken data stops a retrain before training, and ordinary data does not."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from corpus import as_columns, as_frame, requests, text_job
from samples import Project, log_entries, said, shapes, write

import shardfit
from shardfit import InputError
from shardfit.flows.retraining.ledger import Ledger


def month(number, rows=200):
    """Sales follow the season's temperature, the price and the kind of shop."""
    random = np.random.default_rng(number)
    frame = pd.DataFrame(
        {
            "day": (pd.Timestamp(2023, 1, 1) + pd.DateOffset(months=number - 1)).strftime("%Y-%m-15"),
            "month": (number - 1) % 12 + 1,
            "temp": (12 - 9 * np.cos(number / 2) + random.normal(0, 2, rows)).round(1),
            "price": random.uniform(5, 15, rows).round(2),
            "stock": random.uniform(5, 15, rows).round(2),
            "shop": random.choice(["mall", "street", "station"], rows),
        }
    )
    sales = 200 + 4 * frame.temp - 10 * frame.price + 30 * (frame.shop == "mall") + random.normal(0, 3, rows)
    return frame.assign(sales=sales.round(1))


class Shop(Project):
    def retrain(self, *overrides, **waivers):
        return super().retrain("tasks.main.type=regression", "tasks.main.target=sales", *overrides, **waivers)

    def export(self, months, change=lambda rows: rows):
        for number in months:
            write(change(month(number)), self.data / f"{number:02}.csv")


@pytest.fixture(scope="module")
def original(prefect_url, tmp_path_factory):
    shop = Shop(tmp_path_factory.mktemp("shop"))
    shop.export(range(1, 6))
    assert shop.retrain("training.max_epochs=6").decision == "promoted"
    return shop


@pytest.fixture
def shop(original, tmp_path):
    """Its champion was trained on the first five months."""
    shutil.copytree(original.folder, tmp_path, dirs_exist_ok=True)
    return Shop(tmp_path)


class PassedTheChecks(Exception):
    pass


@pytest.fixture
def no_training(monkeypatch):
    def refuse(*_):
        raise PassedTheChecks

    monkeypatch.setattr(Ledger, "claim", refuse)


def mixed(values):
    return np.random.default_rng(0).permutation(values)


NEWEST, ALL = [6], range(1, 7)
BROKEN = {
    "target x100": (NEWEST, lambda f: f.eval("sales = sales * 100"), r"06\.csv: the target 'sales' lay between \d+"),
    "target / 10": (NEWEST, lambda f: f.eval("sales = sales / 10"), r"06\.csv: the target 'sales' has changed its sc"),
    "pounds": (NEWEST, lambda f: f.eval("price = price * 2.2"), "'price' has changed its scale: .* was .* now 2"),
    "Fahrenheit": (NEWEST, lambda f: f.eval("temp = temp * 1.8 + 32"), r"06\.csv: the column 'temp'"),
    "x3 everywhere": (ALL, lambda f: f.eval("temp = temp * 3"), "the column 'temp' has changed its (scale|unit)"),
    "empty": (ALL, lambda f: f.assign(price=np.nan), r"01\.csv and 5 more: .*'price' was empty in 0% .* in 100%"),
    "placeholder": (NEWEST, lambda f: f.assign(shop="N/A"), "'shop' was empty or 'N/A'"),
    "constant": (NEWEST, lambda f: f.assign(price=10), "'price' has gone constant: 10 was"),
    "one category": (NEWEST, lambda f: f.assign(shop="mall"), "'shop' has gone constant: 'mall' was in 3"),
    "recoded": (NEWEST, lambda f: f.assign(shop=f.shop.str.upper()), "'shop' had values such as"),
    "swapped": (NEWEST, lambda f: f.assign(price=f.sales, sales=f.price), "has traded places with"),
    "1970": (NEWEST, lambda f: f.assign(day="1970-01-01"), "'day' lay between 2023-01-15 and 2023-05-15"),
    "three rows": (NEWEST, lambda f: f[:3].eval("sales = sales * 100"), r"06\.csv: the target 'sales'"),
    "late targets as 0": (NEWEST, lambda f: f.assign(sales=f.sales.where(f.index < 170, 0)), "'sales' is 0 in 15%"),
    "end of a file": ([5], lambda f: pd.concat([f, month(6, 30).assign(price=np.nan)]), "30 new rows: .*'price' was"),
}
ORDINARY = {
    "a new season": (range(6, 9), lambda f: f),
    "a fault in a column that does not matter": (NEWEST, lambda f: f.assign(stock=10)),
    "many equal rows": (NEWEST, lambda f: pd.concat([f, f.iloc[[0] * 30].assign(stock=range(30))])),
    "a small file": (NEWEST, lambda f: f[:12]),
    "dearer by a fifth": (ALL, lambda f: f.eval("price = price * 1.2").eval("sales = sales * 1.2")),
    "a new category": (NEWEST, lambda f: f.assign(shop="airport")),
    "a harmless column": (ALL, lambda f: f.assign(note=mixed(f.shop), exported_on="2024-01-02")),
}


@pytest.mark.parametrize("case", BROKEN)
def test_broken_data_stops_the_night_by_name(shop, case):
    months, change, message = BROKEN[case]
    shop.export(months, change)
    runs = len(log_entries(shop.store, "start"))
    with pytest.raises(InputError, match=f"(?s)version 1 stays.*{message}.*--accept-data"):
        shop.retrain()
    assert len(log_entries(shop.store, "start")) == runs


@pytest.mark.parametrize("case", ORDINARY)
def test_an_ordinary_night_passes_the_checks(shop, no_training, case):
    shop.export(*ORDINARY[case])
    with pytest.raises(PassedTheChecks):
        shop.retrain()


def test_a_window_may_slide_but_not_shrink_to_a_fraction(shop, no_training):
    shop.export(NEWEST)
    (shop.data / "01.csv").unlink()
    with pytest.raises(PassedTheChecks):
        shop.retrain()
    for number in (2, 3, 4):
        (shop.data / f"0{number}.csv").unlink()
    with pytest.raises(InputError, match=r"'05\.csv', '06\.csv'\): most rows are gone: .* now there are 400"):
        shop.retrain()
    with pytest.raises(PassedTheChecks):
        shop.retrain("retrain.min_kept_rows=0.3")


@pytest.mark.parametrize(
    ("case", "setting"),
    [
        ("pounds", "max_scale_change=3"),
        ("empty", "max_missing_rise=1"),
        ("recoded", "max_unseen_share=1"),
        ("constant", "unchecked=price"),
    ],
)
def test_a_limit_can_be_widened(shop, no_training, case, setting):
    months, change, _ = BROKEN[case]
    shop.export(months, lambda rows: change(rows) if case != "empty" else rows.assign(stock=np.nan))
    with pytest.raises(PassedTheChecks):
        shop.retrain(f"retrain.{setting}")


def test_a_file_that_loses_its_targets_is_not_dropped_quietly(shop):
    shop.export(NEWEST, lambda rows: rows.assign(sales=np.nan))
    with pytest.raises(InputError, match=r"06\.csv: the target 'sales' was empty in 0 rows"):
        shop.retrain("tasks.main.drop_unlabelled=true")


def test_acceptance_holds_for_that_data_alone(shop, cli):
    command = ["retrain", shop.config, "--set", "tasks.main.type=regression", "--set", "tasks.main.target=sales"]
    shop.export(ALL, lambda rows: rows.eval("sales = sales * 100"))
    status, _, message = cli(*command)
    assert status == 2 and "the target 'sales'" in message
    assert "Rejected" in cli(*command, "--accept-data", "--set", "retrain.margin=1e9")[1]
    assert shop.retrain().decision == "promoted" and "Accepted: " in said(shop)
    shop.export([7], lambda rows: rows.eval("sales = sales * 10000"))
    with pytest.raises(InputError, match=r"07\.csv"):
        shop.retrain()


AFTER_TRAINING = {
    "swapped look-alikes": (ALL, lambda f: f.assign(price=f.stock, stock=f.price)),
    "misjoined": (ALL, lambda f: f.assign(price=mixed(f.price))),
    "shuffled labels": (NEWEST, lambda f: f.assign(sales=mixed(f.sales))),
    "mirrored labels": (ALL, lambda f: f.assign(sales=400 - f.sales)),
}


@pytest.mark.parametrize("case", AFTER_TRAINING)
def test_what_the_checks_cannot_see_stops_at_the_gate(shop, case):
    shop.export(*AFTER_TRAINING[case])
    with pytest.raises(InputError, match="version 1 stays"):
        shop.retrain("retrain.unchecked=sales", "training.max_epochs=6")
    assert shop.registry.waiting().outcome == "stopped"


def test_the_new_rows_of_a_snapshot_are_checked_on_their_own(shop):
    shop.export(range(1, 5), lambda rows: rows.eval("stock = stock + 1"))
    write(pd.concat([month(5).eval("stock = stock + 1"), month(6, 40).assign(price=np.nan)]), shop.data / "05.csv")
    with pytest.raises(InputError, match=r"05\.csv, in its 40 new rows: the column 'price' was empty"):
        shop.retrain()


def test_an_id_that_only_one_class_has_is_a_leak(prefect_url, tmp_path):
    project = Project(tmp_path)
    project.add_rows(300)
    project.retrain()
    rows = pd.read_csv(project.data / "0.csv")
    write(rows.assign(case_id=rows.index.where(rows.label == "big")), project.data / "0.csv")
    assert "leans on the new column 'case_id'" in project.retrain().reason


def test_a_leak_that_needs_two_columns_is_held(prefect_url, tmp_path):
    shop, settings = Shop(tmp_path), ["training.max_epochs=12", "model={hidden: [], dropout: 0, numeric: standard}"]
    rows = month(1, 1500).assign(sales=lambda f: 100 + 10 * f.price + np.random.default_rng(0).normal(0, 25, 1500))
    write(rows, shop.data / "a.csv")
    shop.retrain(*settings)
    write(rows.eval("margin = sales - 10 * price"), shop.data / "a.csv")
    result = shop.retrain(*settings)
    assert result.decision == "held" and "leans on the new column 'margin'" in result.reason


def test_texts_and_sentences_are_checked_too(prefect_url, tmp_path):
    job = text_job(tmp_path, "intent", "entities", count=300)
    assert shardfit.retrain(job, ["training.max_epochs=3"]).decision == "promoted"
    texts, tags = (tmp_path / name for name in ("new.csv", "new.conll"))
    for task, path in {"intent": texts, "entities": tags}.items():
        job["tasks"][task]["train"] = [job["tasks"][task]["train"], str(path)]
    new = as_frame(requests(100, seed=7))
    write(new.assign(message=new.message.map(lambda text: text[::-1] + " zzz")), texts)
    lines = as_columns(requests(100, seed=7)).splitlines()
    tags.write_text(
        "\n".join(line and f"{line.split()[0]}\t" + "\t".join([*line.split()[1:-1], "O"]) for line in lines)
    )
    with pytest.raises(InputError) as raised:
        shardfit.retrain(job)
    assert re.search(r"new\.csv.*: the column 'message' has other words", str(raised.value))
    assert re.search(r"new\.conll.*: the target 'labels' has gone constant: 'O'", str(raised.value))


def test_prediction_names_a_broken_column_and_strict_refuses_it(shop, cli):
    model = shop.registry.find().folder
    write(month(6), Path("good.csv"))
    write(month(6).eval("price = price * 100"), Path("bad.csv"))
    assert cli("predict", model, "good.csv", "--strict")[::2] == (0, "")
    status, out, message = cli("predict", model, "bad.csv")
    assert (status, len(out.splitlines())) == (0, 201) and "bad.csv: the column 'price' has changed its" in message
    assert cli("predict", model, "bad.csv", "--strict")[:2] == (2, "")
    options = {"data": ["good.csv", "bad.csv"], "into": "scored", "compute": {"engine": "inline"}}
    shardfit.predict(str(model), **options)
    ((source, (warning,)),) = json.loads(Path("scored/_predictions.json").read_text())["warnings"].items()
    assert source.endswith("bad.csv") and "'price'" in warning
    for into in ("scored", "fresh"):
        with pytest.raises(InputError, match="the column 'price'"):
            shardfit.predict(str(model), **options | {"into": into}, strict=True)
    assert not Path("fresh/bad.csv").exists()


def test_one_wild_value_moves_a_prediction_little_and_is_named(shop, caplog):
    model, rows = shardfit.load(shop.registry.find().folder.url), month(5)
    wild = model.predict(rows.assign(stock=[999_999, *rows.stock[1:]])).prediction
    assert abs(wild[0] - model.predict(rows).prediction[0]) < rows.sales.std()
    assert "1 row had a value of 'stock' far outside" in caplog.text
    assert model.predict(rows.assign(price=1e6, temp=-1e6)).prediction.min() > 0


def test_a_small_table_that_is_drawn_afresh_is_not_taken_for_the_old_rows(prefect_url, tmp_path):
    project = Project(tmp_path)
    project.add_rows(300)
    project.retrain()
    write(shapes(2000).drop(columns="price"), project.data / "0.csv")
    assert project.retrain().champion_on_new_rows["main"]["rows"] > 1500
