"""A dataset of the builder's arrays, which lie in files that are mapped into memory."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from shardfit.learning.batching.examples import Examples, join, row_count, take


class StackedRows:
    def __init__(self, files: Sequence[Path]) -> None:
        self._chunks = [safetensors.torch.load_file(each) for each in files]
        self._starts = np.cumsum([0, *map(row_count, self._chunks)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, row: int) -> Examples:
        return {name: each[0] for name, each in self.stacked([row]).items()}

    def stacked(self, positions: Sequence[int]) -> Examples:
        """A batch, far quicker than from its items. Its rows are grouped by file."""
        rows = np.asarray(positions)
        owners = self._starts.searchsorted(rows, "right") - 1
        within = rows - self._starts[owners]
        return join([take(self._chunks[each], torch.from_numpy(within[owners == each])) for each in np.unique(owners)])
