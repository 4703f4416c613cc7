"""The command line. Each command imports what it needs when it runs, so that --help answers at once."""

import io
import json
import logging
import os
import re
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from shardfit.core.errors import InputError, ShardfitError
from shardfit.core.figures import figure
from shardfit.core.locations import redacted
from shardfit.terminal import NoticeHandler, show_commands, show_error, show_metrics, show_table, show_text, waiting

app = typer.Typer(
    help="Train PyTorch models in parallel with Prefect, and get the same weights after any crash.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

ModelReference = Annotated[
    str, typer.Argument(metavar="MODEL", help="A model folder, a config for its champion, or CONFIG@3 for a version.")
]
Input = Annotated[str, typer.Argument(metavar="INPUT", help="A file, URL or glob, in a format that the task reads.")]
Task = Annotated[str | None, typer.Option(metavar="NAME", help="The task, if the model has several.")]
ConfigFile = Annotated[
    Path, typer.Argument(metavar="CONFIG", help="A config in YAML, JSON or TOML, or one of clulab's in HOCON.")
]
TrustedFactory = Annotated[
    str | None,
    typer.Option(
        "--factory", "--module", metavar="MODULE:NAME", help="Allow importing this, for a model that it built."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else, on standard output.")]
Verbose = Annotated[bool, typer.Option("--verbose", help="Show Prefect's log instead of the progress bar.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a setting, as in seed=1.")
]
Sql = Annotated[
    str | None, typer.Option(metavar="QUERY", help="Read the rows of this SELECT. INPUT is then the database's URL.")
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
    """Train a model, or resume its run."""
    from shardfit.cli.launch import launch_training

    launch_training(config, settings or [], as_json=as_json, verbose=verbose)


@app.command()
def retrain(
    config: ConfigFile,
    settings: Settings = None,
    ignore_champion: Annotated[
        bool, typer.Option("--ignore-champion", help="Judge the new model on its own, as if it were the first.")
    ] = False,
    accept_data: Annotated[
        bool, typer.Option("--accept-data", help="Train on this data though the data checks would stop it.")
    ] = False,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Train if the data or settings changed, and replace the champion if the new model is at least as good."""
    from shardfit.cli.launch import launch_retraining

    waivers = {"ignore_champion": ignore_champion, "accept_data": accept_data}
    launch_retraining(config, settings or [], waivers, as_json=as_json, verbose=verbose)


@app.command()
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


@app.command()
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


@app.command()
def models(config: ConfigFile, settings: Settings = None, as_json: AsJson = False) -> None:
    """List a model's versions, and show which is the champion."""
    from shardfit.cli.history import show_models

    show_models(config, settings or [], as_json=as_json)


@app.command()
def runs(config: ConfigFile, settings: Settings = None, as_json: AsJson = False) -> None:
    """List a model's runs, and what became of each."""
    from shardfit.cli.history import show_runs

    show_runs(config, settings or [], as_json=as_json)


@app.command()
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


@app.command()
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


@app.command()
def plan(config: ConfigFile, settings: Settings = None) -> None:
    """Prepare the data, and show the tasks, shards, rounds and parameters without training."""
    from shardfit.cli.plan import show_plan

    show_plan(config, settings or [])


@app.command()
def predict(
    model: ModelReference,
    data: Annotated[list[str], typer.Argument(metavar="INPUT", help="A file, URL or glob; with --into, several.")],
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="FILE", help="Write here, in the format of the extension."),
    ] = None,
    into: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Score the files side by side, and write one output for each.")
    ] = None,
    output_format: Annotated[
        str | None, typer.Option("--format", metavar="FORMAT", help="With --into: csv, tsv, jsonl, parquet or conll.")
    ] = None,
    sql: Sql = None,
    task: Task = None,
    read: Reading = None,
    settings: Settings = None,
    factory: TrustedFactory = None,
    verbatim: Annotated[
        bool,
        typer.Option("--verbatim", help="Leave CSV cells that a spreadsheet would run as formulas as they are."),
    ] = False,
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail on input that looks unlike the training data, instead of warning.")
    ] = False,
) -> None:
    """Add predictions to rows, on standard output by default."""
    from shardfit.configs.sql.query import input_of

    if sql is not None and len(data) > 1:
        raise InputError(f"There are {len(data)} inputs. With --sql, give only the database's URL.")
    first = input_of(data[0], sql)
    if output and into:
        raise InputError("--output names one file, and --into a folder with a file for each input. Give one of them.")
    if into:
        from shardfit.cli.launch import launch_scoring

        options = {"task": task, "read": read or [], "overrides": settings or [], "factory": factory, "strict": strict}
        given = data if isinstance(first, str) else first.model_dump()
        launch_scoring(model=model, data=given, into=into, output_format=output_format, verbatim=verbatim, **options)
        return
    if output_format:
        raise InputError("--format goes with --into. For one file, give --output a name with that extension.")
    if len(data) > 1:
        raise InputError(f"There are {len(data)} inputs. Put a glob in quotes for one output, or add --into FOLDER.")
    from shardfit.flows.runtime.references import reaching
    from shardfit.serving.predictions import Request, write_to_file
    from shardfit.serving.queries import as_file

    with reaching(model, settings or [], factory) as reference:
        loaded = reference.address.open()
        with as_file(first, loaded, task) as file:
            write_to_file(loaded, file, output, Request(task, read or [], verbatim, strict))


@app.command()
def endpoint(
    model: ModelReference,
    port: Annotated[int, typer.Option(metavar="NUMBER", min=0, max=65535, help="With 0, any that is free.")] = 8000,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Any but loopback needs a token in SHARDFIT_TOKEN.")
    ] = "127.0.0.1",
    task: Annotated[str | None, typer.Option(metavar="NAME", help="The task for requests that name none.")] = None,
    settings: Settings = None,
    factory: TrustedFactory = None,
) -> None:
    """Answer predictions over HTTP. Given a config, it follows promotions and rollbacks."""
    from shardfit.cli.endpoint import serve_endpoint

    serve_endpoint(model, settings or [], host, port, task, factory)


