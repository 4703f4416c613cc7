"""Running queries to their last row, or to one clear error."""

import logging
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from sqlalchemy import Connection, CursorResult
from sqlalchemy.exc import DataError, DBAPIError
from tenacity import RetryCallState, Retrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from shardfit.configs.sql.query import Query
from shardfit.core.errors import InputError, ShardfitError, listed
from shardfit.core.locations import redacted
from shardfit.data.sql.connections import database_at
from shardfit.data.sql.delta import DeltaQuery, read_delta_table
from shardfit.data.sql.reloads import reloaded_tables
from shardfit.data.sql.results import Result

TRIES = 5
FIRST_PAUSE_SECONDS = 1.0

_ONE_SELECT = "Give one SELECT that this user may run; the connection only reads"
_WHEN_QUIET = "None of its rows were used. Run it when the tables are not being loaded"


class _TransientError(ShardfitError):
    """The connection was lost or another session was in the way, so all queries start again."""


@contextmanager
def fetched(queries: Mapping[str, Query]) -> Iterator[dict[str, Result]]:
    """Yield the whole result of each query, by the key of its setting. Those of one database share a transaction."""
    retrying = Retrying(
        retry=retry_if_exception_type(_TransientError),
        wait=wait_exponential(FIRST_PAUSE_SECONDS),
        stop=stop_after_attempt(TRIES),
        before_sleep=_warn_of_retry,
        reraise=True,
    )
    for attempt in retrying:
        with attempt, needing_scratch_space():
            results, scratch = _fetch_all(queries, is_retry=attempt.retry_state.attempt_number > 1)
    with scratch:
        yield results


def try_out(queries: Mapping[str, Query]) -> None:
    """Start each query and stop at once, to find a bad address or statement without reading the rows."""
    for key, query in queries.items():
        with ExitStack() as stack:
            connection = _connect(stack, key, query, is_retry=False)
            with _explaining_errors(key, query):
                _start(connection, key, query).close()


@contextmanager
def needing_scratch_space() -> Iterator[None]:
    """Turn a failure to write a temporary file into one clear error."""
    try:
        yield
    except (OSError, sqlite3.OperationalError) as error:
        raise ShardfitError(
            f"Cannot keep a query's rows in the temporary folder: {error}. Free some space, or set TMPDIR."
        ) from error


def _fetch_all(queries: Mapping[str, Query], *, is_retry: bool) -> tuple[dict[str, Result], ExitStack]:
    """Try once to read all queries. Return their results, and the stack that closes those."""
    connections = dict[str, Connection]()
    results = dict[Query, Result]()
    with ExitStack() as scratch:
        with ExitStack() as transactions:
            for key, query in queries.items():
                if isinstance(query, DeltaQuery):
                    if query not in results:
                        results[query] = scratch.enter_context(read_delta_table(query, key))
                    continue
                if query.url not in connections:
                    connections[query.url] = _connect(transactions, key, query, is_retry=is_retry)
                if query not in results:
                    results[query] = _fetch(connections[query.url], key, query, scratch)
        return {key: results[query] for key, query in queries.items()}, scratch.pop_all()


def _fetch(connection: Connection, key: str, query: Query, scratch: ExitStack) -> Result:
    """Read a query to its last row. The result lasts until `scratch` closes."""
    with _explaining_errors(key, query), _start(connection, key, query) as cursor:
        result = scratch.enter_context(Result(list(cursor.keys())))
        while rows := cursor.fetchmany(result.next_block):
            result.add(rows)
    _refuse_reloads(connection, key, query)
    return result


def _connect(stack: ExitStack, key: str, query: Query, *, is_retry: bool) -> Connection:
    """Begin a reading transaction.

    A failure at first contact is not retried: it more likely means a wrong address than a server that is restarting.
    """
    # For a connection that is lost while it closes.
    stack.enter_context(_explaining_errors(key, query))
    database = database_at(query.url, key)
    try:
        return stack.enter_context(database.reading())
    except DBAPIError as error:
        failure = _TransientError if is_retry or error.connection_invalidated else InputError
        raise failure(database.unreachable(error)) from None


def _start(connection: Connection, key: str, query: Query) -> CursorResult[Any]:
    """Start a query and return its cursor. Refuse a statement that returns no columns."""
    cursor = database_at(query.url, key).run(connection, query.sql)
    if not (cursor.returns_rows and cursor.keys()):
        raise InputError(f"{key}: the query returns no columns. {_ONE_SELECT}.")
    return cursor


def _refuse_reloads(connection: Connection, key: str, query: Query) -> None:
    """Raise `_TransientError`, so that all queries start again, if a table was replaced while the query read it."""
    with _explaining_errors(key, query):
        tables = reloaded_tables(connection)
    if tables:
        raise _TransientError(
            f"{key}: the query met a reload of {listed(tables)} on {redacted(query.url)}. {_WHEN_QUIET}."
        )


@contextmanager
def _explaining_errors(key: str, query: Query) -> Iterator[None]:
    """Turn a driver's error into a `_TransientError` if a second try may work, and else into an `InputError`."""
    try:
        yield
    except DBAPIError as error:
        database = database_at(query.url, key)
        place = redacted(query.url)
        reason = database.reason(error)
        if error.connection_invalidated:
            raise _TransientError(
                f"{key}: the connection to {place} was lost in mid-query: {reason}. None of its rows were used. "
                "Check that the database is up, and that nothing ends long connections."
            ) from None
        if database.is_conflict(error):
            raise _TransientError(
                f"{key}: the query gave way to another session on {place}: {reason}. {_WHEN_QUIET}."
            ) from None
        fix = "Leave out or cast the values that cannot be read" if isinstance(error, DataError) else _ONE_SELECT
        raise InputError(f"{key}: the query failed on {place}: {reason}. {fix}.") from None


def _warn_of_retry(state: RetryCallState) -> None:
    """Log a warning before the first retry, and none before later ones."""
    if state.attempt_number == 1 and state.outcome:
        logging.getLogger(__name__).warning("A query failed, and is tried again. %s", state.outcome.exception())
