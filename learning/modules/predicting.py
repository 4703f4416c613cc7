"""A module's predictions, and a record of a few by which a later load tells whether it still makes them."""

import hashlib
import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from shardfit.core.errors import InputError, blaming
from shardfit.core.records import Record
from shardfit.learning.modules.items import Items
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.runtime.generators import seed_generators
from shardfit.learning.runtime.trees import leaves_of

Columns = dict[str, list[Any]]
Answers = dict[str, list[float | str]]
"""By column, some predicted numbers, and a hash in place of each other value, which may quote the input."""

ANSWERED_ITEMS = 16
_SAMPLED_FILES = 4
_START_BYTES = 64 << 10
# Every load reads the samples.
_MOST_SAMPLE_BYTES = 16 << 20
_MOST_ANSWERS = 256
_HASH_DIGITS = 8
# Another processor rounds otherwise, which moves numbers a little and may swap two classes that nearly tie.
_TOLERANCE = 5e-3
_TOLERATED_SHARE = 0.05


class Sample(Record):
    """The first `size` bytes of a training file. Only their hash is stored."""

    name: str
    size: int
    sha256: str

    @contextmanager
    def laid_out(self, file: Path) -> Iterator[Path | None]:
        """Yield the path of a file that holds just the sampled bytes, or None if `file` no longer starts with them."""
        content = b""
        with suppress(OSError), file.open("rb") as stream:
            content = stream.read(self.size)
        if hashlib.sha256(content).hexdigest() != self.sha256:
            yield None
        elif file.stat().st_size == self.size:
            yield file
        else:
            with tempfile.TemporaryDirectory(prefix="shardfit-") as scratch:
                start = Path(scratch, file.parent.name, file.name)
                start.parent.mkdir(exist_ok=True)
                start.write_bytes(content)
                yield start


def choose_samples(learner: ModuleLearner, files: Mapping[str, Path]) -> tuple[Sample, ...]:
    """Pick a few training files, on whose items a later load can check that the module still predicts the same.

    Of each, the sample is the first lines if the dataset takes those, or else the whole file if it is small.
    """
    names = list(files)
    places = np.linspace(0, len(names) - 1, min(len(names), _SAMPLED_FILES)).round().astype(int)
    samples = (_sample_of(learner, names[place], files[names[place]]) for place in places)
    return tuple(filter(None, samples))


def _sample_of(learner: ModuleLearner, name: str, file: Path) -> Sample | None:
    """Choose how much of a file's start to use as a sample, from which the dataset can make an item.

    The first lines of a text file are tried, and then the whole file unless it is too large. Return None if neither
    gives an item.
    """
    with file.open("rb") as stream:
        # Only a part of a file shows whether the dataset learns from the first file that it is given.
        start = stream.read(min(_START_BYTES, file.stat().st_size // 2)) + stream.readline(_START_BYTES)
    # Bytes that are no text may be cut anywhere, and a reader of those could crash on half a file.
    contents = [] if b"\0" in start else [start]
    if file.stat().st_size <= _MOST_SAMPLE_BYTES:
        contents.append(file.read_bytes())
    for content in contents:
        sample = Sample(name=name, size=len(content), sha256=hashlib.sha256(content).hexdigest())
        with suppress(InputError), sample.laid_out(file) as path:
            if path and few_items(learner, [path], ANSWERED_ITEMS):
                return sample
    return None


def few_items(learner: ModuleLearner, files: Sequence[Path], most: int, seed: int = 0) -> list[Any]:
    """Load at most that many items, spread evenly through the files."""
    items = Items(learner.dataset(files, train=False), files).spread(most)
    return [items.load([place], seed * most + place)[0] for place in range(len(items))]


@torch.no_grad()
def predicted(learner: ModuleLearner, host: ModuleLearner, items: Sequence[Any]) -> Columns:
    """Predict the output columns for these items with `learner`.

    `host` is the learner on the CPU that collates them. If the module has its own `collate`, each item is a batch.
    """
    # A collate of the user's may sort its items, which would part the rows from their sources.
    batches = [[each] for each in items] if host.method("collate") else [list(items)]
    parts = [columns_of(learner.eval().predict(host.eval().collate(each)), len(each)) for each in batches]
    return {name: [row for part in parts for row in part[name]] for name in parts[0]}


def columns_of(outputs: Any, rows: int) -> Columns:
    """Check what the module's `predict` returned, and turn it into lists."""
    wanted = "Return a dict with a tensor or a list for each column, and a row for each item"
    if not isinstance(outputs, Mapping):
        raise InputError(f"The module's predict returned a {type(outputs).__name__}. {wanted}.")
    with blaming("The module's predict returned something that is no column", wanted):
        columns = {
            str(name): pa.array(each.tolist() if isinstance(each, Tensor) else list(each)).to_pylist()
            for name, each in outputs.items()
        }
    for name, column in columns.items():
        if len(column) != rows:
            raise InputError(
                f"The module's predict returned {len(column)} rows as {name!r} for {rows} items. {wanted}."
            )
    return columns


def answers_to(learner: ModuleLearner, items: Sequence[Any], seed: int = 0) -> Answers:
    """Predict for these items, and keep what a later load is compared with."""
    seed_generators(seed, learner.device)
    return answers_of(predicted(learner, learner.on_the_host(), items))


def answers_of(columns: Columns) -> Answers:
    """Thin out each column of predictions to a few numbers and hashes, to be compared at a later load."""
    answers = {}
    for name, column in columns.items():
        values = [leaf for _, leaf in leaves_of(column)]
        stride = math.ceil(len(values) / _MOST_ANSWERS) or 1
        answers[name] = [_answer(each) for each in values[::stride]]
    return answers


def _answer(value: Any) -> float | str:
    """Keep a finite number as it is, and hash any other predicted value, since that may quote the input."""
    if isinstance(value, float) and math.isfinite(value):
        return value
    return hashlib.sha256(repr(value).encode()).hexdigest()[:_HASH_DIGITS]


def differing_columns(then: Answers, now: Answers) -> list[str]:
    """List the predicted columns of `then` that are gone or have other values `now`. A further one does not count."""
    return [name for name, values in then.items() if name not in now or not _agree(values, now[name])]


def _agree(then: Sequence[float | str], now: Sequence[float | str]) -> bool:
    """Tell whether two lists of predicted values are nearly all the same, up to rounding."""
    if len(then) != len(now):
        return False
    scale = max((abs(each) for each in then if isinstance(each, float)), default=0.0)
    misses = 0
    for old, new in zip(then, now, strict=True):
        if isinstance(old, float) and isinstance(new, float):
            differs = abs(old - new) > _TOLERANCE * scale
        else:
            differs = old != new
        if differs:
            misses += 1
    return misses <= _TOLERATED_SHARE * len(then)
