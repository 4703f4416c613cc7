"""What a module's cross-entropy shows of its labels: which it ignores, and whether they follow the inputs."""

import math
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray

from shardfit.core.errors import InputError
from shardfit.learning.modules.ignored_labels import IgnoredLabels
from shardfit.learning.modules.items import Items, Positions, array_of, parts_of
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.promotion.limits import FEWEST_COMPARED_ROWS, KEPT_CORRELATION, SUSPECT_ERRORS
from shardfit.promotion.placeholder_labels import LabelledRows

# Under so many seeds, a loss whose targets are drawn at random shows different counts.
_DRAWS = 8


def with_fewer_targets(
    earlier: ModuleLearner, own: Items, tonight: ModuleLearner, tonights: Items, batch_size: int
) -> Positions:
    """Find the places of the items of which the earlier model leaves out targets, such as tags that it does not know.

    `own` and `tonights` are the same items, as each model makes them. A batch in which the earlier model counts fewer
    targets is halved until the items at fault stand alone.
    """
    found = []
    waiting = [np.arange(len(own))[start : start + batch_size] for start in range(0, len(own), batch_size)]
    while waiting:
        places = waiting.pop()
        theirs = _count_targets(earlier, own.at(places))
        ours = _count_targets(tonight, tonights.at(places))
        if not (theirs and ours) or theirs[0] >= ours[0]:
            continue
        if len(places) > 1:
            waiting += np.array_split(places, 2)
        # Another tokenizer cuts an item into fewer targets, and leaves none out.
        elif _shapes(own.at(places)) == _shapes(tonights.at(places)):
            found.append(places[0])
    # Targets that are drawn at random, as masked words are, differ in number by chance.
    if found and len(set(_count_targets(tonight, tonights.spread(batch_size), _DRAWS))) > 1:
        return np.zeros(0, np.int64)
    return np.array(found, np.int64)


def labels_follow_inputs(learner: ModuleLearner, items: Items, batch_size: int) -> bool | None:
    """Whether the labels still go with the inputs: shuffling them within each batch would raise the model's loss.

    If it predicts them well, the loss rises by their entropy or more. It is False only if the rise is clearly below a
    share of that, so items that all have one label pass. It is None without a cross-entropy, or with too few labels.
    """
    surpluses = []
    for seen in _batches(learner, items, batch_size):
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


def labelled_items(learner: ModuleLearner, items: Items, batch_size: int) -> LabelledRows | None:
    """Collect the class labels of some items. Return None unless a cross-entropy gets one label for each item."""
    labels = []
    for start, seen in zip(range(0, len(items), batch_size), _batches(learner, items, batch_size), strict=True):
        if seen.labels is None or seen.labels.shape != (min(batch_size, len(items) - start),):
            return None
        labels.append(seen.labels.long().masked_fill(seen.labels == seen.ignore_index, -1).cpu())

    def probabilities(label: int) -> NDArray[np.float32]:
        """Score the items again, which is seldom needed, so as not to keep the logits of every class."""
        found = []
        for seen in _batches(learner, items, batch_size):
            assert seen.logits is not None
            # With the batch's other items as the classes, the last batch has fewer.
            found.append(seen.logits.float().softmax(1)[:, label : label + 1].sum(1).cpu())
        return torch.cat(found).numpy()

    return LabelledRows(torch.cat(labels).numpy(), probabilities) if labels else None


def _count_targets(learner: ModuleLearner, items: Items, draws: int = 1) -> list[int]:
    """Count the targets that the loss covers when these items are one batch, once under each of `draws` seeds.

    The list ends early if the module's step fails.
    """
    scored = items.at(np.tile(np.arange(len(items)), draws)).scored(learner, len(items))
    counts = []
    with suppress(InputError):
        for _ in range(draws):
            with IgnoredLabels() as seen:
                rows = next(scored).tally.rows
            counts.append(rows if seen.labels is None else int((seen.labels != seen.ignore_index).sum()))
    return counts


def _shapes(items: Items) -> list[tuple[int, ...]]:
    """List the shapes of the arrays in the first item."""
    arrays = (array_of(part) for _, part in parts_of(items.load([0], 0)[0]))
    return [each.shape for each in arrays if each is not None]


def _batches(learner: ModuleLearner, items: Items, batch_size: int) -> Iterator[IgnoredLabels]:
    """Score the items, and yield for each batch the arguments that the module gave to its first cross-entropy."""
    scored = items.scored(learner, batch_size)
    for _ in range(0, len(items), batch_size):
        with IgnoredLabels() as seen:
            next(scored)
        yield seen
