"""Replay four real histories through the data checks and the gate, and set the served model beside LightGBM."""

import argparse
import json
import math
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Any

import lightgbm
import numpy as np
import pandas as pd

from shardfit import BacktestResult

NIGHTS = 75
# Weather has no date, so it comes as a file for each of these spans.
DAYS_IN_A_FILE = 180
TREES = {"learning_rate": 0.05, "num_threads": 1, "verbose": -1}
MOST_TREES = 2_000
TREE_PATIENCE = 50
DEV_FRACTION = 0.1


@dataclass(frozen=True)
class History:
    """`write` stores the rows in a folder. With `every`, the last 75 nights leave half a year or more before them."""

    task: dict[str, Any]
    write: Callable[[pd.DataFrame, Path], None]
    every: str | None
    date: str | None


def as_one_file(rows: pd.DataFrame, folder: Path) -> None:
    rows.to_csv(folder / "rows.csv", index=False)


def with_a_timestamp(rows: pd.DataFrame, folder: Path) -> None:
    parts = ["year", "month", "day", "hour"]
    as_one_file(rows.assign(time=pd.to_datetime(rows[parts])).drop(columns=parts), folder)


def as_many_files(rows: pd.DataFrame, folder: Path) -> None:
    for number in range(math.ceil(len(rows) / DAYS_IN_A_FILE)):
        start = number * DAYS_IN_A_FILE
        rows.iloc[start : start + DAYS_IN_A_FILE].to_csv(folder / f"{number:03d}.csv", index=False)


HISTORIES = {
    "bike": History(
        {"type": "regression", "target": "cnt", "ignore": ["instant", "casual", "registered"]},
        as_one_file,
        "7d",
        "dteday",
    ),
    "pollution": History(
        {"type": "regression", "target": "pm2.5", "ignore": ["No"], "drop_unlabelled": True},
        with_a_timestamp,
        "14d",
        "time",
    ),
    "traffic": History({"type": "regression", "target": "traffic_volume"}, as_one_file, "14d", "date_time"),
    "weather": History({"type": "classification", "target": "target"}, as_many_files, None, None),
}


def replay(name: str, data: Path, folder: Path, nights: int, settings: Sequence[str]) -> BacktestResult:
    """Run the command as a user would. Its messages go to standard error, and its JSON into the folder."""
    history = HISTORIES[name]
    (folder / "rows").mkdir(parents=True, exist_ok=True)
    rows = pd.read_csv(data / "tables" / f"{name}.csv.gz", dtype=str, keep_default_na=False)
    history.write(rows, folder / "rows")
    config = folder / f"{name}.yaml"
    config.write_text(json.dumps({"name": name, "tasks": {name: history.task | {"train": "rows/*.csv"}}}))
    command = [sys.executable, "-m", "shardfit", "backtest", str(config), "--json", f"--nights={nights}"]
    command += [f"--set={each.replace('tasks.NAME.', f'tasks.{name}.')}" for each in settings]
    if history.every:
        command.append(f"--every={history.every}")
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    (folder / "result.json").write_text(printed)
    return BacktestResult.model_validate_json(printed)


