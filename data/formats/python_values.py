"""Python values as a column. None of them is read differently for the types of the others."""

import json
from collections.abc import Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from shardfit.core.errors import InputError
from shardfit.data.values.rows import mixed

LISTS = (list, tuple, set, np.ndarray)
_SHORT_WORD = 100
# A float64 holds every whole number below this.
_EXACT_INTEGERS = 2**53
_PLAIN = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}


def as_array(values: Sequence[Any], name: str, *, holds_lists: bool = False) -> pa.Array:
    """Make an Arrow column of Python values, which keep their type if all have the same plain one.

    Otherwise they become text, and a list its JSON, as in a file. A float or Decimal among them is marked as a stored
    number, by a unit of "". In a column that `holds_lists`, a string stands for the words in it.
    """
    try:
        if holds_lists:
            return pa.array(map(_as_list, values), pa.list_(pa.string()))
        if len(values) == 1 and type(values[0]) is str and len(values[0]) <= _SHORT_WORD:
            return _one_word(values[0])
        if kind := _plain_type(values):
            return pa.array(values, kind, from_pandas=False)
        units = ["" if isinstance(value, float | np.floating | Decimal) else None for value in values]
        return mixed(pa.array(list(map(_as_text, values)), pa.string()), pa.array(units, pa.string()))
    except UnicodeError as error:
        raise InputError(
            f"The column {name!r} has {error.args[1][:60]!r}, which is no valid Unicode. Correct it.", column=name
        ) from error


def _plain_type(values: Sequence[Any]) -> pa.DataType | None:
    """Find the one Arrow type that holds all the values exactly, if there is one."""
    kinds = set(map(type, values)) - {type(None)}
    if int in kinds and any(abs(value) >= _EXACT_INTEGERS for value in values if type(value) is int):
        return None
    if not kinds or kinds == {int, float}:
        return pa.float64()
    return _PLAIN.get(kinds.pop()) if len(kinds) == 1 else None


@lru_cache(maxsize=4096)
def _one_word(word: str) -> pa.Array:
    """Make a column of one word, once. Single rows repeat their categories, and an array is costly to make."""
    return pa.array([word], pa.string())


def _as_list(value: Any) -> list[str] | None:
    """Turn a value into a list of texts: a list's members, or the words of anything else.

    A missing value gives None.
    """
    if isinstance(value, LISTS):
        return list(map(str, value))
    text = _as_text(value)
    return None if text is None else text.split()


def _as_text(value: Any) -> str | None:
    """Write a value as a text file would have it, or return None if it is missing."""
    if isinstance(value, (*LISTS, dict)):
        return json.dumps(value if isinstance(value, dict) else list(value), ensure_ascii=False, default=str)
    if value is None or value is pd.NA or value != value:  # NaN
        return None
    # As a column of their own type gives them.
    if isinstance(value, np.timedelta64):
        return str(pd.Timedelta(value))
    if isinstance(value, float | np.floating) and value.is_integer() and abs(float(value)) < 2**63:
        return str(int(value))
    return str(value).lower() if isinstance(value, bool | np.bool_) else str(value)
