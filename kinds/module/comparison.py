"""The gate's scores for a task of type torch: challenger, champion and untrained weights on the same items."""

import math
from contextlib import suppress
from dataclasses import dataclass

import torch

from shardfit.configs.metric_names import SKILL, has_direction, is_lower_better
from shardfit.core.errors import InputError
from shardfit.core.figures import figure
from shardfit.kinds.module.champion import SAME_LOSS, ModuleChampion, NightJob, Scorer
from shardfit.learning.metrics.evaluation import TaskEvaluation
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.scores import Scores
from shardfit.storage.models.dev_values import write_dev_values

_CLEARLY = 0.02


@dataclass(frozen=True)
class Comparison:
    """`own` is the challenger on all dev items, and `pair` has it and the champion on the same ones."""

    own: TaskEvaluation
    pair: tuple[TaskEvaluation, TaskEvaluation] | None = None
    remark: str = ""
    collapse: str | None = None
    objection: str | None = None


def compare_modules(job: NightJob, device: torch.device) -> Comparison:
    """It also leaves the challenger's dev values in its folder."""
    assert job.challenger is not None
    score, challenger, dev = Scorer(job, device), job.challenger.open().learner.to(device), job.data.selection("dev")
    base, found = score(score.untrained, dev), score(challenger, dev)
    own, items = _evaluation(found, base), dev.items(challenger, score.copies)
    keys = items.at(range(min(len(items), len(found.batches) * job.data.batch_size))).keys()
    write_dev_values(job.challenger.folder, keys, found.batches)
    return _against(ModuleChampion(job.champion, score), challenger, score, own) if job.champion else Comparison(own)


def _against(champion: ModuleChampion, challenger: ModuleLearner, score: Scorer, own: TaskEvaluation) -> Comparison:
    job, metric, remarks = score.job, score.job.config.named_metrics()["retrain.metric"], []
    reason = "No dev item is new to the champion" if champion.learner else champion.obstacle
    if champion.learner and job.data.can_score(items := champion.overlap.fair()):
        theirs, size = score(champion.learner, items), None
        if champion.code_edits:
            remarks.append(f"The champion ran with {champion.code_edits[0]} as it is now, which repeats its dev loss.")
    elif recalled := champion.recall(challenger, fair=True):
        (items, theirs), size = recalled, champion.origin.batch_size
        remarks.append(f"{reason}, so its stored dev scores count, on the same items.")
    else:
        old = _stored_scores(champion.means, score(score.untrained, job.data.selection("dev")))
        remark = f"{reason}, so its stored dev scores count, which are of other items."
        return Comparison(own, (own, old), remark, objection=_objection(own, old, job))
    base, ours = (score(each, items, batch_size=size) for each in (score.untrained, challenger))
    new, old = _evaluation(ours, base), _stored_scores(theirs, base) if size else _evaluation(theirs, base)
    # An edit may only have made the loss smaller. Weights that no longer fit keep their first score.
    objection = _objection(new, old, job) if champion.is_edited else None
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
    return Comparison(own, (new, old), " ".join(remarks), _collapse(champion, challenger, score), objection)


def _objection(new: TaskEvaluation, old: TaskEvaluation, job: NightJob) -> str | None:
    """The two losses may be different functions, so the other metrics must agree with them."""
    names = new.metrics.keys() & old.metrics.keys() - {"loss", SKILL} if job.config.retrain.metric == "loss" else set()
    for name in sorted(filter(has_direction, names)):
        if _is_better(old, new, name, _CLEARLY):
            return (
                f"But an edit may have changed what the loss means, and its {name} is {figure(new.metrics[name])} "
                f"against the champion's {figure(old.metrics[name])}. To take it anyway, pass --ignore-champion."
            )
    return None


def _collapse(champion: ModuleChampion, challenger: ModuleLearner, score: Scorer) -> str | None:
    least = score.job.config.retrain.min_kept_fit
    if champion.is_edited or not (least and (recalled := champion.recall(challenger, fair=True))):
        return None
    earlier, promised, size = recalled[0], recalled[1].loss, champion.origin.batch_size
    base, found = (score(each, earlier, batch_size=size).loss for each in (score.untrained, challenger))
    if base - found >= least * (base - promised):
        return None
    return f"its loss there is {found:.4g}, the champion's {promised:.4g}, and that of untrained weights {base:.4g}"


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
