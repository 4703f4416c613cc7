"""Matrix factorisation with two sparse tables, as a module of type torch."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

BATCH_SIZE = 256
WIDTH = 32
NARROW = 8


class Recommender(nn.Module):
    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.users = nn.Embedding(rows, width, sparse=True)
        self.items = nn.Embedding(rows, width, sparse=True)

    def dataset(self, files: list[Path], train: bool) -> Tensor:
        return torch.from_numpy(np.load(files[0]))

    def step(self, batch: Tensor) -> dict[str, Tensor]:
        scores = (self.users(batch[:, 0]) * self.items(batch[:, 1])).mean(dim=1)
        return {"loss": (scores - batch[:, 2]) ** 2}

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.SparseAdam(list(self.parameters()), 0.01)
