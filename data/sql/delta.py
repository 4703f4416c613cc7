"""A Delta table as a source. Like a query, it becomes a snapshot before anything else reads it."""

from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from shardfit.configs.schema import Config
from shardfit.configs.sql.query import Query
from shardfit.core.cancellation import stop_if_cancelled
from shardfit.core.errors import InputError, ShardfitError
from shardfit.core.extras import import_extra
from shardfit.core.locations import anchored, is_local, redacted
from shardfit.data.formats.readers import format_of
from shardfit.data.sql.results import Result
from shardfit.storage.fs.sources import is_delta_table

# With several, the order of the rows would change from one reading to the next.
_ONE_PARTITION = {"datafusion.execution.target_partitions": "1"}


class DeltaQuery(Query):
    """All rows of the newest version of the Delta table at `url`."""


def delta_query(location: str) -> DeltaQuery | None:
    """Return a query that reads the Delta table at a location, or None if there is none or it cannot be reached.

    A remote location with the extension of a known format is taken for a file, without a look.
    """
    # A remote file is spared the request.
    if is_local(location) or not format_of(location):
        # Reading the location as files says why it cannot be reached.
        with suppress(ShardfitError):
            if is_delta_table(location):
                return DeltaQuery.model_construct(sql="", url=anchored(location, Path()))
    return None


def with_delta_queries(config: Config) -> Config:
    """Put a query in the place of each split that names one Delta table."""
    tasks = dict(config.tasks)
    for name, task in config.tasks.items():
        if task.module or task.kind.inputs.is_sentence:
            continue
        found = {split: delta_query(urls[0]) for split, urls in task.files().items() if len(urls) == 1}
        tasks[name] = task.model_copy(update={split: query for split, query in found.items() if query})
    return config.model_copy(update={"tasks": tasks})


def read_delta_table(query: DeltaQuery, key: str) -> Result:
    """Read the version that is the newest now, whatever is committed meanwhile. The caller closes the result."""
    deltalake = import_extra("deltalake", extra="delta", needed_by=f"{key}, a Delta table,")
    try:
        table = deltalake.DeltaTable(query.url)
        batches = pa.RecordBatchReader.from_stream(table.scan(session_config=_ONE_PARTITION))
        result = Result(batches.schema.names, version=table.version())
        for batch in filter(len, batches):
            stop_if_cancelled()
            result.add(list(zip(*(column.to_pylist() for column in batch.columns), strict=True)))
    except ShardfitError:
        raise
    except Exception as error:  # noqa: BLE001  deltalake raises plain exceptions too.
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        message = (
            f"{key}: cannot read the Delta table {query.url}: {reason}. Check that it is whole, and your access to it."
        )
        raise InputError(redacted(message, query.url)) from None
    return result
