"""Counting and looking up more row keys than memory should hold."""

import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Hashes = NDArray[np.uint64]

_KEYS_AT_ONCE = 1 << 16


class KeyIndex:
    """The keys lie sorted in a nameless scratch file, whose pages the system may drop at any time."""

    def __init__(self, blocks: Iterable[Hashes]) -> None:
        with tempfile.TemporaryFile(prefix="shardfit-") as file:
            size = sum(file.write(keys.tobytes()) for keys in blocks)
            file.flush()
            self._keys = np.asarray(np.memmap(file, np.uint64)) if size else np.empty(0, np.uint64)
        self._keys.sort()

    def __len__(self) -> int:
        return len(self._keys)

    def places(self, keys: Hashes) -> NDArray[np.intp]:
        """Equal keys have one place, from 0 to the index's length, in an array from `scratch`."""
        return np.searchsorted(self._keys, keys)

    def counts(self, keys: Hashes) -> NDArray[np.intp]:
        return np.searchsorted(self._keys, keys, "right") - self.places(keys)

    def scratch(self, kind: DTypeLike) -> NDArray[Any]:
        """Zeros on disk, one for each place."""
        with tempfile.TemporaryFile(prefix="shardfit-") as file:
            return np.asarray(np.memmap(file, kind, "w+", shape=len(self) + 1))

    def sizes(self) -> Iterator[NDArray[np.intp]]:
        """For each key, how many copies it has."""
        return (self.counts(self._keys[at : at + _KEYS_AT_ONCE]) for at in range(0, len(self), _KEYS_AT_ONCE))

    def distinct(self) -> int:
        return round(sum(float((1 / sizes).sum()) for sizes in self.sizes()))
