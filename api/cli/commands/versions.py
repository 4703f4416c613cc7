"""Commands for a model's versions and runs."""

from typing import Annotated

import typer

from shardfit.cli.commands.options import AsJson, ConfigFile, Settings


def models(config: ConfigFile, settings: Settings = None, as_json: AsJson = False) -> None:
    """List a model's versions and its champion."""
    from shardfit.cli.history import show_models

    show_models(config, settings or [], as_json=as_json)


def runs(config: ConfigFile, settings: Settings = None, as_json: AsJson = False) -> None:
    """List a model's runs, and what became of each."""
    from shardfit.cli.history import show_runs

    show_runs(config, settings or [], as_json=as_json)


def approve(config: ConfigFile, settings: Settings = None) -> None:
    """Promote the held challenger, or accept the data that stopped the last night."""
    from shardfit.cli.history import approve_challenger

    approve_challenger(config, settings or [])


def rollback(
    config: ConfigFile,
    to: Annotated[
        int | None, typer.Option(metavar="VERSION", help="By default, the version that the champion replaced.")
    ] = None,
    settings: Settings = None,
) -> None:
    """Make another version the champion."""
    from shardfit.cli.history import roll_back

    roll_back(config, settings or [], to)


def report(
    config: Annotated[str, typer.Argument(metavar="CONFIG", help="A config, or CONFIG@3 for the run of a version.")],
    run: Annotated[str | None, typer.Option(metavar="NAME", help="By default, the run that trained last.")] = None,
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help="By default, NAME-report.html.")
    ] = None,
    settings: Settings = None,
) -> None:
    """Write a run's report, as one HTML page."""
    from shardfit.cli.history import write_report

    write_report(config, settings or [], run, output)
