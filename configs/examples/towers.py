"""A two-tower recommender with sparse embeddings. The other films of a batch are each viewer's negatives."""

from pathlib import Path

import pandas as pd
import torch
from torch import Tensor, nn, optim
from torch.nn import functional


class TwoTowers(nn.Module):
    def __init__(self, viewers: int, films: int, width: int = 16) -> None:
        super().__init__()
        self.viewers, self.films = (nn.Embedding(count, width, sparse=True) for count in (viewers, films))
        self.viewer_tower, self.film_tower = nn.Linear(width, width), nn.Linear(width, width)
        for table in (self.viewers, self.films):
            nn.init.normal_(table.weight, std=0.05)

    def dataset(self, files: list[Path], train: bool) -> Tensor:
        return torch.tensor(pd.concat(map(pd.read_csv, files))[["viewer", "film"]].to_numpy())

    def step(self, batch: Tensor) -> dict[str, Tensor]:
        scores = self.viewer_tower(self.viewers(batch[:, 0])) @ self.film_tower(self.films(batch[:, 1])).T
        own = torch.arange(len(batch), device=batch.device)
        loss = functional.cross_entropy(scores, own, reduction="none")
        return {"loss": loss, "recall_at_5": (scores > scores.diagonal()[:, None]).sum(dim=1) < 5}

    def optimizer(self) -> list[optim.Optimizer]:
        towers = [*self.viewer_tower.parameters(), *self.film_tower.parameters()]
        return [optim.SparseAdam([self.viewers.weight, self.films.weight], 0.03), optim.AdamW(towers, 0.01)]

    def predict(self, batch: Tensor) -> dict[str, Tensor]:
        scores = self.viewer_tower(self.viewers(batch[:, 0])) @ self.film_tower(self.films.weight).T
        return {"viewer": batch[:, 0], "best_films": scores.topk(3).indices}
