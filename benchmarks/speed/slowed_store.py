"""Fitting the cost model on a quick store, checking it on slowed ones, and applying it to large clusters."""

import os
import shutil
from datetime import datetime
from pathlib import Path
from statistics import median

import pandas as pd
from command import entries_in, setting_to_join
from distributed import Client
from fashion import CONFIG

import shardfit
from shardfit.tasks.dask.cluster import local_cluster
from speed.cost_model import Costs, Link, Shape
from speed.options import Options
from speed.page import table
from speed.slowed_filesystem import slow_down

_WORKERS = 2
_ROUNDS = 6
_STEPS = 10
# A layer's width, replicas and partitions.
_FITTED = [(64, 2, 1), (64, 8, 1), (64, 4, 6), (512, 2, 1), (512, 8, 2), (1400, 2, 2)]
_CHECKED = [
    ((512, 2, 1), Link(0.1)),
    ((512, 4, 2), Link(each=12.5e6)),
    ((256, 8, 4), Link(0.05, each=25e6)),
    ((1024, 2, 4), Link(0.02, each=125e6)),
]
_CLOUD = Link(0.03, each=125e6, together=12.5e9)
_ESTIMATED = {"0.7 million": 2.7e6, "100 million": 4e8}
_OVERHEAD_SHARE = 0.1


def costs(options: Options) -> list[str]:
    pd.read_parquet(options.fashion / "train.parquet").head(2000).to_parquet(options.fashion / "few.parquet")
    os.environ["PREFECT_LOGGING_LEVEL"] = "ERROR"
    config = shardfit.load_config(CONFIG, [f"tasks.item.train={options.fashion}/few.parquet", "tasks.item.test=null"])
    store = options.fashion / "slowed"
    with local_cluster(config) as cluster, Client(cluster) as client:

        def measure(sizes: tuple[int, int, int], link: Link) -> tuple[Shape, float]:
            slow_down(link)
            client.run(slow_down, link)
            compute = [setting_to_join(cluster, options.fashion), f"compute.cache_dir={options.fashion}/cache"]
            shutil.rmtree(store / config.name / "runs", ignore_errors=True)
            shape, seconds = _overhead(shardfit.load_config(config, [*compute, f"store=slowed://{store}"]), *sizes)
            print(f"{shape}, {link}: {seconds:.2f} s", flush=True)
            return shape, seconds

        cases = [*((sizes, Link()) for sizes in _FITTED), *_CHECKED]
        passes = [[measure(*case) for case in cases] for _ in range(options.repeats)]
    found = [(runs[0][0], median(seconds for _, seconds in runs)) for runs in zip(*passes, strict=True)]
    fit = Costs.fitted(*zip(*found[: len(_FITTED)], strict=True))
    checks = [(link, *each) for (_, link), each in zip(_CHECKED, found[len(_FITTED) :], strict=True)]
    errors = [fit.overhead(shape, link) / seconds - 1 for link, shape, seconds in checks]
    checked = [
        (
            *(f"{shape.weight_bytes / 1e6:.1f}", shape.replicas, shape.partitions),
            *(f"{link.latency * 1000:.0f}", f"{link.each * 8 / 1e6:,.0f}".replace("inf", "no limit")),
            *(f"{seconds:.2f}", f"{fit.overhead(shape, link):.2f}", f"{error:+.0%}"),
        )
        for (link, shape, seconds), error in zip(checks, errors, strict=True)
    ]
    heads = ["weights, MB", "replicas", "partitions", "latency, ms", "Mbit/s", "overhead, s", "predicted", "error"]
    return [
        f"The fit is {fit.task * 1e3:.0f} ms for a task, {fit.request * 1e3:.1f} ms for a request, and "
        f"{fit.byte * 1e9:.1f} ms for a megabyte.",
        table(heads, checked),
        _estimates(fit),
    ]


def _overhead(config: shardfit.Config, width: int, replicas: int, partitions: int) -> tuple[Shape, float]:
    parallel = {
        "replicas": replicas,
        "partitions": partitions,
        "shards_per_epoch": replicas * _ROUNDS,
        "sync": "average",
    }
    training = {"max_epochs": 1, "batch_size": 32, "epoch_size": _ROUNDS * _STEPS}
    own = [f"parallel={parallel}", f"training={training}", f"model.hidden={[width, width]}", "tracking.report=false"]
    shardfit.train(config, own)
    store = Path(config.store.removeprefix("slowed://"))
    rounds = entries_in(store, "round")
    (start,) = entries_in(store, "start")
    # A round's own clock stops before its commit and its pruning.
    ends = [datetime.fromisoformat(each["at"]).timestamp() for each in rounds]
    seconds = median(ends[n] - ends[n - 1] - rounds[n]["stepping_seconds"] for n in range(2, _ROUNDS))
    shape = Shape(4 * start["size"], replicas, partitions, _WORKERS)
    return shape, seconds


def _estimates(fit: Costs) -> str:
    rows = []
    for name, size in _ESTIMATED.items():
        for workers in (8, 64, 512):
            shapes = (Shape(size, workers, 2**power, workers) for power in range(workers.bit_length()))
            best = min(shapes, key=lambda shape: fit.overhead(shape, _CLOUD))
            seconds = fit.overhead(best, _CLOUD)
            shortest = max(seconds / _OVERHEAD_SHARE, best.commit_trips * _CLOUD.latency)
            rows.append((name, workers, best.partitions, f"{seconds:,.1f}", f"{shortest:,.0f}"))
    heads = ["parameters", "workers and replicas", "best partitions", "estimated overhead, s", "shortest round, s"]
    return table(heads, rows)
