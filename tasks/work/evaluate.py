"""Score weights on part of a dev or test split."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce

import torch

from shardfit.learning.metrics import Tally
from shardfit.learning.pace import even_ranges
from shardfit.storage.blocks import Block
from shardfit.tasks.work.divergence import diverged
from shardfit.tasks.work.setup import Setup


@dataclass(frozen=True)
class EvaluateJob:
    setup: Setup
    epoch: int
    weights: tuple[Block, ...]
    task: str
    split: str
    chunks: range

    def __str__(self) -> str:
        return f"epoch {self.epoch}, {self.task} {self.split}, chunks {self.chunks.start + 1}-{self.chunks.stop}"


def evaluate_jobs(setup: Setup, epoch: int, weights: tuple[Block, ...], split: str) -> list[EvaluateJob]:
    """Up to a job per replica for each task. The worker count has no say, as sums depend on their order."""
    return [
        EvaluateJob(setup, epoch, weights, task, split, chunks)
        for task, prepared in setup.data.items()
        for chunks in even_ranges(len(prepared.chunks(split)), setup.config.parallel.replicas)
        if chunks
    ]


def evaluate_chunks(job: EvaluateJob, device: torch.device) -> Tally:
    network = job.setup.network_with(job.setup.read_weights(job.weights), device)

    def tally(chunk: int) -> Tally:
        examples = job.setup.data[job.task].load(job.split, chunk)
        outputs = network.infer(job.task, examples)
        if not outputs.isfinite().all():
            raise diverged(job.setup.config, f"epoch {job.epoch}", f"the outputs on {job.split} are")
        return network.tally(job.task, outputs, examples)

    return reduce(operator.add, map(tally, job.chunks))


def pool(jobs: Iterable[EvaluateJob], tallies: Iterable[Tally]) -> dict[str, Tally]:
    pooled: dict[str, Tally] = {}
    for job, tally in zip(jobs, tallies, strict=True):
        pooled[job.task] = pooled[job.task] + tally if job.task in pooled else tally
    return pooled
