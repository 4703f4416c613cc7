"""A two-tower recommender whose viewers and films grow. The other films of a batch are each viewer's negatives."""

from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn, optim
from torch.nn import functional

UNKNOWN = 0


def read(files: list[Path]) -> pd.DataFrame:
    return pd.concat(pd.read_csv(file, dtype=str) for file in files)


class TwoTowers(nn.Module):
    @staticmethod
    def prepare(files: list[Path], previous: dict[str, list[str]] | None) -> dict[str, list[str]]:
        """New ids go to the end, so that the old ones keep their rows of the tables."""
        views = read(files)
        known = previous or {"viewer": [], "film": []}
        return {column: ids + sorted(set(views[column]) - set(ids)) for column, ids in known.items()}

    def __init__(self, prepared: dict[str, list[str]], width: int = 16) -> None:
        super().__init__()
        self.film_ids = prepared["film"]
        self.numbers = {column: {each: row for row, each in enumerate(ids, 1)} for column, ids in prepared.items()}
        self.viewers = nn.Embedding(len(prepared["viewer"]) + 1, width, sparse=True)
        self.films = nn.Embedding(len(prepared["film"]) + 1, width, sparse=True)
        self.viewer_tower = nn.Linear(width, width)
        self.film_tower = nn.Linear(width, width)
        for table in (self.viewers, self.films):
            nn.init.normal_(table.weight, std=0.05)

    def item(self, row: dict[str, Any]) -> Tensor:
        viewer = self.numbers["viewer"].get(str(row["viewer"]), UNKNOWN)
        film = self.numbers["film"].get(str(row.get("film")), UNKNOWN)
        return torch.tensor([viewer, film])

    def dataset(self, files: list[Path], train: bool) -> list[Tensor]:
        return [self.item(row) for row in read(files).to_dict("records")]

    def step(self, batch: Tensor) -> dict[str, Tensor]:
        scores = self.viewer_tower(self.viewers(batch[:, 0])) @ self.film_tower(self.films(batch[:, 1])).T
        own = torch.arange(len(batch), device=batch.device)
        loss = functional.cross_entropy(scores, own, reduction="none")
        return {"loss": loss, "recall@5": (scores > scores.diagonal()[:, None]).sum(dim=1) < 5}

    def optimizer(self) -> list[optim.Optimizer]:
        towers = [*self.viewer_tower.parameters(), *self.film_tower.parameters()]
        return [optim.SparseAdam([self.viewers.weight, self.films.weight], 0.03), optim.AdamW(towers, 0.01)]

    def predict(self, batch: Tensor) -> dict[str, list[list[str]]]:
        scores = self.viewer_tower(self.viewers(batch[:, 0])) @ self.film_tower(self.films.weight[1:]).T
        return {"best_films": [[self.film_ids[each] for each in row] for row in scores.topk(3).indices.tolist()]}
