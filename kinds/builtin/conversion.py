"""From a file's cells to typed rows."""

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import pyarrow as pa
from pydantic_core import to_jsonable_python

from shardfit.core.overlap import overlapped
from shardfit.data.columns.data_warnings import FileRemarks
from shardfit.data.columns.label_lists import LabelListLayout
from shardfit.data.columns.layout import Layout
from shardfit.data.values.rows import Rows
from shardfit.kinds.builtin.holdout_columns import holdout_columns
from shardfit.storage.fs.json_records import digest


@dataclass(frozen=True)
class Conversion:
    """Converts a file's cells by a `layout`, and adds a hash of each of the `ids` and the time of `time_layout`.

    `limits` gives the range of the training rows, by which a doubtful value in another split is settled or refused.
    """

    layout: Layout
    ids: Sequence[str]
    time_layout: Layout | None
    limits: Callable[[], Mapping[str, tuple[float, float]]] | None = None

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all that decides the result, besides the file."""
        of_time = _described(self.time_layout) if self.time_layout else None
        return digest([_described(self.layout), list(self.ids), of_time])

    def file(self, blocks: Iterable[Rows]) -> Generator[pa.Table, None, FileRemarks]:
        """Convert one file's rows that have a target, block by block, and return what to tell the user about it."""
        layout = self._layout_with_limits
        all_rows = 0
        empty_rows = 0
        labelled_rows = 0
        writes_lists = False
        infinite = Counter[str]()
        notes: list[str] = []

        def labelled() -> Iterable[Rows]:
            """Yield the rows of each block that have a target, and count all rows on the way."""
            nonlocal all_rows, empty_rows, writes_lists
            for rows in blocks:
                empty_rows += rows.empty_rows
                notes.extend(rows.notes)
                if not len(rows):
                    continue
                if not all_rows:
                    writes_lists = isinstance(layout, LabelListLayout) and layout.writes_lists(rows)
                all_rows += len(rows)
                kept = layout.with_labels(rows)
                if len(kept):
                    yield kept

        def convert(rows: Rows) -> tuple[pa.Table, Counter[str]]:
            """Convert a block and add its hashed ids and its time. Also count the infinite values by column."""
            found = Counter[str]()
            table = layout.labelled(rows, found)
            for name, column in holdout_columns(rows, layout, self.ids, self.time_layout).items():
                table = table.append_column(name, pa.array(column))
            return table, found

        for table, found in overlapped(convert, labelled(), threads=2):
            labelled_rows += len(table)
            infinite += found
            yield table
        return FileRemarks(
            rows=labelled_rows,
            unlabelled_rows=all_rows - labelled_rows,
            empty_rows=empty_rows,
            infinite=infinite,
            notes=notes,
            writes_lists=writes_lists,
        )

    @cached_property
    def _layout_with_limits(self) -> Layout:
        """The layout, with the range of the training rows filled in unless it has one."""
        if self.limits is None or self.layout.limits:
            return self.layout
        return replace(self.layout, limits=self.limits())


def _described(layout: Layout) -> Any:
    """Turn the fields that decide how a layout reads into JSON values, for hashing."""
    return to_jsonable_python({each.name: getattr(layout, each.name) for each in fields(layout) if each.compare})
