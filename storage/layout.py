"""From rows as they were read to the plain columns that features and targets are fitted on."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardfit.configs.errors import InputError
from shardfit.configs.schema import TaskType
from shardfit.learning.features import Features
from shardfit.learning.number_matrix import as_column
from shardfit.learning.profiles import TARGET
from shardfit.learning.readings import Readings
from shardfit.learning.spelling import canonical
from shardfit.learning.task_schema import TaskSchema, TaskSettings
from shardfit.learning.text_features import WordFeatures
from shardfit.storage.cells import are_numbers, read_cells
from shardfit.storage.number_columns import NumberColumns
from shardfit.storage.number_forms import TRUTHS, are_truths
from shardfit.storage.rows import Rows


@dataclass(frozen=True)
class Layout:
    """A table's columns, by kind."""

    settings: TaskSettings
    numbers: Sequence[str] = ()
    categories: Sequence[str] = ()
    readings: Readings = field(default_factory=Readings)
    # Among classes such as 0 and 1, NA is a gap and not a third class.
    labels_are_numbers: bool = False
    # The labels for false and true, which then stand for every spelling of them.
    truth_labels: tuple[str, str] | None = None

    @property
    def input_columns(self) -> list[str]:
        return [*self.readings.sources(self.numbers), *self.categories]

    @property
    def target_column(self) -> str:
        assert self.settings.target is not None
        return self.settings.target

    def inputs(self, rows: Rows, infinite: Counter[str] | None = None) -> pa.Table:
        """Numbers as one column of vectors with NaN for missing, and categories as canonical text.

        An infinite value is missing too, and is counted by column in `infinite`.
        """
        columns = NumberColumns(rows, self.settings.read)
        numbers = as_column(columns.matrix(self.numbers, self.readings))
        if infinite is not None:
            infinite.update(columns.infinite)
        categories = {name: canonical(read_cells(rows, name, self.settings.read).text) for name in self.categories}
        return pa.table(numbers | categories)

    def labelled(self, rows: Rows, infinite: Counter[str] | None = None) -> pa.Table:
        """The inputs and the target."""
        return self.inputs(rows, infinite).append_column(TARGET, self._target(rows))

    def identifying(self, converted: pa.Table) -> pa.Table:
        """The columns that decide whether a row is held out."""
        return converted.select([name for name in converted.column_names if name != TARGET])

    def with_labels(self, rows: Rows) -> Rows:
        """The rows that have a target. Unless the others may be dropped, the first of them is an error."""
        cells = read_cells(rows, self.target_column, self.settings.read)
        blank = np.isnan(cells.numbers) & ~cells.is_word if self.labels_are_numbers else cells.is_blank
        if blank.any() and not self.settings.drop_unlabelled:
            raise InputError(
                f"{rows.place(int(blank.argmax()))}: the target {self.target_column!r} has no value. Fill it in, "
                "remove the row, or train with the task's drop_unlabelled set to true."
            )
        return rows.where(~blank) if blank.any() else rows

    def _target(self, rows: Rows) -> pa.Array:
        labels = read_cells(rows, self.target_column, self.settings.read).text
        if not self.settings.read.labels and not self.truth_labels:
            return labels
        encoded = pc.dictionary_encode(labels)
        spellings = zip(encoded.dictionary.to_pylist(), canonical(encoded.dictionary).to_pylist(), strict=True)
        return pa.array([self._renamed(*each) for each in spellings], pa.string()).take(encoded.indices)

    def _renamed(self, written: str, usual: str) -> str:
        renames = self.settings.read.labels
        label = renames.get(written, renames.get(usual, usual))
        return self.truth_labels[TRUTHS[label.lower()]] if self.truth_labels and label.lower() in TRUTHS else label


class RegressionLayout(Layout):
    def _target(self, rows: Rows) -> pa.Array:
        return pa.array(NumberColumns(rows, self.settings.read).target(self.target_column))


