"""Peak memory and time of preparing a CSV file of 20 mixed columns, at two sizes ten times apart."""

import argparse
import multiprocessing
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from shardfit import load_config
from shardfit.storage.datasets.identity import describe_model
from shardfit.storage.datasets.prepared import locate_prepared
from shardfit.storage.datasets.task_files import find_task_files
from shardfit.tasks.data.prepare import PrepareJob, prepare
from shardfit.tasks.jobs.runner import run_job

ROWS_PER_WRITE = 100_000


def mixed_rows(rows: int) -> Iterator[pd.DataFrame]:
    random = np.random.default_rng(0)
    for start in range(0, rows, ROWS_PER_WRITE):
        size = min(ROWS_PER_WRITE, rows - start)
        numbers = {f"number{i}": random.lognormal(size=size).round(i % 5) for i in range(14)}
        words = {f"word{i}": np.char.add("w", random.integers(4**i + 1, size=size).astype(str)) for i in range(6)}
        yield pd.DataFrame(numbers | words | {"label": random.integers(2, size=size)})


def write_table(path: Path, rows: int) -> None:
    for number, frame in enumerate(mixed_rows(rows)):
        frame.to_csv(path, mode="a", header=number == 0, index=False)


def measure(path: Path) -> tuple[float, float]:
    """Seconds, and the peak resident memory of this process in MiB (on Linux)."""
    task = {"type": "classification", "train": path, "target": "label"}
    config = load_config({"name": "wide", "store": path.parent, "tasks": {"label": task}, "compute": {"device": "cpu"}})
    started = time.perf_counter()
    files = find_task_files("label", config.tasks["label"])
    run_job(prepare, PrepareJob(config, files, locate_prepared(config, files, describe_model(config))), config.compute)
    # getrusage would report the parent's peak if that is higher.
    peak = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]
    return time.perf_counter() - started, int(peak) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=500_000, help="the smaller size")
    rows = parser.parse_args().rows
    results = []
    for size in (rows, 10 * rows):
        with tempfile.TemporaryDirectory() as scratch, multiprocessing.get_context("spawn").Pool(1) as fresh:
            write_table(Path(scratch, "table.csv"), size)
            results.append(fresh.apply(measure, [Path(scratch, "table.csv")]))
        print(f"{size:,} rows: {results[-1][0]:.1f} s, {results[-1][1]:.0f} MiB", flush=True)
    print("Ten times the rows: {:.1f} times the time, {:.2f} times the memory".format(*np.divide(*results[::-1])))


if __name__ == "__main__":
    main()
