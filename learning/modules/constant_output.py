"""Telling whether two versions of a module have the same loss, though their layers differ."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


@contextmanager
def constant_output(module: nn.Module) -> Iterator[None]:
    """Give a module parameters that ignore its inputs, until the block ends.

    Every matrix is 0, and every bias a fixed pattern. The output is then the last bias, whatever layers come before
    it, so the loss on an item depends only on its target and on how the loss is defined.
    """
    originals = [(each, each.data) for each in module.parameters()]
    try:
        for parameter, original in originals:
            parameter.data = _stand_in_for(original)
        yield
    finally:
        for parameter, original in originals:
            parameter.data = original


def _stand_in_for(values: Tensor) -> Tensor:
    """Make zeros in place of a matrix, and a fixed pattern in place of a vector or a single number."""
    if values.ndim > 1:
        return torch.zeros_like(values)
    # At 0 or 1, or with equal scores for all classes, many different losses agree.
    pattern = torch.arange(1, values.numel() + 1).cos()
    return pattern.reshape(values.shape).to(values)
