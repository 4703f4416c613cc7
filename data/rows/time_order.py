"""The order of rows in time: whether they follow a date column, and in which order their files arrived."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

# Of the steps from one date to another between neighbouring rows, the least share that must go forward. Shuffled rows
# have a half, and files that are each in order, or a few late entries, nearly all.
_LEAST_FORWARD_SHARE = 0.95
_NUMBER = re.compile(r"([0-9]+)")


def are_in_order(blocks: Iterable[tuple[NDArray[np.int64], NDArray[np.float64]]], fewest_dates: int = 2) -> bool:
    """Tell whether dates rise or fall along the rows, or rise from each file to the next.

    A block has the number of each row's file, and its date as a number.
    """
    rises = 0
    falls = 0
    files = []
    last = np.empty(0)
    for numbers, dates in blocks:
        days = np.where(np.isfinite(dates), dates, np.nan)
        filled = np.concatenate([last, days[~np.isnan(days)]])
        moves = np.diff(filled)
        rises += int((moves > 0).sum())
        falls += int((moves < 0).sum())
        last = filled[-1:]
        files.append(pd.Series(days).groupby(numbers).agg(["min", "max"]))
    steps = rises + falls
    if steps + 1 < fewest_dates:
        return False
    if max(rises, falls) >= _LEAST_FORWARD_SHARE * steps:
        return True
    # Each file may be a period whose rows are in any order, whatever the files are called.
    spans = pd.concat(files).groupby(level=0).agg({"min": "min", "max": "max"}).dropna().sort_values("min")
    follows = spans["min"].to_numpy()[1:] >= spans["max"].to_numpy()[:-1]
    return len(spans) > 1 and bool(follows.mean() >= _LEAST_FORWARD_SHARE)


def with_numbers_by_value(name: str) -> list[str | int]:
    """Return a sort key by which 9.csv comes before 10.csv."""
    return [int(part) if _NUMBER.fullmatch(part) else part for part in _NUMBER.split(name)]


def without_class_folders(path: str) -> str:
    """Drop the folders with no digit, so that cat/03.npy and dog/03.npy arrive together."""
    *folders, name = path.split("/")
    return "/".join([*filter(_NUMBER.search, folders), name])


def order_of_arrival(paths: Sequence[str]) -> tuple[int, ...]:
    """List the files' positions, oldest first. The result is empty if they already stand in that order.

    Files in alphabetical order, as a glob gives them, go by the numbers in their names. Any other order is kept.
    """
    keys = []
    run = 0
    for position, path in enumerate(paths):
        if position and path < paths[position - 1]:
            run += 1
        keys.append((run, with_numbers_by_value(path)))
    order = sorted(range(len(paths)), key=keys.__getitem__)
    return () if order == sorted(order) else tuple(order)
