"""Segments, comparisons and reasons, against scikit-learn, the bootstrap and exact Shapley values."""

import json

import numpy as np
import pandas as pd
import pytest
from databases import sqlite_at
from endpoints import ask, endpoint
from manual import ROOT
from oracles import effects_by_column, exact_shapley
from own_modules import job_for, write_points
from samples import TINY_ENCODER, settings_for, shapes, write, write_config
from sklearn.metrics import accuracy_score, log_loss, roc_auc_score
from table_jobs import quick_job, reviews

import shardfit
from shardfit import InputError

INPUTS = ["width", "mass", "colour"]
MODULE = "own_modules:Regional"


@pytest.fixture(scope="module")
def models(train, tmp_path_factory):
    job = quick_job(shapes(600).drop(columns="price"), tmp_path_factory.mktemp("analysis") / "a.csv")
    return [train(job, f"seed={seed}", f"training.max_epochs={epochs}").model for seed, epochs in [(0, 1), (1, 3)]]


def test_segments_have_scikit_learns_metrics(models, cli, tmp_path):
    rows = shapes(300, seed=1).assign(shop=["[b]1", "2", None] * 100)
    model = shardfit.load(models[1])
    printed = json.loads(
        cli("evaluate", models[1], write(rows, tmp_path / "b.csv"), "--by=shop", "--by=colour", "--json")[1]
    )
    found = model.evaluate(rows, by=["shop", "colour"])
    assert printed["segments"] == found.pop("segments") and printed["metrics"] == found == model.evaluate(rows)
    for column, segments in printed["segments"].items():
        groups = dict(list(model.predict(rows).fillna("(missing)").groupby(column)))
        assert segments.keys() == groups.keys()
        for value, own in groups.items():
            expected = [len(own), accuracy_score(own.label, own.prediction), log_loss(own.label, own.probability_small)]
            assert [segments[value][name] for name in ("rows", "accuracy", "loss")] == pytest.approx(expected)
    assert "[b]1" in cli("evaluate", models[1], "b.csv", "--by=shop")[1]


def test_by_none_gives_no_segments(models):
    model = shardfit.load(models[0])
    assert model.evaluate(shapes(30), by=None) == model.evaluate(shapes(30))


def test_bad_segments_are_refused(models):
    model = shardfit.load(models[0])
    with pytest.raises(InputError, match=r"lacks the column 'color'. Did you mean 'colour'"):
        model.evaluate(shapes(30), by="color")
    with pytest.raises(InputError, match="over 1,000 values"):
        model.evaluate(shapes(1100).assign(id=range(1100)), by="id")


def test_the_interval_is_near_the_paired_bootstraps(models, cli, tmp_path):
    rows = shapes(1500, seed=2)
    found = json.loads(cli("compare", *models, write(rows, tmp_path / "b.csv"), "--json")[1])
    assert found == shardfit.compare(models[0], shardfit.load(models[1]), rows)
    a, b = (shardfit.load(each).predict(rows) for each in models)
    assert (found["rows"], found["changed"]) == (1500, pytest.approx((a.prediction != b.prediction).mean()))
    truth = (rows.label == "big").to_numpy()

    def aucs(places):
        return [roc_auc_score(truth[places], each.probability_big.to_numpy()[places]) for each in (a, b)]

    assert [found["auc"]["a"], found["auc"]["b"]] == pytest.approx(aucs(slice(None)))
    gaps = [np.diff(aucs(places)) for places in np.random.default_rng(0).integers(1500, size=(100, 1500))]
    low, high = found["auc"]["interval"]
    assert (low + high) / 2 == pytest.approx(found["auc"]["b"] - found["auc"]["a"])
    assert high - low == pytest.approx(4 * np.std(gaps), rel=0.3)
    assert "better" in cli("compare", *models, "b.csv")[1]
    assert shardfit.compare(models[0], models[0], rows)["loss"]["interval"] == [0, 0]


def test_reasons_are_near_exact_shapley_values_and_add_up(models):
    model = shardfit.load(models[1])
    rows = shapes(25, seed=3)[INPUTS]
    found = model.predict(rows, reasons=9)
    assert set(found.explained) == {"probability_small"} and "reason_4" not in found
    effects = effects_by_column(found)[INPUTS]
    assert list(effects.sum(axis=1) + found.typical) == pytest.approx(list(found.probability_small), abs=1e-6)
    assert (found.effect_1.abs() >= found.effect_2.abs()).all()
    exact = exact_shapley(lambda mixed: model.predict(mixed).probability_small, rows, shapes(600))
    assert (effects - exact).abs().to_numpy().mean() < 0.15 * exact.abs().to_numpy().mean()
    assert model.predict(rows[:0], reasons=1).columns[-1] == "effect_1"


def test_the_command_and_the_endpoint_give_the_same_reasons(models, cli, tmp_path):
    rows = shapes(4, seed=3)[INPUTS]
    cli("predict", models[1], write(rows, tmp_path / "b.csv"), "--reasons", 2, "-o", "out.parquet")
    written = pd.read_parquet("out.parquet").drop(columns=INPUTS)
    row = rows.to_dict("records")[2]
    with endpoint(models[1]) as client:
        assert ask(client, [row], reasons=2).json()["predictions"] == [pytest.approx(dict(written.iloc[2]), abs=1e-6)]
        assert [ask(client, [row], reasons=each).status_code for each in (-1, "3", [], 0)] == [422, 422, 422, 200]
        assert ask(client, [row] * 1001, reasons=1).status_code == 413


