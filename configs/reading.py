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
        None, description="For unknown extensions. Unset, csv, or conll for sentences."
    )
    delimiter: str | None = Field(
        None,
        min_length=1,
        max_length=1,
        description="The character between fields. Unset, comma, semicolon, tab or bar is detected.",
    )
    quotes: bool | None = Field(
        None, description="Whether double quotes enclose values. Unset, yes, except in TSV with stray quotes."
    )
    decimal: Literal[".", ","] | None = Field(None, description="The decimal mark. Unset, as in training.")
    dates: DateOrder | None = Field(None, description="How to read 01/02/2024. Unset, detected per column.")
    first_year: int | None = Field(
        None, ge=1000, le=9000, description="The earliest year that two digits stand for. Unset, inferred in training."
    )
    timezone: str | None = Field(
        None, description="The zone, such as Europe/Paris, that times are read in. Unset, training's commonest."
    )
    encoding: str = Field("utf-8", description="The text encoding. The default also reads UTF-16.")
    columns: Words | None = Field(None, description="Column names, for files with no header.")
    skip_lines: int = Field(0, ge=0, description="Lines to skip in each file. Titles are skipped anyway.")
    sheet: str | None = Field(None, description="A workbook's sheet. Unset, the one with the task's columns.")
    duplicates: Literal["copies", "numbered"] = Field(
        "copies", description="Same-named columns are copies, which must agree, or numbered: x, x.1."
    )
    labels: dict[Word, Word] = Field({}, description='Labels to rename: {">50K.": ">50K"}.')
    label_separator: _Sign | Annotated[tuple[_Sign, ...], Field(min_length=1)] = Field(
        ",", description="The sign, or signs, between labels in a multilabel cell."
    )
    missing: Words = Field(
        (), description="Missing values, besides empty cells and, among numbers, NA, null, None, nan and ?."
    )

    def __hash__(self) -> int:
        """Hash the settings by their JSON, since `labels` is a dict and has no hash."""
        return hash(self.model_dump_json())

    @property
    def label_separators(self) -> tuple[str, ...]:
        """The signs between the labels of a multilabel cell, always as a tuple."""
        return (self.label_separator,) if isinstance(self.label_separator, str) else self.label_separator

    def idle_setting(self, *, is_sentences: bool) -> str | None:
        """Return the error's text if a key is set that the files' format has no use for."""
        changed = set(self.changed_keys())
        unused_by_sentences = changed - {"format", "encoding"}
        if is_sentences and unused_by_sentences:
            return f"read.{min(unused_by_sentences)} does nothing for files of sentences. Remove it"
        unused_by_lines = (changed & TABLE_KEYS) - {"skip_lines"}
        if self.format == "lines" and unused_by_lines:
            return f"read.{min(unused_by_lines)} does nothing while read.format is 'lines'. Remove one of them"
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
        """Refuse a name that is no time zone's."""
        try:
            return zoneinfo.ZoneInfo(name).key if name else name
        except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError) as error:
            raise ValueError("Use a zone's name, such as UTC or America/New_York") from error

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str) -> str:
        """Refuse a name that is no text encoding's."""
        try:
            "".encode(name)
        except LookupError as error:
            raise ValueError("Use an encoding's name, such as utf-8, cp1252 or utf-16") from error
        return name
