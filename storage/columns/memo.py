"""What values were converted to before. Arrow takes as long over one row as over a thousand."""

from collections.abc import Callable
from typing import Any

import pyarrow as pa

_FEW_ROWS = 256
_MOST_VALUES = 100_000
_LONGEST_VALUE = 200
_KINDS = {pa.string(), pa.large_string(), pa.int64(), pa.float64(), pa.bool_()}


class Memo:
    """For columns in which a value's reading depends on that value alone."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, type, Any], tuple[Any, pa.DataType]] = {}

    def converted(
        self,
        name: str,
        column: pa.ChunkedArray,
        convert: Callable[[], pa.Array],
        only: Callable[[Any], bool] = lambda _: True,
    ) -> pa.Array:
        """What `convert` gives for the column. It is not called if a few rows hold no value that is new."""
        if not 0 < len(column) <= _FEW_ROWS or column.type not in _KINDS:
            return convert()
        keys = [(name, type(value), value) for value in column.to_pylist()]
        if len(found := list(filter(None, map(self._known.get, keys)))) == len(keys):
            return pa.array([result for result, _ in found], found[0][1], from_pandas=False)
        results = convert()
        if len(self._known) > _MOST_VALUES:
            self._known.clear()
        for key, result in zip(keys, results.to_pylist(), strict=True):
            if key[2] is None or (len(str(key[2])) <= _LONGEST_VALUE and only(key[2])):
                self._known[key] = result, results.type
        return results
