"""From a task's typed rows to shuffled chunks of tensors, in bounded memory.

One pass sorts the rows by their sides into scratch files, one fits scaling and vocabularies on the training rows, and
one encodes and shuffles them.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from shardfit.configs.schema import Config
from shardfit.core.errors import InputError
from shardfit.core.overlap import overlapped
from shardfit.core.seeds import derive_seed
from shardfit.data.columns.data_warnings import DataWarnings, weightless
from shardfit.data.datasets.identity import inherited_schema
from shardfit.data.datasets.prepared import Chunk, Index, Prepared
from shardfit.data.datasets.task_files import TaskFiles
from shardfit.data.rows.disk_array import selected
from shardfit.data.rows.keyed_rows import KeyedRows, with_their_marks
from shardfit.data.rows.marks import RowMark, has, marked
from shardfit.data.rows.spill import TableSpill, in_blocks
from shardfit.data.values.rows import rows_per_block
from shardfit.kinds.builtin.age_weights import own_weights
from shardfit.kinds.builtin.corpora import Corpus
from shardfit.kinds.builtin.model_view import ModelInputs
from shardfit.kinds.builtin.typed_rows import TypedRows, without_holdout_columns
from shardfit.learning.batching.examples import Examples, row_count
from shardfit.learning.inputs.number_matrix import narrowed, widened, with_named_numbers
from shardfit.learning.networks.task_schema import TaskSchema
from shardfit.learning.profiles.profiles import TARGET, Profiler
from shardfit.learning.profiles.row_sample import RowSample
from shardfit.learning.targets.base import Fitter, Target
from shardfit.learning.targets.row_weights import rows_that_count, total_weight, training_weights, with_weights

# What a dev chunk says of each row: its place among the labelled rows of its files, and its half.
_PLACE = " row"
_HALF = " half"
# A small table misses its dev rows the most, and is refitted in seconds.
_MOST_ROWS_TO_REFIT = 10_000


def prepare_task(config: Config, files: TaskFiles, rows: KeyedRows, prepared: Prepared) -> None:
    """Fit a task's features and target to its training rows, and write the encoded chunks of each split."""
    with TableSpill() as train, TableSpill() as held_out:
        preparation = _Preparation(config, files, rows)
        preparation.split(train, held_out)
        schema = preparation.fit(train, prepared)
        chunks = {"dev": preparation.write_scored("dev", schema, held_out, prepared)}
        for split in sorted(files.splits.keys() - {"train"}):
            chunks[split] = preparation.write_scored_files(split, schema, prepared)
        preparation.check_dev_rows(schema, prepared, chunks["dev"])
        chunks["train"] = prepared.write_shuffled(preparation.encoded(schema, train), train.rows, config.seed)
    prepared.publish(preparation.index(schema, chunks, prepared))


def read_training_rows(config: Config, files: TaskFiles, rows: KeyedRows) -> pa.Table:
    """Read all of a task's training rows into memory, before encoding. A chunk's `row` tensor points into them."""
    with TableSpill() as train, TableSpill() as held_out:
        preparation = _Preparation(config, files, rows)
        preparation.split(train, held_out)
        return with_named_numbers(pa.concat_tables(map(widened, train)), preparation.numbers)


