"""Which files, or which items of a few files, are held out. What a champion trained on or held out keeps its side."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import median

import numpy as np
from numpy.typing import NDArray
from pandas.util import hash_array

from shardfit.core.seeds import derive_seed
from shardfit.kinds.module.files import StoredFile

Files = Sequence[StoredFile]
Keys = NDArray[np.int64]

FEWEST_FILES = 20
# Folders of fewer files than this are samples, not classes.
_FILES_OF_A_CLASS = 5


def groups_of(files: Files) -> dict[str, list[StoredFile]]:
    """Files of one name go together, as an image and its mask do. Where most share a name, their folders count too."""
    groups: dict[str, list[StoredFile]] = {}
    for depth in range(max(len(each.path.parts) for each in files)):
        groups = defaultdict(list)
        for file in files:
            groups["/".join([*file.path.parts[-1 - depth : -1], file.path.stem])].append(file)
        if len(groups) >= FEWEST_FILES:
            break
    return groups


def held_out_files(files: Files, share: float, seed: int, trained: Files = (), held: Files = ()) -> set[str]:
    """By name. `trained` and `held` are the champion's."""
    groups, was_trained, was_held = groups_of(files), _Known(trained), _Known(held)
    draws = {name: derive_seed(seed, "holdout", name) / 2**63 for name in groups}
    free = [name for name in sorted(groups, key=draws.__getitem__) if not was_trained.has(groups[name])]
    chosen = {name for name in free if draws[name] < share or was_held.has(groups[name])}
    # A copy under another name must not be scored.
    kept = {file.sha256 for name in groups.keys() - chosen for file in groups[name]}
    chosen = {name for name in chosen if not all(file.sha256 in kept for file in groups[name])}
    by_folder = defaultdict(list)
    for name in sorted(groups, key=draws.__getitem__):
        for file in groups[name]:
            by_folder[file.path.parent].append(name)
    classes = list(by_folder.values()) if median(map(len, by_folder.values())) >= _FILES_OF_A_CLASS else []
    copies = Counter(file.sha256 for file in files)
    candidates = {name for name in free if any(copies[file.sha256] == 1 for file in groups[name])}
    for names in (*classes, list(groups)):
        if len(set(names)) > 1 and chosen.isdisjoint(names):
            chosen.update([name for name in names if name in candidates][:1])
    for names in (*classes, list(groups)):
        if chosen.issuperset(names):
            chosen.discard(names[-1])
    return {file.name for name in chosen for file in groups[name]}


def held_out_items(keys: Keys, share: float, seed: int, trained: Keys, held: Keys) -> NDArray[np.bool_]:
    draws = hash_array(keys ^ derive_seed(seed, "holdout")) / 2.0**64
    return np.asarray(((draws < share) | np.isin(keys, held)) & ~np.isin(keys, trained))


class _Known:
    def __init__(self, files: Files) -> None:
        self._names, self._hashes = {each.name for each in files}, {each.sha256 for each in files}

    def has(self, group: Files) -> bool:
        return any(each.name in self._names for each in group) or all(each.sha256 in self._hashes for each in group)
