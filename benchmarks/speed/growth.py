"""Ten times the rows, and many replicas."""

import json
import sys
import tempfile
from pathlib import Path
from statistics import median

import pyarrow.parquet as pq
from command import command_for, entries_in

from speed.options import Options
from speed.outside import Watched, watch
from speed.page import table
from speed.peers_side_by_side import run_reference
from speed.tables import WRITERS

_STAGES = ("prepare", "train", "predict")
_REPLICAS = (8, 16, 32, 64)


def rows(options: Options) -> list[str]:
    counts = (options.rows, 10 * options.rows)
    figures = []
    for file in options.files:
        runs = [_stages_on(file, count) for count in counts]
        for stage in _STAGES:
            seconds = [f"{run[stage].seconds:.0f}" for run in runs]
            gigabytes = [f"{max(run[stage].peaks.values()) / 1e9:.2f}" for run in runs]
            figures.append((f"{stage} `{file}`", *seconds, *gigabytes))
    return [table(["command", *(f"{unit}, {count:,} rows" for unit in ("seconds", "GB") for count in counts)], figures)]


def _stages_on(file: str, count: int) -> dict[str, Watched]:
    task = {"type": "classification", "train": file, "target": "label"}
    config = {"name": "long", "tasks": {"label": task}, "model": {"hidden": [64]}, "compute": {"device": "cpu"}}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        shardfit = [sys.executable, "-m", "shardfit"]
        WRITERS[file](folder / file, count)
        training = command_for(folder, config | {"training": {"max_epochs": 1, "batch_size": 1024}})
        stages = {"prepare": watch([*shardfit, "plan", f"{folder}/long.yaml"]), "train": watch(training)}
        model = json.loads(stages["train"].output)["model"]
        stages["predict"] = watch([*shardfit, "predict", model, f"{folder}/{file}", "-o", f"{folder}/o.parquet"])
        assert pq.ParquetFile(folder / "o.parquet").metadata.num_rows == count
    print(f"{file}, {count:,} rows:", {stage: round(watched.seconds) for stage, watched in stages.items()}, flush=True)
    return stages


def replicas(options: Options) -> list[str]:
    overheads = {}
    for count in _REPLICAS:
        parallel = f"parallel={{replicas: {count}, shards_per_epoch: {count}}}"
        run_reference(options, 0, parallel, "training.max_epochs=4", is_prepared=bool(overheads))
        rounds = entries_in(options.fashion / "runs", "round")[1:]
        overheads[count] = median(each["seconds"] - each["stepping_seconds"] for each in rounds)
    figures = [(count, f"{seconds:.2f}", f"{1000 * seconds / count:.0f}") for count, seconds in overheads.items()]
    return [table(["replicas", "round overhead, s", "per replica, ms"], figures)]
