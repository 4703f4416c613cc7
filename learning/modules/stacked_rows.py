"""Datasets whose items are rows of tensors, so that a batch is taken in one go."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import TensorDataset

from shardfit.core.cancellation import stop_if_cancelled
from shardfit.learning.batching.examples import Examples, join, row_count, take

_KEYED_BYTES = 1 << 22


class StackedRows:
    """The builder's arrays, which lie in files that are mapped into memory."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._chunks = [safetensors.torch.load_file(each) for each in files]
        self._starts = np.cumsum([0, *map(row_count, self._chunks)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, row: int) -> Examples:
        return {name: each[0] for name, each in self.stacked([row]).items()}

    def stacked(self, positions: Sequence[int] | NDArray[np.int64]) -> Examples:
        """Take a batch, far quicker than item by item. Its rows are grouped by file."""
        rows = np.asarray(positions)
        owners = self._starts.searchsorted(rows, "right") - 1
        within = rows - self._starts[owners]
        parts = []
        for number in np.unique(owners):
            parts.append(take(self._chunks[number], torch.from_numpy(within[owners == number])))
        return join(parts)


def tensors_of(dataset: Any) -> Sequence[Tensor]:
    """Return the tensors whose rows are the items, if the dataset is a plain tensor or a TensorDataset of such."""
    tensors = dataset.tensors if type(dataset) is TensorDataset else [dataset]
    return tensors if all(map(_is_plain, tensors)) else ()


def _is_plain(thing: Any) -> bool:
    """Tell whether it is an ordinary dense tensor of real numbers, on the CPU."""
    if type(thing) is not Tensor:
        return False
    return thing.layout == torch.strided and thing.is_cpu and not (thing.is_nested or thing.is_complex())


def stacked_rows_of(dataset: Tensor | TensorDataset, positions: Tensor) -> Any:
    """Make the batch that PyTorch's default_collate would make of these items."""
    rows = [tensor.index_select(0, positions).contiguous() for tensor in tensors_of(dataset)]
    return rows[0] if isinstance(dataset, Tensor) else rows


def keys_of_rows(tensors: Sequence[Tensor], positions: NDArray[np.int64]) -> NDArray[np.int64]:
    """Hash these rows of the tensors, exactly as `key_of` would hash each as an item, but far quicker."""
    digests = bytearray()
    row_bytes = max(sum(tensor[:1].nbytes for tensor in tensors), 1)
    rows_at_once = max(_KEYED_BYTES // row_bytes, 1)
    for start in range(0, len(positions), rows_at_once):
        stop_if_cancelled()
        part = torch.from_numpy(positions[start : start + rows_at_once])
        arrays = (_as_array(tensor.index_select(0, part)) for tensor in tensors)
        rows = np.hstack([array.reshape(len(part), array[0].size).view(np.uint8) for array in arrays])
        for row in rows:
            digests += hashlib.blake2b(row, digest_size=8).digest()
    return np.frombuffer(digests, ">i8").astype(np.int64)


def _as_array(tensor: Tensor) -> NDArray[Any]:
    """Convert a tensor to a contiguous array. NumPy has no bfloat16, so that becomes float32."""
    widened = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
    return widened.contiguous().numpy(force=True)
