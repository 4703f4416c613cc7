"""A small convolutional network on files of Fashion-MNIST's pictures, as a module of type torch."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional


class Pictures(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Linear(1600, 10)),
        )

    def dataset(self, files: list[Path], train: bool) -> list[Tensor]:
        """An item is a label, and then the pixels."""
        return [row for file in files for row in torch.from_numpy(np.load(file))]

    def step(self, batch: Tensor) -> dict[str, Tensor]:
        logits = self.layers(batch[:, 1:].view(-1, 1, 28, 28) / 255)
        labels = batch[:, 0].long()
        return {"loss": functional.cross_entropy(logits, labels), "accuracy": logits.argmax(1) == labels}
