"""A run's report: one HTML page that needs nothing else, made from what the store holds."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from importlib import resources
from pkgutil import resolve_name
from typing import Any

import jinja2

from shardfit.configs.metric_names import SKILL, verdict_on
from shardfit.configs.schema import Config
from shardfit.core.errors import InputError
from shardfit.core.figures import figure
from shardfit.data.datasets.prepared import Prepared, prepared_of
from shardfit.learning.inputs.table_features import Features
from shardfit.learning.metrics.tallies import Metrics
from shardfit.learning.networks.task_schema import TaskSchema
from shardfit.learning.targets.base import Target
from shardfit.learning.targets.classes import ClassTarget
from shardfit.learning.targets.label_sets import LabelSetTarget
from shardfit.promotion.limits import CLEAR_LOSS
from shardfit.promotion.segments import JudgedSegment, judged_segments
from shardfit.reports import calibration, curves, drift, errors, importance
from shardfit.reports.comparison import compared_metrics, new_row_metrics
from shardfit.reports.state import State, gate_metric
from shardfit.reports.track_record import track_record_lines, track_records
from shardfit.serving.dev_importance import explain_dev_rows
from shardfit.storage.models.model_folder import holds_network, read_description, read_profiles
from shardfit.storage.registry.registry import Registry
from shardfit.storage.runs.night_findings import NightFindings, read_night_findings
from shardfit.storage.runs.run_history import RunHistory

_DRAWN_COLUMNS = 6


def template(name: str) -> jinja2.Template:
    """Load a template of this package. It escapes every value."""
    loader = jinja2.FunctionLoader(
        lambda name: resources.files(__package__).joinpath("templates", name).read_text("utf-8")
    )
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"figure": figure, "thousands": "{:,.0f}".format}
    return environment.get_template(name)


def render_report(
    config: Config,
    run: RunHistory,
    epoch: int | None = None,
    explain: importance.Explain = explain_dev_rows,
    *,
    is_latest: bool = False,
) -> str:
    """Render a run's report, for `epoch`: by default the last that was saved, or the best so far.

    If the run `is_latest`, the page opens with the champion as it is now. Otherwise it shows the state after the gate's
    decision on this run, if there was one. The sections on the comparison and on drift need such a decision. Only
    `explain` loads the model's weights.
    """
    if not run.epochs:
        raise InputError(f"The run {run.name} has not finished an epoch, so there is nothing to show. Let it train.")
    registry = Registry(config)
    epoch = epoch or run.chosen_epoch
    decision = registry.decision_on(run.name, epoch)
    state = None
    if is_latest:
        state = State.of(config, registry)
    elif decision:
        state = State.of(config, registry, decision)
    records = track_records(config, registry, state.nights) if state else []
    findings = read_night_findings(run) if decision else NightFindings()
    directions = config.training.directions
    folder = run.model_folder(epoch)
    schemas = read_description(folder).tasks if holds_network(folder) else {}
    targets = {task: schema.target for task, schema in schemas.items()}
    label = partial(metric_label, config, targets)
    scores = _scores(run, epoch, label)
    return template("report.html").render(
        name=config.name,
        run=run,
        epoch=epoch,
        saved=run.saved_model_of(epoch),
        decision=decision,
        state=state,
        trouble=state.trouble if state and is_latest else None,
        label=label,
        comparisons=compared_metrics(decision, findings.breakdowns, directions) if decision else [],
        promises=new_row_metrics(decision, directions) if decision else [],
        segments=_segments(config, findings),
        verdict_on=verdict_on,
        clear_loss=CLEAR_LOSS,
        track_record=track_record_lines(records) if records else None,
        baseline=resolve_name(config.model_kind.trainer).baseline,
        is_refitted=bool(schemas) and any(_needs_refit(prepared_of(run, task)) for task in run.prepared),
        scores=scores,
        metric_names=list(dict.fromkeys(name for _, _, metrics in scores for name in metrics)),
        curves=curves.learning_curves(run.round_ends, run.epochs, epoch),
        mistakes=_mistakes(run, epoch, targets),
        calibrations=_calibrations(run, epoch, targets),
        weighted=[name for name, schema in schemas.items() if schema.settings.row_weight],
        explanations=importance.explanations(config, run, epoch, schemas, explain),
        importance_bars=importance.bars,
        drifts=_drifts(run, findings, schemas) if decision else {},
        timeline=curves.timeline(run.round_ends) if any(each.stints for each in run.round_ends) else None,
    )


def render_nights(config: Config) -> str:
    """Render the page of a model that has nothing to show but nights that stopped or failed."""
    state = State.of(config, Registry(config))
    return template("no_run.html").render(
        name=config.name,
        trouble=state.trouble,
        state=state,
        label=partial(metric_label, config, {}),
    )


def metric_label(config: Config, targets: Mapping[str, Target], task: str, metric: str) -> str:
    """Name a metric for the page, with `macro` if it is the mean over the labels. A module's metrics are its own."""
    if config.model_kind.has_custom_metrics:
        return metric
    if metric == "f1":
        return "macro F1"
    target = targets.get(task)
    is_mean = isinstance(target, LabelSetTarget) or (isinstance(target, ClassTarget) and len(target.labels) > 2)
    return f"macro {metric}" if is_mean and metric in ("precision", "recall") else metric


