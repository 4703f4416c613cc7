"""A GPT in bf16 on one device, beside a plain loop with the same model, optimizer and batches.

Run it from benchmarks/ as `python -m speed.gpu`. The text is made up, so it needs no data and no network.
"""

import argparse
import runpy
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median

import numpy as np
import torch
from command import entries_in, train
from peers.workloads import EXAMPLES

from shardfit.learning.runtime.devices import cuda_kernels
from speed.page import table

_EPOCHS = 3
_RATE = 0.001
_DEV_BATCHES = 4


@dataclass(frozen=True)
class Size:
    layers: int
    width: int
    context: int


@dataclass(frozen=True)
class Workload:
    size: Size
    batch_size: int
    steps_per_epoch: int


_WORKLOADS = {
    # nanoGPT's settings for characters, which have 11 million parameters.
    "cuda": Workload(Size(layers=6, width=384, context=256), batch_size=64, steps_per_epoch=1500),
    # Only to show that the benchmark runs.
    "cpu": Workload(Size(layers=1, width=16, context=16), batch_size=8, steps_per_epoch=10),
}


def write_text(path: Path, workload: Workload, batches: int, seed: int) -> None:
    length = batches * workload.batch_size * workload.size.context + 1
    path.write_bytes(np.random.default_rng(seed).integers(ord("a"), ord("z"), length, dtype=np.uint8).tobytes())


def plain_loop(text: Path, workload: Workload, device: str) -> float:
    """Texts a second in the median epoch. All the data is on the device, and nothing is scored or saved."""
    gpt = runpy.run_path(str(EXAMPLES / "gpt.py"))["Gpt"](**asdict(workload.size)).to(device)
    texts = gpt.dataset([text], train=True).to(device)
    optimizer = torch.optim.AdamW(gpt.parameters(), _RATE, fused=True)
    rates = []
    for _ in range(_EPOCHS):
        started = time.perf_counter()
        for rows in torch.randperm(len(texts), device=device).split(workload.batch_size):
            with torch.autocast(device, torch.bfloat16):
                loss = gpt.step(texts[rows])["loss"].mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        # This waits for the device.
        loss.item()
        rates.append(len(texts) / (time.perf_counter() - started))
    return median(rates)


def with_shardfit(folder: Path, workload: Workload, device: str) -> tuple[float, float]:
    """Texts a second in the median epoch: with its checkpoints, and in its steps alone."""
    task = {
        "type": "torch",
        "module": "gpt:Gpt",
        "options": asdict(workload.size),
        "train": "train.txt",
        "dev": "dev.txt",
    }
    config = {
        "name": "gpt",
        "tasks": {"next": task},
        "model": {"import_path": str(EXAMPLES)},
        "training": {
            "max_epochs": _EPOCHS,
            "batch_size": workload.batch_size,
            "precision": "bf16",
            "optimizer": {"name": "adamw", "lr": _RATE},
        },
        "parallel": {"replicas": 1},
        "compute": {"device": device},
        "tracking": {"report": False},
    }
    train(folder, config)
    rounds = entries_in(folder / "runs", "round")
    whole = median(epoch["rows_per_second"] for epoch in entries_in(folder / "runs", "epoch"))
    stepping = median(each["examples"]["next"] / each["stepping_seconds"] for each in rounds)
    return whole, stepping


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=_WORKLOADS, default="cuda")
    device = parser.parse_args().device
    workload = _WORKLOADS[device]
    # As in a worker.
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_text(folder / "train.txt", workload, workload.steps_per_epoch, seed=0)
        write_text(folder / "dev.txt", workload, _DEV_BATCHES, seed=1)
        whole, stepping = with_shardfit(folder, workload, device)
        with cuda_kernels(deterministic=True):
            repeating = plain_loop(folder / "train.txt", workload, device)
        plain = plain_loop(folder / "train.txt", workload, device)
    rates = {
        "plain loop": plain,
        "plain loop, with kernels that repeat": repeating,
        "shardfit, steps alone": stepping,
        "shardfit, with checkpoints": whole,
    }
    rows = [(name, f"{rate:,.0f}", f"{rate / plain:.2f}") for name, rate in rates.items()]
    print(table(["run", "texts/s", "against the plain loop"], rows))
    print(f"\n{torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}, PyTorch {torch.__version__}")


if __name__ == "__main__":
    main()
