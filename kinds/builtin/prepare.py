"""From a task's files to shuffled chunks of tensors, in bounded memory.

The files are parsed once. Later passes read scratch files: one converts the rows and holds some out, one
fits scaling and vocabularies on the training rows, and one encodes and shuffles them.
"""

import gzip
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from shardfit.configs.schema import Config
from shardfit.core.errors import InputError
from shardfit.core.overlap import overlapped
from shardfit.core.seeds import derive_seed
from shardfit.data.columns.data_warnings import DataWarnings, weightless
from shardfit.data.columns.layout import layout_of
from shardfit.data.datasets.holdout import Holdout, Past, Sides
from shardfit.data.datasets.parts import PartFiles
from shardfit.data.datasets.prepared import Chunk, Index, Prepared
from shardfit.data.datasets.spill import TableSpill, in_blocks
from shardfit.data.datasets.task_files import TaskFiles
from shardfit.data.values.rows import rows_per_block
from shardfit.kinds.builtin.conversion import Conversion, ConvertedPart
from shardfit.learning.batching.examples import Examples, row_count
from shardfit.learning.inputs.number_matrix import widened, with_named_numbers
from shardfit.learning.networks.task_schema import TaskSchema
from shardfit.learning.profiles.profiles import TARGET, Profiler
from shardfit.learning.profiles.row_sample import RowSample
from shardfit.learning.targets.base import Fitter, Target
from shardfit.learning.targets.row_weights import rows_that_count, total_weight, training_weights

# What a dev chunk says of each row: its place in the files, and the `fair` and `half` of its `Sides`.
_MARKS = (" row", " fair", " half")
# A small table misses its dev rows the most, and is refitted in seconds.
_MOST_ROWS_TO_REFIT = 10_000


