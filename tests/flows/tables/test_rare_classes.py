from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from samples import prepared, rule_on, said, settings_for, shapes, write
from sklearn import metrics as oracle
from sklearn.calibration import calibration_curve
from table_jobs import exported, quick_job

import shardfit
from shardfit.learning.metrics.classes import ClassTally, Rule
from shardfit.learning.metrics.evaluation import TaskEvaluation
from shardfit.learning.metrics.goals import Goal

RANDOM = np.random.default_rng(0)
CHANCES, WEIGHTS = RANDOM.beta(0.5, 2, 500).round(2), RANDOM.exponential(size=500)
TRUTHS = (RANDOM.random(500) < CHANCES).astype(int)


def tally(goal=None, weights=None):
    return ClassTally.of(np.column_stack([1 - CHANCES, CHANCES]), TRUTHS, weights, Rule(goal=goal))


def visits(rows, seed=0):
    """Few buy, and nobody is more likely to than not."""
    random = np.random.default_rng(seed)
    pages = random.random(rows).round(4)
    return pd.DataFrame({"pages": pages, "label": np.where(random.random(rows) < 0.3 * (pages > 0.8), "buys", "looks")})


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
def test_each_goal_gets_the_best_point_of_scikit_learns_curve(weights):
    def tuned(**goal):
        found = tally(Goal(**goal), weights)
        return found.under(found.best_tuning()).metrics()

    by = {"sample_weight": weights}
    precisions, recalls, cuts = oracle.precision_recall_curve(TRUTHS, CHANCES, **by)
    best = tuned(metric="f1")
    f1 = 2 * precisions * recalls / (precisions + recalls).clip(1e-9)
    assert (best["precision"], best["recall"]) == pytest.approx((precisions[f1.argmax()], recalls[f1.argmax()]))
    assert tuned(metric="precision", least=0.6)["recall"] == pytest.approx(recalls[precisions >= 0.6].max())
    assert tuned(metric="recall", least=0.9)["precision"] == pytest.approx(precisions[recalls >= 0.9].max())
    macro = max(oracle.f1_score(TRUTHS, cut <= CHANCES, average="macro", **by) for cut in cuts)
    assert tuned(metric="macro_f1")["f1"] == pytest.approx(macro)
    assert best["average_precision"] == pytest.approx(oracle.average_precision_score(TRUTHS, CHANCES, **by))


def test_calibration_equals_scikit_learns():
    chances = CHANCES * 0.99 + 0.0013
    found, expected = calibration_curve(TRUTHS, chances, n_bins=10)
    bands = ClassTally.of(np.column_stack([1 - chances, chances]), TRUTHS).mistakes().calibration
    # The lowest tenth is cut in three.
    np.testing.assert_allclose(np.array(bands)[3:, :2], np.column_stack([expected, found])[1:])


def test_the_gate_names_a_class_that_is_never_predicted_and_f1_brings_it_back(prefect_url, tmp_path):
    later, extra = visits(600, seed=1), {"dev_fraction": 0.3}
    job = quick_job(visits(1500), tmp_path / "a.csv", test=str(write(later, tmp_path / "b.csv")), **extra)
    first = shardfit.retrain(job)
    assert "never predicts 'buys'" in first.reason and first.metrics["main"]["dev"]["recall"] == 0
    before = shardfit.load(job).predict(later)

    second = shardfit.retrain(job, ["retrain.metric=f1", "tasks.main.positive=buys", "tracking.report=true"])
    assert second.decision == "promoted" and "never" not in second.reason
    model = shardfit.load(job)
    after, is_buyer = model.predict(later), later.label == "buys"
    assert after.probability_buys.equals(before.probability_buys)
    expected = {
        "precision": oracle.precision_score(is_buyer, after.prediction == "buys"),
        "recall": oracle.recall_score(is_buyer, after.prediction == "buys"),
        "average_precision": oracle.average_precision_score(is_buyer, after.probability_buys),
    }
    assert expected["recall"] > 0.3
    for found in (second.metrics["main"]["test"], model.evaluate(later)):
        assert {name: found[name] for name in expected} == pytest.approx(expected)
    graph = exported(model, tmp_path)
    flagged = graph.on_table(later)[:, 0] >= graph.output["thresholds"]["buys"]
    assert flagged.tolist() == (after.prediction == "buys").tolist()
    assert "The probability of <strong>buys</strong>" in Path(second.report).read_text()


def test_a_refitted_model_keeps_the_threshold(train, tmp_path):
    frame = visits(900).assign(day=np.arange(900) // 30)
    result = train(quick_job(frame, tmp_path / "a.csv", epochs=1, time="day", threshold={"recall": 0.9}))
    (threshold,) = shardfit.load(result.model).network.tasks["main"].target.thresholds().values()
    assert result.refit_run and f"'buys' is predicted from a probability of {threshold:.3g} up" in said(train)


def test_a_goal_that_is_out_of_reach_is_named():
    scores = np.array([0.9, 0.8, 0.1])
    rule = Rule(goal=Goal(metric="precision", least=0.8))
    found = ClassTally.of(np.column_stack([1 - scores, scores]), np.array([0, 1, 0]), None, rule)
    tuned = TaskEvaluation.of(found.under(found.best_tuning())).model_copy(update={"evidence": 9})
    ruling = rule_on(
        {"main": tuned.model_copy(update={"metrics": {"skill": 0.5}})},
        {},
        shardfit.load_config(settings_for("a.csv")),
    )
    assert (
        ruling.outcome == "rejected" and "no threshold gives a precision of 0.8, and the best is 0.5" in ruling.reason
    )


@pytest.mark.parametrize(
    ("labels", "task", "positive"),
    [
        (["Yes", "Yes", "Yes", "No"], {}, "Yes"),
        (["a", "b", "b", "b"], {}, "a"),
        (["a", "b", "b", "b"], {"positive": "b"}, "b"),
        (["Yes", "No", "No", "No"], {"positive": False}, "No"),
    ],
)
def test_the_positive_class_means_yes_or_is_rare(tmp_path, labels, task, positive):
    job = quick_job(shapes(40).assign(label=labels * 10), tmp_path / "a.csv", threshold=0.2, **task)
    assert prepared(job).index().task.target.thresholds() == {positive: 0.2}


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"threshold": 0.3, "type": "regression", "target": "price"}, "does nothing while type is 'regression'"),
        ({"threshold": 30}, "Give a probability between 0 and 1"),
        ({"threshold": {"precision": 80}}, "such as {precision: 0.8}"),
        ({"threshold": "f1", "dev_fraction": 0}, "but dev_fraction is 0"),
        ({"threshold": 0.3, "target": "colour"}, "is for two classes, but 'colour' has 3"),
        ({"threshold": 0.3, "target": "side"}, "Name one in tasks.main.positive"),
        ({"threshold": "f1", "target": "once"}, "none of them is 'b'"),
        ({"positive": "huge"}, "positive is 'huge', but the classes are 'big', 'small'"),
    ],
)
def test_a_bad_threshold_is_refused(tmp_path, task, message):
    frame = shapes(100).assign(side=["left", "right"] * 50, once=["a"] * 99 + ["b"])
    with pytest.raises(shardfit.InputError, match=message):
        prepared(quick_job(frame, tmp_path / "a.csv", **task))
