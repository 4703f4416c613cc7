"""A table's columns as one vector per row."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn

from shardfit.learning.batching.examples import Examples
from shardfit.learning.inputs.table_features import CategoryColumn, Features, NumberColumn
from shardfit.learning.inputs.vocabulary import UNKNOWN

_EMBEDDING_DEVIATION = 0.3


class Bins(nn.Module):
    """Piecewise-linear encoding: a bin's input rises from 0 to 1 as the number crosses it, less its mean."""

    sources: Tensor
    starts: Tensor
    means: Tensor

    def __init__(self, columns: list[NumberColumn]) -> None:
        """Note for each bin the position of its column, its number within that column, and its mean."""
        super().__init__()
        constants = {
            "sources": [position for position, column in enumerate(columns) for _ in column.bin_means],
            "starts": [float(start) for column in columns for start in range(len(column.bin_means))],
            "means": [mean for column in columns for mean in column.bin_means],
        }
        for name, values in constants.items():
            self.register_buffer(name, torch.tensor(values), persistent=False)

    def forward(self, ranks: Tensor) -> Tensor:
        """Turn each number into one input per bin: 0 below the bin, rising to 1 across it, less that input's mean.

        A rank counts the bins below a value, with a fraction. For each bin, `sources` has its column and `starts` the
        rank at which it begins.
        """
        return ranks.index_select(1, self.sources).sub_(self.starts).clamp_(0, 1) - self.means


class Embeddings(nn.Module):
    """One table for all category columns. An unknown value reads as zeros, and is never trained."""

    offsets: Tensor

    def __init__(self, columns: Sequence[CategoryColumn], size: int, deviation: float = _EMBEDDING_DEVIATION) -> None:
        """Make one table with a row for each level, and note in `offsets` where each column's rows start."""
        super().__init__()
        self._columns = columns
        levels = [len(column.levels) for column in columns]
        self.table = nn.Embedding(1 + sum(levels), size, padding_idx=UNKNOWN)
        with torch.no_grad():
            self.table.weight.mul_(deviation)
        offsets = torch.tensor([0, *accumulate(levels[:-1])], dtype=torch.int32)
        self.register_buffer("offsets", offsets, persistent=False)

    def forward(self, codes: Tensor) -> Tensor:
        """Look up each column's category code in the one shared table, and put a row's vectors side by side.

        `offsets` shifts each column's codes to its own rows of the table. Unknown values of all columns share row 0.
        """
        rows = torch.where(codes == UNKNOWN, codes, codes + self.offsets)
        vectors: Tensor = self.table(rows)
        return vectors.flatten(1)

    def row_keys(self) -> dict[str, tuple[Sequence[object], ...]]:
        """Name the column and level of each row of the table, for a warm start to match them by."""
        keys: list[tuple[str, str] | None] = [None]
        for column in self._columns:
            keys += [(column.name, level) for level in column.levels]
        return {"table.weight": (keys,)}


class TableInput(nn.Module):
    """One task's numbers, bins and embeddings, side by side."""

    def __init__(self, features: Features, embedding_size: int) -> None:
        """Build the bin encoding and the category embeddings, where any column needs them.

        `width` counts a row's inputs: the numbers, their flags for missing values, the bins and the embeddings.
        """
        super().__init__()
        bins = sum(len(column.bin_means) for column in features.numbers)
        flags = sum(column.flags_missing for column in features.numbers)
        self.bins = Bins([column for column in features.numbers if column.edges]) if bins else None
        self.embeddings = Embeddings(features.categories, embedding_size) if features.categories else None
        self.width = len(features.numbers) + flags + bins + len(features.categories) * embedding_size

    def forward(self, examples: Examples) -> Tensor:
        """Join each row's scaled numbers, bin inputs and category embeddings into one vector."""
        parts = [examples["numbers"]]
        if self.bins is not None:
            parts.append(self.bins(examples["ranks"]))
        if self.embeddings is not None:
            parts.append(self.embeddings(examples["categories"]))
        return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
