"""Whether a challenger may replace the champion, from how both did on the same rows."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Literal

from shardfit.configs.metric_names import SKILL, is_lower_better, split_metric
from shardfit.configs.schema import Config
from shardfit.core.errors import InputError, listed
from shardfit.core.figures import figure
from shardfit.learning.metrics.evaluation import TaskEvaluation
from shardfit.learning.networks.task_schema import TaskSchema
from shardfit.promotion.drift import (
    REFUTATION,
    Drift,
    awaiting_sentence,
    confirming_sentence,
    find_drift,
    loss_at_new_dates,
)
from shardfit.promotion.evidence import Circumstances, Comparison, Paired, TaskEvidence, UnknownRows
from shardfit.promotion.limits import (
    CLEAR_ERRORS,
    CLEAR_EVIDENCE,
    CLEAR_LOSS,
    MOST_SHOWN,
    SUSPECT_ERRORS,
    SUSPECT_LOSS,
)

Outcome = Literal["promoted", "rejected", "held", "stopped"]

_UNMEASURED_HARM = (
    "The module was edited too, and its loss cannot be compared with the champion's, so nothing shows that this is "
    "harmless. Retrain once without the edit first."
)
_SETTINGS_OR_DATA = "The data changed, and so did the settings or the code. To tell which is the cause, undo the edit."


@dataclass(frozen=True)
class Ruling:
    """The gate's outcome, with its reason.

    `losses` has, by task, how far the challenger is behind the best of its line on the reference rows.
    `may_be_luck` marks a stop or a rejection whose only evidence is how this one training came out.
    """

    outcome: Outcome
    reason: str
    losses: Mapping[str, float] = field(default_factory=dict)
    drift: Drift | None = None
    may_be_luck: bool = False

    @property
    def passes(self) -> bool:
        """Whether the challenger is promoted, or only has to wait."""
        return self.outcome in ("promoted", "held")


def decide(comparison: Comparison, night: Circumstances, config: Config) -> Ruling:
    """Promote the challenger unless it is clearly worse, or has to wait for approval.

    The first question is whether tonight's data did harm, and the second whether the challenger is good enough.
    """
    scores = " ".join(sentence for task in comparison.evidence for sentence in _described(task, comparison))
    losses = {task: _loss_so_far(each, night.losses.get(task, 0.0)) for task, each in comparison.evidence.items()}
    demands = [] if night.is_accepted else list(_demands_on_callers(comparison))
    awaited = []
    confirmed = []
    if not (night.is_accepted or night.has_same_data or demands):
        for task, evidence in comparison.evidence.items():
            if failure := _unlearnable(task, comparison, night, config):
                return _against_the_data(task, failure, evidence, night, losses)
            if evidence.placeholder:
                return Ruling("stopped", f"On {task!r} {evidence.placeholder}", losses)
            if (harm := _harm(task, evidence, night, config)) is None:
                continue
            drift = find_drift(task, evidence, night)
            if drift is None:
                return _on_a_loss(task, harm, comparison, night, losses)
            if drift is Drift.REFUTED:
                return Ruling("stopped", f"{harm} {REFUTATION}", losses, drift)
            if drift is Drift.UNCONFIRMED:
                awaited.append(awaiting_sentence(harm, evidence))
            else:
                confirmed.append(confirming_sentence(task, evidence))
    objection = next(_objections(comparison, night, config), None)
    reason = scores or f"It is clearly better than {night.baseline}, and was compared with no champion."
    if not objection and _has_to_lead(comparison, night, config):
        leads, reason = _on_dev_rows(comparison, night, config)
        reason = f"{reason} {scores}".strip()
        if not leads or comparison.objection:
            objection = f"{reason} {comparison.objection or ''}".strip()
    elif not (objection or night.is_accepted or demands):
        objection = next(_clear_losses(comparison, night, losses, scores), None)
    if objection:
        return Ruling(
            "rejected", " ".join([objection, *comparison.remarks, *comparison.remarks_on_a_rejection]), losses
        )
    reason = " ".join([reason, *comparison.remarks])
    if comparison.reason_to_hold:
        return Ruling("held", " ".join([comparison.reason_to_hold, *comparison.remarks]))
    if demands:
        return Ruling("held", " ".join([*demands, reason]))
    if awaited:
        return Ruling("held", " ".join([*awaited, *comparison.remarks]), drift=Drift.UNCONFIRMED)
    outcome: Outcome = "held" if config.retrain.approval == "manual" else "promoted"
    reason = " ".join([reason, *confirmed, *_losses_by_luck(comparison, night)])
    return Ruling(outcome, reason, {} if night.is_accepted else losses, Drift.CONFIRMED if confirmed else None)


def check_gate(config: Config, schemas: Mapping[str, TaskSchema]) -> None:
    """Refuse a metric that the tasks will not give, before training is spent on them."""
    if not schemas:
        # A module's metrics are checked when it is tried.
        return
    offered = [f"{task}.{name}" for task, schema in schemas.items() for name in (*schema.target.metric_names, SKILL)]
    gate = config.retrain
    wanted = {f"floors.{task}.{name}": f"{task}.{name}" for task, floors in gate.floors.items() for name in floors}
    if gate.metric:
        wanted["metric"] = gate.metric
    for key, name in wanted.items():
        if not any(name in (each, each.rpartition(".")[2]) for each in offered):
            raise InputError(
                f"retrain.{key} asks for {name!r}, but the tasks give {listed(offered)}. Use one of those."
            )


def _against_the_data(
    task: str, harm: str, evidence: TaskEvidence, night: Circumstances, losses: Mapping[str, float]
) -> Ruling:
    """Rule on a challenger that did `harm`: stop the run if the data is to blame, or else only reject it.

    Rewritten old rows always stop it. Otherwise it is rejected if changed settings may be the cause, or if the new rows
    look sound: they bring new labels or ids, or the champion does as usual on them, and the challenger has learnt any
    that the champion cannot take.
    """
    has_sound_rows = (night.has_grown or task in night.has_usual_new_rows) and evidence.unknown is UnknownRows.LEARNT
    # New settings cannot be why the champion fails.
    may_be_the_settings = not night.has_same_settings and task not in night.fails_on_new_rows
    if (may_be_the_settings or has_sound_rows) and not evidence.is_rewritten:
        return Ruling("rejected", harm, losses)
    return Ruling("stopped", harm, losses)


def _on_a_loss(
    task: str, harm: str, comparison: Comparison, night: Circumstances, losses: Mapping[str, float]
) -> Ruling:
    """Rule on a loss on the old rows that no drift explains, and mark it if only the luck of training is left."""
    evidence = comparison.evidence[task]
    ruling = _against_the_data(task, harm, evidence, night, losses)
    if ruling.outcome == "rejected":
        causes = [] if night.has_same_settings else [_SETTINGS_OR_DATA]
        ruling = replace(ruling, reason=" ".join([harm, *causes, *comparison.remarks_on_a_rejection]))
    is_data_in_doubt = evidence.is_rewritten or night.is_suspect or task in night.fails_on_new_rows
    return replace(ruling, may_be_luck=night.has_same_settings and not is_data_in_doubt)


def _unlearnable(task: str, comparison: Comparison, night: Circumstances, config: Config) -> str | None:
    """Say that neither model can predict the new rows, if that is so."""
    evidence = comparison.evidence[task]
    follows_them = not evidence.on_new_rows or any(each.follows_the_labels for each in evidence.on_new_rows)
    both_fail = task in night.fails_on_new_rows and not (follows_them and _has_skill(comparison, task, config))
    # The old rows cannot show that a file with new labels is harmless.
    is_still_unlearnt = night.is_suspect and evidence.unknown is UnknownRows.UNLEARNT
    if not (both_fail or is_still_unlearnt or evidence.unknown is UnknownRows.RANDOM):
        return None
    found = f"On {task!r} the new rows' labels no longer follow their inputs: neither model can predict them."
    return f"{evidence.history} {found}".strip()


def _harm(task: str, evidence: TaskEvidence, night: Circumstances, config: Config) -> str | None:
    """Say what the challenger loses on the old rows, as they were or at the new dates, if that is too much.

    Rewritten or replaced history, or new rows on which the champion fails, also count as harm if an edit has left no
    way to measure it.
    """
    loss = None
    if not (_is_within_a_negative_margin(evidence.old, config) or _is_paid_for(task, evidence, night, config)):
        loss = _loss_on_old_rows(task, evidence, night)
    if loss is None and not _is_within_a_negative_margin(evidence.old_at_new_dates, config):
        loss = loss_at_new_dates(task, evidence, night)
    is_data_in_doubt = evidence.is_rewritten or evidence.is_replaced or task in night.fails_on_new_rows
    if loss is None and evidence.may_hide_harm and is_data_in_doubt:
        loss = _UNMEASURED_HARM
    if loss is None:
        return None
    # A few changed rows are hardly the cause, so they come last.
    sentences = [evidence.history, loss] if evidence.is_rewritten or evidence.is_replaced else [loss, evidence.history]
    return " ".join(sentences).strip()


def _is_within_a_negative_margin(pair: Paired | None, config: Config) -> bool:
    """Whether the user has allowed a challenger to be this much worse."""
    margin = config.retrain.margin
    if pair is None or margin is None or margin >= 0:
        return False
    return _lead_on(config, pair.challenger, pair.champion) >= margin


def _is_paid_for(task: str, evidence: TaskEvidence, night: Circumstances, config: Config) -> bool:
    """Whether the challenger's gain on rows with new labels or ids makes up for its loss on the old rows.

    It does if the loss on both sets together is within what is allowed. It never does if a file has stopped an earlier
    run, which makes this one suspect.
    """
    if evidence.old_and_unknown is None or night.is_suspect:
        return False
    with_them = replace(evidence, old=evidence.old_and_unknown)
    return _is_within_a_negative_margin(with_them.old, config) or not _loss_on_old_rows(task, with_them, night)


def _loss_on_old_rows(task: str, evidence: TaskEvidence, night: Circumstances) -> str | None:
    """Say how much the challenger loses on the old rows, if that is more than tonight allows."""
    old = evidence.old
    if old is None:
        return None
    share = night.clear_loss(task)
    errors = CLEAR_ERRORS
    on_new_rows = [each.difference for each in evidence.on_new_rows]
    if any(each.is_gain(CLEAR_ERRORS) and -each.change > share for each in on_new_rows):
        # Luck cannot explain such a gain. So the new rows differ, and the loss may be their doing.
        share = CLEAR_LOSS
    if evidence.is_rewritten or night.is_suspect:
        share = max(SUSPECT_LOSS, SUSPECT_ERRORS * night.luck(task))
        errors = SUSPECT_ERRORS
    if night.is_suspect:
        # A file that has stopped a night must show that it is harmless. A vague figure does not.
        errors = 0.0
    if not old.difference.shifted(-night.accepted_losses.get(task, 0.0)).is_loss(share, errors):
        return None
    return (
        f"On {task!r} the challenger's error is {old.difference} against the champion's, on {old.difference.rows:,} "
        "rows that the champion held out, as they were then."
    )


def _demands_on_callers(comparison: Comparison) -> Iterator[str]:
    """Say what callers would have to send that they do not send to the champion."""
    for task, evidence in comparison.evidence.items():
        if evidence.recoded_columns:
            yield (
                f"On {task!r} the column {listed(evidence.recoded_columns, MOST_SHOWN)} held words, and now holds "
                "numbers. It would refuse the words, so make sure that callers send the numbers."
            )
        if evidence.without_them and evidence.without_them.is_loss(CLEAR_LOSS, CLEAR_ERRORS):
            yield (
                f"On {task!r} it leans on the new column {listed(evidence.further_columns, MOST_SHOWN)}: without "
                f"that, its error is {evidence.without_them}. If the column is filled in only once the target is "
                "known, list it under the task's ignore. If not, make sure that callers send it."
            )


def _has_to_lead(comparison: Comparison, night: Circumstances, config: Config) -> bool:
    """Whether the challenger must beat the champion on the dev rows, so that a tie within the noise is not enough.

    It must if the data is unchanged, if the user set a margin or a metric, if a module's loss may have been redefined,
    or if some task has no comparison on old rows. With no champion to compare, it need not.
    """
    if not comparison.champion:
        return False
    has_intervals = all(task in comparison.evidence and comparison.evidence[task].old for task in comparison.champion)
    is_asked_for = config.retrain.margin is not None or config.names_a_gate_metric
    return night.has_same_data or is_asked_for or comparison.may_have_other_losses or not has_intervals


def _on_dev_rows(comparison: Comparison, night: Circumstances, config: Config) -> tuple[bool, str]:
    """Whether the challenger leads by the margin on the dev rows, and the figures."""
    challenger = comparison.challenger
    champion = comparison.champion
    chosen, metric = split_metric(comparison.metric or config.retrain.metric or SKILL, config.tasks)
    tasks = [task for task in champion if chosen in ("", task) and _both_have(metric, challenger[task], champion[task])]
    if not tasks:
        # As when the champion has two classes and the challenger three, which leaves no AUC or loss to compare.
        metric = SKILL
        tasks = list(champion)
    weights = [config.tasks[task].weight for task in tasks]
    models = (challenger, night.allowed, champion)
    new, corrected, old = (fmean([model[task].metrics[metric] for task in tasks], weights) for model in models)
    margin = config.retrain.margin or 0.0
    name = metric if len(challenger) == 1 else f"{metric} on {listed(tasks)}"
    rows = "Before its refit, on the held-out rows" if comparison.is_before_refit else "On the held-out rows"
    reason = f"{rows} its {name} is {figure(new)}, and the champion's {figure(old)}."
    if figure(corrected) != figure(new):
        reason += f" Corrected for picking its best epoch on those rows, its own is {figure(corrected)}."
    if margin:
        reason += f" A lead of {margin:g} is asked for."
    lead = _lead(config, metric, corrected, old)
    # The same weights must tie, though their sums were taken in another order.
    return lead >= margin or math.isclose(old + lead, old + margin), reason


def _clear_losses(
    comparison: Comparison, night: Circumstances, losses: Mapping[str, float], scores: str
) -> Iterator[str]:
    """Yield the reasons to reject a challenger that is worse on the new rows, or after many small losses.

    With fewer rows than the champion had, a loss is likely, so even a vague one counts.
    """
    for task, evidence in comparison.evidence.items():
        old = evidence.old_and_unknown or evidence.old
        new = evidence.new
        share = night.clear_loss(task)
        gains_elsewhere = any(
            each.difference.is_gain(SUSPECT_ERRORS) for each in (old, evidence.new_after_refit) if each
        )
        if new and new.difference.is_loss(share, CLEAR_ERRORS) and not gains_elsewhere:
            yield f"On {task!r} it is clearly worse on the new rows. {scores}"
        if (
            night.is_short_of_rows
            and old
            and old.difference.is_loss(SUSPECT_LOSS, 0)
            and not _gains_on_new_rows(evidence)
        ):
            yield f"On {task!r} it has fewer rows than the champion had, and is worse. {scores}"
        if old and old.difference.change > 0 and losses[task] > max(share, CLEAR_ERRORS * old.difference.error):
            if night.losses.get(task):
                yield f"On {task!r} its loss and those of earlier versions add up to {losses[task]:.1%}. {scores}"
            else:
                yield f"On {task!r} it is clearly worse on the old rows. {scores}"


def _gains_on_new_rows(evidence: TaskEvidence) -> bool:
    """Whether the challenger leads on the new rows, or on the newest of them, by more than a standard error."""
    return any(each.difference.is_gain(SUSPECT_ERRORS) for each in (*evidence.on_new_rows, *evidence.later))


def _loss_so_far(evidence: TaskEvidence, earlier: float) -> float:
    """Add tonight's loss on old rows to those of earlier nights. A gain on the new rows pays for them all."""
    old = evidence.old_and_unknown or evidence.old
    if old is None or _gains_on_new_rows(evidence):
        return 0.0
    if old.difference.error > CLEAR_LOSS:
        # So vague a figure says nothing about a small loss.
        return earlier
    return max(earlier + old.difference.change, 0.0)


