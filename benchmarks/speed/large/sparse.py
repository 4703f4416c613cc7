"""Two sparse tables, on made-up ratings whose ids are drawn evenly."""

import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from command import entries_in
from peers.recommender import BATCH_SIZE, NARROW, WIDTH

from speed.options import Options
from speed.outcomes import Field, run_peer, run_shardfit
from speed.page import table

_RATINGS = 1_000_000
_DEV_RATINGS = 1_000
_ROWS = 1_000_000
_EPOCHS = 2
_ONE_ROUND = "parallel.shards_per_epoch=2"
# For the time of a step, which is taken from the second of two rounds, once the optimizer has its state.
_FEW_ROWS = 10_000
_MANY_ROWS = 10_000_000
_TIMED_RATINGS = 256_000


def sparse(options: Options) -> list[str]:
    rows = options.scaled(_ROWS)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        config = _job(folder, "train.npy", rows, WIDTH, options.scaled(_RATINGS))

        def peer(mode: str) -> object:
            return lambda seed: run_peer(folder / "train.npy", seed=seed, epochs=_EPOCHS, mode=mode)

        # The store is measured after the last of these, which has the default settings.
        ours = {
            "shardfit, one checkpoint an epoch": lambda seed: run_shardfit(folder, config, _ONE_ROUND, metric="loss"),
            "shardfit": lambda seed: run_shardfit(folder, config, metric="loss"),
        }
        field = Field({"upper bound": peer("ceiling"), **ours, "DDP": peer("forked DDP")}, 1)
        stored = sum(path.stat().st_size for path in (folder / "runs").rglob("*") if path.is_file())
    lines = [
        (name, f"{run.rate:,.0f}", f"{field.ratio('rate', name, 'DDP'):.2f}", f"{run.seconds:.0f}")
        for name, (run,) in field.runs.items()
    ]
    table_bytes = 2 * rows * WIDTH * np.float32().nbytes
    return [
        table(["run", "rows/s", "against DDP", "whole command, s"], lines),
        f"After {_EPOCHS} epochs the store has {stored / table_bytes:.1f} times the tables' size.",
    ]


def sparse_step(options: Options) -> list[str]:
    """The tables are narrow, so that two workers' copies of ten million rows fit in a small machine's memory."""
    sizes = (_FEW_ROWS, options.scaled(_MANY_ROWS))
    seconds: dict[str, list[float]] = {"shardfit": [], "upper bound": []}
    for rows in sizes:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            config = _job(folder, "train.narrow", rows, NARROW, options.scaled(_TIMED_RATINGS))
            run_shardfit(folder, config, metric="loss")
            rounds = entries_in(folder / "runs", "round")[1:]
            seconds["shardfit"].append(median(each["stepping_seconds"] / each["examples"]["rating"] for each in rounds))
            bound = run_peer(folder / "train.narrow", epochs=_EPOCHS, mode="ceiling")
            seconds["upper bound"].append(1 / bound.epochs[-1].stepping)
    lines = [
        (name, *(f"{each * 2 * BATCH_SIZE * 1000:.2f}" for each in (few, many)), f"{many / few:.2f}")
        for name, (few, many) in seconds.items()
    ]
    return [table(["run", *(f"ms at {rows:,} rows" for rows in sizes), "ratio"], lines)]


def _job(folder: Path, name: str, rows: int, width: int, ratings: int) -> dict[str, Any]:
    draws = np.random.default_rng(0)
    for file, count in {name: ratings, "dev.npy": _DEV_RATINGS}.items():
        with (folder / file).open("wb") as content:
            np.save(content, draws.integers(0, [rows, rows, 2], (count, 3)))
    task = {"type": "torch", "module": "peers.recommender:Recommender", "options": {"rows": rows, "width": width}}
    return {
        "name": "sparse",
        "tasks": {"rating": task | {"train": name, "dev": "dev.npy"}},
        "model": {"import_path": str(Path(__file__).parents[2])},
        "training": {"max_epochs": _EPOCHS, "batch_size": BATCH_SIZE, "monitor": "last"},
        "compute": {"workers": 2, "device": "cpu"},
        "tracking": {"report": False},
    }
