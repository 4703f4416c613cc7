import operator
from functools import reduce

import numpy as np
import pytest
from hypothesis import given, strategies as st
from sklearn import metrics as oracle

from shardfit.configs.training import TrainingConfig
from shardfit.learning.metrics.classes import ClassTally
from shardfit.learning.metrics.numbers import NumberTally
from shardfit.learning.metrics.stopping import Verdict, judge


def pooled(tally, parts, *columns):
    return reduce(operator.add, map(tally, *(np.array_split(column, parts) for column in columns)))


def test_shards_scoring_1_of_1_and_9_of_99_give_a_tenth():
    says_one = np.array([[0.0, 1.0]])
    tally = ClassTally.of(says_one, np.array([1])) + ClassTally.of(says_one.repeat(99, 0), np.array([1] * 9 + [0] * 90))
    assert tally.metrics()["accuracy"] == 0.10


@pytest.mark.parametrize("parts", [1, 2, 7])
@given(classes=st.integers(2, 5), seed=st.integers(0, 1000))
def test_class_metrics_equal_scikit_learn_however_the_rows_are_cut(parts, classes, seed):
    random = np.random.default_rng(seed)
    # Sorted labels leave parts with one class, and small integers give tied scores.
    labels = np.sort(np.concatenate([np.arange(classes), random.integers(classes, size=70)]))
    odds = random.integers(1, 6, size=(len(labels), classes))
    probabilities = odds / odds.sum(axis=1, keepdims=True)
    choices = probabilities.argmax(axis=1)
    expected = {
        "loss": oracle.log_loss(labels, probabilities),
        "accuracy": oracle.accuracy_score(labels, choices),
        "f1": oracle.f1_score(labels, choices, average="macro"),
    }
    by = {"average": "binary" if classes == 2 else "macro", "zero_division": 0}
    expected["precision"], expected["recall"], _, _ = oracle.precision_recall_fscore_support(labels, choices, **by)
    if classes == 2:
        expected["auc"] = oracle.roc_auc_score(labels, probabilities[:, 1])
        expected["average_precision"] = oracle.average_precision_score(labels, probabilities[:, 1])
    tally = pooled(ClassTally.of, parts, probabilities, labels)
    assert tally.metrics() == pytest.approx(expected, abs=1e-12)
    one_hot = np.eye(classes)[labels]
    assert tally.score() == pytest.approx(oracle.r2_score(one_hot, probabilities, multioutput="variance_weighted"))


@pytest.mark.parametrize("parts", [1, 2, 7])
@given(offset=st.sampled_from([0, 1e9]), seed=st.integers(0, 1000))
def test_number_metrics_equal_scikit_learn_however_the_rows_are_cut(parts, offset, seed):
    predictions, targets = offset + np.random.default_rng(seed).normal(size=(2, 50))
    tally = pooled(lambda *columns: NumberTally.of(*columns, centre=offset + 0.3), parts, predictions, targets)
    expected = {
        "loss": oracle.mean_squared_error(targets, predictions),
        "rmse": oracle.root_mean_squared_error(targets, predictions),
        "mae": oracle.mean_absolute_error(targets, predictions),
        "r2": oracle.r2_score(targets, predictions),
    }
    assert tally.metrics() == pytest.approx(expected, abs=1e-9)


def test_undefined_metrics_are_left_out():
    assert "auc" not in ClassTally.of(np.array([[0.2, 0.8]]), np.array([1])).metrics()
    assert "r2" not in NumberTally.of(np.array([1.0, 2.0, 3.0]), np.full(3, 0.1), centre=0.7).metrics()


@pytest.mark.parametrize(
    ("scores", "verdict"),
    [
        ([], Verdict(0, 0, finished=False)),
        ([0.1, 0.5, 0.4], Verdict(3, 2, finished=False)),
        ([0.1, 0.5, 0.4, 0.5, 0.9], Verdict(4, 2, finished=True)),
        ([0.1, 0.2, 0.3, 0.4, 0.5, 0.6], Verdict(5, 5, finished=True)),
        ([None] * 5, Verdict(5, 5, finished=True)),
    ],
)
def test_stopping(scores, verdict):
    assert judge(scores, TrainingConfig(max_epochs=5, patience=2)) == verdict
