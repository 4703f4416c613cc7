"""A factory whose module can be caught in mid-step, through files in the folder that holds this one.

None of this changes a weight. The module holds a lock, so it can be neither pickled nor hashed.
"""

import os
import threading
import time
from contextlib import suppress
from pathlib import Path

from torch import nn

FOLDER = Path(__file__).parent


class Trapped(nn.Sequential):
    def __init__(self, inputs, outputs):
        super().__init__(nn.Linear(inputs, 32), nn.ReLU(), nn.Dropout(0.3), nn.Linear(32, outputs))
        self.lock = threading.Lock()

    def forward(self, inputs):
        if self.training:
            with (FOLDER / "steps").open("a") as steps:
                steps.write(".")
            with suppress(FileNotFoundError):
                # One worker takes the bait, and stays until it is let go.
                caught = (FOLDER / "bait").rename(FOLDER / f"caught-{os.getpid()}")
                while caught.exists():
                    time.sleep(0.01)
            with suppress(FileNotFoundError, ValueError):
                time.sleep(float((FOLDER / "pause").read_text()))
        return super().forward(inputs)


def build(inputs, outputs):
    return Trapped(inputs, outputs)
