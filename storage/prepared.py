"""Prepared data in the store: chunks of encoded rows, and an index that is written last."""

from dataclasses import dataclass
from functools import lru_cache

from pydantic import TypeAdapter

from shardfit.configs.schema import Config
from shardfit.learning.batches import Examples
from shardfit.learning.network import TaskSchema
from shardfit.learning.records import Record
from shardfit.storage.blocks import Block, digest, pack_record, read_block, read_record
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


def locate_prepared(config: Config, files: TaskFiles) -> Prepared:
    """Where this task's prepared data is, or will be. Paths have no part in it."""
    home = Store(config.store) / config.name
    fingerprint = digest(
        {
            "files": {
                split: [[file.format, content_hash(file.source, home / "hashes")] for file in of_split]
                for split, of_split in files.splits.items()
            },
            "task": files.config.model_dump(mode="json", exclude={"train", "dev", "test", "weight"}),
            "model": config.model.model_dump(mode="json", include={"numeric", "bins"}),
            "seed": config.seed,
        }
    )
    return Prepared(home / "prepared" / fingerprint, fingerprint)


@lru_cache(maxsize=64)
def _read_index(folder: Store) -> Index:
    return read_record(folder, _INDEX, TypeAdapter(Index))


_read_chunk = lru_cache(maxsize=_CACHED_CHUNKS)(read_block)
