"""Writing a model's predictions into a table of a database."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from shardfit.configs.sql.query import Query, database_url
from shardfit.core.errors import InputError, NoRowsError
from shardfit.core.locations import anchored, redacted
from shardfit.data.rows.spill import TableSpill
from shardfit.data.sql.connections import database_at
from shardfit.data.sql.writing import INPUT, PredictionTable
from shardfit.serving.batch_folder import PredictResult
from shardfit.serving.module_model import ModuleModel
from shardfit.serving.predictions import Request
from shardfit.serving.queries import as_file, query_for
from shardfit.serving.scorer import Warn
from shardfit.serving.trained_model import Model, choose_task, names_beside
from shardfit.serving.writers import common_field
from shardfit.storage.fs.json_records import digest
from shardfit.storage.fs.sources import Source, find_sources

VERSION = "model_version"
_PROBABILITY = "probability_"


def prediction_table(url: str | None, name: str | None) -> PredictionTable:
    """Check the options --to-sql and --table, and return the table that they name."""
    if url is None or name is None:
        raise InputError("--to-sql names the database, and --table the table in it. Give both.")
    try:
        url = database_url(url, Path())
    except ValueError as error:
        raise InputError(f"--to-sql {error}.") from None
    return PredictionTable(database_at(url, "--to-sql"), name)


def write_to_table(
    model: Model, version: int | None, data: Sequence[str] | Query, table: PredictionTable, request: Request
) -> PredictResult:
    """Replace the inputs' rows in the table with new predictions.

    All rows are predicted first, so that the transaction is short and bad input leaves the table alone.
    """
    task = choose_task(model.tasks, request.task)
    model.check_reasons(request.reasons, task)
    table.check()
    fields: dict[str, list[pa.Field]] = {}
    outputs: dict[str, str | None] = {}
    warnings = {}
    with TableSpill() as spill:
        for name, file in _inputs(model, data, task):
            if name in outputs:
                continue
            outputs[name] = None
            # An input that has become empty still has its earlier rows removed.
            with suppress(NoRowsError):
                for rows in _predictions(model, version, file, name, request):
                    spill.append(rows)
                    outputs[name] = str(table)
                    for field in rows.schema:
                        fields.setdefault(field.name, []).append(field)
                if model.faults:
                    warnings[name] = tuple(model.faults)
        if not fields:
            raise NoRowsError(f"The input has no rows of data, so the table {table} is left as it is. Add some.")
        schema = pa.schema([common_field(set(each)) for each in fields.values()])
        table.replace(list(outputs), schema, (_conformed(rows, schema) for rows in spill))
    return PredictResult(
        model=model.name,
        version=version,
        weights_sha256=model.weights_sha256,
        task=task,
        into=str(table),
        outputs=outputs,
        reused=0,
        warnings=warnings,
    )


def _inputs(model: Model, data: Sequence[str] | Query, task: str) -> Iterator[tuple[str, str | Source]]:
    """Yield (name, file) for each input. A query is saved to a temporary file, and the name marks its rows."""
    inputs: Sequence[str | Query] = [data] if isinstance(data, Query) else data
    for given in inputs:
        source = query_for(given)
        if isinstance(source, Query):
            with as_file(source, model, task) as file:
                yield _name_of(source), file
        else:
            files = find_sources([anchored(source, Path())], "input", any_file=isinstance(model, ModuleModel))
            yield from ((str(file), file) for file in files)


def _name_of(query: Query) -> str:
    """Name a query by its database's URL without credentials, and a hash of any SQL.

    The SQL itself is left out, since it may hold secrets.
    """
    place = redacted(query.url).replace("***@", "").removesuffix("?***")
    return f"{place}, query {digest(query.sql.split())[:12]}" if query.sql else place


def _predictions(
    model: Model, version: int | None, file: str | Source, name: str, request: Request
) -> Iterator[pa.Table]:
    """Stream an input's rows with their predictions, the model's version and the input's name."""
    if request.strict:
        model.require_sound_input(file, request.task, request.read)
    names = None
    for rows in request.tables(model, file):
        if names is None:
            written = [each or f"column_{place}" for place, each in enumerate(rows.column_names, start=1)]
            names = [*names_beside(written, [VERSION, INPUT], model.warn), VERSION, INPUT]
            if len(set(names)) < len(names):
                raise InputError(f"{name} has two columns of one name, which a table cannot have. Rename one.")
            names = _apart_in_any_case(names, model.warn)
        added = [pa.repeat(pa.scalar(version, pa.int64()), len(rows)), pa.repeat(name, len(rows))]
        yield pa.table([*map(_without_dictionary, rows.columns), *added], names=names)


def _apart_in_any_case(names: Sequence[str], warn: Warn) -> list[str]:
    """Put `input_` before each column name that differs from a later one only in upper and lower case.

    Most databases take such names for the same. The model's columns come last, and so keep their names. The probability
    columns of classes such as a and A are left as they are too.
    """
    apart = list(names)
    for position, name in enumerate(names):
        twins = [later for later in names[position + 1 :] if later.lower() == name.lower()]
        if not twins or all(each.startswith(_PROBABILITY) for each in (name, *twins)):
            continue
        taken = {each.lower() for each in apart}
        while apart[position].lower() in taken:
            apart[position] = f"input_{apart[position]}"
        warn(f"The input's column {name!r} is kept as {apart[position]!r}, to tell it from {twins[-1]!r}.")
    return apart


def _without_dictionary(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Decode a dictionary-encoded column to its plain values, and leave any other as it is."""
    return column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column


def _conformed(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    """Cast rows to the schema, with nulls for the columns that they lack."""
    present = set(rows.column_names)
    columns = [rows[name] if name in present else pa.nulls(len(rows)) for name in schema.names]
    return pa.table(columns, names=schema.names).cast(schema)
