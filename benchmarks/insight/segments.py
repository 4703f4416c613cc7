"""Retrain a small model with 50 segments, and count the planted losses and the mere new seeds that are blocked."""

import argparse
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

os.environ.update(DO_NOT_TRACK="1", PREFECT_LOGGING_LEVEL="CRITICAL")

import numpy as np
import pandas as pd

import shardfit
from shardfit.promotion.segments import judged_segments
from shardfit.storage.registry.registry import Registry
from shardfit.storage.runs.night_findings import read_night_findings
from shardfit.storage.runs.run_history import RunHistory

ROWS = 20_000
DEV_ROWS = 4_000
SEGMENTS = 50
# Each of these has a twentieth of the rows.
LARGE = (4, 18, 32, 45)
# The task, and the column whose ranges are the segments.
TABLES = {
    "diamonds": ({"type": "regression", "target": "price"}, "carat"),
    "protein": ({"type": "regression", "target": "RMSD"}, "F1"),
    "credit_default": ({"type": "classification", "target": "default"}, "LIMIT_BAL"),
}


def with_regions(rows: pd.DataFrame, column: str) -> pd.DataFrame:
    shares = np.full(SEGMENTS, (1 - len(LARGE) / 20) / (SEGMENTS - len(LARGE)))
    shares[list(LARGE)] = 1 / 20
    # Ties are broken at random, or the dev rows would come first in each.
    ranks = (rows[column].sample(frac=1, random_state=1).rank(method="first")[rows.index] - 0.5) / len(rows)
    return rows.assign(region=[f"r{each}" for each in shares.cumsum().searchsorted(ranks)])


def spoilt(rows: pd.DataFrame, task: dict, region: str) -> pd.DataFrame:
    """Swap the two labels of a region's training rows, or double its numbers."""
    values = rows[task["target"]]
    wrong = 2 * values
    if task["type"] == "classification":
        first, second = values.unique()
        wrong = values.map({first: second, second: first})
    return rows.assign(**{task["target"]: values.where(rows.region != region, wrong)})


def worse_regions(config: dict, seed: int) -> list[str]:
    # The gate may stop the night for the rows as a whole, and has then judged the segments too.
    with suppress(shardfit.InputError):
        shardfit.retrain(config, [f"seed={seed}"])
    registry = Registry(shardfit.load_config(config))
    night = registry.nights[-1]
    assert night.run and night.against, night.reason
    judged = judged_segments(read_night_findings(RunHistory(registry.home / "runs" / night.run)).breakdowns)
    assert len(judged) == SEGMENTS, night.reason
    return [each.scores.value for each in judged if each.is_clearly_worse]


def measure(name: str, data: Path, folder: Path, seeds: int, planted: int) -> None:
    task, column = TABLES[name]
    rows = with_regions(pd.read_csv(data / "tables" / f"{name}.csv.gz").sample(ROWS, random_state=2), column)
    train = rows[DEV_ROWS:]
    train.to_csv(folder / "train.csv", index=False)
    rows[:DEV_ROWS].to_csv(folder / "dev.csv", index=False)
    config = {
        "name": name,
        "store": str(folder / "store"),
        "tasks": {name: task | {"train": str(folder / "train.csv"), "dev": str(folder / "dev.csv")}},
        "model": {"hidden": [32, 32], "dropout": 0.1},
        "training": {"max_epochs": 6, "batch_size": 256, "optimizer": {"lr": 0.005}},
        "parallel": {"replicas": 1, "shards_per_epoch": 1},
        # With this margin, only a segment rejects a challenger.
        "retrain": {"segments": ["region"], "margin": -1, "unchecked": [task["target"]]},
        "compute": {"engine": "inline"},
        "tracking": {"report": False, "artifacts": False},
    }
    shardfit.retrain(config)
    blocked = sum(bool(worse_regions(config, seed)) for seed in range(1, seeds + 1))
    shutil.copytree(folder / "store", folder / "sound")
    caught = 0
    for trial in range(planted):
        region = f"r{LARGE[trial % len(LARGE)]}"
        spoilt(train, task, region).to_csv(folder / "train.csv", index=False)
        caught += region in worse_regions(config, seeds + 1 + trial)
        shutil.rmtree(folder / "store")
        shutil.copytree(folder / "sound", folder / "store")
    print(f"| {name} | {blocked} of {seeds} | {caught} of {planted} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with tables/")
    parser.add_argument("--tables", nargs="+", choices=list(TABLES), default=list(TABLES))
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--planted", type=int, default=8)
    options = parser.parse_args()
    print("| table | new seeds blocked | planted losses caught |\n|---|---|---|")
    for name in options.tables:
        with tempfile.TemporaryDirectory() as scratch:
            measure(name, options.data, Path(scratch), options.seeds, options.planted)


if __name__ == "__main__":
    main()
