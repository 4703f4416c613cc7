"""The gate's scores for a task of type torch: challenger, champion and untrained weights on the same items."""

import math
from collections.abc import Sequence
from contextlib import suppress

from shardfit.configs.metric_names import SKILL, has_direction, is_lower_better
from shardfit.configs.schema import Config
from shardfit.core.errors import InputError
from shardfit.core.figures import figure
from shardfit.data.rows.disk_array import Array
from shardfit.data.rows.marks import RowMark, has
from shardfit.data.rows.old_rows import trace_old_rows
from shardfit.kinds.module.champion import SAME_LOSS, ModuleChampion, Scorer
from shardfit.kinds.module.reference import reference_items
from shardfit.kinds.protocol import Night
from shardfit.learning.metrics.differences import Difference
from shardfit.learning.metrics.evaluation import TaskEvaluation
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.scores import Scores
from shardfit.promotion.gate import Comparison, Paired, TaskEvidence
from shardfit.promotion.limits import FEWEST_COMPARED_ROWS, FOLDS, LEAST_LOSS_SCALE
from shardfit.serving.addresses import vouched_for
from shardfit.serving.module_model import ModuleAddress
from shardfit.storage.fs.store import Store
from shardfit.storage.models.dev_values import write_dev_values

_CLEARLY = 0.02


def compare_modules(night: Night, model: Store, score: Scorer) -> Comparison:
    """Score the challenger in `model`, and leave its dev values in that folder."""
    (task,) = night.rows
    address = vouched_for(model, score.config)
    assert isinstance(address, ModuleAddress)
    challenger = address.open().learner.to(score.device)
    dev = score.data.selection("dev")
    base, found = score(score.untrained, dev), score(challenger, dev)
    own, items = _evaluation(found, base), dev.items(challenger, score.copies)
    keys = items.at(range(min(len(items), len(found.batches) * score.data.batch_size))).keys()
    write_dev_values(model, keys, found.batches)
    comparison = Comparison({task: own}, {task: own})
    if night.champion:
        champion = ModuleChampion(night, score)
        _add_champion(comparison, task, champion, challenger, score)
        old = night.champion.tasks[task]
        # After an edit, the two models may not take the same items.
        if old.rows and champion.learner and champion.rows.index.changes and not champion.is_edited:
            history = trace_old_rows(old.rows, night.rows[task])
            evidence = TaskEvidence(history.rewritten, history.text, history.is_replaced)
            learners = (score.untrained, challenger, champion.learner)
            with reference_items(old.rows, challenger, champion.origin.traits) as kept:
                if kept is not None:
                    evidence.old = _paired(
                        *(Scores.gathered(kept.scored(each, score.data.batch_size)) for each in learners)
                    )
            evidence.new = _on_new_items(champion, champion.rows.marks, learners, score)
            marks = night.later_marks(task)
            if marks is not None and (later := _on_new_items(champion, marks[:], learners, score)):
                evidence.later = [later]
            comparison.evidence[task] = evidence
    return comparison


def _on_new_items(
    champion: ModuleChampion, marks: Array, learners: Sequence[ModuleLearner], score: Scorer
) -> Paired | None:
    """Untrained weights, challenger and champion on the dev items that these marks call new."""
    new = champion.rows.selection(has(marks, RowMark.NEW) & has(marks, RowMark.FAIR))
    if not (new and score.data.can_score(new)):
        return None
    return _paired(*(score(each, new) for each in learners))


