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


class CodeHash:
    """`parameters` has the ids of those that were met."""

    def __init__(self, *things: object) -> None:
        self._hash = hashlib.sha256()
        self.parameters = set[int]()
        # It holds each object, so that no other takes its id.
        self._seen: dict[int, tuple[int, object]] = {}
        waiting = list(things)
        while waiting:
            waiting += reversed(list(self._take(waiting.pop())))

    def hexdigest(self) -> str:
        return self._hash.hexdigest()

    def _take(self, thing: Any) -> Iterator[Any]:
        """Add the thing itself, and yield what it refers to."""
        if isinstance(thing, _PLAIN):
            return self._add(thing)
        if isinstance(thing, tuple | frozenset | set):
            self._add(len(thing))
            yield from thing if isinstance(thing, tuple) else sorted(thing, key=repr)
            return None
        self._add(type(thing).__qualname__)
        if id(thing) in self._seen:
            return self._add(self._seen[id(thing)][0])
        self._seen[id(thing)] = len(self._seen), thing
        yield from self._parts(thing)
        return None

    def _parts(self, thing: Any) -> Iterator[Any]:
        if isinstance(thing, Tensor):
            self.parameters |= {id(thing)} if isinstance(thing, nn.Parameter) else set()
            yield from (thing.requires_grad, thing.dtype, *checksum(thing), *filter(None, extras_of(thing)))
        elif isinstance(thing, np.ndarray):
            yield thing.tolist() if thing.dtype == object else hashlib.sha256(thing.tobytes()).hexdigest()
            yield thing.shape, str(thing.dtype)
        elif isinstance(thing, pd.Series | pd.DataFrame | pd.Index):
            yield from (thing.to_numpy(), *(each.to_numpy() for each in getattr(thing, "axes", ())))
        elif isinstance(thing, Mapping):
            # The keys of a module's hooks count all hooks of the process.
            yield from (
                thing.values() if type(thing).__name__ == "OrderedDict" and _are_numbers(thing) else thing.items()
            )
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
        elif callable(thing) or isinstance(thing, Namespace | SimpleNamespace) or not _is_plumbing(type(thing)):
            yield from (type(thing), object.__getstate__(thing))

    def _add(self, value: object) -> None:
        self._hash.update(f"{value!r} ".encode(errors="replace"))


def _hidden_state(thing: Any) -> Any:
    """What a pickle would hold of slots, or of a native object such as a generator. A lock has nothing."""
    if any(thing is each for each in _SEEDED):
        return None
    with suppress(TypeError, ValueError, AttributeError, RuntimeError, PicklingError):
        return [list(each) if isinstance(each, Iterator) else each for each in thing.__reduce_ex__(4)]
    return None


def _parts_of_code(thing: Any) -> Iterator[Any]:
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
        steps = list(_steps_with_names(thing.__code__))
        names = [step.argval for step in steps]
        known = {name: thing.__globals__.get(name, sys.modules.get(name)) for name in _globals_in(steps)}
        modules = [each for each in known.values() if isinstance(each, ModuleType) and _is_own(each)]
        members = [vars(module).get(name) for module in modules for name in names]
        yield from (thing.__code__, thing.__defaults__, thing.__kwdefaults__, known, members)


def _steps_with_names(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (step for step in dis.get_instructions(code) if step.opcode in dis.hasname)
    yield from (step for inner in code.co_consts if isinstance(inner, CodeType) for step in _steps_with_names(inner))


def _globals_in(steps: list[dis.Instruction]) -> list[str]:
    """An attribute such as self.start has nothing to do with a script's start = time.time()."""
    return [step.argval for step in steps if not step.opname.endswith(("_ATTR", "_METHOD"))]


def _is_plumbing(kind: type) -> bool:
    """As a logger or a lock, whose contents differ from process to process."""
    return kind.__module__.partition(".")[0] in (*sys.stdlib_module_names, "shardfit") and not _is_own(kind)


def _are_numbers(mapping: Mapping[Any, Any]) -> bool:
    return all(isinstance(key, int) for key in mapping)


def _is_own(thing: Any) -> bool:
    name = thing.__name__ if isinstance(thing, ModuleType) else thing.__module__ or ""
    if name.partition(".")[0] in (*sys.stdlib_module_names, "shardfit") and name != "__main__":
        return False
    file = getattr(sys.modules.get(name), "__file__", None)
    return not (is_installed(Path(file)) if file else name.startswith("torch"))
