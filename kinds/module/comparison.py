"""The gate's scores for a task of type torch: challenger, champion and untrained weights on the same items."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardfit.configs.metric_names import SKILL, has_direction, is_lower_better
from shardfit.configs.schema import Config
from shardfit.core.errors import InputError
from shardfit.core.figures import figure
from shardfit.data.rows.disk_array import Array, DiskArray
from shardfit.data.rows.marks import RowMark, has
from shardfit.data.rows.old_rows import trace_old_rows
from shardfit.kinds.module.champion import SAME_LOSS, ModuleChampion
from shardfit.kinds.module.data import Selection
from shardfit.kinds.module.evaluations import compare_losses, differences_in_metrics, evaluation_of, stored_evaluation
from shardfit.kinds.module.labels import labels_follow_inputs
from shardfit.kinds.module.reference import KeptItems, reference_items
from shardfit.kinds.module.scoring import Match, OtherModel, Scorer
from shardfit.kinds.module.segments import module_breakdown
from shardfit.kinds.protocol import Night, Review
from shardfit.learning.metrics.evaluation import TaskEvaluation
from shardfit.learning.modules.items import Items
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.predicting import ANSWERED_ITEMS, answers_to
from shardfit.learning.modules.scores import Scores
from shardfit.promotion.evidence import Comparison, Paired, TaskEvidence, UnknownRows
from shardfit.promotion.limits import (
    KEPT_CORRELATION,
    LEAST_LOSS_SCALE,
    MOST_COMPARED_ROWS,
)
from shardfit.serving.addresses import trusted_address
from shardfit.serving.module_model import ModuleAddress
from shardfit.storage.fs.store import Store
from shardfit.storage.models.dev_values import write_dev_values

# A metric that is worse by this share speaks against a lower loss.
_CLEARLY_WORSE = 0.02
_AFTER_A_LARGER_LOSS = (
    "If the data is sound, and the edit only makes the same predictions cost more, retrain once with --ignore-champion."
)


class _OnOldItems(NamedTuple):
    """The scores of untrained weights, the challenger and the champion on so many items.

    After an edit the champion may have two: `as_trained`, and `with_tonights_loss` if its weights still fit. `theirs`
    is the one with the lower loss.
    """

    items: int
    base: Scores
    ours: Scores
    theirs: Scores
    as_trained: Scores
    with_tonights_loss: Scores | None


def compare_modules(night: Night, review: Review, model: Store, score: Scorer) -> Comparison:
    """Score the challenger in the folder `model` against untrained weights and any champion, for the gate.

    It is loaded afresh and made to predict, which shows that it can serve. Its values on the dev items are written to
    that folder, for nights on which it can no longer be run.
    """
    (task,) = night.rows
    address = trusted_address(model, score.config)
    assert isinstance(address, ModuleAddress)
    trained = OtherModel(lambda: address.open().learner, score, score.data.record.traits, is_alike=True)
    challenger = trained.learner
    dev = score.data.selection("dev")
    base = score(score.untrained, dev)
    found = score(challenger, dev)
    own = evaluation_of(found, base)
    items = dev.items(challenger, score.copies).shuffled()
    if challenger.method("predict"):
        tried = items.spread(min(ANSWERED_ITEMS, score.data.batch_size))
        answers_to(challenger, tried.load(range(len(tried)), 0))
    keys = items.at(range(min(len(items), len(found.batches) * score.data.batch_size))).keys()
    write_dev_values(model, keys, found.batches)
    comparison = Comparison({task: own}, {task: own})
    if not night.champion:
        comparison.breakdowns[task] = module_breakdown(score, challenger)
        return comparison
    champion = ModuleChampion(night, score)
    match = _add_champion(comparison, task, champion, challenger, score)
    # After an edit that the champion's dev loss does not vouch for, only a loss to the champion shows anything.
    comparison.may_have_other_losses = not champion.has_tonights_loss
    is_loss_unknown = champion.is_edited and not champion.with_tonights_loss
    if is_loss_unknown:
        _go_by_another_metric(comparison, task, score.config)
    in_segments = champion.with_tonights_loss.learner if champion.with_tonights_loss else None
    comparison.breakdowns[task] = module_breakdown(score, challenger, in_segments, match)
    old_rows = night.champion.tasks[task].rows
    if not (old_rows and champion.rows.index.changes):
        return comparison

    with reference_items(old_rows, champion.origin.traits) as kept:
        on_old = _on_old_items(kept, champion, trained, score) if kept else None
    if not (champion.rival or on_old or champion.is_edited):
        return comparison
    history = trace_old_rows(old_rows, night.rows[task])
    evidence = TaskEvidence(history.rewritten, history.text, history.is_replaced)
    is_failing = task in review.fails_on_new_rows
    _add_new_items(evidence, champion, challenger, score, night.later_marks(task), is_failing=is_failing)
    evidence.may_hide_harm = is_loss_unknown
    if on_old:
        evidence.old = compare_losses(on_old.base, on_old.ours, on_old.theirs)
        if match and match.rest and evidence.unknown is UnknownRows.LEARNT:
            evidence.old_and_unknown = _with_unknown_items(on_old, match, challenger)
        if champion.is_edited and not champion.has_tonights_loss:
            _add_other_metrics(evidence, on_old, score.config)
    comparison.evidence[task] = evidence
    return comparison


def _go_by_another_metric(comparison: Comparison, task: str, config: Config) -> None:
    """Ask for a lead in a metric other than the loss, which an edit may have changed.

    It is the first by name that both models have. With none, or if the user chose a metric or a margin, that choice or
    the loss stays, and a rejection says how to get past it.
    """
    names = _other_metrics(comparison.challenger[task], comparison.champion[task], config)
    if names and config.retrain.margin is None and not config.names_a_gate_metric:
        comparison.metric = names[0]
    else:
        comparison.remarks_on_a_rejection.append(_AFTER_A_LARGER_LOSS)


def _other_metrics(one: TaskEvaluation, other: TaskEvaluation, config: Config) -> list[str]:
    """List the metrics beside the loss that both models have, and of which it is known which way is better."""
    names = (one.metrics.keys() & other.metrics.keys()) - {"loss", SKILL}
    return [name for name in sorted(names) if has_direction(name, config.training.directions)]


def _add_other_metrics(evidence: TaskEvidence, old: _OnOldItems, config: Config) -> None:
    """Let the challenger's worst result on the `old` items count, after an edit that may have changed the loss.

    That is among the module's other metrics, and the loss if the champion can be scored with tonight's. The worst is
    the largest rise in error, less its standard error. With no other metric, the comparison of losses stays as it is.
    """
    if evidence.old is None:
        return
    differences = list(differences_in_metrics(old.base, old.ours, old.as_trained, config.training.directions))
    evidence.may_hide_harm = not (differences or old.with_tonights_loss)
    if not differences:
        return
    rescored = old.with_tonights_loss
    if rescored and rescored.is_finite:
        differences += differences_in_metrics(old.base, old.ours, rescored, config.training.directions)
        if losses := compare_losses(old.base, old.ours, rescored):
            differences.append(losses.difference)
    worst = max(differences, key=lambda each: each.change - each.error)
    evidence.old = replace(evidence.old, difference=worst)


def _add_new_items(
    evidence: TaskEvidence,
    champion: ModuleChampion,
    challenger: ModuleLearner,
    score: Scorer,
    later_marks: DiskArray | None,
    *,
    is_failing: bool,
) -> None:
    """Add to `evidence` how both models do on the dev items that are new since the champion.

    `later_marks` flag the items that came after an earlier decision was put off, which are also compared by themselves.
    If `is_failing`, the champion is of no use on the new items.
    """
    marks = champion.rows.marks
    if new := _match_new_items(champion, score, marks):
        evidence.new = _on_new_items(champion, challenger, new, is_failing=is_failing)
        if evidence.new and new.rest:
            evidence.unknown = _unknown_rows(champion, challenger, new)
    if later_marks is None:
        return
    if later := _match_new_items(champion, score, marks & later_marks[:]):
        paired = _on_new_items(champion, challenger, later, is_failing=is_failing)
        if paired:
            evidence.later = [paired]


def _on_old_items(
    kept: KeptItems, champion: ModuleChampion, challenger: OtherModel, score: Scorer
) -> _OnOldItems | None:
    """Score both models on the items that the champion kept out of training, which each makes in its own way.

    Return None if the challenger cannot take them, as when it has lost a label or an id that they have, or if an edit
    has left the champion with no score.
    """
    rival = champion.rival
    try:
        made = kept.for_each(rival.learner if rival else champion.untrained_twin(), challenger.learner)
        if not made:
            return None
        theirs, ours = (each.shuffled() for each in made)
        challenger.probe(ours)
        own = score.of_items(challenger.learner, ours)
    except InputError:
        if rival and rival.is_alike:
            raise
        return None
    base = score.of_items(score.untrained, ours)
    as_trained = score.of_items(rival.learner, theirs) if rival else champion.all_stored_dev_scores()
    if champion.with_tonights_loss:
        return _OnOldItems(len(ours), base, own, as_trained, as_trained, as_trained)
    # An edit may have made every loss smaller, or have broken the champion. So the lower of its two losses counts.
    rescored = _under_tonights_code(champion, theirs, score)
    usable = [each for each in (as_trained, rescored) if each and each.rows and math.isfinite(each.loss)]
    if not usable:
        return None
    lowest = min(usable, key=lambda each: each.loss)
    return _OnOldItems(len(ours), base, own, lowest, as_trained, rescored)


def _under_tonights_code(champion: ModuleChampion, items: Items, score: Scorer) -> Scores | None:
    """Score the champion's weights with tonight's code and options, or return None if they no longer fit."""
    with suppress(InputError):
        return score.of_items(champion.under_tonights_code().learner, items)
    return None


def _with_unknown_items(old: _OnOldItems, on_dev: Match, challenger: ModuleLearner) -> Paired | None:
    """Compare both models on the champion's `old` held-out items plus some dev items that it cannot take.

    Those are `on_dev.rest`, with labels or ids that only the challenger knows. They are added in the proportion that
    they have among the dev items. On them the champion is given the scores of untrained weights.
    """
    score = on_dev.score
    taken = max(len(on_dev.items), 1)
    most = math.ceil(old.items * (on_dev.count - taken) / taken)
    untrained = score(score.untrained, on_dev.rest, most=most)
    ours = score(challenger, on_dev.rest, most=most)
    return compare_losses(old.base + untrained, old.ours + ours, old.theirs + untrained)


def _match_new_items(champion: ModuleChampion, score: Scorer, marks: Array) -> Match | None:
    """Score the champion on the dev items that are new since it was trained, and that neither model trains on.

    `marks` has each row's flags, of which NEW and FAIR say just that. Return None if the champion cannot be run, or if
    there are no such items or they lack a class that the dataset needs.
    """
    new = champion.rows.selection(has(marks, RowMark.NEW) & has(marks, RowMark.FAIR))
    if not (champion.rival and score.data.can_score(new)):
        return None
    return champion.rival.match(new)


def _on_new_items(
    champion: ModuleChampion, challenger: ModuleLearner, new: Match, *, is_failing: bool
) -> Paired | None:
    """Compare both models on new dev items. If `is_failing`, the champion is of no use on them.

    The challenger has evidence of learning them only if its loss is near the champion's dev loss, and it wins back a
    fair part of any lead that the champion has lost.
    """
    base = new.scores_of(new.score.untrained)
    ours = new.scores_of(challenger)
    theirs = new.all_scores()
    paired = compare_losses(base, ours, theirs)
    is_unlearnt = _has_a_far_higher_loss(champion, ours, base)
    if is_failing:
        is_unlearnt |= min(base.loss, theirs.loss) - ours.loss < KEPT_CORRELATION * champion.lead(base)
    if paired and is_unlearnt:
        return replace(paired, challenger=paired.challenger.model_copy(update={"evidence": 0.0}))
    return paired


def _has_a_far_higher_loss(champion: ModuleChampion, ours: Scores, base: Scores) -> bool:
    """Whether the challenger's loss (`ours`) is over twice the champion's dev loss, and not by mere noise near zero.

    The rise must also exceed a small share of the loss of untrained weights, `base`. Merely beating those would show
    little: a language model does so on any text, by learning how common words are.
    """
    dev_loss = champion.dev["loss"]
    return ours.loss - dev_loss > max(abs(dev_loss), LEAST_LOSS_SCALE * abs(base.loss))


def _unknown_rows(champion: ModuleChampion, challenger: ModuleLearner, new: Match) -> UnknownRows:
    """Tell whether the challenger has learnt the new items, where some have labels or ids that the champion lacks."""
    assert new.items.positions is not None and new.rest.positions is not None
    every = Selection(new.rest.files, np.union1d(new.items.positions, new.rest.positions))
    found = _how_learnt(champion, challenger, every, new.score)
    # Sound items must not vouch for the others. Nor may those stop a night, as new ids with one item each would.
    if found is UnknownRows.LEARNT and _how_learnt(champion, challenger, new.rest, new.score) is UnknownRows.RANDOM:
        return UnknownRows.UNLEARNT
    return found


def _how_learnt(champion: ModuleChampion, challenger: ModuleLearner, items: Selection, score: Scorer) -> UnknownRows:
    """Tell whether the challenger has learnt these items, has not, or cannot since their labels are random."""
    if not _has_a_far_higher_loss(champion, score(challenger, items), score(score.untrained, items)):
        return UnknownRows.LEARNT
    # A high loss does not tell labels that are hard or rare from those that are wrong.
    sample = items.items(challenger, score.copies).sample(MOST_COMPARED_ROWS).shuffled()
    follow = labels_follow_inputs(challenger, sample, score.data.batch_size)
    if follow is None:
        return UnknownRows.UNLEARNT
    return UnknownRows.LEARNT if follow else UnknownRows.RANDOM


def _add_champion(
    comparison: Comparison, task: str, champion: ModuleChampion, challenger: ModuleLearner, score: Scorer
) -> Match | None:
    """Add both models' dev scores to `comparison`, on the same items as far as that is possible.

    The champion is run on the dev items that it has not seen. Failing that, its stored scores count: on what is left of
    its own dev items, or else as they are. Return which items it could take, if it was run.
    """
    metric = score.config.named_metrics()["retrain.metric"]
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
        comparison.objection = _objection(comparison.own[task], old, score.config)
        return match
    new = evaluation_of(ours, base)
    old = stored_evaluation(theirs, base) if size else evaluation_of(theirs, base)
    objection = None
    if champion.is_edited and not (match and champion.with_tonights_loss):
        # An edit may only have made the loss smaller. Weights that no longer fit keep their first score.
        objection = _objection(new, old, score.config)
        with suppress(InputError):
            again = champion.under_tonights_code().match(items, batch_size=size)
            if len(again.items):
                objection = None
                rescored = evaluation_of(again.all_scores(), base)
                if _is_better(rescored, old, metric, score.config):
                    theirs = again.all_scores()
                    old = rescored
                    remarks.append(
                        "Its weights score better under the new code and options, so that score counts instead."
                    )
    elif champion.is_edited and not champion.has_tonights_loss:
        # The challenger was trained for the new loss and the champion was not, which must not hide a worse model.
        objection = _objection(new, old, score.config)
    if remark := _remark_on_the_gap("loss" if metric == SKILL else metric, new, old, ours, theirs):
        remarks.insert(0, remark)
    comparison.challenger[task] = new
    comparison.champion[task] = old
    comparison.objection = objection
    return match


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


def _objection(new: TaskEvaluation, old: TaskEvaluation, config: Config) -> str | None:
    """Give a reason to reject the challenger (`new`), if the gate goes by the loss and another metric is clearly worse.

    An edit to the module may have changed what its loss means.
    """
    if config.retrain.metric != "loss":
        return None
    for name in _other_metrics(new, old, config):
        if _is_better(old, new, name, config, _CLEARLY_WORSE):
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
