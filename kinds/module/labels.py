"""What a module's cross-entropy shows of its labels: which it ignores, and whether they follow the inputs."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from shardfit.learning.modules.ignored_labels import IgnoredLabels
from shardfit.learning.modules.items import Items
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.promotion.limits import FEWEST_COMPARED_ROWS, KEPT_CORRELATION, SUSPECT_ERRORS


def is_ignored(learner: ModuleLearner, items: Items, batch_size: int) -> NDArray[np.bool_]:
    """Tell for each item whether its label is the `ignore_index`. That is known only if each has one label."""
    found = np.zeros(len(items), bool)
    for start, seen in _batches(learner, items, batch_size):
        places = found[start : start + batch_size]
        if seen.labels is None or seen.labels.shape != places.shape:
            return np.zeros(len(items), bool)
        places[:] = (seen.labels == seen.ignore_index).numpy(force=True)
    return found


def labels_follow_inputs(learner: ModuleLearner, items: Items, batch_size: int) -> bool | None:
    """Whether the model's loss would rise if the labels of each batch were shuffled. None without a cross-entropy.

    If it predicts them well, the loss rises by their entropy or more. So items that all have one label pass.
    """
    surpluses = []
    for _, seen in _batches(learner, items, batch_size):
        if seen.labels is None or seen.logits is None or not seen.labels.ndim:
            return None
        is_counted = seen.labels != seen.ignore_index
        present, labels, counts = seen.labels[is_counted].long().unique(return_inverse=True, return_counts=True)
        logits = seen.logits.movedim(1, -1)[..., present][is_counted].float()
        shares = counts / counts.sum()
        rises = logits.gather(1, labels[:, None])[:, 0] - logits @ shares
        entropy = torch.special.entr(shares).sum()
        surpluses.append((rises - KEPT_CORRELATION * entropy).cpu())
    surplus = torch.cat(surpluses)
    if len(surplus) < FEWEST_COMPARED_ROWS or not surplus.isfinite().all():
        return None
    error = float(surplus.std()) / math.sqrt(len(surplus))
    return float(surplus.mean()) >= -SUSPECT_ERRORS * error


def _batches(learner: ModuleLearner, items: Items, batch_size: int) -> Iterator[tuple[int, IgnoredLabels]]:
    """Yield the place of each batch's first item, and what the module gave to its cross-entropy."""
    scored = items.scored(learner, batch_size)
    for start in range(0, len(items), batch_size):
        with IgnoredLabels() as seen:
            next(scored)
        yield start, seen
