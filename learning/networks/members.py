"""Layers that hold all members of an ensemble, and take (members, rows, width)."""

import math

import torch
from torch import Tensor, nn


class MemberLinear(nn.Linear):
    """A linear layer for each member. As in a plain one, a row of the weights belongs to a unit."""

    def __init__(self, inputs: int, outputs: int, members: int) -> None:
        super().__init__(inputs, members * outputs)
        self.members = members

    def forward(self, inputs: Tensor) -> Tensor:
        """Apply each ensemble member's own weights to its own inputs, of the shape (members, rows, width)."""
        weights = self.weight.view(self.members, -1, self.in_features)
        return torch.baddbmm(self.bias.view(self.members, 1, -1), inputs, weights.mT)


class MemberHead(nn.Linear):
    """Each member's outputs in training, and otherwise their mean. A row of the weights belongs to an output."""

    def __init__(self, inputs: int, outputs: int, members: int) -> None:
        super().__init__(members * inputs, outputs)
        self.members = members
        with torch.no_grad():
            # nn.Linear scaled the first weights for all members' inputs, but each member reads only its own.
            self.weight.mul_(math.sqrt(members))

    def forward(self, inputs: Tensor) -> Tensor:
        """Compute each ensemble member's outputs, and outside of training average them."""
        outputs = inputs @ self.weight.view(self.out_features, self.members, -1).permute(1, 2, 0) + self.bias
        return outputs if self.training else outputs.mean(dim=0)
