"""The number formats in which gradients travel. Each works along the last dimension."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn import functional

from shardfit.configs.parallel import Compression

BLOCK = 256
"""int8 has a scale for each block of this many values. Blocks count from the start of the whole vector, so that
cutting it into partitions changes no value."""


def encode(values: Tensor, compression: Compression) -> dict[str, Tensor]:
    """`codes` has one for each value."""
    return _ENCODERS[compression](values)


def decode(encoded: Mapping[str, Tensor], lead: int = 0) -> Tensor:
    """As float32. The codes start `lead` values into their first block."""
    values = encoded["codes"].float()
    if "scales" not in encoded:
        return values
    scales = encoded["scales"].unsqueeze(-1).expand(*encoded["scales"].shape, BLOCK).flatten(-2)
    return values.mul_(scales[..., lead : lead + values.shape[-1]])


def _int8(values: Tensor) -> dict[str, Tensor]:
    length = values.shape[-1]
    blocks = functional.pad(values, (0, -length % BLOCK)).unflatten(-1, (-1, BLOCK))
    scales = blocks.abs().amax(dim=-1) / 127
    codes = (blocks / scales.clamp_min(torch.finfo(torch.float32).tiny).unsqueeze(-1)).round_().to(torch.int8)
    return {"codes": codes.flatten(-2)[..., :length], "scales": scales}


_ENCODERS: dict[Compression, Callable[[Tensor], dict[str, Tensor]]] = {
    "none": lambda values: {"codes": values},
    "bf16": lambda values: {"codes": values.bfloat16()},
    "fp16": lambda values: {"codes": values.half()},
    "int8": _int8,
}
