"""A transaction that only reads, and one that writes, on any database that SQLAlchemy has a driver for."""

import os
import sqlite3
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
from sqlalchemy import (
    URL,
    Column,
    Connection,
    CursorResult,
    Engine,
    MetaData,
    NullPool,
    Table,
    create_engine,
    event,
    make_url,
)
from sqlalchemy.exc import ArgumentError, DBAPIError, NoSuchModuleError

from shardfit.configs.sql.query import Query, database_file
from shardfit.configs.sql.urls import DatabaseUrl
from shardfit.core.errors import InputError
from shardfit.core.extras import import_extra
from shardfit.core.locations import redacted

_LOCK_SECONDS = 60
_CONNECT_SECONDS = 15
# Without these, a server that falls silent would hold the night up for hours.
_KEEPALIVES = {"keepalives_idle": "60", "keepalives_interval": "10", "keepalives_count": "6"}


class Database:
    """Any database that SQLAlchemy has a driver for. `key` names its setting, for messages."""

    password_variable: str | None = "SHARDFIT_DB_PASSWORD"
    example = "DIALECT+DRIVER://USER@HOST/DATABASE"
    # The statements that begin each kind of transaction.
    before_reading: tuple[str, ...] = ()
    before_writing: tuple[str, ...] = ()

    def __init__(self, url: str, key: str) -> None:
        self.url = url
        self.key = key

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """Begin a transaction that is never committed."""
        with self._engine(writes=False).connect() as connection:
            for statement in self.before_reading:
                connection.exec_driver_sql(statement)
            yield connection

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        """Begin a transaction that is committed unless there is an error."""
        with self._engine(writes=True).begin() as connection:
            for statement in self.before_writing:
                connection.exec_driver_sql(statement)
            yield connection

    def run(self, connection: Connection, sql: str) -> CursorResult[Any]:
        """Hand the text to the driver as it is.

        On PostgreSQL it becomes a cursor's declaration, which admits one SELECT, so it cannot end the transaction.
        """
        return connection.exec_driver_sql(sql, execution_options={"stream_results": True, "no_parameters": True})

    def insert(self, connection: Connection, table: Table, columns: Sequence[list[Any]]) -> None:
        """Add rows, which are given as a list of values for each of the table's columns."""
        keys = table.columns.keys()
        connection.execute(table.insert(), [dict(zip(keys, row, strict=True)) for row in zip(*columns, strict=True)])

    def is_conflict(self, error: DBAPIError) -> bool:
        """Whether another session was in the way, so that a second try may work."""
        return False

    def without_password(self) -> str:
        """Return the URL with its driver, and without any secret."""
        driver = self._parsed_url().drivername
        url = make_url(DatabaseUrl.parse(self.url).without_passwords().written())
        return url.set(drivername=driver).render_as_string()

    def reason(self, error: DBAPIError) -> str:
        """Give the driver's own words, less the lines that point into the statement."""
        lines = [line.strip() for line in str(error.orig).splitlines() if not line.startswith("LINE ")]
        return redacted(" ".join(line for line in lines if line.strip("^")), self.url).rstrip(".")

    def unreachable(self, error: DBAPIError) -> str:
        """Word a failure to connect."""
        text = (
            f"{self.key}: cannot connect to {redacted(self.url)}: {self.reason(error)}. Check the address and your "
            "access to it."
        )
        if self.password_variable is None:
            return text
        return (
            f"{text} The password goes in {self.password_variable}, in the environment or in the block that "
            "credentials names."
        )

    def _engine(self, *, writes: bool) -> Engine:
        """Create the engine for reading or for writing. Each dialect adds its own options."""
        return self._create_engine(self._with_password(self._parsed_url()))

    def _create_engine(self, url: URL, **options: Any) -> Engine:
        """Create an engine, with one clear error for a missing driver or a bad URL."""
        try:
            return create_engine(url, poolclass=NullPool, **options)
        except NoSuchModuleError:
            raise InputError(
                f"{self.key}: SQLAlchemy has no driver for {url.drivername!r}. Check the start of the URL, or install "
                "that database's package for SQLAlchemy."
            ) from None
        except ImportError as error:
            raise InputError(
                f"{self.key}: the driver for {url.drivername!r} needs the package {error.name}. Install it."
            ) from None
        except (ArgumentError, TypeError, ValueError):
            raise self._invalid_url() from None

    def _with_password(self, url: URL) -> URL:
        """Give a URL that has no password the one in this dialect's environment variable."""
        return url.set(password=url.password or os.environ.get(self.password_variable or ""))

    def _parsed_url(self) -> URL:
        """Parse the URL, or raise an error that quotes no part of a password."""
        url = DatabaseUrl.parse(self.url)
        if self._has_sound_options(url) and "?" not in url.place and "/" not in url.user:
            # The cause would quote the URL.
            with suppress(ArgumentError, ValueError):
                return make_url(url.written())
        raise self._invalid_url()

    def _has_sound_options(self, url: DatabaseUrl) -> bool:
        """Say whether the URL's options are safe to hand to the driver, whose errors quote them.

        One with an @ may be the rest of a password that holds a ?.
        """
        return not any("@" in name + value for name, value in url.without_passwords().options)

    def _invalid_url(self) -> InputError:
        """Build the error for a malformed URL, with any password hidden."""
        return InputError(
            f"{self.key}: {redacted(self.url)} is no valid URL. Write it like {self.example}, with only the driver's "
            f"options after a ?, and put the password in {self.password_variable}."
        )


