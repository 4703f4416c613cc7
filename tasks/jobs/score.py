"""Score stored models on labelled files."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from shardfit.core.errors import InputError
from shardfit.core.locations import redacted
from shardfit.learning.metrics.tallies import Metrics
from shardfit.serving.trained_model import ModelAddress

_LOG = logging.getLogger(__name__)


@dataclass(frozen=True)
class ScoreJob:
    """The `models`, by any name, to score on `files`, by task. Only a task of type torch may have several."""

    title: str
    models: Mapping[str, ModelAddress]
    files: Mapping[str, tuple[str, ...]] = field(repr=False)

    def __str__(self) -> str:
        return self.title


@dataclass(frozen=True)
class ScoreResult:
    """The metrics by model and task, and by task why its files were refused."""

    metrics: dict[str, dict[str, Metrics]]
    refusals: dict[str, str]


def score_models(job: ScoreJob, device: torch.device) -> ScoreResult:
    """Score each model on each task's files, and note why any files were refused.

    It runs on the CPU, as `shardfit evaluate` does, so that both give the same figures.
    """
    scores = ScoreResult({}, {})
    for name, address in job.models.items():
        # Later rows often have new categories, which is part of what is measured.
        model = address.open(_LOG.debug)
        scores.metrics[name] = {}
        for task, locations in job.files.items():
            data: Any = locations[0] if len(locations) == 1 else locations
            try:
                scores.metrics[name][task] = model.evaluate(data, task)
            except InputError as error:
                scores.refusals.setdefault(task, redacted(str(error)))
    return scores
