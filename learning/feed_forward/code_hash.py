"""A hash of a user's module and functions, with all that they refer to, so that an edit starts a new run.

A notebook's class has no source file, and a pickle differs from process to process. So it covers the bytecode of the
user's own code, its closures and the globals that it names, and the source of the files that it comes from.
"""

import dis
import hashlib
import inspect
import random
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cached_property, partial
from numbers import Number
from pathlib import Path, PurePath
from pickle import PicklingError
from types import CodeType, EllipsisType, FunctionType, MethodType, ModuleType, NoneType, SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from shardfit.learning.feed_forward.blueprint import extras_of
from shardfit.learning.modules.state import checksum
from shardfit.learning.runtime.own_files import is_installed, own_files

_PLAIN = (Number, str, bytes, NoneType, EllipsisType, PurePath, Enum, range, slice, torch.dtype)
_BOOKKEEPING = {"__dict__", "__weakref__", "__doc__", "__module__", "__slotnames__", "__firstlineno__", "_abc_impl"}
# Training seeds them, so their state here does not count.
_SEEDED = (vars(random)["_inst"], np.random.mtrand._rand, torch.default_generator)
_PICKLE_PROTOCOL = 4


class CodeHash:
    """A hash of some objects and all that they refer to. `parameters` has the ids of the parameters among those."""

    def __init__(self, *things: object) -> None:
        """Hash the objects and what they refer to, depth first, so that the order is always the same."""
        self._hash = hashlib.sha256()
        self.parameters = set[int]()
        # It holds each object, so that no other takes its id.
        self._seen: dict[int, tuple[int, object]] = {}
        waiting = list(things)
        while waiting:
            referents = self._add_object(waiting.pop())
            waiting += reversed(referents)

    def hexdigest(self) -> str:
        return self._hash.hexdigest()

    def _add_object(self, thing: Any) -> list[Any]:
        """Hash the object itself, and return what it refers to."""
        if isinstance(thing, _PLAIN):
            self._add(thing)
            return []
        if isinstance(thing, tuple | frozenset | set):
            self._add(len(thing))
            return list(thing) if isinstance(thing, tuple) else sorted(thing, key=repr)
        self._add(type(thing).__qualname__)
        if id(thing) in self._seen:
            number, _ = self._seen[id(thing)]
            self._add(number)
            return []
        self._seen[id(thing)] = len(self._seen), thing
        return list(self._parts(thing))

    def _parts(self, thing: Any) -> Iterator[Any]:
        """Yield the values that decide how an object behaves.

        The keys of a dict of hooks are left out, since they count all hooks of the process. An object that matches no
        case yields nothing, and so counts only by its type's name.
        """
        if isinstance(thing, Tensor):
            if isinstance(thing, nn.Parameter):
                self.parameters.add(id(thing))
            yield from (thing.requires_grad, thing.dtype, *checksum(thing), *filter(None, extras_of(thing)))
        elif isinstance(thing, np.ndarray):
            yield thing.tolist() if thing.dtype == object else hashlib.sha256(thing.tobytes()).hexdigest()
            yield thing.shape, str(thing.dtype)
        elif isinstance(thing, pd.Series | pd.DataFrame | pd.Index):
            yield from (thing.to_numpy(), *(each.to_numpy() for each in getattr(thing, "axes", ())))
        elif isinstance(thing, Mapping):
            yield from thing.values() if _may_hold_hooks(thing) else thing.items()
        elif isinstance(thing, list):
            yield from thing
        elif isinstance(thing, CodeType):
            yield from (thing.co_code, thing.co_names, thing.co_consts)
        elif isinstance(thing, FunctionType | type | ModuleType):
            yield from _parts_of_code(thing)
        elif isinstance(thing, MethodType | partial | cached_property | property | staticmethod | classmethod):
            names = ("__func__", "__self__", "func", "args", "keywords", "fget")
            yield from (getattr(thing, name, None) for name in names)
        elif inspect.isbuiltin(thing):
            yield from (thing.__qualname__, thing.__self__)
        elif isinstance(thing, random.Random) or not hasattr(thing, "__dict__"):
            yield from (type(thing), _hidden_state(thing))
        elif callable(thing) or isinstance(thing, Namespace | SimpleNamespace) or not _is_runtime_class(type(thing)):
            yield from (type(thing), object.__getstate__(thing))

    def _add(self, value: object) -> None:
        """Feed a value's repr to the hash."""
        self._hash.update(f"{value!r} ".encode(errors="replace"))


