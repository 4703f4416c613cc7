"""Neither model is judged on rows that it trained on, and the figures of a retrain are honest."""

import errno
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from samples import Project, said, settings_for, shapes, shapes_job, write
from sklearn.metrics import accuracy_score, roc_auc_score
from stored_formats import STORED

import shardfit
from shardfit import InputError, StoreError
from shardfit.data.rows.keyed_rows import KeyedRows
from shardfit.data.rows.marks import RowMark, has
from shardfit.flows.retraining import night
from shardfit.learning.metrics.optimism import HalfScores, optimism_of
from shardfit.promotion.gate import decide
from shardfit.storage.registry.registry import Registry


@pytest.fixture
def project(prefect_url, tmp_path):
    return Project(tmp_path)


def dev_rows(registry, decision=-1):
    """The places in the files of a challenger's dev rows, and of those among them that the gate used."""
    rows = KeyedRows(registry.home, registry.decisions[decision].rows["main"])
    index = rows.index()
    marks = rows.marks()[:]
    if index.training_file_rows < index.rows:
        marks = marks[index.training_file_rows :]
    return tuple(set(np.flatnonzero(has(marks, mark)).tolist()) for mark in (RowMark.DEV, RowMark.FAIR))


def table(rows, seed=0):
    random = np.random.default_rng(seed)
    return (
        shapes(rows, seed).drop(columns="price").assign(tenure=random.integers(40, size=rows), size=random.random(rows))
    )


EXPORTS = {
    "an export date": lambda rows, night: rows.assign(exported_on=f"2024-05-0{night}"),
    "tenure ticks": lambda rows, night: rows.assign(tenure=rows.tenure + night),
    "some tenures tick": lambda rows, night: rows.assign(tenure=rows.tenure + night * (rows.colour == "red")),
    "float32": lambda rows, night: rows.astype({"size": "float32", "mass": "float32"} if night > 1 else {}),
}


@pytest.mark.parametrize("export", EXPORTS.values(), ids=EXPORTS)
def test_old_rows_keep_their_sides_in_a_new_export(project, export):
    rows, pattern = table(700), "tasks.main.train=data/*"
    write(export(rows[:500], 1), project.data / "all.parquet")
    project.retrain(pattern)
    write(export(rows, 2), project.data / "all.parquet")
    result = project.retrain(pattern)
    before, (after, fair) = dev_rows(project.registry, 0)[0], dev_rows(project.registry)
    assert {row for row in after if row < 500} == before and fair == after > before
    assert result.champion_on_new_rows["main"]["rows"] == 200


def test_so_they_do_against_a_champion_of_format_1(prefect_url, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "v1", tmp_path / "copy"))
    config, rows = shardfit.load_config("table.yaml"), pd.read_csv("table.csv")
    promised = shardfit.retrain(config).metrics["main"]["dev"]
    fractions = rows.select_dtypes("float").columns
    rows.assign(**{name: rows[name].astype("float32").astype("float64") for name in fractions}).to_csv(
        "table.csv", index=False
    )
    assert shardfit.retrain(config).champion_on_new_rows is None
    assert Registry(config).decisions[-1].champion["main"].metrics["loss"] == pytest.approx(promised["loss"], rel=1e-4)


@pytest.mark.parametrize("refit", [False, True])
def test_a_champion_is_not_flattered_by_its_own_rows_when_all_their_values_have_moved(project, refit):
    random = np.random.default_rng(0)
    settings = ["model={hidden: [256], dropout: 0}", "training={max_epochs: 8, monitor: last}"]
    settings.append(f"tasks.main.refit={refit}")
    rows = pd.DataFrame(random.normal(size=(600, 20))).add_prefix("x")
    rows["label"] = np.where(rows.x0 + rows.x1 + random.normal(size=600) > 0, "big", "small")
    write(rows, project.data / "0.csv")
    first = project.retrain(*settings, "tasks.main.dev_fraction=0.3")
    write(rows.assign(**rows.drop(columns="label") + random.normal(0, 0.05, (600, 20))), project.data / "0.csv")
    result = project.retrain(*settings, "tasks.main.dev_fraction=0.3")
    assert result.champion_on_new_rows is None and result.row_changes["main"].changed == 600
    loss = project.registry.decisions[-1].champion["main"].metrics["loss"]
    assert loss == pytest.approx(first.metrics["main"]["dev"]["loss"], rel=0.1)