class TextLayout(Layout):
    @property
    def input_columns(self) -> list[str]:
        assert self.settings.text is not None
        return [self.settings.text]

    def inputs(self, rows: Rows, infinite: Counter[str] | None = None) -> pa.Table:
        return pa.table({"text": read_cells(rows, self.input_columns[0], self.settings.read).text.fill_null("")})

    def identifying(self, converted: pa.Table) -> pa.Table:
        return converted.select(["text"])


class SentenceLayout(Layout):
    """Its `categories` are the tags, of `pos` and `entities`, that the model takes as input."""

    @property
    def input_columns(self) -> list[str]:
        return ["tokens", *self.categories, *(["heads"] if self.settings.type == "dual" else [])]

    @property
    def target_column(self) -> str:
        return "labels"

    def inputs(self, rows: Rows, infinite: Counter[str] | None = None) -> pa.Table:
        names = [name for name in ("tokens", "pos", "entities", "heads") if name in rows.table.column_names]
        table = pa.table({name: self._per_token(rows, name) for name in names})
        for name in self.categories:
            if len(rows) and not pc.any(pc.not_equal(pc.list_flatten(table[name]), "")).as_py():
                raise InputError(f"{rows.origin} has no {name} column, which the model takes as input. Add it.")
        return table

    def identifying(self, converted: pa.Table) -> pa.Table:
        """Tasks on the same sentences hold out the same ones."""
        return pa.table({"tokens": pc.binary_join(converted["tokens"], " ")})

    def with_labels(self, rows: Rows) -> Rows:
        return rows

    def _target(self, rows: Rows) -> pa.Array:
        return self._per_token(rows, "labels")

    def _per_token(self, rows: Rows, name: str) -> pa.Array:
        """A frame may hold a list or a string with spaces in each cell, and has not been through a reader's checks."""
        column, tokens = _as_lists(rows.table[name]), _as_lists(rows.table["tokens"])
        lengths = np.asarray(pc.list_value_length(tokens).fill_null(0))
        wrong = (np.asarray(pc.list_value_length(column).fill_null(0)) != lengths) | (lengths == 0)
        if name == "heads" and not wrong.any():
            column = column.cast(pa.list_(pa.int64()))
            wrong[
                np.asarray(pc.list_parent_indices(column))[np.asarray(column.flatten()) >= lengths.repeat(lengths)]
            ] = True
        if wrong.any():
            raise InputError(
                f"{rows.place(int(wrong.argmax()))}: {name} must have one entry for each token, a sentence at least "
                "one token, and a head must be a token's index or -1."
            )
        return column if name == "heads" else column.cast(pa.list_(pa.string()))


def _as_lists(column: pa.ChunkedArray) -> pa.Array:
    values = column.combine_chunks()
    if pa.types.is_list(values.type) or pa.types.is_large_list(values.type):
        return values
    return pc.utf8_split_whitespace(pc.utf8_trim_whitespace(values.cast(pa.string())))


LAYOUTS: dict[TaskType, type[Layout]] = {
    "classification": Layout,
    "regression": RegressionLayout,
    "text": TextLayout,
    "tagging": SentenceLayout,
    "dual": SentenceLayout,
}


def layout_of(schema: TaskSchema, settings: TaskSettings) -> Layout:
    """How to convert rows for a fitted task, under settings that may differ from those of training."""
    features, numbers, categories, readings = schema.features, [], [], Readings()
    if isinstance(features, Features):
        numbers, categories = ([column.name for column in kind] for kind in (features.numbers, features.categories))
        readings = features.readings
    if isinstance(features, WordFeatures):
        categories = sorted(features.vocabularies.keys() & {"pos", "entities"})
    labels, truths = schema.target.labels, None
    if len(labels) == 2 and are_truths(labels):
        truths = (labels[1], labels[0]) if TRUTHS[labels[0].lower()] else (labels[0], labels[1])
    return LAYOUTS[settings.type](settings, numbers, categories, readings, are_numbers(labels), truths)
