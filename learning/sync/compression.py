"""The number formats in which gradients travel. Each works along the last dimension."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn import functional

from shardfit.configs.parallel import Compression

BLOCK = 256
"""int8 has a scale for each block of this many values, and topk picks within each. Blocks count from the start of the
whole vector, so that cutting it into partitions changes no value."""


def encode(values: Tensor, compression: Compression, share: float = 1.0) -> dict[str, Tensor]:
    """Compress values into `codes`, one for each. topk keeps only the `share` of each block that is largest."""
    if compression == "topk":
        return _topk(values, share)
    return _ENCODERS[compression](values)


def decode(encoded: Mapping[str, Tensor], lead: int = 0) -> Tensor:
    """Turn what `encode` made back into float32 values.

    `lead` is how far into a block of `BLOCK` values the wanted ones start. For topk, the result runs to the end of the
    last block, with zeros for what was not sent.
    """
    values = encoded["codes"].float()
    if "places" in encoded:
        return values.new_zeros(len(values), BLOCK).scatter_(1, encoded["places"].long(), values).flatten()[lead:]
    if "scales" not in encoded:
        return values
    scales = encoded["scales"].unsqueeze(-1).expand(*encoded["scales"].shape, BLOCK).flatten(-2)
    return values.mul_(scales[..., lead : lead + values.shape[-1]])


def _in_blocks(values: Tensor) -> Tensor:
    """Pad the last dimension with zeros, and cut it into blocks."""
    padded = functional.pad(values, (0, -values.shape[-1] % BLOCK))
    return padded.reshape(*padded.shape[:-1], padded.shape[-1] // BLOCK, BLOCK)


def _topk(values: Tensor, share: float) -> dict[str, Tensor]:
    """Keep the largest values of each block as bfloat16, with their places in it."""
    blocks = _in_blocks(values)
    # A value's place replaces the last bits of its size, so there are no ties for the kernel to break.
    sizes = blocks.abs().view(torch.int32).bitwise_and_(-BLOCK).bitwise_or_(torch.arange(BLOCK, dtype=torch.int32))
    kept = min(max(round(share * BLOCK), 1), BLOCK)
    places = sizes.topk(kept).indices
    return {"codes": blocks.gather(1, places).bfloat16(), "places": places.to(torch.uint8)}


def _int8(values: Tensor) -> dict[str, Tensor]:
    """Round to int8, with a scale for each block."""
    length = values.shape[-1]
    blocks = _in_blocks(values)
    scales = blocks.abs().amax(dim=-1) / torch.iinfo(torch.int8).max
    codes = (blocks / scales.clamp_min(torch.finfo(torch.float32).tiny).unsqueeze(-1)).round_().to(torch.int8)
    return {"codes": codes.flatten(-2)[..., :length], "scales": scales}


_ENCODERS: dict[Compression, Callable[[Tensor], dict[str, Tensor]]] = {
    "none": lambda values: {"codes": values},
    "bf16": lambda values: {"codes": values.bfloat16()},
    "fp16": lambda values: {"codes": values.half()},
    "int8": _int8,
}
