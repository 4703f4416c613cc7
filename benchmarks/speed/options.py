"""What every section is told."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Options:
    """`fashion` has the reference workload's Parquet files, and `data` the public data sets."""

    fashion: Path
    data: Path | None
    repeats: int
    epochs: int
    rows: int
    files: list[str]
    page: Path
    scale: float = 1.0

    def scaled(self, size: int) -> int:
        return max(round(size * self.scale), 1)


class NotMeasurable(Exception):
    """This machine lacks something that a section needs. The page keeps what it has."""
