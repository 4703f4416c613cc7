"""The gate's scores for a task of type torch: challenger, champion and untrained weights on the same items."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardfit.configs.schema import Config
from shardfit.core.errors import InputError
from shardfit.core.figures import figure
from shardfit.data.rows.disk_array import Array, DiskArray
from shardfit.data.rows.marks import RowMark, has
from shardfit.kinds.module.champion import ModuleChampion
from shardfit.kinds.module.data import Selection
from shardfit.kinds.module.dev_comparison import add_champion
from shardfit.kinds.module.evaluations import (
    compare_losses,
    differences_in_metrics,
    evaluation_of,
    least_scale,
    other_metrics,
)
from shardfit.kinds.module.labels import labelled_items, labels_follow_inputs
from shardfit.kinds.module.reference import KeptItems, reference_items
from shardfit.kinds.module.scoring import Match, OtherModel, Scorer
from shardfit.kinds.module.segments import module_breakdown
from shardfit.kinds.protocol import Night, Review
from shardfit.learning.modules.constant_output import ConstantModel
from shardfit.learning.modules.items import Items
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.predicting import ANSWERED_ITEMS, answers_to
from shardfit.learning.modules.scores import Scores
from shardfit.promotion.evidence import Comparison, Paired, TaskEvidence, UnknownRows
from shardfit.promotion.limits import KEPT_CORRELATION, MOST_COMPARED_ROWS
from shardfit.promotion.old_rows import trace_old_rows
from shardfit.promotion.placeholder_labels import placeholder_label
from shardfit.serving.addresses import trusted_address
from shardfit.serving.module_model import ModuleAddress
from shardfit.storage.fs.store import Store
from shardfit.storage.models.dev_values import ScoredWeights, write_dev_values


class _OnOldItems(NamedTuple):
    """The scores of untrained weights, the challenger and the champion on some `items`, as the challenger makes them.

    After an edit the champion may have two: `as_trained`, and `with_tonights_loss` if its weights still fit. `theirs`
    is the one with the lower loss.
    """

    items: Items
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
    found = score(challenger, dev)
    own = evaluation_of(found, score(score.untrained, dev))
    items = dev.items(challenger, score.copies).shuffled()
    if challenger.method("predict"):
        tried = items.spread(min(ANSWERED_ITEMS, score.data.batch_size))
        answers_to(challenger, tried.load(range(len(tried)), 0))
    _store_dev_values(model, items, found, score)
    comparison = Comparison({task: own}, {task: own})
    if not night.champion:
        comparison.breakdowns[task] = module_breakdown(score, challenger)
        return comparison

    champion = ModuleChampion(night, score)
    match = None
    if champion.is_comparable:
        match = add_champion(comparison, task, champion, challenger, score)
    else:
        comparison.reason_to_hold = _reason_to_hold(champion, found)
    # After an edit that the champion's dev loss does not vouch for, only a loss to the champion shows anything.
    comparison.may_have_other_losses = not champion.runs_as_trained
    in_segments = champion.with_tonights_loss.learner if champion.with_tonights_loss else None
    comparison.breakdowns[task] = module_breakdown(score, challenger, in_segments, match)
    if evidence := _evidence(night, review, champion, trained, match, score):
        comparison.evidence[task] = evidence
    return comparison


def _store_dev_values(model: Store, items: Items, found: Scores, score: Scorer) -> None:
    """Write the challenger's values on the dev `items`, which it `found`, to its folder.

    If it has only a loss, add that of some fixed outputs, which shows whether a later edit has changed the loss.
    """
    size = score.data.batch_size
    keys = items.at(range(min(len(items), len(found.batches) * size))).keys()
    write_dev_values(model, ScoredWeights.TRAINED, keys, found.batches)
    if other_metrics(found.metrics(), score.config):
        return
    # A step may fail on such outputs.
    with suppress(InputError):
        fixed = score.on_fixed_outputs(score.untrained, score.data.selection("dev"), size)
        write_dev_values(model, ScoredWeights.FIXED, keys[: len(fixed) * size], fixed)


def _evidence(
    night: Night, review: Review, champion: ModuleChampion, trained: OtherModel, on_dev: Match | None, score: Scorer
) -> TaskEvidence | None:
    """Compare the challenger, `trained`, with the champion on its held-out items and on the new ones.

    `on_dev` tells which dev items the champion can take. Return None if its rows are not known, or if it cannot be
    scored though nothing was edited.
    """
    assert night.champion is not None
    (task,) = night.rows
    challenger = trained.learner
    old_rows = night.champion.tasks[task].rows
    if not (old_rows and champion.rows.index.changes):
        return None
    history = trace_old_rows(old_rows, night.rows[task])
    # A champion that cannot be run has stored scores, which are of all its reference rows.
    is_aged = history.is_aged if champion.rival else None
    with reference_items(old_rows, champion.origin.traits, is_aged) as kept:
        on_old = _on_old_items(kept, champion, trained, score) if kept else None
        placeholder = _placeholder_label(on_old.items, champion, challenger, score) if on_old else None
    if not (champion.rival or on_old or champion.is_edited):
        return None
    evidence = TaskEvidence(history.rewritten, history.text, history.is_replaced, placeholder=placeholder)
    if history.vanished:
        evidence.history += " Items have no ids, so one whose label or input changed counts as gone."
    evidence.may_hide_harm = champion.is_loss_in_doubt
    if champion.is_comparable:
        is_failing = task in review.fails_on_new_rows
        _add_new_items(evidence, champion, challenger, score, night.later_marks(task), is_failing=is_failing)
    if on_old:
        constant = score.constant_model(challenger)
        evidence.old = compare_losses(on_old.base, on_old.ours, on_old.theirs, constant)
        if on_dev and on_dev.rest and evidence.unknown is UnknownRows.LEARNT:
            evidence.old_and_unknown = _with_unknown_items(on_old, on_dev, challenger)
        if champion.is_edited and not champion.runs_as_trained:
            _add_other_metrics(evidence, on_old, constant, score.config)
    return evidence


def _placeholder_label(old: Items, champion: ModuleChampion, challenger: ModuleLearner, score: Scorer) -> str | None:
    """Describe a class label that was rare in the `old` items, and now stands for a missing one."""
    new = _new_dev_items(champion, champion.rows.marks)
    if not score.data.can_score(new):
        return None
    before = labelled_items(challenger, old, score.data.batch_size)
    if before is None:
        return None
    sample = new.items(challenger, score.copies).sample(MOST_COMPARED_ROWS).shuffled()
    now = labelled_items(challenger, sample, score.data.batch_size)
    return placeholder_label(before, now, lambda label: f"number {label}") if now else None


def _new_dev_items(champion: ModuleChampion, marks: Array) -> Selection:
    """Select the dev items that are new to the champion, and that neither model trains on, by their `marks`."""
    return champion.rows.selection(has(marks, RowMark.NEW) & has(marks, RowMark.FAIR))


def _reason_to_hold(champion: ModuleChampion, found: Scores) -> str:
    """Say that an edit has left no score by which to compare the champion with the challenger, which has `found`."""
    return (
        f"Since {champion.edit}, its dev loss of {figure(found.loss)} may not measure what the champion's "
        f"{figure(champion.dev['loss'])} did, and they share no other metric. Let step return one, such as accuracy "
        "or mae. Once a version that has it is approved, edits are judged by that."
    )


def _add_other_metrics(evidence: TaskEvidence, old: _OnOldItems, constant: ConstantModel, config: Config) -> None:
    """Let the challenger's worst result on the `old` items count, after an edit that may have changed the loss.

    That is among the module's other metrics, and the loss if the champion can be scored with tonight's. The worst is
    the largest rise in error, less its standard error. With no other metric, the comparison of losses stays as it is.
    """
    if evidence.old is None:
        return
    directions = config.training.directions
    differences = list(differences_in_metrics(old.base, old.ours, old.as_trained, constant, directions))
    if not differences:
        return
    evidence.may_hide_harm = False
    rescored = old.with_tonights_loss
    if rescored and rescored.is_finite:
        differences += differences_in_metrics(old.base, old.ours, rescored, constant, directions)
        if losses := compare_losses(old.base, old.ours, rescored, constant):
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
    if new := _match_new_items(champion, challenger, score, marks):
        evidence.new = _on_new_items(champion, challenger, new, is_failing=is_failing)
        if evidence.new and new.rest:
            evidence.unknown = _unknown_rows(champion, challenger, new)
    if later_marks is None:
        return
    if later := _match_new_items(champion, challenger, score, marks & later_marks[:]):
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
    size = score.batch_size_for_pairs(challenger.learner)
    try:
        made = kept.for_each(rival.learner if rival else champion.untrained_twin(), challenger.learner)
        if not made:
            return None
        theirs, ours = (each.shuffled() for each in made)
        challenger.probe(ours)
        own = score.of_items(challenger.learner, ours, size)
    except InputError:
        if rival and rival.is_alike:
            raise
        return None
    base = score.of_items(score.untrained, ours, size)
    as_trained = score.of_items(rival.learner, theirs, size) if rival else champion.all_stored_dev_scores()
    if champion.with_tonights_loss:
        return _OnOldItems(ours, base, own, as_trained, as_trained, as_trained)
    # An edit may have made every loss smaller, or have broken the champion. So the lower of its two losses counts.
    rescored = _rescored(champion, theirs, score, size)
    candidates = [as_trained, rescored] if champion.is_comparable else [rescored]
    usable = [each for each in candidates if each and each.rows and math.isfinite(each.loss)]
    if not usable:
        return None
    lowest = min(usable, key=lambda each: each.loss)
    return _OnOldItems(ours, base, own, lowest, as_trained, rescored)


def _rescored(champion: ModuleChampion, items: Items, score: Scorer, batch_size: int) -> Scores | None:
    """Score the champion's weights with tonight's code and options, or return None if they no longer fit."""
    if champion.under_tonights_code is None:
        return None
    with suppress(InputError):
        return score.of_items(champion.under_tonights_code.learner, items, batch_size)
    return None


def _with_unknown_items(old: _OnOldItems, on_dev: Match, challenger: ModuleLearner) -> Paired | None:
    """Compare both models on the champion's `old` held-out items plus some dev items that it cannot take.

    Those are `on_dev.rest`, with labels or ids that only the challenger knows. They are added in the proportion that
    they have among the dev items. On them the champion is given the scores of untrained weights.
    """
    score = on_dev.score
    taken = max(len(on_dev.items), 1)
    most = math.ceil(len(old.items) * (on_dev.count - taken) / taken)
    size = score.batch_size_for_pairs(challenger)
    untrained = score(score.untrained, on_dev.rest, most=most, batch_size=size)
    ours = score(challenger, on_dev.rest, most=most, batch_size=size)
    return compare_losses(
        old.base + untrained, old.ours + ours, old.theirs + untrained, score.constant_model(challenger)
    )


def _match_new_items(champion: ModuleChampion, challenger: ModuleLearner, score: Scorer, marks: Array) -> Match | None:
    """Score the champion on a sample of the dev items that are new to it, and that neither model trains on.

    `marks` has each row's flags, of which NEW and FAIR say just that. Return None if the champion cannot be run, or if
    there are no such items or they lack a class that the dataset needs.
    """
    new = _new_dev_items(champion, marks)
    if not (champion.rival and score.data.can_score(new)):
        return None
    return champion.rival.match(new, most=MOST_COMPARED_ROWS, batch_size=score.batch_size_for_pairs(challenger))


def _on_new_items(
    champion: ModuleChampion, challenger: ModuleLearner, new: Match, *, is_failing: bool
) -> Paired | None:
    """Compare both models on new dev items. If `is_failing`, the champion is of no use on them.

    The challenger has evidence of learning them only if their targets have merely moved, or if its loss is near the
    champion's dev loss and it wins back a fair part of any lead that the champion has lost.
    """
    base = new.scores_of(new.score.untrained)
    ours = new.scores_of(challenger)
    theirs = new.all_scores()
    constant = new.score.constant_model(challenger)
    paired = compare_losses(base, ours, theirs, constant)
    is_unlearnt = _has_a_far_higher_loss(champion, ours, least_scale(base, constant))
    if is_failing:
        is_unlearnt |= min(base.loss, theirs.loss) - ours.loss < KEPT_CORRELATION * champion.lead(base)
    if is_unlearnt and constant.has_squared_loss:
        is_unlearnt = not _have_merely_moved(new, challenger, constant)
    if paired and is_unlearnt:
        return replace(paired, challenger=paired.challenger.model_copy(update={"evidence": 0.0}))
    return paired


def _have_merely_moved(new: Match, challenger: ModuleLearner, on_dev: ConstantModel) -> bool:
    """Whether the targets of a regression's `new` items still follow the inputs, as after a rise in prices.

    A shift of all targets raises a squared error without bound, but leaves the lead over a constant prediction as it
    was. So the challenger must keep a fair part of its lead `on_dev`.
    """
    items = new.taken.items(challenger, new.score.copies).shuffled()
    return ConstantModel.of(challenger, items, new.score.data.batch_size).lead > KEPT_CORRELATION * on_dev.lead > 0


def _has_a_far_higher_loss(champion: ModuleChampion, ours: Scores, least: float) -> bool:
    """Whether the challenger's loss (`ours`) is over twice the champion's dev loss, and not by mere noise near zero.

    The rise must also exceed `least`. Merely beating untrained weights would show little: a language model does so on
    any text, by learning how common words are.
    """
    dev_loss = champion.dev["loss"]
    return ours.loss - dev_loss > max(abs(dev_loss), least)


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
    least = least_scale(score(score.untrained, items), score.constant_model(challenger))
    if not _has_a_far_higher_loss(champion, score(challenger, items), least):
        return UnknownRows.LEARNT
    # A high loss does not tell labels that are hard or rare from those that are wrong.
    sample = items.items(challenger, score.copies).sample(MOST_COMPARED_ROWS).shuffled()
    follow = labels_follow_inputs(challenger, sample, score.data.batch_size)
    if follow is None:
        return UnknownRows.UNLEARNT
    return UnknownRows.LEARNT if follow else UnknownRows.RANDOM
