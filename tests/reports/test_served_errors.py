"""The table of a backtest's policies, from nights that are made up."""

import pytest
from samples import settings_for

from shardfit import load_config
from shardfit.reports.backtest_page import render_policies
from shardfit.reports.served_errors import policy_table, summarize_side_by_side, unscored_nights
from shardfit.storage.runs.replay_results import PolicyResult, ReplayedNight

NO_MODEL = "rejected"
UNREADABLE = "unreadable"


def night(number, error):
    scores = {} if error in (NO_MODEL, UNREADABLE) else {"main": {"rmse": error}}
    has_model = error != NO_MODEL
    return ReplayedNight(
        number=number,
        until=f"{number}.csv",
        decision="promoted" if has_model else "rejected",
        reason="It is fine." if has_model else "It is no better than a constant.",
        version=1 if has_model else None,
        weights_sha256=None,
        challenger_weights_sha256=None,
        reported={},
        on_next_rows=scores,
        challenger_on_next_rows=scores,
        first_on_next_rows=scores,
        unscored={"main": "It lacks a column."} if error == UNREADABLE else {},
    )


def side_by_side(*errors):
    config = load_config(settings_for("a.csv", "price", type="regression"))
    nights = [[night(number, error) for number, error in enumerate(each, start=1)] for each in errors]
    costs = {"retrains": 2, "trained_rows": 10, "seconds": 1, "folder": "a"}
    return [
        PolicyResult(settings={"seed": str(place)}, errors=own, nights=nights[place], **costs)
        for place, own in enumerate(summarize_side_by_side(config, nights))
    ]


def served(policies):
    return [row[1] for row in policy_table(policies)[1]]


@pytest.mark.parametrize(
    ("bad", "said"),
    [
        ([NO_MODEL] * 3, "no model on 3 of 3 nights. Night 3 was rejected: It is no better than a constant."),
        ([NO_MODEL, NO_MODEL, 1], "no model on 2 of 3 nights. Night 2 was rejected"),
        ([UNREADABLE] * 3, "could not be scored on 3 of 3 nights. After night 3: It lacks a column."),
    ],
)
@pytest.mark.parametrize("place", [0, 2])
def test_a_bad_policy_costs_the_others_no_night(bad, said, place):
    errors = [[1, 2, 3], [2, 4, 6]]
    errors.insert(place, bad)
    policies = side_by_side(*errors)
    expected = ["2.0000", "4.0000"]
    expected.insert(place, "no score")
    assert served(policies) == expected
    (sentence,) = unscored_nights(policies)
    assert sentence.startswith(f"seed={place} ") and said in sentence
    assert said in render_policies("sample", policies)


@pytest.mark.parametrize(("directions", "expected"), [({}, "error@0.5"), ({"error@0.5": "higher"}, "loss")])
def test_the_gates_metric_is_the_error_only_if_less_of_it_is_better(directions, expected):
    scores = {"main": {"loss": 2.0, "error@0.5": 0.25}}
    fields = ("on_next_rows", "challenger_on_next_rows", "first_on_next_rows")
    nights = [night(1, 1).model_copy(update=dict.fromkeys(fields, scores))]
    task = {"type": "torch", "module": "net:Net", "train": "a.csv"}
    settings = {"tasks": {"main": task}, "retrain": {"metric": "error@0.5"}, "training": {"directions": directions}}
    (errors,) = summarize_side_by_side(load_config({"name": "sample", **settings}), [nights])
    assert errors["main"].metric == expected


def test_the_means_are_over_the_same_nights():
    policies = side_by_side([NO_MODEL, 2, 3, 4], [NO_MODEL, 4, UNREADABLE, 6])
    assert served(policies) == ["3.0000", "5.0000"]
    assert unscored_nights(policies)[-1] == "The means are over the 2 of 4 nights that the scored policies share."


def test_with_no_model_at_all_each_policy_says_why():
    policies = side_by_side([NO_MODEL], [NO_MODEL])
    assert len(unscored_nights(policies)) == 2 and "no better" in render_policies("sample", policies)
