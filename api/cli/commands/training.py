"""Commands that train."""

import json
from pathlib import Path
from typing import Annotated

import typer

from shardfit.cli.commands.options import AsJson, ConfigFile, Settings, Verbose
from shardfit.flows.runtime.local_server import may_need_a_server, temporary_server


def train(
    config: ConfigFile,
    settings: Settings = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Train a model, or resume its run."""
    if may_need_a_server():
        temporary_server()
    from shardfit.cli.launch import launch_training

    launch_training(config, settings or [], as_json=as_json, verbose=verbose)


def retrain(
    config: ConfigFile,
    settings: Settings = None,
    ignore_champion: Annotated[
        bool, typer.Option("--ignore-champion", help="Judge the new model as if it were the first.")
    ] = False,
    accept_data: Annotated[
        bool, typer.Option("--accept-data", help="Accept data that the checks or gate would stop.")
    ] = False,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Train if data or settings changed, and replace the champion unless the new model is clearly worse."""
    if may_need_a_server():
        temporary_server()
    from shardfit.cli.launch import launch_retraining

    waivers = {"ignore_champion": ignore_champion, "accept_data": accept_data}
    launch_retraining(config, settings or [], waivers, as_json=as_json, verbose=verbose)


def tune(
    config: ConfigFile,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="CONFIG", help="Overrides tune.output."),
    ] = None,
    settings: Settings = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Search for the best settings, or resume the search, and write them as a config."""
    from shardfit.cli.launch import launch_tuning

    overrides = list(settings or [])
    if output:
        overrides.append(f"tune.output={json.dumps(str(output.expanduser().absolute()), ensure_ascii=False)}")
    launch_tuning(config, overrides, as_json=as_json, verbose=verbose)


def backtest(
    config: ConfigFile,
    every: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="The time between nights, as in 14d. Unset, one per file."),
    ] = None,
    nights: Annotated[
        int | None, typer.Option(metavar="COUNT", help="Replay only the last nights. The first has no champion.")
    ] = None,
    label_delay: Annotated[
        str | None, typer.Option(metavar="TIME", help="How long a row waits for its label, as in 30d.")
    ] = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=A,B,C", help="Compare values of a setting, or of every. Repeatable."),
    ] = None,
    settings: Settings = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Replay history through retrain in a separate store, scoring each night on the rows that came next."""
    from shardfit.cli.launch import launch_backtest

    options = {"every": every, "nights": nights, "label_delay": label_delay}
    launch_backtest(config, settings or [], options, vary or [], as_json=as_json, verbose=verbose)


def serve(
    config: ConfigFile,
    cron: Annotated[str | None, typer.Option(metavar="EXPR", help='When to run, as in "0 2 * * *".')] = None,
    interval: Annotated[str | None, typer.Option(metavar="TIME", help="How often, as in 90, 30m, 6h or 1d.")] = None,
    timezone: Annotated[str, typer.Option(metavar="ZONE", help="The time zone, as in Europe/Paris.")] = "UTC",
    now: Annotated[bool, typer.Option("--now", help="Also run once right away.")] = False,
    port: Annotated[
        int | None,
        typer.Option(metavar="NUMBER", min=0, max=65535, help="The local server's port. Default 4200, if free."),
    ] = None,
    settings: Settings = None,
) -> None:
    """Retrain on a schedule, starting a local Prefect server if none is configured."""
    from shardfit.cli.serve import Timing, serve_config

    serve_config(config, settings or [], Timing(cron, interval, timezone, now), port)


def plan(config: ConfigFile, settings: Settings = None) -> None:
    """Prepare the data, and show the tasks, defaults, shards and parameters without training."""
    from shardfit.cli.plan import show_plan

    show_plan(config, settings or [])
