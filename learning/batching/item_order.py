"""The order in which a shard takes the items of a user's dataset."""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardfit.core.seeds import derive_seed
from shardfit.learning.batching.batches import shuffled_rows
from shardfit.learning.batching.epoch_sizes import even_ranges
from shardfit.learning.batching.planning import Piece

_ITEMS_IN_A_CHUNK = 1 << 20


def selected_by_file(counts: Sequence[int], positions: NDArray[np.int64] | None) -> list[int]:
    """Count how many of these sorted positions lie in each file. None stands for all positions."""
    if positions is None:
        return list(counts)
    return list(np.diff(positions.searchsorted(np.cumsum([0, *counts]))).tolist())


def order_by_chunks(pieces: Sequence[Piece], chunks: Sequence[int]) -> Tensor:
    """List the dataset positions of a shard's items, in training order. `chunks` has the size of each chunk.

    Of n chunks, each holds every nth item, since a dataset is often sorted by class.
    """
    shuffled = (_places_in(piece, chunks) * len(chunks) + piece.chunk for piece in pieces)
    return torch.cat([torch.zeros(0, dtype=torch.int64), *shuffled])


def order_by_files(pieces: Sequence[Piece], sizes: Sequence[int], window: int, seed: int) -> Tensor:
    """List the dataset positions of a shard's items, where each chunk is a file and `sizes` counts their items.

    The items of up to `window` files are shuffled together, so that only so many are read at a time.
    """
    starts = list(accumulate(sizes, initial=0))
    order = [torch.zeros(0, dtype=torch.int64)]
    windows = even_ranges(len(pieces), math.ceil(len(pieces) / window)) if pieces else []
    for number, part in enumerate(windows):
        places = torch.cat([_places_in(pieces[each], sizes) + starts[pieces[each].chunk] for each in part])
        order.append(places[shuffled_rows(len(places), derive_seed(seed, "window", number))])
    return torch.cat(order)


def _places_in(piece: Piece, chunks: Sequence[int]) -> Tensor:
    """List a piece's items in their shuffled order, by their place in its chunk."""
    return shuffled_rows(chunks[piece.chunk], piece.order_seed)[piece.start : piece.stop]


def drawn(running_weights: Tensor, count: int, seed: int) -> Tensor:
    """Draw `count` items with replacement, given the running sum of their weights."""
    shares = torch.rand(count, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return torch.searchsorted(running_weights, shares * running_weights[-1], right=True)


def chunk_sizes(items: int) -> list[int]:
    """Cut the items into even chunks. Training shuffles within a chunk, which bounds its memory."""
    chunks = max(math.ceil(items / _ITEMS_IN_A_CHUNK), 1)
    return [len(each) for each in even_ranges(items, chunks)]
