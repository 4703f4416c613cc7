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
    """The files of one split, and the rows of the `last`.

    `draws` tells if reading the arrays drew random numbers, as augmentation does.
    """

    urls: tuple[str, ...]
    last: Examples
    range: TargetRange
    draws: bool


def store_arrays(folder: Store, split: str, arrays: Arrays) -> StoredArrays:
    """Write the rows as files, and find the range of their targets in the same pass, since a Dataset may be slow.

    The result also has the last file's rows, and whether reading drew random numbers, which shows augmentation.
    """
    urls = list[str]()
    extremes = set[float]()
    total = 0.0
    rows = 0
    is_whole = True
    before = generator_states()
    for examples in _in_files(arrays):
        block = keep_block(folder, f"{split}-{len(urls):05d}", examples)
        urls.append((folder / block.name).url)
        targets = examples["target"].double()
        distinct = targets.unique().tolist()
        # The two lowest and the two highest.
        extremes.update(distinct[:2], distinct[-2:])
        total += float(targets.sum()) / targets[0].numel()
        rows += len(targets)
        is_whole &= bool((targets == targets.round()).all())
    found = TargetRange(extremes=sorted(extremes), mean=total / rows, is_whole=is_whole)
    return StoredArrays(tuple(urls), examples, found, generator_states() != before)


def _in_files(arrays: Arrays) -> Iterator[Examples]:
    """Join the rows into blocks of about FILE_BYTES."""
    blocks = []
    size = 0
    for examples in arrays.examples():
        blocks.append({name: each.clone() for name, each in examples.items()})
        size += sum(each.nbytes for each in examples.values())
        if size >= FILE_BYTES:
            yield join(blocks)
            blocks = []
            size = 0
    if blocks:
        yield join(blocks)
