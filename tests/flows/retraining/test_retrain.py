import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from corpus import text_job
from oracles import on
from samples import Project, log_entries, said, shapes, stacked, write
from sklearn.metrics import accuracy_score, brier_score_loss

import shardfit
from shardfit import InputError
from shardfit.data.datasets.prepared import Prepared
from shardfit.storage.fs.sources import Source
from shardfit.storage.registry.registry import Registry


@pytest.fixture
def project(prefect_url, tmp_path):
    return Project(tmp_path)


@pytest.fixture
def promoted(project):
    """A project whose first model is the champion."""
    project.add_rows(300)
    assert project.retrain().decision == "promoted"
    return project


@pytest.mark.parametrize("has_dev", [False, True], ids=["held out", "dev file"])
def test_the_champion_only_improves(prefect_url, tmp_path, has_dev):
    project, probe = Project(tmp_path, has_dev=has_dev), shapes(50, seed=9)
    project.add_rows(300)
    first, same = project.retrain(), project.retrain()
    project.add_rows(1500)
    more = project.retrain()
    before = shardfit.load(project.config).predict(probe)
    project.shuffle_labels()
    for _ in range(2):
        with pytest.raises(InputError, match=r"(?s)version 2 stays.*old rows have another 'label'"):
            project.retrain()

    outcomes = [(each.decision, each.version) for each in (first, same, more)]
    assert outcomes == [("promoted", 1), ("skipped", 1), ("promoted", 2)]
    assert project.registry.decisions[-1].challenger["main"].metrics["skill"] < 0.1
    assert len(log_entries(project.store, "start")) == 3
    pd.testing.assert_frame_equal(shardfit.load(project.config).predict(probe), before)


def test_both_models_are_scored_on_the_dev_file_as_scikit_learn_would(prefect_url, tmp_path, cluster):
    project = Project(tmp_path, has_dev=True)
    project.add_rows(300)
    old = project.retrain()
    project.add_rows(600)
    new, dev = project.retrain(on(cluster)), pd.read_csv(tmp_path / "dev.csv")
    decision = project.registry.decisions[-1]
    for found, model in [(decision.champion, old.model), (decision.challenger, new.challenger.model)]:
        predicted, is_big = shardfit.load(model).predict(dev), dev.label == "big"
        skill = 1 - brier_score_loss(is_big, predicted.probability_big) / is_big.var(ddof=0)
        assert found["main"].metrics["accuracy"] == pytest.approx(accuracy_score(dev.label, predicted.prediction))
        assert found["main"].metrics["skill"] == pytest.approx(skill, abs=1e-5)


def test_new_data_moves_no_old_row_into_the_holdout(project):
    """Each row's mass is its number. The new file turns `note` from a constant into an input."""

    def held_out(result):
        registry = project.registry
        (fingerprint,) = registry.attempts[-1].prepared
        mass = shardfit.load(result.challenger.model).network.tasks["main"].features.numbers[0]
        scaled = stacked(Prepared(registry.home / "prepared" / fingerprint, fingerprint), "dev", "numbers")[
            :, 0
        ].numpy()
        return set(np.rint(scaled * mass.deviation + mass.mean).astype(int))

    write(shapes(400).assign(mass=range(400), note="a").drop(columns="price"), project.data / "0.csv")
    old = held_out(project.retrain())
    later = shapes(400, seed=1).assign(mass=range(400, 800), note=["b", "c"] * 200).drop(columns="price")
    write(later, project.data / "1.csv")
    new = held_out(project.retrain("seed=3"))
    decision = project.registry.decisions[-1]
    assert len(old) > 20 and {row for row in new if row < 400} == old
    assert decision.champion["main"].rows == decision.challenger["main"].rows == len(new)


def test_a_skipped_run_opens_no_input_and_starts_no_worker(promoted, monkeypatch):
    monkeypatch.setattr(Source, "open", lambda *_, **__: pytest.fail("an input was opened"))
    monkeypatch.setattr("shardfit.flows.retrain.engine_for", lambda _: pytest.fail("workers were started"))
    assert promoted.retrain("compute={engine: dask, workers: 2}", "retrain.keep=3").decision == "skipped"


def test_a_file_with_the_same_name_size_and_time_but_other_rows_is_new_data(promoted):
    path = promoted.data / "0.csv"
    before = path.stat()
    os.utime(path)
    assert promoted.retrain().decision == "skipped"
    path.write_text(path.read_text().replace("blue", "pink"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert promoted.retrain().decision != "skipped"
    assert len(log_entries(promoted.store, "start")) == 2


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (b"width,mass,colour,label\n\xff\xfe\x00\x01,2,red,big\n", "encoding"),
        (b"width,colour,label\n1,red,big\n", "'mass'"),
        (b"width,mass,colour\n1,2,red\n", "'label'"),
    ],
    ids=["empty", "unreadable", "lacks an input", "lacks the target"],
)
def test_bad_new_data_fails_by_name_and_leaves_the_champion(promoted, content, words):
    (promoted.data / "new.csv").write_bytes(content)
    with pytest.raises(InputError, match=r"new\.csv") as raised:
        promoted.retrain()
    assert words in str(raised.value)
    assert promoted.registry.champion_number == 1 and len(log_entries(promoted.store, "start")) == 1


