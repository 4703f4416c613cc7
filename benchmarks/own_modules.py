"""Dev loss of four modules of type torch, by sync mode and replicas. It is the ground for their default mode."""

import argparse
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from fashion import DATA_HELP, read_images
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import shardfit

EXAMPLES = Path(__file__).parents[1] / "configs" / "examples"
NETWORKS = {
    "table": lambda: nn.Sequential(nn.Linear(16, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 26)),
    "text": lambda: nn.Sequential(
        nn.EmbeddingBag(4096, 64, padding_idx=0), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 77)
    ),
    "images": lambda: nn.Sequential(
        *(
            nn.Conv2d(1, 16, 3, 2),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, 2),
            nn.BatchNorm2d(32),
            nn.ReLU(),
        ),
        *(nn.Flatten(), nn.Linear(1152, 10)),
    ),
}
SETTINGS = {
    f"{replicas} {sync}": {"replicas": replicas, "sync": sync}
    for replicas in (2, 4)
    for sync in ("allreduce", "average")
}


class Classifier(nn.Module):
    def __init__(self, network: str) -> None:
        super().__init__()
        self.layers = NETWORKS[network]()

    def dataset(self, files: list[Path], train: bool) -> TensorDataset:
        return TensorDataset(*map(torch.from_numpy, np.load(files[0]).values()))

    def step(self, batch: list[Tensor]) -> dict[str, Tensor]:
        return {"loss": functional.cross_entropy(self.layers(batch[0]), batch[1], reduction="none")}


def arrays_of(name: str, data: Path, fashion: Path) -> tuple[np.ndarray, np.ndarray]:
    if name == "images":
        images, labels = read_images(fashion, "train")
        return np.float32(images[:20_000] / 255), np.int64(labels[:20_000])
    if name == "table":
        frame = pd.read_csv(data / "tables" / "letter.csv.gz")
        return np.float32(frame.drop(columns="letter") / 4 - 2), pd.factorize(frame.letter)[0]
    frame = pd.read_csv(data / "banking77" / "train.csv")
    ids = [[1 + zlib.crc32(word.encode()) % 4095 for word in text.lower().split()] + [0] * 32 for text in frame.text]
    return np.array([each[:32] for each in ids]), pd.factorize(frame.category)[0]


def task_of(name: str, data: Path, fashion: Path, folder: Path) -> dict:
    if name == "gpt":
        text = (data / "shakespeare" / "input.txt").read_bytes()
        (folder / "train").write_bytes(text[:1_000_000])
        (folder / "dev").write_bytes(text[1_000_000:])
        return {"module": "gpt:Gpt", "train": folder / "train", "dev": folder / "dev"}
    inputs, labels = arrays_of(name, data, fashion)
    for split, rows in zip(
        ("dev", "train"), np.split(np.random.default_rng(0).permutation(len(labels)), [2000]), strict=True
    ):
        np.savez(folder / f"{split}.npz", inputs[rows], labels[rows])
    own = {"module": "own_modules:Classifier", "options": {"network": name}}
    return own | {"train": folder / "train.npz", "dev": folder / "dev.npz"}


def plain_gpt(task: dict) -> float:
    """DDP on two processes takes the same steps as this loop does on batches of 64."""
    sys.path.insert(0, str(EXAMPLES))
    from gpt import Gpt

    torch.manual_seed(0)
    model = Gpt()
    optimizer = torch.optim.Adam(model.parameters(), 0.002)
    for _ in range(3):
        for batch in DataLoader(model.dataset([task["train"]], True), 64, shuffle=True):
            optimizer.zero_grad()
            model.step(batch)["loss"].mean().backward()
            optimizer.step()
    with torch.no_grad():
        batches = model.dataset([task["dev"]], False).split(64)
        return float(torch.cat([model.eval().step(batch)["loss"] for batch in batches]).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder of data sets.")
    parser.add_argument("fashion", type=Path, help=DATA_HELP)
    parser.add_argument("--modules", nargs="+", default=["gpt", *NETWORKS])
    parser.add_argument("--settings", nargs="+", default=["plain", *SETTINGS])
    options = parser.parse_args()
    for name in options.modules:
        with tempfile.TemporaryDirectory() as folder:
            task = task_of(name, options.data, options.fashion, Path(folder))
            if name == "gpt" and "plain" in options.settings:
                print(f"gpt, a plain loop on batches of 64: {plain_gpt(task):.4f}", flush=True)
            for setting in filter(SETTINGS.__contains__, options.settings):
                config = {
                    "name": name,
                    "store": f"{folder}/store",
                    "tasks": {"main": {"type": "torch", **task}},
                    "model": {"import_path": EXAMPLES if name == "gpt" else Path(__file__).parent},
                    "training": {"max_epochs": 3, "monitor": "last", "optimizer": {"lr": 0.002}},
                    "parallel": SETTINGS[setting],
                    "compute": {"engine": "inline"},
                    "tracking": {"report": False},
                }
                print(f"{name}, {setting}: {shardfit.train(config).metrics['main']['dev']['loss']:.4f}", flush=True)


if __name__ == "__main__":
    main()
