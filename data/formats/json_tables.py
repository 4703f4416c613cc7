"""Tables in JSON: an object on each line, or one array of objects."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardfit.core.errors import InputError
from shardfit.core.limits import LARGEST_JSON_ARRAY
from shardfit.data.formats.python_values import as_array
from shardfit.data.tables.headers import Header
from shardfit.data.tables.table_file import TableFile, in_lists
from shardfit.data.values.rows import Rows, rows_per_block

_ROWS_THAT_NAME_KEYS = 10_000
_ADVICE = 'Give each row as an object such as {"age": 39}: one on each line, or all in one array.'


class _Entry(NamedTuple):
    """One parsed JSON value, with its line or row number and the length of its line."""

    number: int
    record: Any
    characters: int


class JsonFile(TableFile):
    format = "jsonl"

    def _header(self) -> Header:
        return self._header_of(self._keys())

    def _blocks(self) -> Iterator[Rows]:
        """Turn the objects into blocks of rows, and refuse a key that the first rows lack."""
        keys = self._keys()
        unit = self._unit()
        known = set(keys)
        header = self._header_of(keys)
        for block in in_lists(self.records(), rows_per_block(len(keys)), lambda entry: entry.characters):
            for number, record, _ in block:
                if not record.keys() <= known:
                    raise InputError(
                        f"{self}, {unit} {number} has the key {min(record.keys() - known)!r}, which the first "
                        f"{_ROWS_THAT_NAME_KEYS:,} {unit}s lack. Add it to the first {unit}, as null."
                    )
            columns = [as_array([record.get(key) for _, record, _ in block], key) for key in keys]
            rows = Rows(pa.table(columns, names=header.names), str(self), unit, np.array([at for at, _, _ in block]))
            yield header.checked(rows, self.used)

    def _keys(self) -> list[str]:
        """List the keys of the first rows, which are the table's columns."""
        keys: dict[str, None] = {}
        for _, record, _ in islice(self.records(), _ROWS_THAT_NAME_KEYS):
            # pandas saves a table so by default. It would otherwise pass for a single row.
            if not keys and record and all(isinstance(value, list | dict) for value in record.values()):
                raise InputError(f"{self} holds whole columns or tables under its keys. {_ADVICE}")
            keys |= dict.fromkeys(record)
        if not keys:
            raise self._empty()
        return list(keys)

    def _is_array(self) -> bool:
        """Say whether the file is one JSON array, and not an object on each line."""
        with self.open_text() as text:
            return next(filter(None, map(str.lstrip, text)), "").startswith("[")

    def _unit(self) -> str:
        """Return the word by which messages count this file's objects."""
        return "row" if self._is_array() else "line"

    def records(self) -> Iterator[_Entry]:
        """Yield the file's objects with their numbers, and refuse any value that is no object."""
        entries = self._items() if self._is_array() else self._lines()
        for entry in entries:
            if not isinstance(entry.record, dict):
                raise InputError(f"{self}, {self._unit()} {entry.number} is not an object. {_ADVICE}")
            yield entry

    def _lines(self) -> Iterator[_Entry]:
        """Parse each line that is not blank."""
        with self.open_text() as text:
            for number, line in enumerate(text, start=1):
                if line.strip():
                    yield _Entry(number, self._parse(line.rstrip(), number), len(line))

    def _items(self) -> Iterator[_Entry]:
        """Parse the whole file as one array, and return its items. Refuse a file that is too large for that."""
        with self.open_text() as text:
            whole = text.read(LARGEST_JSON_ARRAY + 1)
        if len(whole) > LARGEST_JSON_ARRAY:
            raise InputError(
                f"{self} is a JSON array, which is read whole, and passes the limit of {LARGEST_JSON_ARRAY:,} "
                "characters. Save it as JSON Lines, with one object on each line."
            )
        return (_Entry(number, item, 0) for number, item in enumerate(self._parse(whole, 1), start=1))

    def _parse(self, text: str, first_line: int) -> Any:
        """Parse JSON that starts at `first_line` of the file, with an error that names the line at fault."""
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            line = first_line + error.lineno - 1
            raise InputError(f"{self}, line {line} is not valid JSON: {error.msg}. {_ADVICE}") from error
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{self}, line {first_line} is not valid JSON: it has too many levels or digits. {_ADVICE}"
            ) from error
