"""Score weights on part of a dev or test split."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from shardfit.configs.sync_modes import Dispatch
from shardfit.kinds.run_spec import RunSpec
from shardfit.learning.batching.epoch_sizes import even_ranges
from shardfit.learning.metrics.tallies import Tally
from shardfit.learning.sync.partitions import load_flat
from shardfit.storage.runs.run_log import RunCheckpoint
from shardfit.tasks.jobs.divergence import diverged
from shardfit.tasks.jobs.weights import borrowed_weights, global_weights

Parts = dict[bool | None, Tally]
"""The tally of each half of the rows, or under None of rows that have no halves."""


@dataclass(frozen=True)
class EvaluateJob:
    """The `chunks` of one task's dev or test split, and the checkpoint to score on them."""

    spec: RunSpec
    epoch: int
    checkpoint: RunCheckpoint
    task: str
    split: str
    chunks: range

    def __str__(self) -> str:
        return f"epoch {self.epoch}, {self.task} {self.split}, chunks {self.chunks.start + 1}-{self.chunks.stop}"


def evaluate_jobs(spec: RunSpec, epoch: int, checkpoint: RunCheckpoint, split: str) -> list[EvaluateJob]:
    """Plan up to a job per replica for each task. The worker count has no say, as sums depend on their order."""
    return [
        EvaluateJob(spec, epoch, checkpoint, task, split, chunks)
        for task, prepared in spec.data.items()
        for chunks in even_ranges(len(prepared.chunk_rows(split)), spec.config.parallel.replicas)
        if chunks
    ]


def evaluate_chunks(job: EvaluateJob, device: torch.device) -> Parts:
    """Score the checkpoint's weights on the job's chunks, and raise DivergedError if the outputs are not finite.

    The tallies are by half of the rows, False or True, or under None if the rows are not halved. One half of the dev
    rows picks an epoch, and the other shows how much of its lead was luck.
    """
    network = job.spec.network_on(device, job.checkpoint.module_state)
    if job.spec.config.parallel.mode.dispatch is Dispatch.EACH_STEP:
        # Under allreduce no other job would use weights that the worker kept.
        load_flat(network, borrowed_weights(job.spec, job.checkpoint.weights))
    else:
        load_flat(network, global_weights(job.spec, job.checkpoint))
    parts: Parts = {}
    for chunk in job.chunks:
        for half, tally in job.spec.tallies(network, job.task, job.split, chunk):
            if tally is None:
                raise diverged(job.spec.config, f"epoch {job.epoch}", f"the outputs on {job.split} are")
            parts[half] = parts[half] + tally if half in parts else tally
    return parts


def pool(jobs: Iterable[EvaluateJob], results: Iterable[Parts], half: bool | None = None) -> dict[str, Tally]:
    """Add up each task's tallies over its jobs. With `half`, count only that one of the two halves of the rows."""
    pooled: dict[str, Tally] = {}
    for job, parts in zip(jobs, results, strict=True):
        for part, tally in parts.items():
            if half is not None and part != half:
                continue
            pooled[job.task] = pooled[job.task] + tally if job.task in pooled else tally
    return pooled