def cpu_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def nightly_lightgbm(name: str, folder: Path, result: BacktestResult) -> tuple[float, float]:
    """Give its mean error on the same next rows, and its CPU seconds a night.

    It gets each date as a number, with its month, weekday and hour.
    """
    history = HISTORIES[name]
    files = {path.name: pd.read_csv(path) for path in sorted((folder / "rows").glob("*.csv"))}
    rows = pd.concat(files).dropna(subset=history.task["target"])
    labels = rows.pop(history.task["target"]).to_numpy()
    inputs = rows.drop(columns=history.task.get("ignore", []))
    if history.date:
        dates = pd.to_datetime(inputs.pop(history.date))
        days = (dates - dates.min()) / pd.Timedelta("1D")
        inputs = inputs.assign(days=days, month=dates.dt.month, day_of_week=dates.dt.day_of_week, hour=dates.dt.hour)
    inputs = inputs.astype(dict.fromkeys(inputs.select_dtypes(exclude="number"), "category"))
    errors = []
    started = time.process_time()
    for night in result.nights:
        if history.every:
            end = pd.Timestamp(night.until)
            is_known = (dates < end).to_numpy()
            is_next = ~is_known & (dates < end + pd.Timedelta(history.every.upper())).to_numpy()
        else:
            names = rows.index.get_level_values(0)
            is_known = names <= night.until
            is_next = names == names[~is_known].min()
        found = trees_for(history, inputs[is_known], labels[is_known]).predict(inputs[is_next])
        if history.task["type"] == "regression":
            errors.append(math.sqrt(np.mean((found - labels[is_next]) ** 2)))
        else:
            errors.append(np.mean(found.round() != labels[is_next]))
    return fmean(errors), (time.process_time() - started) / len(errors)


def trees_for(history: History, inputs: pd.DataFrame, labels: np.ndarray) -> lightgbm.Booster:
    """Stop early on the newest rows, or on random ones if there is no date, and then refit on all."""
    settings = TREES | {"objective": "regression" if history.task["type"] == "regression" else "binary"}
    order = np.arange(len(labels)) if history.date else np.random.default_rng(0).permutation(len(labels))
    train, dev = np.split(order, [round((1 - DEV_FRACTION) * len(order))])
    stopped = lightgbm.train(
        settings,
        lightgbm.Dataset(inputs.iloc[train], labels[train]),
        MOST_TREES,
        valid_sets=[lightgbm.Dataset(inputs.iloc[dev], labels[dev])],
        callbacks=[lightgbm.early_stopping(TREE_PATIENCE, verbose=False)],
    )
    return lightgbm.train(settings, lightgbm.Dataset(inputs, labels), stopped.best_iteration)


def cells_of(name: str, result: BacktestResult) -> list[str]:
    decisions = ", ".join(f"{count} {decision}" for decision, count in result.decisions.items())
    cells = [name, decisions, str(result.longest_stall)]
    if errors := result.errors.get(name):
        ratios = [
            errors.served / errors.every_challenger,
            errors.served / errors.never_retraining,
            errors.reported_ratio,
        ]
        cells += ["" if ratio is None else f"{ratio:.3f}" for ratio in ratios]
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with tables/")
    parser.add_argument("--histories", nargs="+", choices=list(HISTORIES), default=list(HISTORIES))
    parser.add_argument("--nights", type=int, default=NIGHTS, help="how many of the last nights to replay")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="a setting; tasks.NAME. is each history's task"
    )
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the reports there, and resume from it")
    options = parser.parse_args()
    heads = [
        "history",
        "nights",
        "longest run without a promotion",
        "served / every challenger",
        "served / never retraining",
        "reported / next period, median",
        "served error",
        "LightGBM's",
        "served / LightGBM",
        "CPU seconds a night",
        "LightGBM's",
    ]
    print(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|", flush=True)
    ratios = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.histories:
            folder = (options.keep or Path(scratch)) / name
            before = cpu_of_children()
            result = replay(name, options.data, folder, options.nights, options.set)
            seconds = (cpu_of_children() - before) / len(result.nights)
            served = result.errors[name].served
            trees, tree_seconds = nightly_lightgbm(name, folder, result)
            ratios.append(served / trees)
            beside = [f"{served:.4g}", f"{trees:.4g}", f"{ratios[-1]:.3f}", f"{seconds:.1f}", f"{tree_seconds:.1f}"]
            print(f"| {' | '.join(cells_of(name, result) + beside)} |", flush=True)
    print(f"served / LightGBM: {geometric_mean(ratios):.3f} as a geometric mean; the target is 0.93")


if __name__ == "__main__":
    main()
