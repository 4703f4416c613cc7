"""Tables and settings for tests, and ways to look at what shardfit stored."""

import json
import logging
import os
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import shardfit
from shardfit import load_config
from shardfit.configs.schema import ModelConfig
from shardfit.configs.task_types import TASK_TYPES
from shardfit.flows.runtime.checks import find_kind
from shardfit.flows.runtime.progress import RoundDone, listening
from shardfit.kinds.jobs import PrepareJob, prepare, rows_for_training
from shardfit.learning.networks.network import Network
from shardfit.promotion.evidence import Circumstances, Comparison
from shardfit.promotion.gate import decide
from shardfit.serving.trained_model import Model
from shardfit.storage.models.model_folder import StoredModel
from shardfit.storage.registry.registry import Registry
from shardfit.tasks.jobs.runner import run_job

REAL_DATA = Path(os.environ.get("SHARDFIT_DATA", "/nowhere")).absolute()
TINY_ENCODER = {"hidden": [4], "word_size": 4, "character_size": 2, "character_state": 2, "ngram_size": 2}
needs_real_data = pytest.mark.skipif(
    not REAL_DATA.is_dir(), reason="needs SHARDFIT_DATA, a folder with the data sets of docs/benchmarks.md"
)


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
        ".xlsx": lambda: frame.to_excel(path, index=False),
        ".ods": lambda: frame.to_excel(path, index=False),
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
        "model": {"hidden": [16, 16]} if TASK_TYPES[task.get("type", "regression")].inputs.is_table else {},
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
    job = prepare_job(config)
    run_job(prepare, job, config.compute)
    return job.data()


def prepare_job(config, task="main"):
    kind = find_kind(config)
    return PrepareJob(kind, task, rows_for_training(kind)[task])


def stacked(data, split, name):
    return torch.cat([data.load(split, chunk)[name] for chunk in range(len(data.chunks(split)))])


def chunk_hashes(data):
    return {split: [chunk.block.sha256 for chunk in chunks] for split, chunks in data.index().chunks.items()}


def log_entries(store, kind=None):
    entries = [json.loads(path.read_text()) for path in sorted(Path(store).glob("*/runs/*/log/*.json"))]
    return [entry for entry in entries if entry["kind"] == kind or (kind is None and entry["kind"] != "lease")]


def said(train):
    return "\n".join(map(str, train.events))


def restless_job(folder, trap=None):
    """Dropout, shuffling, a schedule, outer momentum and several rounds an epoch are all on."""
    folder.mkdir(exist_ok=True)
    return shapes_job(folder, rows=600) | {
        "model": trap.model if trap else {"hidden": [32, 32], "dropout": 0.3},
        "training": {"max_epochs": 3, "schedule": {"name": "cosine", "warmup_epochs": 1}},
        "parallel": {"replicas": 3, "shards_per_epoch": 6, "partitions": 2, "sync": "diloco"},
    }


class Interrupted(Exception):
    pass


def after_round(number, deed):
    """Within it, the deed is done once, when the flow has committed that many rounds."""
    rounds = count(1)
    return listening(lambda event: isinstance(event, RoundDone) and next(rounds) == number and deed())


@contextmanager
def interrupted_after_round(number):
    def interrupt():
        raise Interrupted

    with pytest.raises(Interrupted), after_round(number, interrupt):
        yield


class Project:
    """A folder with a config that trains on every file in its data/, as a team that retrains would have."""

    def __init__(self, folder, has_dev=False):
        self.folder, self.data, self.store, self.events = folder, folder / "data", folder / "store", []
        self.data.mkdir(parents=True, exist_ok=True)
        job = settings_for("data/*.csv") | {"store": "store", "parallel": {"replicas": 1, "shards_per_epoch": 1}}
        job["training"] |= {"batch_size": 32, "optimizer": {"lr": 0.01}}
        if has_dev:
            job["tasks"]["main"]["dev"] = write(shapes(300, seed=99).drop(columns="price"), folder / "dev.csv").name
        self.config = write_config(job, folder / "sample.yaml")

    @property
    def registry(self):
        return Registry(load_config(self.config))

    def add_rows(self, rows):
        number = len(list(self.data.iterdir()))
        write(shapes(rows, seed=number).drop(columns="price"), self.data / f"{number}.csv")

    def shuffle_labels(self):
        for path in self.data.iterdir():
            frame = pd.read_csv(path)
            write(frame.assign(label=np.random.default_rng(0).permutation(frame.label)), path)

    def retrain(self, *overrides, **waivers):
        self.events.clear()
        with listening(self.events.append):
            return shardfit.retrain(self.config, overrides, **waivers)


def from_text(folder, content, name="train.csv", **task):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return prepared(settings_for(str(folder / name), **task))


def untrained(data):
    """A model of the prepared task with drawn weights. Its outputs differ whenever its inputs do."""
    tasks, config = {"main": data.index().task}, ModelConfig(hidden=(8,), activation="tanh", encoder=TINY_ENCODER)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = Network(tasks, config).eval()
    return Model(
        StoredModel(name="sample", run="", epoch=0, weights_sha256="", network=config, tasks=tasks),
        network,
        logging.getLogger("shardfit").warning,
        {},
        {},
    )


def predicted(model, data, column="prediction", **options):
    """Of a frame or a file."""
    if isinstance(data, pd.DataFrame):
        return model.predict(data)[column].tolist()
    return [value for table in model.predict_files(data, **options) for value in table[column].to_pylist()]


def rule_on(challenger, champion, config):
    """The gate's ruling from dev scores alone."""
    return decide(Comparison(challenger, challenger, champion), Circumstances("a guess", challenger), config)
