"""Score weights on part of a dev or test split."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from shardfit.learning.batching.epoch_sizes import even_ranges
from shardfit.learning.batching.examples import Examples, take
from shardfit.learning.metrics.tallies import Tally
from shardfit.storage.fs.blocks import Block
from shardfit.tasks.jobs.divergence import diverged
from shardfit.tasks.jobs.run_spec import RunSpec

Parts = dict[bool | None, Tally]
"""The tally of each half of the rows, or under None of rows that have no halves."""


@dataclass(frozen=True)
class EvaluateJob:
    spec: RunSpec
    epoch: int
    weights: tuple[Block, ...]
    task: str
    split: str
    chunks: range

    def __str__(self) -> str:
        return f"epoch {self.epoch}, {self.task} {self.split}, chunks {self.chunks.start + 1}-{self.chunks.stop}"


def evaluate_jobs(spec: RunSpec, epoch: int, weights: tuple[Block, ...], split: str) -> list[EvaluateJob]:
    """Up to a job per replica for each task. The worker count has no say, as sums depend on their order."""
    return [
        EvaluateJob(spec, epoch, weights, task, split, chunks)
        for task, prepared in spec.data.items()
        for chunks in even_ranges(len(prepared.chunks(split)), spec.config.parallel.replicas)
        if chunks
    ]


def evaluate_chunks(job: EvaluateJob, device: torch.device) -> Parts:
    network = job.spec.network_with(job.spec.read_weights(job.weights), device)
    parts: Parts = {}
    for chunk in job.chunks:
        for half, examples in _halves(job.spec.data[job.task].load(job.split, chunk)):
            outputs = network.infer(job.task, examples)
            if not outputs.isfinite().all():
                raise diverged(job.spec.config, f"epoch {job.epoch}", f"the outputs on {job.split} are")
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
