"""Two sparse tables, on a million made-up ratings whose ids are drawn evenly."""

import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from command import entries_in
from peers.recommender import BATCH_SIZE, WIDTH

from speed.options import Options
from speed.outcomes import Field, run_peer, run_shardfit
from speed.page import table

_RATINGS = 1_000_000
_DEV_RATINGS = 1_000
_ROWS = 1_000_000
_FEW_ROWS = 10_000
_EPOCHS = 2


def sparse(options: Options) -> list[str]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        run_shardfit(folder, _job(folder, _FEW_ROWS), metric="loss")
        small_step = _step_seconds(folder)
        config = _job(folder, _ROWS)

        def peer(mode: str) -> object:
            return lambda seed: run_peer(folder / "train.npy", seed=seed, epochs=_EPOCHS, mode=mode)

        ours = {"shardfit": lambda seed: run_shardfit(folder, config, metric="loss")}
        field = Field({"upper bound": peer("ceiling"), **ours, "DDP": peer("DDP")}, 1)
        growth = _step_seconds(folder) / small_step
        stored = sum(path.stat().st_size for path in (folder / "runs").rglob("*") if path.is_file())
    rows = [
        (name, f"{run.rate:,.0f}", f"{field.ratio('rate', name, 'DDP'):.2f}") for name, (run,) in field.runs.items()
    ]
    table_bytes = 2 * _ROWS * WIDTH * np.float32().nbytes
    return [
        table(["run", "rows/s", "against DDP"], rows),
        f"A step takes {growth:.2f} times as long as with tables of {_FEW_ROWS:,} rows. After {_EPOCHS} epochs the "
        f"store has {stored / table_bytes:.1f} times the tables' size.",
    ]


def _job(folder: Path, rows: int) -> dict[str, Any]:
    draws = np.random.default_rng(0)
    for split, count in {"train": _RATINGS, "dev": _DEV_RATINGS}.items():
        np.save(folder / f"{split}.npy", draws.integers(0, [rows, rows, 2], (count, 3)))
    task = {"type": "torch", "module": "peers.recommender:Recommender", "options": {"rows": rows}}
    return {
        "name": "sparse",
        "tasks": {"rating": task | {"train": "train.npy", "dev": "dev.npy"}},
        "model": {"import_path": str(Path(__file__).parents[1])},
        "training": {"max_epochs": _EPOCHS, "batch_size": BATCH_SIZE, "monitor": "last"},
        "compute": {"workers": 2, "device": "cpu", "loaders": 0},
        "tracking": {"report": False},
    }


def _step_seconds(folder: Path) -> float:
    rounds = entries_in(folder / "runs", "round")
    return median(each["stepping_seconds"] / each["examples"]["rating"] for each in rounds)
