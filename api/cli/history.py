"""What `shardfit models`, `runs`, `rollback` and `report` show."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from itertools import groupby, takewhile
from pathlib import Path
from typing import Any

from shardfit.cli.launch import launch_retraining
from shardfit.configs.loading import ConfigSource, load_config
from shardfit.configs.schema import Config
from shardfit.core.errors import InputError, listed
from shardfit.core.figures import figure
from shardfit.core.locations import anchored
from shardfit.flows.runtime.credentials import store_credentials
from shardfit.flows.runtime.references import split_version
from shardfit.learning.metrics.tallies import Metrics, headline_of
from shardfit.reports.mlflow.registry import mirror_registry
from shardfit.reports.state import State
from shardfit.serving.addresses import trusted_address
from shardfit.serving.output_files import output_file, require_suffix
from shardfit.storage.fs.store import Store
from shardfit.storage.registry.entries import Undecided
from shardfit.storage.registry.registry import Registry
from shardfit.storage.registry.versions import Version
from shardfit.storage.runs.run_history import REPORT, RunHistory, runs_in
from shardfit.terminal import short_path, show_notice, show_table, show_text

_TROUBLES = ("stopped", "failed")
_MOST_SHOWN_NIGHTS = 10


def show_models(path: Path, settings: Sequence[str], *, as_json: bool) -> None:
    """Print the versions that are kept, and any nights that have stopped or failed since."""
    with _open_registry(path, settings) as (_, registry):
        kept = [registry.find(number) for number in registry.kept()]
    states = dict.fromkeys(registry.withdrawn, "rolled back")
    if registry.champion_number:
        states[registry.champion_number] = "champion"
    if as_json:
        versions = []
        for each in kept:
            described = each.version.model_dump(mode="json", exclude={"format"})
            described["model"] = str(each.folder)
            described["rolled_back"] = each.version.number in registry.withdrawn
            versions.append(described)
        print(
            json.dumps(
                {"champion": registry.champion_number, "versions": versions, "nights": _describe_nights(registry)}
            )
        )
        return
    if not kept:
        show_text(f"The model {registry.name!r} has no version yet. `shardfit retrain` makes the first.")
    else:
        rows = [_version_row(each.version, states.get(each.version.number, "")) for each in kept]
        show_table(["version", "state", "promoted (UTC)", "run"], ["parent", "rows", "dev"], rows)
        show_text("Each score is on the dev rows of its day. `shardfit report` compares on the same rows.")
    _show_troubles(registry)


def _version_row(version: Version, state: str) -> list[str]:
    """Write a version as a row of the table of `shardfit models`."""
    result = version.result
    dev = {task: splits["dev"] for task, splits in result.metrics.items()}
    return [
        str(version.number),
        state,
        _to_minute(version.at),
        result.run,
        str(version.parent or ""),
        f"{sum(result.rows.values()):,}",
        _headlines(dev),
    ]


def show_runs(path: Path, settings: Sequence[str], *, as_json: bool) -> None:
    """Print each run with what became of it, and any nights that have stopped or failed since."""
    with _open_registry(path, settings) as (_, registry):
        runs = [_describe_run(run, registry) for run in runs_in(registry.home)]
    if as_json:
        print(json.dumps({"runs": runs, "nights": _describe_nights(registry)}, default=datetime.isoformat))
        return
    if not runs:
        show_text(f"The model {registry.name!r} has no run yet in {short_path(str(registry.home))}.")
    else:
        rows = []
        for run in runs:
            state = f"{run['state']} as {run['version']}" if run["version"] else run["state"]
            rows.append([run["run"], _to_minute(run["at"]), state, str(run["epochs"]), _headlines(run["dev"])])
        show_table(["run", "last commit (UTC)", "state"], ["epochs", "dev"], rows)
        for run in runs:
            if run["state"] in ("rejected", "held"):
                show_text(f"{run['run']} was {run['state']}. {run['reason']}")
    _show_troubles(registry)


def approve_challenger(path: Path, settings: Sequence[str]) -> None:
    """Promote the new model that waits for approval, or accept the data that stopped the last retraining run.

    In the second case `approve` returns None, since the data checks stopped that run before it trained. So a retraining
    run starts here.
    """
    from shardfit.flows.retraining.approval import approve

    with _open_registry(path, settings) as (config, registry):
        if decision := approve(config):
            show_text(f"Version {decision.version} is the champion of {registry.name!r}. {decision.reason}")
            for note in mirror_registry(config, trusted_address):
                show_notice(note)
            return
    show_text("The data of the last night is accepted. That night stopped before training, so it trains now.")
    launch_retraining(path, settings, {}, as_json=False, verbose=False)


def roll_back(path: Path, settings: Sequence[str], version: int | None) -> None:
    """Make `version` the champion, or else the one that the champion replaced."""
    from shardfit.serving.proof import require_predictions

    with _open_registry(path, settings) as (config, registry):
        move = registry.roll_back(
            version, lambda folder, number: require_predictions(folder, config, f"Version {number}")
        )
        show_text(
            f"Version {move.version} is the champion of {registry.name!r}, in place of version {move.replaced}. "
            "It stays until new data or settings give a model that passes the gate."
        )
        for note in mirror_registry(config, trusted_address):
            show_notice(note)


def write_report(source: str, settings: Sequence[str], run_name: str | None, output: str | None) -> None:
    """Write the HTML report of a version (CONFIG@3 in `source`), of the run `run_name`, or else of the latest run.

    A night is one scheduled retraining, and `trouble` is the last one if it stopped or failed. If there is trouble and
    no run has finished an epoch, the page lists the nights instead.
    """
    from shardfit.reports.page import render_nights, render_report

    path, number = split_version(source)
    if number is not None and run_name:
        raise InputError(f"{source} names a version, and --run a run. Give one of them.")
    require_suffix(output, ".html", ".htm")
    with _open_registry(path, settings) as (config, registry):
        best_epoch = None
        if number is not None:
            result = registry.find(number).version.result
            run_name = result.run
            best_epoch = result.best_epoch
        is_latest = number is None and not run_name
        trouble = State.of(config, registry).trouble if is_latest else None
        if trouble and not any(run.epochs for run in runs_in(registry.home)):
            page = render_nights(config)
            subject = "the nights so far"
        else:
            run = _find_run(registry.home, run_name)
            page = render_report(config, run, best_epoch, is_latest=is_latest)
            subject = f"run {run.name}"
        url = anchored(output or f"{config.name}-{REPORT}", Path())
        with output_file(url) as file:
            file.write(page.encode())
    show_text(f"Wrote {short_path(str(Store(url)))}, for {subject}.")
    if trouble:
        show_text(f"The last night {trouble.outcome}, and the page opens with its reason.")


@contextmanager
def _open_registry(source: ConfigSource, settings: Sequence[str]) -> Iterator[tuple[Config, Registry]]:
    """Load a config and open its registry, with the store's credentials in force."""
    config = load_config(source, settings)
    with store_credentials(config):
        yield config, Registry(config)


