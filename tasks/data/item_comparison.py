"""The gate's scores for a task of type torch: challenger, champion and untrained weights on the same items."""

import math
from contextlib import suppress
from dataclasses import dataclass

import torch

from shardfit.configs.metric_names import SKILL, has_direction, is_lower_better
from shardfit.core.errors import InputError
from shardfit.core.figures import figure
from shardfit.learning.metrics.evaluation import TaskEvaluation
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.values import ValueTally
from shardfit.storage.items.data import Selection
from shardfit.tasks.data.item_champion import SAME_LOSS, ModuleChampion, NightJob, Scorer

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
    assert job.challenger is not None
    score, challenger, dev = Scorer(job, device), job.challenger.open().learner.to(device), job.data.selection("dev")
    base = score(score.untrained, dev)
    own = _evaluation(score(challenger, dev), base)
    if not job.champion:
        return Comparison(own)
    champion = ModuleChampion(job.champion, score)
    live = champion.learner if _is_usable(job, fair := champion.overlap.fair()) else None
    items, size = (fair, None) if live else (_earlier_dev(job, champion), champion.origin.batch_size)
    reason = "No dev item is new to the champion" if champion.learner else champion.obstacle
    if not items:
        remark = f"{reason}, so its stored dev scores count, which are of other items."
        old = _stored_scores(champion, base)
        return Comparison(own, (own, old), remark, objection=_objection(own, old, job))
    base = score(score.untrained, items, batch_size=size)
    new = _evaluation(score(challenger, items, batch_size=size), base)
    old = _evaluation(score(live, items), base) if live else _stored_scores(champion, base)
    remarks = [] if live else [f"{reason}, so its stored dev scores count, on the same items."]
    if live and champion.code_edits:
        remarks.append(f"The champion ran with {champion.code_edits[0]} as it is now, which repeats its dev loss.")
    # An edit may only have made the loss smaller. Weights that no longer fit keep their first score.
    objection = _objection(new, old, job) if champion.is_edited else None
    with suppress(InputError):
        again = champion.is_edited and _evaluation(score(champion.under_tonights_code(), items, batch_size=size), base)
        objection = None
        if again and _is_better(again, old, job.config.named_metrics()["retrain.metric"]):
            old = again
            remarks.append("Its weights score better under the new code and options, so that score counts instead.")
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


def _is_usable(job: NightJob, selection: Selection) -> bool:
    wanted = job.data.record.traits.folders
    return bool(selection) and (not wanted or {each.path.parent.name for each in selection.files} == set(wanted))


def _earlier_dev(job: NightJob, champion: ModuleChampion) -> Selection:
    """The champion's dev items, if all are still here and held out."""
    earlier = champion.overlap.earlier(fair=True)
    return earlier if _is_usable(job, earlier) and champion.overlap.is_whole(earlier) else Selection(())


def _collapse(champion: ModuleChampion, challenger: ModuleLearner, score: Scorer) -> str | None:
    least, promised = score.job.config.retrain.min_kept_fit, champion.dev["loss"]
    if champion.is_edited or not (least and (earlier := _earlier_dev(score.job, champion))):
        return None
    size = champion.origin.batch_size
    base, found = (score(each, earlier, batch_size=size).loss for each in (score.untrained, challenger))
    if base - found >= least * (base - promised):
        return None
    return f"its loss there is {found:.4g}, the champion's {promised:.4g}, and that of untrained weights {base:.4g}"


def _is_better(one: TaskEvaluation, other: TaskEvaluation, metric: str, share: float = SAME_LOSS) -> bool:
    if metric not in other.metrics:
        return True
    lead = one.metrics[metric] - other.metrics[metric]
    return (-lead if is_lower_better(metric) else lead) > share * abs(other.metrics[metric])


def _stored_scores(champion: ModuleChampion, base: ValueTally) -> TaskEvaluation:
    metrics = champion.dev | {SKILL: _skill(champion.dev["loss"], base)}
    return TaskEvaluation(rows=base.rows, metrics=metrics, evidence=0.0)


def _evaluation(tally: ValueTally, base: ValueTally) -> TaskEvaluation:
    if not math.isfinite(tally.loss + base.loss):
        raise InputError("The loss on the dev items is not finite, or they have no target. Check the dev files.")
    metrics = tally.metrics() | {SKILL: _skill(tally.loss, base)}
    return TaskEvaluation(rows=tally.rows, metrics=metrics, evidence=tally.lead_over(base))


def _skill(loss: float, base: ValueTally) -> float:
    return (base.loss - loss) / (abs(base.loss) or 1)
