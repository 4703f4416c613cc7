"""From a task's files to shuffled chunks of tensors, in bounded memory.

The files are parsed once. Later passes read scratch files: the first settles each column's kind, the
second fits scaling and vocabularies on the training rows, and the third encodes and shuffles.
"""

import math
from collections.abc import Iterable, Iterator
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
from shardfit.storage.census import Census
from shardfit.storage.holdout import Holdout
from shardfit.storage.layout import Layout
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
    with TableSpill() as train, TableSpill() as held_out:
        preparation = _Preparation(job)
        preparation.split(train, held_out)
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

    def split(self, train: TableSpill, held_out: TableSpill) -> None:
        """Settle the layout, and fill `train` and `held_out` with converted rows."""
        holdout = Holdout(0 if self._task.dev else self._task.dev_fraction)
        for rows in self._labelled_rows("train", self._surveyed_rows()):
            converted = self._layout.labelled(rows)
            held = holdout.pick(converted.drop_columns(self._layout.target))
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
        schema = TaskSchema(features=fitter.features(), target=self._target.target())
        self._layout = Layout.of(schema, layout.read)
        return schema

    def write_scored(self, split: str, schema: TaskSchema, tables: Iterable[pa.Table]) -> tuple[Chunk, ...]:
        """Write the chunks of dev or test, in the order of their rows."""
        return tuple(
            self._write_chunk(split, number, self._remarks[split].encode_for_scoring(schema, block))
            for number, block in enumerate(in_blocks(tables, self._block_rows))
        )

    def write_scored_files(self, split: str, schema: TaskSchema) -> tuple[Chunk, ...]:
        blocks = self._labelled_rows(split, self._remarks[split].rows(self._files.splits[split]))
        chunks = self.write_scored(split, schema, map(self._layout.labelled, blocks))
        self._remarks[split].require_a_known_label(schema, f"{self._files.key}.{split}")
        return chunks

    def write_shuffled(self, schema: TaskSchema, train: TableSpill) -> tuple[Chunk, ...]:
        """Deal each row to a random chunk. Every epoch shuffles within the chunks."""
        row_bytes = 4 * (len(schema.features.names) + sum(bool(each.edges) for each in schema.features.numbers)) + 8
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

    def _surveyed_rows(self) -> Iterator[Rows]:
        """The training rows, from scratch files, once a first pass over them all has settled the layout."""
        census = {name: Census(name) for name in [*self._files.inputs, self._task.target]}
        with TableSpill() as parsed, TableSpill() as positions:
            places = []
            for rows in self._remarks["train"].rows(self._files.splits["train"]):
                for name, column in census.items():
                    column.add(read_cells(rows, name, self._task.read))
                parsed.append(rows.table.select(list(census)))
                positions.append(pa.table({"position": rows.positions}))
                places.append((rows.origin, rows.unit))
            self._settle_layout(census)
            for table, at, (origin, unit) in zip(parsed, positions, places, strict=True):
                yield Rows(table, origin, unit, at["position"].to_numpy())

    def _settle_layout(self, census: dict[str, Census]) -> None:
        numbers, categories = [], []
        for name in self._files.inputs:
            if name in self._task.categorical:
                categories.append(name)
            elif reason := census[name].reason_to_set_aside():
                self._notices.append(f"The column {name!r} is set aside: {reason}.")
            else:
                (numbers if census[name].holds_numbers else categories).append(name)
                self._notices += [f"The column {name!r} {doubt}."] if (doubt := census[name].doubt()) else []
        if not numbers + categories:
            raise InputError(
                f"{self._files.key}.train has no column to learn from: {listed(self._files.inputs)} hold ids, free "
                f"text or one value. Add columns, or list these under {self._files.key}.categorical."
            )
        numbered = census[self._task.target].holds_only_numbers
        self._layout = replace(self._layout, numbers=numbers, categories=categories, labels_are_numbers=numbered)

    def _labelled_rows(self, split: str, blocks: Iterable[Rows]) -> Iterator[Rows]:
        # The layout is looked up for each block, since reading the first may settle it.
        drop = self._task.drop_unlabelled
        return self._remarks[split].labelled_rows(blocks, lambda rows: self._layout.with_labels(rows, drop_others=drop))

    def _write_chunk(self, split: str, number: int, examples: Examples) -> Chunk:
        block = write_block(self._job.prepared.folder, f"{split}-{number:05d}", examples)
        return Chunk(block=block, rows=row_count(examples))
