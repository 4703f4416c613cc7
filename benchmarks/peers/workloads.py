"""The peers' models and data. Each is a module that maps a batch to its loss."""

import json
import runpy
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from peers import recommender
from peers.trial import Trial
from shardfit.learning.runtime.linear import Linear

BATCH_SIZE = 128
EXAMPLES = Path(__file__).parents[2] / "configs" / "examples"
TRAINING_BYTES = 1_000_000


class Fashion(nn.Module):
    """All rows stay in memory."""

    rate = 0.001

    def __init__(self, trial: Trial, rank: int, processes: int) -> None:
        super().__init__()
        self._trial = trial
        self._share = slice(rank, None, processes)
        (pixels, labels), (test, answers) = (self._load(split) for split in ("train", "test"))
        mean = pixels.mean(dim=0)
        deviation = pixels.std(dim=0)
        self._train = pixels.sub_(mean).div_(deviation), labels
        self._test = ((test - mean) / deviation)[self._share].contiguous(), answers[self._share]
        self.layers = nn.Sequential(Linear(784, 512), nn.ReLU(), Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))

    def forward(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def batches(self, epoch: int) -> Iterator[tuple[Any, int]]:
        pixels, labels = self._train
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(self._trial.seed * 1000 + epoch))
        for rows in order[self._share].split(BATCH_SIZE):
            yield (pixels.index_select(0, rows), labels[rows]), len(rows)

    def accuracy(self) -> float:
        return (self.layers(self._test[0]).argmax(dim=1) == self._test[1]).float().mean().item()

    def _load(self, split: str) -> tuple[Tensor, Tensor]:
        frame = pd.read_parquet(Path(self._trial.data, f"{split}.parquet"))
        labels = torch.tensor(frame.pop("label").to_numpy(), dtype=torch.int64)
        return torch.tensor(frame.to_numpy()).contiguous().float(), labels


class Configured(nn.Module):
    """The network and the very batches of a shardfit config with one task, whose data is prepared already."""

    rate = 0.001

    def __init__(self, trial: Trial, rank: int, processes: int) -> None:
        # The reference workload's peers must not pay for this import.
        from shardfit import TaskManager

        super().__init__()
        overrides = [f"seed={trial.seed}", f"parallel.replicas={processes}", "compute={}"]
        self._setup = TaskManager(trial.data, overrides)._spec
        self._rank = rank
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
        data = self._setup.data[self._task]
        task = self._task
        chunks = [data.load("dev", number) for number in range(len(data.chunks("dev")))]
        first, *others = (self.network.tally(task, self.network.infer(task, chunk), chunk) for chunk in chunks)
        return float(sum(others, first).metrics()["accuracy"])


class Characters(nn.Module):
    """The example GPT, on the start of a text. The rest is dev."""

    rate = 0.002
    batch_size = 32

    def __init__(self, trial: Trial, rank: int, processes: int) -> None:
        super().__init__()
        self._seed = trial.seed
        self._rank = rank
        self._processes = processes
        self.gpt = runpy.run_path(str(EXAMPLES / "gpt.py"))["Gpt"]()
        text = torch.frombuffer(bytearray(Path(trial.data).read_bytes()), dtype=torch.uint8)
        context = self.gpt.context
        parts = text[:TRAINING_BYTES], text[TRAINING_BYTES:]
        self._train, self._dev = (each.unfold(0, context + 1, context) for each in parts)

    def forward(self, batch: Tensor) -> Tensor:
        return self.gpt.step(batch)["loss"].mean()

    def batches(self, epoch: int) -> Iterator[tuple[Any, int]]:
        order = torch.randperm(len(self._train), generator=torch.Generator().manual_seed(self._seed * 1000 + epoch))
        for rows in order.split(self.batch_size * self._processes):
            own = rows[self._rank :: self._processes]
            yield self._train[own], len(own)

    def accuracy(self) -> float:
        batches = self._dev[self._rank :: self._processes].split(self.batch_size)
        return torch.cat([self.gpt.step(batch)["loss"] for batch in batches]).mean().item()


class Ratings(nn.Module):
    """The recommender, with tables as large as the ids need. It is not scored."""

    def __init__(self, trial: Trial, rank: int, processes: int) -> None:
        super().__init__()
        self._seed = trial.seed
        self._share = slice(rank, None, processes)
        self._ratings = torch.from_numpy(np.load(trial.data))
        width = recommender.NARROW if trial.data.endswith(".narrow") else recommender.WIDTH
        self.recommender = recommender.Recommender(int(self._ratings.max()) + 1, width)

    def forward(self, batch: Tensor) -> Tensor:
        return self.recommender.step(batch)["loss"].mean()

    def optimizer(self) -> torch.optim.Optimizer:
        return self.recommender.optimizer()

    def batches(self, epoch: int) -> Iterator[tuple[Any, int]]:
        order = torch.randperm(len(self._ratings), generator=torch.Generator().manual_seed(self._seed * 1000 + epoch))
        for rows in order[self._share].split(recommender.BATCH_SIZE):
            yield self._ratings[rows], len(rows)

    def accuracy(self) -> float:
        return 0.0


class Lines(nn.Module):
    """The pretrained encoder. It is not scored."""

    def __init__(self, trial: Trial, rank: int, processes: int) -> None:
        # The other workloads' peers must not pay for this import.
        from peers import encoder

        super().__init__()
        self._seed = trial.seed
        self._share = slice(rank, None, processes)
        self._batch_size = encoder.BATCH_SIZE
        self.encoder = encoder.Encoder(json.loads(Path(trial.data).read_text())["base"])
        self._items = self.encoder.dataset([Path(trial.data)], train=True)

    def forward(self, batch: Any) -> Tensor:
        return self.encoder.step(batch)

    def optimizer(self) -> torch.optim.Optimizer:
        return self.encoder.optimizer()

    def batches(self, epoch: int) -> Iterator[tuple[Any, int]]:
        order = torch.randperm(len(self._items), generator=torch.Generator().manual_seed(self._seed * 1000 + epoch))
        for rows in order[self._share].split(self._batch_size):
            yield self.encoder.collate([self._items[row] for row in rows]), len(rows)

    def accuracy(self) -> float:
        return 0.0


WORKLOADS = {"": Fashion, ".json": Lines, ".narrow": Ratings, ".npy": Ratings, ".txt": Characters, ".yaml": Configured}
