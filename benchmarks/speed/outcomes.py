"""A run of shardfit or of a peer, in the same terms."""

import json
import math
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from statistics import median
from typing import Any

import s3fs
from command import command_for, entries_in
from peers.trial import Epoch, Trial

from shardfit.tasks.dask.worker_template import ALLOCATOR_SETTINGS
from speed.outside import Watched, watch
from speed.services import s3_environment, s3_server


@dataclass(frozen=True)
class Outcome:
    watched: Watched
    first_step_at: float
    epochs: list[Epoch]

    @property
    def rate(self) -> float:
        return median(epoch.rows_per_second for epoch in self.epochs)

    @property
    def accuracy(self) -> float:
        """Of the last epoch, since the best would be chosen on the rows that score it."""
        return self.epochs[-1].accuracy

    @property
    def seconds(self) -> float:
        return self.watched.seconds

    @property
    def first_step(self) -> float:
        return self.first_step_at - self.watched.began

    @property
    def gigabytes(self) -> float:
        return self.watched.memory / 1e9

    @property
    def megabytes_per_epoch(self) -> float:
        """On loopback, after the first epoch."""
        return self.watched.bytes_between(self.epochs[0].at, self.epochs[-1].at) / (len(self.epochs) - 1) / 1e6

    def seconds_to(self, accuracy: float) -> float:
        return next((each.at - self.watched.began for each in self.epochs if each.accuracy >= accuracy), math.inf)


def run_shardfit(
    folder: Path,
    config: dict[str, Any],
    *settings: str,
    is_prepared: bool = False,
    environment: Mapping[str, str] | None = None,
    metric: str = "accuracy",
) -> Outcome:
    """From an empty store, or with nothing in it but the prepared data of the last run."""
    store = folder / "runs"
    shutil.rmtree(store / config["name"] / "runs" if is_prepared else store, ignore_errors=True)
    watched = watch(command_for(folder, config, *settings), environment)
    return outcome_of(watched, entries_in(store, "round"), entries_in(store, "epoch"), metric)


def run_on_s3(folder: Path, config: dict[str, Any], *settings: str, metric: str = "accuracy") -> Outcome:
    with s3_server() as port, tempfile.TemporaryDirectory() as cache:
        command = command_for(folder, config, *settings, "store=s3://bench/runs", f"compute.cache_dir={cache}")
        watched = watch(command, environment := s3_environment(port))
        bucket = s3fs.S3FileSystem(key="bench", secret="bench", endpoint_url=environment["AWS_ENDPOINT_URL"])
        log = [json.loads(bucket.cat_file(path)) for path in bucket.glob("bench/runs/*/runs/*/log/*.json")]
    rounds, ends = ([each for each in log if each["kind"] == kind] for kind in ("round", "epoch"))
    return outcome_of(watched, rounds, ends, metric)


def outcome_of(watched: Watched, rounds: list[dict[str, Any]], ends: list[dict[str, Any]], metric: str) -> Outcome:
    epochs = [
        Epoch(datetime.fromisoformat(end["at"]).timestamp(), end["rows_per_second"], scores[metric])
        for end in ends
        for scores in end["dev"].values()
    ]
    return Outcome(watched, min(stint["began"] for stint in rounds[0]["stints"]), epochs)


def run_peer(data: Path, program: str = "by_torch", **settings: Any) -> Outcome:
    with tempfile.TemporaryDirectory() as results:
        trial = Trial(str(data), results, **settings)
        return Outcome(watch(trial.command(program), ALLOCATOR_SETTINGS), *trial.reported())


class Field:
    """Contenders that ran in turn, once for each seed."""

    def __init__(self, contenders: Mapping[str, Callable[[int], Outcome]], repeats: int) -> None:
        self.runs = defaultdict[str, list[Outcome]](list)
        for seed in range(repeats):
            for name, run in contenders.items():
                self.runs[name].append(last := run(seed))
                print(
                    f"{name}, seed {seed}: {last.rate:,.0f} rows/s, accuracy {last.accuracy:.4f}, "
                    f"first step at {last.first_step:.1f} s, {last.seconds:.1f} s in all",
                    flush=True,
                )

    def values(self, name: str, figure: str) -> list[float]:
        return [getattr(run, figure) for run in self.runs[name]]

    def ratio(self, figure: str, one: str, other: str) -> float:
        return median(self.values(one, figure)) / median(self.values(other, figure))
