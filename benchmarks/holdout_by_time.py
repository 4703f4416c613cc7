"""The reported RMSE against the next quarter's, on the bike data up to June 2012, with and without `time`."""

import argparse
import tempfile
from pathlib import Path

import pandas as pd
from command import train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with tables/")
    rows = pd.read_csv(parser.parse_args().data / "tables" / "bike.csv.gz")
    task = {"type": "regression", "train": "train.csv", "test": "test.csv", "target": "cnt"}
    task |= {"ignore": ["instant", "casual", "registered"]}
    print("| holdout | reported | next quarter | best epoch |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        rows[rows.dteday < "2012-07"].to_csv(Path(scratch, "train.csv"), index=False)
        rows[rows.dteday.between("2012-07", "2012-10")].to_csv(Path(scratch, "test.csv"), index=False)
        for title, keys in {"at random": {}, "`time: dteday`": {"time": "dteday"}}.items():
            result = train(Path(scratch), {"name": "bike", "tasks": {"bike": task | keys}})
            dev, test = (result["metrics"]["bike"][split]["rmse"] for split in ("dev", "test"))
            print(f"| {title} | {dev:.1f} | {test:.1f} | {result['best_epoch']} of {result['epochs']} |", flush=True)


if __name__ == "__main__":
    main()
