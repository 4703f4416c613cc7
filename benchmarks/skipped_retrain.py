"""What a retrain costs when nothing has changed, on a running Prefect server, against reading its input once."""

import argparse
import hashlib
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from prefect.settings import get_current_settings
from prefect.testing.utilities import prefect_test_harness

import shardfit

ROWS_PER_FILE = 250_000
COLUMNS = 50
CONFIG = """
name: nightly
tasks: {label: {type: classification, train: data/*.parquet, target: label}}
model: {hidden: [], numeric: standard}
training: {max_epochs: 1, batch_size: 4096}
"""


def write_input(folder: Path, size: float) -> list[Path]:
    folder.mkdir()
    files: list[Path] = []
    while sum(file.stat().st_size for file in files) < size:
        frame = pd.DataFrame(np.random.default_rng(len(files)).normal(size=(ROWS_PER_FILE, COLUMNS))).add_prefix("x")
        files.append(folder / f"{len(files)}.parquet")
        frame.assign(label=frame.x0 > frame.x1).to_parquet(files[-1])
    return files


def bytes_read() -> int:
    """By this process so far, from files and the page cache alike (on Linux)."""
    return int(re.findall(r"rchar: (\d+)", Path("/proc/self/io").read_text())[0])


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1.0)
    size = parser.parse_args().gigabytes * 1e9
    os.environ.update(DO_NOT_TRACK="1", PREFECT_SERVER_ANALYTICS_ENABLED="false")
    with tempfile.TemporaryDirectory() as scratch, prefect_test_harness(server_startup_timeout=180):
        files = write_input(Path(scratch, "data"), size)
        config = Path(scratch, "nightly.yaml")
        config.write_text(CONFIG)
        environment = get_current_settings().to_environment_variables(exclude_unset=True)

        def python(*arguments: str) -> str:
            return subprocess.check_output([sys.executable, *arguments], env=environment, text=True)

        def skip_in_process() -> None:
            assert shardfit.retrain(config).decision == "skipped"

        def skip_by_command() -> None:
            assert "Skipped" in python("-m", "shardfit", "retrain", str(config))

        trained = timed(lambda: python("-m", "shardfit", "retrain", str(config)))
        skip_in_process()
        before = bytes_read()
        skip_in_process()
        read = bytes_read() - before
        runs = {
            "hashing the input once": lambda: [hashlib.sha256(file.read_bytes()) for file in files],
            "a skipped flow run": skip_in_process,
            "import torch, prefect": lambda: python("-c", "import torch; from prefect import flow"),
            "a skipped command": skip_by_command,
        }
        rounds = [{name: timed(run) for name, run in runs.items()} for _ in range(5)]
        print(f"{sum(file.stat().st_size for file in files):,} bytes in {len(files)} files, trained in {trained:.0f} s")
    print(f"A skipped run read {read:,} bytes.")
    medians = {name: statistics.median(each[name] for each in rounds) for name in runs}
    for name, seconds in medians.items():
        print(f"{name}: {seconds:.2f} s, {seconds / medians['hashing the input once']:.2f} times the hashing")


if __name__ == "__main__":
    main()