def _scores(run: RunHistory, epoch: int, label: Callable[[str, str], str]) -> list[tuple[str, str, Metrics]]:
    """List each task's dev and test metrics, under the names that the page shows."""
    splits = {"dev": run.epochs[epoch - 1].dev}
    if saved := run.saved_model_of(epoch):
        splits["test"] = saved.test
    scores = []
    for task in run.prepared:
        for split, found in splits.items():
            if metrics := found.get(task):
                scores.append((task, split, {label(task, name): value for name, value in metrics.items()}))
    return scores


def _segments(config: Config, findings: NightFindings) -> list[tuple[JudgedSegment, str]]:
    """List each segment with the metric to show, the worst first.

    A segment is the rows that share a value in one column. The worst has the highest low end of the `interval` of its
    change in error from champion to challenger. Those without an interval come last, the largest first.
    """
    judged = sorted(
        judged_segments(findings.breakdowns),
        key=lambda each: (-each.interval[0] if each.interval else math.inf, -each.scores.rows),
    )
    return [(each, _segment_metric(config, each)) for each in judged]


def _segment_metric(config: Config, segment: JudgedSegment) -> str:
    """Choose the metric to show for a segment.

    It is the mean absolute error if that was measured and retrain.metric is unset, and else the gate's metric. It is
    never skill, which compares with each segment's own constant prediction, and so differs in scale between segments.
    """
    measured = {name: value for name, value in segment.scores.challenger.items() if name != SKILL}
    if "mae" in measured and not config.retrain.metric:
        return "mae"
    return gate_metric(config, segment.task, measured)


def _needs_refit(prepared: Prepared) -> bool:
    """Whether a task's prepared data is still there, and asks for a second training that includes the dev rows."""
    return prepared.exists() and prepared.needs_refit


def _mistakes(run: RunHistory, epoch: int, targets: Mapping[str, Target]) -> dict[str, dict[str, Any]]:
    """Give each task's section on its mistakes: a confusion matrix, scores by label, or residuals."""
    sections: dict[str, dict[str, Any]] = {}
    for task, found in run.evaluation_of(epoch).items():
        labels = targets[task].labels if task in targets else ()
        if found.mistakes.confusion:
            scores = errors.label_scores(found.mistakes, labels)
            sections[task] = {"chart": errors.confusion_matrix(found.mistakes, labels), "labels": scores}
        elif found.mistakes.labels and task in targets:
            scores = errors.label_scores(found.mistakes, labels)
            sections[task] = {"chart": "", "labels": scores, "thresholds": targets[task].thresholds()}
        elif found.mistakes.pairs:
            sections[task] = {"chart": errors.residuals(found.mistakes), "labels": []}
            sections[task]["quantiles"] = found.mistakes.quantiles
    return sections


def _calibrations(run: RunHistory, epoch: int, targets: Mapping[str, Target]) -> dict[str, dict[str, Any]]:
    """Give the section on calibration for each task that has probabilities.

    With two classes, it also shows the positive label and the threshold from which that is predicted.
    """
    sections = {}
    for task, found in run.evaluation_of(epoch).items():
        bands = found.mistakes.calibration
        target = targets.get(task)
        if bands and target:
            rule = target.rule if isinstance(target, ClassTarget) and len(target.labels) == 2 else None
            sections[task] = {
                "chart": calibration.reliability(bands, rule.threshold if rule else None),
                "bands": bands,
                "label": target.labels[rule.positive] if rule else None,
                "threshold": rule.threshold if rule else None,
                "is_likeliest": isinstance(target, ClassTarget),
            }
    return sections


def _parts_of_dates(schema: TaskSchema | None) -> set[str]:
    """Name the inputs that are derived from a table's date columns, such as the weekday."""
    if schema is None or not isinstance(schema.features, Features):
        return set()
    return {part for date in schema.features.readings.dates for part in date.parts}


def _drifts(run: RunHistory, findings: NightFindings, schemas: Mapping[str, TaskSchema]) -> dict[str, dict[str, Any]]:
    """Give each task's section on drift, measured on the new rows, or on all rows if none is new.

    The rows are compared with the champion's training data. Among all rows, the old ones would hide how the new ones
    differ.
    """
    sections = {}
    for task, before in read_profiles(run.champion_folder).items():
        if now := findings.new_rows.get(task) or prepared_of(run, task).profile():
            shifts = drift.shifts_between(before, now)
            is_of_new_rows = task in findings.new_rows
            # New rows have new dates, which is no news.
            dates = _parts_of_dates(schemas.get(task))
            drawn = [each for each in shifts if each.column not in dates][:_DRAWN_COLUMNS]
            chart = drift.distributions(drawn, "the new rows" if is_of_new_rows else "this run")
            sections[task] = {"now": now, "is_of_new_rows": is_of_new_rows, "shifts": shifts, "chart": chart}
    return sections
