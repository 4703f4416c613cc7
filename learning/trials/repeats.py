"""Whether equal items are copies, or events that happened again, as in a log of clicks.

Copies are held out together, since a model would be scored on what it has learnt by heart. Events are not: tomorrow's
repeat today's, and a model that has learnt them does badly on the few that never came before.
"""

from collections import defaultdict

import numpy as np
import pandas as pd

from shardfit.learning.modules.built import has_fractions
from shardfit.learning.modules.items import Items, Positions, key_of, parts_of

# So many items in the same order come again only if they were copied.
_COPIED_RUN = 32
_RUN_MULTIPLIER = 1_000_003
_TRIED_ITEMS = 2_000
# By this factor, and then by so many standard errors, a count must be more common than chance allows.
_CLEAR_FACTOR = 2
_CLEAR_ERRORS = 3


def occurrences(hashes: Positions) -> Positions:
    """Number the items that share a hash, from 0."""
    return np.asarray(pd.Series(hashes).groupby(hashes).cumcount(), np.int64)


def event_numbers(hashes: Positions, items: Items) -> Positions:
    """Number each item's repeats 0, 1, 2 and so on if they are separate events, such as clicks, and not copies.

    `hashes` has a hash for each item, and starts with those of `items`. An item in a long run that occurred before is a
    copy, and gets its original's number. All get 0 if the other repeats look like copies too: if chance could not give
    their counts, or if the items hold measurements such as images.
    """
    all_copies = np.zeros(len(hashes), np.int64)
    if pd.Series(hashes).is_unique:
        return all_copies
    originals = _originals(hashes)
    is_original = originals == np.arange(len(hashes))
    if not _repeat_as_by_chance(hashes[is_original]) or _hold_measurements(items, hashes[: len(items)]):
        return all_copies
    numbers = np.zeros(len(hashes), np.int64)
    numbers[is_original] = occurrences(hashes[is_original])
    return numbers[originals]


def _originals(hashes: Positions) -> Positions:
    """Find the place of each item's original: its own, unless it lies in a long run of items that came before."""
    originals = np.arange(len(hashes))
    count = len(hashes) - _COPIED_RUN + 1
    if count < 1:
        return originals
    runs = np.zeros(count, np.int64)
    for offset in range(_COPIED_RUN):
        runs = runs * _RUN_MULTIPLIER + hashes[offset : offset + count]
    _, firsts, run_numbers = np.unique(runs, return_index=True, return_inverse=True)
    earlier = firsts[run_numbers]
    # A sorted log has long runs of one item, which are no copies of each other.
    is_varied = hashes[:count] != hashes[_COPIED_RUN - 1 :]
    starts = np.flatnonzero(is_varied & (earlier < np.arange(count)))
    for offset in range(_COPIED_RUN):
        originals[starts + offset] = earlier[starts] + offset
    # A run may be the copy of a copy.
    while not np.array_equal(originals[originals], originals):
        originals = originals[originals]
    return originals


def _repeat_as_by_chance(hashes: Positions) -> bool:
    """Whether independent draws could repeat like this. Copying makes one count stand out, as when all come twice.

    If n(k) items come k times, draws from any distribution have n(k)^2 <= n(k-1) n(k+1) (k+1) / k, up to noise.
    """
    _, counts = np.unique(hashes, return_counts=True)
    items_by_count = np.bincount(counts, minlength=counts.max() + 2).astype(np.float64)
    times = np.arange(2, counts.max() + 1)
    found = items_by_count[times]
    possible = np.sqrt(items_by_count[times - 1] * items_by_count[times + 1] * (times + 1) / times)
    return not (found > _CLEAR_FACTOR * possible + _CLEAR_ERRORS * np.sqrt(found)).any()


def _hold_measurements(items: Items, hashes: Positions) -> bool:
    """Tell whether most distinct items differ in a part with fractions, such as an image. Only copies repeat those."""
    _, distinct = np.unique(hashes, return_index=True)
    sample = items.at(np.sort(distinct)).sample(_TRIED_ITEMS)
    found = defaultdict(set)
    for place in range(len(sample)):
        for name, part in parts_of(sample.load([place], place)[0]):
            if has_fractions(part):
                found[name].add(key_of(part))
    return any(2 * len(keys) > len(sample) for keys in found.values())
