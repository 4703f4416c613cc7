"""What was learnt about a module's items before training, and is kept with the model."""

from collections import OrderedDict, UserDict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import torch
from torch import Tensor

from shardfit.core.errors import MisfitError, listed
from shardfit.core.records import Record
from shardfit.learning.modules.profile import ItemProfile
from shardfit.learning.runtime.trees import outline_of, tree_of


class Traits(Record):
    """A module's traits. `folders` are set if its dataset numbers classes by them. `batch` is a `batch_outline`."""

    profile: ItemProfile
    folders: tuple[str, ...] | None
    is_labelled_by_folder: bool
    batch: Any
    # Whether its step runs without a GPU, and whether tensors in its plain attributes have to be moved to one.
    runs_on_cpu: bool = True
    moves_attributes: bool = False

    def require_folders(self, files: Iterable[PurePath], origin: str) -> None:
        """Refuse files in other folders than in training, if those number the classes."""
        if not self.folders:
            return
        if odd := sorted(set(self.folders) ^ set(folders_of(files))):
            raise MisfitError(
                f"The module's dataset numbers its classes by the folders that it is given, and {origin} differs from "
                f"the training files in {listed(odd, 5)}. Give the module its classes under options."
            )

    def made_up_batch(self, rows: int | None = None) -> Any:
        """Make a batch of random values in the shapes and ranges of a real one."""
        random = torch.Generator().manual_seed(rows or 0)

        def made_up(noted: Any) -> Tensor:
            """Make a random tensor from what `batch_outline` noted of a real one."""
            shape, kind, low, high, is_by_row = noted
            if rows and is_by_row:
                shape = [rows, *shape[1:]]
            dtype: torch.dtype = getattr(torch, kind)
            shares = torch.rand(shape, generator=random, dtype=torch.float64)
            values: Tensor = low + shares * (high - low)
            return (values if dtype.is_floating_point else values.round()).to(dtype)

        return _with_fields(tree_of(self.batch, made_up, torch.device("cpu")))


class _Fields(UserDict[str, Any]):
    """Stands in for a mapping such as Hugging Face's BatchEncoding, whose entries are attributes too."""

    def __getattr__(self, name: str) -> Any:
        """Look up an entry as an attribute."""
        if name not in vars(self).get("data", ()):
            raise AttributeError(name)
        return self.data[name]

    def to(self, *arguments: Any, **options: Any) -> "_Fields":
        """Move or convert every tensor in it, as `Tensor.to` does."""
        return _Fields({name: each.to(*arguments, **options) for name, each in self.items()})


def _without_text(tree: Any) -> Any:
    """Copy a batch with every text emptied, so that none of the data is stored.

    A mapping that is no dict becomes an OrderedDict, which can be stored.
    """
    if isinstance(tree, Mapping):
        members = {key: _without_text(each) for key, each in tree.items()}
        return members if isinstance(tree, dict) else OrderedDict(members)
    if type(tree) in (list, tuple):
        return type(tree)(map(_without_text, tree))
    return "" if isinstance(tree, str) else tree


def _with_fields(tree: Any) -> Any:
    """Turn each OrderedDict that `_without_text` made into a mapping whose entries are attributes too."""
    if isinstance(tree, dict):
        members = {key: _with_fields(each) for key, each in tree.items()}
        return _Fields(members) if isinstance(tree, OrderedDict) else members
    if type(tree) in (list, tuple):
        return type(tree)(map(_with_fields, tree))
    return tree


def folders_of(files: Iterable[PurePath]) -> tuple[str, ...]:
    """List the names of the folders that these files lie in, sorted and each once."""
    return tuple(sorted({file.parent.name for file in files}))


def batch_outline(batch: Any, rows: int) -> Any:
    """Note a batch's shapes and ranges, and none of its data. Return None if it has more than tensors and text."""

    def outline_tensor(tensor: Tensor) -> list[Any]:
        """List the shape, the type, the least and greatest value, and whether the first axis counts the rows."""
        values = tensor.to_dense().double().nan_to_num(0, 0, 0) if tensor.numel() else torch.zeros(1)
        kind = str(tensor.dtype).removeprefix("torch.")
        return [list(tensor.shape), kind, float(values.min()), float(values.max()), tensor.shape[:1] == (rows,)]

    with suppress(TypeError):
        return outline_of(_without_text(batch), outline_tensor)
    return None