@dataclass(frozen=True)
class PrepareJob:
    config: Config
    files: TaskFiles
    prepared: Prepared
    # If other jobs have converted the training files.
    parts: tuple[ConvertedPart | None, ...] = ()
    # For train and dev, what a champion did with each labelled row: a byte of `Past` each, gzipped.
    pasts: Mapping[str, bytes] = field(default_factory=dict)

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
        preparation.check_dev_rows(schema, chunks["dev"])
        chunks["train"] = preparation.write_shuffled(schema, train)
    PartFiles(job.prepared.folder).delete()
    for files in job.files.splits.values():
        for file in files:
            file.source.check_unchanged()
    job.prepared.publish(preparation.index(schema, chunks))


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
        self._warnings = {split: DataWarnings() for split in ("train", "dev", "test")}
        self._pasts = {split: gzip.GzipFile(fileobj=io.BytesIO(packed)) for split, packed in job.pasts.items()}
        self._dev_sample, self._group = RowSample(), self._task.group
        self._weight = 0.0

    @property
    def numbers(self) -> Sequence[str]:
        return self._corpus.layout.numbers

    def index(self, schema: TaskSchema, chunks: dict[str, tuple[Chunk, ...]]) -> Index:
        sample = self._dev_sample.count and with_named_numbers(self._dev_sample.rows, self.numbers)
        wants_refit = self._gains_by_a_refit(schema.target, chunks) if self._task.refit is None else self._task.refit
        return Index(
            task=schema,
            chunks=chunks,
            notices=tuple(self._notices()),
            dev_sample=self._job.prepared.write_sample(sample) if sample else None,
            needs_refit=wants_refit and bool(chunks["dev"]),
        )

    def _gains_by_a_refit(self, target: Target, chunks: Mapping[str, Sequence[Chunk]]) -> bool:
        config, task = self._job.config, self._task
        # A model would never learn the latest trend, or the ids that were held out.
        if task.time or self._group in self._corpus.layout.input_columns:
            return True
        is_small = sum(chunk.rows for chunk in (*chunks["train"], *chunks["dev"])) <= _MOST_ROWS_TO_REFIT
        is_default = config.model.members and len(config.tasks) == 1 and task.holds_rows_out
        return bool(is_default and is_small and not target.is_tuned_on_dev)

    def _notices(self) -> Iterator[str]:
        yield from self._corpus.notices
        if self._group != self._task.group:
            yield (
                f"Rows with the same {self._group!r} are held out together, so the dev scores are for new ones. To "
                f"hold out single rows, list it under {self._files.key}.categorical."
            )
        for split, warnings in self._warnings.items():
            yield from (f"In {split}, {sentence}" for sentence in warnings.sentences())

    def split(self, train: TableSpill, held_out: TableSpill) -> None:
        """Fill `train` and `held_out` with converted rows."""
        with TableSpill() as converted, TableSpill() as keys:
            holdout, start = Holdout(self._task, self._files.key, keys), 0
            with self._conversion.gathering(self._job.parts, self._warnings["train"]) as tables:
                for table in tables:
                    if self._task.holds_rows_out:
                        converted.append(holdout.add(table, self._past_of("train", len(table))))
                    else:
                        train.append(table)
            for table, sides in zip(converted, holdout.sides(), strict=False):
                train.append(table.filter(~sides.held))
                held_out.append(_marked(table, sides, start))
                start += len(table)
            self._group = holdout.group or self._group
        if not train.rows:
            raise InputError(
                f"{self._files.key}.train has so few rows ({held_out.rows}) that all were held out. "
                f"Add rows, or set {self._files.key}.dev_fraction to 0."
            )

    def fit(self, train: TableSpill) -> TaskSchema:
        corpus, inherited = self._corpus, self._inherited and self._inherited.target
        fitter: Fitter = self._task.kind.load_target().fitter(corpus.layout.target_column, self._files.key, inherited)
        seed, is_text = derive_seed(self._job.config.seed, "profile"), not self._task.kind.inputs.is_table
        profiler = Profiler(train.rows, self.numbers, seed, is_text=is_text)
        for block in self._blocks(train):
            # A wild number in a row that is not to count must not set the target's scale.
            fitter.add((rows_that_count(block) if self._task.kind.predicts_numbers else block)[TARGET])
            profiler.add(block)
            self._weight += total_weight(block)
        if not self._weight:
            raise weightless(f"{self._files.key}.train", self._task.row_weight)
        target = corpus.completed(fitter.target().as_configured(self._job.config, self._files.name))
        corpus.notices += fitter.notices()
        self._warnings["train"].note_typos(fitter.likely_typos())
        self._job.prepared.write_profile(profiler.profile(self._warnings["train"].unlabelled_rows))
        features = corpus.fit(self._blocks(train), train.rows)
        return TaskSchema(settings=corpus.layout.settings, features=features, target=target)

    def write_scored(self, split: str, schema: TaskSchema, tables: Iterable[pa.Table]) -> tuple[Chunk, ...]:
        """Write the chunks of dev or test, in the order of their rows."""

        def encode(block: pa.Table) -> Examples:
            marks = [name for name in _MARKS if name in block.column_names]
            if split == "dev":
                self._dev_sample.add(block.drop_columns(marks))
            examples = self._warnings[split].encode_for_scoring(schema, block)
            return examples | {name.strip(): torch.tensor(block[name].to_numpy()) for name in marks}

        return self._job.prepared.write_chunks(split, map(encode, self._blocks(tables, schema.target.outputs)))

    def write_scored_files(self, split: str, schema: TaskSchema) -> tuple[Chunk, ...]:
        warnings = self._warnings[split]
        tables = warnings.labelled(warnings.rows(self._files.splits[split]), layout_of(schema, schema.settings))
        chunks = self.write_scored(split, schema, self._marked_dev_rows(tables) if split == "dev" else tables)
        warnings.require_a_known_label(schema, f"{self._files.key}.{split}")
        warnings.require_weight(schema, f"{self._files.key}.{split}")
        return chunks

    def check_dev_rows(self, schema: TaskSchema, chunks: Sequence[Chunk]) -> None:
        if self._task.dev or self._task.dev_fraction:
            schema.target.check_dev_rows(self._job.prepared.read(chunks), self._files.key)
        self._corpus.notices += schema.target.doubts(sum(chunk.rows for chunk in chunks), self._files.key)
        self._warnings["dev"].require_weight(schema, f"The rows that are held out of {self._files.key}.train")

    def _marked_dev_rows(self, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        start = 0
        for table in tables:
            fair, half = self._past_of("dev", len(table)) != Past.TRAINED, (np.arange(len(table)) + start) % 2 == 1
            yield _marked(table, Sides(np.ones(len(table), dtype=bool), fair, half), start)
            start += len(table)

    def _past_of(self, split: str, count: int) -> NDArray[np.int8]:
        if split not in self._pasts:
            return np.zeros(count, np.int8)
        if len(past := np.frombuffer(self._pasts[split].read(count), np.int8)) < count:
            raise InputError(
                f"{self._files.key}.{split} has labels that the champion takes for missing ones. If the change is "
                "meant, retrain once with --ignore-champion."
            )
        return past

    def write_shuffled(self, schema: TaskSchema, train: TableSpill) -> tuple[Chunk, ...]:
        return self._job.prepared.write_shuffled(self._encoded(schema, train), train.rows, self._job.config.seed)

    def _encoded(self, schema: TaskSchema, train: TableSpill) -> Iterator[Examples]:
        def encode(block: pa.Table) -> Examples:
            weights = training_weights(block, self._weight / train.rows)
            return schema.features.encode(block) | schema.target.for_training(block[TARGET]) | weights

        done = 0
        for examples in overlapped(encode, self._blocks(train, schema.target.cells_per_row), 2):
            yield {"row": torch.arange(row_count(examples)) + done} | examples
            done += row_count(examples)

    def _blocks(self, tables: Iterable[pa.Table], outputs: int = 1) -> Iterator[pa.Table]:
        rows = min(self._corpus.block_rows, rows_per_block(outputs))
        return in_blocks(map(widened, tables), rows, self._corpus.layout.converted_texts)


def _marked(table: pa.Table, sides: Sides, start: int) -> pa.Table:
    """The rows that are held out, with `_MARKS`."""
    marks = (np.arange(len(table)) + start, sides.fair, sides.half)
    return pa.table([*table.columns, *marks], names=[*table.column_names, *_MARKS]).filter(sides.held)
