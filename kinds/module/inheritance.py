"""Whether the champion's weights mean the same in tonight's module, which has prepared itself anew."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from shardfit.core.errors import InputError
from shardfit.core.figures import figure
from shardfit.data.rows.keyed_rows import KeyedRows
from shardfit.data.rows.marks import RowMark
from shardfit.kinds.module.champion import ModuleChampion
from shardfit.kinds.module.data import Selection
from shardfit.kinds.module.makers import untrained
from shardfit.kinds.module.reference import reference_items
from shardfit.kinds.module.scoring import OtherModel, Scorer
from shardfit.learning.modules.items import Items
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.scores import Scores
from shardfit.promotion.limits import MOST_COMPARED_ROWS

# The share of the champion's lead that may go, as when a word that was too rare for a row of its own now has one.
_MOST_LOST_LEAD = 0.01
_FIX = "Let prepare(files, previous) keep the numbers in previous, and put new words, ids and labels at the end"
_UNCHECKED = f"the champion's weights may not fit what the module has prepared tonight, as they share no item. {_FIX}"

_ItemMaker = Callable[[ModuleLearner], Items]


def obstacle_to_inheriting(champion: ModuleChampion, old_rows: KeyedRows | None, score: Scorer) -> str | None:
    """Say why training cannot start from the champion's weights, or return None if it can.

    Tonight's `prepare` may have numbered words, ids or labels anew. So the weights must keep their loss in tonight's
    module, on items that the champion knows. Those are the ones that it trained on, or else its stored reference items.
    With neither, the weights cannot be checked, which rules them out too.
    """
    model = champion.model
    assert model is not None
    if champion.is_prepared_as_tonight():
        return None
    known = champion.rows.having(RowMark.SEEN)
    if score.data.can_score(known):
        match = model.match(known, most=MOST_COMPARED_ROWS)
        if match.scores.rows:
            return _obstacle(champion, score, match.scores.loss, partial(_selected, match.taken, score))
    if old_rows:
        with reference_items(old_rows, champion.origin.traits) as kept:
            if kept and kept.paths:
                items_of = partial(_in_files, kept.paths)
                return _obstacle(champion, score, _loss(lambda: model, items_of, score), items_of)
    return _UNCHECKED


def _selected(selection: Selection, score: Scorer, learner: ModuleLearner) -> Items:
    """Make the selected items, in the order for scoring."""
    items = selection.items(learner, score.copies)
    return items if selection.is_ordered else items.shuffled()


def _in_files(paths: Sequence[Path], learner: ModuleLearner) -> Items:
    """Make a sample of the items in these files, in the order for scoring."""
    return Items(learner.dataset(paths, train=False), paths).sample(MOST_COMPARED_ROWS).shuffled()


def _obstacle(champion: ModuleChampion, score: Scorer, own: float, items_of: _ItemMaker) -> str | None:
    """Say so if the champion's weights, in tonight's module, are clearly worse than its `own` loss, or else give None.

    They may lose a small share of their lead over untrained weights. `items_of` makes the items to score for a given
    module.
    """
    build = partial(untrained, score.maker, score.config, score.data, score.copies)
    base = _loss(lambda: OtherModel(build, score, score.data.record.traits, is_alike=True), items_of, score)
    if not math.isfinite(own + base):
        return _UNCHECKED
    allowed = own + _MOST_LOST_LEAD * abs(base - own)
    inherited = _loss(partial(champion.in_tonights_module, has_new_rows=True), items_of, score)
    if inherited <= allowed:
        return None
    # The untrained rows of a new label raise the loss too, which does no harm.
    if _loss(partial(champion.in_tonights_module, has_new_rows=False), items_of, score) <= allowed:
        return None
    return (
        "the champion's weights do not fit what the module has prepared tonight. On items that it knows, its loss "
        f"would go from {figure(own)} to {figure(inherited)}. {_FIX}"
    )


def _loss(load: Callable[[], OtherModel], items_of: _ItemMaker, score: Scorer) -> float:
    """Load a model, and compute its loss on the items that `items_of` makes with it.

    The loss is infinite if it cannot be loaded or cannot take them. `probe` first looks on the CPU for ids that are out
    of range, which on a GPU would ruin the process.
    """
    with suppress(InputError):
        model = load()
        items = items_of(model.learner)
        model.probe(items)
        return Scores.gathered(items.scored(model.learner, score.data.batch_size)).loss
    return math.inf
