"""The predict flow: score many files side by side, and skip those that are done."""

import os
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from shardfit.configs.compute import ComputeConfig
from shardfit.configs.parallel import ParallelConfig
from shardfit.configs.schema import Config
from shardfit.configs.sql.query import Query, is_database
from shardfit.core.errors import InputError, listed
from shardfit.core.locations import anchored, redacted
from shardfit.data.sql.delta import delta_query
from shardfit.flows.runtime.checks import require_shared
from shardfit.flows.runtime.compute import engine_for
from shardfit.flows.runtime.hosting import hosted_flow
from shardfit.flows.runtime.progress import Notice, Status, announce
from shardfit.flows.runtime.references import Reference, reaching
from shardfit.flows.runtime.run_page import RunPage
from shardfit.serving.batch_folder import BatchFolder, PredictResult, Receipt
from shardfit.serving.module_model import ModuleModel
from shardfit.serving.predictions import Request
from shardfit.serving.queries import saved
from shardfit.serving.trained_model import choose_task, refuse_faults
from shardfit.storage.fs.json_records import digest
from shardfit.storage.fs.sources import find_sources
from shardfit.storage.models.model_folder import read_description
from shardfit.tasks.jobs.predict import PredictJob
from shardfit.tasks.steps import PendingJobs, predict_step

OutputFormat = Literal["csv", "tsv", "jsonl", "parquet", "conll"]

# Each task run that waits for a worker holds a thread.
_MOST_PENDING = 32
_QUERY_FOLDER = "_shardfit-query"


@hosted_flow
def predict(
    model: str | Path | dict[str, Any] | Config,
    data: str | Path | Sequence[str] | dict[str, str],
    into: str | Path | None = None,
    task: str | None = None,
    output_format: OutputFormat | None = None,
    read: Sequence[str] = (),
    overrides: Sequence[str] = (),
    factory: str | None = None,
    verbatim: bool = False,
    compute: ComputeConfig | None = None,
    strict: bool = False,
    reasons: int = 0,
    to_sql: str | None = None,
    table: str | None = None,
) -> PredictResult:
    """Write a file of predictions for each input file. A second run scores only what is new or unfinished.

    Args:
        model: A config file for its champion, CONFIG@3 for a version, or a model folder.
        data: A path, URL or glob, a list of them, a Delta table, or a query as {sql: ..., url: ...}.
        into: The folder or URL to write to.
        task: The task, if the model has several.
        output_format: The format of the outputs. Unset, each has that of its input, a workbook gives CSV, and a
            query Parquet.
        read: Reading settings to change, each as KEY=VALUE, such as delimiter=;.
        overrides: Settings of the config to change, each as KEY=VALUE.
        factory: The package.module:function that may be imported, for a model folder that it built.
        verbatim: Leave CSV cells that a spreadsheet would run as formulas as they are.
        compute: Where the work runs. Unset, it is where the config trains, or on local workers.
        strict: Fail on an input that looks unlike the training data, instead of warning.
        reasons: For a table, how many of the columns that moved each prediction most to name.
        to_sql: The URL of a database to write to, in place of `into`.
        table: The table in that database.

    Returns:
        The model that was used, the output of each input, and what the data checks found.

    Example:
        >>> result = shardfit.predict("income.yaml", "new/*.csv", into="scored")
        >>> print(result.outputs)
    """
    query = None
    locations = []
    if isinstance(data, Mapping):
        query = Query.of(data, "data")
    else:
        locations = _locations(data)
    if to_sql or table:
        if into or output_format:
            raise InputError("to_sql writes a table, and into and output_format are for files. Give one kind.")
        request = Request(task, tuple(read), verbatim, strict, reasons)
        with reaching(model, overrides, factory) as reference:
            return _predict_to_sql(reference, query or locations, request, to_sql, table)
    if into is None:
        raise InputError("predict has nowhere to write. Give a folder as into, or a database as to_sql with a table.")
    folder = BatchFolder(anchored(into, Path()))
    with reaching(model, overrides, factory) as reference, ExitStack() as stack:
        stored = read_description(reference.address.folder)
        workers = _compute_for(reference, compute)
        require_shared(
            workers, "The model, an input or the output", [reference.address.folder.url, *locations, str(into)]
        )
        task = choose_task(list(stored.task_types), task)
        request = Request(task, tuple(read), verbatim, strict, reasons)
        page = _page_for(reference, stored.name)
        if len(locations) == 1:
            query = delta_query(locations[0])
        if query:
            jobs = [stack.enter_context(_plan_query(reference, request, query, folder, output_format))]
        else:
            jobs = _plan_files(reference, request, locations, folder, output_format)
        outputs = {"query" if query else str(job.source): job.output for job in jobs}
        receipts = _finished_before(jobs, folder, strict=strict)
        reused = len(receipts)
        folder.reopen()
        with page.showing_progress():
            for receipt in _fan_out([job for job in jobs if job.output not in receipts], folder, workers):
                receipts[receipt.output] = receipt
                page.advance(len(receipts) / len(jobs))
        _announce_notices([receipts[job.output] for job in jobs], folder)
        warnings = {source: receipts[output].faults for source, output in outputs.items() if receipts[output].faults}
        result = PredictResult(
            model=str(reference.address.folder),
            version=reference.version,
            weights_sha256=stored.weights_sha256,
            task=task,
            into=str(folder.store),
            outputs={source: output if receipts[output].has_rows else None for source, output in outputs.items()},
            reused=reused,
            warnings=warnings,
        )
        folder.close(result)
    page.show_predictions(result)
    return result