class _PostgreSQL(Database):
    password_variable = "PGPASSWORD"
    example = "postgresql://USER@HOST:5432/DATABASE"
    # Values must not depend on how the server likes to print them, and the plan is for all rows, not the first.
    before_reading = (
        "SET LOCAL DateStyle = ISO",
        "SET LOCAL IntervalStyle = postgres",
        "SET LOCAL extra_float_digits = 3",
        "SET LOCAL cursor_tuple_fraction = 1",
    )
    # A conflict with recovery, a deadlock, lock_timeout and too old a snapshot.
    _CONFLICTS = ("40001", "40P01", "55P03", "72000")

    def is_conflict(self, error: DBAPIError) -> bool:
        """Say whether the error's SQLSTATE shows that another session was in the way."""
        return getattr(error.orig, "sqlstate", None) in self._CONFLICTS

    def _engine(self, *, writes: bool) -> Engine:
        """Create an engine with timeouts, whose transactions read one snapshot or write serializably."""
        url = self._parsed_url()
        defaults = {"connect_timeout": str(_CONNECT_SECONDS), **_KEEPALIVES, "client_encoding": "utf8"}
        options: dict[str, Any] = {"isolation_level": "REPEATABLE READ", "postgresql_readonly": True}
        if writes:
            # Of two runs that write the same rows at once, one must fail.
            options = {"isolation_level": "SERIALIZABLE"}
        engine = self._create_engine(url.set(query={**defaults, **url.query}), execution_options=options)
        event.listen(engine, "connect", _register_loaders)
        return engine

    def _parsed_url(self) -> URL:
        """Parse the URL, and choose psycopg as its driver."""
        return super()._parsed_url().set(drivername="postgresql+psycopg")

    def _has_sound_options(self, url: DatabaseUrl) -> bool:
        """Say whether libpq knows all of the URL's options. An unknown one may be the rest of a password."""
        psycopg = import_extra("psycopg", extra="sql", needed_by=self.key)
        known = {option.keyword.decode() for option in psycopg.pq.Conninfo.get_defaults()}
        return all(name in known for name, _ in url.options)


class _MySQL(Database):
    password_variable = "MYSQL_PWD"
    example = "mysql://USER@HOST:3306/DATABASE"
    # For the whole session, since a statement such as DROP would end a single transaction and then run.
    before_reading = (
        "SET SESSION time_zone = '+00:00'",
        "SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY",
        "START TRANSACTION WITH CONSISTENT SNAPSHOT",
    )
    # Unless it is strict, the server cuts a value that does not fit.
    before_writing = (
        "SET SESSION time_zone = '+00:00', sql_mode = CONCAT_WS(',', NULLIF(@@sql_mode, ''), 'STRICT_ALL_TABLES')",
        "SET SESSION TRANSACTION ISOLATION LEVEL SERIALIZABLE",
    )
    # A lock's timeout, a deadlock, and a table that was truncated or rebuilt after the snapshot.
    _CONFLICTS = (1205, 1213, 1412)

    def is_conflict(self, error: DBAPIError) -> bool:
        """Say whether the driver's error code shows that another session was in the way."""
        return any(code in self._CONFLICTS for code in getattr(error.orig, "args", ())[:1])

    def _engine(self, *, writes: bool) -> Engine:
        """Create an engine that by default has a timeout for connecting, and full Unicode."""
        url = self._with_password(self._parsed_url())
        if url.drivername.endswith("+pymysql"):
            import_extra("pymysql", extra="sql", needed_by=self.key)
        defaults = {"connect_timeout": str(_CONNECT_SECONDS), "charset": "utf8mb4"}
        return self._create_engine(url.set(query={**defaults, **url.query}))

    def _parsed_url(self) -> URL:
        """Parse the URL, and choose PyMySQL if it names no driver."""
        url = super()._parsed_url()
        return url if "+" in url.drivername else url.set(drivername="mysql+pymysql")


