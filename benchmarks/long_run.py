"""The flow's memory and the store's size over 200 rounds of a 50 MB model."""

import json
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from command import command_for, wait_for

EARLY = 20
ROUNDS = 200
CONFIG = {
    "name": "long",
    "tasks": {"main": {"type": "classification", "train": "train.csv", "target": "label"}},
    "model": {"hidden": [3550, 3550]},
    "training": {"max_epochs": 20, "patience": 20, "batch_size": 16, "optimizer": {"name": "sgd", "lr": 0.01}},
    "parallel": {"replicas": 2, "shards_per_epoch": 20},
    "compute": {"workers": 2, "device": "cpu"},
}


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        frame = pd.DataFrame(np.random.default_rng(0).normal(size=(350, 4))).add_prefix("x")
        frame.assign(label=frame.x0 > 0).to_csv(folder / "train.csv", index=False)
        memory = {}
        stored = []
        with subprocess.Popen(command_for(folder, CONFIG), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as flow:

            def has_reached_the_end() -> bool:
                blocks = list(folder.glob("runs/long/runs/*/blocks/*"))
                with suppress(FileNotFoundError):
                    stored.append(sum(path.stat().st_size for path in blocks))
                newest = max((int(path.name[:8]) for path in blocks), default=0)
                memory[newest] = psutil.Process(flow.pid).memory_info().rss
                return newest >= ROUNDS

            wait_for(has_reached_the_end, flow)
            size = Path(json.loads(flow.communicate()[0])["model"], "weights.safetensors").stat().st_size
    growth = max(memory[each] for each in memory if each >= EARLY) / memory[EARLY] - 1
    print(f"The model has {size / 1e6:.0f} MB.")
    print(f"The flow had {memory[EARLY] / 1e6:.0f} MB at round {EARLY}, and at most {growth:.1%} more until {ROUNDS}.")
    print(f"The run's blocks never took more than {max(stored) / size:.1f} times the model.")


if __name__ == "__main__":
    main()
