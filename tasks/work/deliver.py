"""Save a checkpoint as a self-contained model folder."""

from dataclasses import dataclass

import torch

from shardfit.storage.blocks import Block
from shardfit.storage.store import Store
from shardfit.tasks.work.setup import Setup


@dataclass(frozen=True)
class DeliverJob:
    setup: Setup
    run: str
    epoch: int
    weights: tuple[Block, ...]
    folder: Store

    def __str__(self) -> str:
        return f"epoch {self.epoch}"


def deliver_model(job: DeliverJob, device: torch.device) -> str:
    """Returns the hash of the saved weights."""
    network = job.setup.network_with(job.setup.read_weights(job.weights), torch.device("cpu"))
    return job.setup.save(network, job.folder, run=job.run, epoch=job.epoch)
