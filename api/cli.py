"""The command line. Each command imports what it needs when it runs, so that --help answers at once."""

import io
import json
import logging
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from shardfit.configs.errors import InputError, ShardfitError
from shardfit.terminal import NoticeHandler, show_commands, show_error, show_metrics

app = typer.Typer(
    help="Train PyTorch models in parallel with Prefect, and get the same weights after any crash.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

ModelFolder = Annotated[str, typer.Argument(metavar="MODEL", help="The model folder that train printed.")]
Input = Annotated[str, typer.Argument(metavar="INPUT", help="A file, URL or glob, in a format that the task reads.")]
Task = Annotated[str | None, typer.Option(metavar="NAME", help="The task, if the model has several.")]
ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML config, or a HOCON one of clulab's.")]
TrustedFactory = Annotated[
    str | None, typer.Option(metavar="MODULE:FUNCTION", help="Allow importing this, for a model that it built.")
]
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
    config: ConfigFile,
    settings: Settings = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Train a model, or go on from where its run stopped."""
    from shardfit.launch import launch_training

    launch_training(config, settings or [], as_json=as_json, verbose=verbose)


@app.command()
def plan(config: ConfigFile, settings: Settings = None) -> None:
    """Prepare the data, and show the tasks, shards, rounds and parameters without training."""
    from shardfit.plan_command import show_plan

    show_plan(config, settings or [])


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
    factory: TrustedFactory = None,
    verbatim: Annotated[
        bool,
        typer.Option("--verbatim", help="Leave CSV cells that a spreadsheet would run as formulas as they are."),
    ] = False,
) -> None:
    """Add predictions to rows, on standard output by default."""
    from shardfit.model import load
    from shardfit.predict_command import write_predictions

    write_predictions(load(model, factory=factory), data, output, task, read or [], verbatim=verbatim)


@app.command()
def evaluate(
    model: ModelFolder,
    data: Input,
    task: Task = None,
    read: Reading = None,
    factory: TrustedFactory = None,
    as_json: AsJson = False,
) -> None:
    """Score a model on labelled rows."""
    from shardfit.model import load

    loaded = load(model, factory=factory)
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
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal's encoding lacks must not cost the user the result.
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.getLogger("shardfit").addHandler(NoticeHandler())
    try:
        app(prog_name="shardfit")
    except ShardfitError as error:
        show_error(str(error))
        sys.exit(2 if isinstance(error, InputError) else 1)
