"""A run's report: one HTML page that needs nothing else, made from what the store holds."""

from collections.abc import Mapping
from importlib import resources
from pkgutil import resolve_name
from typing import Any

import jinja2

from shardfit.configs.schema import Config
from shardfit.core.errors import InputError
from shardfit.core.figures import figure
from shardfit.data.datasets.prepared import Prepared, prepared_of
from shardfit.learning.targets.base import Target
from shardfit.learning.targets.classes import ClassTarget
from shardfit.reports import calibration, curves, drift, errors, importance, versions
from shardfit.reports.comparison import compared_metrics, new_row_metrics
from shardfit.serving.dev_importance import explain_dev_rows
from shardfit.storage.models.model_folder import holds_network, read_description, read_profiles
from shardfit.storage.registry.entries import Decision, Undecided
from shardfit.storage.registry.registry import Registry
from shardfit.storage.runs.run_history import RunHistory

_DRAWN_COLUMNS = 6
_MOST_NIGHTS = 30


def template(name: str) -> jinja2.Template:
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
    """It describes `epoch`: by default the last that was saved, or the best so far. Only `explain` opens the model.

    If the run `is_latest`, the page also has the nights since, and opens with the last if that stopped or failed.
    """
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
        trouble=registry.open_trouble if is_latest else None,
        nights=_nights(registry, None if is_latest else decision) if is_latest or decision else [],
        comparisons=compared_metrics(decision, config.training.directions) if decision else [],
        promises=new_row_metrics(decision) if decision else [],
        track_record=records and versions.track_record_lines(records),
        baseline=resolve_name(config.model_kind.trainer).baseline,
        is_refitted=bool(schemas) and any(_needs_refit(prepared_of(run, task)) for task in run.prepared),
        scores=scores,
        metric_names=list(dict.fromkeys(name for _, _, metrics in scores for name in metrics)),
        curves=curves.learning_curves(run.manifests, run.epochs, epoch),
        mistakes=_mistakes(run, epoch, targets),
        calibrations=_calibrations(run, epoch, targets),
        weighted=[name for name, schema in schemas.items() if schema.settings.row_weight],
        explanations=importance.explanations(config, run, epoch, schemas, explain),
        importance_bars=importance.bars,
        drifts=_drifts(run) if decision else {},
        timeline=any(each.stints for each in run.manifests) and curves.timeline(run.manifests),
    )


def render_nights(config: Config) -> str:
    """The page of a model that has nothing to show but nights that stopped or failed."""
    registry = Registry(config)
    return template("no_run.html").render(name=config.name, trouble=registry.open_trouble, nights=_nights(registry))


def _nights(registry: Registry, last: Decision | None = None) -> list[tuple[int, Decision | Undecided]]:
    nights = registry.nights
    if last:
        nights = nights[: nights.index(last) + 1]
    return list(enumerate(nights, start=1))[-_MOST_NIGHTS:]


def _needs_refit(prepared: Prepared) -> bool:
    return prepared.exists() and prepared.needs_refit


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


def _drifts(run: RunHistory) -> dict[str, dict[str, Any]]:
    sections = {}
    for task, before in read_profiles(run.champion_folder).items():
        if now := prepared_of(run, task).profile():
            shifts = drift.shifts_between(before, now)
            chart = drift.distributions(shifts[:_DRAWN_COLUMNS])
            sections[task] = {"before": before, "now": now, "shifts": shifts, "chart": chart}
    return sections