def _described(task: str, comparison: Comparison) -> Iterator[str]:
    """Say how the challenger's error compares on the old and the new rows, and apart how it did before a refit."""
    evidence = comparison.evidence[task]
    subject = f"its error on {task!r}" if len(comparison.own) > 1 else "its error"
    pairs = {"old": evidence.old, "new": evidence.new_after_refit if comparison.is_before_refit else evidence.new}
    if parts := [f"{pair.difference} on {pair.difference.rows:,} {age} rows" for age, pair in pairs.items() if pair]:
        yield f"Against the champion's, {subject} is {', and '.join(parts)}."
    if comparison.is_before_refit and evidence.new:
        found = evidence.new.difference
        yield f"Before its refit, {subject} was {found} on {found.rows:,} new dev rows."


def _losses_by_luck(comparison: Comparison, night: Circumstances) -> Iterator[str]:
    """Yield a sentence for each task whose clear rise in error was let pass, as within the luck of retraining.

    That luck is judged from how the error varied between earlier versions.
    """
    for task, evidence in comparison.evidence.items():
        differences = [each.difference for each in (evidence.old, evidence.new) if each]
        losses = [each.change for each in differences if each.is_loss(CLEAR_LOSS, CLEAR_ERRORS)]
        limit = night.clear_loss(task)
        if losses and max(losses) <= limit:
            yield f"On {task!r}, training anew can cost up to {limit:.0%} by luck, as the earlier versions show."


