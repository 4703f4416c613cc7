"""Replay four real histories through the data checks and the gate, and print how the served model did."""

import argparse
import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from shardfit import BacktestResult

NIGHTS = 75
# Weather has no date, so it comes as a file for each of these spans.
DAYS_IN_A_FILE = 180


@dataclass(frozen=True)
class History:
    """`write` stores the rows in a folder. With `every`, the last 75 nights leave half a year or more before them."""

    task: dict[str, Any]
    write: Callable[[pd.DataFrame, Path], None]
    every: str | None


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
        {"type": "regression", "target": "cnt", "ignore": ["instant", "casual", "registered"]}, as_one_file, "7d"
    ),
    "pollution": History(
        {"type": "regression", "target": "pm2.5", "ignore": ["No"], "drop_unlabelled": True}, with_a_timestamp, "14d"
    ),
    "traffic": History({"type": "regression", "target": "traffic_volume"}, as_one_file, "14d"),
    "weather": History({"type": "classification", "target": "target"}, as_many_files, None),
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


def row_of(name: str, result: BacktestResult) -> str:
    decisions = ", ".join(f"{count} {decision}" for decision, count in result.decisions.items())
    cells = [name, decisions, str(result.longest_stall)]
    if errors := result.errors.get(name):
        ratios = [
            errors.served / errors.every_challenger,
            errors.served / errors.never_retraining,
            errors.reported_ratio,
        ]
        cells += ["" if ratio is None else f"{ratio:.3f}" for ratio in ratios]
    return f"| {' | '.join(cells)} |"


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
    ]
    print(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.histories:
            result = replay(name, options.data, (options.keep or Path(scratch)) / name, options.nights, options.set)
            print(row_of(name, result), flush=True)


if __name__ == "__main__":
    main()