def _hidden_state(thing: Any) -> Any:
    """Return the state of an object that keeps it outside `__dict__`, as pickle sees it, so that it can be hashed.

    It is None for what cannot be pickled, such as a lock, and for the global generators, which training seeds.
    """
    if any(thing is each for each in _SEEDED):
        return None
    with suppress(TypeError, ValueError, AttributeError, RuntimeError, PicklingError):
        return [list(each) if isinstance(each, Iterator) else each for each in thing.__reduce_ex__(_PICKLE_PROTOCOL)]
    return None


def _parts_of_code(thing: Any) -> Iterator[Any]:
    """Yield the name of a function, class or module, and if it is the user's own, its code and what that names."""
    yield thing.__name__
    if isinstance(thing, FunctionType):
        # A library's decorator may hold the user's function.
        for cell in thing.__closure__ or ():
            with suppress(ValueError):
                if _is_own(thing) or isinstance(cell.cell_contents, FunctionType):
                    yield cell.cell_contents
    if not _is_own(thing):
        return
    if isinstance(thing, ModuleType):
        yield from (path.read_bytes() for _, path in sorted(own_files(thing).items()))
    elif isinstance(thing, type):
        yield from (thing.__bases__, {name: each for name, each in vars(thing).items() if name not in _BOOKKEEPING})
    else:
        instructions = list(_instructions_with_names(thing.__code__))
        names = [instruction.argval for instruction in instructions]
        known = {name: thing.__globals__.get(name, sys.modules.get(name)) for name in _globals_in(instructions)}
        modules = [each for each in known.values() if isinstance(each, ModuleType) and _is_own(each)]
        members = [vars(module).get(name) for module in modules for name in names]
        yield from (thing.__code__, thing.__defaults__, thing.__kwdefaults__, known, members)


def _instructions_with_names(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the bytecode instructions that use a name, also those of nested functions."""
    for instruction in dis.get_instructions(code):
        if instruction.opcode in dis.hasname:
            yield instruction
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions_with_names(inner)


def _globals_in(instructions: list[dis.Instruction]) -> list[str]:
    """List the names that these instructions may look up as globals.

    Attributes and methods are left out, since self.start has nothing to do with a script's global `start`.
    """
    return [each.argval for each in instructions if not each.opname.endswith(("_ATTR", "_METHOD"))]


def _is_runtime_class(kind: type) -> bool:
    """Whether a class is Python's or shardfit's, as a logger or a lock, whose contents differ between processes."""
    return kind.__module__.partition(".")[0] in (*sys.stdlib_module_names, "shardfit") and not _is_own(kind)


def _may_hold_hooks(mapping: Mapping[Any, Any]) -> bool:
    """Whether this may be a module's dict of hooks.

    Its keys come from a counter of all hooks in the process, so they can differ between runs of the same code.
    """
    return type(mapping).__name__ == "OrderedDict" and all(isinstance(key, int) for key in mapping)


def _is_own(thing: Any) -> bool:
    """Whether a function, class or module is the user's, and not Python's, shardfit's or an installed package's."""
    name = thing.__name__ if isinstance(thing, ModuleType) else thing.__module__ or ""
    if name.partition(".")[0] in (*sys.stdlib_module_names, "shardfit") and name != "__main__":
        return False
    file = getattr(sys.modules.get(name), "__file__", None)
    if file:
        return not is_installed(Path(file))
    return not name.startswith("torch")
