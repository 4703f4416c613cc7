"""Prepared data in the store: chunks of encoded rows, and an index that is written last."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import Any, Self, TypeVar

import numpy as np
import pyarrow as pa
import safetensors.torch
import torch
from pydantic import TypeAdapter

from shardfit.core.cancellation import stop_if_cancelled
from shardfit.core.errors import DamageError
from shardfit.core.overlap import overlapped
from shardfit.core.records import Record
from shardfit.core.seeds import derive_seed
from shardfit.data.rows.spill import Spill, pack_table, unpack_table
from shardfit.learning.batching.examples import Examples, join, row_count, take
from shardfit.learning.networks.task_schema import TaskSchema
from shardfit.learning.profiles.profiles import Profile
from shardfit.storage.fs.blocks import Block, block_for, read_verified, write_block
from shardfit.storage.fs.chunk_cache import read_chunk
from shardfit.storage.fs.json_records import pack_record, read_record
from shardfit.storage.fs.store import Store
from shardfit.storage.models.migrations import StoredSchema, decoded
from shardfit.storage.runs.run_history import RunHistory

CHUNK_BYTES = 16 << 20
_RESIDENT_CHUNKS = 16
_PASSING_CHUNKS = 3
INDEX = "index.json"
_PROFILE = "profile.json"


class Chunk(Record):
    """A block of encoded rows, and how many it has."""

    block: Block
    rows: int


class Index(Record):
    """What a built-in task's prepared data holds. Once it is written, that data is whole."""

    # All that planning needs, so that it opens no chunk.
    chunks: dict[str, tuple[Chunk, ...]]
    task: StoredSchema
    notices: tuple[str, ...]
    # Some dev rows as they were before encoding, for a later model to be scored on.
    dev_sample: Block | None = None
    # Whether the model would be the poorer for never training on the dev rows.
    needs_refit: bool = False
    # See `TaskData.is_from_keyed_rows`. Formats 1 and 2 lack the field, and so get False.
    is_keyed: bool = False


AnyIndex = TypeVar("AnyIndex", bound=Record)


@dataclass(frozen=True)
class TaskData(ABC):
    """The address of one task's prepared data, for any kind of model. The fingerprint covers its files and settings."""

    folder: Store
    fingerprint: str

    @abstractmethod
    def is_whole(self) -> bool:
        """Say whether the data is complete enough to be trained on."""

    @abstractmethod
    def chunk_rows(self, split: str) -> list[int]:
        """List how many rows each chunk of a split has."""

    @abstractmethod
    def rows(self, split: str) -> int:
        """Count the rows of a split."""

    @property
    @abstractmethod
    def is_from_keyed_rows(self) -> bool:
        """Whether it was made from rows that the store keeps under rows/, with their keys and their split.

        All new data is. Data of stored formats 1 and 2 is not: its chunks are the only record of its rows and its
        split, so they cannot be made again and must not be deleted.
        """

    @property
    @abstractmethod
    def schema(self) -> TaskSchema | None:
        """The features and the target of a built-in task, and None for other kinds."""

    @property
    @abstractmethod
    def needs_refit(self) -> bool:
        """Whether the model should be trained again on the dev rows too, unless the config says otherwise."""

    @property
    @abstractmethod
    def notices(self) -> tuple[str, ...]:
        """What the user should hear about the data."""

    def exists(self) -> bool:
        """Say whether the index is there, which is written last."""
        return self.folder.exists(INDEX)

    def publish(self, index: Record) -> None:
        """Write the index, which marks the data as prepared."""
        self.folder.write(INDEX, pack_record(index))

    def withdraw(self) -> None:
        """Delete the index, so that the data counts as not prepared."""
        self.folder.delete([INDEX])

    def delete(self) -> None:
        """Delete the index and the data."""
        # With the index gone first, what a crash leaves is not taken for whole.
        self.withdraw()
        self.folder.delete_all()


