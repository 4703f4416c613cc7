"""The rows of a model from before rows had keys. Its prepared data has them only in encoded form."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from pandas.util import hash_array

from shardfit.data.columns.data_warnings import DataWarnings
from shardfit.data.datasets.prepared import Prepared
from shardfit.data.datasets.task_files import TaskFiles, require_columns
from shardfit.data.rows.disk_array import DiskArray
from shardfit.data.rows.keyed_rows import Lineage
from shardfit.data.rows.keying import EarlierRows
from shardfit.data.rows.marks import MARKS_TYPE, RowMark
from shardfit.data.rows.moved_values import Matcher
from shardfit.data.rows.values import Hashes, RowValues
from shardfit.kinds.ancestors import for_the_champion
from shardfit.kinds.builtin.model_view import ModelInputs
from shardfit.kinds.builtin.reading import draws_of
from shardfit.kinds.builtin.typed_rows import TypedRows
from shardfit.learning.batching.examples import Examples, positions_within, target_of
from shardfit.learning.inputs.number_matrix import as_column
from shardfit.learning.inputs.table_features import Features
from shardfit.learning.inputs.text_columns import KEY_SHIFTS, text_names
from shardfit.learning.networks.task_schema import TaskSchema
from shardfit.learning.profiles.profiles import TARGET

_SPLITS = ("train", "dev")
# A text's 64-bit hash is cut into so many pieces, which float32 holds exactly.
_HASH_PIECES = 4


def encoded_rows(prepared: Prepared, files: TaskFiles, typed: TypedRows, time: str | None) -> EarlierRows:
    """Describe the rows of a model of an older format, and tonight's in its encoding, so that they can be paired.

    Such a model stored only its encoded `prepared` data.
    """
    schema = prepared.index().task
    inputs = ModelInputs(schema, files)
    if files.inputs:
        with for_the_champion():
            require_columns(str(files.splits["train"][0]), files.columns, inputs.wanted_columns, "Add it to the file")
    names = _signature_columns(schema)
    # The pieces of one text's hash share a title.
    vector = [f"{name} {place}" for place, name in enumerate(names)]
    titles = {own: name or inputs.layout.input_columns[0] for own, name in zip(vector, names, strict=True)}
    dates = {part: column.name for column in inputs.layout.readings.dates for part in column.parts}
    titles = {own: dates.get(name, name) for own, name in titles.items()} | {TARGET: inputs.layout.target_column}
    compared = [own for own, name in zip(vector, names, strict=True) if name not in inputs.ignored_inputs] + [TARGET]

    def as_table(examples: Examples) -> pa.Table:
        """Turn encoded rows into a table of numbers and a hash of the target, by which they are compared."""
        numbers = as_column(_signature(schema, examples).astype(np.float64))
        return pa.table(numbers | {TARGET: _target_keys(schema, examples)})

    def stored() -> Iterator[pa.Table]:
        """Yield the old model's training and dev rows, as tables to compare."""
        return (as_table(examples) for split in _SPLITS for examples in prepared.stream(split))

    def tonight() -> Iterator[pa.Table]:
        """Yield tonight's rows as the old model encodes them, as tables to compare."""
        tables = inputs.tables(typed, *typed.keyed_splits)
        return (as_table(DataWarnings().encode_for_scoring(schema, table)) for table in tables)

    values = RowValues(sum(map(prepared.rows, _SPLITS)), stored, compared, vector, titles)
    marks = DiskArray(values.rows, MARKS_TYPE)
    for span in marks.spans():
        marks[span] = np.where(np.arange(span.start, span.stop) < prepared.rows("train"), RowMark.TRAIN, RowMark.DEV)
    lineage = Lineage(draws_of(values.hashes()), marks, DiskArray(0, np.uint64))
    encoded_tonight = replace(values, rows=typed.count(*typed.keyed_splits), blocks=tonight)
    return EarlierRows(lineage, values, encoded_tonight, time=time)


def _signature(schema: TaskSchema, examples: Examples) -> NDArray[np.float32]:
    """Turn the inputs of encoded rows into a matrix of numbers, by which equal rows are recognized.

    It has a column for each of `_signature_columns`. A text is given by the pieces of its hash.
    """
    features = schema.features
    if not isinstance(features, Features):
        ids = "pieces.ids" if "pieces.ids" in examples else "tokens.words"
        return _row_hashes(examples, ids).view(np.uint16).reshape(-1, _HASH_PIECES).astype(np.float32)
    numbers = examples["numbers"].numpy()[:, : len(features.numbers)]
    if not features.scaled:
        numbers = numbers / np.array([column.deviation or np.inf for column in features.numbers], dtype=np.float32)
    texts = [examples["text_keys"].numpy()] if text_names(features) else []
    return np.hstack([numbers, examples["categories"].numpy(), *texts], dtype=np.float32)


def _signature_columns(schema: TaskSchema) -> list[str]:
    """Name the input behind each column of `_signature`, the matrix by which equal encoded rows are recognized.

    A text takes several columns, one for each piece of its hash. If a text is the only input, they have no name.
    """
    features = schema.features
    if not isinstance(features, Features):
        return [""] * _HASH_PIECES
    return features.names + [name for name in text_names(features) for _ in KEY_SHIFTS]


def _target_keys(schema: TaskSchema, examples: Examples) -> Hashes:
    """Hash each row's target, alike whether the row was encoded for training or for scoring.

    A target is a tag for each token, a row of several labels or numbers, or a single label or number.
    """
    if "target" not in examples:
        return _row_hashes(examples, "tokens.target")
    target = target_of(examples)
    if target.ndim == 2:
        return Matcher(np.zeros(target.shape[1])).keys(target.numpy())[0]
    # Only scoring takes numbers as they are.
    if target.dtype == torch.float64:
        target = schema.target.for_training(pa.chunked_array([target.numpy()]))["target"]
    if target.is_floating_point():
        # Adding 0 turns -0.0 into 0.0.
        target = (target + 0.0).view(torch.int32)
    keys: Hashes = hash_array(target.numpy().astype(np.int64))
    return keys


def _row_hashes(examples: Examples, name: str) -> Hashes:
    """Hash each row's sequence of ids in the tensor `name`."""
    lengths = examples[f"{name.partition('.')[0]}.lengths"]
    ids = hash_array(examples[name].long().numpy())
    entries = hash_array(ids + positions_within(lengths).numpy().view(np.uint64))
    sums = np.concatenate([np.zeros(1, np.uint64), entries.cumsum()])
    bounds = np.concatenate([[0], lengths.cumsum(0).numpy()])
    return np.asarray(np.diff(sums[bounds]), dtype=np.uint64)
