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
_PLAIN = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}


def as_array(values: Sequence[Any], name: str, *, holds_lists: bool = False) -> pa.Array:
    """Of several types, they become text, with the numbers marked as such. A list becomes its JSON, as in a file.

    In a column that `holds_lists`, a string stands for the words in it.
    """
    try:
        if holds_lists:
            return pa.array(map(_as_list, values), pa.list_(pa.string()))
        if len(values) == 1 and type(value := values[0]) is str and len(value) <= _SHORT_WORD:
            return _one_word(value)
        kinds = set(map(type, values)) - {type(None)}
        if int not in kinds or all(abs(value) < 2**53 for value in values if type(value) is int):
            kinds = {float} if kinds <= {int, float} and kinds != {int} else kinds
            if len(kinds) == 1 and (kind := _PLAIN.get(kinds.pop())):
                return pa.array(values, kind, from_pandas=False)
        units = ["" if isinstance(value, float | np.floating | Decimal) else None for value in values]
        return mixed(pa.array(list(map(_as_text, values)), pa.string()), pa.array(units, pa.string()))
    except UnicodeError as error:
        raise InputError(
            f"The column {name!r} has {error.args[1][:60]!r}, which is no valid Unicode. Correct it.", column=name
        ) from error


@lru_cache(maxsize=4096)
def _one_word(word: str) -> pa.Array:
    """Single rows repeat their categories, and making an array is much of their cost."""
    return pa.array([word], pa.string())


def _as_list(value: Any) -> list[str] | None:
    if isinstance(value, LISTS):
        return list(map(str, value))
    return None if (text := _as_text(value)) is None else text.split()


def _as_text(value: Any) -> str | None:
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
