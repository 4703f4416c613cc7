"""The importance of columns on a run's own dev rows. It is a job, so that a flow need not open the model."""

from dataclasses import dataclass

import numpy as np
import torch

from shardfit.configs.metric_names import SKILL
from shardfit.core.errors import InputError
from shardfit.data.datasets.prepared import Prepared
from shardfit.serving.importance import Explanation, permutation_importance
from shardfit.serving.trained_model import ModelAddress


@dataclass(frozen=True)
class ExplainJob:
    """A job that measures importance on up to `most_rows` of the dev rows of `data`."""

    model: ModelAddress
    task: str
    data: Prepared
    most_rows: int
    repeats: int

    def __str__(self) -> str:
        return f"{self.task}, for the report"


def explain_dev_rows(job: ExplainJob, device: torch.device | None = None) -> Explanation:
    """Measure each column's importance on evenly spaced dev rows. It runs on the CPU, whatever the `device`."""
    rows = job.data.dev_sample() if job.data.exists() else None
    if rows is None or len(rows) < 2:
        raise InputError("The store has too few of the run's dev rows.")
    spread = np.linspace(0, len(rows) - 1, min(len(rows), job.most_rows)).astype(int)
    return permutation_importance(job.model.open().network, job.task, rows.take(spread), SKILL, job.repeats)
