"""Setting the weights of a user's module: drawn by an initializer, or given by name."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from shardfit.core.errors import InputError, blaming, did_you_mean, listed
from shardfit.core.seeds import derive_seed
from shardfit.learning.feed_forward.initializers import Initializer


@torch.no_grad()
def draw_weights(module: nn.Module, initializer: Initializer, seed: int) -> None:
    """Apply the initializer to each parameter. Frozen ones and an embedding's padding row stay as they are."""
    paddings = []
    for layer in module.modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.padding_idx is not None:
            row = layer.weight[layer.padding_idx]
            paddings.append((row, row.clone()))
    with torch.random.fork_rng(devices=[]):
        for name, parameter in module.named_parameters():
            if parameter.requires_grad:
                torch.default_generator.manual_seed(derive_seed(seed, "initializer", name))
                with blaming(f"set_initializer failed on {name!r}", "Give a function of a name and a tensor"):
                    initializer(name, parameter)
    for row, values in paddings:
        row.copy_(values)


@torch.no_grad()
def give_weights(module: nn.Module, given: Mapping[str, Any], origin: str, *, allow_extra: bool = False) -> None:
    """Copy in some or all parameters and buffers. `origin` names them in messages."""
    own = module.state_dict()
    extra = [name for name in given if name not in own]
    if extra and not allow_extra:
        raise InputError(
            f"{origin} has {listed(extra, 5)}, which the module lacks.{did_you_mean(extra[0], own)} "
            "Remove it, or call set_allow_extra_params(True)."
        )
    for name in given:
        if name in extra:
            continue
        values = torch.as_tensor(given[name])
        if values.shape != own[name].shape:
            raise InputError(
                f"{origin} has {name!r} in the shape {tuple(values.shape)}, but the module's is "
                f"{tuple(own[name].shape)}. Give that shape, or leave it out."
            )
        own[name].copy_(values)
