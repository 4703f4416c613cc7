"""The ensemble through the flows: the same weights, warm starts, the gate and ONNX."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from distributed import Client
from onnx_caller import Exported
from oracles import on
from samples import Project, after_round, interrupted_after_round, said, settings_for, shapes, shapes_job, write
from servers import has_ended
from sklearn.metrics import log_loss
from stand_in_device import train_on_it

import shardfit

DEFAULT = {"model": {}}


def job_in(folder, **task):
    folder.mkdir(exist_ok=True)
    return shapes_job(folder, rows=200, **task) | DEFAULT


@pytest.mark.parametrize(
    "sync",
    [
        "average",
        "allreduce",
        pytest.param("diloco", marks=pytest.mark.thorough),
        pytest.param("elastic", marks=pytest.mark.thorough),
    ],
)
def test_the_same_weights_after_a_stop_and_on_other_workers(train, cluster, tmp_path, sync):
    parallel = f"parallel={{sync: {sync}, replicas: 3, shards_per_epoch: 6, partitions: 2}}"
    clean, job = train(job_in(tmp_path / "clean"), parallel), job_in(tmp_path)
    with interrupted_after_round(1):
        train(job, parallel)
    resumed = train(job, parallel, on(cluster))
    assert "after round 1" in said(train)
    assert (resumed.weights_sha256, resumed.metrics) == (clean.weights_sha256, clean.metrics)


def test_the_same_weights_after_a_worker_is_killed(train, cluster, tmp_path):
    cluster.wait_for_workers(2, timeout=120)
    with Client(cluster, set_as_default=False) as client:
        victim, _ = client.run(os.getpid).values()
    clean = train(job_in(tmp_path / "clean"))
    with after_round(1, lambda: os.kill(victim, signal.SIGKILL)):
        killed = train(job_in(tmp_path), on(cluster))
    cluster.wait_for_workers(2, timeout=120)
    assert has_ended(victim) and killed.weights_sha256 == clean.weights_sha256


def test_more_epochs_go_on_with_the_run_and_the_saved_model_is_the_one_scored(train, tmp_path):
    rows = shapes(100, seed=1)
    dev = str(write(rows, tmp_path / "dev.csv"))
    job = job_in(tmp_path, dev=dev)
    first, longer = train(job, "training.max_epochs=1"), train(job)
    fresh = train(job_in(tmp_path / "fresh", dev=dev))
    assert (longer.run, longer.weights_sha256) == (first.run, fresh.weights_sha256)
    found = shardfit.load(longer.model).predict(rows)
    assert longer.metrics["main"]["dev"]["loss"] == pytest.approx(log_loss(rows.label, found.probability_small))
    assert (found.prediction == rows.label).mean() > 0.8


def test_a_warm_start_keeps_the_weights_and_grows_categories_and_labels(train, tmp_path):
    parent = train(job_in(tmp_path, refit=False))
    frame = shapes(200, seed=2).drop(columns="price").replace({"red": "amber", "big": "average"})
    job = settings_for(str(write(frame, tmp_path / "new.csv"))) | DEFAULT
    child = train(job, f"model.init_from={parent.model}", "training={max_epochs: 1, optimizer: {lr: 1e-30}}")
    assert "grew main.branch.inputs.embeddings.table, main.head" in said(train)
    old, new = (shardfit.load(result.model).predict(shapes(50, seed=3)) for result in (parent, child))
    np.testing.assert_allclose(new.probability_big / (1 - new.probability_average), old.probability_big, atol=1e-5)


def test_the_gate_judges_it_against_a_plain_champion_and_its_own_kind(prefect_url, tmp_path):
    project = Project(tmp_path, has_dev=True)
    project.add_rows(300)
    project.retrain("training.optimizer.lr=0.0005")
    settings = json.loads(Path(project.config).read_text()) | DEFAULT | {"retrain": {"warm_start": True}}
    Path(project.config).write_text(json.dumps(settings | {"training": {"max_epochs": 2}}))
    assert project.retrain().decision == "promoted"
    assert "Training starts from scratch: model.members is 4, but it is None" in said(project)
    project.add_rows(200)
    assert project.retrain("retrain.margin=-1").decision == "promoted" and "From the earlier model" in said(project)
    untrained = ["retrain.warm_start=false", "training={max_epochs: 1, optimizer: {lr: 1e-30}}"]
    assert project.retrain(*untrained).decision == "rejected"


def test_onnx_with_gaps_new_categories_and_a_task_without_numbers(train, tmp_path):
    frame = shapes(200)
    frame.loc[::7, "mass"], frame.loc[::11, "colour"] = np.nan, None
    job = settings_for(str(write(frame, tmp_path / "a.csv")), ignore=["price"]) | DEFAULT
    price = {"type": "regression", "target": "price", "ignore": ["label", "width", "mass"]}
    job["tasks"]["price"] = job["tasks"]["main"] | price
    model, new = shardfit.load(train(job, "training.max_epochs=1").model), shapes(60, seed=1)
    new.loc[::5, "width"], new.loc[1::5, "mass"], new.loc[2::5, "colour"] = np.nan, np.nan, "green"
    new.loc[4, "width"] = 1e12
    for task, columns in {"main": ["probability_big", "probability_small"], "price": "prediction"}.items():
        shardfit.export_onnx(model, path := tmp_path / f"{task}.onnx", task)
        np.testing.assert_allclose(Exported(path).on_table(new), model.predict(new, task)[columns], rtol=0, atol=1e-4)


def test_row_weights_quantiles_and_texts_reach_every_member(train, tmp_path):
    frame, random = shapes(400).drop(columns="label"), np.random.default_rng(0)
    words = random.choice(["a", "the", "flat", "with", "and", "view", "near", "old", "new", "door"], (400, 8))
    frame["note"], frame["worth"] = [" ".join(each) for each in words], np.arange(400) % 2
    # Only rows that weigh nothing are off.
    frame["price"] += 300 * (frame.worth == 0)
    task = {"type": "regression", "row_weight": "worth", "quantiles": [0.1, 0.9], "text": ["note"]}
    result = train(settings_for(str(write(frame, tmp_path / "a.csv")), "price", **task) | DEFAULT)
    assert result.metrics["main"]["dev"]["r2"] > 0.7


@pytest.mark.parametrize("precision", ["float32", "bf16"])
def test_mixed_precision_and_another_device(train, tmp_path, monkeypatch, precision):
    operations = train_on_it(monkeypatch) if precision == "float32" else None
    train(shapes_job(tmp_path, rows=40) | DEFAULT, f"training={{max_epochs: 1, precision: {precision}}}")
    assert operations is None or operations["gelu_backward"]


@pytest.mark.parametrize(
    ("task", "is_refitted"),
    [({}, True), ({"refit": False}, False), ({"threshold": "f1"}, False), ({"threshold": "f1", "refit": True}, True)],
)
def test_a_small_table_is_refitted_on_all_rows(train, tmp_path, task, is_refitted):
    result = train(job_in(tmp_path, **task, **({"positive": "big"} if "threshold" in task else {})))
    assert (result.rows["main"] == 200) == bool(result.refit_run) == is_refitted
    if not task:
        whole = train(job_in(tmp_path / "whole", dev_fraction=0), f"training.max_epochs={result.best_epoch}")
        assert result.weights_sha256 == whole.weights_sha256
