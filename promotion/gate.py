"""Whether a challenger may replace the champion, from how both did on the same rows."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from shardfit.configs.metric_names import SKILL, is_lower_better
from shardfit.configs.schema import Config
from shardfit.core.errors import InputError, listed
from shardfit.core.figures import figure
from shardfit.learning.metrics.evaluation import TaskEvaluation
from shardfit.learning.networks.task_schema import TaskSchema

ByTask = Mapping[str, TaskEvaluation]

# In standard errors. More is asked where the champion fails too, which is how ruined labels look.
_CLEAR_EVIDENCE, _EVIDENCE_UNDER_SUSPICION = 3.0, 4.0
# The same weights must tie, though their sums were taken in another order.
_ROUNDING = 1e-9
_LEAKING_SKILL, _LEAKING_ERROR = 0.97, 0.15
_IF_MEANT = "If the change is meant, retrain once with --accept-data."


@dataclass(frozen=True)
class Ruling:
    passes: bool
    reason: str


@dataclass(frozen=True)
class ReferenceScores:
    """How both models do on the champion's reference rows. `level` is the size of a numeric target."""

    challenger: TaskEvaluation
    champion: TaskEvaluation
    level: float
    # Whether the challenger's data has most of the champion's rows.
    has_its_rows: bool


@dataclass
class Comparison:
    """All that the gate decides on. `own` is the challenger on all its dev rows.

    `challenger` and `champion` are on the same rows. The latter has only the tasks on which the two can be compared.
    """

    own: dict[str, TaskEvaluation]
    challenger: dict[str, TaskEvaluation]
    champion: dict[str, TaskEvaluation] = field(default_factory=dict)
    on_reference_rows: dict[str, ReferenceScores] = field(default_factory=dict)
    # By task, the challenger's inputs that the champion lacks.
    further_columns: dict[str, list[str]] = field(default_factory=dict)
    # A reason to reject the challenger whatever its scores.
    objection: str | None = None
    # Sentences for the decision's reason: in any case, and after a rejection. The `notes` are for the terminal.
    remarks: list[str] = field(default_factory=list)
    remarks_on_a_rejection: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def decide(comparison: Comparison, allowed: ByTask, config: Config, baseline: str, *, is_accepted: bool) -> Ruling:
    """Rule on a challenger. `allowed` is its scores less their optimism, and `baseline` what has a skill of 0."""
    ruling = rule_on(
        comparison.challenger, comparison.champion, config, baseline, on_all_rows=comparison.own, allowed=allowed
    )
    if ruling.passes and comparison.objection:
        ruling = Ruling(False, f"{ruling.reason} {comparison.objection}")
    if ruling.passes and not is_accepted:
        leak = joint_leak(comparison.challenger, comparison.champion, comparison.further_columns, config)
        ruling = leak or collapse(comparison.on_reference_rows, config) or ruling
    remarks = comparison.remarks if ruling.passes else comparison.remarks + comparison.remarks_on_a_rejection
    return Ruling(ruling.passes, " ".join([ruling.reason, *remarks]))


def check_gate(config: Config, schemas: Mapping[str, TaskSchema]) -> None:
    """Refuse a metric that the tasks will not give, before training is spent on them."""
    if not schemas:
        # A module's metrics are checked when it is tried.
        return
    offered = [f"{task}.{name}" for task, schema in schemas.items() for name in (*schema.target.metric_names, SKILL)]
    gate = config.retrain
    wanted = {f"floors.{task}.{name}": f"{task}.{name}" for task, floors in gate.floors.items() for name in floors}
    for key, name in (wanted | ({"metric": gate.metric} if gate.metric else {})).items():
        if not any(name in (each, each.rpartition(".")[2]) for each in offered):
            raise InputError(
                f"retrain.{key} asks for {name!r}, but the tasks give {listed(offered)}. Use one of those."
            )


def rule_on(
    challenger: ByTask,
    champion: ByTask,
    config: Config,
    baseline: str,
    *,
    on_all_rows: ByTask | None = None,
    allowed: ByTask | None = None,
) -> Ruling:
    """`champion` has the tasks on which both were scored, and is empty if there is none.

    The challenger may have more dev rows than those, which `on_all_rows` covers. `allowed` is `challenger` less its
    optimism.
    """
    for objection in _objections(on_all_rows or challenger, champion, config, baseline):
        return Ruling(False, objection)
    if not champion:
        return Ruling(True, f"It is clearly better than {baseline}, and was compared with no champion.")
    chosen, _, metric = (config.retrain.metric or SKILL).rpartition(".")
    tasks = [task for task in champion if chosen in ("", task) and _both_have(metric, challenger[task], champion[task])]
    if not tasks:
        # As when the champion has two classes and the challenger three, which leaves no AUC or loss to compare.
        metric, tasks = SKILL, list(champion)
    weights = [config.tasks[task].weight for task in tasks]
    models = (challenger, allowed or challenger, champion)
    new, fair, old = (fmean([model[task].metrics[metric] for task in tasks], weights) for model in models)
    margin = config.retrain.margin
    passes = _lead(metric, fair, old) >= margin - _ROUNDING * max(abs(old), 1)
    name = metric if len(challenger) == 1 else f"{metric} on {listed(tasks)}"
    reason = f"On the held-out rows its {name} is {figure(new)}, and the champion's {figure(old)}."
    if figure(fair) != figure(new):
        reason += f" Corrected for picking its best epoch on those rows, its own is {figure(fair)}."
    return Ruling(passes, reason + (f" A lead of {margin:g} is asked for." if margin else ""))


