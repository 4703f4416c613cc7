"""A constant output tells losses apart, whatever the layers."""

from functools import partial
from itertools import combinations

import pytest
import torch
from torch import nn
from torch.nn import functional

from shardfit.learning.modules.constant_output import constant_output

INPUTS = torch.randn(12, 4, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(12) % 2


def deep(outputs):
    return nn.Sequential(nn.Linear(4, 9), nn.BatchNorm1d(9), nn.GELU(), nn.LayerNorm(9), nn.Linear(9, outputs)).eval()


def test_any_layers_give_the_same_output_and_get_their_weights_back():
    network = deep(3)
    shallow = nn.Linear(4, 3)
    before = network(INPUTS)
    with constant_output(network), constant_output(shallow):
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
    ids=["one output", "classes"],
)
def test_common_losses_differ_on_it(outputs, targets, losses):
    network = deep(outputs)
    with constant_output(network):
        values = [loss(network(INPUTS), targets, reduction="none") for loss in losses]
    for first, second in combinations(values, 2):
        assert not torch.allclose(first, second, rtol=0.01)
