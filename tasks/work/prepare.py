"""From a task's files to shuffled chunks of tensors, in bounded memory.

The files are parsed once. Later passes read scratch files: one converts the rows and holds some out, one
fits scaling and vocabularies on the training rows, and one encodes and shuffles them.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import torch

from shardfit.configs.errors import InputError
from shardfit.configs.schema import TABLE_TYPES, Config, TaskType
from shardfit.learning.examples import Examples, row_count
from shardfit.learning.number_matrix import widened, with_named_numbers
from shardfit.learning.profiles import Profiler
from shardfit.learning.seeds import derive_seed
from shardfit.learning.tagging import TagFitter
from shardfit.learning.targets import ClassFitter, NumberFitter
from shardfit.learning.task_schema import TaskSchema
from shardfit.storage.layout import TARGET, layout_of
from shardfit.storage.overlap import overlapped
from shardfit.storage.parts import PartFiles
from shardfit.storage.prepared import Chunk, Index, Prepared
from shardfit.storage.remarks import Remarks
from shardfit.storage.spill import TableSpill, in_blocks
from shardfit.storage.task_files import TaskFiles
from shardfit.tasks.work.conversion import KEYS, Conversion, ConvertedPart

_TARGET_FITTERS: dict[TaskType, Any] = {
    "classification": ClassFitter,
    "regression": NumberFitter,
    "text": ClassFitter,
    "tagging": TagFitter,
    "dual": TagFitter,
}


@dataclass(frozen=True)
class PrepareJob:
    config: Config
    files: TaskFiles
    prepared: Prepared
    # If other jobs have converted the training files.
    parts: tuple[ConvertedPart | None, ...] = ()

    def __str__(self) -> str:
        return self.files.name


def prepare(job: PrepareJob, device: torch.device) -> None:
    with TableSpill() as train, TableSpill() as held_out:
        preparation = _Preparation(job)
        preparation.split(train, held_out)
        schema = preparation.fit(train)
        chunks = {"dev": preparation.write_scored("dev", schema, held_out)}
        for split in sorted(job.files.splits.keys() - {"train"}):
            chunks[split] = preparation.write_scored_files(split, schema)
        chunks["train"] = preparation.write_shuffled(schema, train)
    PartFiles(job.prepared.folder).delete()
    for files in job.files.splits.values():
        for file in files:
            file.source.check_unchanged()
    job.prepared.publish(Index(task=schema, chunks=chunks, notices=tuple(preparation.notices())))


def read_training_rows(job: PrepareJob) -> pa.Table:
    """All of a task's training rows in memory, before encoding. A chunk's `row` tensor points into them."""
    with TableSpill() as train, TableSpill() as held_out:
        preparation = _Preparation(job)
        preparation.split(train, held_out)
        return with_named_numbers(pa.concat_tables(map(widened, train)), preparation.numbers)


class _Preparation:
    def __init__(self, job: PrepareJob) -> None:
        self._job, self._files, self._task = job, job.files, job.files.config
        self._conversion = Conversion(job.config, job.files, job.prepared)
        self._corpus, self._inherited = self._conversion.corpus, self._conversion.inherited
        self._remarks = {split: Remarks() for split in ("train", "dev", "test")}

    @property
    def numbers(self) -> Sequence[str]:
        return self._corpus.layout.numbers

    def notices(self) -> Iterator[str]:
        yield from self._corpus.notices
        for split, remarks in self._remarks.items():
            yield from (f"In {split}, {sentence}" for sentence in remarks.sentences())

    def split(self, train: TableSpill, held_out: TableSpill) -> None:
        """Fill `train` and `held_out` with converted rows."""
        with self._conversion.gathering(self._job.parts, self._remarks["train"]) as tables:
            holdout = self._conversion.holdout()
            for table in tables:
                held, converted = holdout.pick(table[KEYS].to_numpy()), table.drop_columns(KEYS)
                train.append(converted.filter(~held) if held.any() else converted)
                held_out.append(converted.filter(held))
        if not train.rows:
            raise InputError(
                f"{self._files.key}.train has so few rows ({held_out.rows}) that all were held out. "
                f"Add rows, or set {self._files.key}.dev_fraction to 0."
            )

    def fit(self, train: TableSpill) -> TaskSchema:
        corpus, inherited = self._corpus, self._inherited and self._inherited.target
        fitter = _TARGET_FITTERS[self._task.type](corpus.layout.target_column, self._files.key, inherited)
        profiler = Profiler(train.rows, self.numbers, derive_seed(self._job.config.seed, "profile"))
        for block in self._blocks(train):
            fitter.add(block[TARGET])
            profiler.add(block)
        target = fitter.target()
        if isinstance(fitter, ClassFitter):
            self._remarks["train"].note_slips(fitter.likely_slips())
        self._job.prepared.write_profile(profiler.profile(TARGET, is_text=self._task.type not in TABLE_TYPES))
        features = corpus.fit(self._blocks(train), train.rows)
        return TaskSchema(settings=corpus.layout.settings, features=features, target=target)

    def write_scored(self, split: str, schema: TaskSchema, tables: Iterable[pa.Table]) -> tuple[Chunk, ...]:
        """Write the chunks of dev or test, in the order of their rows."""
        blocks = self._blocks(tables)
        encoded = (self._remarks[split].encode_for_scoring(schema, block) for block in blocks)
        return self._job.prepared.write_chunks(split, encoded)

    def write_scored_files(self, split: str, schema: TaskSchema) -> tuple[Chunk, ...]:
        remarks = self._remarks[split]
        tables = remarks.labelled(remarks.rows(self._files.splits[split]), layout_of(schema, schema.settings))
        chunks = self.write_scored(split, schema, tables)
        remarks.require_a_known_label(schema, f"{self._files.key}.{split}")
        return chunks

    def write_shuffled(self, schema: TaskSchema, train: TableSpill) -> tuple[Chunk, ...]:
        return self._job.prepared.write_shuffled(self._encoded(schema, train), train.rows, self._job.config.seed)

    def _encoded(self, schema: TaskSchema, train: TableSpill) -> Iterator[Examples]:
        size = self._corpus.block_rows

        def encode(block: pa.Table) -> Examples:
            return schema.features.encode(block) | schema.target.for_training(block[TARGET])

        for number, examples in enumerate(overlapped(encode, self._blocks(train))):
            yield {"row": torch.arange(row_count(examples)) + number * size} | examples

    def _blocks(self, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        return in_blocks(map(widened, tables), self._corpus.block_rows)
