"""Making a module give every item the same output, so that its loss shows only the targets and the loss function."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

# The large outputs lie above and below any target, where a loss may weigh the two sides differently.
OUTPUT_SCALES = (1.0, 1e6, -1e6)


@contextmanager
def fixed_output(module: nn.Module, scale: float) -> Iterator[None]:
    """Make a module's output a fixed pattern times `scale`, whatever its layers are, until the block ends.

    While a layer runs, its matrices are 0 and its biases are the pattern, so the output is the last layer's bias. Any
    other code sees the true weights, so a penalty on them still shows in the loss.
    """
    own_values: dict[nn.Parameter, Tensor] = {}

    def replace_weights(layer: nn.Module, _inputs: Any) -> None:
        """Put the stand-ins in place of a layer's parameters."""
        for parameter in layer.parameters(recurse=False):
            own_values.setdefault(parameter, parameter.data)
            parameter.data = _stand_in_for(parameter, scale)

    def restore_weights(layer: nn.Module, _inputs: Any, _output: Any) -> None:
        """Give a layer its own parameters back."""
        for parameter in layer.parameters(recurse=False):
            parameter.data = own_values[parameter]

    with ExitStack() as hooks:
        for layer in _layers_of(module):
            hooks.enter_context(layer.register_forward_pre_hook(replace_weights))
            hooks.enter_context(layer.register_forward_hook(restore_weights, always_call=True))
        yield


@contextmanager
def average_output(module: nn.Module) -> Iterator[None]:
    """Make each layer give all items of a batch their mean output, until the block ends.

    A trained module then predicts one typical value, as a model would that knew the targets and none of the inputs.
    """

    def average(_layer: nn.Module, _inputs: Any, output: Any) -> Any:
        """Replace an output by its mean over the first dimension, if it is a tensor of floats."""
        if isinstance(output, Tensor) and output.is_floating_point() and output.ndim:
            return output.mean(dim=0, keepdim=True).expand_as(output).clone()
        return output

    with ExitStack() as hooks:
        for layer in _layers_of(module):
            hooks.enter_context(layer.register_forward_hook(average))
        yield


def _layers_of(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the submodules that have parameters of their own, but for scripted ones, which take no hooks."""
    for layer in module.modules():
        has_parameters = bool(list(layer.parameters(recurse=False)))
        if has_parameters and not isinstance(layer, torch.jit.ScriptModule):
            yield layer


def _stand_in_for(values: Tensor, scale: float) -> Tensor:
    """Make zeros in place of a matrix, and a fixed pattern times `scale` in place of a vector or a single number."""
    if values.ndim > 1:
        return torch.zeros_like(values)
    # At 0 or 1, or with equal scores for all classes, many different losses agree.
    pattern = scale * torch.arange(1, values.numel() + 1).cos()
    return pattern.reshape(values.shape).to(values)
