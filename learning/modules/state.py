"""What a module changes outside the flat vector: frozen parameters, as in an EMA, and attributes, such as a counter.

Each job starts from the module as it was built. So these changes are stored with each round, and put back in place.
"""

import copy
import json
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardfit.core.errors import InputError, listed
from shardfit.learning.runtime.own_files import is_installed
from shardfit.learning.runtime.trees import outline_of, pack_tree, unpack_tree
from shardfit.learning.sync.partitions import load_named, saved_buffers

ATTRIBUTES = "attributes/"
_PYTORCHS = vars(nn.Module()).keys() - {"_modules", "_buffers"}
_WORDS_IN_A_ROW = 512
_MOST_PARTS = 32

Place = tuple[Any, ...]


def checksum(tensor: Tensor) -> list[Any]:
    """It is quick, stays on the tensor's device, and notices values that only trade places."""
    octets = tensor.detach().to_dense().contiguous().flatten().view(torch.uint8)
    words = functional.pad(octets, (0, -len(octets) % (8 * _WORDS_IN_A_ROW))).view(-1, 8 * _WORDS_IN_A_ROW)
    sums = (words.view(torch.int64).sum(dim=dim) for dim in (0, 1))
    return [
        *tensor.shape,
        *(int((each * torch.arange(1, 2 * len(each), 2, device=each.device)).sum()) for each in sums),
    ]


class ModuleState:
    """Changes count from when this was made."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._flags = [(name, each, each.requires_grad) for name, each in module.named_parameters()]
        self._frozen, self._attributes = self._frozen_marks(), {place: mark for place, mark, _ in self._values()}

    def changed_attributes(self) -> dict[Place, Any]:
        return {place: value for place, mark, value in self._values() if self._attributes.get(place) != mark}

    def attributes(self, places: Collection[Place]) -> dict[str, Tensor]:
        """Those at these places, as `load` takes them."""
        return pack_tree({place: value for place, _, value in self._values() if place in places}, ATTRIBUTES)

    def check_flags(self) -> None:
        if switched := [name for name, each, flag in self._flags if each.requires_grad != flag]:
            raise InputError(
                f"The module froze or unfroze {listed(switched, 3)} while it ran. Settle requires_grad in "
                "__init__. To hold a layer still for a while, detach its output."
            )

    def changes(self) -> dict[str, Tensor]:
        known = {id(each) for _, each, _ in self._flags}
        if added := [name for name, each in self._module.named_parameters() if id(each) not in known]:
            raise InputError(f"The module made {listed(added, 3)} while it ran. Make every parameter in __init__.")
        moved = {name for name, mark in self._frozen_marks().items() if self._frozen.get(name) != mark}
        tensors = {name: each.detach().cpu() for name, each in self._module.named_parameters() if name in moved}
        attributes = self.changed_attributes()
        return tensors | (pack_tree(attributes, ATTRIBUTES) if attributes else {})

    @torch.no_grad()
    def load(self, changes: Mapping[str, Tensor]) -> None:
        load_named(self._module, {name: each for name, each in changes.items() if not name.startswith(ATTRIBUTES)})
        if attributes := unpack_tree(changes, next(self._module.parameters()).device, ATTRIBUTES):
            holders = {place[:-1]: holder for place, holder, _ in self._walk()}
            for place, value in attributes.items():
                if place[:-1] not in holders:
                    raise InputError(
                        f"The module made {name_of(place[:-1])} while it ran, so it cannot be restored in the next "
                        "round. Make it in __init__."
                    )
                _put(holders[place[:-1]], place[-1], value)

    def _frozen_marks(self) -> dict[str, list[Any]]:
        return {name: checksum(each) for name, each in self._module.named_parameters() if not each.requires_grad}

    def _values(self) -> Iterator[tuple[Place, str, Any]]:
        return ((place, mark, holder[place[-1]]) for place, holder, mark in self._walk() if mark)

    def _walk(self) -> Iterator[tuple[Place, Any, str | None]]:
        """Each place with the dict or list that holds it, and a mark of its value if that can be stored."""
        module, seen = self._module, set[int]()
        weights = [*module.parameters(), *saved_buffers(module).values()]
        shared = {each.untyped_storage().data_ptr() for each in weights if not each.is_sparse} - {0}

        def note(tensor: Tensor) -> list[Any]:
            if tensor.requires_grad or (not tensor.is_sparse and tensor.untyped_storage().data_ptr() in shared):
                raise TypeError("a weight or an activation is no attribute")
            return checksum(tensor)

        def visit(thing: Any, above: Place) -> Iterator[tuple[Place, Any, str | None]]:
            holder: Any = thing if isinstance(thing, dict | list | tuple) else vars(thing)
            seen.add(id(thing))
            yield (*above, None), holder, None
            for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
                if not isinstance(key, str | int) or (isinstance(thing, nn.Module) and key in _PYTORCHS):
                    continue
                value, mark = holder[key], None
                if key not in ("_modules", "_buffers"):
                    with suppress(TypeError, RecursionError):
                        mark = json.dumps(outline_of(value, note))
                if mark:
                    yield (*above, key), holder, mark
                elif id(value) not in seen and _may_hold_state(value):
                    yield from visit(value, (*above, key))

        return visit(module, ())


def snapshot(thing: Any, copies: dict[int, Any]) -> Any:
    """A copy whose state stays as it is now. It shares the parameters, and any library's objects."""
    if id(thing) in copies or isinstance(thing, nn.Parameter | Enum | str | int | float):
        return copies.get(id(thing), thing)
    if isinstance(thing, Tensor):
        return thing.detach().clone()
    if type(thing) is tuple:
        return tuple(snapshot(each, copies) for each in thing)
    if isinstance(thing, tuple) or not _may_hold_state(thing):
        with suppress(TypeError):
            outline_of(thing, id)
            return copy.deepcopy(thing)
        return thing
    # A parametrized module refuses to be copied.
    own = copies[id(thing)] = object.__new__(type(thing)) if isinstance(thing, nn.Module) else copy.copy(thing)
    source: Any
    target: Any
    source, target = (each if isinstance(each, dict | list) else vars(each) for each in (thing, own))
    for key in list(source) if isinstance(source, dict) else range(len(source)):
        target[key] = snapshot(source[key], copies)
    return own