@dataclass(frozen=True)
class Prepared(TaskData):
    """The data of a built-in task, as chunks of encoded rows."""

    @classmethod
    def of(cls, data: TaskData) -> Self:
        """Narrow the type of data that is known to be a built-in task's."""
        assert isinstance(data, cls)
        return data

    def is_whole(self) -> bool:
        """Say whether the index and the first training chunk are there. Retention may have deleted the chunks."""
        return self.exists() and all(self.folder.exists(chunk.block.name) for chunk in self.chunks("train")[:1])

    @property
    def is_from_keyed_rows(self) -> bool:
        return self.index().is_keyed

    @property
    def schema(self) -> TaskSchema:
        return self.index().task

    @property
    def needs_refit(self) -> bool:
        return self.index().needs_refit

    @property
    def notices(self) -> tuple[str, ...]:
        return self.index().notices

    def training_chunk_names(self) -> list[str]:
        """List the files of training chunks that are still in the store."""
        return [name for name in self.folder.names() if name.startswith("train-")]

    def write_chunks(self, split: str, blocks: Iterable[Examples]) -> tuple[Chunk, ...]:
        """Write each block as a chunk, while the next one is made."""

        def write(numbered: tuple[int, Examples]) -> Chunk:
            number, examples = numbered
            return Chunk(block=write_block(self.folder, f"{split}-{number:05d}", examples), rows=row_count(examples))

        return tuple(overlapped(write, enumerate(blocks), threads=2))

    def write_shuffled(self, blocks: Iterator[Examples], rows: int, seed: int) -> tuple[Chunk, ...]:
        """Write each training row to a random chunk. Every epoch shuffles within the chunks."""
        first = next(blocks)
        row_bytes = sum(tensor.nbytes for tensor in first.values()) / row_count(first)
        count = math.ceil(rows * row_bytes / CHUNK_BYTES)
        parts_by_chunk: list[list[int]] = [[] for _ in range(count)]
        random = np.random.default_rng(derive_seed(seed, "deal"))
        with Spill() as spill:
            for examples in chain([first], blocks):
                chunk_of_row = torch.from_numpy(random.integers(count, size=row_count(examples)))
                shares = chunk_of_row.argsort(stable=True).split(chunk_of_row.bincount(minlength=count).tolist())
                for parts, share in zip(parts_by_chunk, shares, strict=True):
                    if len(share):
                        parts.append(spill.put(safetensors.torch.save(take(examples, share))))

            def joined(parts: list[int]) -> Examples:
                return join([safetensors.torch.load(spill.get(part)) for part in parts])

            return self.write_chunks("train", (joined(parts) for parts in parts_by_chunk if parts))

    def write_profile(self, profile: Profile) -> None:
        self.folder.write(_PROFILE, pack_record(profile))

    def profile(self) -> Profile | None:
        """Read the statistics of the data that the data checks compare, or return None if there are none."""
        return read_record(self.folder, _PROFILE, TypeAdapter(Profile)) if self.folder.exists(_PROFILE) else None

    def write_sample(self, rows: pa.Table) -> Block:
        """Store a sample of the converted dev rows."""
        content = pack_table(rows).to_pybytes()
        block = block_for("dev-sample", content, ".arrow")
        self.folder.write(block.name, content)
        return block

    def dev_sample(self) -> pa.Table | None:
        """Read a sample of the dev rows as they were before encoding, or return None if there are no dev rows.

        Where no sample was stored, the first dev chunk is decoded instead.
        """
        if block := self.index().dev_sample:
            return unpack_table(read_verified(self.folder, block))
        return next((decoded(self.index().task, examples) for examples in self.stream("dev")), None)

    def stream(self, split: str) -> Iterator[Examples]:
        """Yield each chunk of a split, and keep none in memory."""
        return self.read(self.chunks(split))

    def read(self, chunks: Iterable[Chunk]) -> Iterator[Examples]:
        """Yield the rows of these chunks, without caching them."""
        for chunk in chunks:
            stop_if_cancelled()
            yield _read_chunk(self.folder, chunk.block)

    def index(self) -> Index:
        return read_index(self.folder, Index)

    def chunks(self, split: str) -> tuple[Chunk, ...]:
        """List the chunks of a split, or none if the task lacks that split."""
        return self.index().chunks.get(split, ())

    def chunk_rows(self, split: str) -> list[int]:
        return [chunk.rows for chunk in self.chunks(split)]

    def rows(self, split: str) -> int:
        return sum(self.chunk_rows(split))

    def load(self, split: str, chunk: int) -> Examples:
        """Read a chunk through a cache. Its tensors are shared with later calls, so they must not be changed."""
        stop_if_cancelled()
        chunks = self.chunks(split)
        read = _read_resident if len(chunks) <= _RESIDENT_CHUNKS else _read_passing
        return read(self.folder, chunks[chunk].block)


def prepared_of(run: RunHistory, task: str) -> Prepared:
    """Return the prepared data that a run used for a built-in task."""
    return Prepared(run.home / "prepared" / run.prepared[task], run.prepared[task])


def profiles_in(data: Mapping[str, TaskData]) -> dict[str, Profile]:
    """Read the profile of each task that has one, as only built-in tasks do."""
    builtin = {name: each for name, each in data.items() if isinstance(each, Prepared)}
    return {name: profile for name, each in builtin.items() if (profile := each.profile())}


@lru_cache(maxsize=64)
def _read_index(folder: Store, kind: type) -> Any:
    """Read and cache an index. `read_index` adds the type, which the cache would lose."""
    try:
        return read_record(folder, INDEX, TypeAdapter(kind))
    except FileNotFoundError:
        raise DamageError(str(folder), INDEX, "is missing") from None


def read_index(folder: Store, kind: type[AnyIndex]) -> AnyIndex:
    """Read the index of prepared data through a cache. Raise DamageError if it is missing."""
    index: AnyIndex = _read_index(folder, kind)
    return index


def _read_chunk(folder: Store, block: Block) -> Examples:
    return safetensors.torch.load(read_chunk(folder, block))


# A split that fits stays in memory between epochs. Of a longer one, only the chunks just read come round again soon.
_read_resident = lru_cache(maxsize=_RESIDENT_CHUNKS)(_read_chunk)
_read_passing = lru_cache(maxsize=_PASSING_CHUNKS)(_read_chunk)
