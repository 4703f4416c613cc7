"""A transaction that can only read, and whose statements all see the database at one moment."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, CursorResult, Engine, NullPool, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError

from shardfit.configs.sql.query import Query
from shardfit.configs.sql.urls import DatabaseUrl
from shardfit.core.errors import InputError
from shardfit.core.extras import import_extra
from shardfit.core.locations import redacted

_LOCK_SECONDS = 60
# Without these, a server that falls silent would hold the night up for hours.
_TIMEOUTS = {"connect_timeout": "15", "keepalives_idle": "60", "keepalives_interval": "10", "keepalives_count": "6"}
# Values must not depend on how the server likes to print them, and the plan is for all rows, not the first.
_SETTINGS = ("DateStyle = ISO", "IntervalStyle = postgres", "extra_float_digits = 3", "cursor_tuple_fraction = 1")


@contextmanager
def reading(query: Query, key: str) -> Iterator[Connection]:
    """It is never committed. `key` names the setting, for messages."""
    file = query.sqlite_file
    with (_sqlite(file, key) if file else _postgresql(query, key)).connect() as connection:
        for statement in ["BEGIN"] if file else [f"SET LOCAL {each}" for each in _SETTINGS]:
            connection.exec_driver_sql(statement)
        yield connection


def run(connection: Connection, sql: str) -> CursorResult[Any]:
    """The text goes to the driver as it is.

    On PostgreSQL it becomes a cursor's declaration, which admits one SELECT, so it cannot end the transaction.
    """
    return connection.exec_driver_sql(sql, execution_options={"stream_results": True, "no_parameters": True})


def without_password(query: Query, key: str) -> str:
    if query.sqlite_file:
        return query.url
    url = _parsed(query, key).difference_update_query(["password", "sslpassword"])
    return URL.create(
        url.drivername, url.username, None, url.host, url.port, url.database, url.query
    ).render_as_string()


def _parsed(query: Query, key: str) -> URL:
    psycopg = import_extra("psycopg", extra="sql", needed_by=key)
    known = {option.keyword.decode() for option in psycopg.pq.Conninfo.get_defaults()}
    url = DatabaseUrl.parse(query.url)
    # Any other option may be the rest of a password, which the driver would quote.
    has_known_options = all(name in known for name, _ in url.options)
    if has_known_options and "?" not in url.place and "/" not in url.user:
        # The cause would quote the URL.
        with suppress(ArgumentError, ValueError):
            return make_url(url.written()).set(drivername="postgresql+psycopg")
    raise InputError(
        f"{key}: {redacted(query.url)} is no valid URL. Write it like postgresql://USER@HOST:5432/DATABASE, with only "
        "libpq's options after a ?, and put the password in PGPASSWORD."
    )


def _postgresql(query: Query, key: str) -> Engine:
    url = _parsed(query, key)
    engine = create_engine(
        url.set(query={**_TIMEOUTS, "client_encoding": "utf8", **url.query}),
        poolclass=NullPool,
        execution_options={"isolation_level": "REPEATABLE READ", "postgresql_readonly": True},
    )
    event.listen(engine, "connect", _register_loaders)
    return engine


def _register_loaders(connection: Any, _record: object) -> None:
    # It imports psycopg, which a user of SQLite may lack.
    from shardfit.data.sql.instants import InstantLoader

    connection.adapters.register_loader("timestamptz", InstantLoader)


def _sqlite(file: Path, key: str) -> Engine:
    def connect() -> sqlite3.Connection:
        connection = sqlite3.connect(f"{file.as_uri()}?mode=ro", timeout=_LOCK_SECONDS, uri=True)
        # ATTACH and VACUUM INTO would create files, whatever the mode.
        connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
        connection.execute("PRAGMA query_only = ON")
        return connection

    if not file.is_file():
        raise InputError(
            f"{key}: the database {file} does not exist. Check the path; in a config, a relative one starts at the "
            "config file, and an absolute one has four slashes, as in sqlite:////data/shop.db."
        )
    return create_engine("sqlite://", creator=connect, poolclass=NullPool)
