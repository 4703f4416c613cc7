"""Parquet files, in blocks whose size in memory is bounded however well the file packs them."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from shardfit.data.tables.headers import Header
from shardfit.data.tables.table_file import TableFile
from shardfit.data.values.rows import BYTES_PER_BLOCK, Rows, rows_per_block, spans

# For values whose size shows neither in the file's description nor before they are unpacked.
_ROWS_OF_UNKNOWN_SIZE = 1_024
_SHORT_VALUE = 64


class ParquetFile(TableFile):
    format = "parquet"

    def _header(self) -> Header:
        with self._open() as file:
            return self._header_of(list(_stored_names(pq.read_schema(file)).values()))

    def _blocks(self) -> Iterator[Rows]:
        """Read the file in blocks of bounded size. Repeated texts stay in dictionaries until their block is due."""
        with self._open() as file:
            described = pq.ParquetFile(file)
            schema = described.schema_arrow
            metadata = described.metadata
            done = 0
            stored = _stored_names(schema)
            header = self._header_of(list(stored.values()))
            packed, size = _plan_reading(metadata, len(stored))
            # Left to itself, Arrow buffers whole row groups, and one may be the whole file.
            parquet = pq.ParquetFile(
                file, metadata=metadata, read_dictionary=packed, buffer_size=1 << 16, pre_buffer=False
            )
            kinds = {position: schema.field(position).type for position in stored}
            for table in _joined(_pieces(parquet.iter_batches(size, use_threads=False), kinds), size):
                positions = np.arange(done, done + len(table)) + 1
                done += len(table)
                rows = Rows(table.rename_columns(header.names), str(self), "row", positions)
                yield header.checked(rows, self.used)


def _pieces(batches: Iterable[pa.RecordBatch], kinds: Mapping[int, pa.DataType]) -> Iterator[pa.Table]:
    """Yield the columns at the positions in `kinds`, unpacked a bounded number of bytes at a time."""
    for batch in batches:
        columns = {position: batch.column(position) for position in kinds}
        sizes = sum(map(_unpacked_sizes, filter(_is_text_dictionary, columns.values())), np.zeros(len(batch), np.int64))
        for start, stop in spans(sizes, len(batch), BYTES_PER_BLOCK):
            yield pa.table({str(at): _unpacked(each[start:stop], kinds[at]) for at, each in columns.items()})


def _joined(pieces: Iterable[pa.Table], rows: int) -> Iterator[pa.Table]:
    """Join small pieces into blocks of up to so many rows.

    Dictionaries end with each row group, and a block costs as much for few rows as for many.
    """
    waiting = list[pa.Table]()
    count = 0
    size = 0
    for piece in pieces:
        count += len(piece)
        size += piece.nbytes
        if waiting and (count > rows or size > BYTES_PER_BLOCK):
            yield pa.concat_tables(waiting)
            waiting = []
            count = len(piece)
            size = piece.nbytes
        waiting.append(piece)
    if waiting:
        yield pa.concat_tables(waiting)


def _stored_names(schema: pa.Schema) -> dict[int, str]:
    """Map the position of each of the table's columns to its name."""
    # pandas saves a nameless index as a column, though it is no part of the table.
    return {position: name for position, name in enumerate(schema.names) if not name.startswith("__index_level_")}


def _plan_reading(metadata: pq.FileMetaData, columns: int) -> tuple[list[int], int]:
    """Choose how to read a Parquet file so that a batch fits in memory.

    Return the positions of the text columns to read as dictionaries, which hold a repeated value once, and the number
    of rows in a batch. Nested or delta-encoded text cannot be read so, and may unpack to any size. It makes the batches
    small, unless its statistics show short values.
    """
    groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
    widest = max((group.total_byte_size / max(group.num_rows, 1) for group in groups), default=0)
    packed = []
    size = min(rows_per_block(columns), int(BYTES_PER_BLOCK / (widest + 1)) + 1)
    for position in range(metadata.num_columns):
        column = metadata.schema.column(position)
        if column.physical_type != "BYTE_ARRAY":
            continue
        chunks = [group.column(position) for group in groups]
        encodings = " ".join(each for chunk in chunks for each in chunk.encodings)
        is_nested = column.path != column.name
        if "DELTA" in encodings or is_nested:
            if not all(map(_looks_short, chunks)):
                size = min(size, _ROWS_OF_UNKNOWN_SIZE)
        elif "DICTIONARY" in encodings:
            packed.append(position)
    return packed, size


def _looks_short(chunk: pq.ColumnChunkMetaData) -> bool:
    """Guess whether a column chunk's values are short, from the minimum and maximum in its statistics."""
    ends = chunk.statistics
    return bool(ends and ends.has_min_max and max(len(ends.min_raw), len(ends.max_raw)) < _SHORT_VALUE)


def _is_text_dictionary(column: pa.Array) -> bool:
    """Say whether a column holds texts or bytes as indices into a dictionary."""
    kinds = (pa.string(), pa.binary(), pa.large_string(), pa.large_binary())
    return pa.types.is_dictionary(column.type) and column.type.value_type in kinds


def _unpacked_sizes(column: pa.DictionaryArray) -> NDArray[np.int64]:
    """Compute the bytes that each row's value takes once it is looked up in the dictionary."""
    return np.asarray(pc.binary_length(column.dictionary).take(column.indices).fill_null(0), dtype=np.int64)


def _unpacked(column: pa.Array, kind: pa.DataType) -> pa.Array:
    """Turn a column that was read as a dictionary back into its own type."""
    if column.type != kind and _is_text_dictionary(column):
        return column.dictionary_decode().cast(kind)
    # pandas' intervals and periods, as it writes them in a text file.
    if getattr(kind, "extension_name", "").startswith("pandas."):
        values = column.to_pandas()
        return pa.array(list(map(str, values)), pa.string(), mask=values.isna().to_numpy())
    return column