class _FileDatabase(Database):
    """A database that is one local file."""

    password_variable = None

    def without_password(self) -> str:
        return self.url

    def _file(self, *, must_exist: bool) -> Path:
        """Return the path of the database's file, and refuse a missing one if it `must_exist`."""
        file = database_file(self.url)
        if file is None or (must_exist and not file.is_file()):
            scheme = self.url.partition(":")[0]
            raise InputError(
                f"{self.key}: the database {file or redacted(self.url)} does not exist. Check the path; in a config, a "
                f"relative one starts at the config file, and an absolute one has four slashes, as in "
                f"{scheme}:////data/shop.db."
            )
        return file


class _SQLite(_FileDatabase):
    before_reading = ("BEGIN",)
    before_writing = ("BEGIN IMMEDIATE",)

    def is_conflict(self, error: DBAPIError) -> bool:
        """Say whether the error is that another process holds the database's lock."""
        return getattr(error.orig, "sqlite_errorname", "").startswith("SQLITE_BUSY")

    def _engine(self, *, writes: bool) -> Engine:
        """Create an engine that waits for locks. Unless it `writes`, its connections can change no file."""
        file = self._file(must_exist=not writes)

        def connect() -> sqlite3.Connection:
            if writes:
                return sqlite3.connect(file, timeout=_LOCK_SECONDS)
            connection = sqlite3.connect(f"{file.as_uri()}?mode=ro", timeout=_LOCK_SECONDS, uri=True)
            # ATTACH and VACUUM INTO would create files, whatever the mode.
            connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
            connection.execute("PRAGMA query_only = ON")
            return connection

        return create_engine("sqlite://", creator=connect, poolclass=NullPool)


class _DuckDB(_FileDatabase):
    def run(self, connection: Connection, sql: str) -> CursorResult[Any]:
        """Refuse all but one SELECT, since COPY writes files even from a database that is read-only."""
        duckdb = import_extra("duckdb", extra="duckdb", needed_by=self.key)
        # Running it then gives the error.
        with suppress(duckdb.ParserException):
            if [each.type for each in duckdb.extract_statements(sql)] != [duckdb.StatementType.SELECT]:
                raise InputError(f"{self.key}: the query is not one SELECT. Give one; the connection only reads.")
        return super().run(connection, sql)

    def insert(self, connection: Connection, table: Table, columns: Sequence[list[Any]]) -> None:
        """Hand the rows over as Arrow, since DuckDB is slow to bind single values."""
        keys = table.columns.keys()
        view = Table(f"rows_{uuid.uuid4().hex}", MetaData(), *(Column(key) for key in keys))
        driver: Any = connection.connection.driver_connection
        driver.register(view.name, pa.table(list(columns), names=keys))
        connection.execute(table.insert().from_select(keys, view.select()))
        driver.unregister(view.name)

    def _engine(self, *, writes: bool) -> Engine:
        """Create an engine that is read-only unless it `writes`. A query may also use :memory: in place of a file."""
        import_extra("duckdb_engine", extra="duckdb", needed_by=self.key)
        if self.url.endswith(":///:memory:") and not writes:
            return self._create_engine(make_url(self.url))
        url = URL.create("duckdb", database=str(self._file(must_exist=not writes)))
        return self._create_engine(url, connect_args={"read_only": not writes})


_DATABASES: dict[str, type[Database]] = {
    "postgres": _PostgreSQL,
    "postgresql": _PostgreSQL,
    "mysql": _MySQL,
    "mariadb": _MySQL,
    "sqlite": _SQLite,
    "duckdb": _DuckDB,
}


def database_at(url: str, key: str) -> Database:
    """Return the database that a URL names, with what is known of its dialect."""
    dialect = url.partition(":")[0].partition("+")[0]
    return _DATABASES.get(dialect, Database)(url, key)


def without_password(query: Query, key: str) -> str:
    """Return a query's URL without any secret. `key` names its setting, for messages."""
    return database_at(query.url, key).without_password()


def _register_loaders(connection: Any, _record: object) -> None:
    """Make a new psycopg connection load `timestamptz` values with InstantLoader, which copes with the year 9999."""
    # It imports psycopg, which a user of SQLite may lack.
    from shardfit.data.sql.instants import InstantLoader

    connection.adapters.register_loader("timestamptz", InstantLoader)
