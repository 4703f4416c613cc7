"""What reference rows cost in error: a first retrain, which keeps them, against train, which does not."""

import argparse
import os
import tempfile
from pathlib import Path
from statistics import fmean, geometric_mean

os.environ.update(DO_NOT_TRACK="1", PREFECT_LOGGING_LEVEL="CRITICAL")

import pandas as pd
from real_tables import table

import shardfit

SEEDS = (0, 1, 2)
# Only a refit or a time takes training rows for them, so these tables are small or have one.
TASKS = {
    "credit_g": {"type": "classification", "target": "default"},
    "concrete": {"type": "regression", "target": "strength"},
    "insurance": {"type": "regression", "target": "charges"},
    "wine": {"type": "regression", "target": "quality"},
    "telco": {"type": "classification", "target": "Churn"},
    "bike": {"type": "regression", "target": "cnt", "time": "dteday", "ignore": ["instant", "casual", "registered"]},
}


def splits_of(name: str, data: Path) -> dict[str, pd.DataFrame]:
    """Bike trains on its first year, and is tested on the month after."""
    if name != "bike":
        return table(name, data)
    frame = pd.read_csv(data / "tables" / "bike.csv.gz")
    return {"train": frame[frame.dteday < "2012"], "test": frame[frame.dteday.between("2012", "2012-02")]}


def ratio_of(name: str, data: Path, seed: int) -> float:
    """The test error with reference rows, divided by that without."""
    metric = "rmse" if TASKS[name]["type"] == "regression" else "loss"
    with tempfile.TemporaryDirectory() as scratch:
        task = dict(TASKS[name])
        for split, frame in splits_of(name, data).items():
            task[split] = str(Path(scratch, f"{split}.csv"))
            frame.to_csv(task[split], index=False)
        job = {"name": name, "store": scratch, "seed": seed, "tasks": {name: task}}
        quiet = ["compute.engine=inline", "tracking.report=false"]
        kept = shardfit.retrain(job, quiet).challenger
        whole = shardfit.train(job, quiet)
    return kept.metrics[name]["test"][metric] / whole.metrics[name]["test"][metric]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with tables/")
    data = parser.parse_args().data
    means = []
    print("| table | mean ratio | each seed |\n|---|---|---|")
    for name in TASKS:
        ratios = [ratio_of(name, data, seed) for seed in SEEDS]
        means.append(fmean(ratios))
        print(f"| {name} | {means[-1]:.3f} | {', '.join(map('{:.3f}'.format, ratios))} |", flush=True)
    print(f"geometric mean: {geometric_mean(means):.3f}")


if __name__ == "__main__":
    main()
