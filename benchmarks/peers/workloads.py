"""The peers' models and data. Each is a module that maps a batch to its loss."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from peers.trial import Trial
from shardfit.learning.runtime.linear import Linear

BATCH_SIZE = 128


class Fashion(nn.Module):
    """All rows stay on the device."""

    def __init__(self, trial: Trial, rank: int, processes: int) -> None:
        super().__init__()
        self._trial, self._share = trial, slice(rank, None, processes)
        (pixels, labels), (test, answers) = (self._load(split) for split in ("train", "test"))
        mean, deviation = pixels.mean(dim=0), pixels.std(dim=0)
        self._train = pixels.sub_(mean).div_(deviation), labels
        self._test = ((test - mean) / deviation)[self._share].contiguous(), answers[self._share]
        self.layers = nn.Sequential(Linear(784, 512), nn.ReLU(), Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))

    def forward(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def batches(self, epoch: int) -> Iterator[tuple[Any, int]]:
        pixels, labels = self._train
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(self._trial.seed * 1000 + epoch))
        for rows in order[self._share].to(labels.device).split(BATCH_SIZE):
            yield (pixels.index_select(0, rows), labels[rows]), len(rows)

    def accuracy(self) -> float:
        return (self.layers(self._test[0]).argmax(dim=1) == self._test[1]).float().mean().item()

    def _load(self, split: str) -> tuple[Tensor, Tensor]:
        frame, device = pd.read_parquet(Path(self._trial.data, f"{split}.parquet")), self._trial.device
        labels = torch.tensor(frame.pop("label").to_numpy(), dtype=torch.int64, device=device)
        return torch.tensor(frame.to_numpy()).contiguous().to(device, torch.float32), labels


class Configured(nn.Module):
    """The network and the very batches of a shardfit config with one task, whose data is prepared already."""

    def __init__(self, trial: Trial, rank: int, processes: int) -> None:
        # The reference workload's peers must not pay for this import.
        from shardfit import TaskManager

        super().__init__()
        overrides = [f"seed={trial.seed}", f"parallel.replicas={processes}", "compute={}"]
        self._setup, self._rank = TaskManager(trial.data, overrides)._setup, rank
        (self._task,) = self._setup.data
        self.network = self._setup.new_network()

    def forward(self, examples: dict[str, Tensor]) -> Tensor:
        return self.network.loss(self._task, self.network(self._task, examples), examples)

    def batches(self, epoch: int) -> Iterator[tuple[Any, int]]:
        from shardfit.learning.batching.batches import shard_batches

        for round_ in self._setup.plan(epoch).rounds():
            # DDP would hang if one process took a step more.
            steps = min(shard.steps[self._task] for shard in round_.shards)
            batches = shard_batches(round_.shards[self._rank], self._setup.load_chunk, torch.device("cpu"))
            yield from ((batch.examples, batch.rows) for batch in islice(batches, steps))

    def accuracy(self) -> float:
        data, task = self._setup.data[self._task], self._task
        chunks = [data.load("dev", number) for number in range(len(data.chunks("dev")))]
        first, *others = (self.network.tally(task, self.network.infer(task, chunk), chunk) for chunk in chunks)
        return float(sum(others, first).metrics()["accuracy"])
