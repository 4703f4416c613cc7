"""A GRU that forecasts the next hour's load from the last day's, with a scaling that is fitted to the data."""

from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn


def read(file: Path) -> Tensor:
    """Read a file's column of hourly loads."""
    return torch.tensor(pd.read_csv(file).load.to_numpy(), dtype=torch.float32)


class Demand(nn.Module):
    @staticmethod
    def prepare(files: list[Path], previous: dict[str, float] | None) -> dict[str, float]:
        """Fit the scaling to the training files. The result reaches `__init__` as `prepared`."""
        loads = torch.cat([read(file) for file in files])
        return {"mean": float(loads.mean()), "deviation": float(loads.std())}

    def __init__(self, prepared: dict[str, float], hours: int = 24, width: int = 16) -> None:
        super().__init__()
        self.mean = prepared["mean"]
        self.deviation = prepared["deviation"]
        self.hours = hours
        self.gru = nn.GRU(1, width, batch_first=True)
        self.head = nn.Linear(width, 1)

    def forward(self, history: Tensor) -> Tensor:
        """Forecast the next load, in the data's own unit, from a batch of scaled histories."""
        states, _ = self.gru(history[:, :, None])
        scaled_forecast = self.head(states[:, -1])[:, 0]
        return scaled_forecast * self.deviation + self.mean

    def scaled(self, loads: Tensor) -> Tensor:
        return (loads - self.mean) / self.deviation

    def dataset(self, files: list[Path], train: bool) -> list[dict[str, Tensor]]:
        """Make an item of each window of `hours` loads and the load that follows it."""
        windows = torch.cat([read(file).unfold(0, self.hours + 1, 1) for file in files])
        return [{"history": self.scaled(window[:-1]), "next": window[-1]} for window in windows]

    def item(self, row: dict[str, Any]) -> dict[str, Tensor]:
        """Make an item of a row to predict, such as {"loads": [510, 532, ...]}."""
        history = torch.tensor(row["loads"][-self.hours :], dtype=torch.float32)
        return {"history": self.scaled(history)}

    def step(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return each item's absolute error. It is in the data's own unit, so the losses of two versions compare."""
        return {"loss": (self(batch["history"]) - batch["next"]).abs()}

    def predict(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"load": self(batch["history"])}
