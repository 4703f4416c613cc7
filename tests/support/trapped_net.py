"""Modules that can be caught in mid-step, through files in the folder that holds this one.

None of this changes a weight. The factory's module holds a lock, so it can be neither pickled nor hashed.
"""

import os
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import nn

FOLDER = Path(__file__).parent


def pass_the_trap():
    """Count a step, take any bait, and pause for as long as the trap says."""
    with (FOLDER / "steps").open("a") as steps:
        steps.write(".")
    with suppress(FileNotFoundError):
        # One worker takes the bait, and stays until it is let go.
        caught = (FOLDER / "bait").rename(FOLDER / f"caught-{os.getpid()}")
        while caught.exists():
            time.sleep(0.01)
    # A module of type torch may read only its own data, and files whose names start with a dot.
    with suppress(FileNotFoundError, ValueError):
        time.sleep(float((FOLDER / ".pause").read_text()))


class Trapped(nn.Sequential):
    def __init__(self, inputs, outputs):
        super().__init__(nn.Linear(inputs, 32), nn.ReLU(), nn.Dropout(0.3), nn.Linear(32, outputs))
        self.lock = threading.Lock()

    def forward(self, inputs):
        if self.training:
            pass_the_trap()
        return super().forward(inputs)


def build(inputs, outputs):
    return Trapped(inputs, outputs)


class TrappedTable(nn.Module):
    """A module of type torch, most of whose weights are a sparse table. An item is two ids."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5000, 4, sparse=True)
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 2))

    def dataset(self, files, train):
        return torch.cat([torch.from_numpy(np.load(file)) for file in files])

    def step(self, batch):
        if self.training:
            pass_the_trap()
        logits = self.layers(self.table(batch).flatten(1))
        return {"loss": nn.functional.cross_entropy(logits, batch[:, 0] % 2, reduction="none")}

    def optimizer(self):
        return [torch.optim.SparseAdam([self.table.weight], 0.05), torch.optim.Adam(self.layers.parameters(), 0.01)]
