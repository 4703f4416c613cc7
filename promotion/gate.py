"""Whether a challenger may replace the champion, from how both did on the same rows."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from statistics import NormalDist, fmean
from typing import Literal

import numpy as np

from shardfit.configs.metric_names import SKILL, is_lower_better, split_metric
from shardfit.configs.schema import Config
from shardfit.core.errors import InputError, listed
from shardfit.core.figures import figure
from shardfit.learning.metrics.differences import Difference
from shardfit.learning.metrics.evaluation import TaskEvaluation
from shardfit.learning.networks.task_schema import TaskSchema
from shardfit.promotion.limits import (
    CLEAR_ERRORS,
    CLEAR_EVIDENCE,
    CLEAR_LOSS,
    FEWEST_PROMOTIONS,
    MOST_SHOWN,
    REWRITTEN_SHARE,
    ROUNDING,
    SUSPECT_ERRORS,
    SUSPECT_LOSS,
)

ByTask = Mapping[str, TaskEvaluation]
Outcome = Literal["promoted", "rejected", "held", "stopped"]

_REFUTED = "The rows that came next follow the old ones, so what looked like drift on an earlier night was a fault."


class Drift(Enum):
    """What is known of a challenger that has lost on the old rows and won on the new ones.

    On the first night, a faulty export that a model can learn looks just like drift. The rows that come next tell.
    """

    UNCONFIRMED = auto()
    CONFIRMED = auto()
    REFUTED = auto()


class UnknownRows(Enum):
    """What the challenger made of the new rows, if some have labels or ids that the champion cannot take."""

    LEARNT = auto()
    UNLEARNT = auto()
    # It would predict their labels about as well if those were shuffled.
    RANDOM = auto()


@dataclass(frozen=True)
class Ruling:
    """`losses` has, by task, how far the challenger is behind the best of its line on the reference rows."""

    outcome: Outcome
    reason: str
    losses: Mapping[str, float] = field(default_factory=dict)
    drift: Drift | None = None


@dataclass(frozen=True)
class Paired:
    """Both models on the same rows."""

    difference: Difference
    challenger: TaskEvaluation
    champion: TaskEvaluation


@dataclass
class TaskEvidence:
    """What one task's rows say about the two models. A pair is None if it has too few rows."""

    # The share of the champion's rows that changed, repeat, or vanished other than by age, and what happened to them.
    rewritten: float
    history: str
    is_replaced: bool = False
    # On rows that the champion held out, as they were then.
    old: Paired | None = None
    # Further labels or ids cost something on the old ones. So this adds the rows that only the challenger can take,
    # if it has learnt them, with the champion counted as untrained.
    old_and_unknown: Paired | None = None
    unknown: UnknownRows = UnknownRows.LEARNT
    # On new dev rows, before any refit, and on new reference rows, after it.
    new: Paired | None = None
    new_after_refit: Paired | None = None
    # The same two, as far as there are rows that came after a night that was held for drift.
    later: Sequence[Paired] = ()
    # The challenger without the inputs that the champion lacks, against itself with them.
    further_columns: Sequence[str] = ()
    without_them: Difference | None = None

    @property
    def on_new_rows(self) -> list[Paired]:
        return [each for each in (self.new, self.new_after_refit) if each]

    @property
    def is_rewritten(self) -> bool:
        return self.rewritten >= REWRITTEN_SHARE


