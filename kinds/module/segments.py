"""Modules on tonight's dev items, in each segment of `retrain.segments`."""

import numpy as np

from shardfit.kinds.module.scoring import Match, Scorer
from shardfit.learning.metrics.differences import Difference
from shardfit.learning.modules.items import Items
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.scores import Scores
from shardfit.promotion.limits import FEWEST_COMPARED_ROWS, FOLDS, LEAST_LOSS_SCALE
from shardfit.serving.analysis.segments import items_by_value
from shardfit.storage.runs.night_findings import Breakdown, SegmentScores


def module_breakdown(
    score: Scorer, challenger: ModuleLearner, champion: ModuleLearner | None = None, match: Match | None = None
) -> Breakdown:
    """Score both models in each segment of `retrain.segments`, on the dev items that `match` says both can take.

    Without a champion or such items, score the challenger alone on all dev items.
    """
    if not (champion and match and len(match.items)):
        match = None
    selection = match.taken if match else score.data.selection("dev")
    segments = []
    for column in dict.fromkeys(score.config.retrain.segments):
        theirs = items_by_value(_in_order(match.items), column) if match else {}
        for value, items in items_by_value(_in_order(selection.items(challenger, score.copies)), column).items():
            own = score.of_items(challenger, items)
            found = SegmentScores(column=column, value=value, rows=len(items), challenger=own.metrics())
            if champion and match and value in theirs:
                other = score.of_items(champion, theirs[value])
                difference = _difference(len(items), own, other, LEAST_LOSS_SCALE * abs(match.scores.loss))
                found = found.model_copy(update={"champion": other.metrics(), "difference": difference})
            segments.append(found)
    return Breakdown(segments=segments)


def _in_order(items: Items) -> Items:
    """Sort the items by position, since both models must get a segment's in one order for their losses to pair up."""
    return items if items.positions is None else items.at(np.argsort(items.positions))


def _difference(items: int, ours: Scores, theirs: Scores, least_scale: float) -> Difference | None:
    """Compare the challenger's losses (`ours`) with the champion's on the `items` of one segment of the dev data.

    Return None if they are too few, not finite, or differ in number. They are cut into `count` groups, whose scatter
    gives the standard error. The change is a share of the champion's loss, or of `least_scale` if that is larger.
    """
    count = min(FOLDS, items, ours.independent_losses, theirs.independent_losses)
    if ours.rows != theirs.rows or count < FEWEST_COMPARED_ROWS or not (ours.is_finite and theirs.is_finite):
        return None
    return Difference.of(items, ours.folds(count), theirs.folds(count), least_scale)