def test_a_start_from_a_refitted_model_has_not_seen_the_dev_rows(project, train, tmp_path):
    project.add_rows(200)
    promoted = project.retrain("tasks.main.refit=true")
    version = shutil.copytree(promoted.model, tmp_path / "version")
    never_refitted, refitted = (train(project.config, f"tasks.main.refit={each}") for each in (False, True))
    assert refitted.weights_sha256 != never_refitted.weights_sha256
    parents = (never_refitted.model, refitted.model, version)
    children = [
        train(project.config, f"model.init_from={each}", f"store={tmp_path / str(number)}")
        for number, each in enumerate(parents)
    ]
    assert len({child.weights_sha256 for child in children}) == 1
    shutil.rmtree(version / "before-refit")
    assert shardfit.load(version).weights_sha256 == promoted.weights_sha256
    with pytest.raises(shardfit.InputError, match="refitted on its dev rows, and lacks the folder before-refit/"):
        train(project.config, f"model.init_from={version}")


def test_a_larger_holdout_takes_old_rows_for_the_best_epoch_but_not_for_the_gate(project):
    project.add_rows(600)
    project.retrain()
    project.retrain("tasks.main.dev_fraction=0.4")
    before, (after, fair) = dev_rows(project.registry, 0)[0], dev_rows(project.registry)
    decision = project.registry.decisions[-1]
    assert 200 < len(after) < 280 and fair == before
    assert decision.champion["main"].rows == decision.challenger["main"].rows == len(fair)


def test_a_champion_that_trained_on_every_customer_is_not_compared_on_them(project):
    write(table(600).assign(buyer=[f"b{each % 40}" for each in range(600)]), project.data / "0.csv")
    project.retrain("tasks.main.ignore=buyer")
    result = project.retrain("tasks.main.group=buyer", "training.max_epochs=4")
    assert "the champion was trained on the dev rows" in said(project) and result.decision == "promoted"


def test_rows_of_a_dev_file_that_the_champion_trained_on_do_not_count(project):
    project.add_rows(400)
    project.retrain()
    rows, held = pd.read_csv(project.data / "0.csv"), dev_rows(project.registry)[0]
    write(pd.concat([rows[:100], shapes(50, seed=8).drop(columns="price")]), project.folder / "dev.csv")
    write(rows[100:], project.data / "0.csv")
    project.retrain("tasks.main.dev=dev.csv")
    assert dev_rows(project.registry)[1] == {row for row in held if row < 100} | set(range(100, 150))


def test_nor_do_those_that_the_challenger_trains_on(prefect_url, tmp_path):
    project = Project(tmp_path, has_dev=True)
    project.add_rows(300)
    project.retrain()
    dev = pd.read_csv(tmp_path / "dev.csv")
    write(dev, project.data / "1.csv")
    with pytest.raises(InputError, match=r"Every row of tasks\.main\.dev is in tasks\.main\.train too"):
        project.retrain()
    write(dev[:100], project.data / "1.csv")
    project.retrain()
    assert dev_rows(project.registry)[1] == set(range(100, 300))


def test_ignoring_a_leak_takes_it_from_the_champion_too(project, monkeypatch):
    rows = shapes(600).drop(columns="price")
    write(rows.assign(reason=rows.label.map({"big": "size", "small": "none"})), project.data / "0.csv")
    assert project.retrain().metrics["main"]["dev"]["accuracy"] == 1
    compared = []
    monkeypatch.setattr(night, "decide", lambda found, *rest: compared.append(found) or decide(found, *rest))
    repaired = project.retrain("tasks.main.ignore=reason", "training.max_epochs=6")
    assert compared[0].evidence["main"].old.champion.metrics["accuracy"] < 1
    assert repaired.decision == "promoted" and project.registry.decisions[-1].champion["main"].metrics["accuracy"] < 1


def test_the_optimism_of_the_best_epoch_is_taken_off_on_average():
    """Every epoch is truly 0, so all that the best one scores is luck."""
    random, picked, allowed = np.random.default_rng(0), [], []
    for scores in random.normal(size=(400, 20, 2)):
        epochs = [
            [HalfScores(score=each, metrics={"t": {"skill": each, "loss": -each}}) for each in pair] for pair in scores
        ]
        best = scores.mean(axis=1).argmax()
        optimism = optimism_of(epochs, best + 1)["t"]
        assert optimism["skill"] == optimism["loss"]
        picked.append(scores[best].mean())
        allowed.append(picked[-1] - optimism["skill"])
    assert np.mean(picked) > 1.2 and np.mean(allowed) == pytest.approx(0, abs=0.1)