@dataclass
class Comparison:
    """All that the gate knows of the two models. `own` is the challenger on all its dev rows.

    `challenger` and `champion` are on the dev rows that neither has seen. The latter has only the tasks on which the
    two can be compared.
    """

    own: dict[str, TaskEvaluation]
    challenger: dict[str, TaskEvaluation]
    champion: dict[str, TaskEvaluation] = field(default_factory=dict)
    # The model that would serve, on its own reference rows.
    on_own_reference: dict[str, TaskEvaluation] = field(default_factory=dict)
    evidence: dict[str, TaskEvidence] = field(default_factory=dict)
    # A reason to reject the challenger whatever its scores.
    objection: str | None = None
    # Sentences for the decision's reason: in any case, and after a rejection. The `notes` are for the terminal.
    remarks: list[str] = field(default_factory=list)
    remarks_on_a_rejection: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Circumstances:
    """What else the gate knows of a night. `allowed` has the challenger's dev scores less their optimism."""

    # What has a skill of 0.
    baseline: str
    allowed: ByTask
    has_same_data: bool = False
    has_same_settings: bool = True
    # Whether new labels or ids have made it another model, and no challenger has lost to the champion yet.
    has_grown: bool = False
    is_accepted: bool = False
    # Whether a file has stopped an earlier night.
    is_suspect: bool = False
    # Whether rows are still there that looked like drift, and were then refuted.
    has_refuted_rows: bool = False
    # By task: whether the champion's predictions fail on the new rows, how far it is behind the best of its line, and
    # the loss that was accepted on an earlier night.
    fails_on_new_rows: Collection[str] = ()
    losses: Mapping[str, float] = field(default_factory=dict)
    accepted_losses: Mapping[str, float] = field(default_factory=dict)
    # By task: how the error on old rows changed with each earlier promotion.
    earlier_changes: Mapping[str, Sequence[float]] = field(default_factory=dict)
    # The tasks on whose new rows the champion does as well as it promised, unless too many challengers have lost to it.
    has_usual_new_rows: Collection[str] = ()

    def luck(self, task: str) -> float:
        """The standard deviation of such changes, which is what training anew does to this model's error."""
        changes = np.array(self.earlier_changes.get(task, ()))
        if len(changes) < FEWEST_PROMOTIONS:
            return 0.0
        # A night of real drift or of far more data must not widen it.
        return float(np.median(np.abs(changes - np.median(changes)))) / NormalDist().inv_cdf(0.75)


def decide(comparison: Comparison, night: Circumstances, config: Config) -> Ruling:
    """Promote the challenger unless it is clearly worse, or has to wait for approval."""
    scores = " ".join(
        _described(task, each, len(comparison.own) > 1) for task, each in comparison.evidence.items()
    ).strip()
    losses = {task: _loss_so_far(each, night.losses.get(task, 0.0)) for task, each in comparison.evidence.items()}
    leaning = [] if night.is_accepted else list(_leaning(comparison))
    drifts: dict[str, Drift] = {}
    if not (night.is_accepted or night.has_same_data or leaning):
        for task, evidence in comparison.evidence.items():
            if failure := _unlearnable(task, comparison, night, config):
                return _against_the_data(task, failure, evidence, night, losses)
            if (harm := _loss_on_old_rows(task, evidence, night, config)) is None:
                continue
            if _is_paid_for(task, evidence, night, config):
                continue
            drift = _drift(evidence, night)
            if drift is None:
                return _against_the_data(task, harm, evidence, night, losses)
            if drift is Drift.REFUTED:
                return Ruling("stopped", f"{harm} {_REFUTED}", losses, drift)
            drifts[task] = drift
    objection = next(_objections(comparison, night, config), None)
    reason = scores or f"It is clearly better than {night.baseline}, and was compared with no champion."
    if not objection and _has_to_lead(comparison, night, config):
        leads, reason = _on_dev_rows(comparison, night, config)
        reason = f"{reason} {scores}".strip()
        if not leads or comparison.objection:
            objection = f"{reason} {comparison.objection or ''}".strip()
    elif not (objection or night.is_accepted or leaning):
        objection = next(_clear_losses(comparison, night, losses, scores), None)
    if objection:
        return Ruling(
            "rejected", " ".join([objection, *comparison.remarks, *comparison.remarks_on_a_rejection]), losses
        )
    reason = " ".join([reason, *comparison.remarks])
    if leaning:
        return Ruling("held", " ".join([*leaning, reason]))
    if awaited := [task for task, drift in drifts.items() if drift is Drift.UNCONFIRMED]:
        sentences = [_contradiction(task, comparison.evidence[task]) for task in awaited]
        return Ruling("held", " ".join([*sentences, *comparison.remarks]), drift=Drift.UNCONFIRMED)
    for task in drifts:
        later = _win(comparison.evidence[task].later, SUSPECT_ERRORS)
        assert later is not None
        reason += f" On {task!r} the {later.rows:,} newest rows confirm a drift, with {later}."
    outcome: Outcome = "held" if config.retrain.approval == "manual" else "promoted"
    return Ruling(outcome, reason, {} if night.is_accepted else losses, Drift.CONFIRMED if drifts else None)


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