def _finished_before(jobs: Sequence[PredictJob], folder: BatchFolder, *, strict: bool) -> dict[str, Receipt]:
    """Find the outputs that an earlier run has finished, and announce how many are left to score.

    Returns each one's receipt, the record of what it was made from, by the output's name.
    """
    receipts = {}
    for job in jobs:
        if receipt := folder.finished(job.output, job.made_from):
            receipts[job.output] = receipt
    if strict:
        refuse_faults([fault for receipt in receipts.values() for fault in receipt.faults])
    status = f"Files to score: {len(jobs) - len(receipts):,}"
    if receipts:
        status += f". Done before: {len(receipts):,}"
    announce(Status(status))
    return receipts


def _page_for(reference: Reference, name: str) -> RunPage:
    """Name the flow run in Prefect's UI, and return its page."""
    page = RunPage(name, artifacts=not reference.config or reference.config.tracking.artifacts)
    page.name(f"predict with version {reference.version}" if reference.version else "predict")
    return page


def _predict_to_sql(
    reference: Reference, data: Query | Sequence[str], request: Request, url: str | None, table: str | None
) -> PredictResult:
    """Write predictions to a database table. No worker is used, since all rows go into one transaction."""
    # Importing SQLAlchemy takes time that scoring files should not spend.
    from shardfit.serving.to_database import prediction_table, write_to_table

    destination = prediction_table(url, table)
    model = reference.address.open(lambda sentence: announce(Notice(sentence)))
    page = _page_for(reference, model.name)
    result = write_to_table(model, reference.version, data, destination, request)
    result = result.model_copy(update={"model": str(reference.address.folder)})
    page.show_predictions(result, has_manifest=False)
    return result


@dataclass(frozen=True)
class _ScoringWorkers:
    """The part of a config that an engine needs."""

    store: str
    compute: ComputeConfig
    parallel: ParallelConfig = field(default_factory=ParallelConfig)


def _locations(data: str | Path | Sequence[str]) -> list[str]:
    """List the input's locations as absolute ones, and refuse a database or rows in memory."""
    locations = [data] if isinstance(data, str | os.PathLike) else data
    # A frame or a matrix would yield its columns' names or its rows.
    if not isinstance(locations, Iterable) or getattr(locations, "ndim", 1) != 1:
        raise _no_location(data)
    locations = list(locations)
    for each in locations:
        is_query = isinstance(each, Mapping) and "url" in each
        if not (is_query or isinstance(each, str | os.PathLike)):
            raise _no_location(each)
        if is_query or is_database(str(each)):
            raise InputError('data names a database. Give one query, as {"sql": "SELECT * FROM orders", "url": URL}.')
    return [anchored(each, Path()) for each in locations]


def _no_location(given: object) -> InputError:
    """Make the error for data that is neither a file nor a query."""
    return InputError(
        f"predict reads files or a query, but data holds a value of type {type(given).__name__}. Save the rows to a "
        "file and give its path, or call shardfit.load(model).predict(frame), whose result has pandas' to_sql."
    )


