"""Tensors that a worker keeps between a run's jobs. The store can always give them again, so any may be lost."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor

from shardfit.storage.fs.store import Store

MOST_BYTES = 1 << 30
"""Of one kind, such as the states of a run's replicas. A worker keeps more only if that is a single one."""

# What has not been renewed for this many rounds has moved to another worker.
_STALE_ROUNDS = 3

Tensors = Mapping[str, Tensor]


@dataclass(frozen=True)
class _KeptTensors:
    key: str
    round: int
    tensors: Tensors

    @property
    def size(self) -> int:
        return sum(each.nbytes for each in self.tensors.values())


# By run and name, with the oldest first.
_kept: dict[tuple[Store, str], _KeptTensors] = {}
_closers: dict[Store, Callable[[], None]] = {}
_lock = threading.Lock()


def find(run: Store, name: str, key: str) -> Tensors | None:
    """Return the tensors kept under that name, if they have this key. They are shared, and must not be changed."""
    found = _kept.get((run, name))
    return found.tensors if found and found.key == key else None


def take(run: Store, name: str, key: str) -> Tensors | None:
    """Find the tensors and stop keeping them, so that the caller may change them."""
    with _lock:
        found = _kept.pop((run, name), None)
    return found.tensors if found and found.key == key else None


def keep(run: Store, name: str, key: str, round_number: int, tensors: Tensors) -> bool:
    """Keep tensors in this worker's memory, in place of any under that name. Return whether there was room.

    `key` identifies their content for `find` and `take`. The name's first word is their kind, and a run's tensors of
    one kind may take `MOST_BYTES`, though the first always fits. Apart from this run's stale tensors, only other runs'
    are evicted, since it counts on what it has been told is kept.
    """
    new = _KeptTensors(key, round_number, tensors)
    with _lock:
        _kept.pop((run, name), None)
        _drop_stale(run, round_number)
        same_kind = _bytes_of_kind(run, _kind_of(name))
        if same_kind and same_kind + new.size > MOST_BYTES:
            return False
        _drop_other_runs(run, new.size)
        _kept[run, name] = new
    return True


def _kind_of(name: str) -> str:
    """Return the first word of a name, such as "replica" of "replica 3". Each such kind has its own memory limit."""
    return name.split()[0]


def _bytes_of_kind(run: Store, kind: str) -> int:
    """Count the bytes that a run keeps under the names whose first word is `kind`."""
    return sum(entry.size for (owner, name), entry in _kept.items() if owner == run and _kind_of(name) == kind)


def _drop_stale(run: Store, round_number: int) -> None:
    """Drop a run's tensors that were kept several rounds ago, since their replica has moved to another worker."""
    for (owner, name), entry in list(_kept.items()):
        if owner == run and abs(round_number - entry.round) > _STALE_ROUNDS:
            del _kept[owner, name]


def _drop_other_runs(run: Store, needed_bytes: int) -> None:
    """Drop what other runs have kept, the oldest first, until there is room."""
    for owner, name in list(_kept):
        if owner != run and needed_bytes + sum(entry.size for entry in _kept.values()) > MOST_BYTES:
            del _kept[owner, name]


def at_release(run: Store, close: Callable[[], None]) -> None:
    """Register a function to call when this worker releases the run. It replaces any earlier one for that run."""
    _closers[run] = close


def release(run: Store) -> None:
    """Drop all that this worker keeps for a run."""
    if close := _closers.pop(run, None):
        close()
    with _lock:
        for owner, name in list(_kept):
            if owner == run:
                del _kept[owner, name]