def _objections(comparison: Comparison, night: Circumstances, config: Config) -> Iterator[str]:
    """Yield the reasons to reject a challenger whatever its lead, such as no skill, a missed goal or a floor."""
    gate = config.retrain
    if night.is_suspect and (not comparison.evidence or comparison.may_have_other_losses):
        yield "The champion was not scored as it was trained, so nothing shows that the file is harmless."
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
    """Whether the challenger clearly beats the baseline, on its dev rows or on its reference rows.

    Reference rows are held out even from a refit. The skill must be above `retrain.min_skill`, and the predictions must
    correlate with the targets by enough standard errors, their `evidence`.
    """
    # The newest rows may be hard for any model that has not been refitted on them.
    findings = filter(None, [comparison.own[task], comparison.on_own_reference.get(task)])
    return any(each.metrics[SKILL] > config.retrain.min_skill and each.evidence >= CLEAR_EVIDENCE for each in findings)


def _lead_on(config: Config, challenger: TaskEvaluation, champion: TaskEvaluation) -> float:
    """Give the challenger's lead in the gate's metric, or in skill if either model lacks that."""
    metric = split_metric(config.retrain.metric or SKILL, config.tasks)[1]
    if not _both_have(metric, challenger, champion):
        metric = SKILL
    return _lead(config, metric, challenger.metrics[metric], champion.metrics[metric])


def _both_have(metric: str, *findings: TaskEvaluation) -> bool:
    """Whether each model's scores include this metric."""
    return all(metric in found.metrics for found in findings)


def _lead(config: Config, metric: str, value: float, other: float) -> float:
    """Give the amount by which `value` is better than `other`."""
    return other - value if is_lower_better(metric, config.training.directions) else value - other
