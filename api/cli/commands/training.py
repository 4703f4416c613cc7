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
        bool, typer.Option("--ignore-champion", help="Judge the new model on its own, as if it were the first.")
    ] = False,
    accept_data: Annotated[
        bool, typer.Option("--accept-data", help="Go on though the checks or the gate would stop this data.")
    ] = False,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Train if the data or settings changed, and replace the champion unless the new model is clearly worse."""
    from shardfit.cli.launch import launch_retraining

    waivers = {"ignore_champion": ignore_champion, "accept_data": accept_data}
    launch_retraining(config, settings or [], waivers, as_json=as_json, verbose=verbose)


def tune(
    config: ConfigFile,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="CONFIG", help="For the tuned config, in place of tune.output."),
    ] = None,
    settings: Settings = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Search for the settings with the best dev score, or resume the search, and write them as a config."""
    from shardfit.cli.launch import launch_tuning

    chosen = [f"tune.output={json.dumps(str(output.expanduser().absolute()), ensure_ascii=False)}"] if output else []
    launch_tuning(config, [*(settings or []), *chosen], as_json=as_json, verbose=verbose)


def backtest(
    config: ConfigFile,
    every: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="A night this often along the task's time, as in 14d. Unset, one per file."),
    ] = None,
    nights: Annotated[
        int | None, typer.Option(metavar="COUNT", help="Replay only the last nights. The first has no champion.")
    ] = None,
    label_delay: Annotated[
        str | None, typer.Option(metavar="TIME", help="How long a row waits for its label, as in 30d.")
    ] = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=A,B,C", help="Set these values of a setting, or of every, side by side. Repeatable."),
    ] = None,
    settings: Settings = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Replay history through retrain in a store of its own, and score each night's model on the rows that came next."""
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
        typer.Option(
            metavar="NUMBER", min=0, max=65535, help="For the server that it starts. By default 4200, if it is free."
        ),
    ] = None,
    settings: Settings = None,
) -> None:
    """Retrain on a schedule. With no Prefect server configured, start one with its UI on this machine."""
    from shardfit.cli.serve import Timing, serve_config

    serve_config(config, settings or [], Timing(cron, interval, timezone, now), port)


def plan(config: ConfigFile, settings: Settings = None) -> None:
    """Prepare the data, and show the tasks, shards, rounds and parameters without training."""
    from shardfit.cli.plan import show_plan

    show_plan(config, settings or [])
