from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from samples import rule_on, settings_for
from scipy import stats

from shardfit import load_config
from shardfit.learning.metrics.classes import ClassTally
from shardfit.learning.metrics.differences import Difference
from shardfit.learning.metrics.evaluation import TaskEvaluation
from shardfit.promotion.data_review import DataReview
from shardfit.promotion.evidence import Circumstances, Comparison, Paired, TaskEvidence
from shardfit.promotion.folds import FoldScores
from shardfit.promotion.gate import decide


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
    assert rule_on({"main": new}, {"main": old}, config(**gate)).outcome == ("promoted" if passes else "rejected")


def test_tasks_count_by_their_weight_unless_one_is_named():
    new, old = {"main": found(0.3), "other": found(0.6)}, {"main": found(0.5), "other": found(0.5)}
    assert "is 0.5250, and the champion's 0.5000" in rule_on(new, old, config()).reason
    assert rule_on(new, old, config(metric="main.skill")).outcome == "rejected"


def test_one_ruined_task_is_enough_to_reject():
    new, old = {"main": found(0.0), "other": found(0.9)}, {"main": found(0.2), "other": found(0.2)}
    assert rule_on(new, old, config()).outcome == "rejected"


@pytest.mark.parametrize("rows", [10, 30, 300])
def test_guesses_that_ignore_the_labels_almost_never_pass(rows):
    random, settings, passed = np.random.default_rng(rows), config(), 0
    for _ in range(500):
        chance = random.uniform(0.3, 0.7, rows)
        tally = ClassTally.of(np.stack([chance, 1 - chance], axis=1), random.integers(2, size=rows))
        passed += rule_on({"main": TaskEvaluation.of(tally)}, {}, settings).outcome == "promoted"
    assert passed <= 2


def paired(change, error=0.01, evidence=10.0):
    difference = Difference(rows=400, challenger=1 + change, champion=1, change=change, error=error)
    return Paired(difference, found(0.5 - change, evidence), found(0.5))


def ruling_for(old, new, rewritten=0.0, gate=None, later=(), **night):
    scores = {"main": found(0.49)}
    evidence = {"main": TaskEvidence(rewritten, "", old=old, new=new, later=later)}
    comparison = Comparison(scores, scores, {"main": found(0.5)}, evidence=evidence)
    return decide(comparison, Circumstances("a guess", scores, **night), config(**gate or {}))


@pytest.mark.parametrize(
    ("old", "new", "more", "outcome"),
    [
        (paired(0.05), paired(0.05), {}, "promoted"),
        (paired(0.01), None, {"has_same_data": True}, "rejected"),
        (paired(0.01), None, {"gate": {"margin": 0}}, "rejected"),
        (paired(0.01), None, {"gate": {"approval": "manual"}}, "held"),
        (paired(0.1), paired(0.0), {}, "stopped"),
        (paired(0.1, error=0.06), paired(0.0), {}, "promoted"),
        (paired(0.1), paired(0.0), {"gate": {"margin": -0.2}}, "promoted"),
        (paired(0.1), paired(0.0), {"has_same_settings": False}, "rejected"),
        (paired(0.1), paired(0.0), {"has_same_settings": False, "fails_on_new_rows": ["main"]}, "stopped"),
        (paired(0.1), paired(0.0), {"is_accepted": True}, "promoted"),
        (paired(0.1), paired(0.0), {"has_usual_new_rows": ["main"]}, "rejected"),
        (paired(0.1), paired(0.0), {"earlier_changes": {"main": [0.06, -0.07, 0.05, -0.04]}}, "promoted"),
        (paired(0.1), paired(0.0), {"earlier_changes": {"main": [0.01, -0.01, 0.7, 0.0, -0.3]}}, "stopped"),
        (paired(0.08, error=0.09), paired(0.0), {"is_suspect": True}, "stopped"),
        (paired(0.02, error=0.09), paired(0.0), {"is_suspect": True}, "promoted"),
        (paired(0.04), paired(0.0), {"rewritten": 0.1}, "stopped"),
        (paired(0.3), paired(-0.3), {}, "held"),
        (paired(0.3), paired(-0.3), {"later": [paired(-0.2)]}, "promoted"),
        (paired(0.3), paired(-0.3), {"later": [paired(-0.05, error=0.1)]}, "held"),
        (paired(0.3), paired(-0.3), {"later": [paired(0.2)]}, "stopped"),
        (paired(0.3), paired(-0.3), {"later": [paired(-0.2)], "rewritten": 0.1}, "stopped"),
        (paired(0.3), paired(-0.3), {"later": [paired(-0.2)], "has_refuted_rows": True}, "stopped"),
        (paired(0.3), paired(-0.3), {"is_accepted": True}, "promoted"),
        (paired(0.3), paired(-0.3), {"gate": {"floors": {"main": {"skill": 0.6}}}}, "rejected"),
        (paired(0.05), paired(-0.3), {}, "promoted"),
        (paired(0.3), paired(-0.3), {"rewritten": 0.1}, "stopped"),
        (paired(0.3), paired(-0.3, evidence=0.5), {}, "stopped"),
        (paired(0.0), paired(0.0, evidence=0.5), {"fails_on_new_rows": ["main"]}, "stopped"),
        (paired(0.01), paired(0.2), {}, "rejected"),
        (paired(0.1), paired(-0.1), {"earlier_changes": {"main": [0.06, -0.07, 0.05, -0.04]}}, "promoted"),
        (paired(0.1), paired(-0.7), {"earlier_changes": {"main": [0.06, -0.07, 0.05, -0.04]}}, "held"),
        (paired(0.05, error=0.1), paired(0.0), {"is_short_of_rows": True}, "rejected"),
        (paired(0.05, error=0.1), paired(-0.1), {"is_short_of_rows": True}, "promoted"),
        (paired(-0.005), paired(0.2), {}, "rejected"),
        (paired(-0.05), paired(0.2), {}, "promoted"),
    ],
)
def test_a_challenger_is_promoted_unless_it_is_clearly_worse(old, new, more, outcome):
    assert ruling_for(old, new, **more).outcome == outcome


