"""What a module changes outside the flat vector: frozen parameters, as in an EMA, and attributes, such as a counter.

Each job starts from the module as it was built. So these changes are stored with each round, and put back in place.
"""

import copy
import json
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parameter import is_lazy

from shardfit.core.errors import InputError, listed
from shardfit.learning.runtime.own_files import is_installed
from shardfit.learning.runtime.trees import leaves_of, mapped, outline_of, pack_tree, unpack_tree
from shardfit.learning.sync.partitions import bytes_of, is_trained, load_named, saved_buffers

ATTRIBUTES = "attributes/"
_REPLACED = "replaced"
_REQUIRES_GRAD = "requires_grad"
_PYTORCH_ATTRIBUTES = vars(nn.Module()).keys() - {"_modules", "_buffers"}
_BYTES_IN_A_ROW = 4096

Place = tuple[Any, ...]
"""The keys that lead from a module to one of its attributes, or to a member of one."""


class _Found(NamedTuple):
    """An attribute's place, the dict or list that holds it, and a fingerprint of its value if that can be stored."""

    place: Place
    holder: Any
    fingerprint: str | None

    @property
    def value(self) -> Any:
        """The attribute's present value."""
        return self.holder[self.place[-1]]


def checksum(tensor: Tensor) -> list[Any]:
    """Compute a quick checksum on the tensor's device. It notices values that only trade places."""
    if tensor.layout != torch.strided:
        sparse = tensor.detach().to_sparse().coalesce()
        return [*tensor.shape, *checksum(sparse.indices()), *checksum(sparse.values())]
    octets = bytes_of(tensor.resolve_conj().contiguous())
    # Padding makes a copy, which a view into other storage also needs, to be aligned.
    if len(octets) % _BYTES_IN_A_ROW or octets.storage_offset():
        octets = functional.pad(octets, (0, -len(octets) % _BYTES_IN_A_ROW))
    words = octets.view(-1, _BYTES_IN_A_ROW)
    found = list(tensor.shape)
    for dim in (0, 1):
        sums = words.view(torch.int64).sum(dim=dim)
        odd_numbers = torch.arange(1, 2 * len(sums), 2, device=sums.device)
        found.append(int((sums * odd_numbers).sum()))
    return found


