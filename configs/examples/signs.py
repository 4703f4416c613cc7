"""A CNN for image files, which lie in a folder for each class."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import Dataset


class Photos(Dataset):
    """Images of 16 by 16 pixels, each with the number of its class. In training they are augmented."""

    def __init__(self, files: list[Path], classes: list[str], train: bool) -> None:
        self.files = files
        self.classes = classes
        self.train = train

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, row: int) -> tuple[Tensor, int]:
        with Image.open(self.files[row]) as file:
            pixels = np.array(file.convert("RGB").resize((16, 16)))
        image = torch.from_numpy(pixels).permute(2, 0, 1) / 255
        if self.train:
            shifts = torch.randint(-1, 2, (2,)).tolist()
            brightness = 0.8 + 0.4 * torch.rand(())
            image = image.roll(shifts, dims=(1, 2)) * brightness
        # A photo to predict may lie in any folder.
        folder = self.files[row].parent.name
        label = self.classes.index(folder) if folder in self.classes else -1
        return image, label


class Signs(nn.Module):
    def __init__(self, classes: list[str], width: int = 32) -> None:
        super().__init__()
        self.classes = classes
        self.layers = nn.Sequential(
            nn.Conv2d(3, width, 3, stride=2),
            nn.ReLU(),
            nn.Conv2d(width, width, 3, stride=2),
            nn.ReLU(),
            nn.Flatten(),
            # The two convolutions leave 3 by 3 pixels.
            nn.Linear(3 * 3 * width, len(classes)),
        )

    def dataset(self, files: list[Path], train: bool) -> Photos:
        return Photos(files, self.classes, train)

    def step(self, batch: list[Tensor]) -> dict[str, Tensor]:
        """Return the loss and the accuracy for each image."""
        images, labels = batch
        logits = self.layers(images)
        loss = functional.cross_entropy(logits, labels, reduction="none")
        return {"loss": loss, "accuracy": logits.argmax(dim=1) == labels}

    def predict(self, batch: list[Tensor]) -> dict[str, Tensor]:
        images, _ = batch
        probability, best = self.layers(images).softmax(dim=1).max(dim=1)
        return {"class": best, "probability": probability}
