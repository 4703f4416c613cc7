"""Tensors that a module's state dict leaves out, though its outputs may depend on them."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn


def unsaved_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Name the constant tensors that the state dict lacks, such as a fixed random projection."""
    saved = module.state_dict().keys()
    found = {}
    for prefix, layer in module.named_modules():
        for name, value in vars(layer).items():
            if isinstance(value, Tensor):
                found[f"{prefix}.{name}".lstrip(".")] = value
    found.update(module.named_buffers())
    return {name: tensor for name, tensor in found.items() if name not in saved and _can_be_stored(tensor)}


def _can_be_stored(tensor: Tensor) -> bool:
    """Whether a tensor is a constant that safetensors can hold: dense, real, and without a gradient."""
    return tensor.layout == torch.strided and not (tensor.requires_grad or tensor.is_complex())


def restore_unsaved(module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Put these tensors back. One that a fresh module lacks, or has in another shape, was only a cache."""
    for name, own in unsaved_tensors(module).items():
        if name in tensors and tensors[name].shape == own.shape:
            layer, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(layer), attribute, tensors[name].to(own))
