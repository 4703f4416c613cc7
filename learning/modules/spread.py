"""Scores with a standard error, also if the step returns only each batch's mean.

The error of a mean follows from how far the sums of groups of items lie from it. So a batch's values are replaced by
others with the same sum: all are the overall mean, but for the first of each group, which adds the group's deviation.
They then have the spread that a value for each target would have had.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from shardfit.core.errors import InputError
from shardfit.learning.modules.items import Items, ScoredBatch
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.scores import Scores
from shardfit.learning.modules.values import Values, ValueTally, is_a_mean

# So many groups give a standard error to about a tenth. Fewer batches than this are cut into groups.
_GROUPS = 40

# The sum of a metric over some targets, and their number.
_Sum = tuple[float, int]


def measured(learner: ModuleLearner, items: Items, batch_size: int, loaders: int = 0) -> Scores:
    """Score the items in their order, with standard errors even if the module's step returns only batch means.

    A mean hides how the items vary. So if there are few batches, each is scored again in groups.
    """
    means: set[str] = set()
    scores = Scores.gathered(_noting_means(items.scored(learner, batch_size, loaders), means), learner)
    if not (means and scores.is_finite):
        return scores
    groups: list[list[ValueTally]] = [[] for _ in scores.batches]
    if "loss" in means and len(groups) < _GROUPS:
        places = np.arange(len(items))
        batches = [items.at(places[number * batch_size :][:batch_size]) for number in range(len(groups))]
        is_random = _draws_at_random(learner, batches[0])
        count = math.ceil(_GROUPS / len(batches))
        for number, batch in enumerate(batches):
            # A step need not take a smaller batch. Then the whole batch is one group.
            with suppress(InputError):
                groups[number] = _groups_of(learner, batch, scores.batches[number], count, is_random=is_random)
    return _spread_out(scores, means, groups)


def _noting_means(scored: Iterable[ScoredBatch], means: set[str]) -> Iterator[ScoredBatch]:
    """Pass the batches on, and add to `means` the names of the values that are means."""
    for batch in scored:
        means.update(name for name, each in batch.values.items() if is_a_mean(each))
        yield batch


def _draws_at_random(learner: ModuleLearner, batch: Items) -> bool:
    """Whether a batch has another loss under another seed."""
    first, second = batch.at(np.tile(np.arange(len(batch)), 2)).scored(learner, len(batch))
    return first.tally.loss != second.tally.loss


def _groups_of(
    learner: ModuleLearner, batch: Items, values: Values, count: int, *, is_random: bool
) -> list[ValueTally]:
    """Cut a batch into `count` groups, and tally what each adds to the batch's `values`.

    A loss may depend on the whole batch, so that is found by leaving the group out. Random draws would drown this
    difference, so with those the group is scored alone.
    """
    if len(batch) < 2:
        return []
    whole = ValueTally.of(values)
    places = np.arange(len(batch))
    groups = []
    for number, group in enumerate(np.array_split(places, min(count, len(batch)))):
        if is_random:
            groups.append(_tally_of(learner, batch.at(group), number))
            continue
        rest = _tally_of(learner, batch.at(np.delete(places, group)), number)
        sums = {}
        for name, (total, targets) in whole.sums.items():
            other_total, other_targets = rest.sums.get(name, (0.0, 0))
            sums[name] = total - other_total, targets - other_targets
        groups.append(ValueTally(whole.rows - rest.rows, sums))
    return groups


def _tally_of(learner: ModuleLearner, items: Items, number: int) -> ValueTally:
    """Score the items as one batch, under the seed of the batch with this number."""
    repeated = items.at(np.tile(np.arange(len(items)), number + 1))
    (batch,) = repeated.scored(learner, len(items), batches=range(number, number + 1))
    return batch.tally


def _spread_out(scores: Scores, means: set[str], groups: Sequence[Sequence[ValueTally]]) -> Scores:
    """Replace the values that only repeat a batch's mean by ones with the same sum and a true spread.

    `means` names those values, and `groups` has the tallies of each batch's groups of items. Each group then counts as
    one measurement.
    """
    batches = [dict(each) for each in scores.batches]
    measurements = dict(scores.measurements)
    for name in means:
        total, targets = scores.sums[name]
        measurements[name] = 0
        for batch, tallies in zip(batches, groups, strict=True):
            if len(batch.get(name, ())):
                sums = _usable([each.sums.get(name, (0.0, 0)) for each in tallies], batch[name])
                batch[name] = _with_deviations(batch[name], sums, total / targets)
                measurements[name] += len(sums)
    return replace(scores, batches=batches, measurements=measurements)


def _usable(sums: Sequence[_Sum], values: Tensor) -> list[_Sum]:
    """Keep the (sum, count) of each group of a batch's items that has targets and a finite sum.

    If none is left, or there are more groups than the batch has `values` to stand for them, the batch is one group.
    """
    kept = [(total, targets) for total, targets in sums if targets > 0 and math.isfinite(total)]
    if not 0 < len(kept) <= len(values):
        return [(float(values.double().sum()), len(values))]
    return kept


def _with_deviations(values: Tensor, sums: Sequence[_Sum], mean: float) -> Tensor:
    """Make values with the same sum as `values`, whose spread shows how groups of them differ.

    `sums` has each group's sum and count. All values are `mean`, but the first of each group also carries that group's
    deviation.
    """
    totals, targets = torch.tensor(sums, dtype=torch.float64).T
    # The groups need not add up to the batch, so each takes its share of the difference.
    difference = values.double().sum() - len(values) * mean - totals.sum()
    deviations = totals + difference * targets / targets.sum()
    spread = torch.full((len(values),), mean, dtype=torch.float64)
    group_starts = torch.arange(len(sums)) * len(values) // len(sums)
    spread[group_starts] += deviations
    return spread.float()
