"""Commands that use a trained model."""

import json
import re
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from shardfit.cli.commands.options import AsJson, Input, ModelReference, Reading, Settings, Sql, Task, TrustedFactory
from shardfit.core.errors import InputError
from shardfit.core.figures import difference, figure
from shardfit.core.locations import redacted
from shardfit.terminal import show_metrics, show_table, show_text, waiting

if TYPE_CHECKING:
    from shardfit.configs.sql.query import Query
    from shardfit.serving.predictions import Request


def predict(
    model: ModelReference,
    data: Annotated[
        list[str], typer.Argument(metavar="INPUT", help="A file, URL or glob; with --into or --to-sql, several.")
    ],
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="FILE", help="Write here, in the format of the extension."),
    ] = None,
    into: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Score files in parallel, with one output each.")
    ] = None,
    output_format: Annotated[
        str | None, typer.Option("--format", metavar="FORMAT", help="With --into: csv, tsv, jsonl, parquet or conll.")
    ] = None,
    to_sql: Annotated[str | None, typer.Option(metavar="URL", help="Write to this database, with --table.")] = None,
    table: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A new table, or one that shardfit made. A rerun replaces its rows."),
    ] = None,
    reasons: Annotated[int, typer.Option(metavar="COUNT", help="Name each prediction's most influential columns.")] = 0,
    sql: Sql = None,
    task: Task = None,
    read: Reading = None,
    settings: Settings = None,
    factory: TrustedFactory = None,
    verbatim: Annotated[
        bool,
        typer.Option("--verbatim", help="Do not escape CSV cells that look like formulas."),
    ] = False,
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail, not warn, on input unlike the training data.")
    ] = False,
) -> None:
    """Add predictions to rows, on standard output by default."""
    from shardfit.configs.sql.query import input_of

    if sql is not None and len(data) > 1:
        raise InputError(f"There are {len(data)} inputs. With --sql, give only the database's URL.")
    settings = settings or []
    read = read or []
    # A path or a URL, or with --sql a query.
    source = input_of(data[0], sql)
    if to_sql is not None or table is not None:
        if output or into or output_format:
            raise InputError("--to-sql writes a table, and --output, --into and --format are for files. Give one kind.")
        from shardfit.serving.predictions import Request

        inputs = [str(input_of(each, None)) for each in data] if isinstance(source, str) else source
        request = Request(task, read, verbatim, strict, reasons)
        _predict_to_table(model, settings, factory, inputs, request, to_sql, table)
        return
    if output and into:
        raise InputError("--output names one file, and --into a folder with a file for each input. Give one of them.")
    if into:
        from shardfit.cli.launch import launch_scoring

        launch_scoring(
            model=model,
            data=data if isinstance(source, str) else source.model_dump(),
            into=into,
            task=task,
            output_format=output_format,
            read=read,
            overrides=settings,
            factory=factory,
            verbatim=verbatim,
            strict=strict,
            reasons=reasons,
        )
        return
    if output_format:
        raise InputError("--format goes with --into. For one file, give --output a name with that extension.")
    if len(data) > 1:
        raise InputError(f"There are {len(data)} inputs. Put a glob in quotes for one output, or add --into FOLDER.")
    from shardfit.flows.runtime.references import reaching
    from shardfit.serving.predictions import Request, write_to_file
    from shardfit.serving.queries import as_file

    with reaching(model, settings, factory) as reference:
        loaded = reference.address.open()
        with as_file(source, loaded, task) as file:
            write_to_file(loaded, file, output, Request(task, read, verbatim, strict, reasons))


def _predict_to_table(
    model: str,
    settings: list[str],
    factory: str | None,
    inputs: "list[str] | Query",
    request: "Request",
    url: str | None,
    table: str | None,
) -> None:
    """Write the predictions to a database table, and say so."""
    from shardfit.flows.runtime.references import reaching
    from shardfit.serving.to_database import prediction_table, write_to_table

    destination = prediction_table(url, table)
    with reaching(model, settings, factory) as reference:
        result = write_to_table(reference.address.open(), reference.version, inputs, destination, request)
    source = f"version {result.version}" if result.version else "the model"
    show_text(f"The table {result.into} has the predictions of {source}. Inputs: {len(result.outputs):,}.")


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


def evaluate(
    model: ModelReference,
    data: Input,
    by: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Score each value of this column too. Repeatable."),
    ] = None,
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
            metrics = loaded.evaluate(file, task, read or [], by=by or [])
    task = task or loaded.tasks[0]
    segments = metrics.pop("segments") if by else {}
    if as_json:
        result = {"task": task, "metrics": metrics}
        if by:
            result["segments"] = segments
        print(json.dumps(result))
        return
    show_metrics({task: {"input": metrics}})
    for column, by_value in segments.items():
        rows = []
        for value, scores in by_value.items():
            figures = [figure(scores.get(name)) for name in metrics]
            rows.append([value, f"{scores['rows']:,}", *figures])
        show_table([column], ["rows", *metrics], rows)


def compare(
    a: Annotated[str, typer.Argument(metavar="A", help="A model folder, a config for its champion, or CONFIG@3.")],
    b: Annotated[str, typer.Argument(metavar="B", help="Another.")],
    data: Input,
    sql: Sql = None,
    task: Task = None,
    read: Reading = None,
    settings: Settings = None,
    factory: TrustedFactory = None,
    as_json: AsJson = False,
) -> None:
    """Score two models on the same labelled rows, with the 95% interval of each difference."""
    from shardfit import model
    from shardfit.configs.metric_names import verdict_on
    from shardfit.configs.sql.query import input_of
    from shardfit.flows.runtime.references import reaching

    found = model.compare(a, b, input_of(data, sql), task, read or [], factory=factory, overrides=settings or [])
    if as_json:
        print(json.dumps(found))
        return
    with reaching(b, settings or [], factory) as reference:
        directions = reference.config.training.directions if reference.config else None
    rows = []
    for name, each in found.items():
        # The other entries are plain numbers, such as the count of rows.
        if isinstance(each, dict):
            gap = difference(each["b"] - each["a"], each["interval"])
            verdict = verdict_on(name, each["interval"], directions)
            rows.append([name, figure(each["a"]), figure(each["b"]), gap, verdict])
    show_table(["metric"], ["A", "B", "B less A (95% interval)", "B is"], rows)
    if found["changed"] is None:
        show_text(f"That is on {found['rows']:,} items. The module has no output named prediction to count changes in.")
    else:
        size = f", by {figure(found['mean_change'])} on average" if "mean_change" in found else ""
        show_text(f"Of {found['rows']:,} predictions, {found['changed']:.1%} change{size}.")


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
    """Rank the columns of labelled rows by permutation importance."""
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


def export(
    model: ModelReference,
    onnx: Annotated[bool, typer.Option("--onnx", help="The only format.")] = True,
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
        if not output:
            name = "-".join(filter(None, [loaded.name, task]))
            output = re.sub(r"[^\w.-]+", "-", name) + ".onnx"
        gap = export_onnx(loaded, output, task)
    source = f"version {reference.version}" if reference.version else "the model"
    show_text(
        redacted(f"Wrote {output} and {output}.json. On made-up rows, ONNX Runtime is within {gap:.0e} of {source}.")
    )