def _find_run(home: Store, name: str | None) -> RunHistory:
    """Find the one run whose name starts with `name`, or with no name the run to report on by default.

    That is the last that has finished an epoch and is no discarded tuning trial, or failing that the last of all. If it
    is a refit, which trains again with the dev rows included, the run that it refits is returned.
    """
    runs = runs_in(home)
    if not runs:
        raise InputError(f"{home} holds no run yet. Run `shardfit train` or `shardfit retrain` first.")
    if name:
        found = [run for run in runs if run.name.startswith(name)]
        if len(found) != 1:
            names = listed([run.name for run in found or reversed(runs)])
            raise InputError(f"{home} has {'several runs' if found else 'no run'} named {name!r}. Give one of {names}.")
        return found[0]
    trained = [run for run in runs if run.epochs and not run.is_discarded]
    last = trained[-1] if trained else runs[-1]
    # A refit has no dev rows, so the scores and the decision are in the report of the run before it.
    return next((run for run in runs if run.name == last.refit_of), last)


def _describe_run(run: RunHistory, registry: Registry) -> dict[str, Any]:
    """Describe a run as `runs --json` prints it.

    Its state is the decision on promoting it, or else the outcome of its night (one scheduled retraining) if that ended
    with no decision, or else how far its training got. A refit, which trains a run again with the dev rows included, is
    `refitted` once it is saved, however its night ended.
    """
    epoch = run.chosen_epoch
    decision = registry.decision_on(run.name, epoch) if run.is_saved else None
    # A refit belongs to the night of the run that it refits.
    night_run = run.refit_of or run.name
    night = next((each for each in reversed(registry.nights) if each.run == night_run), None)
    state = "unfinished"
    reason = None
    if decision:
        state = decision.outcome
        reason = decision.reason
    elif isinstance(night, Undecided) and not (run.refit_of and run.is_saved):
        state = night.outcome
        reason = night.reason
    elif run.is_saved:
        state = "refitted" if run.refit_of else "trained"
    elif run.is_discarded:
        state = "losing trial"
    return {
        "run": run.name,
        "at": run.last_commit,
        "state": state,
        "refit_of": run.refit_of,
        "version": decision.version if decision else None,
        "reason": reason,
        "epochs": len(run.epochs),
        "best_epoch": epoch,
        "dev": run.epochs[epoch - 1].dev if epoch else {},
        "model": str(run.model_folder(epoch)) if run.saved_model_of(epoch) else None,
    }


def _describe_nights(registry: Registry) -> list[dict[str, Any]]:
    """Describe each night, which is one run of retrain, as --json prints it.

    The last one is included even if its process was killed before it logged an outcome.
    """
    shown = {"at", "reason", "run", "against", "version", "row_changes"}
    return [
        {"night": number, "outcome": night.outcome, "version": None} | night.model_dump(mode="json", include=shown)
        for number, night in enumerate(registry.nights_with_a_killed_one(), start=1)
    ]


def _show_troubles(registry: Registry) -> None:
    """Show the nights that stopped or failed since the last that ended well. Neighbours with one reason go together."""
    newest_first = reversed(_describe_nights(registry))
    nights = list(takewhile(lambda night: night["outcome"] in _TROUBLES, newest_first))
    nights.reverse()
    groups = [list(same) for _, same in groupby(nights, key=lambda night: (night["outcome"], night["reason"]))]
    if len(groups) > _MOST_SHOWN_NIGHTS:
        show_text("Earlier nights that stopped or failed are left out here. --json has them all.")
    for same in groups[-_MOST_SHOWN_NIGHTS:]:
        last = same[-1]
        when = _to_minute(datetime.fromisoformat(last["at"]))
        subject = f"Night {last['night']}" if len(same) == 1 else f"{len(same)} nights up to night {last['night']}"
        show_text(f"{subject} {last['outcome']}, on {when} UTC. {last['reason']}")


def _headlines(dev: Mapping[str, Metrics]) -> str:
    """Write each task's main dev metric on a line, after the task's name if there are several."""
    lines = []
    for task, metrics in dev.items():
        if name := headline_of(metrics):
            score = f"{name} {figure(metrics[name])}"
            lines.append(f"{task} {score}" if len(dev) > 1 else score)
    return "\n".join(lines)


def _to_minute(moment: datetime) -> str:
    """Format a time for a table or a message, without its seconds."""
    return f"{moment:%Y-%m-%d %H:%M}"
