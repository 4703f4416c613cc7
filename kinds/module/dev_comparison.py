"""Challenger and champion of a task of type torch on the dev items, for nights on which the challenger must lead."""

from contextlib import suppress

from shardfit.configs.metric_names import SKILL, is_lower_better
from shardfit.configs.schema import Config
from shardfit.core.errors import InputError
from shardfit.core.figures import figure
from shardfit.kinds.module.champion import ModuleChampion
from shardfit.kinds.module.data import Selection
from shardfit.kinds.module.evaluations import evaluation_of, stored_evaluation
from shardfit.kinds.module.scoring import Match, Scorer
from shardfit.learning.metrics.evaluation import TaskEvaluation
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.scores import Scores
from shardfit.promotion.evidence import Comparison
from shardfit.promotion.limits import SAME_LOSS, SUSPECT_LOSS

_AFTER_A_LARGER_LOSS = (
    "If the data is sound, and the edit only makes the same predictions cost more, retrain once with --ignore-champion."
)


def add_champion(
    comparison: Comparison, task: str, champion: ModuleChampion, challenger: ModuleLearner, score: Scorer
) -> Match | None:
    """Add both models' dev scores to `comparison`, on the same items as far as that is possible.

    The champion is run on the dev items that it has not seen. Failing that, its stored scores count: on what is left of
    its own dev items, or else as they are. Return which items it could take, if it was run.
    """
    if champion.is_loss_in_doubt:
        _go_by_another_metric(comparison, champion, score.config)
    if champion.is_edited and not champion.runs_as_trained:
        comparison.remarks_on_a_rejection.append("After such an edit, a challenger must not be behind at all.")
    metric = comparison.metric or score.config.named_metrics()["retrain.metric"]
    remarks = comparison.remarks
    reason = "No dev item is new to the champion" if champion.rival else champion.obstacle
    match = None
    if champion.rival and score.data.can_score(champion.unseen_dev_items()):
        items = champion.unseen_dev_items()
        match = champion.rival.match(items)
        reason = "The champion can take none of the dev items"
    if match and len(match.items):
        size = None
        base = match.scores_of(score.untrained)
        ours = match.scores_of(challenger)
        theirs = match.all_scores()
        if match.rest:
            remarks.append("On items with labels or ids that it does not know, the champion counts as untrained.")
        if champion.rival is not champion.model:
            remarks.append(f"Since {champion.edit}, the champion is scored with the new loss.")
        elif champion.code_edits:
            remarks.append(f"The champion ran with {champion.code_edits[0]} as it is now, which repeats its dev loss.")
    elif stored := champion.stored_dev_scores(challenger, still_held_out=True):
        items, theirs = stored
        size = champion.origin.batch_size
        base = score(score.untrained, items, batch_size=size)
        ours = score(challenger, items, batch_size=size)
        remarks.append(f"{reason}, so its stored dev scores count, on the same items.")
    else:
        old = stored_evaluation(champion.means, score(score.untrained, score.data.selection("dev")))
        remarks.append(f"{reason}, so its stored dev scores count, which are of other items.")
        comparison.champion[task] = old
        comparison.objection = _objection(comparison.own[task], old, champion, score.config)
        return match
    new = evaluation_of(ours, base)
    old = stored_evaluation(theirs, base) if size else evaluation_of(theirs, base)
    objection = None
    if champion.is_edited and not (match and champion.with_tonights_loss):
        # An edit may only have made the loss smaller. Weights that no longer fit keep their first score.
        rescored = _under_tonights_code(champion, items, size)
        if rescored is None:
            objection = _objection(new, old, champion, score.config)
        elif _is_better(evaluation_of(rescored, base), old, metric, score.config):
            theirs = rescored
            old = evaluation_of(rescored, base)
            remarks.append("Its weights score better under the new code and options, so that score counts instead.")
    elif champion.is_edited and not champion.runs_as_trained:
        # The challenger was trained for the new loss and the champion was not, which must not hide a worse model.
        objection = _objection(new, old, champion, score.config)
    if remark := _remark_on_the_gap("loss" if metric == SKILL else metric, new, old, ours, theirs):
        remarks.insert(0, remark)
    comparison.challenger[task] = new
    comparison.champion[task] = old
    comparison.objection = objection
    return match


def _under_tonights_code(champion: ModuleChampion, items: Selection, batch_size: int | None) -> Scores | None:
    """Score the champion's weights with tonight's code and options. Return None if they no longer fit or work."""
    if champion.under_tonights_code is None:
        return None
    with suppress(InputError):
        match = champion.under_tonights_code.match(items, batch_size=batch_size)
        if len(match.items) and match.scores.is_finite:
            return match.all_scores()
    return None


def _go_by_another_metric(comparison: Comparison, champion: ModuleChampion, config: Config) -> None:
    """Ask for a lead in a metric other than the loss, which an edit may have changed.

    It is the first by name that both models have. With none, or if the user chose a metric or a margin, that choice or
    the loss stays, and a rejection says how to get past it.
    """
    names = champion.other_metrics
    if names and config.retrain.margin is None and not config.names_a_gate_metric:
        comparison.metric = names[0]
    else:
        comparison.remarks_on_a_rejection.append(_AFTER_A_LARGER_LOSS)


def _remark_on_the_gap(
    metric: str, new: TaskEvaluation, old: TaskEvaluation, ours: Scores, theirs: Scores
) -> str | None:
    """Say how far the challenger (`new`, `ours`) is from the champion in a metric, if their targets pair up."""
    if metric not in new.metrics or metric not in old.metrics:
        return None
    error = ours.paired_error(theirs, metric)
    if error is None:
        return None
    gap = new.metrics[metric] - old.metrics[metric]
    return f"Its {metric} differs by {gap:+.3g}, with a paired standard error of {error:.2g}."


def _objection(new: TaskEvaluation, old: TaskEvaluation, champion: ModuleChampion, config: Config) -> str | None:
    """Give a reason to reject the challenger (`new`), if the gate goes by the loss and another metric is clearly worse.

    An edit to the module may have changed what its loss means.
    """
    if config.retrain.metric != "loss":
        return None
    for name in champion.other_metrics:
        if name in new.metrics and _is_better(old, new, name, config, SUSPECT_LOSS):
            return (
                f"But an edit may have changed what the loss means, and its {name} is {figure(new.metrics[name])} "
                f"against the champion's {figure(old.metrics[name])}. To take it anyway, pass --ignore-champion."
            )
    return None


def _is_better(
    one: TaskEvaluation, other: TaskEvaluation, metric: str, config: Config, share: float = SAME_LOSS
) -> bool:
    """Whether `one` is better than `other` by more than this share. A model that lacks the metric is not."""
    if metric not in one.metrics or metric not in other.metrics:
        return metric in one.metrics
    lead = one.metrics[metric] - other.metrics[metric]
    if is_lower_better(metric, config.training.directions):
        lead = -lead
    return lead > share * abs(other.metrics[metric])
