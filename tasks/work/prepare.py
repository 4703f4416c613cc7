"""From a task's files to shuffled chunks of tensors, in bounded memory.

The files are parsed once. Later passes read scratch files: the first settles each column's kind, the
second fits scaling and vocabularies on the training rows, and the third encodes and shuffles.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import safetensors.torch
import torch

from shardfit.configs.errors import InputError, listed
from shardfit.configs.schema import Config
from shardfit.learning.batches import Examples, join, row_count, take
from shardfit.learning.fitting import FeatureFitter
from shardfit.learning.network import TaskSchema
from shardfit.learning.seeds import derive_seed
from shardfit.learning.targets import TARGET_FITTERS
from shardfit.storage.blocks import write_block
from shardfit.storage.cells import read_cells
from shardfit.storage.holdout import Holdout
from shardfit.storage.layout import Census, Layout
from shardfit.storage.prepared import CHUNK_BYTES, Chunk, Index, Prepared
from shardfit.storage.remarks import Remarks
from shardfit.storage.rows import Rows, rows_per_block
from shardfit.storage.spill import Spill, TableSpill, in_blocks
from shardfit.storage.task_files import TaskFiles


@dataclass(frozen=True)
class PrepareJob:
    config: Config
    files: TaskFiles
    prepared: Prepared

    def __str__(self) -> str:
        return self.files.name


def prepare(job: PrepareJob, device: torch.device) -> None:
    with ExitStack() as scratch:
        parsed, train, held_out = (scratch.enter_context(TableSpill()) for _ in range(3))
        preparation = _Preparation(job)
        preparation.split(parsed, train, held_out)
        schema = preparation.fit(train)
        chunks = {"dev": preparation.write_scored("dev", schema, held_out)}
        for split in sorted(job.files.splits.keys() - {"train"}):
            chunks[split] = preparation.write_scored_files(split, schema)
        chunks["train"] = preparation.write_shuffled(schema, train)
    for files in job.files.splits.values():
        for file in files:
            file.source.check_unchanged()
    job.prepared.publish(Index(task=schema, chunks=chunks, notices=tuple(preparation.notices())))


class _Preparation:
    def __init__(self, job: PrepareJob) -> None:
        self._job, self._files, self._task = job, job.files, job.files.config
        self._target = TARGET_FITTERS[self._task.type](self._task.target, self._files.key)
        # The kinds of the input columns are filled in as they become known.
        self._layout = Layout((), (), self._task.target, self._target.holds_numbers, self._task.read)
        self._block_rows = rows_per_block(len(self._files.inputs))
        self._remarks = {split: Remarks() for split in ("train", "dev", "test")}
        self._notices: list[str] = []

    def notices(self) -> Iterator[str]:
        yield from self._notices
        for split, remarks in self._remarks.items():
            yield from (f"In {split}, {sentence}" for sentence in remarks.sentences())

    def split(self, parsed: TableSpill, train: TableSpill, held_out: TableSpill) -> None:
        """Settle the layout, and fill `train` and `held_out` with converted rows."""
        with TableSpill() as marks:
            places = list(self._survey(parsed, marks))
            for table, mark, (origin, unit) in zip(parsed, marks, places, strict=True):
                converted = self._layout.labelled(Rows(table, origin, unit, mark["position"].to_numpy()))
                held = mark["held"].to_numpy()
                train.append(converted.filter(~held))
                held_out.append(converted.filter(held))
        if not train.rows:
            raise InputError(
                f"{self._files.key}.train has so few rows ({held_out.rows}) that all were held out. "
                f"Add rows, or set {self._files.key}.dev_fraction to 0."
            )

    def fit(self, train: TableSpill) -> TaskSchema:
        config, layout = self._job.config, self._layout
        seed = derive_seed(config.seed, "sample")
        fitter = FeatureFitter(layout.numbers, layout.categories, config.model, rows=train.rows, seed=seed)
        for block in in_blocks(train, self._block_rows):
            fitter.add(block)
            self._target.add(block[layout.target])
        target = self._target.target()
        set_aside = fitter.set_aside(keep=self._task.categorical)
        self._notices += [f"The column {name!r} is set aside: {why}." for name, why in set_aside.items()]
        features = fitter.features(without=list(set_aside))
        if not features.names:
            raise InputError(
                f"{self._files.key}.train has no column to learn from: {listed(list(set_aside))} hold ids, free "
                f"text or one value. Add columns, or list these under {self._files.key}.categorical."
            )
        schema = TaskSchema(features=features, target=target)
        self._layout = Layout.of(schema, layout.read)
        return schema

    def write_scored(self, split: str, schema: TaskSchema, tables: Iterable[pa.Table]) -> tuple[Chunk, ...]:
        """Write the chunks of dev or test, in the order of their rows."""
        return tuple(
            self._write_chunk(split, number, self._remarks[split].encode_for_scoring(schema, block))
            for number, block in enumerate(in_blocks(tables, self._block_rows))
        )

    def write_scored_files(self, split: str, schema: TaskSchema) -> tuple[Chunk, ...]:
        chunks = self.write_scored(split, schema, map(self._layout.labelled, self._labelled_rows(split)))
        self._remarks[split].require_a_known_label(schema, f"{self._files.key}.{split}")
        return chunks

    def write_shuffled(self, schema: TaskSchema, train: TableSpill) -> tuple[Chunk, ...]:
        """Deal each row to a random chunk. Every epoch shuffles within the chunks."""
        row_bytes = 4 * len(schema.features.names) + 8
        count = math.ceil(train.rows * row_bytes / CHUNK_BYTES)
        random = np.random.default_rng(derive_seed(self._job.config.seed, "deal"))
        hands: list[list[int]] = [[] for _ in range(count)]
        with Spill() as dealt:
            for block in in_blocks(train, self._block_rows):
                examples = schema.features.encode(block)
                examples["target"] = schema.target.for_training(block[schema.target.name])
                owners = torch.from_numpy(random.integers(count, size=len(block)))
                shares = owners.argsort(stable=True).split(owners.bincount(minlength=count).tolist())
                for hand, rows in zip(hands, shares, strict=True):
                    hand.append(dealt.put(safetensors.torch.save(take(examples, rows))))
            return tuple(
                self._write_chunk("train", number, join([safetensors.torch.load(dealt.get(part)) for part in hand]))
                for number, hand in enumerate(hands)
            )

    def _survey(self, parsed: TableSpill, marks: TableSpill) -> Iterator[tuple[str, str]]:
        """Spill the training files as parsed, with each row's position and side. Yield each block's origin."""
        task, inputs = self._task, self._files.inputs
        census = {name: Census() for name in inputs}
        holdout = Holdout(0 if task.dev else task.dev_fraction)
        for rows in self._labelled_rows("train"):
            cells = {name: read_cells(rows, name, task.read) for name in inputs}
            for name in inputs:
                census[name].add(cells[name])
            parsed.append(rows.table.select([*inputs, task.target]))
            marks.append(pa.table({"position": rows.positions, "held": holdout.pick(cells)}))
            yield rows.origin, rows.unit
        numbers = [name for name in inputs if census[name].holds_numbers and name not in task.categorical]
        categories = sorted(set(inputs) - set(numbers))
        self._layout = replace(self._layout, numbers=numbers, categories=categories)
        self._notices += [
            f"The column {name!r} is read as categories, since {census[name].padded_example!r} has a leading zero."
            for name in categories
            if census[name].looks_numeric and name not in task.categorical
        ]

    def _labelled_rows(self, split: str) -> Iterator[Rows]:
        remarks = self._remarks[split]
        blocks = remarks.rows(self._files.splits[split])
        return remarks.labelled_rows(blocks, self._layout, drop_others=self._task.drop_unlabelled)

    def _write_chunk(self, split: str, number: int, examples: Examples) -> Chunk:
        block = write_block(self._job.prepared.folder, f"{split}-{number:05d}", examples)
        return Chunk(block=block, rows=row_count(examples))