def _against_the_data(
    task: str, harm: str, evidence: TaskEvidence, night: Circumstances, losses: Mapping[str, float]
) -> Ruling:
    """Stop the night, or only reject the challenger if new settings, growth or bad luck may as well be the cause."""
    has_sound_rows = (night.has_grown or task in night.has_usual_new_rows) and evidence.unknown is UnknownRows.LEARNT
    may_be_training = not night.has_same_settings or has_sound_rows
    if may_be_training and not evidence.is_rewritten:
        return Ruling("rejected", harm, losses)
    return Ruling("stopped", harm, losses)


def _unlearnable(task: str, comparison: Comparison, night: Circumstances, config: Config) -> str | None:
    """Say that neither model can predict the new rows, if that is so."""
    evidence = comparison.evidence[task]
    follows_them = not evidence.on_new_rows or any(map(_follows_the_labels, evidence.on_new_rows))
    both_fail = task in night.fails_on_new_rows and not (follows_them and _has_skill(comparison, task, config))
    # The old rows cannot show that a file with new labels is harmless.
    is_still_unlearnt = night.is_suspect and evidence.unknown is UnknownRows.UNLEARNT
    if not (both_fail or is_still_unlearnt or evidence.unknown is UnknownRows.RANDOM):
        return None
    found = f"On {task!r} the new rows' labels no longer follow their inputs: neither model can predict them."
    return f"{evidence.history} {found}".strip()


def _is_paid_for(task: str, evidence: TaskEvidence, night: Circumstances, config: Config) -> bool:
    """Whether the rows that only the challenger can take make up for its loss on the old ones."""
    if evidence.old_and_unknown is None or night.is_suspect:
        return False
    return _loss_on_old_rows(task, replace(evidence, old=evidence.old_and_unknown), night, config) is None


def _drift(evidence: TaskEvidence, night: Circumstances) -> Drift | None:
    """Whether drift explains a loss on the old rows. It is None if nothing speaks for drift."""
    if evidence.is_rewritten or evidence.is_replaced or night.is_suspect:
        return None
    if night.has_refuted_rows:
        return Drift.REFUTED
    if _win(evidence.later, SUSPECT_ERRORS):
        return Drift.CONFIRMED
    if evidence.later and all(each.difference.is_loss(0, SUSPECT_ERRORS) for each in evidence.later):
        return Drift.REFUTED
    if _win(evidence.on_new_rows, CLEAR_ERRORS):
        return Drift.UNCONFIRMED
    return None


def _win(pairs: Sequence[Paired], errors: float) -> Difference | None:
    """The first of these on whose rows the challenger has learnt the labels, and leads by so many standard errors."""
    wins = (each.difference for each in pairs if _follows_the_labels(each) and each.difference.is_gain(errors))
    return next(wins, None)


def _contradiction(task: str, evidence: TaskEvidence) -> str:
    gain = _win(evidence.on_new_rows, CLEAR_ERRORS)
    assert evidence.old and gain
    loss = evidence.old.difference
    return (
        f"On {task!r} its error is {loss} against the champion's on {loss.rows:,} old rows, but {gain} on "
        f"{gain.rows:,} new ones. The next rows will tell whether that is drift or a faulty export."
    )


