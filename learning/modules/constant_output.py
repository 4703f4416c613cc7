"""Making a module give every item the same output, so that its loss shows only the targets and the loss function."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from shardfit.core.errors import InputError
from shardfit.learning.metrics.tallies import Metrics
from shardfit.learning.modules.items import Items
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.scores import Scores
from shardfit.learning.modules.values import Values

# The large outputs lie above and below any target, where a loss may weigh the two sides differently.
OUTPUT_SCALES = (1.0, 1e9, -1e9)
_MOST_BATCHES = 8


@dataclass(frozen=True)
class ConstantModel:
    """The scores of a model that knows the targets but no inputs, and whether its loss is a squared error.

    If it is, `lead` is how far the trained module's loss is below its own.
    """

    metrics: Metrics
    has_squared_loss: bool = False
    lead: float = 0.0

    @classmethod
    def of(cls, trained: ModuleLearner, items: Items, batch_size: int) -> Self:
        """Score a trained module's mean output on some of the items. There are no scores if its step fails on that."""
        with suppress(InputError):
            with average_output(trained.module):
                constant = _on_first_batches(trained, items, batch_size)
            if not _has_squared_loss(trained, items, batch_size):
                return cls(constant.metrics())
            lead = constant.loss - _on_first_batches(trained, items, batch_size).loss
            return cls(constant.metrics(), has_squared_loss=True, lead=lead)
        return cls({})


def losses_on_fixed_outputs(learner: ModuleLearner, items: Items, batch_size: int) -> list[Values]:
    """Compute a module's losses on several fixed outputs, joined for each of the first batches of the items."""
    by_scale = [_on_fixed_output(learner, items, batch_size, scale).batches for scale in OUTPUT_SCALES]
    return [{"loss": torch.cat([each["loss"] for each in batch])} for batch in zip(*by_scale, strict=True)]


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


def _has_squared_loss(learner: ModuleLearner, items: Items, batch_size: int) -> bool:
    """Whether doubling a large output makes the loss four times as large. An absolute error would only double."""
    large = max(OUTPUT_SCALES)
    first_batch = items.at(range(min(len(items), batch_size)))
    once = _on_fixed_output(learner, first_batch, batch_size, large).loss
    twice = _on_fixed_output(learner, first_batch, batch_size, 2 * large).loss
    return once > 0 and math.isfinite(twice) and round(twice / once) == 2**2


def _on_fixed_output(learner: ModuleLearner, items: Items, batch_size: int, scale: float) -> Scores:
    """Score the first few batches of the items, with the module's output fixed at this scale."""
    with fixed_output(learner.module, scale):
        return _on_first_batches(learner, items, batch_size)


def _on_first_batches(learner: ModuleLearner, items: Items, batch_size: int) -> Scores:
    """Score the first few batches of the items."""
    first = items.at(range(min(len(items), _MOST_BATCHES * batch_size)))
    return Scores.gathered(first.scored(learner, batch_size))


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
