"""What counts as evidence about a module: which items are copies, and how sure a mean loss is."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from shardfit.learning.modules.items import Items
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.spread import measured
from shardfit.learning.trials.repeats import event_numbers


def rows_among(items):
    """Count the rows, of which copies make one."""
    found = Items(list(items))
    hashes = found.keys()
    return len(set(zip(hashes, event_numbers(hashes, found), strict=True)))


def clicks(count, users):
    draws = np.random.default_rng(0)
    return list(zip(draws.integers(0, users, count).tolist(), draws.zipf(2, count).tolist(), strict=True))


@pytest.mark.parametrize("users", [2, 100, 3000])
def test_events_are_rows_of_their_own_and_a_day_that_comes_again_adds_none(users):
    log = clicks(2000, users)
    assert rows_among(log) == rows_among(sorted(log)) == len(log)
    assert rows_among(log + log[500:900] + log[600:800]) == pytest.approx(len(log), abs=5)


def test_copies_in_any_order_stay_one_row():
    draws = np.random.default_rng(0)
    pairs = np.unique(clicks(2000, 500), axis=0)
    assert rows_among(draws.permutation(np.concatenate([pairs, pairs[:200]]))) == len(pairs)
    oversampled = draws.choice(draws.random((300, 4)), 900)
    assert rows_among(oversampled) == len(np.unique(oversampled, axis=0))


class Scaled(nn.Module):
    def __init__(self, factor, losses, *, is_mean):
        super().__init__()
        self.factor = nn.Parameter(torch.tensor(factor))
        self.losses = losses
        self.is_mean = is_mean

    def step(self, batch):
        losses = self.losses(self.factor * batch)
        return {"loss": losses.mean(), "count": losses.numel()} if self.is_mean else losses


LOSSES = {
    "by item": lambda batch: batch.square().sum(1),
    "by token": lambda batch: batch[batch > 0],
    "in-batch negatives": lambda batch: -(batch.tanh() @ batch.tanh().T).log_softmax(1).diagonal(),
    "random": lambda batch: (batch + torch.randn_like(batch)).square().sum(1),
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("batch_size", [256, 90, 4])
def test_a_mean_has_the_errors_that_its_items_have(loss, batch_size):
    items = Items(torch.randn(200, 3, generator=torch.Generator().manual_seed(0)))
    found = []
    for is_mean in (False, True):
        modules = (Scaled(factor, LOSSES[loss], is_mean=is_mean) for factor in (1.0, 0.5))
        one, other = (measured(ModuleLearner(each), items, batch_size) for each in modules)
        assert sum(total for total, _ in one.folds(40)) == pytest.approx(one.loss * one.rows, rel=1e-5)
        found.append([one.standard_error, one.paired_error(other, "loss")])
    assert found[1] == pytest.approx(found[0], rel=0.35)


def test_one_measurement_is_no_evidence():
    items = Items(torch.ones(1, 50))
    one, other = (measured(ModuleLearner(Scaled(each, torch.abs, is_mean=True)), items, 8) for each in (1.0, 2.0))
    assert (one.standard_error, one.paired_error(other, "loss"), one.lead_over(other)) == (math.inf, None, 0)
