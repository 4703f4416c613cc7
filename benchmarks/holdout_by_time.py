"""On the bike data: the reported RMSE against the next quarter's, and the coverage of a range in the next month."""

import argparse
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd
from command import train

_COUNTS = ("cnt", "casual", "registered")


def trained(rows: pd.DataFrame, end: pd.Period, months: int, target: str, **keys: Any) -> dict[str, Any]:
    """On the rows before the month `end`, and tested on those of the next `months`."""
    task = {"type": "regression", "train": "train.csv", "test": "test.csv", "target": target}
    task |= {"ignore": ["instant", *(name for name in _COUNTS if name != target)], **keys}
    with tempfile.TemporaryDirectory() as scratch:
        rows[rows.dteday < str(end)].to_csv(Path(scratch, "train.csv"), index=False)
        rows[rows.dteday.between(str(end), str(end + months))].to_csv(Path(scratch, "test.csv"), index=False)
        return train(Path(scratch), {"name": "bike", "tasks": {"bike": task}}, "compute.engine=inline")


def errors(rows: pd.DataFrame) -> None:
    print("| holdout | reported | next quarter | best epoch |\n|---|---|---|---|")
    for title, keys in {"at random": {"time": None}, "`time: dteday`": {"time": "dteday"}}.items():
        result = trained(rows, pd.Period("2012-07"), 3, "cnt", **keys)
        dev, test = (result["metrics"]["bike"][split]["rmse"] for split in ("dev", "test"))
        print(f"| {title} | {dev:.1f} | {test:.1f} | {result['best_epoch']} of {result['epochs']} |", flush=True)


def ranges(rows: pd.DataFrame) -> None:
    months = pd.period_range("2011-05", "2012-11", freq="M")[::3]
    print(f"\n| holdout | {' | '.join(map(str, months))} | mean |\n{'|---' * (len(months) + 2)}|")
    for title, keys in {"at random": {"time": None}, "`time: dteday`": {"time": "dteday"}}.items():
        results = (trained(rows, month, 1, "cnt", quantiles=[0.1, 0.9], **keys) for month in months)
        found = [result["metrics"]["bike"]["test"]["coverage"] for result in results]
        print(f"| {title} | {' | '.join(map('{:.0%}'.format, [*found, fmean(found)]))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with tables/")
    rows = pd.read_csv(parser.parse_args().data / "tables" / "bike.csv.gz")
    errors(rows)
    ranges(rows)


if __name__ == "__main__":
    main()
