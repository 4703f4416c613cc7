"""The one door through which every job runs, on a worker or inline."""

from collections.abc import Callable
from typing import TypeVar

import torch

from shardfit.configs.parallel import ComputeConfig
from shardfit.learning.devices import computing

Job = TypeVar("Job")
Result = TypeVar("Result")
Work = Callable[[Job, torch.device], Result]


def run_job(work: Work[Job, Result], job: Job, compute: ComputeConfig) -> Result:
    with computing(compute) as device:
        return work(job, device)
