"""What a module is built from, and how it came out. Every job and every load builds it again, and gets this back."""

import json
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shardfit.core.errors import MisfitError
from shardfit.core.locations import redacted
from shardfit.learning.modules.learner import lazy_tensors
from shardfit.learning.modules.state import ModuleState, Place, checksum, tensors_in
from shardfit.learning.runtime.trees import outline_of, pack_tree, unpack_tree
from shardfit.learning.sync.partitions import mark_as_trained, saved_buffers

_CPU = torch.device("cpu")
_SECRET_VARIABLE = re.compile("TOKEN|SECRET|PASSWORD|CREDENTIAL|_KEY")
# A shorter value, such as `false`, is a switch.
_SHORTEST_SECRET = 8


@dataclass(frozen=True)
class Built:
    """What a module was built from and came out with. It stays packed as tensors, so storing it runs no code."""

    tensors: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def prepared(self) -> dict[str, Any] | None:
        """What the class's `prepare` returned, if it has one."""
        prepared: dict[str, Any] | None = self._part("prepared")
        return prepared

    def with_prepared(self, prepared: Mapping[str, Any]) -> "Built":
        """Return a copy that also holds what the class's `prepare` returned."""
        return self._with_part("prepared", _with_plain_dicts(prepared))

    def only_prepared(self) -> "Built":
        """Keep only what `prepare` returned."""
        return Built({name: each for name, each in self.tensors.items() if name.startswith("prepared/")})

    def with_scaling_of(self, earlier: "Built") -> "Built":
        """Return a copy with the scaling that an `earlier` model prepared, but with this one's words and ids.

        Scaling is any prepared value with fractions, such as a mean.
        """
        prepared = self.only_prepared().tensors
        others = {name: each for name, each in self.tensors.items() if name not in prepared}
        return Built(others).with_prepared(_with_old_fractions(self.prepared or {}, earlier.prepared))

    def with_lazy(self, tensors: Mapping[str, Tensor]) -> "Built":
        """Add the values that the first batch gave to lazy layers."""
        return self._with_part("lazy", dict(tensors))

    def with_unfrozen(self, names: Collection[str]) -> "Built":
        """Add the names of the parameters that start frozen and are trained later."""
        return self._with_part("unfrozen", sorted(names))

    def with_state_of(self, module: nn.Module) -> "Built":
        """Return a copy that also holds a new module's tensor shapes, buffer checksums and attributes.

        Only attributes that may come from the data are kept, such as a vocabulary that it read.
        """
        shapes = {name: tuple(each.shape) for name, each in _tensors_of(module).items()}
        buffers = {name: checksum(each) for name, each in saved_buffers(module).items()}
        values = ModuleState(module).values()
        attributes = {place: value for place, value in values.items() if _may_be_learnt(place, value)}
        return self._with_part("shapes", shapes)._with_part("buffers", buffers)._with_part("attributes", attributes)

    def complete(self, module: nn.Module) -> None:
        """Give a new module's lazy layers their stored first values, and mark the parameters that will be trained."""
        first_values = self._part("lazy") or {}
        for name, lazy in lazy_tensors(module).items():
            if name in first_values:
                lazy.materialize(first_values[name].shape)  # type: ignore[attr-defined]
                lazy.data.copy_(first_values[name])
        unfrozen = self._part("unfrozen") or ()
        for name, parameter in module.named_parameters():
            if parameter.requires_grad or name in unfrozen:
                mark_as_trained(parameter)

    def restore_shapes(self, module: nn.Module) -> None:
        """Resize a module's tensors to the shapes that they had when it was first built, cutting or padding with 0."""
        own = _tensors_of(module)
        for name, shape in (self._part("shapes") or {}).items():
            if name in own and own[name].shape != shape:
                if own[name].ndim != len(shape):
                    raise MisfitError(f"The module's {name} has other dimensions than it was trained with.")
                own[name].data = resized(own[name].data, own[name].new_zeros(shape))

    def restore(self, module: nn.Module) -> None:
        """Give a module the shapes and attributes of its first build, whatever its `__init__` has read since."""
        self.restore_shapes(module)
        if attributes := self._part("attributes"):
            state = ModuleState(module)
            state.replace({place: attributes[place] for place in state.differing(attributes)})

    def differences(self, module: nn.Module) -> list[Place]:
        """List the attributes in which a module that was just built differs from the first build."""
        return ModuleState(module).differing(self._part("attributes") or {})

    def unchanged_buffers(self, tensors: Mapping[str, Tensor]) -> set[str]:
        """Name the buffers among a trained model's tensors that training left as they were."""
        checksums = self._part("buffers") or {}
        return {name for name, first in checksums.items() if name in tensors and checksum(tensors[name]) == first}

    def _part(self, name: str) -> Any:
        """Unpack the value that is stored under this name, or return None if there is none."""
        return unpack_tree(self.tensors, _CPU, f"{name}/")

    def _with_part(self, name: str, tree: Any) -> "Built":
        """Return a copy that also holds `tree`, packed as tensors under this name."""
        return Built({**self.tensors, **pack_tree(tree, f"{name}/")})