def test_the_gate_counts_a_challenger_less_its_optimism(project, monkeypatch):
    project.add_rows(300)
    project.retrain()
    project.add_rows(1500)
    monkeypatch.setattr("shardfit.storage.runs.run.Run.optimism", lambda *_: {"main": {"skill": 0.9}})
    result, decision = project.retrain("retrain.margin=0"), project.registry.decisions[-1]
    assert decision.challenger["main"].metrics["skill"] > decision.champion["main"].metrics["skill"]
    assert result.decision == "rejected" and "Corrected for picking its best epoch" in result.reason


def test_the_champion_is_scored_on_the_rows_that_came_after_it(project, cli):
    project.add_rows(300)
    first = project.retrain()
    project.add_rows(200)
    out = cli("retrain", project.config, "--set", "tracking.report=true")[1]
    later = project.registry.decisions[-1].champion_on_new_rows["main"]
    found = shardfit.load(first.model).predict(pd.read_csv(project.data / "1.csv"))
    assert first.champion_on_new_rows is None and (later.rows, later.promised) == (200, first.metrics["main"]["dev"])
    assert later.metrics["accuracy"] == pytest.approx(accuracy_score(found.label, found.prediction))
    assert later.metrics["auc"] == pytest.approx(roc_auc_score(found.label == "big", found.probability_big))
    assert "promised" in out and "200 new" in out and f"{later.metrics['auc']:.4f}" in out
    assert "on new rows" in next(project.store.glob("*/runs/*/report.html")).read_text()


def test_with_time_the_models_before_their_refits_are_compared_on_the_newest_rows(project):
    rows, settings = table(900).assign(week=np.arange(900) // 10), ["tasks.main.time=week", "retrain.keep=1"]
    write(rows[:600], project.data / "0.csv")
    first = project.retrain(*settings)
    before = project.store / "sample" / "runs" / first.run / "models" / f"epoch-{first.best_epoch:04}"
    expected = shardfit.load(before).evaluate(rows[560:620])["loss"]
    write(rows[600:620], project.data / "1.csv")
    second = project.retrain(*settings, "retrain.margin=-1")
    keyed = KeyedRows(project.registry.home, project.registry.decisions[-1].rows["main"])
    assert dev_rows(project.registry)[1] == set(range(560, 620))
    assert second.rows == {"main": 620 - keyed.index().counts.reference}
    assert project.registry.decisions[-1].champion["main"].metrics["loss"] == pytest.approx(expected)
    assert shardfit.load(project.config).weights_sha256 == second.weights_sha256
    write(rows[620:], project.data / "2.csv")
    project.retrain(*settings, "retrain.margin=-1")
    assert len(list(project.store.glob("*/runs/*"))) == len(list(project.store.glob("*/prepared/*"))) == 4


@pytest.mark.parametrize("lost", ["prepared", "rows", "rows/blocks", "rows/parsed", "runs"])
def test_a_retrain_goes_on_without_what_the_champion_was_made_from(project, lost):
    project.add_rows(300)
    first = project.retrain()
    shutil.rmtree(project.store / "sample" / lost)
    project.add_rows(1500)
    result = project.retrain()
    assert result.decision == "promoted"
    if lost in ("rows", "rows/blocks"):
        loss = project.registry.decisions[-1].champion["main"].metrics["loss"]
        assert "its stored dev scores stand in" in said(project) and loss == first.metrics["main"]["dev"]["loss"]
    else:
        assert result.row_changes["main"].new == 1500


def test_restored_data_can_win_again_and_retention_spares_what_train_returned(project):
    project.add_rows(300)
    project.retrain()
    mine = shardfit.train(project.config, ["training.max_epochs=3"])
    for _ in range(2):
        project.add_rows(100)
        project.retrain("retrain={keep: 1, margin: -1}")
    for name in ("1.csv", "2.csv"):
        (project.data / name).unlink()
    assert project.registry.kept() == [2, 3]
    assert project.retrain(ignore_champion=True).version == 4 and project.retrain().decision == "skipped"
    assert shardfit.load(mine.model).weights_sha256 == mine.weights_sha256


@pytest.mark.parametrize("file", ["model.json", "version.json", "00000005.json"])
def test_a_promotion_on_a_full_disk_leaves_nothing_behind(project, monkeypatch, file):
    project.add_rows(300)
    project.retrain()
    project.add_rows(1500)
    write_bytes = Path.write_bytes

    def fill_up(path, content):
        if "registry" in path.parts and path.name.startswith(file):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, content)

    with monkeypatch.context() as patch, pytest.raises(StoreError, match="disk is full"):
        patch.setattr(Path, "write_bytes", fill_up)
        project.retrain()
    assert len(project.registry.folders.folders()) == 1 and project.retrain().version == 2


