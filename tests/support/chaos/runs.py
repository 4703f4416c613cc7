"""The kinds of run that the faults are fired at, with their data and configs."""

import json
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from chaos.faults import FAULTS_OF_A_SPARSE_TABLE, FAULTS_OF_A_STREAM
from chaos.rig import BUCKET

_LIMITS = {"silence_seconds": 4, "deadline_seconds": 12}
_REPLICAS = 3
_ROWS = 500
_IDS = 40
_STREAMED_FILES = 50
_WINDOW = 2
# The least that a replica needs, so each epoch fetches the files again.
_CACHED_FILES_PER_REPLICA = 3 * _WINDOW


def table(folder, draws, trap):
    """Write a table into the folder, and return its part of the config. Dropout and a schedule are on."""
    frame = pd.DataFrame(draws.normal(size=(_ROWS, 4)).round(3), columns=list("abcd"))
    frame["label"] = np.where(frame.a + frame.b * frame.c > 0, "up", "down")
    frame.to_csv(folder / "rows.csv", index=False)
    return {
        "tasks": {"main": {"type": "classification", "target": "label"}},
        "model": trap.model,
        "training": {"optimizer": {"lr": 0.01}, "schedule": {"name": "cosine"}},
    }


def sparse_module(folder, draws, trap):
    """Write one file of ids, and return the config of a module with a sparse table."""
    np.save(folder / "ids.npy", draws.integers(_IDS, size=(_ROWS, 2)))
    return _module(trap)


def streamed_module(folder, draws, trap):
    """Write many files of ids, and return the config of a module that streams them through a small cache."""
    for number in range(_STREAMED_FILES):
        np.save(folder / f"{number:02}.npy", draws.integers(_IDS, size=(_ROWS // _STREAMED_FILES, 2)))
    cache_bytes = _REPLICAS * _CACHED_FILES_PER_REPLICA * (folder / "00.npy").stat().st_size
    return _module(trap, stream_files=_WINDOW) | {"compute": {"cache_gb": cache_bytes / 1e9}}


def _module(trap, **task):
    return {
        "tasks": {"main": {"type": "torch", "module": "trapped_net:TrappedTable", **task}},
        "model": {"import_path": str(trap.folder)},
    }


@dataclass(frozen=True)
class RunKind:
    """A sync mode and a task. Its `own_faults` fit no other kind, and must all fire in each of its runs."""

    parallel: dict
    write_task: Callable = table
    own_faults: tuple = ()

    def write_config(self, rig, number, seed):
        """Put a run's data on S3, and write its config. Return the config's name, and a glob of the local data."""
        folder = rig.folder / f"data-{number}"
        folder.mkdir()
        job = self.write_task(folder, np.random.default_rng([seed, number]), rig.trap)
        for file in folder.iterdir():
            rig.s3.put_file(str(file), f"{BUCKET}/data/{number}/{file.name}")
        job["tasks"]["main"]["train"] = f"s3://{BUCKET}/data/{number}/*"
        job |= {
            "name": f"run-{number}",
            "store": f"s3://{BUCKET}/store",
            "seed": seed + number,
            "training": {"max_epochs": 12, "batch_size": 16, **job.get("training", {})},
            "parallel": {"replicas": _REPLICAS, "shards_per_epoch": 12, **self.parallel},
            "compute": {"address": rig.address, "device": "cpu", **_LIMITS, **job.get("compute", {})},
            "tracking": {"report": False},
        }
        (rig.folder / f"{number}.yaml").write_text(json.dumps(job))
        return f"{number}.yaml", f"{folder.name}/*"


RUN_KINDS = {
    "diloco": RunKind({"sync": "diloco", "partitions": 2}),
    "allreduce": RunKind({"sync": "allreduce"}),
    "int8": RunKind({"sync": "average", "compression": "int8", "error_feedback": True}),
    "elastic": RunKind({"sync": "elastic"}),
    "topk": RunKind({"sync": "average", "compression": "topk"}),
    "sparse": RunKind({"sync": "allreduce"}, sparse_module, FAULTS_OF_A_SPARSE_TABLE),
    "streamed": RunKind({"sync": "allreduce"}, streamed_module, FAULTS_OF_A_STREAM),
}