def resized(old: Tensor, new: Tensor) -> Tensor:
    """Copy `new`, with the values of `old` wherever their shapes overlap."""
    overlap = tuple(slice(min(sizes)) for sizes in zip(old.shape, new.shape, strict=True))
    merged = new.clone()
    merged[overlap] = old[overlap]
    return merged


def has_fractions(value: Any) -> bool:
    """Whether a number, an array or a tensor has numbers that are not whole, and so are no ids."""
    if isinstance(value, Tensor):
        return value.is_floating_point() and bool(value.to_dense().frac().nan_to_num().any())
    if not isinstance(value, float | np.floating | np.ndarray):
        return False
    values = np.asarray(value)
    return values.dtype.kind == "f" and bool(np.modf(np.nan_to_num(values))[0].any())


def _with_old_fractions(new: Any, old: Any) -> Any:
    """Copy the nested value `new`, with the numbers of `old` wherever either has fractions.

    So scaling, such as means, comes from `old`, while whole numbers, such as ids, stay new.
    """
    if isinstance(new, dict) and isinstance(old, dict):
        return {key: _with_old_fractions(each, old.get(key)) for key, each in new.items()}
    if isinstance(new, list | tuple) and isinstance(old, list | tuple):
        return type(new)([*map(_with_old_fractions, new, old), *new[len(old) :]])
    if type(new) is not type(old) or not (has_fractions(new) or has_fractions(old)):
        return new
    if np.shape(new) == np.shape(old):
        return old
    if np.ndim(new) != np.ndim(old):
        return new
    merged = resized(torch.as_tensor(old), torch.as_tensor(new))
    return merged if isinstance(new, Tensor) else merged.numpy()


def _tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """Collect a module's parameters and saved buffers, by name."""
    return {**dict(module.named_parameters()), **saved_buffers(module)}


def _with_plain_dicts(tree: Any) -> Any:
    """Turn each mapping into a dict. A defaultdict could not be stored without its function."""
    if isinstance(tree, Mapping):
        return {key: _with_plain_dicts(each) for key, each in tree.items()}
    return tree


def _may_be_learnt(place: Place, value: Any) -> bool:
    """Tell whether an attribute may come from the data, and so is to be stored.

    A lone text or flag, such as a path or a device, belongs to the machine, and a credential is never stored.
    """
    if value is None or isinstance(value, str | bool):
        return False
    # Buffers are stored with the weights or with the frozen tensors.
    if "_buffers" in place or any(each.layout != torch.strided for each in tensors_in(value)):
        return False
    text = json.dumps(outline_of(value, lambda _: None), ensure_ascii=False)
    secrets = (each for name, each in os.environ.items() if _SECRET_VARIABLE.search(name))
    has_secret = any(each in text for each in secrets if len(each) >= _SHORTEST_SECRET)
    return redacted(text) == text and not has_secret
