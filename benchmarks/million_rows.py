"""Seconds to prepare and to predict a million rows. Run it with the Python of each checkout that is to be compared."""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd

from shardfit import load_config
from shardfit.learning.networks.network import Network
from shardfit.serving.trained_model import ModelAddress
from shardfit.storage.datasets.identity import describe_model
from shardfit.storage.datasets.prepared import locate_prepared
from shardfit.storage.datasets.task_files import find_task_files
from shardfit.storage.fs.store import Store
from shardfit.storage.models.model_folder import save_model
from shardfit.tasks.data.prepare import PrepareJob, prepare
from shardfit.tasks.jobs.runner import run_job

WRITERS: dict[str, Callable[[pd.DataFrame, Path], object]] = {
    "plain.csv": lambda frame, path: frame.to_csv(path, index=False),
    "commas.csv": lambda frame, path: frame.to_csv(path, index=False, sep=";", decimal=",", date_format="%d/%m/%Y"),
    "typed.parquet": lambda frame, path: frame.to_parquet(path),
}


def mixed_rows(rows: int) -> pd.DataFrame:
    random = np.random.default_rng(0)
    numbers = {f"number{i}": random.lognormal(2, size=rows).round(i % 5) for i in range(10)}
    words = {f"word{i}": np.char.add("w", random.integers(8**i + 1, size=rows).astype(str)) for i in range(4)}
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(1500, size=rows), "D")
    return pd.DataFrame(numbers | words | {"day": days, "label": random.integers(2, size=rows)})


@contextmanager
def timed(what: str) -> Iterator[None]:
    started, used = time.perf_counter(), time.process_time()
    yield
    print(f"{what}: {time.perf_counter() - started:.1f} s, {time.process_time() - used:.1f} s of CPU", flush=True)


def measure(path: Path) -> None:
    task = {"type": "classification", "train": path, "target": "label"}
    config = load_config({"name": "rows", "store": path.parent, "tasks": {"label": task}, "compute": {"device": "cpu"}})
    with timed(f"{path.name}, prepare"):
        files = find_task_files("label", config.tasks["label"])
        data = locate_prepared(config, files, describe_model(config))
        run_job(prepare, PrepareJob(config, files, data), config.compute)
    folder = Store(f"{path}.model")
    save_model(folder, Network({"label": data.index().task}, config.model), name="rows", run="", epoch=0)
    model = ModelAddress(folder).open(warn=lambda _: None)
    with timed(f"{path.name}, predict"):
        sum(map(len, model.predict_files(path)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--files", nargs="+", choices=WRITERS, default=list(WRITERS))
    options = parser.parse_args()
    frame = mixed_rows(options.rows)
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.files:
            WRITERS[name](frame, Path(scratch, name))
            measure(Path(scratch, name))


if __name__ == "__main__":
    main()
