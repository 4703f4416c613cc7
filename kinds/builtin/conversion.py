"""From a task's training files to converted rows, on one worker or on several.

What a column holds is known only once every file is read. So a worker converts its part as that part alone suggests,
and the job that gathers the parts converts again any for which the whole says otherwise.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain, islice, zip_longest

import pyarrow as pa
import torch

from shardfit.configs.schema import Config
from shardfit.core.errors import DamageError, InputError
from shardfit.core.overlap import overlapped
from shardfit.data.columns.data_warnings import DataWarnings
from shardfit.data.columns.type_inference import ColumnSummary, survey
from shardfit.data.datasets.identity import inherited_schema
from shardfit.data.datasets.parts import PartFiles, in_parts
from shardfit.data.datasets.prepared import Prepared
from shardfit.data.datasets.row_keys import row_keys
from shardfit.data.datasets.spill import RowsSpill
from shardfit.data.datasets.task_files import TaskFiles
from shardfit.data.tables.table_file import TableFile
from shardfit.data.values.rows import Rows
from shardfit.kinds.builtin.corpora import Corpus
from shardfit.learning.inputs.number_matrix import narrowed
from shardfit.storage.fs.blocks import Block


@dataclass(frozen=True)
class ConvertJob:
    config: Config
    files: TaskFiles
    prepared: Prepared
    part: int

    def __str__(self) -> str:
        return f"{self.files.name}, part {self.part + 1}"


@dataclass(frozen=True)
class ConvertedPart:
    """`layouts` is None if the part could not be converted on its own."""

    summary: Block
    reading: DataWarnings
    layouts: tuple[object, ...] | None = None
    tables: tuple[Block, ...] = ()
    converting: DataWarnings | None = None


def convert_part(job: ConvertJob, device: torch.device) -> ConvertedPart | None:
    """It goes as far as the input lets it. If a fault is real, the gathering job meets it too, and reports it."""
    conversion, scratch = Conversion(job.config, job.files, job.prepared), PartFiles(job.prepared.folder)
    reading, converting, part = DataWarnings(), DataWarnings(), None
    with RowsSpill() as parsed, suppress(InputError):
        summary = conversion.parse(conversion.parts[job.part], reading, parsed)
        part = ConvertedPart(scratch.write_summaries(summary), reading)
        conversion.corpus.settle(summary)
        tables = tuple(overlapped(scratch.write_table, conversion.converted(parsed.blocks(), converting)))
        return replace(part, layouts=conversion.corpus.layouts, tables=tables, converting=converting)
    return part


class Conversion:
    def __init__(self, config: Config, files: TaskFiles, prepared: Prepared) -> None:
        self.inherited = inherited_schema(config, files.name)
        self.corpus: Corpus = files.config.kind.inputs.load("corpus")(config, files, self.inherited)
        self.parts = in_parts(files.splits["train"])
        self._task, self._scratch = files.config, PartFiles(prepared.folder)

    @contextmanager
    def gathering(self, done: Sequence[ConvertedPart | None], warnings: DataWarnings) -> Iterator[Iterator[pa.Table]]:
        """Settle the layout, and yield all converted rows. They are the same whichever parts other jobs have `done`."""
        with ExitStack() as spills:
            summary, tables = self._blank_summaries(), []
            for files, part in zip_longest(self.parts, done):
                if (own_summaries := self._summaries_of(part, warnings)) is None:
                    parsed = spills.enter_context(RowsSpill())
                    own_summaries, blocks = self.parse(files, warnings, parsed), parsed.blocks()
                else:
                    # Read only if the part must be converted again. Its warnings have been counted.
                    blocks = DataWarnings().blocks(files)
                for name in summary:
                    summary[name].merge(own_summaries[name])
                tables.append(self._tables_of(part, blocks, warnings))
            warnings.require_rows()
            self.corpus.settle(summary)
            yield chain.from_iterable(tables)
            warnings.require_labels()

    def parse(self, files: Sequence[TableFile], warnings: DataWarnings, parsed: RowsSpill) -> dict[str, ColumnSummary]:
        """Fill `parsed` with the columns that are needed, and return their summary."""
        summary = self._blank_summaries()

        def counted(rows: Rows) -> Rows:
            survey(rows, summary, self._task.read)
            return rows

        for rows in overlapped(counted, warnings.blocks(files)):
            parsed.add(self.corpus.needed(rows))
        return summary

    def converted(self, blocks: Iterable[Rows], warnings: DataWarnings) -> Iterator[pa.Table]:
        layout, ids, clock = self.corpus.layout, self.corpus.id_columns, self.corpus.clock

        def convert(rows: Rows) -> pa.Table:
            table = warnings.converted(layout.labelled, rows)
            keys = row_keys(rows, table, layout, ids, clock) if self._task.holds_rows_out else {}
            table = narrowed(table)
            return pa.table([*table.columns, *keys.values()], names=[*table.column_names, *keys])

        return overlapped(convert, warnings.only_labelled(blocks, layout), 2)

    def _blank_summaries(self) -> dict[str, ColumnSummary]:
        return {name: ColumnSummary(name) for name in self.corpus.columns_to_survey}

    def _summaries_of(self, part: ConvertedPart | None, warnings: DataWarnings) -> dict[str, ColumnSummary] | None:
        if part:
            with suppress(DamageError):
                summary = self._scratch.read_summaries(part.summary)
                warnings.merge(part.reading)
                return summary
        return None

    def _tables_of(
        self, part: ConvertedPart | None, blocks: Iterable[Rows], warnings: DataWarnings
    ) -> Iterator[pa.Table]:
        """What the store lacks of them is made from `blocks`."""
        taken = 0
        if part and part.converting and part.layouts == self.corpus.layouts:
            with suppress(DamageError):
                for table in overlapped(self._scratch.read_table, part.tables):
                    taken += 1
                    yield table
                warnings.merge(part.converting)
                return
        yield from islice(self.converted(blocks, warnings), taken, None)