def numbers_in(thing: Any, name: str, seen: set[int]) -> Iterator[tuple[str, float]]:
    """The attributes of a dataset that are numbers, and those of its parts, such as its transforms."""
    if isinstance(thing, int | float):
        yield name, thing
    # A library's Subset or Compose may hold the user's objects, as the builder's Arrays do.
    elif id(thing) not in seen and (_may_hold_state(thing) or type(thing).__module__.startswith(("torch", "shardfit"))):
        seen.add(id(thing))
        holder = thing if isinstance(thing, dict | list | tuple) else getattr(thing, "__dict__", {})
        for key, each in islice(holder.items() if isinstance(holder, dict) else enumerate(holder), _MOST_PARTS):
            yield from numbers_in(each, f"{name}.{key}", seen)


def name_of(place: Place) -> str:
    return ".".join(["self", *(str(key) for key in place if key not in ("_modules", "_buffers"))])


def _may_hold_state(thing: Any) -> bool:
    if isinstance(thing, dict | list | tuple | nn.Module):
        return True
    home = type(thing).__module__
    file = getattr(sys.modules.get(home), "__file__", None)
    is_users = not is_installed(Path(file)) if file else home not in sys.builtin_module_names
    return is_users and hasattr(thing, "__dict__") and not isinstance(thing, type)


def _put(holder: Any, key: Any, value: Any) -> None:
    """In place where it can be, since the module may refer to a tensor or a dict from elsewhere too."""
    old = holder.get(key) if isinstance(holder, dict) else holder[key]
    if isinstance(old, Tensor) and isinstance(value, Tensor) and (old.shape, old.dtype) == (value.shape, value.dtype):
        old.copy_(value)
    elif isinstance(old, dict) and isinstance(value, dict) and old.keys() <= value.keys():
        for each in value:
            _put(old, each, value[each])
    else:
        holder[key] = value
