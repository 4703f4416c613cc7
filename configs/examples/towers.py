"""A two-tower recommender whose viewers and films grow. The other films of a batch are each viewer's negatives."""

from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn, optim
from torch.nn import functional

# Row 0 of each embedding table stands for every id that training has not seen.
UNKNOWN = 0


def read(files: list[Path]) -> pd.DataFrame:
    return pd.concat(pd.read_csv(file, dtype=str) for file in files)


class TwoTowers(nn.Module):
    @staticmethod
    def prepare(files: list[Path], previous: dict[str, list[str]] | None) -> dict[str, list[str]]:
        """List the ids. New ones go to the end, so that the old ones keep their rows of the tables."""
        views = read(files)
        known = previous or {"viewer": [], "film": []}
        return {column: ids + sorted(set(views[column]) - set(ids)) for column, ids in known.items()}

    def __init__(self, prepared: dict[str, list[str]], width: int = 16) -> None:
        super().__init__()
        self.film_ids = prepared["film"]
        self.viewer_rows = {viewer: row for row, viewer in enumerate(prepared["viewer"], start=1)}
        self.film_rows = {film: row for row, film in enumerate(prepared["film"], start=1)}
        self.viewers = nn.Embedding(len(prepared["viewer"]) + 1, width, sparse=True)
        self.films = nn.Embedding(len(prepared["film"]) + 1, width, sparse=True)
        self.viewer_tower = nn.Linear(width, width)
        self.film_tower = nn.Linear(width, width)
        for table in (self.viewers, self.films):
            nn.init.normal_(table.weight, std=0.05)

    def item(self, row: dict[str, Any]) -> Tensor:
        """Look up the table rows of a viewer and a film. A row to predict has no film."""
        viewer = self.viewer_rows.get(str(row["viewer"]), UNKNOWN)
        film = self.film_rows.get(str(row.get("film")), UNKNOWN)
        return torch.tensor([viewer, film])

    def dataset(self, files: list[Path], train: bool) -> list[Tensor]:
        return [self.item(row) for row in read(files).to_dict("records")]

    def step(self, batch: Tensor) -> dict[str, Tensor]:
        """Score each viewer against each film of the batch. The film that they watched is on the diagonal."""
        viewers = self.viewer_tower(self.viewers(batch[:, 0]))
        films = self.film_tower(self.films(batch[:, 1]))
        scores = viewers @ films.T
        watched = torch.arange(len(batch), device=batch.device)
        loss = functional.cross_entropy(scores, watched, reduction="none")
        films_ranked_higher = (scores > scores.diagonal()[:, None]).sum(dim=1)
        return {"loss": loss, "recall@5": films_ranked_higher < 5}

    def optimizer(self) -> list[optim.Optimizer]:
        """Use one optimizer for the sparse tables, and another for the towers."""
        towers = [*self.viewer_tower.parameters(), *self.film_tower.parameters()]
        tables = [self.viewers.weight, self.films.weight]
        return [optim.SparseAdam(tables, lr=0.03), optim.AdamW(towers, lr=0.01)]

    def predict(self, batch: Tensor) -> dict[str, list[list[str]]]:
        """Recommend three of all known films to each viewer."""
        viewers = self.viewer_tower(self.viewers(batch[:, 0]))
        films = self.film_tower(self.films.weight[1:])
        best = (viewers @ films.T).topk(3).indices.tolist()
        return {"best_films": [[self.film_ids[each] for each in row] for row in best]}
