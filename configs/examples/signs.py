"""A CNN for image files, which lie in a folder for each class."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import Dataset


class Photos(Dataset):
    def __init__(self, files: list[Path], classes: list[str], train: bool) -> None:
        self.files, self.classes, self.train = files, classes, train

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, row: int) -> tuple[Tensor, int]:
        with Image.open(self.files[row]) as file:
            image = torch.from_numpy(np.array(file.convert("RGB").resize((16, 16)))).permute(2, 0, 1) / 255
        if self.train:
            image = image.roll(torch.randint(-1, 2, (2,)).tolist(), (1, 2)) * (0.8 + 0.4 * torch.rand(()))
        # A photo to predict may lie anywhere.
        folder = self.files[row].parent.name
        return image, self.classes.index(folder) if folder in self.classes else -1


class Signs(nn.Module):
    def __init__(self, classes: list[str], width: int = 32) -> None:
        super().__init__()
        self.classes = classes
        self.layers = nn.Sequential(
            *(nn.Conv2d(3, width, 3, stride=2), nn.ReLU(), nn.Conv2d(width, width, 3, stride=2), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(9 * width, len(classes))),
        )

    def dataset(self, files: list[Path], train: bool) -> Photos:
        return Photos(files, self.classes, train)

    def step(self, batch: list[Tensor]) -> dict[str, Tensor]:
        logits, labels = self.layers(batch[0]), batch[1]
        loss = functional.cross_entropy(logits, labels, reduction="none")
        return {"loss": loss, "accuracy": logits.argmax(dim=1) == labels}

    def predict(self, batch: list[Tensor]) -> dict[str, Tensor]:
        probability, best = self.layers(batch[0]).softmax(dim=1).max(dim=1)
        return {"class": best, "probability": probability}