@pytest.mark.parametrize(("constant", "varied"), [(0, [0, 25]), ("none", ["none", "sale"])], ids=["number", "word"])
def test_a_warm_start_learns_a_column_that_was_constant(project, constant, varied):
    settings = [
        "tasks.main.type=regression",
        "tasks.main.target=price",
        "retrain.warm_start=true",
        "training.max_epochs=5",
    ]
    rows = shapes(900).drop(columns="label").assign(offer=[constant] * 300 + varied * 300)
    rows.loc[rows.offer != constant, "price"] -= 100
    write(rows[:300], project.data / "0.csv")
    project.retrain(*settings)
    write(rows[300:], project.data / "1.csv")
    model = shardfit.load(project.retrain(*settings).model)
    without, given = (model.predict(rows.assign(offer=each)).prediction.mean() for each in varied)
    assert without - given == pytest.approx(100, abs=30)


def test_the_same_weights_with_another_scaling_score_a_folder_again(train, tmp_path):
    rows, options = shapes(200).drop(columns="label"), {"compute": {"engine": "inline"}}
    results = [
        train(
            settings_for(
                str(write(rows.eval(f"price = price * {factor}"), tmp_path / "a.csv")), "price", type="regression"
            )
        )
        for factor in (1, 128)
    ]
    assert results[0].weights_sha256 == results[1].weights_sha256
    scored = [shardfit.predict(each.model, tmp_path / "a.csv", tmp_path / "out", **options) for each in results]
    assert scored[1].reused == 0 and pd.read_csv(tmp_path / "out" / "a.csv").prediction.min() > 50_000


FACTORY = """import json, pathlib, far_helper
from torch import nn
HERE = pathlib.Path(__file__).parent
DEPTH = json.loads((HERE / "depth.json").read_text())
def build(inputs, outputs):
    width = json.loads((HERE / "width.json").read_text())
    return nn.Sequential(nn.Linear(inputs, width), *[far_helper.activation()] * DEPTH, nn.Linear(width, outputs))
"""


def test_an_edit_to_what_a_factory_imports_or_reads_is_noticed(prefect_url, tmp_path, monkeypatch):
    (library := tmp_path / "library").mkdir()
    monkeypatch.syspath_prepend(library)
    job = shapes_job(tmp_path, rows=600) | {"model": {"factory": "reading_net:build", "import_path": str(tmp_path)}}
    job["training"] |= {"optimizer": {"lr": 0.03}}
    helper = "from torch import nn\ndef activation(): return nn.{}()\n"
    files = {
        "reading_net.py": FACTORY,
        "depth.json": "1",
        "width.json": "8",
        "library/far_helper.py": helper.format("ReLU"),
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    runs = [shardfit.retrain(job).challenger.run]
    assert shardfit.retrain(job).decision == "skipped"
    recorded = shardfit.retrain(job).metrics["main"]["dev"]["loss"]
    for name, text in {"library/far_helper.py": helper.format("Tanh"), "width.json": "4", "depth.json": "2"}.items():
        (tmp_path / name).write_text(text)
        runs.append(shardfit.retrain(job, ["retrain.margin=1"]).challenger.run)
        decision = Registry(shardfit.load_config(job)).decisions[-1]
        # The new code would make another model of the champion's weights.
        assert decision.champion["main"].metrics["loss"] == recorded
    assert len(set(runs)) == 4 and len(sys.modules["reading_net"].build(2, 2)) == 4
    with pytest.raises(InputError, match="do not fit"):
        shardfit.load(job)
