"""Test accuracy, and the gradient bytes that reach the store, for each compression on the reference workload."""

import argparse
import os
from pathlib import Path
from statistics import fmean
from typing import Any

import fsspec
from fashion import CONFIG, DATA_HELP, workload
from fsspec.implementations.memory import MemoryFileSystem

import shardfit


class CountingStore(MemoryFileSystem):
    gradient_bytes = 0

    def pipe_file(self, path: str, value: bytes, **options: Any) -> None:
        CountingStore.gradient_bytes += len(value) if "-gradient-" in path else 0
        super().pipe_file(path, value, **options)


def measure(folder: Path, compression: str, seed: int) -> tuple[float, float]:
    """Gradient bytes per epoch, and test accuracy. The store is in this process, so the work runs inline."""
    files = [f"tasks.item.{split}={folder}/{split}.parquet" for split in ("train", "test")]
    settings = ["store=memory://runs", "compute={engine: inline, device: cpu}", f"parallel.compression={compression}"]
    CountingStore.gradient_bytes = 0
    result = shardfit.train(shardfit.load_config(CONFIG, [*files, *settings, f"seed={seed}"]))
    return CountingStore.gradient_bytes / result.epochs, result.metrics["item"]["test"]["accuracy"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help=DATA_HELP)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    sizes = {}
    os.environ["PREFECT_LOGGING_LEVEL"] = "WARNING"
    fsspec.register_implementation("memory", CountingStore, clobber=True)
    print(
        "| compression | gradient bytes an epoch | times fewer | test accuracy by seed | mean |\n|---|---|---|---|---|"
    )
    with workload(arguments.data) as folder:
        for name in ("none", "bf16", "int8", "topk"):
            counts, scores = zip(*(measure(folder, name, seed) for seed in range(arguments.seeds)), strict=True)
            sizes[name] = fmean(counts)
            each = ", ".join(map("{:.4f}".format, scores))
            size = f"{sizes[name]:,.0f} | {sizes['none'] / sizes[name]:.2f}"
            print(f"| {name} | {size} | {each} | {fmean(scores):.4f} |", flush=True)


if __name__ == "__main__":
    main()
