"""How a user's module and functions reach the workers. They travel with each job, and are never stored."""

import io
import pickle
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import cloudpickle
import torch
from torch import Tensor, nn

from shardfit.core.errors import InputError, blaming
from shardfit.core.seeds import derive_seed
from shardfit.learning.runtime.generators import own_generators
from shardfit.learning.sync.partitions import saved_buffers

Thing = TypeVar("Thing")
ModuleSource = nn.Module | Callable[[], nn.Module]

_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}


@dataclass(frozen=True, repr=False)
class Blueprint(Generic[Thing]):
    """An object less its weights, which go through the store. Code from a script or a notebook is copied in."""

    content: bytes
    setting: str
    # Unpickling a class where it was defined would overwrite its methods, and freeze the globals that they see.
    # So at home there is a second pickle, which only points to its classes.
    at_home: tuple[bytes, list[type]] | None = None

    def __reduce__(self) -> tuple[type, tuple[bytes, str]]:
        return Blueprint, (self.content, self.setting)

    @staticmethod
    def of(thing: Thing, setting: str) -> "Blueprint[Thing]":
        classes: list[type] = []
        try:
            return Blueprint(_pack(thing, None), setting, (_pack(thing, classes), classes))
        except Exception as error:  # The user's classes may raise anything.
            raise InputError(
                f"{setting} cannot be sent to a worker: {error}. Leave out what cannot be pickled, or for a module "
                "give a function that builds it as it is to be trained."
            ) from error

    def build(self) -> Thing:
        """A fresh copy on the CPU, with zeros for weights."""
        try:
            unpacker = _Unpacker(*self.at_home or (self.content, []))
            thing: Thing = unpacker.load()
            for weight, extras in unpacker.load():
                _attach(weight, *extras)
        except (ImportError, AttributeError) as error:
            raise InputError(
                f"A worker cannot rebuild {self.setting}: {error}. Install that code where the workers run, or "
                "define it in your script."
            ) from error
        return thing


def build_module(blueprint: Blueprint[ModuleSource], seed: int) -> nn.Module:
    source = blueprint.build()
    fix = "Give one that takes no arguments, or the module itself"
    with own_generators(derive_seed(seed, "weights")), blaming("The function for the module failed", fix):
        module = source if isinstance(source, nn.Module) else source()
    if not isinstance(module, nn.Module):
        raise InputError(f"The function for the module returned a {type(module).__name__}. Return a torch.nn.Module.")
    return module.cpu()


def _pack(thing: object, classes: list[type] | None) -> bytes:
    weights = [*thing.parameters(), *saved_buffers(thing).values()] if isinstance(thing, nn.Module) else []
    content = io.BytesIO()
    packer = _Packer(content, weights, classes)
    packer.dump(thing)
    # They may refer to the module and its weights, so they come after it.
    packer.dump([(each, extras) for each in weights if any(extras := extras_of(each))])
    return content.getvalue()


def extras_of(tensor: Tensor) -> tuple[dict[str, Any], list[Any], list[Any]]:
    """Its attributes, and its hooks before and after a gradient is added up, which PyTorch does not pickle."""
    before, after = (
        list((each or {}).values()) for each in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks)
    )
    return vars(tensor), before, after


def _attach(weight: Tensor, attributes: dict[str, Any], before: list[Any], after: list[Any]) -> None:
    vars(weight).update(attributes)
    # A weight that has been frozen since takes no hook.
    for hook in before if weight.requires_grad else ():
        weight.register_hook(hook)
    for hook in after if weight.requires_grad else ():
        weight.register_post_accumulate_grad_hook(hook)


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Given a list of `classes`, it adds each class to that instead of pickling it."""

    def __init__(self, file: io.BytesIO, weights: list[Tensor], classes: list[type] | None) -> None:
        super().__init__(file)
        self._classes = classes
        self._numbers = {id(tensor): number for number, tensor in enumerate(weights)}

    def persistent_id(self, thing: Any) -> Any:
        if self._classes is not None and isinstance(thing, type):
            self._classes.append(thing)
            return len(self._classes) - 1
        if id(thing) not in self._numbers:
            return None
        is_parameter = isinstance(thing, nn.Parameter)
        return self._numbers[id(thing)], tuple(thing.shape), thing.dtype, is_parameter, thing.requires_grad

    def reducer_override(self, thing: Any) -> Any:
        return (_LOCKS[type(thing)], ()) if type(thing) in _LOCKS else super().reducer_override(thing)


class _Unpacker(pickle.Unpickler):
    def __init__(self, content: bytes, classes: list[type]) -> None:
        super().__init__(io.BytesIO(content))
        self._classes = classes
        # By number, so that tied tensors stay one.
        self._weights: dict[int, Tensor] = {}

    def persistent_load(self, outline: Any) -> Tensor | type:
        if isinstance(outline, int):
            return self._classes[outline]
        number, shape, dtype, is_parameter, requires_grad = outline
        if number not in self._weights:
            zeros = torch.zeros(shape, dtype=dtype)
            self._weights[number] = nn.Parameter(zeros, requires_grad) if is_parameter else zeros
        return self._weights[number]