def _follows_the_labels(pair: Paired) -> bool:
    return pair.challenger.evidence >= CLEAR_EVIDENCE


def _loss_on_old_rows(task: str, evidence: TaskEvidence, night: Circumstances, config: Config) -> str | None:
    """Say how much the challenger loses on the old rows, if that is more than tonight allows."""
    if (old := evidence.old) is None:
        return None
    margin = config.retrain.margin
    if margin and margin < 0 and _lead_on(config, old.challenger, old.champion) >= margin:
        return None
    share = max(CLEAR_LOSS, CLEAR_EVIDENCE * night.luck(task))
    errors = CLEAR_ERRORS
    if evidence.is_rewritten or night.is_suspect:
        share = max(SUSPECT_LOSS, SUSPECT_ERRORS * night.luck(task))
        errors = SUSPECT_ERRORS
    if night.is_suspect:
        # A file that has stopped a night must show that it is harmless. A vague figure does not.
        errors = 0.0
    if not old.difference.shifted(-night.accepted_losses.get(task, 0.0)).is_loss(share, errors):
        return None
    found = (
        f"On {task!r} the challenger's error is {old.difference} against the champion's, on {old.difference.rows:,} "
        "rows that the champion held out, as they were then."
    )
    return f"{evidence.history} {found}".strip()


def _leaning(comparison: Comparison) -> Iterator[str]:
    for task, evidence in comparison.evidence.items():
        if evidence.without_them and evidence.without_them.is_loss(CLEAR_LOSS, CLEAR_ERRORS):
            yield (
                f"On {task!r} it leans on the new column {listed(evidence.further_columns, MOST_SHOWN)}: without "
                f"that, its error is {evidence.without_them}. If the column is filled in only once the target is "
                "known, list it under the task's ignore. If not, make sure that callers send it."
            )


def _has_to_lead(comparison: Comparison, night: Circumstances, config: Config) -> bool:
    """Whether a challenger that is only as good as the champion, within the noise, is not enough."""
    if not comparison.champion:
        return False
    has_intervals = all(task in comparison.evidence and comparison.evidence[task].old for task in comparison.champion)
    return night.has_same_data or config.retrain.margin is not None or config.names_a_gate_metric or not has_intervals


def _on_dev_rows(comparison: Comparison, night: Circumstances, config: Config) -> tuple[bool, str]:
    """Whether the challenger leads by the margin on the dev rows, and the figures."""
    challenger = comparison.challenger
    champion = comparison.champion
    chosen, metric = split_metric(config.retrain.metric or SKILL, config.tasks)
    tasks = [task for task in champion if chosen in ("", task) and _both_have(metric, challenger[task], champion[task])]
    if not tasks:
        # As when the champion has two classes and the challenger three, which leaves no AUC or loss to compare.
        metric = SKILL
        tasks = list(champion)
    weights = [config.tasks[task].weight for task in tasks]
    models = (challenger, night.allowed, champion)
    new, fair, old = (fmean([model[task].metrics[metric] for task in tasks], weights) for model in models)
    margin = config.retrain.margin or 0.0
    name = metric if len(challenger) == 1 else f"{metric} on {listed(tasks)}"
    reason = f"On the held-out rows its {name} is {figure(new)}, and the champion's {figure(old)}."
    if figure(fair) != figure(new):
        reason += f" Corrected for picking its best epoch on those rows, its own is {figure(fair)}."
    if margin:
        reason += f" A lead of {margin:g} is asked for."
    return _lead(config, metric, fair, old) >= margin - ROUNDING * max(abs(old), 1), reason