def _compute_for(reference: Reference, given: ComputeConfig | None) -> ComputeConfig:
    """Choose where to score: as given, or where the config trains, but always on the CPU."""
    if not given and reference.config:
        given = reference.config.compute
    try:
        chosen = ComputeConfig.model_validate(given or {})
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(["compute", *map(str, problem["loc"])])
        raise InputError(f"{key}: {problem['msg']}.") from None
    return chosen.model_copy(update={"device": "cpu", "gpus": None})


def _plan_files(
    reference: Reference, request: Request, locations: Sequence[str], folder: BatchFolder, extension: str | None
) -> list[PredictJob]:
    """Make a job for each input, once every header has been checked.

    A job's `made_from` hashes the model, the request and the input's state, so that a later run can reuse its output.
    """
    if not locations:
        raise InputError("data is an empty list. Name the files to score.")
    model = reference.address.open()
    model.check_reasons(request.reasons, request.task)
    labels_tokens = model.labels_tokens(request.task)
    _check_format(extension, labels_tokens=labels_tokens)
    sources = find_sources(locations, "input", any_file=isinstance(model, ModuleModel))
    outputs = folder.name_outputs(sources, extension, "" if labels_tokens else ".csv")
    folder.store.check_writable("The output folder", exclusive=False)
    jobs = []
    scoring = _scoring_identity(reference, request)
    for output, source in outputs.items():
        model.check_columns(source, request.task, request.read)
        # Where the filesystem does not tell when a file changed, no output is ever taken for current.
        made_from = digest([scoring, str(source), source.stamp or uuid.uuid4().hex])
        jobs.append(PredictJob(reference.address, request, source, folder, output, made_from))
    return jobs


@contextmanager
def _plan_query(
    reference: Reference, request: Request, query: Query, folder: BatchFolder, extension: str | None
) -> Iterator[PredictJob]:
    """Make the job for a query. Its rows wait in the output folder, which every worker can reach."""
    model = reference.address.open()
    output = f"predictions.{extension or 'parquet'}"
    model.check_reasons(request.reasons, request.task)
    _check_format(extension, labels_tokens=False)
    folder.store.check_writable("The output folder", exclusive=False)
    announce(Status(f"Reading from {redacted(query.url)}"))
    with saved(query, model, request.task, folder.store / _QUERY_FOLDER) as (url, sha256):
        (source,) = find_sources([url], "data")
        model.check_columns(source, request.task, request.read)
        made_from = digest([_scoring_identity(reference, request), sha256])
        yield PredictJob(reference.address, request, source, folder, output, made_from)


def _check_format(extension: str | None, *, labels_tokens: bool) -> None:
    """Refuse an output format that the task cannot write. `labels_tokens` is true if it gives each token a label."""
    formats = ["conll", "jsonl", "parquet"] if labels_tokens else ["csv", "tsv", "jsonl", "parquet"]
    if extension not in (None, *formats):
        raise InputError(f"The output format is {extension!r}, but this task can write {listed(formats)}. Use one.")


def _scoring_identity(reference: Reference, request: Request) -> list[object]:
    """List all that an output depends on besides its input."""
    return [reference.address.fingerprint(), request.task, request.read, request.verbatim, request.reasons]


def _fan_out(jobs: Sequence[PredictJob], folder: BatchFolder, compute: ComputeConfig) -> Iterator[Receipt]:
    """Run the jobs on workers, and yield each receipt as it arrives."""
    # The engine starts a worker for each replica, as far as the cores allow.
    parallel = ParallelConfig(replicas=max(len(jobs), 1))
    with engine_for(_ScoringWorkers(folder.store.url, compute, parallel)) as engine:
        running = PendingJobs(predict_step, engine)
        workers = compute.workers or 0
        most_pending = max(_MOST_PENDING, 2 * workers)
        for job in jobs:
            if len(running.pending) >= most_pending:
                _, receipt = running.wait()
                yield receipt
            running.submit(job)
        while running.pending:
            _, receipt = running.wait()
            yield receipt


def _announce_notices(receipts: Sequence[Receipt], folder: BatchFolder) -> None:
    """Announce each output's notices, and any outputs of earlier runs that this one did not touch."""
    for receipt in receipts:
        for notice in receipt.notices:
            names_its_file = notice in receipt.faults or notice.startswith(f"{receipt.output}: ")
            announce(Notice(notice if names_its_file else f"{receipt.output}: {notice}"))
    if leftovers := folder.leftovers([receipt.output for receipt in receipts]):
        announce(
            Notice(f"{folder.store} also holds {listed(leftovers, 3)}, which an earlier run wrote for other inputs.")
        )
