"""Time what can be asked of a default model of telco, on few and on many rows, in CPU seconds after the imports."""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

os.environ.update(DO_NOT_TRACK="1", PREFECT_LOGGING_LEVEL="CRITICAL")

import pandas as pd
from deltalake import write_deltalake

import shardfit
from shardfit.configs.sql.query import Query
from shardfit.serving.predictions import Request, write_to_file
from shardfit.serving.queries import as_file
from shardfit.serving.to_database import prediction_table, write_to_table

SIZES = (1_000, 100_000)
# Reasons cost the same for every row.
MOST_EXPLAINED_ROWS = 10_000


def features(model: shardfit.Model, rows: pd.DataFrame, folder: Path, urls: list[str]) -> dict[str, Callable]:
    file = str(folder / "rows.csv")
    delta = str(folder / f"delta-{len(rows)}")
    rows.to_csv(file, index=False)
    write_deltalake(delta, rows)
    request = Request(None, (), verbatim=False)

    def read(source: str | Query) -> None:
        with as_file(source, model, None):
            pass

    found = {
        "predict": lambda: write_to_file(model, file, str(folder / "out.csv"), request),
        "evaluate": lambda: model.evaluate(file),
        "evaluate, by 73 values": lambda: model.evaluate(file, by="tenure"),
        "compare": lambda: shardfit.compare(model, model, file),
        f"reasons, up to {MOST_EXPLAINED_ROWS:,} rows": lambda: model.predict(rows[:MOST_EXPLAINED_ROWS], reasons=3),
        "read a Delta table": lambda: read(delta),
    }
    for url in urls:
        name = url.partition(":")[0]
        table = prediction_table(url, "scored")
        found[f"predict to {name}"] = lambda table=table: write_to_table(model, None, [file], table, request)
        found[f"read that from {name}"] = lambda url=url: read(Query(sql="SELECT * FROM scored", url=url))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with tables/")
    parser.add_argument("--url", action="append", default=[], help="a further database, to write the table scored in")
    options = parser.parse_args()
    source = options.data / "tables" / "telco.csv.gz"
    seconds: dict[str, list[str]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        task = {"type": "classification", "train": str(source), "target": "Churn", "ignore": ["customerID"]}
        quick = {"compute": {"engine": "inline"}, "tracking": {"report": False}, "training": {"max_epochs": 2}}
        model = shardfit.load(shardfit.train({"name": "telco", "store": scratch, "tasks": {"a": task}, **quick}).model)
        model.warn = lambda _: None
        urls = [f"sqlite:///{scratch}/a.db", f"duckdb:///{scratch}/a.duckdb", *options.url]
        for size in SIZES:
            rows = pd.read_csv(source).sample(size, replace=True, random_state=0, ignore_index=True)
            for name, feature in features(model, rows, Path(scratch), urls).items():
                started = time.process_time()
                feature()
                seconds.setdefault(name, []).append(f"{time.process_time() - started:.2f}")
    print(f"| | {' | '.join(f'{size:,} rows' for size in SIZES)} |\n|---|---|---|")
    for name, cells in seconds.items():
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