class ModuleState:
    """Tracks how a module's frozen parameters and attributes change, from the moment that this is made."""

    def __init__(self, module: nn.Module) -> None:
        """Record the module's parameters and attributes as they are now, for later ones to be compared with."""
        self._module = module
        # Each parameter's name, itself and its requires_grad.
        self._first_flags = [(name, each, each.requires_grad) for name, each in module.named_parameters()]
        self._frozen = self._frozen_checksums()
        found = list(self._walk())
        self._attributes = {place: fingerprint for place, _, fingerprint in found if fingerprint}
        # The places of the dicts that hold attributes. An object's own attributes are such a dict.
        self._dicts = {place[:-1] for place, holder, _ in found if isinstance(holder, dict)}
        self._objects = dict(_shareable({each.place: each.value for each in found if each.fingerprint}))

    def changed_attributes(self) -> dict[Place, Any]:
        """Find the attributes whose values have changed since tracking began, by their places in the module.

        A tensor with a gradient, such as an activation, counts if the object that holds it was there from the start,
        since the next step may read it. Inside an object that a step made, it is taken for mere output and left out.
        """
        changed = {}
        for place, fingerprint, value in self._values():
            if self._attributes.get(place) == fingerprint:
                continue
            has_an_old_holder = place[:-1] in self._dicts
            if has_an_old_holder or not _has_gradient(value):
                changed[place] = value
        return changed

    def values(self) -> dict[Place, Any]:
        """Find every attribute that can be stored."""
        return {place: value for place, _, value in self._values()}

    def attributes(self, places: Collection[Place]) -> dict[str, Tensor]:
        """Pack the attributes at these places, as `load` takes them."""
        return self._packed({place: value for place, _, value in self._values() if place in places})

    def changes(self) -> dict[str, Tensor]:
        """Pack all that has changed: frozen parameters, attributes and requires_grad."""
        known = {id(each) for _, each, _ in self._first_flags}
        if added := [name for name, each in self._module.named_parameters() if id(each) not in known]:
            raise InputError(f"The module made {listed(added, 3)} while it ran. Make every parameter in __init__.")
        moved = {name for name, now in self._frozen_checksums().items() if self._frozen.get(name) != now}
        tensors = {name: each.detach().cpu() for name, each in self._module.named_parameters() if name in moved}
        attributes: dict[Any, Any] = self.changed_attributes()
        switched = {name: each.requires_grad for name, each, flag in self._first_flags if each.requires_grad != flag}
        if switched:
            attributes[_REQUIRES_GRAD] = switched
        if attributes:
            tensors |= self._packed(attributes)
        return tensors

    def check_flags(self) -> None:
        """Refuse a parameter that has turned from trained to frozen, or the reverse, since tracking began."""
        if switched := [name for name, each, _ in self._first_flags if is_trained(each) == (name in self._frozen)]:
            raise InputError(
                f"The module froze or unfroze {listed(switched, 3)} where that could not be foreseen. In a task of "
                "type torch, leave it trainable in __init__, and set requires_grad at the start of step."
            )

    @torch.no_grad()
    def load(self, changes: Mapping[str, Tensor]) -> None:
        """Put back into the module the frozen parameters, attributes and requires_grad that `changes` has packed."""
        load_named(self._module, {name: each for name, each in changes.items() if not name.startswith(ATTRIBUTES)})
        if attributes := unpack_tree(changes, next(self._module.parameters()).device, ATTRIBUTES):
            holders = self._holders()
            replaced = set(attributes.pop(_REPLACED, ()))
            for name, flag in attributes.pop(_REQUIRES_GRAD, {}).items():
                self._module.get_parameter(name).requires_grad_(flag)
            for place, value in attributes.items():
                if place[:-1] not in holders:
                    raise InputError(
                        f"The module made {name_of(place[:-1])} while it ran, so it cannot be restored in the next "
                        "round. Make it in __init__."
                    )
                _put(holders[place[:-1]], place, value, replaced)

    def differing(self, values: Mapping[Place, Any]) -> list[Place]:
        """List the places at which the module's attributes differed from these values when tracking began.

        A place is the path of keys from the module to an attribute. Tensors are compared by their checksums.
        """
        fingerprints = {place: json.dumps(outline_of(value, checksum)) for place, value in values.items()}
        return [place for place, fingerprint in fingerprints.items() if self._attributes.get(place) != fingerprint]

    def replace(self, values: Mapping[Place, Any]) -> None:
        """Set the module's attributes to these values, given by place. A place that it lacks is skipped."""
        holders = self._holders()
        for (*above, key), value in values.items():
            holder = holders.get(tuple(above))
            if isinstance(holder, dict) or (isinstance(holder, list) and key < len(holder)):
                holder[key] = value

    def _holders(self) -> dict[Place, Any]:
        """Find each dict or list that holds attributes, by its place."""
        return {place[:-1]: holder for place, holder, _ in self._walk()}

    def _packed(self, values: Mapping[Place, Any]) -> dict[str, Tensor]:
        """Pack attribute values, given by their paths in the module, as named tensors.

        The paths at which a tensor or dict is another object than when tracking began are packed too, so that loading
        can tell a replaced one from one that was changed in place.
        """
        replaced = [place for place, each in _shareable(values) if self._objects.get(place) is not each]
        return pack_tree({**values, _REPLACED: replaced} if replaced else dict(values), ATTRIBUTES)

    def _frozen_checksums(self) -> dict[str, list[Any]]:
        """Compute the checksum of each parameter that is not trained, by name."""
        return {name: checksum(each) for name, each in self._module.named_parameters() if not is_trained(each)}

    def _values(self) -> Iterator[tuple[Place, str, Any]]:
        """Yield the place, fingerprint and value of each attribute that can be stored."""
        return ((each.place, each.fingerprint, each.value) for each in self._walk() if each.fingerprint)

    def _walk(self) -> Iterator[_Found]:
        """Walk the module and the objects in it, and yield each attribute that can be stored, with a fingerprint.

        Each dict or list that holds attributes is yielded once too, under the key None. Weights are left out.
        """
        module = self._module
        seen = set[int]()
        weights = [each for each in (*module.parameters(), *saved_buffers(module).values()) if not is_lazy(each)]
        shared = set(map(_storage_address, weights)) - {0}

        def checksum_unless_a_weight(tensor: Tensor) -> list[Any]:
            """Compute a tensor's checksum, or raise TypeError if it is a weight or shares memory with one."""
            if is_lazy(tensor) or (tensor.requires_grad and tensor.is_leaf) or _storage_address(tensor) in shared:
                raise TypeError("a weight is no attribute")
            return checksum(tensor)

        def visit(thing: Any, above: Place) -> Iterator[_Found]:
            """Yield the storable members of `thing`, which lies at `above`, and look into the others in turn."""
            holder = _members_of(thing)
            seen.add(id(thing))
            yield _Found((*above, None), holder, None)
            for key in _keys_of(holder):
                if not isinstance(key, str | int) or (isinstance(thing, nn.Module) and key in _PYTORCH_ATTRIBUTES):
                    continue
                value = holder[key]
                fingerprint = None
                if key not in ("_modules", "_buffers"):
                    with suppress(TypeError, RecursionError):
                        fingerprint = json.dumps(outline_of(value, checksum_unless_a_weight))
                if fingerprint:
                    yield _Found((*above, key), holder, fingerprint)
                elif id(value) not in seen and _may_hold_state(value):
                    yield from visit(value, (*above, key))

        return visit(module, ())


