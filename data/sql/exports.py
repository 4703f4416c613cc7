"""The results of queries as Parquet files."""

import hashlib
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import IO

from shardfit.configs.sql.query import Query
from shardfit.data.sql.fetching import fetched, needing_scratch_space
from shardfit.storage.fs.store import Store


@dataclass(frozen=True)
class Export:
    """A whole result as Parquet, in a nameless file that not even a killed process leaves behind."""

    file: IO[bytes]
    rows: int
    sha256: str
    version: int | None

    def save(self, folder: Store, name: str) -> None:
        """Copy the file into a folder of the store, which is made private if it is new."""
        make_private(folder)
        folder.upload(name, self.file)


@contextmanager
def exported(queries: Mapping[str, Query], times: Mapping[str, str | None]) -> Iterator[dict[str, Export]]:
    """Run the queries, and yield each result as Parquet, by the key of its setting.

    The rows of those in `times` are sorted, first of all by the column named there.
    """
    with ExitStack() as files:
        exports = {}
        with fetched(queries) as results, needing_scratch_space():
            for key, result in results.items():
                file = files.enter_context(tempfile.TemporaryFile(prefix="shardfit-"))
                if key in times:
                    result.write_sorted(file, times[key])
                else:
                    result.write(file)
                file.seek(0)
                sha256 = hashlib.file_digest(file, "sha256").hexdigest()
                exports[key] = Export(file, result.rows, sha256, result.version)
        yield exports


def make_private(folder: Store) -> None:
    """Create a local folder that only its owner can read. One that is there keeps its mode."""
    if path := folder.local_path:
        # Any failure shows in the next write, with its fix.
        with suppress(OSError):
            path.mkdir(0o700, parents=True)
