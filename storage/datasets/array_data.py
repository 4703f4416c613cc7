"""A program's arrays as prepared data in the store, where workers find them."""

import hashlib
import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack

import safetensors.torch

from shardfit.core.errors import DamageError, InputError
from shardfit.core.seeds import derive_seed
from shardfit.learning.batching.examples import Examples
from shardfit.learning.feed_forward.trial import TargetRange
from shardfit.learning.runtime.generators import generator_states, own_generators
from shardfit.storage.datasets.arrays import Arrays
from shardfit.storage.datasets.prepared import Chunk, ChunkIndex, Prepared, read_index
from shardfit.storage.datasets.spill import Spill
from shardfit.storage.fs.blocks import digest
from shardfit.storage.fs.store import Store


class ArrayData(Prepared):
    """It has no schema, since its rows need no encoding."""

    def chunks(self, split: str) -> tuple[Chunk, ...]:
        return read_index(self.folder, ChunkIndex).chunks.get(split, ())

    def is_usable(self) -> bool:
        """The module is tried on the first chunk before the flow starts, which would fix any other."""
        try:
            return self.exists() and bool(self.load("train", 0))
        except DamageError as damage:
            logging.getLogger(__name__).warning("%s The data is prepared again.", damage.finding)
            return False


class _Split(Spill):
    """Rows are read once, since a Dataset may be slow, and may not give the same ones again."""

    def __init__(self, arrays: Arrays) -> None:
        super().__init__()
        self._arrays, self._blocks, self.rows = arrays, list[int](), 0

    def read(self) -> None:
        hashes, extremes, sums, is_whole = {"inputs": hashlib.sha256(), "target": hashlib.sha256()}, [], [], True
        for examples in self._arrays.examples():
            self._blocks.append(self.put(safetensors.torch.save({k: each.clone() for k, each in examples.items()})))
            for name, tensor in examples.items():
                hashes[name].update(tensor.numpy().data)
            targets = examples["target"].double()
            self.rows += len(targets)
            extremes += (distinct := targets.unique().tolist())[:2] + distinct[-2:]
            sums.append(float(targets.sum()) / targets[0].numel())
            is_whole &= bool((targets == targets.round()).all())
        self.shapes = [tuple(tensor.shape[1:]) for tensor in examples.values()]
        self.content = [[hashes[name].hexdigest(), str(tensor.dtype)] for name, tensor in examples.items()], self.shapes
        distinct = sorted(set(extremes))
        self.range = TargetRange(
            extremes=sorted({*distinct[:2], *distinct[-2:]}), mean=sum(sums) / self.rows, is_whole=is_whole
        )

    def __iter__(self) -> Iterator[Examples]:
        return (safetensors.torch.load(self.get(block)) for block in self._blocks)


def store_arrays(home: Store, given: Mapping[str, Arrays], seed: int) -> tuple[ArrayData, dict[str, TargetRange]]:
    """`given` has train, and perhaps dev. Also returns the range of the targets of each setting."""
    with ExitStack() as stack:
        splits = {split: stack.enter_context(_Split(arrays)) for split, arrays in given.items()}
        # A Dataset with random transforms must give the same rows after a restart, or the run would not resume.
        stack.enter_context(own_generators(derive_seed(seed, "transforms")))
        for name, split in splits.items():
            given[name].columns = given["train"].columns
            before = generator_states()
            split.read()
            given[name].draws = generator_states() != before
            if split.shapes != splits["train"].shapes:
                raise InputError(
                    f"{given[name].setting} has inputs and targets of the shapes {split.shapes}, but the training "
                    f"data's are {splits['train'].shapes}. Make them alike."
                )
        fingerprint = digest({"arrays": {name: split.content for name, split in splits.items()}, "seed": seed})
        data = ArrayData(home / "prepared" / fingerprint, fingerprint)
        if not data.is_usable():
            chunks = {"train": data.write_shuffled(iter(splits["train"]), splits["train"].rows, seed)}
            data.publish(ChunkIndex(chunks=chunks | {"dev": data.write_chunks("dev", splits.get("dev", ()))}))
        return data, {given[name].setting: split.range for name, split in splits.items()}
