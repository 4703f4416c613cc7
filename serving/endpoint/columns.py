"""A task's input columns as JSON has them, and the checks on a request's rows that come before reading them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardfit.core.errors import InputError, did_you_mean
from shardfit.data.columns.layout import layout_of
from shardfit.data.tables.headers import Header
from shardfit.learning.inputs.readings import NumberForm
from shardfit.learning.inputs.table_features import Features
from shardfit.learning.networks.task_schema import TaskSchema

Row = dict[str, Any]

_SCALARS = frozenset({str, int, float, bool, type(None)})
_MOST_EXAMPLES = 20


@dataclass(frozen=True)
class InputColumn:
    """One input column as JSON has it.

    `entry_type` is set for a column that has a list with an entry for each token. `held_lists` says that some of a
    category's values were arrays in training, as a database's may be.
    """

    name: str
    json_type: str
    description: str
    examples: Sequence[Any]
    entry_type: type | None = None
    held_lists: bool = False

    def json_schema(self) -> dict[str, Any]:
        """Describe the values that the column accepts, as a JSON Schema for the API's documentation.

        With `entry_type`, the column is a sentence: a list with an entry for each token, or one string. With
        `held_lists`, it is a category that had arrays among its values in training, so it takes those too.
        """
        known = {"description": self.description, "examples": list(self.examples[:_MOST_EXAMPLES])}
        if self.entry_type:
            return {"type": ["array", "string"], "items": {"type": self.json_type}, **known}
        if self.held_lists:
            return {"type": [self.json_type, "array", "null"], **known}
        return {"type": [self.json_type, "null"], **known}

    def fault_of(self, value: Any) -> str | None:
        """Say what is wrong with the JSON type of a value, if anything.

        A column with an `entry_type` takes a list with one such entry for each token, or a string. Any other takes a
        single value, since a list or an object would be read as a new category. A list passes there only if the column
        `held_lists` in training.
        """
        if self.entry_type is None:
            fits = type(value) in _SCALARS or (self.held_lists and type(value) is list)
            return None if fits else f"needs one {self.json_type} or null, not a list or an object"
        if isinstance(value, str) or (isinstance(value, list) and all(type(each) is self.entry_type for each in value)):
            return None
        return f"needs a list with one {self.json_type} for each token"


class InputColumns:
    """A task's input columns, with an `example` row."""

    def __init__(self, schema: TaskSchema) -> None:
        self.layout = layout_of(schema, schema.settings)
        self.are_sentences = schema.settings.kind.inputs.is_sentence
        found = {each.name: each for each in self._describe(schema)}
        self.all = [found[name] for name in self.layout.input_columns]
        self.example: Row = {each.name: each.examples[0] for each in self.all}
        # Words are padded to the longest text beside them, which moves the last digits of the outputs.
        self.depend_on_neighbours = self.are_sentences or bool(self.layout.text_columns)

    def checked(self, rows: Sequence[Any]) -> list[Row]:
        """Refuse rows of the wrong form, and return the rows with the model's columns alone."""
        return [self._checked(row, number) for number, row in enumerate(rows)]

    def _checked(self, row: Any, number: int) -> Row:
        """Check that one row of a request has every column in a fitting JSON type, and drop its other keys."""
        if not isinstance(row, dict):
            raise InputError(f"Row {number} is no JSON object. Write it as {{COLUMN: VALUE}}.", row=number)
        if not row.keys() >= self.example.keys():
            row = self._respelt(row, number)
        for column in self.all:
            if fault := column.fault_of(row[column.name]):
                raise InputError(f"Row {number}: the column {column.name!r} {fault}.", row=number, column=column.name)
        return {name: row[name] for name in self.example}

    def _respelt(self, row: Row, number: int) -> Row:
        """Match a row's keys to the columns, as a file's header is matched.

        An absent column is refused, since a new champion may need more columns than its callers send.
        """
        names = Header.of(list(row), f"Row {number}", self.example, self.layout.settings.read).names
        row = dict(zip(names, row.values(), strict=True))
        for name in self.example:
            if name in row:
                continue
            slip = did_you_mean(name, row.keys() - self.example.keys()).replace("Did you mean", "Is it misspelt as")
            raise InputError(
                f"Row {number} lacks the column {name!r}.{slip} Add it, with null for a missing value.",
                row=number,
                column=name,
            )
        return row

    def _describe(self, schema: TaskSchema) -> Iterator[InputColumn]:
        """Yield the JSON type, a description and examples of each column that the task may read."""
        if self.are_sentences:
            yield InputColumn("tokens", "string", "The words of a sentence.", [["a", "sentence"]], str)
            yield InputColumn("heads", "integer", "The index of each token's head, or -1.", [[1, -1]], int)
            for name in self.layout.categories:
                yield InputColumn(name, "string", "A tag for each token.", [[self.layout.known[name][-1]] * 2], str)
        yield from (InputColumn(name, "string", "Free text.", ["some text"]) for name in self.layout.text_columns)
        if isinstance(schema.features, Features):
            yield from _table_columns(schema.features)


def _table_columns(features: Features) -> Iterator[InputColumn]:
    """Describe a table's columns, each with its JSON type and examples.

    Booleans and durations are among the numbers too, so they come twice, and the caller keeps the later description. A
    category is an integer if all its levels are, and also takes arrays if it had some in training.
    """
    readings = features.readings
    means = {each.name: each.mean for each in features.numbers}
    for name, mean in means.items():
        yield InputColumn(name, "number", _describe_number(readings.form_of(name)), [float(f"{mean:.4g}")])
    yield from (InputColumn(name, "boolean", "True or false.", [True]) for name in readings.booleans)
    yield from (InputColumn(name, "string", "A time or a duration.", ["00:05:00"]) for name in readings.durations)
    for date in readings.dates:
        day = np.datetime64(int(means.get(date.parts[0], 0)), "D")
        yield InputColumn(date.name, "string", "A date, or a date and time.", [str(day)])
    for column in features.categories:
        levels = [each for each in column.levels if each]
        description = "A category. A new one is read as unknown."
        if levels and all(re.fullmatch(r"0|-?[1-9]\d{0,14}", each) for each in levels):
            yield InputColumn(column.name, "integer", description, list(map(int, levels)))
        else:
            held_lists = any(each.startswith("[") and each.endswith("]") for each in levels)
            yield InputColumn(column.name, "string", description, levels or [None], held_lists=held_lists)


def _describe_number(form: NumberForm) -> str:
    """Describe a column of numbers for the API's documentation, with its unit, which a bare number is taken in."""
    words = ["A fraction, so 12% is 0.12." if form.unit == "%" else "A number."]
    if unit := f"{form.unit.replace('%', '')} {form.suffix}".strip():
        words.append(f"Its unit is {unit!r}.")
    return " ".join(words)
