"""Whether a module's items are broken, judged part by part against those that a model was trained on."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from shardfit.configs.retraining import RetrainConfig
from shardfit.learning.modules.items import Positions, array_of, parts_of
from shardfit.learning.modules.profile import ItemProfile, PartProfile
from shardfit.promotion.column_changes import Floats, commonest_of, has_become_common
from shardfit.promotion.limits import FEWEST_ROWS, NOTABLE_SHARE


def lost_labels(trained: ItemProfile, now: ItemProfile, limits: RetrainConfig) -> Iterator[str]:
    """Describe each common label that no item has any more."""
    for name, before, after in _compared_parts(trained, now, limits):
        if not after.shares:
            continue
        for label, share in before.shares.items():
            if share >= NOTABLE_SHARE and label not in after.shares:
                yield f"part {name!r} of an item was {label} in {share:.0%} of the items, and now is in none."


def faults_of_items(trained: ItemProfile, now: ItemProfile, limits: RetrainConfig, *, labelled: bool) -> Iterator[str]:
    """Yield a sentence for each part of the items that has gone blank or changed its scale in the profile `now`.

    Unless they are `labelled`, the scale of a single number is not checked, since it may stand in for a label.
    """
    factor = limits.max_scale_change
    for name, before, after in _compared_parts(trained, now, limits):
        low, typical, high = before.sizes
        _, typical_now, _ = after.sizes
        part = f"part {name!r} of an item" if name else "an item"
        is_compared = after.has_scale and high and (labelled or after.is_array)
        if after.blank_share - before.blank_share > limits.max_missing_rise:
            yield (
                f"{part} has gone blank: it was one value throughout in {before.blank_share:.0%} of the "
                f"items, and now is in {after.blank_share:.0%}."
            )
        elif is_compared and not low / factor <= typical_now <= high * factor:
            yield f"{part} has changed its scale: a typical value was {typical:.4g} and is now {typical_now:.4g}."


def placeholders_in_items(
    before: Mapping[str, Floats], new: Iterable[Any], loss_at: Callable[[Positions], float], limits: RetrainConfig
) -> Iterator[str]:
    """Yield a sentence for each number that has filled many `new` items, if the champion gets those far wrong.

    That is a cap on the target, or a value that stands for a missing one. `before` has the old items' amounts by part,
    and `loss_at` gives the champion's loss on the new items at some places.
    """
    for name, amounts in amounts_by_part(new).items():
        if name not in before or name in limits.unchecked:
            continue
        value, share = commonest_of(amounts)
        has_it = amounts == value
        usual = float(np.mean(before[name] == value))
        if not has_become_common(usual, share, len(amounts)) or min(has_it.sum(), (~has_it).sum()) < FEWEST_ROWS:
            continue
        loss = loss_at(np.flatnonzero(has_it))
        usual_loss = loss_at(np.flatnonzero(~has_it))
        if loss > limits.max_seasonal_target_change * usual_loss > 0:
            yield (
                f"part {name!r} of an item is {value:,.6g} in {share:.0%} of the items, which it rarely was. The "
                f"champion's loss is {loss:,.4g} there, and {usual_loss:,.4g} in the others. If that is a cap or "
                "stands for a missing target, leave those items out."
            )


def amounts_by_part(items: Iterable[Any]) -> dict[str, Floats]:
    """Collect the parts that are one floating-point number in every item, as the target of a regression is."""
    found = defaultdict(list)
    count = 0
    for item in items:
        count += 1
        for name, part in parts_of(item):
            values = array_of(part)
            if values is not None and values.size == 1 and values.dtype.kind == "f":
                found[name].append(values.item())
    return {name: np.array(amounts) for name, amounts in found.items() if len(amounts) == count}


def _compared_parts(
    trained: ItemProfile, now: ItemProfile, limits: RetrainConfig
) -> Iterator[tuple[str, PartProfile, PartProfile]]:
    """Yield each checked part that both have: its name, its profile in training, and its profile now."""
    for name, part in trained.parts.items():
        if name in now.parts and name not in limits.unchecked:
            yield name, part, now.parts[name]
