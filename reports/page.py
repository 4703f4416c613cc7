"""A run's report: one HTML page that needs nothing else, made from what the store holds."""

from collections.abc import Mapping
from importlib import resources
from typing import Any

import jinja2

from shardfit.configs.schema import Config
from shardfit.core.errors import InputError
from shardfit.core.figures import figure
from shardfit.data.datasets.prepared import Prepared
from shardfit.learning.targets.base import Target
from shardfit.learning.targets.classes import ClassTarget
from shardfit.reports import calibration, curves, drift, errors, importance, versions
from shardfit.reports.comparison import compared_metrics, new_row_metrics
from shardfit.serving.dev_importance import explain_dev_rows
from shardfit.storage.fs.store import Store
from shardfit.storage.models.model_folder import holds_network, read_description, read_profiles
from shardfit.storage.registry.registry import Registry
from shardfit.storage.runs.run_history import RunHistory

_DRAWN_COLUMNS = 6


def template(name: str) -> jinja2.Template:
    loader = jinja2.FunctionLoader(lambda name: resources.files(__package__).joinpath(name).read_text("utf-8"))
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"figure": figure, "thousands": "{:,.0f}".format}
    return environment.get_template(name)


def render_report(
    config: Config, run: RunHistory, epoch: int | None = None, explain: importance.Explain = explain_dev_rows
) -> str:
    """It describes `epoch`: by default the last that was saved, or the best so far. Only `explain` opens the model."""
    if not run.epochs:
        raise InputError(f"The run {run.name} has not finished an epoch, so there is nothing to show. Let it train.")
    registry, epoch = Registry(config), epoch or run.chosen_epoch
    decision = registry.decision_on(run.name, epoch)
    saved, dev = run.saved_model_of(epoch), run.epochs[epoch - 1].dev
    splits = [("dev", dev), ("test", saved.test if saved else {})]
    scores = [(task, split, of[task]) for task in run.prepared for split, of in splits if of.get(task)]
    records = versions.track_records(registry.decisions[: registry.decisions.index(decision) + 1] if decision else [])
    schemas = read_description(folder).tasks if holds_network(folder := run.model_folder(epoch)) else {}
    targets = {task: schema.target for task, schema in schemas.items()}
    return template("report.html").render(
        name=config.name,
        run=run,
        epoch=epoch,
        saved=saved,
        decision=decision,
        comparisons=compared_metrics(decision) if decision else [],
        promises=new_row_metrics(decision) if decision else [],
        track_record=records and versions.track_record_lines(records),
        baseline="untrained weights" if config.has_own_module else "the best constant prediction",
        is_refitted=bool(schemas)
        and any(_needs_refit(registry.home / "prepared" / each) for each in run.prepared.values()),
        scores=scores,
        metric_names=list(dict.fromkeys(name for _, _, metrics in scores for name in metrics)),
        curves=curves.learning_curves(run.manifests, run.epochs, epoch),
        mistakes=_mistakes(run, epoch, targets),
        calibrations=_calibrations(run, epoch, targets),
        weighted=[name for name, schema in schemas.items() if schema.settings.row_weight],
        explanations=importance.explanations(config, run, epoch, schemas, explain),
        importance_bars=importance.bars,
        drifts=_drifts(run, registry.home / "prepared") if decision else {},
        timeline=any(each.stints for each in run.manifests) and curves.timeline(run.manifests),
    )


def _needs_refit(folder: Store) -> bool:
    prepared = Prepared(folder, "")
    return prepared.exists() and prepared.index().needs_refit


def _mistakes(run: RunHistory, epoch: int, targets: Mapping[str, Target]) -> dict[str, dict[str, Any]]:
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
    sections = {}
    for task, found in run.evaluation_of(epoch).items():
        if (bands := found.mistakes.calibration) and (target := targets.get(task)):
            rule = target.rule if isinstance(target, ClassTarget) and len(target.labels) == 2 else None
            sections[task] = {
                "chart": calibration.reliability(bands, rule.threshold if rule else None),
                "bands": bands,
                "label": target.labels[rule.positive] if rule else None,
                "threshold": rule.threshold if rule else None,
                "is_likeliest": isinstance(target, ClassTarget),
            }
    return sections


def _drifts(run: RunHistory, prepared: Store) -> dict[str, dict[str, Any]]:
    sections = {}
    for task, before in read_profiles(run.champion_folder).items():
        if now := Prepared(prepared / run.prepared[task], run.prepared[task]).profile():
            shifts = drift.shifts_between(before, now)
            chart = drift.distributions(shifts[:_DRAWN_COLUMNS])
            sections[task] = {"before": before, "now": now, "shifts": shifts, "chart": chart}
    return sections