@pytest.mark.parametrize(("error_on_later_rows", "outcome"), [(2.8, "promoted"), (1.2, "held")])
def test_a_win_confirms_no_drift_on_rows_where_the_champion_is_well_again(error_on_later_rows, outcome):
    def win(champion):
        difference = Difference(rows=60, challenger=0.8 * champion, champion=champion, change=-0.2, error=0.05)
        return Paired(difference, found(), found())

    assert ruling_for(paired(0.3), win(3.0), later=[win(error_on_later_rows)]).outcome == outcome


def test_a_history_that_was_replaced_with_the_held_rows_confirms_no_drift():
    scores = {"main": found()}
    evidence = TaskEvidence(0.0, "", is_replaced=True, old=paired(0.3), new=paired(-0.3), later=[paired(-0.3)])
    comparison = Comparison(scores, scores, scores, evidence={"main": evidence})
    assert decide(comparison, Circumstances("a guess", scores), config()).outcome == "stopped"


def test_a_reason_tells_the_refit_from_the_model_before_it():
    scores = {"main": found(0.49)}
    evidence = {"main": TaskEvidence(0.0, "", old=paired(-0.01), new=paired(0.3), new_after_refit=paired(-0.2))}
    comparison = Comparison(scores, scores, {"main": found(0.5)}, is_before_refit=True, evidence=evidence)
    ruling = decide(comparison, Circumstances("a guess", scores), config())
    serving, before = ruling.reason.split("Before its refit")
    assert ruling.outcome == "promoted" and "-20.0%" in serving and "+30.0%" not in serving and "+30.0%" in before


def test_a_file_that_stopped_a_night_does_not_come_back_on_stored_scores_alone():
    scores = {"main": found(0.6)}
    comparison = Comparison(scores, scores, {"main": found(0.5)})
    assert decide(comparison, Circumstances("a guess", scores), config()).outcome == "promoted"
    assert decide(comparison, Circumstances("a guess", scores, is_suspect=True), config()).outcome == "rejected"


def test_a_promotion_says_why_a_clear_loss_does_not_count():
    changes = {"main": [0.06, -0.07, 0.05, -0.04]}
    assert "up to 22% by luck" in ruling_for(paired(0.1), paired(0.0), earlier_changes=changes).reason
    assert "luck" not in ruling_for(paired(0.05), paired(0.0), earlier_changes=changes).reason


def test_small_losses_do_not_add_up():
    losses = {}
    outcomes = []
    for _ in range(3):
        ruling = ruling_for(paired(0.03), paired(0.0), losses=losses)
        losses = ruling.losses
        outcomes.append(ruling.outcome)
    assert outcomes == ["promoted", "promoted", "rejected"]


def test_the_standard_error_is_that_of_a_paired_t_test():
    random = np.random.default_rng(0)
    theirs = random.uniform(1, 3, 40)
    ours = theirs + random.normal(0.1, 0.2, 40)
    difference = Difference.of(40, *([(error, 1.0) for error in each] for each in (ours, theirs)))
    assert difference.change == pytest.approx(ours.mean() / theirs.mean() - 1)
    assert difference.change / difference.error == pytest.approx(stats.ttest_rel(ours, theirs).statistic)


def test_columns_that_harm_only_together_stop_the_night():
    """Each column that is zeroed raises the error by 5%, which alone is no clear loss."""

    def score(rows):
        error = 1 + 0.05 * sum(not rows[name][0].as_py() for name in "abc")
        return FoldScores(len(rows), [SimpleNamespace(error=lambda: (error, 1.0))] * 10)

    def harmful(names):
        faults = [SimpleNamespace(column=name, text="") for name in names]
        checks = SimpleNamespace(columns=lambda *_: {}, faults=lambda _: faults)
        own_rows = pa.table({name: [1] for name in "abc"})
        rows = pa.table({name: [int(name not in names)] for name in "abc"})
        return [each.is_harmful for each in DataReview(checks, score, None, own_rows).findings("", None, rows)]

    assert harmful("a") == [False]
    assert harmful("abc") == [True, True, True]
