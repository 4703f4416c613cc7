"""The intervals of the differences between two models."""

import numpy as np
import pytest

from shardfit.configs.metric_names import verdict_on
from shardfit.learning.metrics.differences import Difference
from shardfit.learning.metrics.numbers import NumberTally
from shardfit.promotion.jackknife import Jackknife
from shardfit.promotion.segments import judged_segments
from shardfit.storage.runs.night_findings import Breakdown, SegmentScores


def difference_of(ours, theirs):
    return Difference.of(len(ours), [(each, 1.0) for each in ours], [(each, 1.0) for each in theirs])


def test_an_error_falls_by_at_most_all_of_it():
    difference = difference_of([0.1] * 20, [0.1] * 19 + [50])
    assert difference.change - 2 * difference.error < -1
    assert "(-100.0% to " in str(difference)
    scores = SegmentScores(column="shop", value="a", rows=20, challenger={}, difference=difference)
    (segment,) = judged_segments({"main": Breakdown(segments=[scores])})
    assert "(-100.0% to " in segment.change


def test_a_negative_loss_may_fall_further():
    assert difference_of([-2.0] * 20, [1.0] * 20).interval == pytest.approx((-3, -3))


def test_the_metrics_of_the_squared_error_have_one_verdict():
    def scored(predictions, targets):
        folds = zip(np.split(predictions, 40), np.split(targets, 40), strict=True)
        return Jackknife.of([NumberTally.of(own, true, 0.0) for own, true in folds])

    seen = set()
    for seed in range(40):
        random = np.random.default_rng(seed)
        targets = random.normal(size=80)
        first = scored(targets + random.standard_t(3, 80), targets)
        second = scored(targets + 1.6 * random.standard_t(3, 80), targets)
        intervals = second.intervals_above(first)
        verdicts = {verdict_on(name, intervals[name]) for name in ("loss", "rmse", "r2", "skill")}
        assert len(verdicts) == 1
        seen |= verdicts
        for name, interval in intervals.items():
            assert np.mean(interval) == pytest.approx(second.metrics[name] - first.metrics[name])
    assert seen >= {"worse", ""}
