"""What the data checks add to a retrain of Adult, and their memory at two sizes ten times apart."""

import argparse
import multiprocessing
import os
import re
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path
from unittest.mock import patch

from shardfit.flows.training.recipe import Recipe
from shardfit.kinds.ancestors import Champion

os.environ.update(DO_NOT_TRACK="1", PREFECT_LOGGING_LEVEL="CRITICAL")

import numpy as np
import pandas as pd
from quality import adult

import shardfit


def config(folder: Path, target: str) -> dict:
    task = {"type": "classification", "train": str(folder / "*.csv"), "target": target}
    return {"name": "nightly", "store": str(folder / "runs"), "tasks": {"task": task}}


def share_of_adult(data: Path) -> None:
    """The workers have started before the clock of the checks does, since a retrain needs them anyway."""
    seconds = Counter[str]()

    def timed(name: str) -> None:
        method = getattr(Champion, name)

        def run(self: Champion, engine, *arguments):
            engine.workers()
            started, result = time.perf_counter(), method(self, engine, *arguments)
            seconds[name] += time.perf_counter() - started
            return result

        setattr(Champion, name, run)

    timed("review"), timed("against_earlier_rows")
    rows = adult(data)[0]
    with tempfile.TemporaryDirectory() as scratch:
        rows[:30_000].to_csv(Path(scratch, "old.csv"), index=False)
        shardfit.retrain(config(Path(scratch), "income"))
        nights = {
            "a new file": ("new.csv", rows[30_000:]),
            "every age one higher": ("old.csv", rows[:30_000].eval("age = age + 1")),
        }
        for night, (name, changed) in nights.items():
            changed.to_csv(Path(scratch, name), index=False)
            seconds.clear()
            started = time.perf_counter()
            shardfit.retrain(config(Path(scratch), "income"), ["retrain.margin=-1"])
            whole, checks = time.perf_counter() - started, sum(seconds.values())
            print(f"{night}: {checks:.1f} s of {whole:.1f} s, which adds {checks / (whole - checks):.1%}", flush=True)


def first_night(folder: Path, rows: int) -> None:
    for part in range(11):
        frame = pd.DataFrame(np.random.default_rng(part).normal(size=(rows // 10, 12)).round(3)).add_prefix("x")
        frame.assign(label=frame.x0 > frame.x1).to_csv(folder / f"{part}.{'csv' if part else 'new'}", index=False)
    quick = ["training={max_epochs: 1, batch_size: 2048}", "model.hidden=[32]", "compute.engine=inline"]
    shardfit.retrain(config(folder, "label"), quick)
    (folder / "0.new").rename(folder / "0.csv")


def resident(kind: str) -> float:
    """In MiB, on Linux."""
    return int(re.findall(rf"{kind}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def checks_alone(folder: Path) -> str:
    """The peak memory of a retrain that ends after its checks. The system can drop the pages of mapped files."""
    samples = [0.0]

    def sample() -> None:
        while True:
            samples.append(resident("RssAnon"))
            time.sleep(0.005)

    threading.Thread(target=sample, daemon=True).start()
    try:
        with patch.object(Recipe, "open", side_effect=InterruptedError):
            shardfit.retrain(config(folder, "label"), ["compute.engine=inline"])
    except InterruptedError:
        return f"{max(samples):.0f} MiB allocated, and {resident('VmHWM'):.0f} MiB with mapped files"
    raise RuntimeError("The night was skipped.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with adult/")
    parser.add_argument("--rows", type=int, default=300_000, help="the smaller size")
    given = parser.parse_args()
    share_of_adult(given.data)
    for rows in (given.rows, 10 * given.rows):
        with tempfile.TemporaryDirectory() as scratch, multiprocessing.get_context("spawn").Pool(1) as fresh:
            first_night(Path(scratch), rows)
            print(f"{rows:,} rows: {fresh.apply(checks_alone, [Path(scratch)])}", flush=True)


if __name__ == "__main__":
    main()
