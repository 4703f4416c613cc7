"""Score weights on part of a dev or test split."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from shardfit.learning.examples import Examples, take
from shardfit.learning.metrics import Tally
from shardfit.learning.pace import even_ranges
from shardfit.storage.blocks import Block
from shardfit.tasks.work.divergence import diverged
from shardfit.tasks.work.setup import Setup

Parts = dict[bool | None, Tally]
"""The tally of each half of the rows, or under None of rows that have no halves."""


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


def evaluate_chunks(job: EvaluateJob, device: torch.device) -> Parts:
    network = job.setup.network_with(job.setup.read_weights(job.weights), device)
    parts: Parts = {}
    for chunk in job.chunks:
        for half, examples in _halves(job.setup.data[job.task].load(job.split, chunk)):
            outputs = network.infer(job.task, examples)
            if not outputs.isfinite().all():
                raise diverged(job.setup.config, f"epoch {job.epoch}", f"the outputs on {job.split} are")
            tally = network.tally(job.task, outputs, examples)
            parts[half] = parts[half] + tally if half in parts else tally
    return parts


def pool(jobs: Iterable[EvaluateJob], results: Iterable[Parts], half: bool | None = None) -> dict[str, Tally]:
    """Each task's tally of all rows, or of one half of them."""
    pooled: dict[str, Tally] = {}
    for job, parts in zip(jobs, results, strict=True):
        for tally in (each for part, each in parts.items() if half in (None, part)):
            pooled[job.task] = pooled[job.task] + tally if job.task in pooled else tally
    return pooled


def _halves(examples: Examples) -> Iterator[tuple[bool | None, Examples]]:
    if "half" not in examples:
        yield None, examples
        return
    for half in (False, True):
        if len(rows := (examples["half"] == half).nonzero()[:, 0]):
            yield half, take(examples, rows)
