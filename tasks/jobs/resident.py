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
class _Kept:
    key: str
    round: int
    tensors: Tensors

    @property
    def size(self) -> int:
        return sum(each.nbytes for each in self.tensors.values())


# By run and name, with the oldest first.
_kept: dict[tuple[Store, str], _Kept] = {}
_closers: dict[Store, Callable[[], None]] = {}
_lock = threading.Lock()


def find(run: Store, name: str, key: str) -> Tensors | None:
    """The tensors are shared with later calls, so they must not be changed."""
    found = _kept.get((run, name))
    return found.tensors if found and found.key == key else None


def take(run: Store, name: str, key: str) -> Tensors | None:
    """Like `find`, but the tensors are the caller's to change, and are no longer kept."""
    with _lock:
        found = _kept.pop((run, name), None)
    return found.tensors if found and found.key == key else None


def keep(run: Store, name: str, key: str, round_number: int, tensors: Tensors) -> bool:
    """Replace what was kept under that name, if there is room. Its first word is its kind.

    Only other runs make way, since this run counts on what it has been told is kept.
    """
    new = _Kept(key, round_number, tensors)
    with _lock:
        _kept.pop((run, name), None)
        for place, each in list(_kept.items()):
            if place[0] == run and abs(round_number - each.round) > _STALE_ROUNDS:
                del _kept[place]
        own = sum(
            each.size for place, each in _kept.items() if place[0] == run and place[1].split()[0] == name.split()[0]
        )
        if own and own + new.size > MOST_BYTES:
            return False
        for place in [place for place in _kept if place[0] != run]:
            if new.size + sum(each.size for each in _kept.values()) > MOST_BYTES:
                del _kept[place]
        _kept[run, name] = new
    return True


def at_release(run: Store, close: Callable[[], None]) -> None:
    """Have `release` call this too, in place of what it was last given for that run."""
    _closers[run] = close


def release(run: Store) -> None:
    if close := _closers.pop(run, None):
        close()
    with _lock:
        for place in [place for place in _kept if place[0] == run]:
            del _kept[place]
