"""Opening a file for output, which appears whole or not at all, and refusing a name that would destroy another."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from fsspec.implementations.local import LocalFileSystem

from shardfit.core.errors import InputError
from shardfit.core.locations import redacted
from shardfit.storage.fs.filesystems import open_filesystem, with_retries
from shardfit.storage.fs.permissions import copying_permissions, resolve_own_links
from shardfit.storage.fs.sources import compression_of, find_sources
from shardfit.storage.fs.store import whole_file


@contextmanager
def output_file(url: str) -> Iterator[IO[bytes]]:
    """Open a file that appears at the URL once it is complete, compressed if its extension says so."""
    try:
        if Path(url).exists() and not Path(url).is_file():
            raise InputError(f"The output {url} is a folder or a device. Name a file.")
        with _draft_of(url) as draft, LocalFileSystem().open(draft, "wb", compression=compression_of(url)) as file:
            yield file
    except OSError as error:
        raise InputError(redacted(f"Cannot write {url}: {error}. Choose a file that you can write.", url)) from None


@contextmanager
def _draft_of(url: str) -> Iterator[Path]:
    """Yield a local path to write to, which then takes the place of the URL."""
    filesystem, path = open_filesystem(url)
    if isinstance(filesystem, LocalFileSystem):
        real = resolve_own_links(Path(path))
        with whole_file(real) as draft, copying_permissions(real, draft):
            yield draft
    else:
        with tempfile.TemporaryDirectory(prefix="shardfit-") as folder:
            yield Path(folder, "draft")
            with_retries(url, lambda: filesystem.put_file(str(Path(folder, "draft")), path))


def require_suffix(output: str | None, *suffixes: str) -> None:
    """Refuse an output with another suffix, so that a slip cannot replace a data file or a config."""
    if output and not output.lower().endswith(suffixes):
        raise InputError(f"The output is {redacted(output)}. End its name in {suffixes[0]}.")


def refuse_to_overwrite(output: str, data: str) -> None:
    """Refuse an output that is one of the input files."""
    filesystem, path = open_filesystem(output)
    for source in find_sources([data], "input"):
        if isinstance(filesystem, LocalFileSystem):
            same = os.path.realpath(path) == os.path.realpath(source.path)
        else:
            same = path == source.path
        if same:
            raise InputError(f"The output {redacted(output)} is also an input. Choose another name for it.")
