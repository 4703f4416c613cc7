"""The settings for reading a task's files."""

import zoneinfo
from typing import Annotated, Literal

from pydantic import Field, field_validator

from shardfit.configs.section import Section, Word, Words

TableFormat = Literal["csv", "tsv", "parquet", "jsonl", "xlsx", "xls", "ods"]
DateOrder = Literal["day_first", "month_first", "year_first"]
SentenceFormat = Literal["conll", "conllu", "lines"]
_Sign = Annotated[str, Field(min_length=1)]

# They describe a table, and so are not handed on to a file of plain lines.
TABLE_KEYS = {"delimiter", "quotes", "columns", "skip_lines", "sheet", "duplicates"}


class ReadConfig(Section):
    """How a task's files are read."""

    format: TableFormat | SentenceFormat | None = Field(
        None,
        description="The format of files whose extension names none. "
        "Unset, it is csv for tables and conll for sentences.",
    )
    delimiter: str | None = Field(
        None,
        min_length=1,
        max_length=1,
        description="The character between fields. Unset, it is the comma, semicolon, tab or bar that each file uses.",
    )
    quotes: bool | None = Field(
        None,
        description="Whether double quotes enclose values. Unset, they do, except in a tab-separated file that "
        "has them loose in its text.",
    )
    decimal: Literal[".", ","] | None = Field(
        None,
        description="The decimal mark of numbers that are written as text. Unset, it is the one that training showed.",
    )
    dates: DateOrder | None = Field(
        None,
        description="How to read a date such as 01/02/2024 or 24-01-31. Unset, it is the order that its column shows.",
    )
    first_year: int | None = Field(
        None,
        ge=1000,
        le=9000,
        description="The earliest year that two digits stand for. Unset, it follows from the years in training.",
    )
    timezone: str | None = Field(
        None,
        description="The zone, such as Europe/Paris, of times that name none. Others are converted to it. "
        "Unset, it is the commonest zone in training.",
    )
    encoding: str = Field("utf-8", description="The encoding of text files. The default also reads UTF-16.")
    columns: Words | None = Field(None, description="The column names, for files with no header.")
    skip_lines: int = Field(
        0, ge=0, description="Lines to skip at the top of each file. A title above the header needs no setting."
    )
    sheet: str | None = Field(
        None, description="The sheet of a workbook. Unset, it is the only one that has the task's columns."
    )
    duplicates: Literal["copies", "numbered"] = Field(
        "copies",
        description="Columns with the same name are copies, which must agree, or are numbered as x, x.1 and x.2.",
    )
    labels: dict[Word, Word] = Field(
        {}, description='Labels to read as others, such as {">50K.": ">50K"}, in every file of the task.'
    )
    label_separator: _Sign | Annotated[tuple[_Sign, ...], Field(min_length=1)] = Field(
        ",", description="What stands between the labels in a cell of a multilabel task, or a list of such signs."
    )
    missing: Words = Field(
        (),
        description="Values that mean missing in any column. Empty cells always do, and so do NA, null, "
        "None, nan and ? in a column of numbers.",
    )

    def __hash__(self) -> int:
        return hash(self.model_dump_json())

    @property
    def label_separators(self) -> tuple[str, ...]:
        return (self.label_separator,) if isinstance(self.label_separator, str) else self.label_separator

    def idle_setting(self, *, is_sentences: bool) -> str | None:
        """What to say, if a key is set that the files' format has no use for."""
        changed = set(self.changed_keys())
        if is_sentences and (idle := changed - {"format", "encoding"}):
            return f"read.{min(idle)} does nothing for files of sentences. Remove it"
        if self.format == "lines" and (idle := changed & TABLE_KEYS - {"skip_lines"}):
            return f"read.{min(idle)} does nothing while read.format is 'lines'. Remove one of them"
        return None

    @field_validator("delimiter", mode="before")
    @classmethod
    def _accept_names_for_a_tab(cls, given: object) -> object:
        return "\t" if given in ("tab", "\\t") else given

    @field_validator("delimiter")
    @classmethod
    def _check_delimiter(cls, character: str | None) -> str | None:
        if character in ('"', "\r", "\n"):
            raise ValueError("Use a character other than a quote or a line's end")
        return character

    @field_validator("timezone")
    @classmethod
    def _check_timezone(cls, name: str | None) -> str | None:
        try:
            return name and zoneinfo.ZoneInfo(name).key
        except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError) as error:
            raise ValueError("Use a zone's name, such as UTC or America/New_York") from error

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str) -> str:
        try:
            "".encode(name)
        except LookupError as error:
            raise ValueError("Use an encoding's name, such as utf-8, cp1252 or utf-16") from error
        return name
