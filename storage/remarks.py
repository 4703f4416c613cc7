"""Keeps count of what a user should hear about their rows, while those rows are read and encoded."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa

from shardfit.configs.errors import InputError, NoRowsError, listed
from shardfit.learning.examples import Examples
from shardfit.learning.task_schema import TaskSchema
from shardfit.storage.layout import TARGET, Layout
from shardfit.storage.rows import Rows, Table

_MOST_NAMED = 5


class Remarks:
    def __init__(self) -> None:
        self._empty_rows = self._unlabelled_rows = self._scored_rows = self._unseen_label_rows = 0
        self._unit = "row"
        self._swallowing_lines: list[int] = []
        self._unseen_labels: list[str] = []
        self._empty_files: list[str] = []
        self._unknown_categories: Counter[str] = Counter()

    def rows(self, files: Sequence[Table]) -> Iterator[Rows]:
        """Every block that has rows. Files with no row between them are an error."""
        empty = []
        for file in files:
            found = False
            for rows in file.blocks():
                self._empty_rows += rows.empty_rows
                self._swallowing_lines += rows.swallowing_lines[: _MOST_NAMED - len(self._swallowing_lines)]
                if len(rows):
                    found = True
                    yield rows
            empty += [] if found else [str(file).rpartition("/")[2]]
        if len(empty) == len(files):
            raise NoRowsError(f"{files[0]} has column names but no rows. Add rows under them.")
        self._empty_files = empty

    def labelled(self, blocks: Iterable[Rows], layout: Layout) -> Iterator[pa.Table]:
        """The rows that have a target, converted."""
        return map(layout.labelled, self.with_labels(blocks, layout))

    def with_labels(self, blocks: Iterable[Rows], layout: Layout) -> Iterator[Rows]:
        origin, found = "", False
        for rows in blocks:
            origin, labelled = rows.origin, layout.with_labels(rows)
            self._unlabelled_rows += len(rows) - len(labelled)
            if len(labelled):
                found = True
                yield labelled
        if not found:
            raise InputError(f"{origin} has no row with a value for the target. Fill it in.")

    def encode(self, schema: TaskSchema, table: pa.Table) -> Examples:
        examples = schema.features.encode(table)
        self._unknown_categories.update(schema.features.count_unknown(examples))
        return examples

    def encode_for_scoring(self, schema: TaskSchema, table: pa.Table) -> Examples:
        targets = table[TARGET]
        count, unseen = schema.target.unseen(targets)
        self._unit = "row" if count == len(table) else "token"
        self._scored_rows += count
        self._unseen_label_rows += len(unseen)
        self._unseen_labels = list(dict.fromkeys([*self._unseen_labels, *unseen]))[:_MOST_NAMED]
        return self.encode(schema, table) | schema.target.for_scoring(targets)

    def require_a_known_label(self, schema: TaskSchema, origin: str) -> None:
        if self._unseen_label_rows == self._scored_rows:
            raise InputError(
                f"{origin}: the labels, such as {listed(self._unseen_labels)}, match no "
                f"training label. Spell them as training does: {listed(schema.target.labels)}."
            )

    def sentences(self) -> Iterator[str]:
        """Each starts with a count, so that it can follow other words."""
        if self._empty_files:
            yield f"{_rows(len(self._empty_files), 'file')} had no rows: {listed(self._empty_files, _MOST_NAMED)}."
        if self._empty_rows:
            yield f"{_rows(self._empty_rows)} held nothing but separators, and did not count as data."
        for line in self._swallowing_lines:
            yield (
                f"1 quoted value, from line {line}, runs over lines that look like rows of their own. "
                "If quotes are plain text in this file, set read.quotes to false."
            )
        if self._unlabelled_rows:
            yield f"{_rows(self._unlabelled_rows)} had no target, and got dropped."
        if self._unseen_label_rows:
            yield (
                f"{_rows(self._unseen_label_rows, self._unit)} had a label that training never saw, such as "
                f"{listed(self._unseen_labels)}. Each counts as a miss."
            )
        for column, count in self._unknown_categories.items():
            yield f"{_rows(count)} had a value of {column!r} that training never saw. It is read as unknown."


def _rows(count: int, unit: str = "row") -> str:
    return f"{count:,} {unit}{'' if count == 1 else 's'}"
