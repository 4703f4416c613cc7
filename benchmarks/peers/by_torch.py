"""PyTorch alone, on two cores.

`DDP` is two processes under DistributedDataParallel, and `tuned DDP` also schedules gloo's threads as shardfit's
allreduce does. `forked DDP` is that with PyTorch imported once, as shardfit's workers have it, in place of PyTorch's
usual spawning. `ceiling` is two processes that never communicate, and `plain loop` is one with two threads. A trial
that `resumes` saves a checkpoint after each epoch, and starts again from it at once if a process dies.
"""

import os
import sys
import tempfile
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path

import torch
import torch.distributed as dist
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException
from torch.nn.parallel import DistributedDataParallel

from peers.loop import Loop
from peers.trial import Trial
from shardfit.core.imports import importing_for_good
from shardfit.tasks.jobs.threads import starting_patient_threads

CORES = 2


def work(rank: int, processes: int, trial: Trial, rendezvous: str) -> None:
    loop = Loop(trial, rank, processes, CORES // processes)
    results = Path(trial.results)
    (results / f"pid-{rank}").write_text(str(os.getpid()))
    if (results / "checkpoint").exists():
        loop.load(results / "checkpoint")
    if "DDP" in trial.mode:
        with starting_patient_threads() if trial.mode != "DDP" else nullcontext():
            dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=processes)
        loop.stepped = DistributedDataParallel(loop.model, gradient_as_bucket_view=True)
    for epoch in loop.epochs():
        if trial.resumes and rank == 0:
            loop.save(results / "checkpoint")
            (results / f"epoch-{epoch}").touch()
    if dist.is_initialized():
        dist.destroy_process_group()


def main(trial: Trial) -> None:
    if trial.mode == "plain loop":
        return work(0, 1, trial, "")
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"

    if is_forked := trial.mode == "forked DDP":
        with importing_for_good():
            import_module("torch._dynamo")

    def attempt() -> None:
        with tempfile.TemporaryDirectory() as scratch:
            arguments = CORES, trial, f"{scratch}/rendezvous"
            torch.multiprocessing.start_processes(work, arguments, CORES, start_method="fork" if is_forked else "spawn")

    try:
        return attempt()
    except (ProcessExitedException, ProcessRaisedException):
        if not trial.resumes:
            raise
        return attempt()
