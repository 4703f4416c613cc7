"""The command line. Each command imports what it needs when it runs, so that --help answers at once."""

import json
import logging
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from shardfit.configs.errors import InputError, ShardfitError
from shardfit.configs.locations import anchored
from shardfit.terminal import NoticeHandler, show_commands, show_error, show_metrics, show_notice

app = typer.Typer(
    help="Train PyTorch models in parallel with Prefect, and get the same weights after any crash.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

ModelFolder = Annotated[str, typer.Argument(metavar="MODEL", help="The model folder that train printed.")]
Input = Annotated[str, typer.Argument(metavar="INPUT", help="A CSV, TSV, Parquet or JSON Lines file, URL or glob.")]
Task = Annotated[str | None, typer.Option(metavar="NAME", help="The task, if the model has several.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else, on standard output.")]
Verbose = Annotated[bool, typer.Option("--verbose", help="Show Prefect's log instead of the progress bar.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a setting, as in seed=1.")
]
Reading = Annotated[
    list[str] | None,
    typer.Option("--read", metavar="KEY=VALUE", help="Set a read setting for this file, as in encoding=cp1252."),
]


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"shardfit {version('shardfit')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
def train(
    config: Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML config.")],
    settings: Settings = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Train a model, or go on from where its run stopped."""
    from shardfit.launch import launch_training

    launch_training(config, settings or [], as_json=as_json, verbose=verbose)


@app.command()
def predict(
    model: ModelFolder,
    data: Input,
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="FILE", help="Write here, in the format of the extension."),
    ] = None,
    task: Task = None,
    read: Reading = None,
    verbatim: Annotated[
        bool,
        typer.Option("--verbatim", help="Leave CSV cells that a spreadsheet would run as formulas as they are."),
    ] = False,
) -> None:
    """Add predictions to rows, as CSV on standard output by default."""
    from shardfit.model import load
    from shardfit.storage.writers import TableWriter, refuse_to_overwrite

    tables, writer = load(model).predict_files(data, task, read or []), TableWriter(verbatim=verbatim)
    if output is None:
        writer.to_stream(tables, sys.stdout.buffer)
    else:
        refuse_to_overwrite(anchored(output, Path()), anchored(data, Path()))
        writer.to_url(tables, anchored(output, Path()))
    if writer.escaped:
        show_notice(
            f"Cells that a spreadsheet would run as formulas now start with an apostrophe: {writer.escaped:,}. "
            "--verbatim leaves them as they are."
        )


@app.command()
def evaluate(model: ModelFolder, data: Input, task: Task = None, read: Reading = None, as_json: AsJson = False) -> None:
    """Score a model on labelled rows."""
    from shardfit.model import load

    loaded = load(model)
    metrics, task = loaded.evaluate(data, task, read or []), task or loaded.tasks[0]
    if as_json:
        print(json.dumps({"task": task, "metrics": metrics}))
    else:
        show_metrics({task: {"input": metrics}})


@app.command()
def init(
    data: Annotated[str, typer.Argument(metavar="FILE", help="The training data.")],
    target: Annotated[str, typer.Option(metavar="COLUMN", help="The column to predict.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="CONFIG", help="By default, FILE's name with .yaml."),
    ] = None,
    read: Reading = None,
) -> None:
    """Write a commented config for a data file."""
    from shardfit.starter import write_starter

    path, task_type = write_starter(data, target, output, read or [])
    show_commands(f"Wrote {path}, for {task_type}. Train it with:", ["shardfit", "train", str(path)])


@app.command()
def demo(
    folder: Annotated[Path, typer.Argument(metavar="[FOLDER]", help="Where the data and model go.")] = Path(
        "shardfit-demo"
    ),
    settings: Settings = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Train on handwritten digits. Nothing is downloaded."""
    from shardfit.demo import write_demo
    from shardfit.launch import launch_training

    config, test = write_demo(folder)
    model = launch_training(config, settings or [], as_json=as_json, verbose=verbose)
    if not as_json:
        show_commands(
            f"\nThe config is {config}. Next, try:",
            ["shardfit", "predict", model, str(test), "-o", str(folder / "predictions.csv")],
            ["shardfit", "init", "YOUR_FILE.csv", "--target", "COLUMN"],
        )


def main() -> None:
    # Prefect reads this on import; its usage notice would be chatter.
    os.environ.setdefault("DO_NOT_TRACK", "1")
    logging.getLogger("shardfit").addHandler(NoticeHandler())
    try:
        app(prog_name="shardfit")
    except ShardfitError as error:
        show_error(str(error))
        sys.exit(2 if isinstance(error, InputError) else 1)
