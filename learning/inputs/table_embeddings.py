"""A table's columns as one vector per member of an ensemble and row."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from shardfit.learning.batching.examples import Examples
from shardfit.learning.inputs.table_features import Features, NumberColumn
from shardfit.learning.inputs.table_input import Embeddings

_NUMBER_SIZE = 4
_DEVIATION = 0.1
# In standard deviations.
_CLIP = 3.0


class NumberEmbeddings(nn.Module):
    """For each number, `size` learned functions that are linear within each bin and have a mean of zero.

    It equals a linear layer over `Bins`, but looks two values up where that would multiply by every bin.
    """

    means: Tensor
    last_bins: Tensor

    def __init__(self, columns: Sequence[NumberColumn], size: int) -> None:
        """Draw each function's rise over each bin, with less spread for a column of many bins."""
        super().__init__()
        counts = torch.tensor([float(len(column.bin_means)) for column in columns])
        means = nn.utils.rnn.pad_sequence([torch.tensor(column.bin_means) for column in columns], batch_first=True)
        self.register_buffer("means", means[:, None], persistent=False)
        self.register_buffer("last_bins", counts[:, None] - 1, persistent=False)
        # Learning the rise over each bin, and not the height, lets neighbouring bins learn from each other's rows.
        deviations = _DEVIATION / counts.sqrt()
        self.rises = nn.Parameter(torch.randn(len(columns), size, means.shape[1]) * deviations[:, None, None])

    def forward(self, ranks: Tensor) -> Tensor:
        """Map ranks of the shape (rows, columns) to embeddings of the shape (columns, size, rows).

        A rank counts the bins below a value, with a fraction. The embedding is the height at the top of the value's
        bin, less the part of that bin's rise which lies above the value.
        """
        tops = self.rises.cumsum(dim=2) - (self.rises * self.means).sum(dim=2, keepdim=True)
        bins = torch.minimum(ranks.T.floor(), self.last_bins)
        places = bins.long()[:, None].expand(-1, self.rises.shape[1], -1)
        return torch.addcmul(tops.gather(2, places), self.rises.gather(2, places), (ranks.T - bins - 1)[:, None])


class MemberInput(nn.Module):
    """Smoothly clipped numbers beside each member's own embeddings, with a learned scale for each input."""

    def __init__(self, features: Features, embedding_size: int, members: int) -> None:
        """Build embeddings of the binned numbers and the categories, wide enough for all `members` side by side."""
        super().__init__()
        binned = [column for column in features.numbers if column.edges]
        categories = features.categories
        self._members = members
        self._is_clipped = features.scaled
        self.numbers = NumberEmbeddings(binned, members * _NUMBER_SIZE) if binned else None
        self.embeddings = Embeddings(categories, members * embedding_size, _DEVIATION) if categories else None
        self._category_shape = (len(categories), members, embedding_size)
        flags = sum(column.flags_missing for column in features.numbers)
        self.width = len(features.numbers) + flags + len(binned) * _NUMBER_SIZE + len(categories) * embedding_size
        self.scales = nn.Parameter(torch.ones(members * self.width))

    def forward(self, examples: Examples) -> Tensor:
        """Join the clipped numbers and each ensemble member's embeddings, in the shape (members, rows, width)."""
        numbers = examples["numbers"]
        parts = []
        if numbers.shape[1]:
            clipped = numbers * (1 + (numbers / _CLIP).square()).rsqrt() if self._is_clipped else numbers
            parts.append(clipped.expand(self._members, -1, -1))
        if self.numbers is not None:
            vectors = self.numbers(examples["ranks"]).unflatten(1, (self._members, _NUMBER_SIZE))
            parts.append(vectors.permute(1, 3, 0, 2).flatten(2))
        if self.embeddings is not None:
            vectors = self.embeddings(examples["categories"]).unflatten(1, self._category_shape)
            parts.append(vectors.permute(2, 0, 1, 3).flatten(2))
        return torch.cat(parts, dim=2) * self.scales.view(self._members, 1, self.width)
