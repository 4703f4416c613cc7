"""A linear layer that trains on the quicker of PyTorch's two CPU libraries."""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional

# Below this many multiplications, changing the layout costs more than oneDNN saves.
_LEAST_PRODUCTS = 10_000_000


@cache
def prefers_onednn() -> bool:
    """Whether this is an AMD processor with AVX-512, where PyTorch's default MKL runs at half of oneDNN's speed."""
    # Older releases of PyTorch do not name the processor.
    name = torch.cpu.get_capabilities().get("cpu_name", "") if hasattr(torch.cpu, "get_capabilities") else ""
    return (
        "AMD" in name and torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()
    )


class Linear(nn.Linear):
    """A linear layer whose large training steps use oneDNN where that is quicker."""

    def forward(self, inputs: Tensor) -> Tensor:
        """Apply the layer, through oneDNN if this is a large training step on a CPU where that is quicker."""
        is_large = inputs.numel() * self.out_features >= _LEAST_PRODUCTS
        if self.training and is_large and inputs.is_cpu and prefers_onednn() and not torch.is_autocast_enabled("cpu"):
            return functional.linear(inputs.to_mkldnn(), self.weight, self.bias).to_dense()
        return super().forward(inputs)
