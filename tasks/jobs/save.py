"""Save a checkpoint as a self-contained model folder."""

from dataclasses import dataclass

import torch

from shardfit.kinds.run_spec import RunSpec
from shardfit.storage.fs.store import Store
from shardfit.storage.runs.run_log import RunCheckpoint


@dataclass(frozen=True)
class SaveJob:
    """A run's checkpoint at the end of an epoch, and the folder in which to save it as a model."""

    spec: RunSpec
    run: str
    epoch: int
    checkpoint: RunCheckpoint
    folder: Store

    def __str__(self) -> str:
        return f"epoch {self.epoch}"


def save_checkpoint(job: SaveJob, device: torch.device) -> str:
    """Write the model folder, and return the hash of its weights."""
    network = job.spec.network_at(job.checkpoint, torch.device("cpu"))
    return job.spec.save(network, job.folder, run=job.run, epoch=job.epoch)
