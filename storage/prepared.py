"""Prepared data in the store: chunks of encoded rows, and an index that is written last."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from pydantic import TypeAdapter

from shardfit.configs.schema import TABLE_TYPES, Config
from shardfit.learning.examples import Examples
from shardfit.learning.records import Record
from shardfit.learning.task_schema import TaskSchema
from shardfit.storage.blocks import Block, digest, pack_record, read_block, read_record
from shardfit.storage.ingredients import hash_memory
from shardfit.storage.sources import content_hash
from shardfit.storage.store import Store
from shardfit.storage.task_files import TaskFiles

CHUNK_BYTES = 16 << 20
_CACHED_CHUNKS = 16
_INDEX = "index.json"


class Chunk(Record):
    block: Block
    rows: int


class Index(Record):
    """All that planning needs, so that it opens no chunk."""

    task: TaskSchema
    chunks: dict[str, tuple[Chunk, ...]]
    notices: tuple[str, ...]


@dataclass(frozen=True)
class Prepared:
    """The address of one task's prepared data. The fingerprint covers its files and settings."""

    folder: Store
    fingerprint: str

    def exists(self) -> bool:
        return self.folder.exists(_INDEX)

    def publish(self, index: Index) -> None:
        self.folder.write(_INDEX, pack_record(index))

    def index(self) -> Index:
        return _read_index(self.folder)

    def chunks(self, split: str) -> tuple[Chunk, ...]:
        return self.index().chunks.get(split, ())

    def rows(self, split: str) -> int:
        return sum(chunk.rows for chunk in self.chunks(split))

    def load(self, split: str, chunk: int) -> Examples:
        """The tensors are shared with later calls, so they must not be changed."""
        return _read_chunk(self.folder, self.chunks(split)[chunk].block)


def locate_prepared(config: Config, files: TaskFiles, model: Mapping[str, Any]) -> Prepared:
    """Where this task's prepared data is, or will be. `model` is from `describe_model`. Paths have no part in it."""
    model_keys = ("numeric", "bins") if files.config.type in TABLE_TYPES else ("encoder",)
    home = Store(config.store) / config.name
    fingerprint = digest(
        {
            "files": {
                split: [[file.format, content_hash(file.source, hash_memory(config))] for file in of_split]
                for split, of_split in files.splits.items()
            },
            "task": files.config.model_dump(
                mode="json", exclude={"train", "dev", "test", "weight", "loss"}, exclude_defaults=True
            ),
            "model": {key: model.get(key) for key in model_keys},
            "parent": model.get("init_from") and [model["init_from"], files.name, len(config.tasks)],
            "seed": config.seed,
        }
    )
    return Prepared(home / "prepared" / fingerprint, fingerprint)


@lru_cache(maxsize=64)
def _read_index(folder: Store) -> Index:
    return read_record(folder, _INDEX, TypeAdapter(Index))


_read_chunk = lru_cache(maxsize=_CACHED_CHUNKS)(read_block)
