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
    """A pickle of an object without its weights, which go through the store.

    Code from a script or a notebook is copied in. `setting` names the object in messages.
    """

    content: bytes
    setting: str
    # Unpickling a class where it was defined would overwrite its methods, and freeze the globals that they see.
    # So at home there is a second pickle, which only points to its classes.
    at_home: tuple[bytes, list[type]] | None = None

    def __reduce__(self) -> tuple[type, tuple[bytes, str]]:
        """Pickle only what a worker needs, without the classes of this process in `at_home`."""
        return Blueprint, (self.content, self.setting)

    @staticmethod
    def of(thing: Thing, setting: str) -> "Blueprint[Thing]":
        """Pickle an object, or raise an `InputError` that names its `setting`."""
        classes: list[type] = []
        try:
            return Blueprint(_pack(thing, None), setting, (_pack(thing, classes), classes))
        except Exception as error:  # The user's classes may raise anything.
            raise InputError(
                f"{setting} cannot be sent to a worker: {error}. Leave out what cannot be pickled, or for a module "
                "give a function that builds it as it is to be trained."
            ) from error

    def build(self) -> Thing:
        """Unpickle a fresh copy on the CPU, with zeros for weights.

        In the process that made it, the pickle `at_home` is used, which points to the existing classes and does not
        copy them.
        """
        try:
            content, classes = self.at_home or (self.content, [])
            unpacker = _Unpacker(content, classes)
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
    """Build the user's module on the CPU. If it was given as a function, call that with seeded generators."""
    source = blueprint.build()
    fix = "Give one that takes no arguments, or the module itself"
    with own_generators(derive_seed(seed, "weights")), blaming("The function for the module failed", fix):
        module = source if isinstance(source, nn.Module) else source()
    if not isinstance(module, nn.Module):
        raise InputError(f"The function for the module returned a {type(module).__name__}. Return a torch.nn.Module.")
    return module.cpu()


def _pack(thing: object, classes: list[type] | None) -> bytes:
    """Pickle an object without its weights, and then the attributes and hooks of those weights."""
    weights = [*thing.parameters(), *saved_buffers(thing).values()] if isinstance(thing, nn.Module) else []
    content = io.BytesIO()
    packer = _Packer(content, weights, classes)
    packer.dump(thing)
    # Attributes and hooks may refer to the module and its weights, so they come after it.
    extras = [(weight, extras_of(weight)) for weight in weights]
    packer.dump([(weight, of_weight) for weight, of_weight in extras if any(of_weight)])
    return content.getvalue()


def extras_of(tensor: Tensor) -> tuple[dict[str, Any], list[Any], list[Any]]:
    """Return a tensor's attributes, and its hooks before and after a gradient is added up.

    PyTorch does not pickle these.
    """
    before = tensor._backward_hooks or {}
    after = tensor._post_accumulate_grad_hooks or {}
    return vars(tensor), list(before.values()), list(after.values())


def _attach(weight: Tensor, attributes: dict[str, Any], before: list[Any], after: list[Any]) -> None:
    """Restore an unpickled weight's attributes, and its hooks for `before` and `after` a gradient is added up."""
    vars(weight).update(attributes)
    # A weight that has been frozen since takes no hook.
    if not weight.requires_grad:
        return
    for hook in before:
        weight.register_hook(hook)
    for hook in after:
        weight.register_post_accumulate_grad_hook(hook)


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles only the shapes of the `weights`. Given a list of `classes`, it adds each class to that instead."""

    def __init__(self, file: io.BytesIO, weights: list[Tensor], classes: list[type] | None) -> None:
        """Number the `weights`, so that only their shapes are pickled.

        If `classes` is a list, each class is appended to it in place of being pickled.
        """
        super().__init__(file)
        self._classes = classes
        self._numbers = {id(tensor): number for number, tensor in enumerate(weights)}

    def persistent_id(self, thing: Any) -> Any:
        """Return what to pickle in place of an object, or None to pickle it as usual.

        A class becomes its place in `classes`, and a weight becomes its number, shape, type and flags.
        """
        if self._classes is not None and isinstance(thing, type):
            self._classes.append(thing)
            return len(self._classes) - 1
        if id(thing) not in self._numbers:
            return None
        is_parameter = isinstance(thing, nn.Parameter)
        return self._numbers[id(thing)], tuple(thing.shape), thing.dtype, is_parameter, thing.requires_grad

    def reducer_override(self, thing: Any) -> Any:
        """Pickle a lock as a new one."""
        return (_LOCKS[type(thing)], ()) if type(thing) in _LOCKS else super().reducer_override(thing)


class _Unpacker(pickle.Unpickler):
    """Reads what `_Packer` wrote, and makes zeros for the weights."""

    def __init__(self, content: bytes, classes: list[type]) -> None:
        super().__init__(io.BytesIO(content))
        self._classes = classes
        # By number, so that tied tensors stay one.
        self._weights: dict[int, Tensor] = {}

    def persistent_load(self, outline: Any) -> Tensor | type:
        """Turn what `_Packer.persistent_id` wrote back into a class, or into a weight filled with zeros."""
        if isinstance(outline, int):
            return self._classes[outline]
        number, shape, dtype, is_parameter, requires_grad = outline
        if number not in self._weights:
            zeros = torch.zeros(shape, dtype=dtype)
            self._weights[number] = nn.Parameter(zeros, requires_grad) if is_parameter else zeros
        return self._weights[number]
