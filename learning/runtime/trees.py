"""Nested lists, dicts and tuples of tensors and plain values, stored as named tensors so that loading runs no code."""

import copy
import json
import random
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

_OUTLINE = "outline"
_BIT_GENERATORS = {each.__name__: each for each in np.random.BitGenerator.__subclasses__()}
_SEQUENCES: dict[str, Callable[[list[Any]], Any]] = {"list": list, "tuple": tuple, "set": set, "Size": torch.Size}
_MAPPINGS: dict[str, Callable[[dict[Any, Any]], Any]] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}


def outline_of(tree: Any, note: Callable[[Tensor], Any]) -> Any:
    """Turn nested containers into JSON values, in which `note(tensor)` stands for each tensor.

    Anything but a plain value becomes [kind, content], which `tree_of` reads back. An unknown type raises TypeError.
    """
    kind = type(tree).__name__
    if tree is None or type(tree) in (bool, int, float, str):
        return tree
    if isinstance(tree, Tensor):
        return ["tensor", [note(tree), tree.is_cpu, tree.sparse_dim() if tree.is_sparse else 0]]
    if isinstance(tree, np.ndarray | np.generic) and tree.dtype.kind in "UO":
        return ["texts", [outline_of(tree.tolist(), note), tree.dtype.str]]
    if isinstance(tree, np.ndarray | np.generic):
        return ["array", note(torch.from_numpy(np.array(tree)))]
    if isinstance(tree, np.random.Generator | np.random.RandomState | random.Random | torch.Generator):
        return ["generator", outline_of(_state_of(tree), note)]
    if isinstance(tree, deque):
        return ["deque", [outline_of(list(tree), note), tree.maxlen]]
    if isinstance(tree, dict) and kind in _MAPPINGS:
        return [kind, [[outline_of(key, note), outline_of(value, note)] for key, value in tree.items()]]
    if isinstance(tree, list | tuple | set) and kind in _SEQUENCES:
        members = sorted(tree, key=repr) if kind == "set" else tree
        return [kind, [outline_of(each, note) for each in members]]
    raise TypeError(f"a {kind} cannot be stored")


def tree_of(outline: Any, tensor_for: Callable[[Any], Tensor], device: torch.device) -> Any:
    """Rebuild a tree from what `outline_of` gave. A tensor that was on a GPU goes to `device`."""
    if not isinstance(outline, list):
        return outline
    kind, content = outline

    def rebuilt(part: Any) -> Any:
        return tree_of(part, tensor_for, device)

    if kind == "tensor":
        noted, is_cpu, sparse_dim = content
        tensor = tensor_for(noted).to("cpu" if is_cpu else device)
        return tensor.to_sparse(sparse_dim) if sparse_dim else tensor
    if kind == "array":
        return tensor_for(content).numpy()[()]
    if kind == "texts":
        return np.array(rebuilt(content[0]), content[1])[()]
    if kind == "generator":
        return _generator(*rebuilt(content))
    if kind == "deque":
        return deque(rebuilt(content[0]), content[1])
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]({rebuilt(key): rebuilt(value) for key, value in content})
    return _SEQUENCES[kind](list(map(rebuilt, content)))


def _state_of(generator: Any) -> tuple[str, Any]:
    """Return a random generator's kind and state."""
    if isinstance(generator, np.random.Generator):
        return "numpy", generator.bit_generator.state
    if isinstance(generator, torch.Generator):
        return generator.device.type, generator.get_state()
    if isinstance(generator, random.Random):
        return "python", generator.getstate()
    return "legacy", generator.get_state()


def _generator(kind: str, state: Any) -> Any:
    """Rebuild a random generator from what `_state_of` gave. A kind that is a device's name is PyTorch's."""
    if kind == "numpy":
        bits = _BIT_GENERATORS[state["bit_generator"]]()
        bits.state = state
        return np.random.Generator(bits)
    generator: Any
    if kind == "python":
        generator = random.Random()
        generator.setstate(state)
        return generator
    generator = np.random.RandomState() if kind == "legacy" else torch.Generator(kind)
    generator.set_state(state)
    return generator


def pack_tree(tree: Any, prefix: str = "", *, copy: bool = True) -> dict[str, Tensor]:
    """Flatten a tree into named tensors on the CPU, one of which holds its outline as JSON.

    Without `copy`, they may share the tree's memory.
    """
    tensors: dict[str, Tensor] = {}

    def note(tensor: Tensor) -> int:
        """Store a tensor under the next number, and return that number for the outline."""
        tensors[f"{prefix}{len(tensors)}"] = tensor.detach().to_dense().to("cpu", copy=copy)
        return len(tensors) - 1

    outline = bytearray(json.dumps(outline_of(tree, note)).encode())
    return tensors | {prefix + _OUTLINE: torch.frombuffer(outline, dtype=torch.uint8)}


def unpack_tree(tensors: Mapping[str, Tensor], device: torch.device, prefix: str = "") -> Any:
    """Rebuild what `pack_tree` flattened, or return None if nothing was packed under that prefix."""
    outline = tensors.get(prefix + _OUTLINE)
    if outline is None:
        return None
    return tree_of(json.loads(outline.numpy().tobytes()), lambda number: tensors[f"{prefix}{number}"].clone(), device)


def leaves_of(tree: Any, name: str = "") -> list[tuple[str, Any]]:
    """List each value below the containers of an item or a batch, with its path, such as `0` or `image`."""
    if isinstance(tree, Mapping):
        members = list(tree.items())
    elif isinstance(tree, list | tuple):
        members = list(enumerate(tree))
    elif hasattr(tree, "__dataclass_fields__"):
        members = [(key, getattr(tree, key)) for key in tree.__dataclass_fields__]
    else:
        return [(name, tree)]
    return [leaf for key, each in members for leaf in leaves_of(each, f"{name}.{key}".lstrip("."))]


def mapped(tree: Any, change: Callable[[Any], Any], is_leaf: Callable[[Any], bool] = lambda _: False) -> Any:
    """Copy a tree, in the same types, with each leaf changed. `is_leaf` names containers to change whole."""

    def descend(member: Any) -> Any:
        return mapped(member, change, is_leaf)

    if is_leaf(tree):
        return change(tree)
    if isinstance(tree, dict):
        # A subclass may have attributes, and a constructor of its own.
        clone = copy.copy(tree)
        for key, member in tree.items():
            clone[key] = descend(member)
        return clone
    if isinstance(tree, Mapping):
        return type(tree)({key: descend(member) for key, member in tree.items()})  # type: ignore[call-arg]
    if isinstance(tree, list | tuple):
        values = [descend(member) for member in tree]
        return type(tree)(*values) if hasattr(tree, "_fields") else type(tree)(values)
    if hasattr(tree, "__dataclass_fields__"):
        return replace(tree, **{key: descend(getattr(tree, key)) for key in tree.__dataclass_fields__})
    return change(tree)
