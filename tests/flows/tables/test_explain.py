import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from samples import write
from sklearn.dummy import DummyClassifier
from sklearn.inspection import permutation_importance
from sklearn.metrics import log_loss
from table_jobs import quick_job, reviews

import shardfit

COLUMNS = ["review", "width", "<i>day", "w"]


def dated(rows, seed=0):
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.random.default_rng(seed + 5).integers(300, size=rows), "D")
    return reviews(rows, seed).assign(**{"<i>day": days.astype(str), "w": np.arange(rows) % 2 + 1})


@pytest.fixture(scope="module")
def result(train, tmp_path_factory):
    job = quick_job(dated(600), tmp_path_factory.mktemp("explain") / "a.csv", row_weight="w")
    return train(job, "tracking.report=true")


def test_importance_equals_scikit_learns(result):
    model, rows = shardfit.load(result.model), dated(400, seed=1)

    def score(_, inputs, labels):
        return -log_loss(labels, model.predict(inputs).probability_yes, sample_weight=rows.w)

    expected = permutation_importance(DummyClassifier(), rows[COLUMNS[:3]], rows.label, scoring=score, random_state=0)
    found = model.explain(rows, metric="loss")
    assert [each.column for each in found.columns] == COLUMNS[:3]
    assert found.score == pytest.approx(-score(None, rows, rows.label))
    assert [each.importance for each in found.columns] == pytest.approx(expected.importances_mean, rel=0.15, abs=0.01)


def test_the_command_and_the_report_show_it(result, cli, tmp_path):
    rows = write(dated(100, seed=1), tmp_path / "b.csv")
    status, output, _ = cli("explain", result.model, rows, "--json", "--repeats", 1)
    assert status == 0 and json.loads(output)["columns"][0]["column"] == "review"
    assert "<i>day" in cli("explain", result.model, rows, "--repeats", 1)[1]
    status, _, message = cli("explain", result.model, rows, "--metric", "rmse")
    assert status == 2 and "these rows give 'skill'" in message
    status, _, message = cli("explain", result.model, write(dated(9).drop(columns="label"), tmp_path / "c.csv"))
    assert status == 2 and "lacks the column 'label'" in message
    page = Path(result.report).read_text()
    assert "skill lost when shuffled" in page and "&lt;i&gt;day" in page and "<i>" not in page
