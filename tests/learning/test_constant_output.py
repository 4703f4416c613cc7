"""Outputs that are the same for every item, whatever the layers."""

from functools import partial
from itertools import combinations

import pytest
import torch
from torch import nn
from torch.nn import functional

from shardfit.learning.modules.constant_output import OUTPUT_SCALES, ConstantModel, average_output, fixed_output
from shardfit.learning.modules.items import Items
from shardfit.learning.modules.learner import ModuleLearner

INPUTS = torch.randn(12, 4, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(12) % 2


def deep(outputs):
    return nn.Sequential(nn.Linear(4, 9), nn.BatchNorm1d(9), nn.GELU(), nn.LayerNorm(9), nn.Linear(9, outputs)).eval()


def on_fixed_outputs(network, loss, targets):
    values = []
    for scale in OUTPUT_SCALES:
        with fixed_output(network, scale):
            values.append(loss(network(INPUTS), targets, reduction="none"))
    return torch.cat(values)


def dearer_if_too_high(outputs, targets, reduction):
    return torch.where(outputs > targets, 3, 1) * functional.mse_loss(outputs, targets, reduction=reduction)


def test_any_layers_give_the_same_output_and_get_their_weights_back():
    network = deep(3)
    shallow = nn.Linear(4, 3)
    before = network(INPUTS)
    with fixed_output(network, 1), fixed_output(shallow, 1):
        assert torch.equal(network(INPUTS), shallow(-INPUTS))
    assert torch.equal(network(INPUTS), before)


@pytest.mark.parametrize(
    ("outputs", "targets", "losses"),
    [
        (
            1,
            LABELS[:, None].float(),
            [
                functional.mse_loss,
                functional.l1_loss,
                functional.huber_loss,
                functional.binary_cross_entropy_with_logits,
            ],
        ),
        (1, LABELS[:, None] + 9000.0, [functional.mse_loss, dearer_if_too_high]),
        (
            2,
            LABELS,
            [
                functional.cross_entropy,
                partial(functional.cross_entropy, label_smoothing=0.05),
                partial(functional.cross_entropy, weight=torch.tensor([1.0, 2.0])),
                functional.multi_margin_loss,
            ],
        ),
    ],
    ids=["one output", "large targets", "classes"],
)
def test_common_losses_differ_on_it(outputs, targets, losses):
    network = deep(outputs)
    values = [on_fixed_outputs(network, loss, targets) for loss in losses]
    for first, second in combinations(values, 2):
        assert not torch.allclose(first, second, rtol=0.01)


def test_a_penalty_still_sees_the_true_weights():
    network = deep(1)
    before = network[0].weight.clone()
    with fixed_output(network, 1):
        network(INPUTS)
        assert torch.equal(network[0].weight, before)


def test_the_average_output_of_a_linear_model_is_its_mean_prediction():
    network = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 1))
    predictions = network(INPUTS)
    with average_output(network):
        torch.testing.assert_close(network(INPUTS), predictions.mean().expand(12, 1))
    assert torch.equal(network(INPUTS), predictions)


class WithALoss(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.layers = deep(1)
        self.loss = loss

    def step(self, batch):
        return self.loss(self.layers(batch[0])[:, 0], batch[1], reduction="none")


@pytest.mark.parametrize(
    ("loss", "is_squared"),
    [
        (functional.mse_loss, True),
        (functional.l1_loss, False),
        (functional.huber_loss, False),
        (functional.binary_cross_entropy_with_logits, False),
    ],
)
def test_a_squared_loss_is_told_by_its_growth(loss, is_squared):
    items = Items(torch.utils.data.TensorDataset(INPUTS, LABELS.float()))
    assert ConstantModel.of(ModuleLearner(WithALoss(loss)), items, 4).has_squared_loss == is_squared
