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
    """Beside the columns of `layout`, it adds a hash of each of the `ids`, and the time if there is a `clock`.

    `limits` gives the range of the training rows, by which a doubtful value in another split is settled or refused.
    """

    layout: Layout
    ids: Sequence[str]
    clock: Layout | None
    limits: Callable[[], Mapping[str, tuple[float, float]]] | None = None

    @cached_property
    def way(self) -> str:
        """A name for all that decides the result, besides the file."""
        return digest([_described(self.layout), list(self.ids), self.clock and _described(self.clock)])

    def file(self, blocks: Iterable[Rows]) -> Generator[pa.Table, None, FileRemarks]:
        """Yield the rows that have a target, and return what the user should hear about the file."""
        layout = self._with_limits
        counts = Counter[str]()
        infinite = Counter[str]()
        notes: list[str] = []

        def labelled() -> Iterable[Rows]:
            for rows in blocks:
                counts["empty"] += rows.empty_rows
                notes.extend(rows.notes)
                if not len(rows):
                    continue
                if not counts["all"]:
                    counts["lists"] = isinstance(layout, LabelListLayout) and layout.writes_lists(rows)
                counts["all"] += len(rows)
                if len(kept := layout.with_labels(rows)):
                    yield kept

        def convert(rows: Rows) -> tuple[pa.Table, Counter[str]]:
            found = Counter[str]()
            table = layout.labelled(rows, found)
            for name, column in holdout_columns(rows, layout, self.ids, self.clock).items():
                table = table.append_column(name, pa.array(column))
            return table, found

        for table, found in overlapped(convert, labelled(), 2):
            counts["labelled"] += len(table)
            infinite += found
            yield table
        return FileRemarks(
            rows=counts["labelled"],
            unlabelled_rows=counts["all"] - counts["labelled"],
            empty_rows=counts["empty"],
            infinite=infinite,
            notes=notes,
            writes_lists=counts["lists"],
        )

    @cached_property
    def _with_limits(self) -> Layout:
        return replace(self.layout, limits=self.limits()) if self.limits and not self.layout.limits else self.layout


def _described(layout: Layout) -> Any:
    return to_jsonable_python({each.name: getattr(layout, each.name) for each in fields(layout) if each.compare})
