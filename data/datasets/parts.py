"""A task's training files in parts that workers can read side by side, and what such a worker leaves in the store."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa
from pydantic import ConfigDict, TypeAdapter

from shardfit.data.columns.type_inference import ColumnSummary
from shardfit.data.datasets.spill import pack_table, unpack_table
from shardfit.data.tables.table_file import TableFile
from shardfit.storage.fs.blocks import Block, block_for, read_verified
from shardfit.storage.fs.store import Store

LEAST_PART_BYTES = 16 << 20
_MOST_PARTS = 64
_SUFFIX = ".part"
_SUMMARIES = TypeAdapter(dict[str, ColumnSummary], config=ConfigDict(ser_json_inf_nan="constants"))


def in_parts(files: Sequence[TableFile]) -> list[list[TableFile]]:
    """Runs of whole files. Only their sizes have a say, so the workers have none."""
    least = max(LEAST_PART_BYTES, sum(file.source.size for file in files) / _MOST_PARTS)
    parts, size = [list[TableFile]()], 0
    for file in files:
        if size >= least:
            parts, size = [*parts, []], 0
        parts[-1].append(file)
        size += file.source.size
    return parts


@dataclass(frozen=True)
class PartFiles:
    """Scratch files among a task's prepared data. They can be made again, so any of them may be lost."""

    folder: Store

    def write_summaries(self, summary: dict[str, ColumnSummary]) -> Block:
        return self._write("summary", _SUMMARIES.dump_json(summary))

    def read_summaries(self, block: Block) -> dict[str, ColumnSummary]:
        return _SUMMARIES.validate_json(read_verified(self.folder, block))

    def write_table(self, table: pa.Table) -> Block:
        return self._write("rows", pack_table(table).to_pybytes())

    def read_table(self, block: Block) -> pa.Table:
        return unpack_table(read_verified(self.folder, block))

    def names(self) -> list[str]:
        """Those of killed attempts too."""
        return [name for name in self.folder.names() if name.endswith(_SUFFIX)]

    def delete(self) -> None:
        self.folder.delete(self.names())

    def _write(self, label: str, content: bytes) -> Block:
        block = block_for(label, content, _SUFFIX)
        self.folder.write(block.name, content, durable=False)
        return block
