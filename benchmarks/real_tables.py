"""Test scores with default settings for text columns, several labels, rare classes and quantiles."""

import argparse
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from command import train

Splits = dict[str, pd.DataFrame]


def table(name: str, data: Path) -> Splits:
    """The first fifth of a fixed permutation is for testing."""
    frame = pd.read_csv(data / "tables" / f"{name}.csv.gz", dtype=str, keep_default_na=False)
    frame = frame.iloc[np.random.default_rng(0).permutation(len(frame))]
    return {"train": frame[len(frame) // 5 :], "test": frame[: len(frame) // 5]}


def rare_buyers(data: Path) -> Splits:
    """Shoppers, with one buyer in nine kept."""
    return {
        split: frame[(is_other := frame.Revenue.str.lower() == "false") | ((~is_other).cumsum() % 9 == 0)]
        for split, frame in table("shoppers", data).items()
    }


def goemotions(data: Path) -> Splits:
    options = {"sep": "\t", "names": ["comment", "emotions", "id"], "dtype": str, "keep_default_na": False}
    return {
        split: pd.read_csv(data / "goemotions" / f"{split}.tsv.gz", **options) for split in ("train", "dev", "test")
    }


@dataclass(frozen=True)
class Case:
    load: Callable[[Path], Splits]
    task: dict[str, Any]
    metrics: tuple[str, ...]


_REVIEWS = {"type": "classification", "target": "Recommended IND", "ignore": ["Rating", "Unnamed: 0"]}
_BUYERS = {"type": "classification", "target": "Revenue"}
_NUMBERS = {"diamonds": "price", "wine": "quality", "concrete": "strength", "insurance": "charges"}
CASES = {
    "reviews": Case(partial(table, "clothing_reviews"), _REVIEWS, ("auc",)),
    "goemotions": Case(goemotions, {"type": "multilabel", "target": "emotions"}, ("f1", "micro_f1")),
    "buyers-f1": Case(rare_buyers, _BUYERS | {"threshold": "f1"}, ("average_precision", "precision", "recall")),
    **{
        name: Case(
            partial(table, name),
            {"type": "regression", "target": target, "quantiles": [0.1, 0.9]},
            ("coverage", "rmse"),
        )
        for name, target in _NUMBERS.items()
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with tables/ and goemotions/")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rows", choices=["dev", "test"], default="test", help="dev, for choosing settings")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides, such as seed=1")
    arguments = parser.parse_args()
    print(f"| case | {arguments.rows} scores | best epoch | seconds |\n|---|---|---|---|")
    for name in arguments.cases:
        case = CASES[name]
        with tempfile.TemporaryDirectory() as scratch:
            splits = case.load(arguments.data)
            for split, frame in splits.items():
                frame.to_csv(Path(scratch, f"{split}.csv"), index=False)
            task = case.task | {split: f"{split}.csv" for split in splits}
            started = time.perf_counter()
            result = train(Path(scratch), {"name": name, "tasks": {name: task}}, *arguments.set)
        found = result["metrics"][name][arguments.rows]
        seconds = time.perf_counter() - started
        scores = ", ".join(f"{metric} {found[metric]:.4f}" for metric in case.metrics)
        print(f"| {name} | {scores} | {result['best_epoch']} of {result['epochs']} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
