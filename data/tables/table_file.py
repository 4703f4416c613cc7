"""The base class of all readers. A reader splits a file into rows, and judges no value."""

import io
import json
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import IO, ClassVar, TypeVar

import pyarrow as pa

from shardfit.configs.reading import ReadConfig
from shardfit.core.errors import InputError
from shardfit.data.tables.first_rows import with_notation
from shardfit.data.tables.headers import Header, folded
from shardfit.data.tables.totals import Sums, without_sums
from shardfit.data.values.rows import BYTES_PER_BLOCK, Rows
from shardfit.storage.fs.bounded import ShortLines
from shardfit.storage.fs.folders import partition_of
from shardfit.storage.fs.sources import Source

Item = TypeVar("Item")


@dataclass(frozen=True)
class TableFile:
    """A file of rows. One with no header may lack the column `optional`.

    `wanted` are the columns that the caller expects. They show which line is the header, and match in any letter
    case. Columns that share one of these names must agree, unless it is `ignored`. One that the file lacks may
    come from a folder such as region=north.
    """

    source: Source
    read: ReadConfig
    optional: str | None = None
    wanted: tuple[str, ...] = field(default=(), kw_only=True)
    ignored: tuple[str, ...] = field(default=(), kw_only=True)
    sums: Sums = field(default="none", kw_only=True)
    # A model's categories.
    known: frozenset[str] = field(default=frozenset(), kw_only=True)

    format: ClassVar[str]

    def __str__(self) -> str:
        return str(self.source)

    def header(self) -> Header:
        """Read the column names from the start of the file, and add those of its folders."""
        own = self._header()
        added = list(self._from_folders)
        return replace(own, written=own.written + added, names=own.names + added)

    def columns(self) -> list[str]:
        return self.header().names

    def blocks(self) -> Iterator[Rows]:
        """Read the rows a block at a time, with the columns that folders such as region=north give.

        Each block carries the file's notation: its decimal marks and order of dates. Rows of sums, such as a
        spreadsheet's Total, are left out, marked or not looked for, as `self.sums` says.
        """

        def blocks() -> Iterator[Rows]:
            return with_notation(map(self._with_folders, self._blocks()), self.used)

        return without_sums(blocks, self.used, self.read, self.sums, self.known)

    def _header(self) -> Header:
        """Read the file's own column names. Each format implements it."""
        raise NotImplementedError

    def _blocks(self) -> Iterator[Rows]:
        """Split the file into blocks of rows. Each format implements it."""
        raise NotImplementedError

    @property
    def used(self) -> set[str]:
        """The wanted columns that are not ignored."""
        return set(self.wanted) - set(self.ignored)

    @cached_property
    def _from_folders(self) -> dict[str, str]:
        """The value of each wanted column that the file lacks, and that a folder such as region=north gives."""
        values = {folded(key): value for key, value in partition_of(self.source.path).items()}
        if not values:
            return {}
        offered = [name for name in self.wanted if folded(name) in values]
        if not offered:
            return {}
        own = self._header().names
        return {name: values[folded(name)] for name in offered if name not in own}

    def _with_folders(self, rows: Rows) -> Rows:
        """Add the columns that the file's folders give."""
        for name, value in self._from_folders.items():
            rows = rows.holding(rows.table.append_column(name, pa.repeat(value, len(rows))))
        return rows

    def _header_of(self, cells: list[str]) -> Header:
        """Make the header from these cells, with its names spelt as the wanted columns are."""
        return Header.of(cells, str(self), self.wanted, self.read)

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        """Open the file as bytes, and turn any failure to read it into an InputError."""
        try:
            with self.source.open() as file:
                yield file
        except UnicodeError as error:
            raise self._not_text() from error
        except (OSError, EOFError, zlib.error, lzma.LZMAError, pa.ArrowException) as error:
            raise self._unreadable(error) from error

    @contextmanager
    def open_text(self) -> Iterator[IO[str]]:
        """Open the file as text, in read.encoding."""
        with self._open() as file:
            content = ShortLines(file, str(self)).buffered()
            encoding = self.read.encoding
            if encoding.lower() in ("utf-8", "utf8"):
                # The standard library's reading of a byte-order mark, which serves for any text.
                encoding = json.detect_encoding(content.peek())
            yield io.TextIOWrapper(content, encoding=encoding, newline="")

    def _not_text(self) -> InputError:
        """Build the error for a file that cannot be decoded in read.encoding."""
        return InputError(
            f"{self} is not {self.read.encoding} text. Set read.encoding to its encoding, such as cp1252, "
            "or save it as CSV, TSV, JSON Lines, Parquet or .xlsx."
        )

    def _unreadable(self, error: Exception) -> InputError:
        """Build the error for a file that its format's library cannot read."""
        return InputError(
            f"Cannot read {self} as {self.format}: {str(error).rstrip('.')}. Check that it is complete, and "
            "that its extension matches its content."
        )

    def _empty(self) -> InputError:
        return InputError(f"{self} is empty. Give a file with column names and rows.")


def in_lists(items: Iterator[Item], size: int, weigh: Callable[[Item], int] = lambda _: 0) -> Iterator[list[Item]]:
    """Group items into lists of up to `size`, which end early once they `weigh` as many bytes as a block may."""
    while True:
        block = []
        weight = 0
        for item in islice(items, size):
            block.append(item)
            weight += weigh(item)
            if weight > BYTES_PER_BLOCK:
                break
        if not block:
            return
        yield block
