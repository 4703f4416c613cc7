"""What a night costs: CPU with many old files, disk after many nights, memory with many rows, and the data checks."""

import argparse
import multiprocessing
import os
import resource
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

os.environ.update(DO_NOT_TRACK="1", PREFECT_LOGGING_LEVEL="CRITICAL")

import numpy as np
import pandas as pd
from quality import adult

import shardfit
from shardfit.flows.retraining import night

# So little training that all else shows.
QUICK = [
    "model={hidden: [16], dropout: 0}",
    "training.max_epochs=1",
    "parallel.replicas=1",
    "compute.engine=inline",
    "tracking.report=false",
    "retrain.margin=-1",
]
OLD_FILES = 3_000
ROWS_PER_FILE = 50
GROWING_NIGHTS = 15
ROWS_PER_NIGHT = 10_000
ROWS_PER_LARGE_FILE = 250_000


def rows(count: int, seed: int) -> pd.DataFrame:
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(size=(count, 8)).round(4)).add_prefix("x")
    frame["city"] = random.choice(list("abcde"), count)
    return frame.assign(y=np.where(frame.x0 + frame.x1 + random.normal(size=count) / 2 > 0, "high", "low"))


def config(folder: Path, target: str = "y") -> dict[str, Any]:
    task = {"type": "classification", "train": str(folder / "*.csv"), "target": target}
    return {"name": "nightly", "store": str(folder / "runs"), "tasks": {"task": task}}


def size_of(folder: Path, pattern: str) -> int:
    return sum(path.stat().st_size for path in folder.glob(pattern) if path.is_file())


def many_files(data: Path) -> None:
    """The median of three nights, each with one new file."""
    history = rows(OLD_FILES * ROWS_PER_FILE, 0)
    seconds = {}
    for files in (1, OLD_FILES):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            for number, part in enumerate(np.array_split(np.arange(len(history)), files)):
                history.iloc[part].to_csv(folder / f"day-{number:04}.csv", index=False)
            shardfit.retrain(config(folder), QUICK)
            nights = []
            for number in (1, 2, 3):
                rows(ROWS_PER_FILE, number).to_csv(folder / f"new-{number}.csv", index=False)
                started = time.process_time()
                shardfit.retrain(config(folder), QUICK)
                nights.append(time.process_time() - started)
            seconds[files] = median(nights)
        print(f"{files:,} old files: {seconds[files]:.2f} CPU seconds", flush=True)
    print(f"ratio {seconds[OLD_FILES] / seconds[1]:.2f}; the target is 1.5 at most")


def growing_store(data: Path) -> None:
    every = rows(GROWING_NIGHTS * ROWS_PER_NIGHT, 0)
    exports: dict[str, Callable[[int], tuple[str, pd.DataFrame]]] = {
        "a new file": lambda count: (f"{count:07}.csv", every[count - ROWS_PER_NIGHT : count]),
        "one file that grows": lambda count: ("all.csv", every[:count]),
        "one file in a new order": lambda count: ("all.csv", every[:count].sample(frac=1, random_state=count)),
    }
    for title, export in exports.items():
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            for number in range(1, GROWING_NIGHTS + 1):
                name, frame = export(number * ROWS_PER_NIGHT)
                frame.to_csv(folder / name, index=False)
                shardfit.retrain(config(folder), QUICK)
            ratio = size_of(folder, "runs/**/*") / size_of(folder, "*.csv")
        print(f"{title}: the store is {ratio:.2f} times the CSV; the target is 3 at most", flush=True)


def peak_of_a_night(folder: Path) -> float:
    """In MiB, on Linux."""
    shardfit.retrain(config(folder), [*QUICK, "training.batch_size=4096"])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def many_rows(data: Path) -> None:
    """Each night has a process of its own. The second has a new file."""
    for count in (1_000_000, 10_000_000):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            peaks = []
            for numbers in (range(1, count // ROWS_PER_LARGE_FILE + 1), [0]):
                for number in numbers:
                    rows(ROWS_PER_LARGE_FILE, number).to_csv(folder / f"{number}.csv", index=False)
                with multiprocessing.get_context("spawn").Pool(1) as fresh:
                    peaks.append(fresh.apply(peak_of_a_night, [folder]))
        print(f"{count:,} rows: {peaks[0]:.0f} MiB on the first night, {peaks[1]:.0f} on the second", flush=True)


def share_of_the_checks(data: Path) -> None:
    """On Adult, with default settings."""
    seconds = Counter[str]()
    review = night.review_step

    def timed(*arguments: Any) -> Any:
        started = time.perf_counter()
        result = review(*arguments)
        seconds["checks"] = time.perf_counter() - started
        return result

    table = adult(data)[0]
    with tempfile.TemporaryDirectory() as scratch, patch.object(night, "review_step", timed):
        folder = Path(scratch)
        table[:30_000].to_csv(folder / "old.csv", index=False)
        shardfit.retrain(config(folder, "income"))
        nights = {
            "a new file": ("new.csv", table[30_000:]),
            "every age one higher": ("old.csv", table[:30_000].eval("age = age + 1")),
        }
        for title, (name, changed) in nights.items():
            changed.to_csv(folder / name, index=False)
            started = time.perf_counter()
            result = shardfit.retrain(config(folder, "income"), ["retrain.margin=-1"])
            rest = time.perf_counter() - started - seconds["checks"]
            print(f"{title} ({result.row_changes['task']}): the checks add {seconds['checks'] / rest:.1%}", flush=True)


SECTIONS = {"files": many_files, "store": growing_store, "memory": many_rows, "checks": share_of_the_checks}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with adult/")
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    given = parser.parse_args()
    for section in given.sections:
        SECTIONS[section](given.data)


if __name__ == "__main__":
    main()
