"""What was learnt about a module's items before training, and is kept with the model."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import torch
from torch import Tensor

from shardfit.core.errors import MisfitError, listed
from shardfit.core.records import Record
from shardfit.learning.modules.profile import ItemProfile
from shardfit.learning.runtime.trees import mapped, outline_of, tree_of


class Traits(Record):
    """`folders` are set if the dataset numbers its classes by them. `batch` has shapes and ranges, and no data."""

    profile: ItemProfile
    folders: tuple[str, ...] | None
    is_labelled_by_folder: bool
    batch: Any

    def require_folders(self, files: Iterable[PurePath], origin: str) -> None:
        if self.folders and (odd := sorted(set(self.folders) ^ set(folders_of(files)))):
            raise MisfitError(
                f"The module's dataset numbers its classes by the folders that it is given, and {origin} differs from "
                f"the training files in {listed(odd, 5)}. Give the module its classes under options."
            )

    def made_up_batch(self, rows: int | None = None) -> Any:
        random = torch.Generator().manual_seed(rows or 0)

        def made_up(noted: Any) -> Tensor:
            shape, kind, low, high, is_by_row = noted
            shape = [rows, *shape[1:]] if rows and is_by_row else shape
            dtype: torch.dtype = getattr(torch, kind)
            shares = torch.rand(shape, generator=random, dtype=torch.float64)
            values: Tensor = low + shares * (high - low)
            return (values if dtype.is_floating_point else values.round()).to(dtype)

        return tree_of(self.batch, made_up, torch.device("cpu"))


def folders_of(files: Iterable[PurePath]) -> tuple[str, ...]:
    return tuple(sorted({file.parent.name for file in files}))


def batch_outline(batch: Any, rows: int) -> Any:
    """None if it holds more than tensors and text."""

    def note(tensor: Tensor) -> list[Any]:
        values = tensor.to_dense().double().nan_to_num(0, 0, 0) if tensor.numel() else torch.zeros(1)
        kind = str(tensor.dtype).removeprefix("torch.")
        return [list(tensor.shape), kind, float(values.min()), float(values.max()), tensor.shape[:1] == (rows,)]

    with suppress(TypeError):
        return outline_of(mapped(batch, lambda leaf: "" if isinstance(leaf, str) else leaf), note)
    return None
