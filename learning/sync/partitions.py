"""The flat vector of all that training changes, and its segments: one for each tensor.

The trainable parameters come first, and then the buffers. A tied tensor appears once, and a frozen one never.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn

from shardfit.learning.sync.gradients import Gradient, move_to

_IS_TRAINED = "is_trained_by_shardfit"

IF_MOVED = -1
"""In place of a count of examples: all of them count if the tensor has moved, and else none."""


def mark_as_trained(parameter: Tensor) -> None:
    """Keep a parameter in the flat vector, even while its module has it frozen."""
    setattr(parameter, _IS_TRAINED, True)


def is_trained(parameter: Tensor) -> bool:
    """Tell whether training may change a parameter: it needs a gradient now, or its module will unfreeze it later."""
    return parameter.requires_grad or hasattr(parameter, _IS_TRAINED)


def trainable(network: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in network.parameters() if is_trained(parameter)]


def saved_buffers(network: nn.Module) -> dict[str, Tensor]:
    """Name the buffers that the network's state dict has, which leaves out those that are not persistent."""
    persistent = network.state_dict().keys()
    return {name: buffer for name, buffer in network.named_buffers() if name in persistent}


def named_tensors(network: nn.Module) -> dict[str, Tensor]:
    """Name every parameter and saved buffer once. They share the network's memory."""
    return {name: tensor.detach() for name, tensor in (*network.named_parameters(), *saved_buffers(network).items())}


def constant_tensors(network: nn.Module) -> dict[str, Tensor]:
    """Name what the flat vector lacks: frozen parameters, and buffers that float32 might not hold exactly."""
    frozen = {name: each.detach() for name, each in network.named_parameters() if not is_trained(each)}
    return frozen | {name: each for name, each in saved_buffers(network).items() if each.dtype != torch.float32}


def load_named(network: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Copy tensors into the network's parameters and buffers of the same names."""
    own = named_tensors(network)
    for name, tensor in tensors.items():
        own[name].copy_(tensor)


def flatten(network: nn.Module, out: Tensor | None = None) -> Tensor:
    """Copy the network's flat vector to the CPU, into `out` if that is given."""
    tensors = _segments(network)
    if out is None:
        return _flat(tensors)
    for segment, tensor in zip(views_of(out, tensors), tensors, strict=True):
        segment.copy_(tensor.detach())
    return out


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    """Join tensors into one float32 vector on the CPU."""
    return torch.cat([tensor.detach().reshape(-1).float() for tensor in tensors]).cpu()


@torch.no_grad()
def load_flat(network: nn.Module, weights: Tensor) -> None:
    """Copy a flat vector into the network."""
    tensors = _segments(network)
    for tensor, segment in zip(tensors, views_of(weights, tensors), strict=True):
        values = segment.to(tensor.device)
        if tensor.dtype != torch.float32:
            # A counter stays an integer, and a value that never moved keeps the digits that float32 drops.
            moved = values if tensor.is_floating_point() else values.round()
            values = torch.where(tensor.float() == values, tensor, moved.to(tensor.dtype))
        tensor.copy_(values)


def movement(start: Tensor, network: nn.Module, reached: Sequence[int], targets: int) -> Gradient:
    """Compute how far the network moved from the flat weights `start`.

    `reached` counts examples for each trainable parameter. A buffer that moved counts all `targets`, and so
    does a parameter whose count is `IF_MOVED`.
    """
    return _movement(start, _segments(network), reached, targets)


def buffers_moved(start: Tensor, network: nn.Module, targets: int) -> Gradient:
    """Compute how far the buffers alone moved from their flat values `start`."""
    return _movement(start, list(saved_buffers(network).values()), [], targets)


def _movement(start: Tensor, tensors: Sequence[Tensor], reached: Sequence[int], targets: int) -> Gradient:
    """Compute the flat values `start` less these tensors, with the number of examples behind each tensor's move.

    `reached` has that number for the parameters, which come first. A buffer, or a parameter marked `IF_MOVED`, counts
    all `targets` if it has changed, and else none.
    """
    end = _flat(tensors)
    values = start - end
    lengths = [tensor.numel() for tensor in tensors]
    is_buffer = torch.arange(len(tensors)) >= len(reached)
    counts = [*reached] + [IF_MOVED] * (len(tensors) - len(reached))
    for position, (first, stop) in enumerate(pairwise(accumulate(lengths, initial=0))):
        if counts[position] != IF_MOVED:
            continue
        before = start[first:stop]
        after = end[first:stop]
        if is_buffer[position]:
            # A buffer may start at an infinity, as a running maximum does, and then take a finite value.
            values[first:stop] = move_to(before, after)
        else:
            # A value that stays infinite has not moved, though the subtraction gives NaN.
            values[first:stop] = (before - after).masked_fill(before == after, 0)
        is_unchanged = before.isclose(after, rtol=0, atol=0, equal_nan=True).all()
        counts[position] = 0 if is_unchanged else targets
    return Gradient(values, torch.tensor(lengths), torch.tensor(counts), is_buffer)


def views_of(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """View the start of a flat vector in the shapes of these tensors."""
    sizes = [tensor.numel() for tensor in tensors]
    return [part.view(each.shape) for part, each in zip(flat[: sum(sizes)].split(sizes), tensors, strict=True)]


def bytes_of(tensor: Tensor) -> Tensor:
    """View a contiguous tensor as a vector of bytes."""
    # A lone value counts as contiguous with any stride, which `view` would refuse.
    return tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8)


def laid_out_like(parameter: Tensor, values: Tensor) -> Tensor:
    """Give values the parameter's memory layout, such as channels_last. Fused optimizers walk memory in order."""
    if parameter.is_contiguous() or values.shape != parameter.shape:
        return values
    return torch.empty_like(parameter, dtype=values.dtype).copy_(values)


def _segments(network: nn.Module) -> list[Tensor]:
    """List the tensors of the flat vector in order: the trainable parameters, and then the saved buffers."""
    return [*trainable(network), *saved_buffers(network).values()]
