"""Writes the fixture of the current format version: `python tests/support/stored_formats.py`. It never replaces one."""

import json
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
from corpus import as_columns, as_frame, requests
from own_modules import write_points
from samples import interrupted_after_round, write_config
from saved_forms import TABLE
from torch import nn

import shardfit
from shardfit.cli.history import roll_back
from shardfit.storage.fs.json_records import FORMAT_VERSION

STORED = Path(__file__).absolute().parents[1] / "stored"
POINTS = np.linspace(-1, 1, 96, dtype=np.float32).reshape(32, 3)
QUIET = {"store": "store", "compute": {"engine": "inline", "device": "cpu"}, "tracking": {"report": False}}
TABLE_JOB = QUIET | {
    "name": "table",
    "tasks": {"main": {"type": "classification", "train": "table.csv", "target": "label", "dev_fraction": 0.3}},
    "model": {"hidden": [8], "bins": 2},
    "training": {"max_epochs": 3, "batch_size": 8, "optimizer": {"lr": 0.03}},
    "parallel": {"replicas": 2, "shards_per_epoch": 2, "partitions": 2},
}
TEXT_JOB = QUIET | {
    "name": "text",
    "tasks": {
        "intent": {"type": "text", "train": "intents.csv", "text": "message", "target": "intent"},
        "entities": {"type": "tagging", "train": "entities.conll", "inference": "viterbi"},
    },
    "model": {"encoder": {"hidden": [4], "word_size": 4, "character_size": 2, "character_state": 2, "ngram_size": 2}},
    "training": {"max_epochs": 1},
    "parallel": {"replicas": 1, "shards_per_epoch": 1, "partitions": 1},
}
ENSEMBLE_JOB = QUIET | {
    "name": "ensemble",
    "tasks": TABLE_JOB["tasks"],
    "model": {"members": 2, "hidden": [4], "bins": 2},
    "training": {"max_epochs": 1},
}
TORCH_JOB = QUIET | {
    "name": "torch",
    "tasks": {"main": {"type": "torch", "module": "stored_net:Net", "train": "points/*/*.npy", "dev_fraction": 0.4}},
    "training": {"max_epochs": 1, "batch_size": 4, "optimizer": {"lr": 0.05}},
    "parallel": {"replicas": 1, "partitions": 1},
}
# It is part of the fixture, and has a frozen base and a counter.
NET = """import numpy as np
import torch


class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.base, self.steps = torch.nn.Parameter(torch.rand(4) + 1, False), 0

    def forward(self, rows):
        return super().forward(rows * self.base * (1 + self.steps / 10))

    def dataset(self, files, train):
        return [(row, int(file.parent.name == "far")) for file in files for row in torch.from_numpy(np.load(file))]

    def step(self, batch):
        return {"loss": torch.nn.functional.cross_entropy(self(batch[0]), batch[1], reduction="none")}

    def after_step(self, step):
        self.steps += 1

    def predict(self, batch):
        return {"far": self(batch[0]).softmax(dim=1)[:, 1]}
"""
UNFINISHED = ["seed=2"]
# Its replicas' states are not stored, and must be replayed.
SPARSE = ["name=sparse", "parallel.compression=topk"]


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))


def probabilities(model, file, task=None):
    return shardfit.load(model).predict(pd.read_csv(file)[:5], task).filter(like="probability_").to_numpy()


def outputs():
    """What the models in the working directory predict."""
    found = {
        "champion": probabilities("table.yaml", "table.csv"),
        "version 2": probabilities("table.yaml@2", "table.csv"),
        "text": probabilities("text-model", "intents.csv", "intent"),
        "module": shardfit.FeedForward.load("module", network).predict(POINTS[:5]),
    }
    # Format 1 had neither.
    if Path("torch.yaml").exists():
        found["torch"] = shardfit.load("torch.yaml").predict("points/far/a.npy").far.to_numpy()[:5]
        found["ensemble"] = probabilities("ensemble-model", "table.csv")
    return found


def tags():
    return "".join(shardfit.load("text-model").tag_files("entities.conll", "entities"))


def write_fixture(scratch):
    TABLE.to_csv("table.csv", index=False)
    as_frame(requests(24)).to_csv("intents.csv", index=False)
    Path("entities.conll").write_text(as_columns(requests(24)))
    config = write_config(TABLE_JOB, Path("table.yaml"))
    shardfit.retrain(config)
    shardfit.retrain(config, ["seed=1"], ignore_champion=True)
    roll_back(config, [], None)
    with interrupted_after_round(2):
        shardfit.train(config, UNFINISHED)
    shutil.copytree(shardfit.train(TEXT_JOB | {"store": scratch}).model, "text-model")
    builder = (
        shardfit.FeedForward.builder(network).set_train_data(POINTS, (POINTS[:, 0] > 0).astype(int)).set_num_epoch(1)
    )
    builder.set_workers("inline").set_store(scratch).build().save("module")
    write_newer_models(scratch)
    # These remember files by their paths on this machine.
    shutil.rmtree("store/table/hashes", ignore_errors=True)
    for litter in (*Path("store").glob("*/configs.json"), *Path("store").glob("*/reserve")):
        litter.unlink()
    expected = outputs() | {"finished": probabilities(finished(config, scratch), "table.csv")}
    Path("expected.json").write_text(json.dumps({name: each.tolist() for name, each in expected.items()}))
    Path("expected.conll").write_text(tags())


def write_newer_models(scratch):
    shutil.copytree(shardfit.train(ENSEMBLE_JOB | {"store": scratch}).model, "ensemble-model")
    write_points(Path("points"), ["a"], rows=24)
    Path("stored_net.py").write_text(NET)
    assert shardfit.retrain(write_config(TORCH_JOB, Path("torch.yaml"))).version == 1
    for litter in ("store/torch/hashes", "__pycache__"):
        shutil.rmtree(litter, ignore_errors=True)
    write_sparse_run(scratch)


def write_sparse_run(scratch):
    with interrupted_after_round(2):
        shardfit.train("table.yaml", SPARSE)
    shutil.rmtree("store/sparse/hashes", ignore_errors=True)
    model = shardfit.train("table.yaml", [*SPARSE, f"store={scratch}"]).model
    Path("expected-sparse.json").write_text(json.dumps(probabilities(model, "table.csv").tolist()))


def finished(config, scratch):
    return shardfit.train(config, [*UNFINISHED, f"store={scratch}"]).model


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as scratch, chdir(folder):
        write_fixture(scratch)
        shutil.copytree(folder, STORED / f"v{FORMAT_VERSION}")
