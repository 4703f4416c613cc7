"""What a night costs: CPU with many old files, disk after many nights, memory, the data checks, and updates."""

import argparse
import multiprocessing
import os
import resource
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

os.environ.update(DO_NOT_TRACK="1", PREFECT_LOGGING_LEVEL="CRITICAL")

import fsspec
import numpy as np
import pandas as pd
from histories import History, as_one_file, trees_for
from quality import adult

import shardfit
from shardfit.flows.retraining import night
from shardfit.storage.fs.store import Store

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
UPDATED_ROWS = 250_000
UPDATES = 30
NEW_ROWS = 2_500
SHOPS = 60
# The most epochs of a full night, in place of the default of 30.
FULL_EPOCHS = 10
LARGE_HISTORY_DAYS = 100
LARGE_DAY_ROWS = 100_000
# Ten would take an hour. Fewer make the full night cheaper, and so the ratio worse.
LARGE_HISTORY_EPOCHS = 3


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


def sales(day: int, count: int = NEW_ROWS) -> pd.DataFrame:
    """One day of a made-up history. One effect drifts, and a shop opens every third day."""
    effects = np.random.default_rng(0).normal(size=SHOPS)
    random = np.random.default_rng([1, day, count])
    x = random.normal(size=(8, count)).round(4)
    shops = random.integers(min(10 + day // 3, SHOPS), size=count)
    signal = np.sin(2 * x[0]) + x[1] * x[2] + np.abs(x[3]) + np.tanh(x[4] + x[5]) * effects[shops] + effects[shops]
    units = signal + day / 200 * x[6] + random.normal(0, 0.5, count)
    date = pd.Timestamp("2024-01-01") + pd.Timedelta(days=day)
    return pd.DataFrame(x.T).add_prefix("x").assign(day=date, shop=[f"s{each}" for each in shops], y=units.round(4))


def timed_night(settings: dict[str, Any], overrides: list[str]) -> tuple[shardfit.RetrainResult, float]:
    started = time.process_time()
    result = shardfit.retrain(settings, ["compute.engine=inline", *overrides])
    return result, time.process_time() - started


def sales_config(folder: Path, store: str) -> dict[str, Any]:
    task = {"type": "regression", "train": str(folder / "*.csv"), "target": "y", "half_life": None}
    return {"name": "nightly", "store": store, "tasks": {"task": task}, "training": {"max_epochs": FULL_EPOCHS}}


def incremental_nights(data: Path) -> None:
    """Thirty updates against one full retrain on the same rows, with the default network and no half-life."""
    first = UPDATED_ROWS // NEW_ROWS
    later = sales(first + UPDATES, 20 * NEW_ROWS)
    seconds = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for day in range(first + UPDATES):
            sales(day).to_csv(folder / f"{day:03}.csv", index=False)
            if day + 1 >= first:
                updated, own = timed_night(sales_config(folder, f"{folder}/updated"), ["retrain.incremental=true"])
                seconds.append(own)
                print(f"day {day}: {own:.1f} CPU seconds, {updated.decision}. {updated.reason}", flush=True)
        full, full_seconds = timed_night(sales_config(folder, f"{folder}/full"), [])
        errors = [shardfit.load(each.model).evaluate(later)["rmse"] for each in (updated, full)]
    ratio = np.mean(seconds[1:]) / full_seconds
    print(f"CPU: {np.mean(seconds[1:]):.1f} / {full_seconds:.1f} = {ratio:.3f}; the target is 0.2 at most")
    print(f"RMSE: {errors[0]:.4f} / {errors[1]:.4f} = {errors[0] / errors[1]:.3f}; the target is 1.02 at most")
    every = pd.concat([*map(sales, range(first + UPDATES)), later]).astype({"shop": "category"})
    labels = every.pop("y").to_numpy()
    dates = every.pop("day")
    every = every.assign(days=(dates - dates.min()).dt.days, month=dates.dt.month, weekday=dates.dt.day_of_week)
    started = time.process_time()
    trees = trees_for(
        History({"type": "regression"}, as_one_file, "1d", "day"), every[: -len(later)], labels[: -len(later)]
    )
    error = np.sqrt(np.mean((trees.predict(every[-len(later) :]) - later.y) ** 2))
    print(f"LightGBM: RMSE {error:.4f}, {time.process_time() - started:.1f} CPU seconds", flush=True)


def update_of_a_large_history(data: Path) -> None:
    """One update against the full night before it, on ten million rows and with the default network."""
    overrides = ["retrain.incremental=true", f"training.max_epochs={LARGE_HISTORY_EPOCHS}"]
    seconds = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for day in range(LARGE_HISTORY_DAYS + 1):
            sales(day, LARGE_DAY_ROWS).to_csv(folder / f"{day:03}.csv", index=False)
            if day + 1 >= LARGE_HISTORY_DAYS:
                result, own = timed_night(sales_config(folder, f"{folder}/store"), overrides)
                seconds.append(own)
                print(f"day {day}: {own:.1f} CPU seconds, {result.decision}. {result.reason}", flush=True)
    full, update = seconds
    print(f"CPU: {update:.1f} / {full:.1f} = {update / full:.3f}; the target is 0.2 at most, and the aim 0.05")


def bytes_of_an_update(data: Path) -> None:
    """What a full night and three updates read from a remote store, at two sizes. It trains a tiny network."""
    counts = Counter[str]()

    def counted(method: str) -> AbstractContextManager:
        read = getattr(Store, method)

        def counting(store: Store, *arguments: object) -> bytes:
            content = read(store, *arguments)
            counts["bytes"] += len(content)
            return content

        return patch.object(Store, method, counting)

    for first in (UPDATED_ROWS // NEW_ROWS, 4 * UPDATED_ROWS // NEW_ROWS):
        with tempfile.TemporaryDirectory() as scratch, counted("read"), counted("read_start"):
            folder = Path(scratch)
            overrides = [*QUICK, "training.batch_size=1024", "retrain.incremental=true"]
            for day in range(first + 3):
                sales(day).to_csv(folder / f"{day:03}.csv", index=False)
                # The last night is on another machine, whose cache is empty.
                cache = folder / ("cold" if day == first + 2 else "warm")
                if day + 1 >= first:
                    counts.clear()
                    settings = sales_config(folder, "memory://store")
                    result, seconds = timed_night(settings, [*overrides, f"compute.cache_dir={cache}"])
                    size = f"{counts['bytes'] / 1e6:.1f} MB, {seconds:.1f} CPU seconds"
                    print(f"{(day + 1) * NEW_ROWS:,} rows, {cache.name} cache: {size}. {result.reason}", flush=True)
        fsspec.filesystem("memory").rm("/store", recursive=True)


SECTIONS = {
    "files": many_files,
    "store": growing_store,
    "memory": many_rows,
    "checks": share_of_the_checks,
    "updates": incremental_nights,
    "large_update": update_of_a_large_history,
    "bytes": bytes_of_an_update,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with adult/")
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    given = parser.parse_args()
    for section in given.sections:
        SECTIONS[section](given.data)


if __name__ == "__main__":
    main()
