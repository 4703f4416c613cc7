"""Commands for a first model."""

from pathlib import Path
from typing import Annotated

import typer

from shardfit.cli.commands.options import AsJson, Pool, Reading, Settings, Verbose
from shardfit.core.errors import InputError
from shardfit.terminal import show_commands, show_text


def init(
    data: Annotated[str, typer.Argument(metavar="FILE", help="The training data, or with --prefect alone a config.")],
    target: Annotated[str | None, typer.Option(metavar="COLUMN", help="The column to predict.")] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="CONFIG", help="By default, FILE's name with .yaml."),
    ] = None,
    read: Reading = None,
    prefect: Annotated[bool, typer.Option("--prefect", help="Write a prefect.yaml with deployments.")] = False,
    pool: Annotated[
        Pool | None,
        typer.Option(metavar="TYPE", help="With --prefect, the work pool's type: process, docker or kubernetes."),
    ] = None,
) -> None:
    """Write a commented config for a data file, Prefect deployments for a config, or both."""
    from shardfit.cli.deployments import write_deployments
    from shardfit.cli.init import write_starter
    from shardfit.flows.runtime.references import is_config_file

    if pool and not prefect:
        raise InputError("--pool does nothing without --prefect. Give both.")
    path = Path(data)
    if target is not None:
        starter = write_starter(data, target, output, read or [])
        path = starter.path
        for line in starter.keys:
            show_text(f"The file needs `{line}`, so that is set. Check that it is right.")
        if starter.refusal:
            raise InputError(f"Wrote {path}, but it does not train yet. {starter.refusal}")
        if date := starter.date_column:
            show_text(
                f"{date!r} holds dates. To score the model on the newest rows, turn on the line `time:` in {path}."
            )
        show_commands(f"Wrote {path}, for {starter.task_type}. Train it with:", ["shardfit", "train", str(path)])
    elif not prefect or not is_config_file(data) or output or read:
        raise InputError("Name the column to predict with --target, or give a config and --prefect alone.")
    if prefect:
        written = write_deployments(path, pool or Pool.PROCESS)
        files = ", ".join(written.files)
        sentences = [f"Wrote {files}.", written.note, "With PREFECT_API_URL set to your server, go on with:"]
        show_commands(" ".join(filter(None, sentences)), *written.commands)


def demo(
    folder: Annotated[Path, typer.Argument(metavar="[FOLDER]", help="Where the data and model go.")] = Path(
        "shardfit-demo"
    ),
    settings: Settings = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Train on handwritten digits. Nothing is downloaded."""
    from shardfit.cli.demo import write_demo
    from shardfit.cli.launch import launch_training

    config, test = write_demo(folder)
    model = launch_training(config, settings or [], as_json=as_json, verbose=verbose)
    if not as_json:
        show_commands(
            f"\nThe config is {config}. Next, try:",
            ["shardfit", "predict", model, str(test), "-o", str(folder / "predictions.csv")],
            ["shardfit", "init", "YOUR_FILE.csv", "--target", "COLUMN"],
        )
