"""The training loop of the peers that use PyTorch, with shardfit's layers, fused optimizer and flushed denormals."""

import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

from peers.trial import Epoch, Trial
from peers.workloads import WORKLOADS


class Loop:
    """`stepped` is the model, or a wrapper that shares its gradients."""

    def __init__(self, trial: Trial, rank: int, processes: int, threads: int) -> None:
        torch.set_num_threads(threads)
        torch.set_flush_denormal(True)
        torch.manual_seed(trial.seed)
        self._trial = trial
        self._rank = rank
        self.model = WORKLOADS[Path(trial.data).suffix](trial, rank, processes)
        self.stepped: nn.Module = self.model
        if hasattr(self.model, "optimizer"):
            self._optimizer = self.model.optimizer()
        else:
            self._optimizer = torch.optim.Adam(self.model.parameters(), lr=self.model.rate, fused=True)
        self._done = 0

    def epochs(self) -> Iterator[int]:
        """Train and score each epoch, and yield its number."""
        first_step = time.time()
        epochs = []
        while self._done < self._trial.epochs:
            started = time.perf_counter()
            rows = 0
            self.model.train()
            for batch, size in self.model.batches(self._done + 1):
                self._optimizer.zero_grad()
                loss = self.stepped(batch)
                loss.backward()
                self._optimizer.step()
                rows += size
            rate = rows / (time.perf_counter() - started)
            self._done = self._done + 1
            with torch.no_grad():
                accuracy = self.model.eval().accuracy()
            epochs.append(Epoch(time.time(), rows / (time.perf_counter() - started), accuracy, rate))
            yield self._done
        self._trial.report(self._rank, first_step, epochs)

    def save(self, path: Path) -> None:
        torch.save((self._done, self.model.state_dict(), self._optimizer.state_dict()), path.with_suffix(".draft"))
        path.with_suffix(".draft").replace(path)

    def load(self, path: Path) -> None:
        self._done, weights, state = torch.load(path)
        self.model.load_state_dict(weights)
        self._optimizer.load_state_dict(state)
