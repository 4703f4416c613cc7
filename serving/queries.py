"""A query as the input of a trained model. Its rows keep their order."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from shardfit.configs.sql.query import Query
from shardfit.core.errors import InputError
from shardfit.data.sql.delta import delta_query
from shardfit.serving.module_model import ModuleModel
from shardfit.serving.trained_model import Model
from shardfit.storage.fs.store import Store

_NAME = "query.parquet"


def query_for(data: str | Query) -> str | Query:
    """Put a query in the place of a location that names a Delta table."""
    if isinstance(data, Query):
        return data
    return delta_query(data) or data


@contextmanager
def as_file(data: str | Query, model: Model, task: str | None) -> Iterator[str]:
    """Yield a location as it is, or a temporary file with a query's rows."""
    data = query_for(data)
    if isinstance(data, str):
        yield data
        return
    with tempfile.TemporaryDirectory(prefix="shardfit-") as folder, saved(data, model, task, Store(folder)) as (url, _):
        yield url


@contextmanager
def saved(query: Query, model: Model, task: str | None, folder: Store) -> Iterator[tuple[str, str]]:
    """Save a query's rows in a folder, and yield the file's URL and hash. The folder is deleted afterwards."""
    if isinstance(model, ModuleModel) or model.labels_tokens(task):
        raise InputError(
            "The input is a query, which gives a table, but this model reads its own kind of files. Name those."
        )
    # Importing SQLAlchemy takes time that scoring files should not spend.
    from shardfit.data.sql.exports import exported

    try:
        with exported({"input": query}, {}) as exports:
            exports["input"].save(folder, _NAME)
        yield (folder / _NAME).url, exports["input"].sha256
    finally:
        folder.delete_all()
