"""Parquet files, in blocks whose size in memory is bounded however well the file packs them."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from shardfit.storage.headers import Header
from shardfit.storage.rows import BYTES_PER_BLOCK, Rows, rows_per_block, spans
from shardfit.storage.table_file import TableFile

# For values whose size shows neither in the file's description nor before they are unpacked.
_ROWS_OF_UNKNOWN_SIZE = 1_024


class ParquetFile(TableFile):
    format = "parquet"

    def _header(self) -> Header:
        with self._open() as file:
            return self._header_of(list(_stored_names(pq.read_schema(file)).values()))

    def _blocks(self) -> Iterator[Rows]:
        with self._open() as file:
            described = pq.ParquetFile(file)
            schema, metadata, done = described.schema_arrow, described.metadata, 0
            stored = _stored_names(schema)
            header, (packed, size) = self._header_of(list(stored.values())), _plan(metadata, len(stored))
            # Left to itself, Arrow buffers whole row groups, and one may be the whole file.
            parquet = pq.ParquetFile(
                file, metadata=metadata, read_dictionary=packed, buffer_size=1 << 16, pre_buffer=False
            )
            for batch in parquet.iter_batches(size, use_threads=False):
                columns = {position: batch.column(position) for position in stored}
                sizes = sum(map(_unpacked_sizes, filter(_is_packed, columns.values())), np.zeros(len(batch), np.int64))
                for start, stop in spans(sizes, size, BYTES_PER_BLOCK):
                    cut = [_unpacked(each[start:stop], schema.field(at).type) for at, each in columns.items()]
                    rows = Rows(pa.table(cut, names=header.names), str(self), "row", np.arange(start, stop) + done + 1)
                    header.check_copies(rows, self.used)
                    yield rows
                done += len(batch)


def _stored_names(schema: pa.Schema) -> dict[int, str]:
    # pandas saves a nameless index as a column, though it is no part of the table.
    return {position: name for position, name in enumerate(schema.names) if not name.startswith("__index_level_")}


def _plan(metadata: pq.FileMetaData, columns: int) -> tuple[list[int], int]:
    """The columns of text to read as dictionaries, which hold a repeated value once, and how many rows to read."""
    groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
    widest = max((group.total_byte_size / max(group.num_rows, 1) for group in groups), default=0)
    packed, size = [], min(rows_per_block(columns), int(BYTES_PER_BLOCK / (widest + 1)) + 1)
    for position in range(metadata.num_columns):
        if (column := metadata.schema.column(position)).physical_type == "BYTE_ARRAY":
            encodings = " ".join(each for group in groups for each in group.column(position).encodings)
            if "DELTA" in encodings or column.path != column.name:
                size = min(size, _ROWS_OF_UNKNOWN_SIZE)
            elif "DICTIONARY" in encodings:
                packed.append(position)
    return packed, size


def _is_packed(column: pa.Array) -> bool:
    kinds = (pa.string(), pa.binary(), pa.large_string(), pa.large_binary())
    return pa.types.is_dictionary(column.type) and column.type.value_type in kinds


def _unpacked_sizes(column: pa.DictionaryArray) -> NDArray[np.int64]:
    return np.asarray(pc.binary_length(column.dictionary).take(column.indices).fill_null(0), dtype=np.int64)


def _unpacked(column: pa.Array, kind: pa.DataType) -> pa.Array:
    if column.type != kind and _is_packed(column):
        return column.dictionary_decode().cast(kind)
    # pandas' intervals and periods, as it writes them in a text file.
    if getattr(kind, "extension_name", "").startswith("pandas."):
        values = column.to_pandas()
        return pa.array(list(map(str, values)), pa.string(), mask=values.isna().to_numpy())
    return column