def test_a_warm_start_begins_with_the_champions_weights(promoted):
    promoted.add_rows(300)
    still = promoted.retrain("retrain.warm_start=true", "training.optimizer={name: sgd, lr: 1e-12}")
    probe = shapes(50, seed=9)
    old, new = (shardfit.load(model).predict(probe) for model in (f"{promoted.config}@1", still.challenger.model))
    np.testing.assert_allclose(new.probability_big, old.probability_big, atol=1e-5)
    # Its own promotion must not look like a change of settings.
    assert (
        promoted.retrain("retrain.warm_start=true", "training.optimizer={name: sgd, lr: 1e-12}").decision == "skipped"
    )


def test_a_warm_start_that_does_not_fit_starts_from_scratch(promoted):
    promoted.retrain("retrain.warm_start=true", "model.hidden=[8]")
    assert "Training starts from scratch: model.hidden is [8]" in said(promoted)


def test_a_new_gate_reopens_a_rejection_without_training_again(promoted):
    promoted.add_rows(1500)
    assert promoted.retrain("retrain.margin=0.9").decision == "rejected"
    rounds = len(log_entries(promoted.store, "round"))
    assert promoted.retrain("retrain.margin=0.9").decision == "skipped"
    assert promoted.retrain().decision == "promoted"
    assert len(log_entries(promoted.store, "round")) == rounds


def test_a_gate_on_an_unknown_metric_is_refused_before_training(project):
    project.add_rows(100)
    with pytest.raises(InputError, match=r"retrain\.metric asks for 'rmse', but the tasks give"):
        project.retrain("retrain.metric=rmse")
    assert log_entries(project.store) == []


def test_a_champion_that_cannot_read_the_new_data_is_replaced_only_on_request(promoted):
    write(shapes(600).drop(columns="price").assign(width="wide"), promoted.data / "0.csv")
    with pytest.raises(InputError, match=r"champion cannot be scored.*0\.csv.*'width'.*--ignore-champion"):
        promoted.retrain()
    assert shardfit.retrain(promoted.config, ignore_champion=True).version == 2


def test_a_crash_before_the_decision_is_committed_promotes_once(promoted, monkeypatch):
    promoted.add_rows(1500)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("shardfit.storage.registry.registry.Registry._commit", lambda *_: 1 / 0)
        promoted.retrain()
    assert promoted.registry.champion_number == 1 and len(promoted.registry.folders.folders()) == 1
    rounds = len(log_entries(promoted.store, "round"))
    assert promoted.retrain().version == 2
    assert len(log_entries(promoted.store, "round")) == rounds and len(promoted.registry.folders.folders()) == 2


def test_text_tasks_and_regression_are_judged_together(prefect_url, tmp_path):
    job = text_job(tmp_path, "intent", "entities", count=400)
    prices = str(write(shapes(400).drop(columns="label"), tmp_path / "prices.csv"))
    job["tasks"]["price"] = {"type": "regression", "train": prices, "target": "price"}
    first = shardfit.retrain(job, ["training.max_epochs=2"])
    worse = shardfit.retrain(job, ["training.optimizer.lr=1e-6", "tracking.report=true"])
    assert (first.decision, worse.decision) == ("promoted", "rejected")
    entry = Registry(shardfit.load_config(job)).decisions[-1]
    for task, splits in first.metrics.items():
        assert entry.champion[task].metrics["loss"] == pytest.approx(splits["dev"]["loss"], rel=1e-4)
    assert Path(worse.challenger.report).read_text().count('class="mistakes"') == 3


def test_the_command_prints_the_decision(project, cli):
    project.add_rows(300)
    status, out, _ = cli("retrain", project.config, "--json")
    printed = json.loads(out)
    assert (status, printed["decision"], printed["version"]) == (0, "promoted", 1)
    assert printed.keys() >= {"run", "model", "epochs", "weights_sha256", "rows", "rows_per_second", "metrics"}
    assert "Skipped: version 1 stays the champion. The data and the settings" in cli("retrain", project.config)[1]


def test_a_respelled_label_cannot_win_and_a_new_one_is_named(promoted):
    frame = shapes(300, seed=5).drop(columns="price")
    write(frame.assign(label=frame.label.str.title()), promoted.data / "1.csv")
    with pytest.raises(InputError, match="has the label 'Big', which it spells 'big'"):
        promoted.retrain()
    write(frame.assign(label=frame.label.where(frame.width < 0.5, "huge")), promoted.data / "1.csv")
    write(frame[:0], promoted.data / "2.csv")
    result = promoted.retrain("retrain.metric=loss")
    assert "the champion lacks the label 'huge'" in said(promoted) and "1 file had no rows: '2.csv'" in said(promoted)
    assert "its skill is" in result.reason and "loss" not in promoted.registry.decisions[-1].champion["main"].metrics


def test_a_gate_that_cannot_work_is_refused_though_nothing_is_new(promoted):
    with pytest.raises(InputError, match="asks for 'rmse'"):
        promoted.retrain("retrain.metric=rmse")
    with pytest.raises(InputError, match=r"Write 90% as 0\.9"):
        promoted.retrain("retrain.floors={main: {accuracy: 90}}")
