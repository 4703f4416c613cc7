"""Made-up tables of any length, with 14 columns of numbers and 6 of categories."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

_ROWS_PER_WRITE = 100_000


def write_parquet(path: Path, rows: int) -> None:
    blocks = map(pa.Table.from_pandas, _blocks(rows))
    first = next(blocks)
    with pq.ParquetWriter(path, first.schema) as writer:
        writer.write_table(first)
        for block in blocks:
            writer.write_table(block)


def write_csv(path: Path, rows: int) -> None:
    for number, frame in enumerate(_blocks(rows)):
        frame.to_csv(path, mode="a", header=number == 0, index=False)


def write_european_csv(path: Path, rows: int) -> None:
    """Semicolons, decimal commas, and one more column, of dates with the day first."""
    for number, frame in enumerate(_blocks(rows)):
        frame["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(frame.index % 1500, "D")
        frame.to_csv(path, mode="a", header=number == 0, index=False, sep=";", decimal=",", date_format="%d/%m/%Y")


WRITERS = {"table.parquet": write_parquet, "table.csv": write_csv, "european.csv": write_european_csv}


def _blocks(rows: int) -> Iterator[pd.DataFrame]:
    random = np.random.default_rng(0)
    for start in range(0, rows, _ROWS_PER_WRITE):
        size = min(_ROWS_PER_WRITE, rows - start)
        numbers = {f"number{i}": random.lognormal(size=size).round(i % 5) for i in range(14)}
        words = {f"word{i}": np.char.add("w", random.integers(4**i + 1, size=size).astype(str)) for i in range(6)}
        yield pd.DataFrame(numbers | words | {"label": random.integers(2, size=size)})
