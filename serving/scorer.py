"""One task of a model on some rows: reading them as it was trained, and predicting or scoring them."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from torch import Tensor

from shardfit.configs.loading import override_reading
from shardfit.core.errors import InputError
from shardfit.core.locations import anchored
from shardfit.data.columns.data_warnings import DataWarnings
from shardfit.data.columns.layout import Layout, layout_of
from shardfit.data.datasets.task_files import open_files, require_columns
from shardfit.data.formats.delimited import CsvFile
from shardfit.data.formats.dicts import Dict, DictRows
from shardfit.data.formats.frames import FrameTable
from shardfit.data.formats.readers import format_of
from shardfit.data.rows.spill import bounded_spans
from shardfit.data.tables.table_file import TableFile
from shardfit.data.values.rows import Rows, Table, rows_per_block
from shardfit.learning.batching.examples import Examples
from shardfit.learning.metrics.tallies import Metrics, Tally
from shardfit.learning.networks.network import Network
from shardfit.learning.networks.task_schema import TaskSchema
from shardfit.learning.profiles.row_sample import RowSample
from shardfit.promotion.batch_checks import BatchChecks
from shardfit.promotion.groups import GroupTallies, has_weight
from shardfit.serving.analysis.reasons import Explainer
from shardfit.serving.analysis.segments import Segmenter, SegmentMetrics, largest_first
from shardfit.storage.fs.sources import Source, find_sources

Location = str | os.PathLike[str]
Warn = Callable[[str], None]
_MOST_EXPLAINED_ROWS = 10_000
_NEEDED = "The model needs it, so add or rename it, or set read.columns if there is no header"


@dataclass(frozen=True)
class Reader:
    """How one task's rows are read. It is kept from call to call."""

    schema: TaskSchema
    layout: Layout
    dicts: DictRows

    @classmethod
    def of(cls, schema: TaskSchema, overrides: Sequence[str]) -> "Reader":
        """Build the reader of a task, with `overrides` such as `delimiter=;` applied to its stored reading settings."""
        is_sentences = schema.settings.kind.inputs.is_sentence
        read = override_reading(schema.settings.read, overrides, is_sentences=is_sentences)
        layout = layout_of(schema, schema.settings.model_copy(update={"read": read}))
        return cls(schema, layout, DictRows(layout.input_columns, read, holds_lists=is_sentences))


