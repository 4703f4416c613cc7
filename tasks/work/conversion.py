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

from shardfit.configs.errors import DamageError, InputError
from shardfit.configs.schema import Config
from shardfit.learning.number_matrix import narrowed
from shardfit.storage.blocks import Block
from shardfit.storage.census import Census, survey
from shardfit.storage.ingredients import inherited_schema
from shardfit.storage.overlap import overlapped
from shardfit.storage.parts import PartFiles, in_parts
from shardfit.storage.prepared import Prepared
from shardfit.storage.remarks import Remarks
from shardfit.storage.row_keys import row_keys
from shardfit.storage.rows import Rows
from shardfit.storage.spill import RowsSpill
from shardfit.storage.table_file import TableFile
from shardfit.storage.task_files import TaskFiles
from shardfit.tasks.work.corpora import Corpus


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

    census: Block
    reading: Remarks
    layouts: tuple[object, ...] | None = None
    tables: tuple[Block, ...] = ()
    converting: Remarks | None = None


def convert_part(job: ConvertJob, device: torch.device) -> ConvertedPart | None:
    """It goes as far as the input lets it. If a fault is real, the gathering job meets it too, and reports it."""
    conversion, scratch = Conversion(job.config, job.files, job.prepared), PartFiles(job.prepared.folder)
    reading, converting, part = Remarks(), Remarks(), None
    with RowsSpill() as parsed, suppress(InputError):
        census = conversion.parse(conversion.parts[job.part], reading, parsed)
        part = ConvertedPart(scratch.write_census(census), reading)
        conversion.corpus.settle(census)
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
    def gathering(self, done: Sequence[ConvertedPart | None], remarks: Remarks) -> Iterator[Iterator[pa.Table]]:
        """Settle the layout, and yield all converted rows. They are the same whichever parts other jobs have `done`."""
        with ExitStack() as spills:
            census, tables = self._blank_census(), []
            for files, part in zip_longest(self.parts, done):
                if (own_census := self._census_of(part, remarks)) is None:
                    parsed = spills.enter_context(RowsSpill())
                    own_census, blocks = self.parse(files, remarks, parsed), parsed.blocks()
                else:
                    # Read only if the part must be converted again. Its remarks have been counted.
                    blocks = Remarks().blocks(files)
                for name in census:
                    census[name].merge(own_census[name])
                tables.append(self._tables_of(part, blocks, remarks))
            remarks.require_rows()
            self.corpus.settle(census)
            yield chain.from_iterable(tables)
            remarks.require_labels()

    def parse(self, files: Sequence[TableFile], remarks: Remarks, parsed: RowsSpill) -> dict[str, Census]:
        """Fill `parsed` with the columns that are needed, and return their census."""
        census = self._blank_census()

        def counted(rows: Rows) -> Rows:
            survey(rows, census, self._task.read)
            return rows

        for rows in overlapped(counted, remarks.blocks(files)):
            parsed.add(self.corpus.needed(rows))
        return census

    def converted(self, blocks: Iterable[Rows], remarks: Remarks) -> Iterator[pa.Table]:
        layout, ids, clock = self.corpus.layout, self.corpus.id_columns, self.corpus.clock

        def convert(rows: Rows) -> pa.Table:
            table = remarks.converted(layout.labelled, rows)
            keys = row_keys(rows, table, layout, ids, clock) if self._task.holds_rows_out else {}
            table = narrowed(table)
            return pa.table([*table.columns, *keys.values()], names=[*table.column_names, *keys])

        return overlapped(convert, remarks.only_labelled(blocks, layout), 2)

    def _blank_census(self) -> dict[str, Census]:
        return {name: Census(name) for name in self.corpus.columns_to_survey}

    def _census_of(self, part: ConvertedPart | None, remarks: Remarks) -> dict[str, Census] | None:
        if part:
            with suppress(DamageError):
                census = self._scratch.read_census(part.census)
                remarks.merge(part.reading)
                return census
        return None

    def _tables_of(self, part: ConvertedPart | None, blocks: Iterable[Rows], remarks: Remarks) -> Iterator[pa.Table]:
        """What the store lacks of them is made from `blocks`."""
        taken = 0
        if part and part.converting and part.layouts == self.corpus.layouts:
            with suppress(DamageError):
                for table in overlapped(self._scratch.read_table, part.tables):
                    taken += 1
                    yield table
                remarks.merge(part.converting)
                return
        yield from islice(self.converted(blocks, remarks), taken, None)
