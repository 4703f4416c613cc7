"""A program's arrays as files in the store, which a task of type torch then trains on."""

from collections.abc import Iterator
from dataclasses import dataclass

from shardfit.data.datasets.arrays import Arrays
from shardfit.learning.batching.examples import Examples, join
from shardfit.learning.feed_forward.trial import TargetRange
from shardfit.learning.runtime.generators import generator_states
from shardfit.storage.fs.store import Store
from shardfit.storage.models.frozen import keep_block

FILE_BYTES = 32 << 20


@dataclass(frozen=True)
class StoredArrays:
    """`draws` tells if reading them drew random numbers, as augmentation does. `last` has the last file's rows."""

    urls: tuple[str, ...]
    last: Examples
    range: TargetRange
    draws: bool


def store_arrays(folder: Store, split: str, arrays: Arrays) -> StoredArrays:
    """Rows are read once, since a Dataset may be slow."""
    urls = list[str]()
    extremes = set[float]()
    total = 0.0
    rows = 0
    is_whole = True
    before = generator_states()
    for examples in _in_files(arrays):
        urls.append((folder / keep_block(folder, f"{split}-{len(urls):05d}", examples).name).url)
        targets = examples["target"].double()
        extremes.update((distinct := targets.unique().tolist())[:2], distinct[-2:])
        total = total + float(targets.sum()) / targets[0].numel()
        rows = rows + len(targets)
        is_whole &= bool((targets == targets.round()).all())
    found = TargetRange(extremes=sorted(extremes), mean=total / rows, is_whole=is_whole)
    return StoredArrays(tuple(urls), examples, found, generator_states() != before)


def _in_files(arrays: Arrays) -> Iterator[Examples]:
    blocks = []
    size = 0
    for examples in arrays.examples():
        blocks.append({name: each.clone() for name, each in examples.items()})
        if (size := size + sum(each.nbytes for each in examples.values())) >= FILE_BYTES:
            yield join(blocks)
            blocks = []
            size = 0
    if blocks:
        yield join(blocks)
