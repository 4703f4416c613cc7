"""Comparing two modules in the metrics beside their loss."""

import pytest
import torch

from shardfit.kinds.module.evaluations import differences_in_metrics
from shardfit.learning.modules.constant_output import ConstantModel
from shardfit.learning.modules.items import ScoredBatch
from shardfit.learning.modules.scores import Scores
from shardfit.learning.modules.values import ValueTally

ITEMS = 200


def scores(name, mean):
    values = {"loss": torch.ones(ITEMS), name: torch.full([ITEMS], mean)}
    return Scores.gathered([ScoredBatch(values, ValueTally.of(values), {})])


@pytest.mark.parametrize(
    ("name", "directions", "untrained", "challenger", "champion", "changes"),
    [
        ("accuracy", {}, 0.5, 0.7, 0.8, [0.5]),
        ("mae", {}, 9.0, 3.0, 4.0, [-0.25]),
        ("hits", {"hits": "higher"}, 0.1, 0.9, 0.8, [-0.5]),
        ("hits", {}, 0.1, 0.9, 0.8, []),
        ("score", {}, 10.0, 70.0, 80.0, []),
    ],
    ids=["a share", "an error", "a stated direction", "no direction", "no perfect score"],
)
def test_a_metric_is_compared_as_an_error(name, directions, untrained, challenger, champion, changes):
    every = [scores(name, each) for each in (untrained, challenger, champion)]
    found = [each.change for each in differences_in_metrics(*every, ConstantModel({}), directions)]
    assert found == pytest.approx(changes, rel=1e-5)


def test_a_change_is_not_measured_against_the_large_error_of_untrained_weights():
    every = [scores("mae", each) for each in (900.0, 3.0, 2.0)]
    (found,) = differences_in_metrics(*every, ConstantModel({"mae": 5.0}), {})
    assert found.change == pytest.approx(0.5)
