"""The command line."""

import io
import logging
import os
import sys
from typing import Annotated

import typer

from shardfit.cli.commands import scoring, starting, training, versions
from shardfit.core.errors import InputError, ShardfitError
from shardfit.terminal import NoticeHandler, show_error

_STATUS_FAILED = 1
_STATUS_BAD_INPUT = 2

app = typer.Typer(
    help="Train PyTorch models in parallel with Prefect, and get the same weights after any crash.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    """Print shardfit's version and exit, if --version was given."""
    if wanted:
        from importlib.metadata import version

        print(f"shardfit {version('shardfit')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Declare the options that stand before any command."""


# In the order of --help.
_COMMANDS = (
    training.train,
    training.retrain,
    training.tune,
    training.backtest,
    training.serve,
    training.plan,
    versions.models,
    versions.runs,
    versions.approve,
    versions.rollback,
    versions.report,
    scoring.predict,
    scoring.endpoint,
    scoring.evaluate,
    scoring.compare,
    scoring.explain,
    scoring.export,
    starting.init,
    starting.demo,
)
for _command in _COMMANDS:
    app.command()(_command)


def main() -> None:
    """Run the command line, and turn shardfit's errors into one message and an exit status."""
    # Prefect reads this on import; its usage notice would be chatter.
    os.environ.setdefault("DO_NOT_TRACK", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal's encoding lacks must not cost the user the result.
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.getLogger("shardfit").addHandler(NoticeHandler())
    try:
        app(prog_name="shardfit")
    except ShardfitError as error:
        show_error(str(error))
        sys.exit(_STATUS_BAD_INPUT if isinstance(error, InputError) else _STATUS_FAILED)
