"""The reference workload: Fashion-MNIST with a 784-512-512-10 MLP."""

import gzip
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
from command import train

DATA_HELP = "a folder with Fashion-MNIST's four idx .gz files"
CONFIG = {
    "name": "fashion",
    "tasks": {"item": {"type": "classification", "train": "train.parquet", "test": "test.parquet", "target": "label"}},
    "model": {"hidden": [512, 512], "dropout": 0, "numeric": "standard"},
    "training": {"max_epochs": 10, "patience": 5, "batch_size": 128, "optimizer": {"name": "adam", "lr": 0.001}},
    "parallel": {"replicas": 2},
    "compute": {"workers": 2, "device": "cpu"},
}


def read_images(data: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    def read(name: str, header_bytes: int) -> np.ndarray:
        path = data / f"{'t10k' if split == 'test' else split}-{name}-ubyte.gz"
        return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)

    return read("images-idx3", 16).reshape(-1, 1, 28, 28), read("labels-idx1", 8)


@contextmanager
def workload(data: Path) -> Iterator[Path]:
    """A temporary folder with the files that CONFIG names."""
    with tempfile.TemporaryDirectory() as scratch:
        for split in ("train", "test"):
            images, labels = read_images(data, split)
            pixels = pd.DataFrame(images.reshape(-1, 784)).add_prefix("pixel")
            pixels.assign(label=labels).to_parquet(Path(scratch, f"{split}.parquet"))
        yield Path(scratch)


def run_shardfit(folder: Path, seed: int, *settings: str) -> tuple[float, float]:
    """Rows per second, and test accuracy."""
    result = train(folder, CONFIG, f"seed={seed}", *settings)
    return result["rows_per_second"], result["metrics"]["item"]["test"]["accuracy"]
