import numpy as np
import pytest
from samples import settings_for

from shardfit import load_config
from shardfit.learning.metrics.classes import ClassTally
from shardfit.learning.metrics.evaluation import TaskEvaluation
from shardfit.promotion.gate import rule_on


def found(skill=0.5, evidence=10.0, **metrics):
    return TaskEvaluation(rows=100, metrics={"skill": skill, **metrics}, evidence=evidence)


def config(**retrain):
    job = settings_for("unused.csv")
    job["tasks"]["other"] = job["tasks"]["main"] | {"weight": 3}
    return load_config(job | {"retrain": retrain})


@pytest.mark.parametrize(
    ("new", "old", "gate", "passes"),
    [
        (found(0.5), found(0.5), {}, True),
        (found(0.499), found(0.5), {}, False),
        (found(0.499), found(0.5), {"margin": -0.01}, True),
        (found(0.505), found(0.5), {"margin": 0.01}, False),
        (found(0.4, loss=0.2), found(0.5, loss=0.3), {"metric": "loss"}, True),
        (found(0.6, accuracy=0.8), found(0.5, accuracy=0.9), {"metric": "accuracy"}, False),
        (found(0.6, accuracy=0.8), found(0.5), {"floors": {"main": {"accuracy": 0.81}}}, False),
        (found(0.6, rmse=2.0), found(0.5), {"floors": {"main": {"rmse": 2.1}}}, True),
        (found(0.6), found(0.5), {"floors": {"main": {"auc": 0.5}}}, False),
        (found(0.005), found(-0.5), {}, False),
        (found(0.3, evidence=2.0), found(0.1), {}, False),
    ],
)
def test_rulings(new, old, gate, passes):
    assert rule_on({"main": new}, {"main": old}, config(**gate), "a guess").passes == passes


def test_tasks_count_by_their_weight_unless_one_is_named():
    new, old = {"main": found(0.3), "other": found(0.6)}, {"main": found(0.5), "other": found(0.5)}
    assert "is 0.5250, and the champion's 0.5000" in rule_on(new, old, config(), "a guess").reason
    assert not rule_on(new, old, config(metric="main.skill"), "a guess").passes


def test_one_ruined_task_is_enough_to_reject():
    new, old = {"main": found(0.0), "other": found(0.9)}, {"main": found(0.2), "other": found(0.2)}
    assert not rule_on(new, old, config(), "a guess").passes


@pytest.mark.parametrize("rows", [10, 30, 300])
def test_guesses_that_ignore_the_labels_almost_never_pass(rows):
    random, settings, passed = np.random.default_rng(rows), config(), 0
    for _ in range(500):
        chance = random.uniform(0.3, 0.7, rows)
        tally = ClassTally.of(np.stack([chance, 1 - chance], axis=1), random.integers(2, size=rows))
        passed += rule_on({"main": TaskEvaluation.of(tally)}, {}, settings, "a guess").passes
    assert passed <= 2
