"""Tonight's rows as a trained model reads them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa

from shardfit.data.columns.layout import Layout, layout_of
from shardfit.data.datasets.task_files import TaskFiles, require_columns
from shardfit.data.tables.table_file import TableFile
from shardfit.data.values.rows import Rows
from shardfit.kinds.builtin.typed_rows import Columns, TypedRows, without_holdout_columns
from shardfit.learning.inputs.number_matrix import as_column, number_matrix
from shardfit.learning.inputs.readings import Readings
from shardfit.learning.inputs.spelling import spelt_as
from shardfit.learning.inputs.table_features import Features
from shardfit.learning.inputs.text_columns import FREE_TEXT
from shardfit.learning.networks.task_schema import TaskSchema, TaskSettings
from shardfit.learning.profiles.profiles import TARGET, text_aspects
from shardfit.learning.targets.row_weights import WEIGHT
from shardfit.promotion.limits import MOST


@dataclass(frozen=True)
class ModelInputs:
    """What a model takes of a task's files. A column that is gone or now ignored is missing for it."""

    schema: TaskSchema
    files: TaskFiles

    @cached_property
    def layout(self) -> Layout:
        """How the model reads a file's columns, under tonight's settings for the task."""
        return layout_of(self.schema, TaskSettings.of(self.files.config))

    @cached_property
    def ignored_columns(self) -> list[str]:
        """The model's inputs that tonight's config ignores, or that its tables lack."""
        task = self.files.config
        unused = {*task.ignore, task.group} - set(self.files.inputs)
        return [name for name in self.layout.input_columns if name in unused or name in self.removed_columns]

    @cached_property
    def removed_columns(self) -> list[str]:
        """The model's inputs that tonight's tables lack."""
        if not self.files.config.kind.inputs.is_table:
            return []
        return [name for name in self.layout.input_columns if name not in self.files.columns]

    @property
    def wanted_columns(self) -> list[str]:
        """The model's inputs that tonight's files must have."""
        return [name for name in self.layout.input_columns if name not in self.ignored_columns]

    @property
    def retired_columns(self) -> list[str]:
        """The model's inputs that tonight's config no longer uses in that way, which rules a warm start out.

        Those are ignored or gone, are no longer read as text, or have become the row weight.
        """
        task = self.files.config
        named = self.layout.texts if task.text_columns is None else task.text_columns
        texts = [name for name in self.layout.texts if name in task.categorical or name not in named]
        weights = [name for name in self.layout.input_columns if name == task.row_weight]
        return [*self.ignored_columns, *texts, *weights]

    @property
    def ignored_inputs(self) -> set[str]:
        """The names of the ignored columns, and of what is derived from them: a date's parts and a text's measures."""
        features = self.schema.features
        if not isinstance(features, Features):
            return set()
        ignored = set(self.ignored_columns)
        for name in self.ignored_columns:
            ignored.update(text_aspects(name))
        for date in features.readings.dates:
            if date.name in self.ignored_columns:
                ignored.update(date.parts)
        return ignored

    def further_columns(self, typed: TypedRows) -> list[str]:
        """List the columns that a model from scratch would learn from, and this one lacks or does not read as text."""
        columns = typed.parsed.columns
        tonight = [*columns.readings.sources(columns.numbers), *columns.categories, *columns.texts]
        own = set(self.layout.input_columns)
        named = set(self.files.config.text_columns or ()) - set(self.layout.texts)
        return [name for name in tonight if name not in own or name in named]

    def recoded_columns(self, typed: TypedRows) -> list[str]:
        """List the columns that hold words for this model, and plain numbers tonight.

        A challenger would refuse the words.
        """
        columns = typed.parsed.columns
        readings = columns.readings
        plain = set(columns.numbers) - {*readings.booleans, *readings.durations, *readings.forms_by_name}
        recoded = []
        for name in plain.intersection(self.layout.categories):
            words = pd.Series([level for level in self.layout.known[name] if level])
            if pd.to_numeric(words, errors="coerce").isna().mean() > MOST:
                recoded.append(name)
        return sorted(recoded)

    def tables(self, typed: TypedRows, *splits: str) -> Iterator[pa.Table]:
        """Yield tonight's labelled rows of these splits, with the columns that this model takes.

        The files are parsed again only if tonight's data is read in another way than the model's was.
        """
        if self._reads_like(typed.parsed.columns):
            return self.from_typed(typed, *splits)
        return (table for split in splits for table in self._from_files(typed, split))

    def from_typed(self, typed: TypedRows, *splits: str) -> Iterator[pa.Table]:
        """Yield the typed rows of these splits in the model's layout, without parsing any file."""
        for split in splits:
            for table in map(without_holdout_columns, typed.tables(split)):
                yield self._conformed(table, typed.parsed.columns, split)

    def _conformed(self, table: pa.Table, columns: Columns, split: str) -> pa.Table:
        """Rearrange a block of tonight's rows into the model's columns, with missing values for those that it lacks."""
        layout = self.layout
        if self.files.config.kind.inputs.is_sentence:
            origin = listed_files(self.files.splits[split])
            # This call refuses sentences that lack a tag which the model takes.
            layout.inputs(Rows(table, origin, "sentence", np.arange(len(table)) + 1))
        if not isinstance(self.schema.features, Features):
            return table
        places = {name: place for place, name in enumerate(columns.numbers)}
        matrix = np.column_stack([number_matrix(table), np.full(len(table), np.nan)])
        found = as_column(matrix.take([places.get(name, -1) for name in layout.numbers], axis=1))
        absent = pa.nulls(len(table), pa.string())
        for name in layout.categories:
            values = table[name].combine_chunks() if name in columns.categories else absent
            found[name] = spelt_as(values, pa.array(layout.known[name], pa.string()))
        for name in layout.texts:
            found[name] = table[name] if name in columns.texts else absent.fill_null("").cast(FREE_TEXT)
        return pa.table(found | {name: table[name] for name in (TARGET, WEIGHT) if name in table.column_names})

    def _reads_like(self, columns: Columns) -> bool:
        """Whether tonight's typed rows have all of the model's columns, read as the model reads them."""
        own = Columns.of(self.layout)
        task = self.files.config
        ignored = self.ignored_inputs
        kinds = ["numbers", "texts"]
        if task.kind.inputs.is_table:
            kinds.append("categories")
        for kind in kinds:
            if not set(getattr(own, kind)) - ignored <= set(getattr(columns, kind)):
                return False
        if own.composes_tokens != columns.composes_tokens:
            return False
        if not task.kind.predicts_numbers and own.truth_labels != columns.truth_labels:
            return False
        names = [*self.wanted_columns, self.layout.target_column]
        return _readings_of(own.readings, names) == _readings_of(columns.readings, names)

    def _from_files(self, typed: TypedRows, split: str) -> Iterator[pa.Table]:
        """Parse a split's files again as this model reads them, with its ignored columns left empty."""
        tonight = typed.parsed.columns.layout(self.layout.settings)
        for file in self.files.splits[split]:
            for rows in map(tonight.with_labels, filter(len, file.blocks())):
                if not len(rows):
                    continue
                present = [name for name in self.ignored_columns if name in rows.table.schema.names]
                table = rows.table.drop_columns(present)
                for name in self.ignored_columns:
                    table = table.append_column(name, pa.nulls(len(rows), pa.string()))
                require_columns(str(file), table.column_names, self.layout.input_columns, "Add it to the file")
                yield self.layout.labelled(replace(rows, table=table))
            file.source.check_unchanged()


def listed_files(files: Sequence[TableFile]) -> str:
    """Name the first of some files for a message, and count the rest."""
    return str(files[0]) if len(files) == 1 else f"{files[0]} or one of {len(files) - 1:,} more files"


def _readings_of(readings: Readings, names: Sequence[str]) -> object:
    """Collect all that decides how these columns are read, as a value to compare."""
    wanted = set(names)
    dates = [column for column in readings.dates if column.name in wanted]
    return (
        wanted.intersection(readings.booleans),
        wanted.intersection(readings.durations),
        dates,
        readings.dotted if dates else None,
        [readings.form_of(name) for name in names],
    )
