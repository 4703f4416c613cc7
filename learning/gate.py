"""Whether a challenger may replace the champion, from how both did on the same rows."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import fmean

from shardfit.configs.errors import InputError, listed
from shardfit.configs.schema import LOWER_IS_BETTER, SKILL, Config
from shardfit.learning.findings import TaskFindings
from shardfit.learning.task_schema import TaskSchema

ByTask = Mapping[str, TaskFindings]

# In standard errors. More is asked where the champion fails too, which is how ruined labels look.
_CLEAR_EVIDENCE, _EVIDENCE_UNDER_SUSPICION = 3.0, 4.0
# The same weights must tie, though their sums were taken in another order.
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Ruling:
    passes: bool
    reason: str


def check_gate(config: Config, schemas: Mapping[str, TaskSchema]) -> None:
    """Refuse a metric that the tasks will not give, before training is spent on them."""
    offered = [f"{task}.{name}" for task, schema in schemas.items() for name in (*schema.target.metric_names, SKILL)]
    gate = config.retrain
    wanted = {f"floors.{task}.{name}": f"{task}.{name}" for task, floors in gate.floors.items() for name in floors}
    for key, name in (wanted | ({"metric": gate.metric} if gate.metric else {})).items():
        if not any(name in (each, each.rpartition(".")[2]) for each in offered):
            raise InputError(
                f"retrain.{key} asks for {name!r}, but the tasks give {listed(offered)}. Use one of those."
            )


def rule_on(challenger: ByTask, champion: ByTask, config: Config) -> Ruling:
    """`champion` has the tasks that both models have, and is empty if there is none."""
    for objection in _objections(challenger, champion, config):
        return Ruling(False, objection)
    if not champion:
        return Ruling(True, "It is clearly better than a constant prediction, and was compared with no champion.")
    chosen, _, metric = (config.retrain.metric or SKILL).rpartition(".")
    tasks = [task for task in champion if chosen in ("", task) and _both_have(metric, challenger[task], champion[task])]
    if not tasks:
        # As when the champion has two classes and the challenger three, which leaves no AUC or loss to compare.
        metric, tasks = SKILL, list(champion)
    weights = [config.tasks[task].weight for task in tasks]
    new, old = (fmean([model[task].metrics[metric] for task in tasks], weights) for model in (challenger, champion))
    margin = config.retrain.margin
    passes = _lead(metric, new, old) >= margin - _ROUNDING * max(abs(old), 1)
    name = metric if len(challenger) == 1 else f"{metric} on {listed(tasks)}"
    demand = f" A lead of {margin:g} is asked for." if margin else ""
    return Ruling(passes, f"On the same held-out rows its {name} is {new:.4g}, and the champion's {old:.4g}.{demand}")


def _objections(challenger: ByTask, champion: ByTask, config: Config) -> Iterator[str]:
    gate = config.retrain
    for task, found in challenger.items():
        champion_fails = task in champion and champion[task].metrics[SKILL] < gate.min_skill
        needed = _EVIDENCE_UNDER_SUSPICION if champion_fails else _CLEAR_EVIDENCE
        skill, rows = found.metrics[SKILL], f"{found.rows:,} held-out labels"
        doubt = f"On {task!r} it is not clearly better than a constant prediction: its skill is {skill:.3g}"
        if skill <= gate.min_skill:
            advice = " The champion fails on them too, so check the new labels." if champion_fails else ""
            yield f"{doubt} on {rows}, and retrain.min_skill is {gate.min_skill:g}.{advice}"
        if found.evidence < needed:
            evidence = f"{found.evidence:.1f} standard errors, of {needed:g} needed"
            advice = "Check the new labels." if champion_fails else "More held-out rows would settle it."
            yield f"{doubt}, which could be luck on {rows} ({evidence}). {advice}"
        for metric, floor in gate.floors.get(task, {}).items():
            value = found.metrics.get(metric, math.nan)
            if not _lead(metric, value, floor) >= 0:
                shown = "undefined on the held-out rows" if math.isnan(value) else f"{value:.4g}"
                yield f"On {task!r} its {metric} is {shown}, and retrain.floors asks for {floor:g} or better."


def _both_have(metric: str, *findings: TaskFindings) -> bool:
    return all(metric in found.metrics for found in findings)


def _lead(metric: str, value: float, other: float) -> float:
    return other - value if metric in LOWER_IS_BETTER else value - other
