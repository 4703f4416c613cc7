"""Copies of a module's tensors in temporary files, which take no memory until they are read."""

import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from shardfit.learning.sync.partitions import bytes_of


class TensorsOnDisk(Mapping[str, Tensor]):
    """Named tensors as they are now. It pickles as the names of its files, which last as long as the original."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        """Write each tensor to a file in a temporary folder, which is deleted along with this object."""
        folder = Path(tempfile.mkdtemp(prefix="shardfit-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self._files: dict[str, tuple[Path, torch.dtype, torch.Size]] = {}
        for number, (name, tensor) in enumerate(tensors.items()):
            file = folder / str(number)
            file.write_bytes(bytes_of(tensor.cpu().contiguous()).numpy().data)
            self._files[name] = file, tensor.dtype, tensor.shape

    def __getitem__(self, name: str) -> Tensor:
        """Map a tensor's file into memory. Writing to the tensor leaves the file as it is."""
        file, dtype, shape = self._files[name]
        return torch.from_file(str(file), shared=False, size=shape.numel(), dtype=dtype).view(shape)

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)