@pytest.mark.parametrize(
    ("task", "change"),
    [
        ({"type": "regression", "quantiles": [0.2, 0.8]}, lambda rows: 9 * (rows.label == "yes") + rows.width),
        ({"type": "multilabel"}, lambda rows: rows.label + np.where(rows.width > 0, ";wide", "")),
        ({"type": "classification"}, lambda rows: rows.label.where(rows.width < 1, "wide")),
    ],
)
def test_each_type_of_table_has_all_three(train, models, tmp_path, task, change):
    days = pd.date_range("2024-01-01", periods=300).astype(str).to_numpy()[np.random.default_rng(0).permutation(300)]
    rows = reviews(300).assign(label=change, day=days, gap=[1.5, None, 2.5] * 100)
    model = shardfit.load(train(quick_job(rows, tmp_path / "a.csv", **task)).model)
    found = model.predict(rows[:20], reasons=4)
    explained = [found.at[row, name] for row, name in found.explained.items()]
    effects = effects_by_column(found)
    assert set(effects) == {"width", "review", "day", "gap"}
    assert list(effects.sum(axis=1) + found.typical) == pytest.approx(explained, abs=1e-5)
    assert effects.abs().mean().idxmax() in ("review", "width")
    segment = model.evaluate(rows, by="gap")["segments"]["gap"]["1.5"]
    assert segment == pytest.approx({"rows": 100, **model.evaluate(rows[::3])})
    assert shardfit.compare(model, model, rows)["changed"] == 0
    if task["type"] != "classification":
        with pytest.raises(InputError, match="Give two of the same"):
            shardfit.compare(model, models[0], rows)


def test_sentences_have_segments_and_comparisons_but_no_reasons(train, cli, tmp_path):
    job = settings_for(str(ROOT / "configs/examples/requests.conll"), None, type="tagging")
    job |= {"store": str(tmp_path), "model": {"encoder": TINY_ENCODER}}
    trained = train(job, "training.max_epochs=1").model
    model = shardfit.load(trained)
    rows = pd.DataFrame({"tokens": ["to Oslo", "a b c"] * 15, "labels": ["O O", "O O O"] * 15, "app": ["x", "y"] * 15})
    assert model.evaluate(rows, by="app")["segments"]["app"]["y"] == pytest.approx(
        {"rows": 15, **model.evaluate(rows[1::2])}
    )
    assert shardfit.compare(model, model, rows)["rows"] == 30
    database = sqlite_at(tmp_path / "shop.db")
    assert cli("predict", trained, job["tasks"]["main"]["train"], "--to-sql", database.url, "--table", "tags")[0] == 0
    stored = database.execute("SELECT tokens, prediction FROM tags")
    assert stored and all(len(json.loads(tokens)) == len(json.loads(tags)) for tokens, tags in stored)
    with pytest.raises(InputError, match="the task's type is tagging"):
        model.predict(rows, reasons=1)


@pytest.mark.thorough
def test_a_module_has_segments_by_a_key_of_its_items_and_comparisons(train, tmp_path):
    files = write_points(tmp_path / "points", ["north", "south"], rows=20)
    job = job_for(tmp_path, MODULE, files)
    a, b = (shardfit.load(train(job, f"seed={seed}").model, module=MODULE) for seed in (0, 1))
    north = a.evaluate(tmp_path / "points" / "*" / "north.npy")
    assert a.evaluate(files, by="region")["segments"]["region"]["north"] == pytest.approx({"rows": 40, **north})
    found = shardfit.compare(a, b, files)
    low, high = found["loss"]["interval"]
    assert low < b.evaluate(files)["loss"] - a.evaluate(files)["loss"] < high
    assert found["changed"] == (a.predict(files).prediction != b.predict(files).prediction).mean()
    with pytest.raises(InputError, match="An item lacks 'shop'"):
        a.evaluate(files, by="shop")
    with pytest.raises(InputError, match="the task's type is torch"):
        a.predict(files, reasons=1)


@pytest.mark.thorough
def test_compare_follows_a_configs_directions_and_a_module_writes_to_a_database(train, cli, tmp_path):
    files = write_points(tmp_path / "points", ["north", "south"], rows=200)
    job = job_for(tmp_path, MODULE, files)
    untrained = train(job, "training.optimizer.lr=1e-9").model
    job["training"] |= {"optimizer": {"lr": 0.02}, "directions": {"accuracy": "lower"}}
    config = write_config(job, tmp_path / "own.yaml")
    shardfit.retrain(config)
    lines = [line.split() for line in cli("compare", untrained, config, files, "--module", MODULE)[1].splitlines()]
    verdicts = {words[0]: words[-1] for words in lines if words}
    assert (verdicts["loss"], verdicts["accuracy"]) == ("better", "worse")

    database = sqlite_at(tmp_path / "shop.db")
    assert cli("predict", config, files, "--to-sql", database.url, "--table", "scored")[0] == 0
    assert database.execute("SELECT count(prediction), min(model_version) FROM scored") == [(800, 1)]
