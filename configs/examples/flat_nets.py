"""A network and a loss for own-network.yaml."""

from torch import Tensor, nn


def build(inputs: int, outputs: int) -> nn.Module:
    """Build the network, from the number of encoded inputs and the number of outputs."""
    return nn.Sequential(nn.Linear(inputs, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, outputs))


def huber(outputs: Tensor, targets: Tensor) -> Tensor:
    """Return the batch's mean Huber loss, which outliers move less than the squared error."""
    return nn.functional.huber_loss(outputs, targets)
