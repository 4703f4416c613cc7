"""Which files of a task of type torch go together, and what holding files out must leave of each class."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import median

import numpy as np
from numpy.typing import NDArray

from shardfit.core.errors import InputError
from shardfit.data.rows.disk_array import DiskArray, count_rows
from shardfit.data.rows.holdout import HoldoutCorrection, HoldoutUnits, PreviousSplit
from shardfit.kinds.module.files import StoredFile

Files = Sequence[StoredFile]

# With fewer groups of files than this, single items are held out.
FEWEST_FILES = 20
# Folders of fewer files than this are samples, not classes.
_FILES_OF_A_CLASS = 5
# Of the new windows, up to this many stretches are held out, since one may hold a single class or season.
_MOST_STRETCHES = 10


def group_names(files: Files) -> list[str]:
    """Name each file's group, which is held out as a whole.

    Files of one stem go together, as an image and its mask do. If that gives too few groups, as with a/data.csv and
    b/data.csv, parent folders are added to the names one at a time, until there are enough groups or no more folders.
    """
    names: list[str] = []
    for depth in range(max(len(each.path.parts) for each in files)):
        names = ["/".join([*file.path.parts[-1 - depth : -1], file.path.stem]) for file in files]
        if len(set(names)) >= FEWEST_FILES:
            break
    return names


def are_few(files: Files) -> bool:
    """Whether there are too few groups of files to hold out whole ones."""
    return len(set(group_names(files))) < FEWEST_FILES


def every_class_on_both_sides(files: Files) -> HoldoutCorrection:
    """Make a function that corrects a random holdout of files, so that each class is in both train and dev.

    A class is a folder. The function also keeps copies of training files out of dev. It works on groups of files that
    are held out together, which share a random number, their draw.
    """

    def correct(is_held: DiskArray, units: HoldoutUnits) -> DiskArray:
        """Return the held-out flags, with a group of each class on each side, and no copy of a training file."""
        # A group of files is known by its draw.
        draws = units.draws[:].tolist()
        groups: dict[int, list[StoredFile]] = defaultdict(list)
        for draw, file in zip(draws, files, strict=True):
            groups[draw].append(file)
        chosen = set(units.draws[:][is_held[:]].tolist())
        # A group whose files are all trained on elsewhere is not held out.
        trained = {file.sha256 for draw in groups.keys() - chosen for file in groups[draw]}
        chosen = {draw for draw in chosen if not all(file.sha256 in trained for file in groups[draw])}
        # A class with no held-out group gives one that no model has trained on, and that is no mere copy.
        copies = Counter(file.sha256 for file in files)
        free = set(units.draws[:][units.past[:] != PreviousSplit.TRAINED].tolist())
        candidates = {draw for draw in free if any(copies[file.sha256] == 1 for file in groups[draw])}
        classes = _groups_of_each_class(groups)
        for members in (*classes, list(groups)):
            if len(set(members)) > 1 and chosen.isdisjoint(members):
                first = next((draw for draw in members if draw in candidates), None)
                if first is not None:
                    chosen.add(first)
        # A class that is held out whole takes one group back.
        for members in (*classes, list(groups)):
            if chosen.issuperset(members):
                chosen.discard(members[-1])
        return DiskArray.holding(np.array([draw in chosen for draw in draws]))

    return correct


def _groups_of_each_class(groups: Mapping[int, Files]) -> list[list[int]]:
    """List, for each folder, the groups of files that have a file in it. Folders too small to be classes give none."""
    by_folder = defaultdict(list)
    for draw in sorted(groups):
        for file in groups[draw]:
            by_folder[file.path.parent].append(draw)
    if median(map(len, by_folder.values())) < _FILES_OF_A_CLASS:
        return []
    return list(by_folder.values())


def some_left_to_train_on(is_held: DiskArray, units: HoldoutUnits) -> DiskArray:
    """Correct a holdout that took every item, by holding none out. Any other stays as it is.

    `units` is unused, but every holdout correction is called with it.
    """
    return is_held if count_rows(np.invert, is_held) else DiskArray(len(is_held), bool)


def newest_files(files: Files, share: float, key: str) -> HoldoutCorrection:
    """Make a function that replaces a random holdout by the newest `share` of the files, by their paths' numbers."""
    dates = [tuple(map(int, re.findall(r"\d+", file.name))) for file in files]
    distinct = sorted(set(dates))
    if len(distinct) < 2:
        raise InputError(
            f"{key}.holdout is 'newest', but no file is newer than {files[0].name}. Give several, each with a date "
            "such as 2024-05-31 or a running number in its path."
        )
    held = min(max(round(share * len(distinct)), 1), len(distinct) - 1)
    is_newest = np.array([date >= distinct[-held] for date in dates])
    return lambda is_held, units: DiskArray.holding(is_newest)


def whole_stretches(overlap: int, share: float) -> HoldoutCorrection:
    """Make a function that replaces a random holdout by runs of neighbours, for items that are overlapping windows.

    An item shares values with the `overlap` items on either side. So each run is longer by that at both ends, which are
    not scored.
    """

    def correct(is_held: DiskArray, units: HoldoutUnits) -> DiskArray:
        """Keep the earlier held-out windows, and add evenly spaced stretches within each run of new ones."""
        past = units.past[:]
        held = past == PreviousSplit.HELD_OUT
        if not (held & ~within(overlap, past == PreviousSplit.TRAINED)).any():
            # An earlier model held out single windows, so the sides are drawn afresh.
            held[:] = False
            past = np.full_like(past, PreviousSplit.NEW)
        is_new = past == PreviousSplit.NEW
        edges = np.flatnonzero(np.diff(np.concatenate([[False], is_new, [False]])))
        for start, stop in edges.reshape(-1, 2):
            wanted = share * (stop - start)
            count = int(np.clip(wanted // (2 * overlap), 1, _MOST_STRETCHES))
            length = min(round(wanted / count) + 2 * overlap, (stop - start) // (2 * count))
            if length > overlap:
                for end in np.linspace(start, stop, count + 1)[1:].astype(int):
                    held[end - length : end] = True
        return DiskArray.holding(held)

    return correct


def within(distance: int, is_marked: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Whether each place is marked, or at most that far from one that is."""
    marks_before = np.concatenate([[0], is_marked.cumsum()])
    places = np.arange(len(is_marked))
    starts = (places - distance).clip(0)
    stops = (places + distance + 1).clip(max=len(places))
    return np.asarray(marks_before[stops] > marks_before[starts])