def _add_champion(
    comparison: Comparison, task: str, champion: ModuleChampion, challenger: ModuleLearner, score: Scorer
) -> None:
    metric = score.config.named_metrics()["retrain.metric"]
    remarks = comparison.remarks
    reason = "No dev item is new to the champion" if champion.learner else champion.obstacle
    if champion.learner and score.data.can_score(items := champion.fair()):
        theirs, size = score(champion.learner, items), None
        if champion.code_edits:
            remarks.append(f"The champion ran with {champion.code_edits[0]} as it is now, which repeats its dev loss.")
    elif recalled := champion.recall(challenger, fair=True):
        (items, theirs), size = recalled, champion.origin.batch_size
        remarks.append(f"{reason}, so its stored dev scores count, on the same items.")
    else:
        old = _stored_scores(champion.means, score(score.untrained, score.data.selection("dev")))
        remarks.append(f"{reason}, so its stored dev scores count, which are of other items.")
        comparison.champion[task] = old
        comparison.objection = _objection(comparison.own[task], old, score.config)
        return
    base, ours = (score(each, items, batch_size=size) for each in (score.untrained, challenger))
    new, old = _evaluation(ours, base), _stored_scores(theirs, base) if size else _evaluation(theirs, base)
    # An edit may only have made the loss smaller. Weights that no longer fit keep their first score.
    objection = _objection(new, old, score.config) if champion.is_edited else None
    with suppress(InputError):
        again = score(champion.under_tonights_code(), items, batch_size=size) if champion.is_edited else None
        objection = None
        if again and _is_better(_evaluation(again, base), old, metric):
            theirs, old = again, _evaluation(again, base)
            remarks.append("Its weights score better under the new code and options, so that score counts instead.")
    paired = "loss" if metric == SKILL else metric
    if paired in new.metrics.keys() & old.metrics.keys() and (error := ours.paired_error(theirs, paired)) is not None:
        gap = new.metrics[paired] - old.metrics[paired]
        remarks.insert(0, f"Its {paired} differs by {gap:+.3g}, with a paired standard error of {error:.2g}.")
    comparison.challenger[task] = new
    comparison.champion[task] = old
    comparison.objection = objection


def _objection(new: TaskEvaluation, old: TaskEvaluation, config: Config) -> str | None:
    """The two losses may be different functions, so the other metrics must agree with them."""
    names = new.metrics.keys() & old.metrics.keys() - {"loss", SKILL} if config.retrain.metric == "loss" else set()
    for name in sorted(filter(has_direction, names)):
        if _is_better(old, new, name, _CLEARLY):
            return (
                f"But an edit may have changed what the loss means, and its {name} is {figure(new.metrics[name])} "
                f"against the champion's {figure(old.metrics[name])}. To take it anyway, pass --ignore-champion."
            )
    return None


def _paired(base: Scores, ours: Scores, theirs: Scores) -> Paired | None:
    """Compare the challenger's losses with the champion's. `base` has those of untrained weights."""
    if ours.rows < FEWEST_COMPARED_ROWS:
        return None
    difference = Difference.of(ours.rows, ours.folds(FOLDS), theirs.folds(FOLDS), LEAST_LOSS_SCALE * abs(base.loss))
    return Paired(difference, _evaluation(ours, base), _evaluation(theirs, base))


def _is_better(one: TaskEvaluation, other: TaskEvaluation, metric: str, share: float = SAME_LOSS) -> bool:
    if metric not in other.metrics:
        return True
    lead = one.metrics[metric] - other.metrics[metric]
    return (-lead if is_lower_better(metric) else lead) > share * abs(other.metrics[metric])


def _stored_scores(stored: Scores, base: Scores) -> TaskEvaluation:
    metrics = stored.metrics() | {SKILL: _skill(stored.loss, base)}
    return TaskEvaluation(rows=base.rows, metrics=metrics, evidence=0.0)


def _evaluation(tally: Scores, base: Scores) -> TaskEvaluation:
    if not math.isfinite(tally.loss + base.loss):
        raise InputError("The loss on the dev items is not finite, or they have no target. Check the dev files.")
    metrics = tally.metrics() | {SKILL: _skill(tally.loss, base)}
    return TaskEvaluation(rows=tally.rows, metrics=metrics, evidence=tally.lead_over(base))


def _skill(loss: float, base: Scores) -> float:
    return (base.loss - loss) / (abs(base.loss) or 1)
