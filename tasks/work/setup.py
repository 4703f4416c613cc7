"""What every job of a run needs to know. It holds addresses and settings, never tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shardfit.configs.schema import Config
from shardfit.learning.network import Network
from shardfit.learning.partitions import load_flat
from shardfit.learning.planning import ChunkRows, Pace, Round, plan_epoch, settle_pace
from shardfit.storage.blocks import Block, read_block
from shardfit.storage.prepared import Prepared
from shardfit.storage.store import Store


@dataclass(frozen=True)
class Setup:
    config: Config
    data: dict[str, Prepared]
    blocks: Store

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

    def new_network(self) -> Network:
        return Network({task: prepared.index().task for task, prepared in self.data.items()}, self.config.model)

    def read_weights(self, partitions: Sequence[Block]) -> Tensor:
        return torch.cat([read_block(self.blocks, block)["weights"] for block in partitions])

    def network_with(self, weights: Tensor, device: torch.device) -> Network:
        network = self.new_network().to(device)
        load_flat(network, weights)
        return network