def _clear_losses(
    comparison: Comparison, night: Circumstances, losses: Mapping[str, float], scores: str
) -> Iterator[str]:
    for task, evidence in comparison.evidence.items():
        old = evidence.old_and_unknown or evidence.old
        new = evidence.new
        share = max(CLEAR_LOSS, CLEAR_EVIDENCE * night.luck(task))
        if new and new.difference.is_loss(share, CLEAR_ERRORS) and not (old and old.difference.change < 0):
            yield f"On {task!r} it is clearly worse on the new rows. {scores}"
        if old and old.difference.change > 0 and losses[task] > max(share, CLEAR_ERRORS * old.difference.error):
            yield f"On {task!r} small losses have added up to {losses[task]:.1%} over several versions. {scores}"


def _loss_so_far(evidence: TaskEvidence, earlier: float) -> float:
    """Add tonight's loss on old rows to those of earlier nights. A gain on the new rows pays for them all."""
    on_new_rows = [*evidence.on_new_rows, *evidence.later]
    old = evidence.old_and_unknown or evidence.old
    if old is None or any(each.difference.is_gain(SUSPECT_ERRORS) for each in on_new_rows):
        return 0.0
    if old.difference.error > CLEAR_LOSS:
        # So vague a figure says nothing about a small loss.
        return earlier
    return max(earlier + old.difference.change, 0.0)


def _described(task: str, evidence: TaskEvidence, is_named: bool) -> str:
    pairs = {"old": evidence.old, "new": evidence.new}
    parts = [f"{pair.difference} on {pair.difference.rows:,} {age} rows" for age, pair in pairs.items() if pair]
    if not parts:
        return ""
    subject = f"its error on {task!r}" if is_named else "its error"
    return f"Against the champion's, {subject} is {', and '.join(parts)}."


def _objections(comparison: Comparison, night: Circumstances, config: Config) -> Iterator[str]:
    """The tests that need no champion."""
    gate = config.retrain
    for task, found in comparison.own.items():
        if not _has_skill(comparison, task, config):
            rows = f"{found.rows:,} held-out labels"
            if found.weighted_rows:
                rows += f", whose weights make them count as {found.weighted_rows:,.0f}"
            doubt = (
                f"On {task!r} it is not clearly better than {night.baseline}: its skill is {found.metrics[SKILL]:.3g}"
            )
            if found.metrics[SKILL] <= gate.min_skill:
                yield f"{doubt} on {rows}, and retrain.min_skill is {gate.min_skill:g}."
            evidence = f"{found.evidence:.1f} standard errors, of {CLEAR_EVIDENCE:g} needed"
            yield f"{doubt}, which could be luck on {rows} ({evidence}). More held-out rows would settle it."
        if found.shortfall:
            yield f"On {task!r} {found.shortfall}. Lower the goal in tasks.{task}.threshold."
        for metric, floor in gate.floors.get(task, {}).items():
            value = found.metrics.get(metric, math.nan)
            if not _lead(config, metric, value, floor) >= 0:
                shown = "undefined on the held-out rows" if math.isnan(value) else f"{value:.4g}"
                yield f"On {task!r} its {metric} is {shown}, and retrain.floors asks for {floor:g} or better."


def _has_skill(comparison: Comparison, task: str, config: Config) -> bool:
    # The newest rows may be hard for any model that has not been refitted on them.
    findings = filter(None, [comparison.own[task], comparison.on_own_reference.get(task)])
    return any(each.metrics[SKILL] > config.retrain.min_skill and each.evidence >= CLEAR_EVIDENCE for each in findings)


def _lead_on(config: Config, challenger: TaskEvaluation, champion: TaskEvaluation) -> float:
    metric = split_metric(config.retrain.metric or SKILL, config.tasks)[1]
    if not _both_have(metric, challenger, champion):
        metric = SKILL
    return _lead(config, metric, challenger.metrics[metric], champion.metrics[metric])


def _both_have(metric: str, *findings: TaskEvaluation) -> bool:
    return all(metric in found.metrics for found in findings)


def _lead(config: Config, metric: str, value: float, other: float) -> float:
    return other - value if is_lower_better(metric, config.training.directions) else value - other
