"""A retrain of a small table in a process that has retrained before, against the time of its steps."""

import os
import tempfile
import time
from pathlib import Path

import pandas as pd
from command import entries_in

import shardfit
from speed.options import NotMeasurable, Options
from speed.page import spread, table

_SETTINGS = {"defaults": [], "no report": ["tracking.report=false"], "`engine: inline`": ["compute.engine=inline"]}


def small_table(options: Options) -> list[str]:
    if options.data is None:
        raise NotMeasurable("DATA must name the folder that has tables/")
    os.environ["PREFECT_LOGGING_LEVEL"] = "ERROR"
    frame = pd.read_csv(options.data / "tables" / "credit_g.csv.gz")
    rows = []
    for name, settings in _SETTINGS.items():
        whole, steps = zip(*(_second_night(frame, seed, settings) for seed in range(options.repeats)), strict=True)
        ratios = [one / other for one, other in zip(whole, steps, strict=True)]
        rows.append((name, spread(whole, ".1f"), spread(steps, ".1f"), spread(ratios, ".2f")))
    return [table(["run", "retrain, s", "its steps, s", "ratio"], rows)]


def _second_night(frame: pd.DataFrame, seed: int, settings: list[str]) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "rows.csv")
        store = Path(scratch, "store")
        task = {"type": "classification", "train": str(file), "target": "default"}
        config = {"name": "small", "store": str(store), "seed": seed, "tasks": {"main": task}}
        frame.head(900).to_csv(file, index=False)
        # Without a champion, the second night would skip the data checks and the gate.
        if (first := shardfit.retrain(config, settings)).decision != "promoted":
            raise RuntimeError(first.reason)
        before = sum(each["stepping_seconds"] for each in entries_in(store, "round"))
        frame.to_csv(file, index=False)
        started = time.perf_counter()
        shardfit.retrain(config, settings)
        seconds = time.perf_counter() - started
        return seconds, sum(each["stepping_seconds"] for each in entries_in(store, "round")) - before