def collapse(on_reference_rows: Mapping[str, ReferenceScores], config: Config) -> Ruling | None:
    """A correlation forgives a model that has followed a target's level, as through a season."""
    gate = config.retrain
    if not gate.min_kept_fit:
        return None
    for task, scores in on_reference_rows.items():
        new, old = scores.challenger, scores.champion
        noise = 2 * (1 - new.correlation**2) / math.sqrt(new.effective_rows)
        has_lost_its_fit = new.correlation + noise < math.sqrt(gate.min_kept_fit) * old.correlation
        is_far_off = 1 - new.metrics[SKILL] > gate.max_seasonal_change**2 * max(1 - old.metrics[SKILL], 0.1)
        # Where it has the champion's rows to learn from, only a level that has moved a little excuses it.
        has_lost_its_skill = new.metrics[SKILL] < min(gate.min_kept_fit * old.metrics[SKILL], old.metrics[SKILL] - 0.3)
        is_worse = scores.has_its_rows and has_lost_its_skill and new.metrics.get("rmse", 0) > scores.level / 4 > 0
        if old.evidence >= _CLEAR_EVIDENCE and (has_lost_its_fit or is_far_off or is_worse):
            return Ruling(
                False,
                f"On {task!r} it collapses on the champion's reference rows: its skill there is "
                f"{new.metrics[SKILL]:.3g}, and the champion's {old.metrics[SKILL]:.3g}. Check the new data. "
                + _IF_MEANT,
            )
    return None


def joint_leak(
    challenger: ByTask, champion: ByTask, columns: Mapping[str, Sequence[str]], config: Config
) -> Ruling | None:
    """A new column may give the target away only beside an old one, as a price per carat does. Training shows it."""
    for task in (task for task in champion if columns.get(task)):
        new, old = (model[task].metrics[SKILL] for model in (challenger, champion))
        if new > max(_LEAKING_SKILL, config.retrain.max_column_skill) and 1 - new < _LEAKING_ERROR * (1 - old):
            return Ruling(
                False,
                f"On {task!r} the new column {listed(columns[task], 5)} all but gives away the target: its skill is "
                f"{new:.4g}, and the champion's {old:.4g}. If it is filled in only once the target is known, list it "
                f"under the task's ignore. {_IF_MEANT}",
            )
    return None


def _objections(challenger: ByTask, champion: ByTask, config: Config, baseline: str) -> Iterator[str]:
    gate = config.retrain
    for task, found in challenger.items():
        champion_fails = task in champion and champion[task].metrics[SKILL] < gate.min_skill
        needed = _EVIDENCE_UNDER_SUSPICION if champion_fails else _CLEAR_EVIDENCE
        skill, rows = found.metrics[SKILL], f"{found.rows:,} held-out labels"
        if found.weighted_rows:
            rows += f", whose weights make them count as {found.weighted_rows:,.0f}"
        doubt = f"On {task!r} it is not clearly better than {baseline}: its skill is {skill:.3g}"
        if skill <= gate.min_skill:
            advice = " The champion fails on them too, so check the new labels." if champion_fails else ""
            yield f"{doubt} on {rows}, and retrain.min_skill is {gate.min_skill:g}.{advice}"
        if found.evidence < needed:
            evidence = f"{found.evidence:.1f} standard errors, of {needed:g} needed"
            advice = "Check the new labels." if champion_fails else "More held-out rows would settle it."
            yield f"{doubt}, which could be luck on {rows} ({evidence}). {advice}"
        if found.shortfall:
            yield f"On {task!r} {found.shortfall}. Lower the goal in tasks.{task}.threshold."
        for metric, floor in gate.floors.get(task, {}).items():
            value = found.metrics.get(metric, math.nan)
            if not _lead(metric, value, floor) >= 0:
                shown = "undefined on the held-out rows" if math.isnan(value) else f"{value:.4g}"
                yield f"On {task!r} its {metric} is {shown}, and retrain.floors asks for {floor:g} or better."


def _both_have(metric: str, *findings: TaskEvaluation) -> bool:
    return all(metric in found.metrics for found in findings)


def _lead(metric: str, value: float, other: float) -> float:
    return other - value if is_lower_better(metric) else value - other
