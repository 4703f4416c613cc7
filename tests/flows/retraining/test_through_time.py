"""Nights that follow the data through time: the choice of a half-life, the gate's weights, and incremental updates."""

import numpy as np
import pandas as pd
import pytest
from corpus import text_job
from oracles import on
from own_modules import job_for, write_points
from samples import interrupted_after_round, settings_for, write
from table_jobs import reviews

import shardfit
from shardfit import InputError, load_config
from shardfit.data.rows.keyed_rows import KeyedRows
from shardfit.data.rows.marks import RowMark, has
from shardfit.flows.retraining import updates
from shardfit.flows.runtime.progress import listening
from shardfit.kinds.module.rows import ItemRows
from shardfit.storage.registry.registry import Registry

pytestmark = pytest.mark.usefixtures("prefect_url")

INCREMENTAL = "retrain.incremental=true"
ROWS_A_DAY = 100


def sales(start, stop, turn=np.inf, *, dated=False):
    """From the row `turn` on, `price` has the opposite effect."""
    random = np.random.default_rng(start)
    places = np.arange(start, stop)
    rows = pd.DataFrame(
        {"price": random.normal(size=len(places)).round(4), "shop": random.choice(["a", "b"], len(places))}
    )
    effect = np.where(places < turn, 2, -2) * rows.price + (rows.shop == "a")
    rows["units"] = (10 + effect + random.normal(0, 0.5, len(places))).round(3)
    if dated:
        rows["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(places // ROWS_A_DAY, "D")
    return rows


class Team:
    def __init__(self, folder, target="units", **task):
        self.data = folder / "data"
        self.data.mkdir(parents=True)
        self.job = settings_for(str(self.data / "*.csv"), target, **{"type": "regression"} | task) | {
            "store": str(folder / "store"),
            "model": {"hidden": [16], "dropout": 0, "numeric": "standard"},
            "training": {"max_epochs": 3, "batch_size": 64, "optimizer": {"lr": 0.02}},
            "parallel": {"replicas": 1, "shards_per_epoch": 1, "partitions": 1},
        }

    def add(self, rows):
        write(rows, self.data / f"{len(list(self.data.iterdir()))}.csv")

    def retrain(self, *overrides):
        events = []
        with listening(events.append):
            result = shardfit.retrain(self.job, overrides)
        self.said = "\n".join(map(str, events))
        return result

    @property
    def registry(self):
        return Registry(load_config(self.job))

    @property
    def rows(self):
        return KeyedRows(self.registry.home, self.registry.decisions[-1].rows["main"])


def rmse(result, rows):
    return np.sqrt(np.mean((shardfit.load(result.model).predict(rows).prediction - rows.units) ** 2))


@pytest.mark.parametrize(
    "dated", [True, pytest.param(False, marks=pytest.mark.thorough)], ids=["by date", "by arrival"]
)
def test_the_newest_rows_choose_a_half_life_and_the_next_night_keeps_it(tmp_path, dated):
    team = Team(tmp_path, ignore=["day"] * dated, time="day" if dated else None)
    for start in range(0, 3000, 600):
        team.add(sales(start, start + 600, 2100, dated=dated))
    assert rmse(team.retrain(), sales(4000, 4500, 2100)) < 0.7
    assert "The half-life is 4% of the rows" in team.said
    team.add(sales(3000, 3100, 2100, dated=dated))
    assert team.retrain().decision == "promoted"
    assert "Trying" not in team.said and team.rows.index().half_life == "4%"


def test_steady_data_keeps_all_rows_alike(tmp_path):
    results = []
    for half_life in ("auto", None):
        team = Team(tmp_path / str(half_life), half_life=half_life)
        team.add(sales(0, 2500, dated=True))
        results.append(team.retrain())
        assert ("All rows count alike" in team.said) == bool(half_life)
    assert results[0].weights_sha256 == results[1].weights_sha256


@pytest.mark.parametrize(("key", "half_life"), [("half_life", 400), ("window", np.inf)])
def test_the_gate_counts_old_rows_as_training_does(tmp_path, key, half_life):
    team = Team(tmp_path, time="day", **{key: "4d" if key == "half_life" else "10d"})
    rows = sales(0, 2000, dated=True)
    team.add(rows)
    first = team.retrain()
    reference = rows[has(team.rows.marks()[:], RowMark.REFERENCE)]
    team.add(sales(2000, 2300, dated=True))
    team.retrain()
    weights = 0.5 ** ((19 - reference.index // ROWS_A_DAY) * ROWS_A_DAY / half_life)
    weights = np.where((key == "window") & (reference.index < 1300), 0, weights)
    errors = (shardfit.load(first.model).predict(reference).prediction.to_numpy() - reference.units).abs()
    found = team.registry.decisions[-1].on_old_rows["main"]
    assert found.rows == np.count_nonzero(weights)
    assert found.champion == pytest.approx(np.average(errors, weights=weights), rel=1e-3)


@pytest.mark.parametrize("dated", [True, pytest.param(False, marks=pytest.mark.thorough)], ids=["by date", "at random"])
def test_an_update_learns_a_new_category_and_resumes_to_the_same_weights_on_other_workers(tmp_path, cluster, dated):
    new = sales(3000, 3200, dated=dated)
    new.loc[::3, "shop"] = "c"
    new.loc[::3, "units"] += 3
    results = []
    for name in ("whole", "killed"):
        team = Team(tmp_path / name, half_life=None, refit=dated)
        # With fewer, the update ends before it has told the new shop from the new dates, and is held.
        team.job["training"]["max_epochs"] = 8
        team.add(sales(0, 3000, dated=dated))
        first = team.retrain(INCREMENTAL)
        learnt = team.rows.lineage().learnt_keys(is_refit=dated)[:]
        team.add(new)
        if name == "killed":
            with interrupted_after_round(4):
                team.retrain(INCREMENTAL)
        workers = [on(cluster)] if name == "killed" and dated else []
        results.append(team.retrain(INCREMENTAL, *workers))
    result = results[1]
    assert result.weights_sha256 == results[0].weights_sha256
    assert result.decision == "promoted", result.reason
    assert "incremental update of version 1" in result.reason
    assert 200 < result.rows["main"] < first.rows["main"] / 2
    assert rmse(result, new[::3]) < 1 < 2 < rmse(first, new[::3])
    lineage = team.rows.lineage()
    assert not np.isin(lineage.keys_marked(RowMark.DEV | RowMark.REFERENCE)[:], learnt).any()
    assert np.isin(learnt, lineage.trained_keys()[:]).all()


def test_an_update_learns_a_new_label_and_keeps_the_old_words(tmp_path):
    team = Team(tmp_path, "label", type="classification", text="review", refit=False)
    old = reviews(1500)
    old.loc[:1, "review"] = "a seldom word"
    team.add(old)
    first = team.retrain(INCREMENTAL)
    new = reviews(200, seed=1)
    new.loc[::2, ["review", "label"]] = [[f"it came torn and number {n} was late", "lost"] for n in range(100)]
    team.add(new)
    result = team.retrain(INCREMENTAL, "retrain.max_unseen_share=1")
    assert "incremental update" in result.reason
    before, after = (shardfit.load(each.model) for each in (first, result))
    assert (after.predict(new).prediction == new.label).mean() > 0.9
    (known,), (kept,) = (model.network.tasks["main"].features.texts for model in (before, after))
    assert set(known.ngrams) < set(kept.ngrams)


def test_texts_and_sentences_are_updated_together_under_a_half_life(tmp_path):
    def night(count):
        job = text_job(tmp_path, "intent", "entities", count=count)
        job |= {"parallel": {"replicas": 1, "shards_per_epoch": 1}, "retrain": {"incremental": True}}
        return shardfit.retrain(job, ["tasks.intent.half_life=400", "tasks.entities.half_life=400"])

    first = night(500)
    result = night(560)
    assert "incremental update" in result.reason
    assert all(result.rows[task] < first.rows[task] * 0.6 for task in ("intent", "entities"))


def test_a_night_says_why_it_trains_from_scratch(tmp_path, monkeypatch):
    team = Team(tmp_path, half_life=None, refit=False)
    old = sales(0, 1000)
    team.add(old)
    team.retrain(INCREMENTAL)

    def reason_with(rows, *overrides):
        team.add(rows)
        result = team.retrain(INCREMENTAL, "retrain.margin=-1", *overrides)
        assert result.decision == "promoted"
        return result.reason

    assert "incremental update" in reason_with(sales(1000, 1600))
    assert "fallen behind. They added 600 rows to the 1,000" in reason_with(sales(1600, 1700))
    write(old.assign(units=old.units + (old.index < 3)), team.data / "0.csv")
    assert "history was rewritten. 3 old rows have another 'units'" in reason_with(sales(1700, 1800))
    assert "Training starts from scratch" in team.said
    with monkeypatch.context() as patch:
        patch.setattr(updates, "_RATE_FACTORS", (1000, 2000))
        assert "an update did not pass the gate" in reason_with(sales(1800, 1900))
        patch.setattr(updates, "_RATE_FACTORS", (1e30, 1e30))
        assert "an update failed" in reason_with(sales(3000, 3050))
    assert "the settings or the code have changed" in reason_with(sales(1900, 2000), "seed=1")
    assert "'shop' is now ignored" in reason_with(sales(2000, 2100), "seed=1", "tasks.main.ignore=[shop]")


def test_a_full_training_that_loses_to_the_updates_is_no_broken_data(tmp_path):
    team = Team(tmp_path, half_life=None, refit=False)
    # One such epoch ends far from the best weights, so each update gains.
    team.job["training"] = {"max_epochs": 1, "batch_size": 64, "optimizer": {"lr": 0.006}}
    old = sales(0, 3000)
    team.add(old)
    team.retrain(INCREMENTAL)
    team.add(sales(3000, 3400))
    updated = team.retrain(INCREMENTAL)

    write(old.assign(units=old.units + (old.index < 3)), team.data / "0.csv")
    team.add(sales(3400, 3800))
    result = team.retrain(INCREMENTAL)
    assert result.decision == "promoted"
    assert "from scratch did not pass the gate. It was due because history was rewritten" in result.reason
    later = sales(9000, 10000)
    assert rmse(result, later) < rmse(updated, later)


def test_broken_new_rows_stop_an_incremental_night(tmp_path):
    team = Team(tmp_path, half_life=None, refit=False)
    team.add(sales(0, 1500))
    team.retrain(INCREMENTAL)
    broken = sales(1500, 2000)
    team.add(broken.assign(units=broken.units.to_numpy()[::-1]))
    with pytest.raises(InputError, match="looks broken"):
        team.retrain(INCREMENTAL)


def test_a_module_is_updated_with_its_new_items(tmp_path):
    job = job_for(tmp_path, "own_modules:Points", write_points(tmp_path / "data", ["0"], rows=600))
    job |= {"parallel": {"replicas": 1, "shards_per_epoch": 1}, "retrain": {"incremental": True}}
    first = shardfit.retrain(job)
    write_points(tmp_path / "data", ["1"], rows=40, seed=1)
    result = shardfit.retrain(job)
    assert result.decision == "promoted" and "incremental update" in result.reason
    assert 80 < result.rows["main"] < first.rows["main"] / 2
    assert result.metrics["main"]["dev"]["loss"] < first.metrics["main"]["dev"]["loss"]


@pytest.mark.thorough
def test_the_window_of_a_module_keeps_the_newest_files_of_each_class(tmp_path):
    job = job_for(tmp_path, "own_modules:Points", write_points(tmp_path / "data", range(100), rows=8))
    job |= {"parallel": {"replicas": 1, "shards_per_epoch": 1}, "retrain": {"margin": -1}}
    shardfit.retrain(job)
    assert shardfit.retrain(job, ["tasks.main.window=80"]).decision == "promoted"
    registry = Registry(load_config(job))
    kept = ItemRows.of(KeyedRows(registry.home, registry.decisions[-1].rows["main"])).having(
        RowMark.TRAIN | RowMark.DEV
    )
    assert sorted(int(file.path.stem) for file in kept.files) == sorted([*range(60, 100)] * 2)

    few = job_for(tmp_path / "few", "own_modules:Points", write_points(tmp_path / "few", ["0"], rows=50), window=50)
    with pytest.raises(InputError, match="would be whole classes"):
        shardfit.train(few)
