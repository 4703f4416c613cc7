"""Choosing a device, and the PyTorch settings under which work repeats bit for bit."""

import copy
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardfit.configs.compute import ComputeConfig, Device
from shardfit.core.errors import InputError
from shardfit.learning.runtime.generators import own_generators
from shardfit.learning.runtime.linear import prefers_onednn
from shardfit.learning.runtime.trees import mapped

_IS_PRESENT: dict[str, Callable[[], bool]] = {
    "cuda": lambda: torch.cuda.is_available(),
    "mps": lambda: torch.backends.mps.is_available(),
    "cpu": lambda: True,
}


def is_present(device: Device) -> bool:
    """Whether this machine has the device. `auto` can always fall back on the CPU."""
    return device == "auto" or _IS_PRESENT[device]()


def choose_device(wanted: Device) -> torch.device:
    """Resolve `compute.device`, and refuse a device that this machine lacks."""
    if wanted == "auto":
        # MPS has gradients that do not repeat, so it is used only by name.
        return torch.device("cuda" if _IS_PRESENT["cuda"]() else "cpu")
    if not _IS_PRESENT[wanted]():
        raise InputError(
            f"compute.device is {wanted!r}, but PyTorch {torch.__version__} finds no such device here. "
            "Set compute.device to cpu or auto, or install a build of PyTorch that supports the device."
        )
    return torch.device(wanted)


@contextmanager
def computing(compute: ComputeConfig) -> Iterator[torch.device]:
    """Set PyTorch up for one job on this thread, and leave the caller's settings and generator as they were."""
    device = choose_device(compute.device)
    with ExitStack() as undo:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(compute.threads)
        # Denormals build up in Adam's state and slow later epochs down.
        undo.callback(torch.set_flush_denormal, False)
        torch.set_flush_denormal(True)
        undo.enter_context(own_generators())
        undo.enter_context(full_float32())
        if device.type == "cuda":
            undo.enter_context(cuda_kernels(deterministic=compute.deterministic))
            undo.callback(torch.cuda.set_rng_state, torch.cuda.get_rng_state())
        yield device


@contextmanager
def full_float32() -> Iterator[None]:
    """Keep float32 at full precision within the block, though cuDNN's default or the caller would allow TF32."""
    backends: Any = torch.backends
    cudnn = backends.cudnn
    onednn = backends.mkldnn
    # PyTorch 2.9 added a switch for each kind of kernel. Reading one of the older two raises if those disagree.
    switches = []
    if hasattr(backends, "fp32_precision"):
        switches = [backends.cuda.matmul, cudnn.conv, cudnn.rnn, onednn.matmul, onednn.conv, onednn.rnn]
    with ExitStack() as undo:
        for each in switches:
            undo.callback(setattr, each, "fp32_precision", each.fp32_precision)
        with suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            undo.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False
        for each in switches:
            each.fp32_precision = "ieee"
        yield


@contextmanager
def cuda_kernels(*, deterministic: bool) -> Iterator[None]:
    """Use deterministic CUDA kernels within the block, or else let cuDNN pick the quickest by timing them."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    filling: Any = torch.utils.deterministic
    with ExitStack() as undo:
        undo.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
        torch.use_deterministic_algorithms(deterministic)
        undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        torch.backends.cudnn.benchmark = not deterministic
        # PyTorch would launch one more kernel for each new tensor, to fill what is then overwritten.
        undo.callback(setattr, filling, "fill_uninitialized_memory", filling.fill_uninitialized_memory)
        filling.fill_uninitialized_memory = False
        yield


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor to a device. A copy to a GPU leaves from pinned memory, so the host need not wait for it."""
    if device.type != "cuda" or not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested:
        return tensor.to(device)
    # pin_memory() would keep the strides of an expanded tensor, and then refuse to fill it.
    pinned = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return pinned.to(device, non_blocking=True)


def batch_on(batch: Any, device: torch.device) -> Any:
    """Move a user's batch to a device. A container with a `to` of its own, such as a PackedSequence, uses it."""

    def moves_itself(part: Any) -> bool:
        return callable(getattr(type(part), "to", None))

    def move(part: Any) -> Any:
        """Move a tensor, or an object with a method `to`, to the device. Leave anything else as it is."""
        if isinstance(part, Tensor):
            return moved(part, device)
        if moves_itself(part):
            # A BatchEncoding moves in place.
            return copy.copy(part).to(device)
        return part

    if device.type == "cpu":
        return batch
    return mapped(batch, move, moves_itself)


def failure_of(device: torch.device) -> str | None:
    """Return CUDA's message if an error, such as a failed assert, has left this process unable to use the GPU."""
    if device.type != "cuda":
        return None
    try:
        torch.cuda.synchronize(device)
    except RuntimeError as error:
        return str(error).splitlines()[0]
    return None


def describe_environment(device: torch.device) -> str:
    """Describe all that must stay the same, beside the data and the config, for the bits to stay the same."""
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    if device.type == "cuda" and not torch.are_deterministic_algorithms_enabled():
        hardware += " with kernels that do not repeat"
    library = " with oneDNN" if prefers_onednn() else ""
    return (
        f"{hardware} on {platform.machine()} {torch.backends.cpu.get_cpu_capability()}{library}, "
        f"threads {torch.get_num_threads()}, torch {torch.__version__}, numpy {np.__version__}"
    )