def snapshot(thing: Any, copies: dict[int, Any]) -> Any:
    """Copy a module or value to the CPU as it is now. The copy shares the parameters, and any library's objects.

    `copies` has the copies made so far, by the id of their originals.
    """
    if id(thing) in copies or isinstance(thing, nn.Parameter | Enum | str | int | float):
        return copies.get(id(thing), thing)
    if isinstance(thing, Tensor):
        return thing.detach().to("cpu", copy=True)
    if type(thing) is tuple:
        return tuple(snapshot(each, copies) for each in thing)
    if isinstance(thing, tuple) or not _may_hold_state(thing):
        with suppress(TypeError):
            outline_of(thing, id)
            return copy.deepcopy(thing)
        return thing
    # A parametrized module refuses to be copied.
    own = object.__new__(type(thing)) if isinstance(thing, nn.Module) else copy.copy(thing)
    copies[id(thing)] = own
    source = _members_of(thing)
    target = _members_of(own)
    for key in _keys_of(source):
        target[key] = snapshot(source[key], copies)
    return own


def _members_of(thing: Any) -> Any:
    """Return a container itself, and the attributes of any other object."""
    return thing if isinstance(thing, dict | list | tuple) else vars(thing)


def _keys_of(holder: Any) -> list[Any]:
    """List a dict's keys, or a sequence's indices."""
    return list(holder) if isinstance(holder, dict) else list(range(len(holder)))


def name_of(place: Place) -> str:
    """Write a place as the user would, such as `self.head.count`."""
    return ".".join(["self", *(str(key) for key in place if key not in ("_modules", "_buffers"))])


def move_attributes(module: nn.Module, device: torch.device) -> None:
    """Move the tensors in plain attributes, which `nn.Module.to` leaves where they are."""
    moved: dict[int, tuple[Tensor, Tensor]] = {}

    def move(leaf: Any) -> Any:
        """Move a value to the device if it is a tensor, and each tensor only once."""
        if not isinstance(leaf, Tensor):
            return leaf
        # Two attributes may be one tensor.
        _, on_device = moved.setdefault(id(leaf), (leaf, leaf.to(device)))
        return on_device

    state = ModuleState(module)
    state.replace({place: mapped(value, move) for place, value in state.values().items() if tensors_in(value)})


def tensors_in(value: Any) -> list[Tensor]:
    """List the tensors in a value, however deeply they lie in dicts and lists."""
    return [leaf for _, leaf in leaves_of(value) if isinstance(leaf, Tensor)]


def _may_hold_state(thing: Any) -> bool:
    """Whether to look inside a value for attributes: a container, a module, a user's object or an estimator."""
    return isinstance(thing, dict | list | tuple | nn.Module) or is_of_own_class(thing) or _is_estimator(thing)


def _is_estimator(thing: Any) -> bool:
    """Whether an object is like scikit-learn's scalers, which keep what they learn in plain attributes."""
    return hasattr(type(thing), "fit") and hasattr(type(thing), "get_params") and hasattr(thing, "__dict__")


def is_of_own_class(thing: Any) -> bool:
    """Whether an object has attributes, and is of a class that the user wrote and no library."""
    home = type(thing).__module__
    file = getattr(sys.modules.get(home), "__file__", None)
    is_users = not is_installed(Path(file)) if file else home not in sys.builtin_module_names
    return is_users and hasattr(thing, "__dict__") and not isinstance(thing, type)


def _storage_address(tensor: Tensor) -> int:
    """Return where a tensor's memory starts, which its views share, or 0 for a sparse one."""
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0


def _has_gradient(value: Any) -> bool:
    """Whether any tensor in a value requires a gradient."""
    return any(each.requires_grad for each in tensors_in(value))


def _shareable(values: Mapping[Place, Any]) -> Iterator[tuple[Place, Any]]:
    """Yield the place and object of each tensor and dict in these values, nested ones too.

    The module may refer to such an object from elsewhere, so it matters whether it was changed or replaced.
    """
    for place, value in values.items():
        if isinstance(value, Tensor | dict):
            yield place, value
        if isinstance(value, dict):
            yield from _shareable({(*place, key): each for key, each in value.items()})


def _put(holder: Any, place: Place, value: Any, replaced: Collection[Place]) -> None:
    """Restore a value in place, so that other references see it, unless the module itself `replaced` the object."""
    key = place[-1]
    if place in replaced:
        holder[key] = value
        return
    old: Any = holder.get(key) if isinstance(holder, dict) else holder[key]
    if _can_be_overwritten(old, value):
        old.copy_(value)
    elif isinstance(old, dict) and isinstance(value, dict) and old.keys() <= value.keys():
        for each in value:
            _put(old, (*place, each), value[each], replaced)
    else:
        holder[key] = value


def _can_be_overwritten(old: Any, new: Any) -> bool:
    """Whether both are tensors of one shape and type, so that `new` can be copied into `old`, which has no gradient."""
    if not (isinstance(old, Tensor) and isinstance(new, Tensor)):
        return False
    return old.shape == new.shape and old.dtype == new.dtype and not old.requires_grad
