"""Tables and settings for tests, and ways to look at what shardfit stored."""

import json
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from shardfit import load_config
from shardfit.storage.ingredients import describe_model
from shardfit.storage.prepared import locate_prepared
from shardfit.storage.task_files import find_task_files
from shardfit.tasks.work.prepare import PrepareJob, prepare
from shardfit.tasks.work.runner import run_job


def shapes(rows=400, seed=0):
    """A table whose `label` (two classes) and `price` follow from two numbers and a colour, with noise."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "width": random.normal(size=rows).round(3),
            "mass": random.lognormal(size=rows).round(3),
            "colour": random.choice(["red", "blue", "grey"], size=rows),
        }
    )
    signal = frame.width + np.log(frame.mass + 0.01) + 1.5 * (frame.colour == "red") + random.normal(0, 0.3, rows)
    return frame.assign(label=np.where(signal > 0.5, "big", "small"), price=(1000 + 50 * signal).round(2))


def write(frame, path):
    writers = {
        ".csv": lambda: frame.to_csv(path, index=False),
        ".tsv": lambda: frame.to_csv(path, index=False, sep="\t"),
        ".jsonl": lambda: frame.to_json(path, orient="records", lines=True),
        ".parquet": lambda: frame.to_parquet(path),
    }
    writers[Path(path).suffixes[0]]()
    return path


def settings_for(train, target="label", **task):
    """A small, quick job whose store lies beside its first file."""
    first = Path(train[0] if isinstance(train, list) else train)
    return {
        "name": "sample",
        "store": str(first.parent / "store"),
        "tasks": {"main": {"type": "classification", "train": train, "target": target, **task}},
        "model": {"hidden": [16, 16]},
        "training": {"max_epochs": 2},
        "compute": {"engine": "inline", "device": "cpu"},
        "tracking": {"report": False, "artifacts": False},
    }


def shapes_job(folder, rows=400, **task):
    return settings_for(str(write(shapes(rows).drop(columns="price"), folder / "train.csv")), **task)


def write_config(settings, path):
    path.write_text(json.dumps(settings, default=str))
    return str(path)


def prepared(settings, *overrides):
    """Prepare the task `main` without a flow."""
    config = load_config(settings, overrides)
    files = find_task_files("main", config.tasks["main"])
    data = locate_prepared(config, files, describe_model(config))
    run_job(prepare, PrepareJob(config, files, data), config.compute)
    return data


def stacked(data, split, name):
    return torch.cat([data.load(split, chunk)[name] for chunk in range(len(data.chunks(split)))])


def chunk_hashes(data):
    return {split: [chunk.block.sha256 for chunk in chunks] for split, chunks in data.index().chunks.items()}


def log_entries(store, kind=None):
    entries = [json.loads(path.read_text()) for path in sorted(Path(store).glob("*/runs/*/log/*.json"))]
    return [entry for entry in entries if kind in (None, entry["kind"])]


def said(train):
    return "\n".join(map(str, train.events))


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.1)
    return condition()
