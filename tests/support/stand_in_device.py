"""PyTorch's `meta` device in a GPU's place. It holds no values, but shows every tensor that was left on the wrong side.

It cannot show kernels, autocast, pinned memory or NCCL.
"""

from collections import Counter
from contextlib import contextmanager, nullcontext
from importlib import import_module

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
DEVICE = torch.device("meta")
# CUDA takes their indices from the CPU too.
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class MisplacedError(AssertionError):
    pass


class StandIn(TorchDispatchMode):
    """What is read back is all ones, so that no count is zero. `operations` counts those that ran on the device."""

    def __init__(self, operations):
        super().__init__()
        self.operations = operations

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options, name = options or {}, operation.overloadpacket
        checked = [arguments[0], *arguments[2:]] if name in _INDEXING and arguments[0].is_meta else [arguments, options]
        tensors = [each for each in tree_leaves(checked) if isinstance(each, torch.Tensor)]
        if not any(each.is_meta for each in tensors):
            return operation(*arguments, **options)
        self.operations[name.__name__] += 1
        first = arguments[0]
        if name is aten._local_scalar_dense:
            return torch.ones((), dtype=first.dtype).item()
        if name is aten._to_copy and options.get("device", DEVICE) != DEVICE:
            return torch.ones(first.shape, dtype=options.get("dtype", first.dtype))
        if name is aten.copy_:
            return first if first.is_meta else first.fill_(1)
        if any(each.is_cpu and each.ndim for each in tensors):
            raise MisplacedError(f"{operation} has tensors on both the device and the CPU")
        if any(each.is_meta and each.dtype == torch.float64 for each in tensors):
            raise MisplacedError(f"{operation} has float64 on the device, which MPS lacks")
        return operation(*arguments, **options)


def train_on_it(monkeypatch):
    """Every job of the inline engine then runs on the stand-in. Returns the count of its operations."""
    from shardfit.learning.modules.source import ModuleClass
    from shardfit.tasks.jobs import runner

    computing, operations, modules = runner.computing, Counter(), torch.get_device_module

    @contextmanager
    def on_the_stand_in(compute):
        with computing(compute), StandIn(operations):
            yield DEVICE

    monkeypatch.setattr(runner, "computing", on_the_stand_in)
    # No other process has this device.
    monkeypatch.setattr(ModuleClass, "is_importable", lambda _: False)
    # What PyTorch offers on a GPU, but not on this device.
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    monkeypatch.setattr(
        import_module("torch.optim.optimizer"), "_get_fused_kernels_supported_devices", lambda: ["meta", "cpu"]
    )
    monkeypatch.setattr(torch, "get_device_module", lambda device=None: torch if device == DEVICE else modules(device))
    return operations
