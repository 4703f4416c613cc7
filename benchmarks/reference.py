"""Fashion-MNIST with a 784-512-512-10 MLP: shardfit on two workers against DDP, in alternating runs."""

import argparse
import gzip
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
from command import train

CONFIG = {
    "name": "fashion",
    "tasks": {"item": {"type": "classification", "train": "train.parquet", "test": "test.parquet", "target": "label"}},
    "model": {"hidden": [512, 512], "dropout": 0, "numeric": "standard"},
    "training": {"max_epochs": 10, "patience": 5, "batch_size": 128, "optimizer": {"name": "adam", "lr": 0.001}},
    "parallel": {"replicas": 2},
    "compute": {"workers": 2, "device": "cpu"},
}


def write_parquet(data: Path, prefix: str, path: Path) -> None:
    def read(name: str, header_bytes: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((data / f"{prefix}-{name}-ubyte.gz").read_bytes()), np.uint8)[
            header_bytes:
        ]

    pixels = pd.DataFrame(read("images-idx3", 16).reshape(-1, 784)).add_prefix("pixel")
    pixels.assign(label=read("labels-idx1", 8)).to_parquet(path)


def run_shardfit(folder: Path, seed: int) -> tuple[float, float]:
    result = train(folder, CONFIG, f"seed={seed}")
    return result["rows_per_second"], result["metrics"]["item"]["test"]["accuracy"]


def run_ddp(folder: Path, seed: int) -> tuple[float, float]:
    command = [sys.executable, str(Path(__file__).with_name("ddp_peer.py")), str(folder), str(seed)]
    result = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return result["rows_per_second"], result["accuracy"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with Fashion-MNIST's four idx .gz files")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    runners = {"shardfit": run_shardfit, "DDP": run_ddp}
    rates: dict[str, list[float]] = {name: [] for name in runners}
    print("| trainer | seed | rows/s | test accuracy |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        write_parquet(arguments.data, "train", Path(scratch, "train.parquet"))
        write_parquet(arguments.data, "t10k", Path(scratch, "test.parquet"))
        for seed in range(arguments.seeds):
            for name, run in runners.items():
                rate, accuracy = run(Path(scratch), seed)
                rates[name].append(rate)
                print(f"| {name} | {seed} | {rate:,.0f} | {accuracy:.4f} |", flush=True)
    print(f"\nRatio of the medians: {median(rates['shardfit']) / median(rates['DDP']):.2f} (goal: 1.5)")


if __name__ == "__main__":
    main()
