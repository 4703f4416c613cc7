"""Tensors that a module's state dict leaves out, though its outputs may depend on them."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn


def unsaved_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Such as a fixed random projection."""
    saved = module.state_dict().keys()
    attributes = {
        f"{prefix}.{name}".lstrip("."): value
        for prefix, layer in module.named_modules()
        for name, value in vars(layer).items()
        if isinstance(value, Tensor)
    }
    return {
        name: tensor
        for name, tensor in (attributes | dict(module.named_buffers())).items()
        if name not in saved and not (tensor.requires_grad or tensor.layout != torch.strided or tensor.is_complex())
    }


def restore_unsaved(module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """One that a fresh module lacks, or has in another shape, was only a cache."""
    for name, own in unsaved_tensors(module).items():
        if name in tensors and tensors[name].shape == own.shape:
            layer, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(layer), attribute, tensors[name].to(own))
