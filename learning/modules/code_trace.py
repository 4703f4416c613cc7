"""A hash of what a user's module and functions do, so that an edit starts a new run.

A notebook's class has no source file, and a pickle differs from process to process. So the hash covers the
PyTorch calls of a trial step, wherever their code lives, and the bytecode of the user's own classes.
"""

import hashlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import count
from numbers import Number
from types import CodeType, EllipsisType, NoneType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_PLAIN = (Number, str, NoneType, EllipsisType, torch.dtype)


class CodeTrace(TorchFunctionMode):
    """Computed tensors count by their place and not their values, which vary with the processor."""

    def __init__(self, known: Iterable[Tensor]) -> None:
        super().__init__()
        self._hash, self._numbers = hashlib.sha256(), count()
        # It holds each tensor, so that no other takes its id.
        self._places = {id(tensor): (next(self._numbers), tensor) for tensor in known}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._add([getattr(function, "__name__", ""), args, kwargs])
        result = function(*args, **kwargs or {})
        for tensor in _leaves(result):
            if isinstance(tensor, Tensor):
                self._places[id(tensor)] = next(self._numbers), tensor
        return result

    def add_code(self, things: Iterable[Callable[..., Any] | None]) -> None:
        """For what a trial step may not reach: the code of functions, and the methods and settings of objects."""
        for thing in things:
            kinds = [kind for kind in type(thing).__mro__ if not kind.__module__.startswith("torch.")]
            members = [thing, *(member for kind in kinds for member in vars(kind).values())]
            self._add([member.__code__ for member in members if inspect.isfunction(member)])
            if isinstance(thing, nn.Module):
                self._add({key: value for key, value in vars(thing).items() if isinstance(value, _PLAIN)})

    def hexdigest(self) -> str:
        return self._hash.hexdigest()

    def _add(self, value: Any) -> None:
        self._hash.update(repr([self._describe(leaf) for leaf in _leaves(value)]).encode())

    def _describe(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf if isinstance(leaf, (*_PLAIN, bytes)) else type(leaf).__name__
        if id(leaf) in self._places:
            return self._places[id(leaf)][0]
        # A constant, such as the class weights of a loss.
        return hashlib.sha256(leaf.detach().to_dense().cpu().flatten().view(torch.uint8).numpy().data).hexdigest()


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, CodeType):
        value = [value.co_code, value.co_names, value.co_consts]
    elif isinstance(value, slice):
        value = [value.start, value.stop, value.step]
    elif isinstance(value, Mapping):
        value = list(value.items())
    elif isinstance(value, frozenset):
        value = sorted(value, key=repr)
    if isinstance(value, list | tuple):
        for member in value:
            yield from _leaves(member)
    else:
        yield value