class _Preparation:
    """The passes that prepare one task, and what they learn on the way."""

    def __init__(self, config: Config, files: TaskFiles, rows: KeyedRows) -> None:
        """Open a task's stored rows and their marks, and set up how its columns are read."""
        self._config = config
        self._files = files
        self._task = files.config
        self._typed = TypedRows.of(rows)
        self._marks = rows.marks()
        self._row_index = rows.index()
        self._group = self._row_index.group
        self._time = self._row_index.time
        self._age_weights = own_weights(rows)
        self._inherited = inherited_schema(config, files.name)
        self._corpus: Corpus = files.config.kind.inputs.load("corpus")(config, files, self._inherited)
        if not self._reads_as_its_parent:
            self._corpus.layout = self._typed.parsed.columns.layout(self._corpus.layout.settings)
        self._warnings = {split: DataWarnings() for split in ("train", "dev", "test")}
        self._dev_sample = RowSample()
        self._total_weight = 0.0

    @property
    def numbers(self) -> Sequence[str]:
        """The names of the numeric inputs, in their order."""
        return self._corpus.layout.numbers

    @property
    def _reads_as_its_parent(self) -> bool:
        """Whether the model of init_from fixes how the columns are read."""
        return bool(self._inherited and self._task.kind.inputs.is_table)

    def index(self, schema: TaskSchema, chunks: dict[str, tuple[Chunk, ...]], prepared: Prepared) -> Index:
        """Write the sample of the dev rows, and make the index of the prepared data."""
        dev_sample = None
        if self._dev_sample.count:
            dev_sample = prepared.write_sample(with_named_numbers(self._dev_sample.rows, self.numbers))
        wants_refit = self._task.refit
        if wants_refit is None:
            wants_refit = self._gains_by_a_refit(schema.target, chunks)
        return Index(
            task=schema,
            chunks=chunks,
            notices=tuple(self._notices()),
            dev_sample=dev_sample,
            needs_refit=wants_refit and bool(chunks["dev"]),
            is_keyed=True,
        )

    def _gains_by_a_refit(self, target: Target, chunks: Mapping[str, Sequence[Chunk]]) -> bool:
        """Whether to train once more with the dev rows, where the config leaves that open.

        It does if rows are held out by time, or by a group that is also an input. It also does for a small table that
        trains an ensemble alone, unless thresholds or quantiles are chosen on the dev rows.
        """
        config = self._config
        task = self._task
        # A model would never learn the latest trend, or the ids that were held out.
        if self._time or self._group in self._corpus.layout.input_columns:
            return True
        rows = sum(chunk.rows for chunk in (*chunks["train"], *chunks["dev"])) + self._row_index.counts.inherited
        is_small = rows <= _MOST_ROWS_TO_REFIT
        is_default = config.model.members and len(config.tasks) == 1 and task.holds_rows_out
        return bool(is_default and is_small and not target.is_tuned_on_dev)

    def _notices(self) -> Iterator[str]:
        """Yield what the user should know about the columns, the holdout and each split's rows."""
        yield from self._typed.parsed.notices
        yield from self._corpus.notices
        if self._group and self._group != self._task.group:
            yield (
                f"Rows with the same {self._group!r} are held out together, so the dev scores are for new ones. To "
                f"hold out single rows, list it under {self._files.key}.categorical."
            )
            if self._group in self._corpus.layout.input_columns:
                yield (
                    f"The column {self._group!r} is also an input, so the model stores its values. To prevent that, "
                    f"name it in {self._files.key}.group."
                )
        for split, warnings in self._warnings.items():
            yield from (f"In {split}, {sentence}" for sentence in warnings.sentences())

    def split(self, train: TableSpill, held_out: TableSpill) -> None:
        """Sort the rows of the training files into the scratch files `train` and `held_out`, as was decided for each.

        A row's marks are its stored flags, and one with neither TRAIN nor DEV is left out. If training starts from an
        earlier model of a table, the columns are read as that model reads them.
        """
        tables: Iterable[pa.Table] = map(without_holdout_columns, self._typed.tables("train"))
        if self._inherited and self._reads_as_its_parent:
            tables = ModelInputs(self._inherited, self._files).tables(self._typed, "train")
        for start, table, marks in with_their_marks(tables, self._marks):
            table = narrowed(table)
            train.append(table.filter(has(marks, RowMark.TRAIN)))
            held_out.append(_dev_rows(table, marks, start))
        if not train.rows:
            raise InputError(
                f"{self._files.key}.train has so few rows ({held_out.rows}) that all were held out. "
                f"Add rows, or set {self._files.key}.dev_fraction to 0."
            )

    def fit(self, train: TableSpill, prepared: Prepared) -> TaskSchema:
        """Fit the target and the features to the training rows, and write their profile."""
        corpus = self._corpus
        inherited = self._inherited.target if self._inherited else None
        fitter: Fitter = self._task.kind.load_target().fitter(corpus.layout.target_column, self._files.key, inherited)
        seed = derive_seed(self._config.seed, "profile")
        is_text = not self._task.kind.inputs.is_table
        profiler = Profiler(train.rows, self.numbers, seed, is_text=is_text)
        for block, weighted in self._with_ages(self._blocks(train)):
            # A wild number in a row that is not to count must not set the target's scale.
            counted = rows_that_count(block) if self._task.kind.predicts_numbers else block
            fitter.add(counted[TARGET])
            profiler.add(block)
            self._total_weight += total_weight(weighted)
        if not self._total_weight:
            raise weightless(f"{self._files.key}.train", self._task.row_weight)
        target = corpus.completed(fitter.target().as_configured(self._config, self._files.name), self._typed.parsed)
        corpus.notices += fitter.notices()
        self._warnings["train"].note_typos(fitter.likely_typos())
        prepared.write_profile(profiler.profile(self._typed.parsed.splits["train"].unlabelled))
        features = corpus.fit(self._blocks(train), train.rows)
        return TaskSchema(settings=corpus.layout.settings, features=features, target=target)

    def write_scored(
        self, split: str, schema: TaskSchema, tables: Iterable[pa.Table], prepared: Prepared
    ) -> tuple[Chunk, ...]:
        """Encode and store the rows of dev or test in their order, and return their chunks.

        A dev row keeps its position in its files, and which half of the dev rows it is in. One half picks an epoch and
        the other scores it, to measure the luck in that choice.
        """

        def encode(block: pa.Table) -> Examples:
            """Encode a block for scoring. Dev rows are also sampled and perhaps weighted, and keep their place."""
            marks = [name for name in (_PLACE, _HALF) if name in block.column_names]
            if split == "dev":
                self._dev_sample.add(block.drop_columns(marks))
            if split == "dev" and self._age_weights is not None and self._row_index.weighs_dev_rows:
                block = with_weights(block, self._age_weights[block[_PLACE].to_numpy()])
            examples = self._warnings[split].encode_for_scoring(schema, block)
            # The marks' names start with a space, which keeps them apart from the user's columns.
            return examples | {name.strip(): torch.tensor(block[name].to_numpy()) for name in marks}

        return prepared.write_chunks(split, map(encode, self._blocks(tables, schema.target.outputs)))

    def write_scored_files(self, split: str, schema: TaskSchema, prepared: Prepared) -> tuple[Chunk, ...]:
        """Encode and store the rows of the dev or test files, and refuse them if they have no known label or weight.

        With model.init_from, the columns are read as that model read them, which may mean parsing the files again.
        Otherwise the rows that were already parsed serve. Of the dev files, only rows flagged as held out are written.
        """
        warnings = self._warnings[split]
        inputs = ModelInputs(schema, self._files)
        if self._reads_as_its_parent:
            tables = inputs.tables(self._typed, split)
        else:
            tables = inputs.from_typed(self._typed, split)
        if split == "dev":
            first = self._typed.count("train")
            marked_tables = with_their_marks(tables, self._marks, first)
            tables = (_dev_rows(table, marks, start - first) for start, table, marks in marked_tables)
        chunks = self.write_scored(split, schema, tables, prepared)
        warnings.require_a_known_label(schema, f"{self._files.key}.{split}")
        warnings.require_weight(schema, f"{self._files.key}.{split}")
        return chunks

    def check_dev_rows(self, schema: TaskSchema, prepared: Prepared, chunks: Sequence[Chunk]) -> None:
        """Refuse dev rows that the target cannot be tuned on or that all weigh 0, and warn if they are few."""
        if self._task.dev or self._task.dev_fraction:
            schema.target.check_dev_rows(prepared.read(chunks), self._files.key)
        self._corpus.notices += schema.target.doubts(sum(chunk.rows for chunk in chunks), self._files.key)
        self._warnings["dev"].require_weight(schema, f"The rows that are held out of {self._files.key}.train")

    def encoded(self, schema: TaskSchema, train: TableSpill) -> Iterator[Examples]:
        """Yield the encoded training rows, each with its number as `row`."""

        def encode(block: pa.Table) -> Examples:
            """Encode a block's inputs and target, with its weights relative to the mean weight."""
            weights = training_weights(block, self._total_weight / train.rows)
            return schema.features.encode(block) | schema.target.for_training(block[TARGET]) | weights

        done = 0
        blocks = (weighted for _, weighted in self._with_ages(self._blocks(train, schema.target.cells_per_row)))
        for examples in overlapped(encode, blocks, threads=2):
            yield {"row": torch.arange(row_count(examples)) + done} | examples
            done += row_count(examples)

    def _with_ages(self, blocks: Iterable[pa.Table]) -> Iterator[tuple[pa.Table, pa.Table]]:
        """Yield each block of the training rows as it is, and weighted by age."""
        if self._age_weights is None:
            yield from ((block, block) for block in blocks)
            return
        for _, block, weights in with_their_marks(
            blocks, selected(self._age_weights, marked(self._marks, RowMark.TRAIN))
        ):
            yield block, with_weights(block, weights)

    def _blocks(self, tables: Iterable[pa.Table], outputs: int = 1) -> Iterator[pa.Table]:
        """Cut rows into blocks of a fixed size, which is smaller if each row has many `outputs`."""
        rows = min(self._corpus.block_rows, rows_per_block(outputs))
        return in_blocks(map(widened, tables), rows, self._corpus.layout.converted_texts)


def _dev_rows(table: pa.Table, marks: NDArray[Any], start: int) -> pa.Table:
    """Pick the dev rows of a block that begins at row `start`, with each one's position and which half it is in.

    `marks` has each row's RowMark flags. One half of the dev rows picks an epoch, and the other shows how much of that
    epoch's score was luck.
    """
    table = table.append_column(_PLACE, pa.array(np.arange(len(table)) + start))
    return table.append_column(_HALF, pa.array(has(marks, RowMark.HALF))).filter(has(marks, RowMark.DEV))
