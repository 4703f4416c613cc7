"""Whether a dataset's items are overlapping windows of one series or text."""

import math
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardfit.learning.modules.items import Items, array_of, parts_of

_TRIED_PAIRS = 9
_MOST_TRIED_STRIDES = 256
# Windows of a text that follow each other share one token, which is a target of one and an input of the other.
_LEAST_OVERLAP = 2


def overlap_of(items: Items) -> int:
    """Count the items on either side of an item that may share values with it. It is 0 unless they are windows."""
    if len(items) < 2:
        return 0
    places = np.unique(np.linspace(0, len(items) - 2, _TRIED_PAIRS).astype(int))
    found = Counter(_overlap(*items.load([place, place + 1], 0)) for place in places)
    # Two neighbours may agree by chance, or lie in different files, so most pairs must show the same.
    overlap, pairs = found.most_common(1)[0]
    return overlap if 2 * pairs > len(places) else 0


def _overlap(item: Any, following: Any) -> int:
    """Count the items that overlap this one on either side, judging by the one that follows it.

    A window's targets may lie after it, so all parts of the item count towards its length.
    """
    parts = zip(parts_of(item), parts_of(following), strict=False)
    pairs = [(_series(part), _series(next_part)) for (_, part), (_, next_part) in parts]
    # Time runs along the first axis or the last.
    for axis in (0, -1):
        strides = []
        lengths = set()
        for window, next_window in pairs:
            if not window.size or window.shape != next_window.shape:
                continue
            if stride := _stride(window.swapaxes(0, axis), next_window.swapaxes(0, axis)):
                strides.append(stride)
                lengths.add(window.shape[axis])
        if strides:
            return math.ceil(sum(lengths) / min(strides))
    return 0


def _series(part: Any) -> NDArray[Any]:
    """Turn a part of an item into an array, which is empty unless the part is numbers or text."""
    values = np.array(list(map(ord, part))) if isinstance(part, str) else array_of(part)
    return np.zeros(0) if values is None else np.nan_to_num(np.atleast_1d(values))


def _stride(first: NDArray[Any], second: NDArray[Any]) -> int:
    """Find by how many steps the second window is shifted along the first, or return 0 if they do not overlap."""
    starts = np.flatnonzero((first == second[0]).reshape(len(first), -1).all(axis=1))
    for stride in starts[starts > 0][:_MOST_TRIED_STRIDES]:
        shared = first[stride:]
        # Padding agrees with any padding.
        is_varied = len(shared) >= _LEAST_OVERLAP and (shared != shared[0]).any()
        if is_varied and np.array_equal(shared, second[: len(shared)]):
            return int(stride)
    return 0