@app.command()
def evaluate(
    model: ModelReference,
    data: Input,
    sql: Sql = None,
    task: Task = None,
    read: Reading = None,
    settings: Settings = None,
    factory: TrustedFactory = None,
    as_json: AsJson = False,
) -> None:
    """Score a model on labelled rows."""
    from shardfit.configs.sql.query import input_of
    from shardfit.flows.runtime.references import reaching
    from shardfit.serving.queries import as_file

    with reaching(model, settings or [], factory) as reference:
        loaded = reference.address.open()
        with as_file(input_of(data, sql), loaded, task) as file:
            metrics, task = loaded.evaluate(file, task, read or []), task or loaded.tasks[0]
    if as_json:
        print(json.dumps({"task": task, "metrics": metrics}))
    else:
        show_metrics({task: {"input": metrics}})


@app.command()
def explain(
    model: ModelReference,
    data: Input,
    metric: Annotated[str, typer.Option(metavar="NAME", help="The metric to measure in, such as auc.")] = "skill",
    repeats: Annotated[int, typer.Option(metavar="COUNT", help="How often each column is shuffled.")] = 5,
    sql: Sql = None,
    task: Task = None,
    read: Reading = None,
    settings: Settings = None,
    factory: TrustedFactory = None,
    as_json: AsJson = False,
) -> None:
    """Rank the columns of labelled rows by how much the model's score suffers when each is shuffled."""
    from shardfit.configs.sql.query import input_of
    from shardfit.flows.runtime.references import reaching
    from shardfit.serving.queries import as_file

    with reaching(model, settings or [], factory) as reference, waiting("Shuffling the columns"):
        loaded = reference.address.open()
        with as_file(input_of(data, sql), loaded, task) as file:
            found = loaded.explain(file, task, read or [], metric=metric, repeats=repeats)
    if as_json:
        print(json.dumps({"task": task or loaded.tasks[0], **asdict(found)}))
        return
    show_text(f"On {found.rows:,} rows the {metric} is {figure(found.score)}. Shuffling a column costs:")
    rows = [[each.column, figure(each.importance), figure(each.deviation)] for each in found.columns]
    show_table(["column"], ["importance", "deviation"], rows)


@app.command()
def export(
    model: ModelReference,
    onnx: Annotated[bool, typer.Option("--onnx", help="The format, and so far the only one.")] = True,
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help="By default, NAME.onnx or NAME-TASK.onnx.")
    ] = None,
    task: Task = None,
    settings: Settings = None,
    factory: TrustedFactory = None,
) -> None:
    """Write a model as an ONNX file, with its preprocessing described beside it."""
    from shardfit.export import export_onnx
    from shardfit.flows.runtime.references import reaching

    with reaching(model, settings or [], factory) as reference, waiting("Exporting"):
        loaded = reference.address.open()
        output = output or re.sub(r"[^\w.-]+", "-", "-".join(filter(None, [loaded.name, task]))) + ".onnx"
        gap = export_onnx(loaded, output, task)
    source = f"version {reference.version}" if reference.version else "the model"
    show_text(
        redacted(f"Wrote {output} and {output}.json. On made-up rows, ONNX Runtime is within {gap:.0e} of {source}.")
    )


@app.command()
def init(
    data: Annotated[str, typer.Argument(metavar="FILE", help="The training data, or with --prefect alone a config.")],
    target: Annotated[str | None, typer.Option(metavar="COLUMN", help="The column to predict.")] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="CONFIG", help="By default, FILE's name with .yaml."),
    ] = None,
    read: Reading = None,
    prefect: Annotated[bool, typer.Option("--prefect", help="Write a prefect.yaml with deployments.")] = False,
) -> None:
    """Write a commented config for a data file, Prefect deployments for a config, or both."""
    from shardfit.cli.init import DEPLOYMENTS, write_deployments, write_starter
    from shardfit.flows.runtime.references import is_config_file

    path = Path(data)
    if target is not None:
        path, task_type, date = write_starter(data, target, output, read or [])
        if date:
            show_text(
                f"{date!r} holds dates. To score the model on the newest rows, turn on the line `time:` in {path}."
            )
        show_commands(f"Wrote {path}, for {task_type}. Train it with:", ["shardfit", "train", str(path)])
    elif not (prefect and is_config_file(data)) or output or read:
        raise InputError("Name the column to predict with --target, or give a config and --prefect alone.")
    if prefect:
        name = write_deployments(path)
        show_commands(
            f"Wrote {DEPLOYMENTS}. With PREFECT_API_URL set to your server, go on with:",
            ["prefect", "work-pool", "create", "shardfit", "--type", "process"],
            ["prefect", "deploy", "--all"],
            ["prefect", "worker", "start", "--pool", "shardfit", "--limit", "3"],
            ["prefect", "deployment", "run", f"retrain/{name}"],
        )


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