class RowScorer:
    """One task of a model, for one pass over some rows."""

    def __init__(self, reader: Reader, network: Network, task: str) -> None:
        self._network = network
        self._task = task
        self._schema = reader.schema
        self._dicts = reader.dicts
        self.layout = reader.layout
        self.read = reader.layout.settings.read
        self.inputs = reader.layout.input_columns
        self.warnings = DataWarnings()
        self._block_rows = rows_per_block(reader.schema.target.outputs)
        self.checks: BatchChecks | None = None
        # With it, each prediction has so many reasons.
        self.explainer: Explainer | None = None
        self.reasons = 0

    def open(self, data: Location | Source, *, labelled: bool, by: Sequence[str] = ()) -> Sequence[TableFile]:
        """Open a file or glob. `by` names columns to read besides the inputs, except from files of sentences.

        Without labels, the files are told the model's categories, so that a row with a category such as Total is not
        taken for a row of sums.
        """
        sources = [data] if isinstance(data, Source) else find_sources([anchored(data, Path())], "input")
        further = () if self.layout.settings.kind.inputs.is_sentence else by
        files = open_files(sources, self.layout.settings, labelled=labelled, inputs=[*self.inputs, *further])
        if labelled:
            return files
        known = frozenset[str]().union(*self.layout.known.values())
        return [replace(each, known=known) for each in files]

    def open_labelled(self, data: pd.DataFrame | Location, warn: Warn, by: Sequence[str] = ()) -> Sequence[Table]:
        """Open a labelled frame, file or glob, which must have the columns `by` too.

        If the model was trained with row weights and the input lacks that column, warn and let all rows count equally.
        """
        weight = self.layout.settings.row_weight
        wanted = [*self.inputs, self.layout.target_column]
        if weight:
            wanted.append(weight)
        tables: Sequence[Table]
        if isinstance(data, pd.DataFrame):
            tables = [FrameTable(data, list(dict.fromkeys([*wanted, *by])), self.read, "any")]
        else:
            tables = self.open(data, labelled=True, by=by)
        if weight and not any(weight in table.columns() for table in tables):
            warn(f"The input lacks the row weight {weight!r}, so all rows count equally.")
            self.layout = replace(self.layout, settings=self.layout.settings.model_copy(update={"row_weight": None}))
            return self.open_labelled(data, warn, by)
        self.require(tables, wanted)
        for table in tables:
            require_columns(str(table), table.columns(), by, "Name one of its columns to make segments of")
        return tables

    def require(self, tables: Iterable[Table], columns: Sequence[str]) -> None:
        """Refuse a table that lacks one of these columns."""
        for table in tables:
            try:
                require_columns(str(table), table.columns(), columns, _NEEDED)
            except InputError as error:
                if len(columns) == 1 and isinstance(table, CsvFile) and not format_of(table.source.path):
                    raise InputError(f"{error} If each line is one text, set read.format to lines.") from error
                raise

    def cut(self, blocks: Iterable[Rows]) -> Iterator[Rows]:
        """Cut blocks until their outputs and their encoded texts fit in memory."""
        for rows in blocks:
            for start, stop in bounded_spans(rows.table, self._block_rows, self.layout.text_columns):
                yield rows.between(start, stop)

    def convert(self, rows: Rows) -> pa.Table:
        """Convert the input columns as in training, without any rows of sums, and show them to the data checks."""
        if rows.sums:
            rows = rows.where(rows.is_data)
        inputs = self.warnings.converted(self.layout.inputs, rows)
        if self.checks:
            self.checks.add(rows.origin, inputs)
        return inputs

    def predict(self, rows: Rows) -> pa.Table:
        """Predict a block of rows. A row of sums, such as a spreadsheet's total, is skipped and gets nulls."""
        outputs = pa.table(self._outputs(self.convert(rows)))
        if not rows.sums:
            return outputs
        places = np.cumsum(rows.is_data) - 1
        return outputs.take(pa.array(places, mask=~rows.is_data))

    def predict_dicts(self, dicts: Sequence[Dict]) -> list[dict[str, Any]]:
        """Give the outputs for each dict."""
        predictions = []
        for inputs in self._dicts.converted(dicts, self.convert):
            for start, stop in bounded_spans(inputs, self._block_rows, self.layout.converted_texts):
                columns = self._outputs(inputs.slice(start, stop - start))
                values = zip(*(each.to_pylist() for each in columns.values()), strict=True)
                predictions += [dict(zip(columns, row, strict=True)) for row in values]
        return predictions

    def evaluate(self, tables: Sequence[Table], by: Sequence[str] = ()) -> tuple[Metrics, SegmentMetrics]:
        """Return the metrics of all rows, and those for each value of the columns `by`."""
        pooled: Tally | None = None
        groups = {Segmenter(column): GroupTallies(self._network, self._task) for column in by}
        for rows, examples, outputs in self.scored(tables):
            tally = self._network.tally(self._task, outputs, examples)
            pooled = pooled + tally if pooled else tally
            for segmenter, tallies in groups.items():
                tallies.add_groups(outputs, examples, segmenter.of_rows(rows, self.read))
        assert pooled is not None
        return pooled.metrics(), {each.column: _by_value(each, tallies) for each, tallies in groups.items()}

    def labelled_rows(self, tables: Sequence[Table]) -> Iterator[Rows]:
        """Yield the rows that have a label, in blocks."""
        return self.warnings.with_labels(self.cut(self.warnings.rows(tables)), self.layout)

    def scored(self, tables: Sequence[Table]) -> Iterator[tuple[Rows, Examples, Tensor]]:
        """Yield each block of labelled rows, with its encoding and the network's outputs."""
        for rows in self.labelled_rows(tables):
            converted = self.warnings.converted(self.layout.labelled, rows)
            examples = self.warnings.encode_for_scoring(self._schema, converted)
            yield rows, examples, self._network.infer(self._task, examples)
        self._require_targets(str(tables[0]))

    def sample(self, tables: Sequence[Table]) -> RowSample:
        """Draw a random sample of the labelled rows, converted, on which the importance of columns is measured."""
        sample = RowSample(_MOST_EXPLAINED_ROWS)
        for table in self.warnings.labelled(self.cut(self.warnings.rows(tables)), self.layout):
            sample.add(table)
        self.warnings.encode_for_scoring(self._schema, sample.rows)
        self._require_targets(str(tables[0]))
        if sample.count < 2:
            raise InputError(f"{tables[0]} has one row, which cannot be shuffled. Give some hundreds.")
        return sample

    def _outputs(self, inputs: pa.Table) -> dict[str, pa.Array]:
        """Predict for converted rows, and add any reasons."""
        outputs = self._network.predict(self._task, self.warnings.encode(self._schema, inputs))
        if self.explainer:
            outputs |= self.explainer.reasons(inputs, outputs, self.reasons)
        return outputs

    def _require_targets(self, origin: str) -> None:
        """Refuse input, once it is read, in which no row has a label that the model knows, or no row has weight."""
        self.warnings.require_a_known_label(self._schema, origin)
        self.warnings.require_weight(self._schema, origin)


def _by_value(segmenter: Segmenter, groups: GroupTallies) -> dict[str, Metrics]:
    """Give each segment's metrics and count of rows, the largest segment first."""
    found: dict[str, Metrics] = {}
    for value, number in segmenter.values.items():
        tally = groups.tallies[number]
        found[value] = {"rows": groups.rows[number]}
        if has_weight(tally):
            found[value] |= tally.metrics()
    return largest_first(found)
