"""Ten times the rows, a large model, and many replicas."""

import json
import multiprocessing
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import torch
from command import command_for, entries_in

from shardfit import TaskManager
from shardfit.learning.sync.gradients import Gradient
from shardfit.learning.sync.outer_step import OuterStep
from shardfit.storage.fs.blocks import write_block
from shardfit.tasks.jobs.reduce import ReduceJob, reduce_partition
from speed.options import Options
from speed.outside import Watched, memory_of, watch
from speed.page import table
from speed.peers_side_by_side import run_reference
from speed.tables import WRITERS

_STAGES = ("prepare", "train", "predict")
_LARGE = [10_000, 10_000]
_PARTITIONS = 8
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


def large_model(options: Options) -> list[str]:
    task = {"type": "classification", "train": "few.csv", "target": "label"}
    training = {"max_epochs": 1, "batch_size": 32, "optimizer": {"name": "sgd", "lr": 0.001, "momentum": 0}}
    config = {"name": "large", "tasks": {"label": task}, "training": training, "compute": {"device": "cpu"}}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        frame = pd.DataFrame(np.random.default_rng(0).normal(size=(70, 4))).add_prefix("x")
        frame.assign(label=frame.x0 > 0).to_csv(folder / "few.csv", index=False)
        tiny, large = (
            watch(command_for(folder, config, f"model.hidden={hidden}", f"parallel.partitions={_PARTITIONS}"))
            for hidden in ([16], _LARGE)
        )
        size = max(start["size"] for start in entries_in(folder / "runs", "start"))
        cases = [(_PARTITIONS, 2), (_PARTITIONS, 8), (4 * _PARTITIONS, 8)]
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh:
            added = {
                case: fresh.apply(_memory_of_reducing, [_reduce_job(folder / "large.yaml", size, *case)])
                for case in cases
            }
    flows = [next(iter(watched.peaks.values())) / 1e6 for watched in (tiny, large)]
    figures = [(*case, f"{4 * size / case[0] / 1e6:.0f}", f"{added[case] / 1e6:.0f}") for case in cases]
    return [
        f"The model has {size:,} parameters, or {4 * size / 1e6:.0f} MB. The flow's process peaks at {flows[1]:.0f} MB "
        f"with it, and at {flows[0]:.0f} MB with a tiny one.",
        table(["partitions", "replicas", "a partition, MB", "a reduce task adds, MB"], figures),
    ]


def _reduce_job(config: Path, size: int, partitions: int, replicas: int) -> ReduceJob:
    parallel = f"parallel={{partitions: {partitions}, replicas: {replicas}, sync: average}}"
    setup = replace(TaskManager(config, [parallel])._setup, size=size)
    parameter = setup.parameter(())
    values = torch.randn(len(part := parameter.partition_range(0)))
    weights = parameter.send_weight_partition(0, values, 0)
    packed = Gradient.plain(values, 1).pack(part, "none")
    gradients = tuple(
        write_block(setup.blocks, parameter.gradient_block_id(each, 0), packed) for each in range(replicas)
    )
    return ReduceJob(setup, setup.plan(1).rounds()[0], 0, weights, None, gradients, OuterStep(setup.config.parallel))


def _memory_of_reducing(job: ReduceJob) -> int:
    before = memory_of(os.getpid())["VmRSS"]
    reduce_partition(job, torch.device("cpu"))
    return memory_of(os.getpid())["VmHWM"] - before


def replicas(options: Options) -> list[str]:
    overheads = {}
    for count in _REPLICAS:
        parallel = f"parallel={{replicas: {count}, shards_per_epoch: {count}}}"
        run_reference(options, 0, parallel, "training.max_epochs=4", is_prepared=bool(overheads))
        rounds = entries_in(options.fashion / "runs", "round")[1:]
        overheads[count] = median(each["seconds"] - each["stepping_seconds"] for each in rounds)
    figures = [(count, f"{seconds:.2f}", f"{1000 * seconds / count:.0f}") for count, seconds in overheads.items()]
    return [table(["replicas", "round overhead, s", "per replica, ms"], figures)]
