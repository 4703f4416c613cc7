"""Writing predictions into a table of a database. Each row names its input, so that a rerun can replace it."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import sqlalchemy as sa
from sqlalchemy.dialects import mysql
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.schema import CreateColumn, ExecutableDDLElement
from sqlalchemy.sql.compiler import DDLCompiler
from sqlalchemy.types import TypeEngine

from shardfit.core.cancellation import stop_if_cancelled
from shardfit.core.errors import InputError
from shardfit.core.locations import redacted
from shardfit.data.sql.connections import Database

# A table is shardfit's if it has this column.
INPUT = "shardfit_input"

_CELLS_PER_INSERT = 30_000
_MYSQL = ("mysql", "mariadb")
_IGNORING_CASE = (*_MYSQL, "mssql")
_IGNORING_ASCII_CASE = ("sqlite", "duckdb")
_TEXT = sa.Text().with_variant(mysql.LONGTEXT(collation="utf8mb4_bin"), *_MYSQL)
# Arrow's other types are written as text.
_TYPES: dict[Callable[[pa.DataType], bool], Callable[[Any], TypeEngine[Any]]] = {
    pa.types.is_boolean: lambda _: sa.Boolean(),
    pa.types.is_integer: lambda _: sa.BigInteger(),
    pa.types.is_floating: lambda _: sa.Double(),
    pa.types.is_decimal: lambda kind: sa.Numeric(38, kind.scale),
    pa.types.is_date: lambda _: sa.Date(),
    pa.types.is_timestamp: lambda kind: sa.DateTime(bool(kind.tz)).with_variant(mysql.DATETIME(fsp=6), *_MYSQL),
}


class PredictionTable:
    """A table that shardfit has made, or is about to."""

    def __init__(self, database: Database, name: str) -> None:
        if not name.strip() or "\0" in name:
            raise InputError(f"The table's name is {name!r}. Give one such as scored.")
        self._database = database
        self._name = name

    def __str__(self) -> str:
        return f"{self._name!r} in {redacted(self._database.url)}"

    def check(self) -> None:
        """Refuse a database that cannot be reached, and a table that shardfit did not make."""
        with self._transaction() as connection:
            self._present_columns(connection)

    def replace(self, inputs: Sequence[str], schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
        """In one transaction, remove the rows that came from these inputs, and add the new ones."""
        # With keys of their own, the columns' names reach no parameter of a statement.
        columns = [
            sa.Column(field.name, _sql_type(field.type), key=f"c{place}", quote=True)
            for place, field in enumerate(schema)
        ]
        options: dict[str, Any] = {"quote": True, "mysql_engine": "InnoDB", "mysql_charset": "utf8mb4"}
        table = sa.Table(self._name, sa.MetaData(), *columns, **options)
        with self._transaction() as connection:
            # MySQL commits at each change of a table, so these come before any change of rows.
            self._make_room(connection, table)
            for name in inputs:
                connection.execute(table.delete().where(columns[schema.get_field_index(INPUT)] == name))
            for rows in tables:
                for batch in rows.to_batches(_CELLS_PER_INSERT // len(columns) + 1):
                    stop_if_cancelled()
                    self._database.insert(connection, table, [_values(column) for column in batch.columns])

    def _make_room(self, connection: sa.Connection, table: sa.Table) -> None:
        """Create the table, or add the columns that it lacks, such as that of a new class."""
        names: dict[str, str] = {}
        for column in table.columns:
            self._require_a_short_name(column.name, connection)
            twin = names.setdefault(_as_compared(column.name, connection), column.name)
            if twin != column.name:
                raise InputError(
                    f"The columns {twin!r} and {column.name!r} differ only by case, so the table {self} cannot have "
                    "both. Spell the inputs' columns alike, or if these are two classes, write to a file."
                )
        present = {_as_compared(name, connection) for name in self._present_columns(connection)}
        if not present:
            table.create(connection)
            return
        for column in table.columns:
            if _as_compared(column.name, connection) not in present:
                connection.execute(_AddColumn(column))

    def _present_columns(self, connection: sa.Connection) -> list[str]:
        """List the table's columns, or none if it is not there. A table that shardfit did not make is refused."""
        self._require_a_short_name(self._name, connection)
        if not sa.inspect(connection).has_table(self._name):
            return []
        table = sa.Table(self._name, sa.MetaData(), quote=True)
        names = list(connection.execute(sa.select(sa.text("*")).select_from(table).where(sa.false())).keys())
        if INPUT not in names:
            raise InputError(f"The table {self} was not made by shardfit, and is left as it is. Name another table.")
        return names

    def _require_a_short_name(self, name: str, connection: sa.Connection) -> None:
        """Refuse a name that is too long for the database. PostgreSQL would cut it without a word."""
        most = connection.dialect.max_identifier_length
        if len(name.encode()) > most:
            raise InputError(f"The name {name!r} is longer than the {most} bytes that the database allows. Shorten it.")

    @contextmanager
    def _transaction(self) -> Iterator[sa.Connection]:
        """Begin a writing transaction, with one clear error for any of the driver's."""
        connection = None
        try:
            with self._database.writing() as connection:
                yield connection
        except DBAPIError as error:
            if connection is None:
                raise InputError(self._database.unreachable(error)) from None
            fix = "Check this user's rights, or name a new table"
            if error.connection_invalidated or self._database.is_conflict(error):
                fix = "Run the same command again"
            raise InputError(f"Cannot write the table {self}: {self._database.reason(error)}. {fix}.") from None


class _AddColumn(ExecutableDDLElement):
    """The statement ALTER TABLE ... ADD, which SQLAlchemy lacks."""

    def __init__(self, column: sa.Column[Any]) -> None:
        self.column = column


@compiles(_AddColumn)
def _compile_add_column(element: _AddColumn, compiler: DDLCompiler, **options: Any) -> str:
    """Write the SQL of an `_AddColumn` in the database's dialect. SQLAlchemy calls it."""
    table = compiler.preparer.format_table(element.column.table)
    return f"ALTER TABLE {table} ADD {compiler.process(CreateColumn(element.column), **options)}"


def _as_compared(name: str, connection: sa.Connection) -> str:
    """Write a quoted column's name in the form in which this database tells it from others."""
    dialect = connection.dialect.name
    if dialect in _IGNORING_ASCII_CASE:
        return name.encode().lower().decode()
    # The method of SQLAlchemy's quoted names would keep their case.
    return str.lower(name) if dialect in _IGNORING_CASE else name


def _sql_type(kind: pa.DataType) -> TypeEngine[Any]:
    """Choose the SQL type for an Arrow type, and text if there is no better one."""
    for is_such, make in _TYPES.items():
        if is_such(kind):
            return make(kind)
    return _TEXT


def _values(column: pa.Array) -> list[Any]:
    """Give the values of a column in a form that every driver takes."""
    if pa.types.is_timestamp(column.type):
        # Not every database keeps a zone.
        column = column.cast(pa.timestamp("us", "UTC" if column.type.tz else None), safe=False)
    values = column.to_pylist()
    if _sql_type(column.type) is _TEXT:
        return [_as_text(value) for value in values]
    # NaN is the one value that differs from itself.
    return [value if value == value else None for value in values]


def _as_text(value: Any) -> str | None:
    """Write a value for a column of text: lists and dicts as JSON, and None as it is."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)
