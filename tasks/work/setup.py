"""What every job of a run needs to know. It holds addresses and settings, never tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from shardfit.configs.schema import Config
from shardfit.learning.examples import Examples
from shardfit.learning.network import Factory, Network, checked_factory
from shardfit.learning.partitions import load_flat, load_named
from shardfit.learning.planning import ChunkRows, Pace, Round, plan_epoch, settle_pace
from shardfit.learning.replica import Objective
from shardfit.learning.seeds import derive_seed
from shardfit.learning.user_code import import_function
from shardfit.storage.blocks import Block, read_block
from shardfit.storage.prepared import Prepared
from shardfit.storage.store import Store


@dataclass(frozen=True)
class Setup:
    config: Config
    data: dict[str, Prepared]
    blocks: Store
    constants: Block | None = None

    def __str__(self) -> str:
        return self.config.name

    @property
    def chunk_rows(self) -> ChunkRows:
        return {task: [chunk.rows for chunk in prepared.chunks("train")] for task, prepared in self.data.items()}

    @property
    def pace(self) -> Pace:
        return settle_pace(self.config, self.chunk_rows)

    def plan(self, epoch: int) -> list[Round]:
        return plan_epoch(self.chunk_rows, self.pace, seed=self.config.seed, epoch=epoch)

    def load_chunk(self, task: str, chunk: int) -> Examples:
        return self.data[task].load("train", chunk)

    def factory(self) -> Factory | None:
        name = self.config.model.factory
        return checked_factory(self._import(name, "model.factory"), name) if name else None

    def objectives(self) -> dict[str, Objective]:
        return {
            name: Objective(task.weight, self._import(task.loss, f"tasks.{name}.loss") if task.loss else None)
            for name, task in self.config.tasks.items()
        }

    def new_network(self) -> Network:
        """It is always drawn from the same seed, so that whatever a user's module draws and does not save repeats."""
        factory = self.factory()
        torch.manual_seed(derive_seed(self.config.seed, "weights"))
        return Network({task: data.index().task for task, data in self.data.items()}, self.config.model, factory)

    def read_weights(self, partitions: Sequence[Block]) -> Tensor:
        return torch.cat([read_block(self.blocks, block)["weights"] for block in partitions])

    def network_with(self, weights: Tensor, device: torch.device) -> Network:
        network = self.new_network().to(device)
        if self.constants:
            load_named(network, _read_constants(self.blocks, self.constants))
        load_flat(network, weights)
        return network

    def _import(self, name: str, key: str) -> Callable[..., Any]:
        return import_function(name, key, self.config.model.import_path)


_read_constants = lru_cache(maxsize=1)(read_block)
