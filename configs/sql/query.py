"""A query, which may stand wherever a table's files do."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError, ValidationInfo, model_validator

from shardfit.configs.section import Locations, Section, base_of
from shardfit.core.errors import InputError, listed
from shardfit.core.locations import anchored, redacted

_FILE = re.compile(r"(sqlite|duckdb)(?:\+\w+)?:///(?!:memory:$)(.+)", re.DOTALL)
_SERVER = re.compile(r"\w+(?:\+\w+)?://\S*")
# A query's URL may have any dialect. These are the ones that are told from a filesystem's without a query beside them.
_KNOWN = re.compile(r"(postgres(ql)?|sqlite|duckdb|mysql|mariadb|mssql|oracle|snowflake|bigquery|trino)(\+\w+)?://")
_LOCATIONS: TypeAdapter[tuple[str, ...]] = TypeAdapter(Locations)


class Query(Section):
    """One SELECT, and the database that runs it. No message quotes a URL that is refused: it may be a password."""

    sql: str
    url: str = Field(repr=False)

    @classmethod
    def of(cls, given: object, key: str) -> Self:
        """Check a query that was given outside a config. `key` names it in the error."""
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise InputError(f"{key}: {error.errors()[0]['msg'].removeprefix('Value error, ')}.") from None

    @property
    def file(self) -> Path | None:
        """The database's file, for SQLite and DuckDB."""
        return database_file(self.url)

    @model_validator(mode="before")
    @classmethod
    def _check_and_anchor(cls, given: Any, info: ValidationInfo) -> Any:
        """Check both keys, and make the path of a database file absolute."""
        if not isinstance(given, Mapping):
            return given
        if set(given) != set(cls.model_fields):
            raise ValueError(
                f"a query has the keys sql and url, but this has {listed(list(map(str, given))) or 'none'}. Write it "
                "like {sql: SELECT * FROM orders, url: postgresql://USER@HOST/DB}, with any password in PGPASSWORD"
            )
        sql = given["sql"]
        if not isinstance(sql, str) or not sql.strip() or "\0" in sql:
            raise ValueError(f"sql is {sql!r}. Give the text of one SELECT")
        try:
            return {"sql": sql, "url": database_url(str(given["url"]), base_of(info))}
        except ValueError as error:
            raise ValueError(f"url {error}") from None


def database_url(url: str, base: Path) -> str:
    """Check a database's URL, and make a file's path in it absolute."""
    if found := _FILE.fullmatch(url):
        dialect, path = found.groups()
        return f"{dialect}:///{anchored(path, base)}"
    if not _SERVER.fullmatch(url):
        raise ValueError(
            "names no database. Write it as SQLAlchemy does, with no spaces: like postgresql://USER@HOST/DATABASE or "
            "sqlite:///FILE"
        )
    return url


def database_file(url: str) -> Path | None:
    """Return the file of a SQLite or DuckDB database."""
    found = _FILE.fullmatch(url)
    return Path(found[2]) if found else None


def _files_or_query(given: Any, info: ValidationInfo) -> Any:
    """Check a value as either files or a query. Left to the union, a slip would get the errors of both."""
    if isinstance(given, Mapping | Query):
        return Query.model_validate(given, context=info.context)
    locations = given if isinstance(given, list | tuple) else [given]
    if any(isinstance(each, Mapping | Query) for each in locations):
        raise ValueError("A query cannot be in a list. Give one, and join several with UNION ALL")
    if any(is_database(str(each)) for each in locations):
        raise ValueError("That is a database. Write it like {sql: SELECT * FROM orders, url: URL}")
    return _LOCATIONS.validate_python(given, context=info.context)


def input_of(location: str, sql: str | None) -> str | Query:
    """Make a location or a query of a command's INPUT and --sql."""
    if sql is not None:
        return Query.of({"sql": sql, "url": location}, "--sql")
    if is_database(location):
        shown = redacted(location, location)
        raise InputError(f'{shown} is a database. Add the query, as in --sql "SELECT * FROM orders".')
    return location


def is_database(location: str) -> bool:
    """Tell whether a location starts with the scheme of a well-known database."""
    return bool(_KNOWN.match(location))


FilesOrQuery = Annotated[tuple[str, ...] | Query, BeforeValidator(_files_or_query)]
