"""A cache of converted values for small requests, since Arrow takes as long over one row as over a thousand."""

from collections.abc import Callable
from typing import Any

import pyarrow as pa

_FEW_ROWS = 256
_MOST_VALUES = 20_000
_LONGEST_VALUE = 200
_KINDS = {each.id for each in (pa.string(), pa.large_string(), pa.int64(), pa.float64(), pa.bool_())}


class Memo:
    """A cache for columns in which a value's reading depends on that value alone."""

    def __init__(self) -> None:
        # Each converted value, by column, type and raw value. The type keeps 1, 1.0 and True apart.
        self._known: dict[tuple[str, type, Any], pa.Array] = {}

    def converted(
        self,
        name: str,
        column: pa.ChunkedArray,
        convert: Callable[[], pa.Array],
        only: Callable[[Any], bool] = lambda _: True,
    ) -> pa.Array:
        """Return what `convert` gives for the column, from a cache by value if the column is short and all are known.

        This speeds up small requests, and a long column skips the cache. Of the new values, None is remembered, and the
        short ones that pass `only`. A full cache is emptied.
        """
        if not 0 < len(column) <= _FEW_ROWS or column.type.id not in _KINDS:
            return convert()
        keys = [(name, type(value), value) for value in column.to_pylist()]
        found = [each for each in map(self._known.get, keys) if each is not None]
        if len(found) == len(keys):
            return found[0] if len(found) == 1 else pa.concat_arrays(found)
        results = convert()
        if len(self._known) > _MOST_VALUES:
            self._known.clear()
        for at, key in enumerate(keys):
            _, _, value = key
            if key in self._known:
                continue
            if value is None or (len(str(value)) <= _LONGEST_VALUE and only(value)):
                # A slice alone would keep the other rows in memory.
                self._known[key] = pa.concat_arrays([results[at : at + 1]])
        return results
